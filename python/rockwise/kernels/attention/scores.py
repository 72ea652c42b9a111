"""From products of queries and keys to weights: the scale, the masks and the dropout."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from rockwise import dtypes
from rockwise import lang as rl
from rockwise.kernels import philox
from rockwise.kernels.attention.config import Form
from rockwise.lang.program import Program, host_scalar

LOG2_E = math.log2(math.e)
LOWEST = -float.fromhex("0x1.fffffep127")  # Where a running peak starts: -inf minus -inf would be NaN.


class Corner(NamedTuple):
    """Where a tile of scores starts."""

    batch: Any
    head: Any
    query: Any
    key: Any


class Scores:
    """Tiles here have queries as rows. A *level* is a score once scaled, and in base 2 if the form folds the scale."""

    def __init__(self, program: Program, form: Form) -> None:
        self._form, self._mask = form, program.operand("mask") if form.mask else None
        self._heads, self._queries, self._keys = map(program.size, ("heads", "queries", "keys"))
        self.scale, self._diagonal = program.scalar("scale"), program.scalar("diagonal")
        self.levels_per_nat = LOG2_E if form.folds_scale else 1.0
        if form.dropout:
            self._program, self._dropout, self.boost = program, program.scalar("dropout"), program.scalar("boost")

    def keys_seen_by(self, query: Any) -> Any:
        return rl.maximum(rl.minimum(query + (self._diagonal + 1), self._keys), 0)

    def first_query_to_see(self, key: Any) -> Any:
        return rl.maximum(key - self._diagonal, 0)

    def masked(self, products: rl.Tile, corner: Corner, is_edge: Any) -> rl.Tile:
        """The scores, with -inf for hidden keys. `is_edge` tells, at compile time or later, if any may be too late."""
        scores = products if self._form.folds_scale else products * self.scale
        if self._mask is not None:
            mask = rl.load(self._mask.tile(corner, scores.shape), like=scores)
            scores = scores + mask if mask.dtype.is_float else rl.where(mask, scores, -math.inf)
        if isinstance(is_edge, bool):
            return self._cut(scores, corner) if is_edge else scores
        with rl.when(is_edge):
            scores.assign(self._cut(scores, corner))
        return scores

    def _cut(self, scores: rl.Tile, corner: Corner) -> rl.Tile:
        columns = rl.coordinates(scores, 1)
        # Counted from a thread's first, they are constants and need no registers.
        first = columns._registers().element(0)
        seen = self.keys_seen_by(_coordinates(scores, 0) + corner.query) - corner.key - first
        return rl.where(columns - first < seen, scores, -math.inf)

    def level(self, scores: rl.Tile) -> rl.Tile:
        return scores * (self.scale * LOG2_E) if self._form.folds_scale else scores

    def exp(self, levels: rl.Tile) -> rl.Tile:
        return rl.fast_exp2(levels if self._form.folds_scale else levels * LOG2_E)

    def weights(self, scores: rl.Tile, level: rl.Tile) -> rl.Tile:
        """The exponentials of the scores, relative to a level for each row."""
        return self.exp(rl.fma(scores, self.scale * LOG2_E, -level) if self._form.folds_scale else scores - level)

    def kept(self, scores: rl.Tile, corner: Corner) -> rl.Tile:
        """Which weights the dropout spares. That depends only on their positions in (batch, heads, queries, keys)."""
        head = rl.full(rows := _coordinates(scores, 0, "i64"), corner.batch) * self._heads + corner.head
        starts = (head * self._queries + corner.query + rows) * self._keys + corner.key
        positions = rl.coordinates(scores, 1, "i64") + starts
        return philox.uniform(positions, self._word("seed", scores), self._word("offset", scores)) >= self._dropout

    def _word(self, name: str, like: rl.Tile) -> Any:
        if next(x.role for x in self._program.assumptions.signature if x.name == name) == "scalar":
            return host_scalar(name, dtypes.i64)
        return rl.load(self._program.operand(name), like=like).astype("i64").like(like)


def _coordinates(tile: rl.Tile, axis: int, dtype: Any = None) -> rl.Tile:
    """With length 1 along the other axis."""
    return rl.coordinates(rl.Tile._empty(tile._distribution.reduced(1 - axis), tile.dtype), axis, dtype)
