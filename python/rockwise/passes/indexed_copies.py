"""Gathers, scatters and atomics, as loops over each thread's runs of registers that share an index."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from rockwise.ir.control import choose, thread_id, unrolled, when
from rockwise.ir.dialect import RockOp, rock
from rockwise.ir.effects import accesses_to
from rockwise.ir.indices import as_index, as_number
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number, constant, select
from rockwise.ir.structure import fail
from rockwise.ir.types import GLOBAL, REGISTERS, index_type, integer_type, length_of, vector_type
from rockwise.ir.views import (
    RegisterTile,
    View,
    allocate,
    buffer_of,
    is_register_tile,
    new_register_tile,
    read_registers,
    transforming_for,
    write_registers,
)
from rockwise.layout import expr
from rockwise.layout.distribution import Distribution
from rockwise.layout.maps import Stack
from rockwise.layout.tiles import selected
from rockwise.passes.layout_conversion import convert
from rockwise.passes.tile_copies import masked_load, pads_with_zero_bits, write_tile


def lower_gather(op: RockOp) -> None:
    source, distribution = View.of(op.source), RegisterTile.of(op.indices).distribution
    if op.async_:
        _gather_asynchronously(op, source, distribution)
        return
    is_staged = not is_register_tile(op.dest)
    dest = RegisterTile.of(new_register_tile(distribution, op.dest.type.element_type) if is_staged else op.dest)
    width = _width(op, source, dest.distribution.stack)
    with _each_vector(op, source, dest.distribution.stack, width) as (offset, valid, register):
        type_ = vector_type(width, op.source.type.element_type)
        value = masked_load(source, offset, valid, type_, op.padding)
        rock.in_bounds_store(value, dest.registers, register)
    if is_staged:
        write_tile(dest, op.dest)


def async_gather_width(op: RockOp, kernel: KernelFunction) -> int:
    """The elements in each of its asynchronous copies, or 0 if the arch can make none."""
    source, held = View.of(op.source), RegisterTile.of(op.indices).distribution.owners.stack
    widest = min(_width(op, source, held), View.of(op.dest).under(held).vector_width(1))
    widths = [size // source.dtype.bytes for size in kernel.arch.async_copy_bytes if pads_with_zero_bits(op)]
    return max((width for width in widths if width <= widest), default=0)


def _gather_asynchronously(op: RockOp, source: View, distribution: Distribution) -> None:
    if not (width := async_gather_width(op, kernel := KernelFunction.current())):
        fail(op.operation, f"cannot be async: its views or its padding allow no copy that {kernel.arch} has")
    dest = View.of(op.dest).under(held := distribution.owners.stack)
    with (
        _each_vector(op, source, held, width) as (offset, valid, register),
        _located(dest, register) as (dest_offset, is_held),
        when(is_held),
    ):
        rock.async_copy(source.buffer, offset, dest.buffer, dest_offset, valid, width=width)


def lower_scatter(op: RockOp) -> None:
    source, dest = RegisterTile.of(op.source), View.of(op.dest)
    width = _width(op, dest, held := source.distribution.owners.stack)
    with _each_vector(op, dest, held, width) as (offset, valid, register):
        type_ = vector_type(width, op.dest.type.element_type)
        value = rock.in_bounds_load(source.registers, register, result=type_).result
        rock.global_store(value, dest.buffer, offset, valid, method=op.method)


def lower_atomic(op: RockOp) -> None:
    """Only the owner of an element updates memory. It then hands the old value to the holders of the copies."""
    source, dest = RegisterTile.of(op.source), View.of(op.dest)
    owners, element = source.distribution.owners, op.dest.type.element_type
    found = allocate(owners.registers, element, REGISTERS)
    is_read = op.old is not None and not all(x.is_write for x in accesses_to(buffer_of(op.old)))
    options = {"method": op.method, "ordered": is_read and dest.space == GLOBAL}
    with unrolled(owners.registers) as register, _element(op, dest, owners.stack, register) as (offset, valid):
        value, expected = (x and _register_of(RegisterTile.of(x), register) for x in (op.source, op.expected))

        def update() -> Number:
            return Number(rock.atomic(value, dest.buffer, offset, expected, result=element, **options).result)

        if not is_read:
            with when(valid):
                update()
        else:
            rock.in_bounds_store(choose(valid, update, constant(0, element)), found, register)
    if is_read:
        old = RegisterTile.of(op.old)
        write_registers(convert(read_registers(found), owners, old.distribution), old.registers)


@contextlib.contextmanager
def _element(op: RockOp, memory: View, held: Stack, register: Number | int) -> Iterator[tuple[Number, Number]]:
    if op.indices is None:
        with _located(memory.under(held), register) as place:
            yield place
    else:
        position, is_inside = _wrapped(_register_of(RegisterTile.of(op.indices), register), as_number(memory.shape[0]))
        with _located(_slab(memory, held, position), register) as (offset, valid):
            yield offset, valid & is_inside


def _slab(memory: View, held: Stack, position: Number | expr.Index) -> View:
    return memory.under(held + selected(memory.shape, [as_index(position)]))


def _width(op: RockOp, memory: View, held: Stack) -> int:
    return min(_slab(memory, held, expr.variable("position", below=memory.shape[0])).vector_width(1), op.run)


@contextlib.contextmanager
def _located(view: View, register: Number | int) -> Iterator[tuple[Number, Number]]:
    """For a view from (thread, register): the offset of this thread's element, and whether that is valid."""
    with transforming_for([(view.stack, [thread_id(), register])], [1, 1], [1, 1]) as (offsets, valid):
        yield offsets[0], valid[0]


@contextlib.contextmanager
def _each_vector(op: RockOp, memory: View, held: Stack, width: int) -> Iterator[tuple[Number, Number, Number | int]]:
    """Gives the vector's offset in memory, whether that is valid, and its first register."""
    indices, length = RegisterTile.of(op.indices), as_number(memory.shape[0])
    with unrolled(length_of(indices.registers.type) // width) as vector:
        register = vector * width
        index = _register_of(indices, register if width == op.run else register // op.run * op.run)
        position, is_inside = _wrapped(index, length)
        with _located(_slab(memory, held, position), register) as (offset, valid):
            if op.strict:
                wide = index.cast(integer_type(64))
                rock.check_index(wide, length, valid, asserts=op.asserts, non_negative=op.non_negative)
            yield offset, valid & is_inside, register


def _register_of(tile: RegisterTile, register: Number | int) -> Number:
    element = tile.registers.type.element_type
    return Number(rock.in_bounds_load(tile.registers, register, result=element).result)


def _wrapped(index: Number, length: Number) -> tuple[Number, Number]:
    """A position that is safe to compute with, and whether it is the one meant. No index is narrowed unchecked."""
    wide = integer_type(max(index.type.width, KernelFunction.current().index_bits))
    index, length = index.cast(wide), length.cast(wide)
    position = select(index < 0, index + length, index)
    is_inside = (position >= 0) & (position < length)
    return select(is_inside, position, 0).cast(index_type()).maximum(0), is_inside
