"""Attention: two matmuls around a softmax that is kept up to date as the keys go by."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Any

from rockwise import lang as rl
from rockwise.abi.configs import AttentionConfig
from rockwise.base.dtypes import f32
from rockwise.kernels.attention import dropout
from rockwise.kernels.attention.config import MAX_SPLITS, AttentionSpec, holds_queries_in_registers
from rockwise.kernels.attention.functions import FunctionValues
from rockwise.kernels.attention.schedule import (
    Part,
    Parts,
    Schedule,
    fill_between_sequences,
    for_each_row,
    reciprocal_or_zero,
    scheduled_launch,
)
from rockwise.kernels.attention.scores import LOWEST, Scores, ScoreTile
from rockwise.kernels.attention.sequences import Corner, Sequence
from rockwise.kernels.attention.walks import Walk, key_blocks, past_keys
from rockwise.lang.module_builder import ModuleBuilder, host_value
from rockwise.lang.workspaces import workspace_array
from rockwise.ops.attention.subgraphs import SCORE

_MERGED_SPLITS, _MERGED_COLUMNS = 8, 32  # At once, in each wave.


def forward(builder: ModuleBuilder, spec: AttentionSpec, config: AttentionConfig) -> None:
    parts = Parts(spec, config, spec.value_width)
    with scheduled_launch(builder, "attention", spec, config) as schedule:
        leading = [schedule.batches, schedule.heads, *[_splits()] * spec.is_split, *parts.axes]
        for batch, head, *others, row in schedule.tiles(leading, schedule.queries, longest_last=True):
            sequence, part = schedule.sequence(batch), parts.at(others[spec.is_split :])
            with schedule.if_within(row, sequence.queries):
                _QueryTile(schedule, sequence, head, row, part).run(*others[: spec.is_split])
    if spec.sequences.lengths == "packed":
        with builder.launch("attention_fill", threads=128, overlaps=True):
            fill_between_sequences(builder, {"out": 0} | ({"lse": -math.inf} if spec.has_lse else {}))
    if spec.is_split:
        with builder.launch("attention_combine", threads=builder.arch.wave_size, overlaps=True):
            _combine(builder, spec)


class _QueryTile:
    """The accumulator and the row sums are relative to `row_max` so far. Keys are taken from the last block down."""

    def __init__(self, schedule: Schedule, sequence: Sequence, head: Any, row: Any, part: Part) -> None:
        self.schedule, self.spec, self.config, self.scores = schedule, schedule.spec, schedule.config, schedule.scores
        self.sequence, self.head, self.kv_head, self.row = sequence, head, head // schedule.group, row
        self.part, self.accumulator = part, schedule.accumulator(part.width)
        self.row_max = for_each_row(self.accumulator, LOWEST)
        self.row_sums = rl.full(self._partial_sums(schedule.accumulator_of_scores()), 0)
        if schedule.takes_chunks:
            return
        queries = self._queries(Part(0, self.spec.head_width))
        if holds_queries_in_registers(schedule.builder.arch, self.spec, self.config):
            self.queries: Any = rl.load(queries)
        else:
            (self.queries,) = schedule.hold(queries)

    def run(self, split: Any = None) -> None:
        walk, run = self._walk(split), self._overlapped if self.config.overlap_softmax else self._in_order
        if self.spec.sequences.lengths and self.schedule.streams_by_tma:
            steps, rest = self.schedule.overhanging(walk, self.sequence.keys)
            for step in steps:
                self._step(walk.block(step), True, overhangs=True)
            walk = rest
        needs_a_step = self.config.overlap_softmax and not self._always_takes_a_step
        with rl.when(walk.start < walk.stop) if needs_a_step else contextlib.nullcontext():
            run(walk)
        builder, corner = self.schedule.builder, Corner(self.sequence, self.head, self.row, 0)
        row_sum = rl.sum(self.row_sums).like(self.row_max)
        if split is None:
            _finish(builder, self.spec, corner, self.part, self.accumulator, self.row_max, row_sum)
            return
        (sums, *statistics), origin = _of_splits(builder, self.spec), (self.sequence.batch, self.head, split, self.row)
        # Most rows are padding. With a third axis the tile is not staged in LDS, and only the others cost a store.
        shape = 1, *self.accumulator.shape
        rl.store(self.accumulator.reshape(*shape), sums.tile((*origin, self.part.column), shape))
        with self.part.if_first():
            for tile, array in zip((self.row_max, row_sum), statistics, strict=True):
                rl.store(tile, array.tile((*origin, 0), tile.shape))

    @property
    def _always_takes_a_step(self) -> bool:
        """Then a tile that sees no keys takes one in which all are hidden, which spares the others a branch."""
        return self.spec.sequences.is_plain and self.spec.functions.keep is None

    def _walk(self, split: Any) -> Walk:
        if not self._always_takes_a_step:
            walk = past_keys(self.spec, self.config, self.sequence, self.head, self.row)
            return walk if split is None else walk.part(split, _splits())
        (whole, stop), start = key_blocks(self.config, self.sequence, self.row), 0
        if split is not None:
            share = rl.ceil_div(stop, _splits())
            start, stop = split * share, stop.minimum((split + 1) * share)
        stop = stop.maximum(start + 1)
        return Walk(0, stop - whole, stop - start, lambda step: stop - 1 - step)

    def _in_order(self, walk: Walk) -> None:
        for step, is_edge in self.schedule.steps(walk):
            self._step(walk.block(step), is_edge)

    def _step(self, block: Any, is_edge: Any, *, overhangs: bool = False) -> None:
        weights, decay = self._softmax(self._qk(block), block, is_edge)
        self.accumulator *= decay
        self._add_values(weights.astype(self.spec.dtype), block, overhangs=overhangs)

    def _overlapped(self, walk: Walk) -> None:
        first = walk.block(walk.start)
        weights_of_first, decay_of_first = self._softmax(self._qk(first), first, True)
        if self.spec.sequences.lengths:  # The overhanging steps came earlier.
            self.accumulator *= decay_of_first
        waiting = weights_of_first.astype(self.spec.dtype)
        for step, is_edge in self.schedule.steps(walk._replace(start=walk.start + 1)):
            block = walk.block(step)
            qk = self._qk(block)
            self._add_values(waiting, walk.block(step - 1))
            weights, decay = self._softmax(qk, block, is_edge)
            self.accumulator *= decay
            waiting.assign(weights)
        self._add_values(waiting, walk.block(walk.stop - 1))

    def _qk(self, block: Any) -> rl.Tile:
        """Keys past the end may hold anything, since their scores are replaced."""
        keys_of = functools.partial(self._block_of, self.schedule.k, block, is_masked=False)
        if self.schedule.takes_chunks:
            return self.schedule.matmul_in_chunks(self._queries, keys_of, self.spec.head_width)
        keys = keys_of(Part(0, self.spec.head_width))
        return self.schedule.matmul(self.queries, *rl.prefetch(keys, depth=self.config.stages, ring="keys"))

    def _queries(self, part: Part) -> rl.View:
        origin, shape = (self.head, self.row, part.column), (self.config.block_m, part.width)
        return self.sequence.of_queries(self.schedule.q, origin, shape, is_masked=False)

    def _add_values(self, weights: rl.Tile, block: Any, *, overhangs: bool = False) -> None:
        is_masked = overhangs or not self.schedule.streams_by_tma
        values = self._block_of(self.schedule.v, block, self.part, is_masked=is_masked)
        layout = None if self.spec.widens_values else self._layout_of(values)
        if overhangs or self.schedule.takes_chunks:
            values = rl.load_shared(values, layout=layout)
        else:
            (values,) = rl.prefetch(values, depth=self.config.stages, layouts=[layout], ring="values")
        rl.gemm(weights, self._widened(values) if self.spec.widens_values else values, self.accumulator)

    def _layout_of(self, values: rl.View) -> Any:
        return rl.operand_layout(self.accumulator, values, 0, other_is_a_result=True)

    def _widened(self, values: rl.View) -> rl.View:
        """In fp8 the weights would keep four bits, and Hopper could read v only with its keys contiguous."""
        new_tile = functools.partial(rl.shared, values.shape, self.spec.dtype, contiguous_axis=1)
        rl.store(rl.load(values).astype(self.spec.dtype), wide := new_tile(layout=self._layout_of(new_tile())))
        return wide

    def _block_of(self, array: rl.View, block: Any, part: Part, *, is_masked: bool) -> rl.View:
        # The scalar unit adds only an offset that is known to have no sign.
        block = rl.maximum(block, 0) if self.schedule.builder.arch.buffer_flags else block
        shape = self.config.block_n, part.width
        return self.sequence.of_keys(
            array, self.kv_head, block * shape[0], shape, column=part.column, is_masked=is_masked
        )

    def _softmax(self, qk: rl.Tile, block: Any, is_edge: Any) -> tuple[rl.Tile, rl.Tile | float]:
        """A block's weights, and the factor that rescales earlier sums to the new max."""
        corner = Corner(self.sequence, self.head, self.row, block * self.config.block_n)
        scores = ScoreTile(self.spec, qk, corner, is_edge, stages=self.config.stages).masked
        if not self.spec.has_softmax:
            return scores, 1.0
        # A NaN shows in its weight anyway, so the max may be of whichever kind is cheaper.
        row_max = rl.maximum(self.row_max, rl.max(scores, ignore_nan=not self.schedule.builder.arch.has_maximum3))
        weights, decay = self.scores.weights_below(scores, row_max), self.scores.decay(self.row_max, row_max)
        self.row_max.assign(row_max)
        self.row_sums.assign(rl.fma(self.row_sums, decay, self._partial_sums(weights)))
        return rl.where(dropout.kept(scores, corner), weights, 0.0) if self.spec.dropout else weights, decay

    def _partial_sums(self, weights: rl.Tile) -> rl.Tile:
        """A row is dealt out to a few lanes, in runs. Each keeps a sum of its own, so a step needs no shuffle."""
        (rows, columns), arch = weights.shape, self.schedule.builder.arch
        if self.config.overlap_softmax:
            lanes, run = 4, 2
        elif holds_queries_in_registers(arch, self.spec, self.config):
            lanes, run = 2 if min(rows * arch.wave_size // self.config.threads, columns) >= 32 else 4, 4
        else:
            return rl.sum(weights)
        return rl.sum(rl.sum(weights.reshape(rows, columns // (lanes * run), lanes, run), 1), 3).reshape(rows, lanes)


def _finish(
    builder: ModuleBuilder,
    spec: AttentionSpec,
    corner: Corner,
    part: Part,
    accumulator: rl.Tile,
    row_max: rl.Tile,
    row_sum: rl.Tile,
) -> None:
    scores, (sequence, head, row, _) = Scores(builder, spec), corner

    def lse_of_keys() -> rl.Tile:
        above_max = rl.fast_log2(row_sum * rl.fast_reciprocal(scores.weights_below(row_max, row_max)))
        return rl.fma(above_max, math.log(2), scores.in_nats(row_max))

    factor, lse = (rl.fast_reciprocal if spec.is_nan_without_keys else reciprocal_or_zero)(row_sum), None
    if spec.sinks:
        lse, sinks = lse_of_keys(), scores.sinks(row_max, corner)
        lead = rl.where(lse == -math.inf, -math.inf, lse - sinks)
        factor, lse = factor * rl.sigmoid(lead), rl.maximum(lse, sinks) + rl.log1p(rl.exp(-abs(lead)))
    out = sequence.of_queries(builder.operand("out"), (head, row, part.column), accumulator.shape)
    factor = factor * scores.dropout_scale if spec.dropout else factor
    result = accumulator * factor if spec.has_softmax else accumulator
    if spec.epilogue.score is not None:
        values = FunctionValues(spec.epilogue, corner._replace(key=part.column), result)
        result = values.compute(spec.epilogue.score, {SCORE: result})
    rl.store(result, out)
    if spec.has_lse:
        lse = lse_of_keys() if lse is None else lse
        with part.if_first():
            rl.store(lse.T, sequence.of_queries(builder.operand("lse"), (head, row), lse.T.shape))


def _splits() -> Any:
    return host_value("splits", min=1, max=MAX_SPLITS)


def _of_splits(builder: ModuleBuilder, spec: AttentionSpec) -> list[rl.View]:
    """The accumulator, row max and row sum of each split, as (batch, heads, splits, queries, width)."""
    shape = builder.size("batch"), builder.size("heads"), _splits(), builder.size("queries")
    widths = {"accumulators": spec.value_width, "row_maxes": 1, "row_sums": 1}
    return [workspace_array(builder, name, f32, (*shape, width)) for name, width in widths.items()]


def _combine(builder: ModuleBuilder, spec: AttentionSpec) -> None:
    """A wave merges all the splits of some columns of one row, always in the same order.

    The waves start early, and so crowd onto the few multiprocessors that have room. Every instruction counts there.
    """
    batch, head, row, number = rl.grid(
        *map(builder.size, ("batch", "heads", "queries")), spec.value_width // _MERGED_COLUMNS
    )
    part, decay = Part(number * _MERGED_COLUMNS, _MERGED_COLUMNS), Scores(builder, spec).decay
    all_sums, *statistics = (x[batch, head, :, row] for x in _of_splits(builder, spec))

    def load(first: Any) -> tuple[rl.Tile, rl.Tile, rl.Tile]:
        sums = rl.load(all_sums.tile((first, part.column), (_MERGED_SPLITS, part.width)))
        maxes, totals = (x.tile((first, 0), (_MERGED_SPLITS, 1)) for x in statistics)
        return sums, rl.load(maxes, like=sums, padding=LOWEST), rl.load(totals, like=sums)

    accumulator, row_maxes, row_sums = load(0)
    for first in rl.loop(_MERGED_SPLITS, _splits(), _MERGED_SPLITS):
        sums, maxes, totals = load(first)
        larger = rl.maximum(row_maxes, maxes)
        old, new = decay(row_maxes, larger), decay(maxes, larger)
        accumulator.assign(accumulator * old + sums * new)
        row_sums.assign(row_sums * old + totals * new)
        row_maxes.assign(larger)
    shares = decay(row_maxes, row_max := rl.max(row_maxes, 0))
    corner = Corner(Sequence(builder, spec.sequences, batch), head, row, 0)
    _finish(builder, spec, corner, part, rl.sum(accumulator * shares, 0), row_max, rl.sum(row_sums * shares, 0))
