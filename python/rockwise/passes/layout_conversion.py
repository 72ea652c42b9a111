"""Moves a register tile to another distribution: for free, by shuffles, or through LDS."""

from __future__ import annotations

from rockwise.ir.control import thread_id
from rockwise.ir.dialect import RockOp
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number, constant, from_elements
from rockwise.ir.types import LDS, REGISTERS, dtype_of, element_type, index_type, integer_type
from rockwise.ir.views import RegisterTile, allocate, read_registers, transform, write_registers
from rockwise.layout.builders import TopDownBuilder
from rockwise.layout.distribution import Distribution
from rockwise.layout.exchange import plan_shuffles
from rockwise.layout.expr import ceil_div
from rockwise.layout.maps import Stack, lower_shape
from rockwise.layout.tiles import CHUNK_BYTES, broadcast, row_major, swizzled, widest_swizzle
from rockwise.passes.lane_exchanges import can_pair, from_both_lanes, shuffle
from rockwise.passes.tile_copies import read_tile, write_tile


def lower_convert_layout(op: RockOp) -> None:
    source, dest = RegisterTile.of(op.source), RegisterTile.of(op.dest)
    write_registers(convert(read_registers(source.registers), source.distribution, dest.distribution), dest.registers)


_BANK_BYTES, _LONG_LINE = 4, 32


def convert(values: Number, source: Distribution, dest: Distribution) -> Number:
    if (registers := source.registers_for(dest)) is not None:
        return values.pick(registers)
    element, wave_size = element_type(values.type), KernelFunction.current().arch.wave_size
    if element in (integer_type(1), index_type()):  # Neither has a width of its own in memory.
        return convert(values.cast(integer_type(dtype_of(element).bits)), source, dest).cast(element)
    if (plan := plan_shuffles(source, dest, wave_size)) is None:
        return _through_lds(values, source, dest)
    if (mask := plan.pair_mask) and can_pair(mask):
        moved = sorted(set(plan.registers))
        places = zip(plan.registers, plan.first_lanes, strict=True)
        return from_both_lanes(values.pick(moved), mask).pick(
            [moved.index(x) + len(moved) * bool(y) for x, y in places]
        )
    lane = sum((thread_id() >> bit & 1) * weight for bit, weight in enumerate(plan.weights) if weight) + constant(0)
    origins = zip(plan.registers, plan.first_lanes, strict=True)
    return from_elements([shuffle(values.element(register), lane + first, "idx") for register, first in origins])


def _through_lds(values: Number, source: Distribution, dest: Distribution) -> Number:
    element = element_type(values.type)
    held, wanted = (RegisterTile(allocate(x.registers, element, REGISTERS), x) for x in (source, dest))
    layout = _layout(source, dest, dtype_of(element).bytes)
    shared = transform(allocate(lower_shape(layout)[0], element, LDS), layout)
    write_registers(values, held.registers)
    write_tile(held, shared)
    read_tile(shared if source.shape == dest.shape else transform(shared, broadcast(source.shape, dest.shape)), wanted)
    return read_registers(wanted.registers)


def _layout(source: Distribution, dest: Distribution, element_bytes: int) -> Stack:
    axis = source.fastest_axis()
    line_bytes = source.shape[axis] * element_bytes
    is_turned = len(source.shape) == 2 and source.shape == dest.shape and dest.fastest_axis() != axis
    along = source.table.coordinates[axis]
    if is_turned and min(source.shape) >= _LONG_LINE and source.threads > 1 and along[1, 0] - along[0, 0] == 1:
        # Lanes write single elements, so lines need no alignment. An odd count of words spreads them over the banks.
        word = max(_BANK_BYTES // element_bytes, 1)
        pitch = (ceil_div(source.shape[axis], word) | 1) * word
        strides = {"row": pitch, "column": 1} if axis else {"row": 1, "column": pitch}
        builder = TopDownBuilder(row=source.shape[0], column=source.shape[1])
        return builder.embed("offset", pitch * source.shape[1 - axis], **strides).build()
    if len(source.shape) == 2 and line_bytes % CHUNK_BYTES == 0:
        return swizzled(source.shape, axis, element_bytes, widest_swizzle(line_bytes))
    return row_major(source.shape)
