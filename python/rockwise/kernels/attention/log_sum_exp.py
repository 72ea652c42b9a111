"""The log-sum-exp from which the backward pass computes the weights again.

Under huge scores, or a mask such as -1e9 over a whole row, it is too *coarse* in f32. The launch for dq then finds
the row's max and sum again, and hands them to the launch for dk and dv.
"""

from __future__ import annotations

import math
from typing import Any

from rockwise import lang as rl
from rockwise.base.dtypes import f32, i32
from rockwise.kernels.attention.config import AttentionSpec
from rockwise.kernels.attention.schedule import Schedule, for_each_row, group_size, query_lines, reciprocal_or_zero
from rockwise.kernels.attention.scores import LOWEST, Scores
from rockwise.kernels.attention.sequences import Corner
from rockwise.lang.module_builder import ModuleBuilder
from rockwise.lang.workspaces import workspace_array

_ROWS_AT_ONCE = 2048


def scaled_lse_of(builder: ModuleBuilder, spec: AttentionSpec, lse: rl.Tile) -> tuple[rl.Tile, rl.Tile]:
    """Each row's log-sum-exp in the units of the scaled scores, and whether it is coarse.

    Up to these bounds, its rounding moves a weight by about 1e-4 for 16-bit operands, and 4e-6 for f32.
    """
    scaled_lse, sees_keys = lse * Scores(builder, spec).lse_scale, lse != -math.inf
    bound = 1024 if spec.dtype.bits == 16 else 64
    return rl.where(sees_keys, scaled_lse, math.inf), sees_keys & (abs(scaled_lse) > bound)


def flag_coarse_rows(builder: ModuleBuilder, spec: AttentionSpec, batch: Any, kv_head: Any) -> None:
    """Notes whether any head that shares this head of k and v has a coarse row."""
    found, group = rl.full((1, _ROWS_AT_ONCE), False), group_size()
    for member in rl.loop(group):
        for row in rl.loop(0, builder.size("queries"), _ROWS_AT_ONCE):
            lse = rl.load(builder.operand("lse").tile((batch, kv_head * group + member, row), found.shape), like=found)
            found |= scaled_lse_of(builder, spec, lse)[1]
    rl.store(rl.max(found.astype("f32")), _flags(builder).tile((batch, kv_head), (1, 1)))


def has_coarse_rows(schedule: Schedule, batch: Any, kv_head: Any) -> Any:
    """Read as a scalar, so that the compiler knows that the whole block agrees on it."""
    return (
        rl.load_scalar(_flags(schedule.builder), 0 if schedule.spec.sequences.lengths == "packed" else batch, kv_head)
        > 0
    )


def _flags(builder: ModuleBuilder) -> rl.View:
    return workspace_array(builder, "coarse_flags", f32, (builder.size("batch"), builder.size("kv_heads")))


class RunningLse:
    """The scaled log-sum-exp of a tile of queries. In coarse rows it follows the keys so far, as in the forward pass.

    There it is that of the scores less `row_max`, which the key `argmax` has. Other rows have 0 and -1 for these.
    """

    def __init__(self, schedule: Schedule, corner: Corner, like: rl.Tile) -> None:
        self.schedule, self.corner, (sequence, head, row, _) = schedule, corner, corner
        lse = rl.load(
            sequence.of_queries(schedule.builder.operand("lse"), (head, row), (1, schedule.config.block_m)).T, like=like
        )
        self.scaled_lse, self.is_coarse = scaled_lse_of(schedule.builder, schedule.spec, lse)
        self.row_max = rl.where(self.is_coarse, for_each_row(like, LOWEST), 0.0)
        self.argmax, self.row_sum = rl.full(self.row_max, -1, i32), for_each_row(like, 0)
        if schedule.spec.sinks:  # A sink is the first key.
            sinks = schedule.scores.from_nats(schedule.scores.sinks(self.row_max, corner))
            self.row_max.assign(rl.where(self.is_coarse, rl.minimum(rl.maximum(sinks, LOWEST), -LOWEST), 0.0))
            self.row_sum.assign(rl.where(self.row_max > LOWEST, 1.0, 0.0))

    def update(self, masked: rl.Tile, corner: Corner, accumulator: rl.Tile) -> None:
        """Subtracts the new max from the scores in place, and rescales the accumulator to the new log-sum-exp."""
        scores, is_coarse = self.schedule.scores, self.is_coarse
        row_max = rl.where(is_coarse, rl.maximum(self.row_max, rl.max(masked, ignore_nan=True)), 0.0)
        masked -= row_max
        argmax = rl.max(rl.where(masked == 0, rl.coordinates(masked, 1, i32), -1))
        self.argmax.assign(rl.where(is_coarse & (argmax >= 0), argmax + corner.key, self.argmax))
        earlier = self.row_sum * scores.exp(scores.scaled(self.row_max - row_max))
        self.row_sum.assign(earlier + rl.sum(scores.exp(scores.scaled(masked))))
        self.row_max.assign(row_max)
        self.scaled_lse.assign(rl.where(is_coarse, scores.log(rl.maximum(self.row_sum, 1)), self.scaled_lse))
        accumulator *= rl.where(is_coarse, earlier * reciprocal_or_zero(self.row_sum), 1.0)

    def store_maxes(self) -> None:
        views = _maxes_and_argmaxes(self.corner, self.schedule.config.block_m)
        for tile, view in zip((self.row_max, self.argmax), views, strict=True):
            rl.store(tile, view)


def subtract_maxes(masked: rl.Tile, corner: Corner) -> None:
    """Subtracts in place what `RunningLse` stored.

    These scores come from transposed matmuls, which need not round as those did, and one step of a huge score would
    make its weight 0 or infinite. So the key at the argmax gets exactly 0, and no other gets more.
    """
    views = _maxes_and_argmaxes(corner, masked.shape[0])
    row_max, argmax = rl.load(views[0], like=masked), rl.load(views[1], like=masked, padding=-1)
    below = rl.minimum(masked - row_max, rl.where(argmax < 0, math.inf, 0.0))
    masked.assign(rl.where(rl.coordinates(masked, 1, i32) + corner.key == argmax, 0.0, below))


def _maxes_and_argmaxes(corner: Corner, count: int) -> list[rl.View]:
    """As columns. Only heads with coarse rows have them."""
    (sequence, head, row, _), builder = corner, corner.sequence.builder
    lines = query_lines(builder, "row_maxes", 1), query_lines(builder, "argmaxes", 1, i32)
    return [sequence.of_queries(line, (head, 0, row), (1, count), axis=3).T for line in lines]
