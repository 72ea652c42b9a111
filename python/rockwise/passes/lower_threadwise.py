"""Threadwise ops, as `transforming_for` loops of single accesses and instructions."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from mlir import ir

from rockwise.base.errors import UnsupportedError
from rockwise.ir.control import loop, thread_id, unrolled, wave_id, when
from rockwise.ir.dialect import RockOp, rock
from rockwise.ir.indices import as_index, emit_all_hold
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number, fma, from_elements
from rockwise.ir.structure import defining_op
from rockwise.ir.types import GLOBAL, LDS, REGISTERS, length_of, vector_type
from rockwise.ir.views import View, transforming_for, write_registers
from rockwise.layout import expr
from rockwise.layout.builders import TopDownBuilder
from rockwise.layout.maps import Stack
from rockwise.layout.tiles import selected
from rockwise.passes.base import KernelPass, lower_ops
from rockwise.passes.descriptors import build_descriptor, scale_descriptor
from rockwise.passes.remove_dead_ops import remove_dead_ops
from rockwise.passes.tile_copies import masked_load


@dataclass(frozen=True)
class LowerThreadwise(KernelPass):
    """Lowers threadwise copies, fills and GEMMs to loops of accesses to flat buffers. Afterwards no view is left.

    The vector width of each copy, its masks and the descriptors of wgmma all come from the views' maps.
    """

    flag = "rock-lower-threadwise"

    def run(self, kernel: KernelFunction) -> None:
        lower_ops(
            kernel,
            {
                "load_scalar": _lower_load_scalar,
                "threadwise_read_into": _lower_read,
                "threadwise_write_all": _lower_write,
                "threadwise_copy_async": _lower_async_copy,
                "fill": _lower_fill,
                "threadwise_gemm": _lower_gemm,
                "threadwise_gemm_accel": _lower_gemm_accel,
                "tmem_gemm": _lower_tmem_gemm,
                "tmem_copy_scales": _lower_scale_copy,
            },
        )
        remove_dead_ops(kernel.body)


@contextlib.contextmanager
def _each_vector(op: RockOp, memory: View, registers: View, width: int) -> Iterator[tuple[Number, Number, Number]]:
    """Gives the vector's offset in memory, whether that is valid, and its offset in the registers."""
    length, leading = memory.shape[-1], len(op.indices)
    if registers.locate([expr.variable("element", below=length)]).conditions:
        raise UnsupportedError("a view of registers cannot have invalid coordinates")
    spare = registers.stack if not leading else _with_leading_axes(registers, leading)
    domains = [(memory.stack, [*op.indices, 0]), (spare, [0] * (leading + 1))]
    with transforming_for(domains, [1] * leading + [length], [1] * leading + [width]) as (offsets, valid):
        yield offsets[0], valid[0], offsets[1]


def _with_leading_axes(registers: View, count: int) -> Stack:
    names = {f"unused{axis}": 1 for axis in range(count)}
    return TopDownBuilder(**names, element=registers.shape[0]).ignore(*names).build() + registers.stack


def _lower_load_scalar(op: RockOp) -> Number:
    source, type_ = View.of(op.source), op.result.type
    (offset,), conditions = source.locate([0] * len(source.shape))
    return masked_load(source, offset, emit_all_hold(conditions), type_, op.padding)


def _lower_read(op: RockOp) -> None:
    source, dest = View.of(op.source), View.of(op.dest)
    width, most = source.vector_width(len(op.indices)), dest.vector_width(0)
    repeats = min(source.repeat_width(len(op.indices)), most) if width == 1 else 1  # A broadcast is read once.
    type_ = vector_type(min(width, most), op.source.type.element_type)
    with _each_vector(op, source, dest, length_of(type_) * repeats) as (offset, valid, register):
        value = masked_load(source, offset, valid, type_, **op.options("padding", "cache"))
        rock.in_bounds_store(value.pick([0] * repeats) if repeats > 1 else value, dest.buffer, register)


def _lower_write(op: RockOp) -> None:
    source, dest = View.of(op.source), View.of(op.dest)
    type_ = vector_type(min(dest.vector_width(len(op.indices)), source.vector_width(0)), op.dest.type.element_type)
    with _each_vector(op, dest, source, length_of(type_)) as (offset, valid, register):
        value = _load(source.buffer, register, type_)
        if dest.space == GLOBAL:
            rock.global_store(value, dest.buffer, offset, valid, **op.options("method", "cache"))
        else:
            with when(valid):
                rock.in_bounds_store(value, dest.buffer, offset)


