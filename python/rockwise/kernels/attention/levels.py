"""The levels from which the backward pass computes the weights again.

A row's level is its log-sum-exp. Under huge scores, or a mask such as -1e9 over a whole row, that is too *coarse* in
f32. The launch for dq then finds the row's max and sum again, and hands them to the launch for dk and dv.
"""

from __future__ import annotations

import math
from typing import Any

from rockwise import lang as rl
from rockwise.base.dtypes import f32, i32
from rockwise.ir.dialect import rock
from rockwise.ir.number import Number, constant
from rockwise.ir.types import integer_type, scalar_type
from rockwise.kernels.attention.config import AttentionSpec
from rockwise.kernels.attention.launch import Launch, for_each_row, group_size, query_lines, share_of, workspace
from rockwise.kernels.attention.scores import LOWEST, Corner, Scores
from rockwise.lang.module_builder import ModuleBuilder

_ROWS_AT_ONCE = 2048


def levels_of(program: ModuleBuilder, form: AttentionSpec, lse: rl.Tile) -> tuple[rl.Tile, rl.Tile]:
    """The level at which each row's weights sum to 1, and whether it is coarse.

    Up to these bounds, its rounding moves a weight by about 1e-4 for 16-bit operands, and 4e-6 for f32.
    """
    level, sees_keys = lse * Scores(program, form).levels_per_nat, lse != -math.inf
    return rl.where(sees_keys, level, math.inf), sees_keys & (abs(level) > (1024 if form.dtype.bits == 16 else 64))


def flag_coarse_rows(program: ModuleBuilder, form: AttentionSpec, batch: Any, kv_head: Any) -> None:
    """Notes whether any head that shares this head of k and v has a coarse row."""
    found, group = rl.full((1, _ROWS_AT_ONCE), False), group_size()
    for member in rl.loop(group):
        for row in rl.loop(0, program.size("queries"), _ROWS_AT_ONCE):
            lse = rl.load(program.operand("lse").tile((batch, kv_head * group + member, row), found.shape), like=found)
            found |= levels_of(program, form, lse)[1]
    rl.store(rl.max(found.astype("f32")), _flags(program).tile((batch, kv_head), (1, 1)))


def has_coarse_rows(launch: Launch, batch: Any, kv_head: Any) -> Number:
    """Read as a scalar, so that the compiler knows that the whole block agrees on it."""
    flags, place = _flags(launch.program)._resolved.buffer, batch * launch.kv_heads + kv_head
    return Number(rock.global_load(flags, place, constant(1, integer_type(1)), result=scalar_type(f32)).result) > 0


def _flags(program: ModuleBuilder) -> rl.View:
    return workspace(program, "coarse_flags", (program.size("batch"), program.size("kv_heads")))


class RunningLevels:
    """The levels of a tile of queries. Those of coarse rows follow the keys seen so far, as in the forward pass.

    Such a level applies to the scores less their `peak`, which the key `top` has. Other rows have 0 and -1 for these.
    """

    def __init__(self, launch: Launch, origin: tuple[Any, ...], like: rl.Tile) -> None:
        self.launch, self.origin = launch, origin
        lse = rl.load(launch.program.operand("lse").tile(origin, (1, launch.config.block_m)).T, like=like)
        self.level, self.is_coarse = levels_of(launch.program, launch.form, lse)
        self.peak = rl.where(self.is_coarse, for_each_row(like, LOWEST), 0.0)
        self.top, self.total = rl.full(self.peak, -1, i32), for_each_row(like, 0)

    def update(self, masked: rl.Tile, corner: Corner, sums: rl.Tile) -> None:
        """Subtracts the new peak from the scores in place, and brings the sums of earlier steps to the new level."""
        scores, is_coarse = self.launch.scores, self.is_coarse
        peak = rl.where(is_coarse, rl.maximum(self.peak, rl.max(masked, ignore_nan=True)), 0.0)
        masked -= peak
        top = rl.max(rl.where(masked == 0, rl.coordinates(masked, 1, i32), -1))
        self.top.assign(rl.where(is_coarse & (top >= 0), top + corner.key, self.top))
        earlier = self.total * scores.exp(scores.level(self.peak - peak))
        self.total.assign(earlier + rl.sum(scores.exp(scores.level(masked))))
        self.peak.assign(peak)
        self.level.assign(rl.where(is_coarse, scores.log(rl.maximum(self.total, 1)), self.level))
        sums *= rl.where(is_coarse, earlier * share_of(self.total), 1.0)

    def store_peaks(self) -> None:
        views = _peaks_and_tops(self.launch.program, self.origin, self.launch.config.block_m)
        for tile, view in zip((self.peak, self.top), views, strict=True):
            rl.store(tile, view)


def subtract_peaks(launch: Launch, masked: rl.Tile, corner: Corner) -> None:
    """Subtracts in place what `RunningLevels` stored.

    These scores come from transposed products, which need not round as those did, and one step of a huge score would
    make its weight 0 or infinite. So the top key gets exactly 0, and no other gets more.
    """
    peak, top = (rl.load(x, like=masked) for x in _peaks_and_tops(launch.program, corner[:3], masked.shape[0]))
    below = rl.minimum(masked - peak, rl.where(top < 0, math.inf, 0.0))
    masked.assign(rl.where(rl.coordinates(masked, 1, i32) + corner.key == top, 0.0, below))


def _peaks_and_tops(program: ModuleBuilder, origin: tuple[Any, ...], count: int) -> list[rl.View]:
    """As columns. Only heads with coarse rows have them."""
    batch, head, row = origin
    lines = query_lines(program, "peaks", 1), query_lines(program, "tops", 1, i32)
    return [line.tile((batch, head, 0, row), (1, count)).T for line in lines]
