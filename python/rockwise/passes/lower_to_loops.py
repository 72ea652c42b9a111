"""`transforming_for` and the flat accesses, as affine, scf and vector ops."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass
from typing import Any

from mlir import ir
from mlir.dialects import vector

from rockwise.ir.control import choose, loop, unrolled, when
from rockwise.ir.dialect import RockOp, rock
from rockwise.ir.facts import Agreement, agreement_on
from rockwise.ir.indices import as_index, emit, emit_all_hold, may_cancel
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number, constant, constant_vector, select
from rockwise.ir.rules.instructions import BUFFER_WIDTHS
from rockwise.ir.structure import before, inline_block, is_inside, is_used
from rockwise.ir.types import REGISTERS, bytes_of, element_type, length_of, space_of, vector_type
from rockwise.ir.views import bind_symbols, has_descriptor, is_iota
from rockwise.layout import expr
from rockwise.layout.expr import Expr, Index
from rockwise.layout.maps import Less, locate
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.passes.base import KernelPass, lower_ops
from rockwise.passes.tile_copies import pads_with_zero_bits
from rockwise.passes.wave_shares import split_condition, split_offset


@dataclass(frozen=True)
class LowerToLoops(KernelPass):
    """Lowers `transforming_for` to loops with explicit index arithmetic, and accesses to vector loads and stores.

    An `affine.for` is one that will be unrolled, and an `scf.for` stays. A mask becomes an `scf.if`, unless
    AMD's buffer accesses can reach the array.
    """

    flag = "rock-lower-to-loops"

    def run(self, kernel: KernelFunction) -> None:
        lower_ops(
            kernel,
            {
                "transforming_for": _lower_transforming_for,
                "in_bounds_load": _load,
                "in_bounds_store": _store,
                "global_load": _lower_global_load,
                "global_store": _lower_global_store,
                "async_copy": _lower_async_copy,
            },
        )
        lower_ops(kernel, {"iota_buffer": lambda op: None})


def _lower_transforming_for(op: RockOp) -> None:
    with contextlib.ExitStack() as nest:
        steps: list[Index] = []
        loops = []
        for bound, stride in zip(op.bounds, op.strides, strict=True):
            trips = expr.ceil_div(bound, stride)
            counter = nest.enter_context(loop(0, trips) if op.rolled and trips > 1 else unrolled(trips))
            steps.append(as_index(counter) * stride)
            loops += [counter.value.owner.owner.operation] if isinstance(counter, Number) else []

        def prepared(index: Index) -> Index:
            return _with_hoisted_part(index, loops[0]) if op.index_differences and loops else index

        coordinates: list[Index] = []
        validities = []
        for position, stack in enumerate(op.stacks):
            starts = op.starts[position * len(steps) :]
            upper = [as_index(start) + step for start, step in zip(starts, steps, strict=False)]
            place = locate(bind_symbols(stack, op.symbols), upper)
            coordinates += place.coordinates
            validities.append(place.conditions)
        arguments = list(op.body.arguments)
        for argument, coordinate in zip(arguments, coordinates, strict=False):
            if is_used(argument):
                argument.replace_all_uses_with(emit(prepared(coordinate)).value)
        for argument, conditions in zip(arguments[len(coordinates) :], validities, strict=True):
            if is_used(argument):
                if KernelFunction.current().arch.buffer_flags:
                    conditions = tuple(map(split_condition, conditions))
                elif loops and op.strides[-1] <= 2 and not op.rolled:
                    conditions = _against_one_limit(conditions, loops[0])
                checks = [Less(prepared(left), prepared(right)) for left, right in conditions]
                argument.replace_all_uses_with(emit_all_hold(checks).value)
        inline_block(op.body)


def _with_hoisted_part(index: Index, outer_loop: ir.Operation) -> Index:
    """The same index, as a value from ahead of the loop plus a difference."""
    if isinstance(index, int):
        return index
    fixed = {
        atom: weight
        for atom, weight in index.terms.items()
        if not any(is_inside(unknown.name, outer_loop) for unknown in expr.variables(Expr({atom: 1})))
    }
    strides_vary = any(isinstance(atom, expr.Product) for atom in index.terms if atom not in fixed)
    if not fixed or (strides_vary and may_cancel(index)):
        return index
    with before(outer_loop):
        start = emit(Expr(fixed))
    return expr.variable(start.value, bounds=expr.bounds(Expr(fixed))) + (index - Expr(fixed))


def _against_one_limit(conditions: tuple[Less, ...], outer_loop: ir.Operation) -> tuple[Less, ...]:
    """The same mask as one comparison of a constant, if only one condition changes from trip to trip.

    Where single elements or pairs are copied, their masks would otherwise take more instructions than the copies.
    """

    def changes(index: Index) -> list[bool]:
        return [is_inside(unknown.name, outer_loop) for unknown in expr.variables(index)]

    changing = [left - right for left, right in conditions if any(changes(left - right))]
    if len(changing) != 1 or not isinstance(excess := changing[0], Expr):
        return conditions
    step = Expr({atom: weight for atom, weight in excess.terms.items() if any(changes(Expr({atom: 1})))})
    if not all(changes(step)):
        return conditions
    with before(outer_loop):
        others = emit_all_hold(x for x in conditions if not any(changes(x.left - x.right)))
        limit = select(others, emit(step - excess), int(expr.bounds(step)[0]))
    return (Less(step, expr.variable(limit.value, bounds=(-math.inf, math.inf))),)


def _hints(op: RockOp, buffer: ir.Value, type_: ir.Type) -> dict[str, Any]:
    if space_of(buffer.type) == REGISTERS:
        return {}
    is_streamed = "cache" in op.definition.defaults and op.cache == "stream"
    return {"alignment": math.gcd(bytes_of(type_), CHUNK_BYTES)} | ({"nontemporal": True} if is_streamed else {})


def _load(op: RockOp) -> Number:
    type_ = vector_type(length_of(op.result.type), element_type(op.result.type))
    value = Number(vector.load(type_, op.source, [op.offset], **_hints(op, op.source, type_)))
    return value if type_ == op.result.type else value.element(0)


def _store(op: RockOp) -> None:
    value = Number(op.value)
    value = value if value.is_vector else value.splat(1)
    vector.store(value.value, op.dest, [op.offset], **_hints(op, op.dest, value.type))


def _lower_global_load(op: RockOp) -> Number:
    if is_iota(op.source):
        element, type_ = op.source.type.element_type, op.result.type
        positions = Number(op.offset).cast(element)
        if isinstance(type_, ir.VectorType):
            positions += constant_vector(range(length_of(type_)), element)
        return select(Number(op.valid), positions, op.padding)
    padding = constant(op.padding, op.result.type)
    # LLVM gives a scalar that the whole block reads to the scalar unit.
    is_scalar = not isinstance(op.result.type, ir.VectorType) and agreement_on(op.offset) >= Agreement.BLOCK
    if is_scalar or not _suits_a_descriptor(op.source, op.result.type):
        if padding.is_vector and length_of(op.result.type) == 1 and bytes_of(op.result.type) < 4:
            # LLVM would pack such a vector with its neighbour inside the branch, and so wait for each load in turn.
            return choose(Number(op.valid), lambda: _load(op).element(0), padding.element(0)).splat(1)
        return choose(Number(op.valid), lambda: _load(op), padding)
    value = Number(
        rock.buffer_load(op.source, *split_offset(op.offset), op.valid, result=op.result.type, cache=op.cache).result
    )
    return value if pads_with_zero_bits(op) else select(Number(op.valid), value, padding)


def _lower_async_copy(op: RockOp) -> None:
    offset, shift = op.source_offset, op.shift
    if shift is None and has_descriptor(op.source):
        offset, shift = split_offset(offset)
    rock.async_copy(op.source, offset, op.dest, op.dest_offset, op.valid, shift, width=op.width)


def _suits_a_descriptor(buffer: ir.Value, type_: ir.Type) -> bool:
    return (
        has_descriptor(buffer) and bytes_of(type_) in BUFFER_WIDTHS and str(element_type(type_)) not in ("i1", "index")
    )


def _lower_global_store(op: RockOp) -> None:
    value = Number(op.value)
    if op.method == "set" and _suits_a_descriptor(op.dest, value.type):
        rock.buffer_store(value, op.dest, *split_offset(op.offset), op.valid, cache=op.cache)
        return
    with when(Number(op.valid)):
        if op.method == "set":
            _store(op)
            return
        for position, element in enumerate(value.elements() if value.is_vector else [value]):
            rock.atomic(element, op.dest, Number(op.offset) + position, method=op.method, result=element.type)
