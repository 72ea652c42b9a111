"""Finds the blocks of scores that a mask hides wholly, in part or not at all, and lists the last two kinds.

Each list starts with how many of its blocks are hidden in part, and how many it has in all. Those that are hidden in
part come first, and each kind is in descending order. It may also pack the mask into bits, for all the blocks that the
band reaches.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from rockwise import lang as rl
from rockwise.abi.description import Operand
from rockwise.base.dtypes import i32
from rockwise.base.interning import Interned
from rockwise.kernels.attention.config import SequenceSpec
from rockwise.kernels.attention.functions import FunctionValues
from rockwise.kernels.attention.operands import (
    Mapped,
    function_operands,
    packed_mask,
    scalar_operands,
    sequence_spec,
    with_aligned_captures,
)
from rockwise.kernels.attention.sequences import Corner, Sequence
from rockwise.kernels.family import OpaqueFamily, OpaqueProblem
from rockwise.lang.assumptions import Assumptions
from rockwise.lang.module_builder import ModuleBuilder, variant
from rockwise.lang.workspaces import workspace_array
from rockwise.layout.distribution import Distribution
from rockwise.layout.tiles import along_lines
from rockwise.ops.attention.calls import BLOCK_LISTS
from rockwise.ops.attention.options import LISTED_BLOCK, WORD_BITS
from rockwise.ops.attention.subgraphs import Subgraph
from rockwise.runtime.kernel import Kernel
from rockwise.runtime.kernel_call import KernelCall
from rockwise.runtime.simulation import Target
from rockwise.targets.archs import Arch

_HIDDEN, _IN_PART, _WHOLE = range(3)
_THREADS, _ROWS_AT_ONCE, _ENTRIES_AT_ONCE = 256, 64, 64
_LEADING = ("list_batch", "list_heads")


class BlockListsFamily(OpaqueFamily):
    name, ops = "block_lists", (BLOCK_LISTS,)

    def call(self, problem: OpaqueProblem, config: Any, target: Target) -> KernelCall:
        mapped, sequences = Mapped(problem), sequence_spec(problem.options, has_own_sizes=True)
        mapped.add_band(sequences, mapped.scalars["most_queries"], mapped.scalars["most_keys"])
        packs = "packed_mask" in mapped.arrays
        return mapped.call(lists_kernel(target.arch, sequences, problem.options.functions, packs))


@Interned
def lists_kernel(arch: Arch, sequences: SequenceSpec, functions: Subgraph, packs: bool) -> Kernel:
    lists = [
        Operand("query_lists", "i32", (*_LEADING, "rows", "row_entries"), "output"),
        Operand("key_lists", "i32", (*_LEADING, "columns", "column_entries"), "output"),
        *[packed_mask("output")] * packs,
    ]
    signature = (*function_operands(sequences, functions), *lists, *scalar_operands(sequences, functions))
    body = functools.partial(_body, sequences=sequences, functions=functions, packs=packs)
    return Kernel(
        "block_lists",
        arch,
        signature,
        [variant("block_lists", arch, x, None, body) for x in _cases(signature, functions)],
    )


def _cases(signature: tuple[Operand, ...], functions: Subgraph) -> Iterator[Assumptions]:
    yield from with_aligned_captures(usual := Assumptions(signature, frozenset(), 32), functions)
    yield from (usual, Assumptions(signature, frozenset(), 64))


def _body(builder: ModuleBuilder, sequences: SequenceSpec, functions: Subgraph, packs: bool) -> None:
    with builder.launch("classify_blocks", threads=_THREADS, overlaps=True):
        batch, head, row, column = rl.grid(*_kinds(builder).shape[1:])
        corner = Corner(Sequence(builder, sequences, batch), head, row * LISTED_BLOCK, column * LISTED_BLOCK)
        kind = _classify(functions, corner, packs)
        # A tile of keys has to hide the queries past the end too.
        overhangs = corner.query + LISTED_BLOCK > corner.sequence.queries
        for side, each in enumerate((kind, rl.minimum(kind, rl.where(overhangs, _IN_PART, _WHOLE)))):
            rl.store(each, _kinds(builder).tile((side, batch, head, row, column), (1, 1)))
    with builder.launch("list_blocks", threads=_ENTRIES_AT_ONCE, overlaps=True):
        _, batches, heads, rows, columns = (kinds := _kinds(builder)).shape
        batch, head, line = rl.grid(batches, heads, rows + columns)
        with rl.when(line < rows):
            _write_list(kinds[0, batch, head, line], builder.operand("query_lists")[batch, head, line])
        with rl.when(line >= rows):
            _write_list(kinds[1, batch, head].T[line - rows], builder.operand("key_lists")[batch, head, line - rows])


def _kinds(builder: ModuleBuilder) -> rl.View:
    """Of each block, for the lists of the queries and for those of the keys."""
    return workspace_array(builder, "kinds", i32, (2, *map(builder.size, (*_LEADING, "rows", "columns"))))


def _classify(functions: Subgraph, corner: Corner, packs: bool) -> rl.Tile:
    # Each thread has the keys of one word, so packing them takes no shuffle.
    layout = Distribution(along_lines((_ROWS_AT_ONCE, LISTED_BLOCK), _THREADS, 1, WORD_BITS))
    sequence, like = corner.sequence, rl.full(layout, 0, "i8")
    of_words = _packed(like)
    sees, misses = rl.full(of_words, 0, i32), rl.full(of_words, 0, i32)
    is_near = corner.key < sequence.keys_seen_by(corner.query + LISTED_BLOCK - 1)
    is_near &= True if sequence.lower is None else corner.key + LISTED_BLOCK > corner.query + sequence.lower
    stop = rl.where(is_near, rl.minimum(corner.query + LISTED_BLOCK, sequence.queries), corner.query)
    for row in rl.loop(corner.query, stop, _ROWS_AT_ONCE):
        words = _packed(_kept(functions, rows := corner._replace(query=row), like))
        sees |= (words != 0).astype(i32)
        misses |= (sequence.has_queries(words, rows) & (words != -1)).astype(i32)
        if packs:
            all_words = sequence.builder.operand("packed_mask")[sequence.batch, corner.head].T
            rl.store(words, all_words.tile((row, corner.key // WORD_BITS), words.shape))
    return rl.max(rl.max(sees, 1), 0) * (_WHOLE - rl.max(rl.max(misses, 1), 0))


def _kept(functions: Subgraph, corner: Corner, like: rl.Tile) -> rl.Tile:
    assert functions.keep is not None
    inside = corner.sequence.in_band(like, corner) & corner.sequence.has_queries(like, corner)
    return inside & FunctionValues(functions, corner, like, lambda: inside).compute(functions.keep)


def _packed(kept: rl.Tile) -> rl.Tile:
    rows, columns = kept.shape
    bits = kept.astype(i32).reshape(rows, columns // WORD_BITS, WORD_BITS)
    return rl.sum(bits << rl.coordinates(bits, 2, i32), 2).reshape(rows, columns // WORD_BITS)


def _write_list(kinds: rl.View, line: rl.View) -> None:
    (length,), total = kinds.shape, rl.full((1,), 0, i32)
    for place, kind in enumerate((_IN_PART, _WHOLE)):
        for end in rl.loop(0, length, _ENTRIES_AT_ONCE):
            first = length - end - _ENTRIES_AT_ONCE
            found = (rl.load(kinds.tile((first,), (_ENTRIES_AT_ONCE,)), padding=_HIDDEN) == kind).astype(i32)
            count = rl.sum(found)
            places = rl.where(found == 1, 2 + total + count - rl.cumsum(found), line.shape[0])
            rl.scatter((rl.coordinates(found, 0) + first).astype(i32), line, places)
            total += count
        rl.store(total, line.tile((place,), (1,)))
