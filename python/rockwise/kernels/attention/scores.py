"""From `q @ k.T` to weights: the scale and the masks."""

from __future__ import annotations

import math
from typing import Any

from rockwise import lang as rl
from rockwise.base import dtypes
from rockwise.kernels.attention.config import AttentionSpec
from rockwise.kernels.attention.functions import FunctionValues, captured_tile
from rockwise.kernels.attention.sequences import Corner, coordinates
from rockwise.lang.module_builder import ModuleBuilder
from rockwise.ops.attention.subgraphs import ARRAY, PACKED_MASK, SCORE, SCORE_GRADIENT, Captured

LOG2_E = math.log2(math.e)
LOWEST = -float.fromhex("0x1.fffffep127")  # Where a running max starts: -inf minus -inf would be NaN.
_MANTISSA_BITS = 23
_EXPONENT_MASK = 0xFF << _MANTISSA_BITS


class Scores:
    """Tiles here have queries as rows. If the spec folds the scale, scores lack it, and scaled scores are in base 2."""

    def __init__(self, builder: ModuleBuilder, spec: AttentionSpec) -> None:
        self._spec, self.scale = spec, builder.scalar("scale")
        self.lse_scale = LOG2_E if spec.folds_scale else 1.0
        if spec.dropout:
            self.dropout_scale = builder.scalar("dropout_scale")

    def sinks(self, column: rl.Tile, corner: Corner) -> rl.Tile:
        """For each row, in nats."""
        assert self._spec.sinks
        view = captured_tile(corner, self._spec.sinks, column.shape)
        return rl.load(view, layout=column.layout.broadcast_from(view.shape)).astype(dtypes.f32)

    def from_nats(self, scores: rl.Tile) -> rl.Tile:
        return scores / self.scale if self._spec.folds_scale else scores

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


class ScoreTile:
    """`masked` has the scores after the functions, with -inf for hidden keys, or without a softmax 0.

    `is_edge` tells, at compile time or later, whether any may be hidden. With `hides_rows`, so are queries past
    the end.
    """

    def __init__(
        self, spec: AttentionSpec, qk: rl.Tile, corner: Corner, is_edge: Any, *, stages: int, hides_rows: bool = False
    ) -> None:
        self._spec, self._corner, self._like, self._stages = spec, corner, qk, stages
        self._is_edge, self._hides_rows = is_edge, hides_rows
        self.masked = qk if spec.folds_scale else qk * corner.sequence.builder.scalar("scale")
        if spec.functions.score is not None:
            self._values = FunctionValues(spec.functions, corner, qk, self._is_used, self._prefetched)
            self.masked = self._values.compute(spec.functions.score, {SCORE: self.masked})
        hidden = -math.inf if spec.has_softmax else 0.0
        if is_edge is True:
            self.masked = rl.where(self._is_visible(), self.masked, hidden)
        elif is_edge is not False:
            with rl.when(is_edge):
                self.masked.assign(rl.where(self._is_visible(), self.masked, hidden))

    def gradient(self, weights: rl.Tile, slopes: rl.Tile) -> rl.Tile:
        """That of the scaled scores, from the weights and the slopes that those have in the softmax."""
        if (step := self._spec.functions.gradient) is None:
            return weights * slopes
        return rl.where(weights == 0, 0.0, self._values.compute(step, {SCORE_GRADIENT: weights * slopes}))

    def _is_visible(self) -> rl.Tile:
        functions, corner, like = self._spec.functions, self._corner, self._like
        if functions.keep is not None and functions.steps[functions.keep].op is PACKED_MASK:
            return FunctionValues(functions, corner, like).compute(functions.keep)  # It holds the band too.
        visible = corner.sequence.in_band(like, corner)
        if self._hides_rows:
            visible = visible & corner.sequence.has_queries(like, corner)
        return (
            visible
            if functions.keep is None
            else visible & FunctionValues(functions, corner, like).compute(functions.keep)
        )

    def _is_used(self) -> rl.Tile:
        has_queries = self._corner.sequence.has_queries(self._like, self._corner)
        if self._is_edge is not False:
            return has_queries & self._is_visible()
        return has_queries & (coordinates(self._like, 1) < self._corner.sequence.keys - self._corner.key)

    def _prefetched(self, array: Captured, view: rl.View) -> rl.View:
        """Every step reads a dense bias, so it runs ahead as the keys do. LDS has room for one."""
        builder, functions = self._corner.sequence.builder, self._spec.functions
        dense = [x.attrs for x in functions.needed_for(functions.score) if x.op is ARRAY and x.attrs.is_dense]
        fits = (
            array.dtype.bits <= 32
            and self._spec.dtype.bits == 16
            and self._spec.head_width + self._spec.value_width <= 256
        )
        if not (dense[:1] == [array] and array.name in builder.assumptions.aligned and builder.arch.has_wgmma and fits):
            return view
        return rl.prefetch(view, depth=self._stages, ring="bias")[0]
