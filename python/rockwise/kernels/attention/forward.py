"""Attention: two matrix products around a softmax that is kept up to date as the keys go by."""

from __future__ import annotations

import math
from typing import Any

from rockwise import lang as rl
from rockwise.kernels.attention.config import MAX_SPLITS, AttentionConfig, AttentionSpec
from rockwise.kernels.attention.launch import Launch, for_each_row, launching, share_of, workspace
from rockwise.kernels.attention.scores import LOWEST, Corner, Scores
from rockwise.lang.gemm import operand_layout
from rockwise.lang.module_builder import ModuleBuilder, host_value


def forward(program: ModuleBuilder, form: AttentionSpec, config: AttentionConfig) -> None:
    with launching(program, "attention", form, config) as launch:
        leading = [launch.batches, launch.heads, *[_splits()] * form.is_split]
        for batch, head, *split, row in launch.tiles(leading, launch.queries, longest_last=True):
            _QueryTile(launch, batch, head, row).run(*split)
    if form.is_split:
        with program.launch("attention_combine", threads=256, overlaps=True):
            _combine(program, form)


class _QueryTile:
    """`sums` and `totals` are relative to `peak`, the highest score so far. Keys are taken from the last block down."""

    def __init__(self, launch: Launch, batch: Any, head: Any, row: Any) -> None:
        self.launch, self.form, self.config, self.scores = launch, launch.form, launch.config, launch.scores
        self.batch, self.head, self.kv_head, self.row = batch, head, head // launch.group, row
        self.sums = launch.accumulator(self.form.value_width)
        self.peak = for_each_row(self.sums, LOWEST)
        self.totals = rl.full(self._partial_sums(launch.accumulator(self.config.block_n)), 0)
        queries = launch.q.tile((batch, head, row, 0), (self.config.block_m, self.form.head_width))
        (self.queries,) = rl.prefetch(queries, depth=self.config.held_stages)

    def run(self, split: Any = None) -> None:
        (whole, stop), start = self.launch.key_blocks(self.row), 0
        if split is not None:
            share = rl.ceil_div(stop, _splits())
            start, stop = split * share, stop.minimum((split + 1) * share)
        stop = stop.maximum(start + 1)  # A tile that sees no keys still takes a step, in which all are hidden.
        (self._skewed if self.config.skewed else self._in_order)(start, whole, stop)
        program, place = self.launch.program, (self.batch, self.head)
        total = rl.sum(self.totals).like(self.peak)
        if split is None:
            _finish(program, self.form, (*place, self.row), self.sums, self.peak, total)
        else:
            for tile, parts in zip((self.sums, self.peak, total), _parts(program, self.form), strict=True):
                rl.store(tile, parts.tile((*place, split, self.row, 0), tile.shape))

    def _in_order(self, start: Any, whole: Any, stop: Any) -> None:
        for step, is_edge in self.launch.steps(0, stop - whole, stop - start):
            block = stop - 1 - step
            weights, decay = self._softmax(self._products(block), block, is_edge)
            self.sums *= decay
            self._add_values(weights.astype(self.form.dtype), block)

    def _skewed(self, start: Any, whole: Any, stop: Any) -> None:
        waiting = self._softmax(self._products(stop - 1), stop - 1, True)[0].astype(self.form.dtype)
        for step, is_edge in self.launch.steps(1, stop - whole, stop - start):
            block = stop - 1 - step
            products = self._products(block)
            self._add_values(waiting, block + 1)
            weights, decay = self._softmax(products, block, is_edge)
            self.sums *= decay
            waiting.assign(weights)
        self._add_values(waiting, start)

    def _products(self, block: Any) -> rl.Tile:
        keys = self._block_of(self.launch.k, block, self.form.head_width)
        return self.launch.product(self.queries, *rl.prefetch(keys, depth=self.config.stages, ring="keys"))

    def _add_values(self, weights: rl.Tile, block: Any) -> None:
        values = self._block_of(self.launch.v, block, self.form.value_width)
        layouts = [operand_layout(self.sums, values, 0)]
        rl.gemm(weights, rl.prefetch(values, depth=self.config.stages, layouts=layouts, ring="values")[0], self.sums)

    def _block_of(self, array: rl.View, block: Any, width: int) -> rl.View:
        return array.tile((self.batch, self.kv_head, block * self.config.block_n, 0), (self.config.block_n, width))

    def _softmax(self, products: rl.Tile, block: Any, is_edge: Any) -> tuple[rl.Tile, rl.Tile]:
        """A block's weights, and the factor that brings earlier sums to the new peak."""
        corner = Corner(self.batch, self.head, self.row, block * self.config.block_n)
        scores = self.scores.masked(products, corner, is_edge)
        peak = rl.maximum(self.peak, rl.max(scores, ignore_nan=True))  # A NaN shows in its weight.
        weights, decay = self.scores.weights_below(scores, peak), self.scores.decay(self.peak, peak)
        self.peak.assign(peak)
        self.totals.assign(rl.fma(self.totals, decay, self._partial_sums(weights)))
        return rl.where(self.scores.kept(scores, corner), weights, 0.0) if self.form.dropout else weights, decay

    def _partial_sums(self, weights: rl.Tile) -> rl.Tile:
        """wgmma deals the pairs of a row out to four lanes. Each keeps a sum of its own, so a step needs no shuffle."""
        if not self.config.skewed:
            return rl.sum(weights)
        rows, columns = weights.shape
        return rl.sum(rl.sum(weights.reshape(rows, columns // 8, 4, 2), 1), 3).reshape(rows, 4)


def _finish(
    program: ModuleBuilder, form: AttentionSpec, origin: tuple[Any, ...], sums: rl.Tile, peak: rl.Tile, total: rl.Tile
) -> None:
    scores = Scores(program, form)
    factor = share_of(total)
    out = program.operand("out").tile((*origin, 0), sums.shape)
    rl.store(sums * (factor * scores.boost if form.dropout else factor), out)
    if form.has_lse:
        above_peak = rl.fast_log2(total * rl.fast_reciprocal(scores.weights_below(peak, peak)))
        lse = rl.fma(above_peak, math.log(2), scores.nats(peak))
        rl.store(lse.T, program.operand("lse").tile(origin, lse.T.shape))


def _splits() -> Any:
    return host_value("splits", min=1, max=MAX_SPLITS)


def _parts(program: ModuleBuilder, form: AttentionSpec) -> list[rl.View]:
    """The sums, the peaks and the totals of a split, as (batch, heads, splits, queries, width)."""
    shape = program.size("batch"), program.size("heads"), _splits(), program.size("queries")
    widths = {"sums": form.value_width, "peaks": 1, "totals": 1}
    return [workspace(program, name, (*shape, width)) for name, width in widths.items()]


def _combine(program: ModuleBuilder, form: AttentionSpec) -> None:
    """A block merges all the parts of one row, always in the same order."""
    origin = rl.grid(*map(program.size, ("batch", "heads", "queries")))
    views = [x.permute(0, 1, 3, 2, 4).tile((*origin, 0, 0), (MAX_SPLITS, x.shape[-1])) for x in _parts(program, form)]
    sums = rl.load(views[0])
    peaks, totals = rl.load(views[1], like=sums, padding=LOWEST), rl.load(views[2], like=sums)
    shares = Scores(program, form).decay(peaks, peak := rl.max(peaks, 0))
    _finish(program, form, origin, rl.sum(sums * shares, 0), peak, rl.sum(totals * shares, 0))
