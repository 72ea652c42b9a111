"""Gathers and scatters, as loops over each thread's runs of registers that share an index."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from mlir import ir

from rockwise.ir.control import thread_id, unrolled
from rockwise.ir.dialect import RockOp, rock
from rockwise.ir.indices import as_index, as_number
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number, select
from rockwise.ir.types import index_type, integer_type, length_of, vector_type
from rockwise.ir.views import RegisterTile, View, transforming_for
from rockwise.layout import expr
from rockwise.layout.maps import Stack
from rockwise.layout.tiles import selected


def lower_gather(op: RockOp) -> None:
    source, dest = View.of(op.source), RegisterTile.of(op.dest)
    with _each_vector(op, source, dest.distribution.stack) as (type_, offset, valid, register):
        value = rock.global_load(source.buffer, offset, valid, result=type_, padding=op.padding).result
        rock.in_bounds_store(value, dest.registers, register)


def lower_scatter(op: RockOp) -> None:
    source, dest = RegisterTile.of(op.source), View.of(op.dest)
    with _each_vector(op, dest, source.distribution.owners.stack) as (type_, offset, valid, register):
        value = rock.in_bounds_load(source.registers, register, result=type_).result
        rock.global_store(value, dest.buffer, offset, valid, method=op.method)


@contextlib.contextmanager
def _each_vector(op: RockOp, memory: View, held: Stack) -> Iterator[tuple[ir.Type, Number, Number, Number | int]]:
    """Gives the vector's type, its offset in memory, whether that is valid, and its first register."""
    indices, length = RegisterTile.of(op.indices), as_number(memory.shape[0])

    def slab(position: Number | expr.Index) -> View:
        return memory.under(held + selected(memory.shape, [as_index(position)]))

    width = min(slab(expr.variable("position", below=memory.shape[0])).vector_width(1), op.run)
    with unrolled(length_of(indices.registers.type) // width) as vector:
        register = vector * width
        index = _index_at(indices, register if width == op.run else register // op.run * op.run)
        position, is_inside = _wrapped(index, length)
        with transforming_for([(slab(position).stack, [thread_id(), register])], [1, 1], [1, 1]) as (offsets, valid):
            if op.strict:
                wide = index.cast(integer_type(64))
                rock.check_index(wide, length, valid[0], asserts=op.asserts, non_negative=op.non_negative)
            yield vector_type(width, memory.buffer.type.element_type), offsets[0], valid[0] & is_inside, register


def _index_at(indices: RegisterTile, register: Number | int) -> Number:
    element = indices.registers.type.element_type
    return Number(rock.in_bounds_load(indices.registers, register, result=element).result)


def _wrapped(index: Number, length: Number) -> tuple[Number, Number]:
    """A position that is safe to compute with, and whether it is the one meant. No index is narrowed unchecked."""
    wide = integer_type(max(index.type.width, KernelFunction.current().index_bits))
    index, length = index.cast(wide), length.cast(wide)
    position = select(index < 0, index + length, index)
    is_inside = (position >= 0) & (position < length)
    return select(is_inside, position, 0).cast(index_type()).maximum(0), is_inside
