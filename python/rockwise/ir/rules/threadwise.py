"""Rules for the thread level."""

from __future__ import annotations

from rockwise.ir.dialect import RockOp
from rockwise.ir.rules.checks import (
    MAX_REGISTERS,
    kernel_of,
    require,
    require_divides,
    require_flat_buffer,
    require_instruction,
    require_operand_types,
    require_same_element,
    require_scalar_or_vector,
    require_stack,
    require_store_method,
    require_view,
    rule,
)
from rockwise.ir.rules.growth import MAX_UNROLLED, trips_of
from rockwise.ir.types import GLOBAL, LDS, REGISTERS, dtype_of, index_type, integer_type, space_of
from rockwise.ir.views import View


def _require_line(op: RockOp, view: str, registers: str) -> None:
    shape = require_view(op, view, GLOBAL, LDS, REGISTERS)
    (length,) = require_view(op, registers, REGISTERS, rank=1)
    require(op, length is None or length <= MAX_REGISTERS, f"moves {length} registers; the limit is {MAX_REGISTERS}")
    require(op, len(op.indices) == len(shape) - 1, f"needs {len(shape) - 1} indices, not {len(op.indices)}")
    fits = length is not None and shape[-1] == length
    require(op, fits, f"moves {length} registers, but the last axis of '{view}' has length {shape[-1]}")
    require_same_element(op, "source", "dest")


@rule("load_scalar")
def _load_scalar(op: RockOp) -> None:
    shape = require_view(op, "source", GLOBAL, LDS)
    require(op, all(size == 1 for size in shape), f"takes a view of one element, not of the shape {list(shape)}")
    element = op.source.type.element_type
    require(op, op.result.type == element, f"reads {op.result.type} from a buffer of {element}")


@rule("threadwise_read_into")
def _read_into(op: RockOp) -> None:
    _require_line(op, "source", "dest")


@rule("threadwise_write_all")
def _write_all(op: RockOp) -> None:
    _require_line(op, "dest", "source")
    require_store_method(op)


@rule("threadwise_copy_async")
def _copy_async(op: RockOp) -> None:
    source, dest = require_view(op, "source", GLOBAL), require_view(op, "dest", LDS)
    require(op, source == dest and None not in source, "needs two views of one static shape")
    require(op, len(op.indices) == len(source) - 1, f"needs {len(source) - 1} indices, not {len(op.indices)}")
    require_same_element(op, "source", "dest")
    require_async_width(op)
    widths = [View.of(view).vector_width(len(source) - 1) for view in (op.source, op.dest)]
    require(op, min(widths) >= op.width, f"has width {op.width}, but its views allow only {min(widths)}")


def require_async_width(op: RockOp) -> None:
    arch, size = kernel_of(op).arch, op.width * dtype_of(op.source.type).bytes
    widths = arch.async_copy_bytes + arch.direct_to_lds_bytes
    require(op, size in widths, f"copies {size} bytes at once, but {arch} can copy {list(widths)}")


@rule("fill")
def _fill(op: RockOp) -> None:
    require_flat_buffer(op, "dest", REGISTERS, LDS)
    require_divides(op, op.value, op.dest)
    require_same_element(op, "dest", "value")


@rule("threadwise_gemm")
def _gemm(op: RockOp) -> None:
    a, b = require_view(op, "a", REGISTERS, rank=3), require_view(op, "b", REGISTERS, rank=3)
    m, n = require_view(op, "c", REGISTERS, rank=2)
    agree = None not in a + b and a[1] == m and b == (a[0], n, a[2])
    require(op, agree, f"cannot add {list(a)} x {list(b)} to {[m, n]}")
    require_same_element(op, "a", "b", "c")


@rule("threadwise_gemm_accel")
def _gemm_accel(op: RockOp) -> None:
    instruction = require_instruction(op)
    require_operand_types(op, instruction)
    for name, rows in (("a", instruction.m), ("b", instruction.n), ("c", None)):
        fragment = getattr(instruction, name)
        if fragment is None or (name == "a" and instruction.reads_lds and space_of(op.a.type) == LDS):
            wanted: tuple[int | None, ...] = rows, instruction.k
            found = require_view(op, name, LDS)
        else:
            wanted, found = (fragment.elements,), require_view(op, name, REGISTERS)
        require(
            op, found == wanted, f"needs '{name}' of shape {list(wanted)} for {instruction.name}, not {list(found)}"
        )
    for name in ("a_scale", "b_scale") if instruction.scale else ():
        is_scale = require_view(op, name, REGISTERS) == (1,) and dtype_of(getattr(op, name).type).name == "e8m0"
        require(op, is_scale, f"needs one f8E8M0FNU register for '{name}'")


@rule("transforming_for")
def _transforming_for(op: RockOp) -> None:
    rank = len(op.bounds)
    are_positive = len(op.strides) == rank and min(op.bounds + op.strides, default=0) > 0
    require(op, are_positive, "needs a positive bound and a positive stride for each dimension")
    trips = trips_of(op)
    require(op, op.rolled or trips <= MAX_UNROLLED, f"would unroll {trips} trips; the limit is {MAX_UNROLLED}")
    require(op, len(op.starts) == rank * len(op.stacks), f"needs {rank} starts for each stack")
    lower = 0
    for stack in op.stacks:
        if stack != ():
            require_stack(op, stack, len(op.symbols))
            require(op, len(stack[0].upper) == rank, f"has {rank} dimensions, but a stack has {len(stack[0].upper)}")
        lower += len(stack[-1].lower) if stack else rank
    wanted = [index_type()] * lower + [integer_type(1)] * len(op.stacks)
    takes = [argument.type for argument in op.body.arguments] == wanted
    require(op, takes, f"needs a body that takes {lower} coordinates, then {len(op.stacks)} validity flags")


@rule("in_bounds_load", "global_load")
def _load(op: RockOp) -> None:
    require_flat_buffer(op, "source", *([GLOBAL] if "global" in op.operation.name else [REGISTERS, LDS]))
    require_scalar_or_vector(op, op.result)
    same = dtype_of(op.result.type) is dtype_of(op.source.type)
    require(op, same, f"reads {op.result.type} from a buffer of {op.source.type.element_type}")


@rule("in_bounds_store", "global_store")
def _store(op: RockOp) -> None:
    is_global = "global" in op.operation.name
    require_flat_buffer(op, "dest", *([GLOBAL] if is_global else [REGISTERS, LDS]))
    require_scalar_or_vector(op, op.value)
    require_same_element(op, "value", "dest")
    if is_global:
        require_store_method(op)