def _lower_async_copy(op: RockOp) -> None:
    source, dest, ones = View.of(op.source), View.of(op.dest), [1] * len(op.indices)
    domains = [(view.stack, [*op.indices, 0]) for view in (source, dest)]
    arch, first = KernelFunction.current().arch, defining_op(op.indices[0]) if op.indices else None
    # AMD takes one address in LDS for the wave. Computed from the wave's id, it stays in the scalar unit.
    is_by_wave = arch.direct_to_lds_bytes and first is not None and first.name == "gpu.thread_id"
    domains += [(dest.stack, [wave_id() * arch.wave_size, *op.indices[1:], 0])] if is_by_wave else []
    with transforming_for(domains, [*ones, source.shape[-1]], [*ones, op.width]) as (offsets, valid), when(valid[1]):
        target = offsets[2] + thread_id() % arch.wave_size * op.width if is_by_wave else offsets[1]
        rock.async_copy(source.buffer, offsets[0], dest.buffer, target, valid[0], width=op.width)


def _lower_fill(op: RockOp) -> None:
    value, length = Number(op.value), length_of(op.dest.type)
    if View.of(op.dest).space == REGISTERS:
        repeated = value.pick([i % value.length for i in range(length)]) if value.is_vector else value.splat(length)
        write_registers(repeated, op.dest)
    else:
        with loop(0, length, value.length) as offset:
            rock.in_bounds_store(value, op.dest, offset)


def _lower_gemm(op: RockOp) -> None:
    """A row of C at a time, so that packed multiply-adds can serve."""
    a, b, c = View.of(op.a), View.of(op.b), View.of(op.c)
    (steps, rows, pack), columns, element = a.shape, c.shape[1], op.c.type.element_type

    def scalar(view: View, *coordinates: Number | int) -> Number:
        return _load(view.buffer, view.locate(coordinates).coordinates[0], element)

    with unrolled(steps) as k, unrolled(pack) as p:
        b_row = from_elements([scalar(b, k, n, p) for n in range(columns)])
        with unrolled(rows) as m:
            c_row = c.under(selected(c.shape, [as_index(m)]))
            _store_run(fma(b_row, scalar(a, k, m, p), _load_run(c_row)), c_row)


def _lower_gemm_accel(op: RockOp) -> None:
    operands, options = {}, {}
    for name in ("a", "b", "c", "a_scale", "b_scale"):
        if (value := getattr(op, name)) is None:
            continue
        if (view := View.of(value)).space == LDS:
            operands[name], options[f"{name}_mn_major"] = build_descriptor(view)
        else:
            operands[name] = _load_run(view)
    result = rock.mma(**operands, **options, instruction=op.instruction, result=operands["c"].type).result
    _store_run(Number(result), View.of(op.c))


def _lower_tmem_gemm(op: RockOp) -> None:
    (a, a_mn_major), (b, b_mn_major) = (build_descriptor(View.of(tile)) for tile in (op.a, op.b))
    options = op.options("instruction", "scale_byte", "paired")
    rock.tmem_mma(a, b, op.address, op.adds, op.scales, a_mn_major=a_mn_major, b_mn_major=b_mn_major, **options)


def _lower_scale_copy(op: RockOp) -> None:
    rock.tmem_copy(scale_descriptor(View.of(op.source)), op.address, paired=op.paired)


def _load(buffer: ir.Value, offset: Number | expr.Index, type_: ir.Type) -> Number:
    return Number(rock.in_bounds_load(buffer, offset, result=type_).result)


def _start_of_run(view: View) -> expr.Index:
    position = expr.variable("position", below=view.shape[0])
    (offset,), conditions = view.locate([position])
    if conditions or any(unknown.name == "position" for unknown in expr.variables(offset - position)):
        raise UnsupportedError("a fragment, or a row of C, must be one run of registers")
    return offset - position


def _load_run(view: View) -> Number:
    return _load(view.buffer, _start_of_run(view), vector_type(view.shape[0], view.buffer.type.element_type))


def _store_run(value: Number, view: View) -> None:
    rock.in_bounds_store(value, view.buffer, _start_of_run(view))
