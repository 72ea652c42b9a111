"""Which weights the dropout spares. That depends only on their positions in (batch, heads, queries, keys).

A block of Philox serves four neighbouring keys, but the matrix cores deal those out to several threads. So each thread
draws for a run of keys instead, and hands the answers round as the bits of a word.
"""

from __future__ import annotations

import math
from typing import Any

from rockwise import lang as rl
from rockwise.base.dtypes import i32, i64
from rockwise.kernels.attention.functions import unpacked
from rockwise.kernels.attention.sequences import Corner, longest
from rockwise.lang.module_builder import ModuleBuilder, host_scalar
from rockwise.layout.distribution import Distribution
from rockwise.layout.tiles import blocked
from rockwise.ops import philox
from rockwise.ops.attention.options import WORD_BITS


def kept(scores: rl.Tile, corner: Corner) -> rl.Tile:
    """For a tile of scores, and in its layout."""
    (rows, columns), threads = scores.shape, scores.layout.threads
    run = math.gcd(columns, WORD_BITS, max(rows * columns // threads, philox.WORDS))
    words = _draw(corner, rows, columns // run, run, threads)
    rl.store(words, in_lds := rl.shared(words.shape, i32))
    return unpacked(in_lds, scores)


def _draw(corner: Corner, rows: int, count: int, run: int, threads: int) -> rl.Tile:
    """`count` words for each row. A run may start inside a block of Philox, so it takes one block more."""
    builder, drawn = corner.sequence.builder, run + philox.WORDS
    along_keys = math.gcd(count, threads)
    grid = math.gcd(rows, threads // along_keys), along_keys, 1
    layout = Distribution(blocked((rows, count, drawn), threads, grid, (1, 1, drawn)))
    row, word = (rl.coordinates(layout.reduced(2), axis, i64) for axis in range(2))
    (queries, keys), places = longest(builder, corner.sequence.spec), rl.coordinates(layout, 2, i64)
    head = rl.full(row, corner.sequence.batch) * builder.size("heads") + corner.head
    starts = (head * queries + corner.query + row) * keys + corner.key + word * run
    positions, skipped = (starts & -philox.WORDS) + places, starts & philox.WORDS - 1
    seed, offset = (_random_state(builder, name, positions) for name in ("seed", "offset"))
    spared = philox.is_at_least(positions, seed, offset, builder.scalar("dropout"), runs_along=2)
    return (rl.sum(rl.where(spared, 1 << places, 0), 2) >> skipped).astype(i32).reshape(rows, count)


def _random_state(builder: ModuleBuilder, name: str, like: rl.Tile) -> Any:
    if next(x.role for x in builder.assumptions.signature if x.name == name) == "scalar":
        return host_scalar(name, i64)
    return rl.load(builder.operand(name), like=like).astype(i64).like(like)
