"""From `q @ k.T` to weights: the scale, the masks and the dropout."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from rockwise import lang as rl
from rockwise.base import dtypes
from rockwise.kernels.attention.config import AttentionSpec
from rockwise.lang.module_builder import ModuleBuilder, host_scalar
from rockwise.ops import philox

LOG2_E = math.log2(math.e)
LOWEST = -float.fromhex("0x1.fffffep127")  # Where a running max starts: -inf minus -inf would be NaN.
_MANTISSA_BITS = 23
_EXPONENT_MASK = 0xFF << _MANTISSA_BITS


class Corner(NamedTuple):
    """Where a tile of scores starts."""

    batch: Any
    head: Any
    query: Any
    key: Any


class Scores:
    """Tiles here have queries as rows. If the spec folds the scale, scores lack it, and scaled scores are in base 2."""

    def __init__(self, builder: ModuleBuilder, spec: AttentionSpec) -> None:
        self._spec, self._mask = spec, builder.operand("mask") if spec.mask else None
        self._heads, self._queries, self._keys = map(builder.size, ("heads", "queries", "keys"))
        self.scale, self._diagonal = builder.scalar("scale"), builder.scalar("diagonal")
        self.lse_scale = LOG2_E if spec.folds_scale else 1.0
        if spec.dropout:
            self._builder, self._dropout, self.dropout_scale = (
                builder,
                builder.scalar("dropout"),
                builder.scalar("dropout_scale"),
            )

    def keys_seen_by(self, query: Any) -> Any:
        return rl.maximum(rl.minimum(query + (self._diagonal + 1), self._keys), 0)

    def first_query_to_see(self, key: Any) -> Any:
        return rl.maximum(key - self._diagonal, 0)

    def masked(self, qk: rl.Tile, corner: Corner, is_edge: Any) -> rl.Tile:
        """The scores, with -inf for hidden keys. `is_edge` tells, at compile time or later, if any may be too late."""
        scores = qk if self._spec.folds_scale else qk * self.scale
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
        seen = self.keys_seen_by(_coordinates(scores, 0) + corner.query) - corner.key
        first, first_of_row = (
            columns.registers([0] * x.layout.registers).reinterpret(x.layout) for x in (columns, seen)
        )
        return rl.where(columns - first < seen - first_of_row, scores, -math.inf)

    def scaled(self, scores: rl.Tile) -> rl.Tile:
        return scores * (self.scale * LOG2_E) if self._spec.folds_scale else scores

    def in_nats(self, scores: rl.Tile) -> rl.Tile:
        return scores * self.scale if self._spec.folds_scale else scores

    def log(self, row_sum: rl.Tile) -> rl.Tile:
        """The inverse of `exp`."""
        return rl.fast_log2(row_sum) if self._spec.folds_scale else rl.fast_log2(row_sum) * math.log(2)

    def exp(self, scaled: rl.Tile) -> rl.Tile:
        return rl.fast_exp2(scaled if self._spec.folds_scale else scaled * LOG2_E)

    def weights(self, scores: rl.Tile, scaled_lse: rl.Tile) -> rl.Tile:
        """The exponentials of the scores, relative to each row's scaled log-sum-exp."""
        return self.exp(
            rl.fma(scores, self.scale * LOG2_E, -scaled_lse) if self._spec.folds_scale else scores - scaled_lse
        )

    def weights_below(self, scores: rl.Tile, row_max: rl.Tile) -> rl.Tile:
        """The exponentials of the scores, times a factor for each row that puts that of its max between 2^-8 and 2^8.

        Where the scale is folded, the factor comes from the rounding of the scaled max, and cancels in the softmax.
        """
        if not self._spec.folds_scale:
            return self.exp(scores - row_max)
        scale = self._row_scale(row_max)
        return self.exp(rl.fma(scores, scale, -(row_max * scale)))

    def decay(self, earlier: rl.Tile, row_max: rl.Tile) -> rl.Tile:
        """What turns the `weights_below` an earlier max into those below this one."""
        if not self._spec.folds_scale:
            return self.exp(earlier - row_max)
        scale = self._row_scale(row_max)
        return self.exp(earlier * scale - row_max * scale)

    def _row_scale(self, row_max: rl.Tile) -> rl.Tile:
        """The scale in base 2, but no more than the power of two that brings a row's max to between 2^27 and 2^28.

        Beyond that, the rounding of the scaled max would take f16 weights out of range. A power of two rounds nothing.
        Neighbouring scaled scores are then 16 apart, so under either scale only the max and its ties count.
        """
        # Positive floats are ordered as their bits are. As an unsigned integer, this may also exceed the largest.
        bound = (~rl.bitcast(row_max, "i32") & _EXPONENT_MASK) + (26 << _MANTISSA_BITS)
        usual = rl.bitcast(rl.full(row_max, self.scale * LOG2_E), "u32")
        return rl.bitcast(rl.minimum(rl.bitcast(bound, "u32"), usual), "f32")

    def kept(self, scores: rl.Tile, corner: Corner) -> rl.Tile:
        """Which weights the dropout spares. That depends only on their positions in (batch, heads, queries, keys)."""
        head = rl.full(rows := _coordinates(scores, 0, "i64"), corner.batch) * self._heads + corner.head
        starts = (head * self._queries + corner.query + rows) * self._keys + corner.key
        positions = rl.coordinates(scores, 1, "i64") + starts
        return (
            philox.uniform(positions, self._random_state("seed", scores), self._random_state("offset", scores))
            >= self._dropout
        )

    def _random_state(self, name: str, like: rl.Tile) -> Any:
        if next(x.role for x in self._builder.assumptions.signature if x.name == name) == "scalar":
            return host_scalar(name, dtypes.i64)
        return rl.load(self._builder.operand(name), like=like).astype("i64").like(like)


def _coordinates(tile: rl.Tile, axis: int, dtype: Any = None) -> rl.Tile:
    """With length 1 along the other axis."""
    return rl.coordinates(tile.layout.reduced(1 - axis), axis, dtype)
