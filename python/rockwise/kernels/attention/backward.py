"""The gradients of attention, from weights that are computed again.

One block sums each gradient in a fixed order. So dq has a launch of its own, at the price of two more products.

An additive mask of, say, -1e9 over a whole row swamps the row's log-sum-exp, and the weights that come from it then
sum to more than 1. So with such a mask the launch for dq also sums them, and all gradients are divided by that.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from rockwise import lang as rl
from rockwise.kernels.attention.config import AttentionConfig, Form
from rockwise.kernels.attention.launch import Launch, for_each_row, launching, share_of, workspace
from rockwise.kernels.attention.scores import Corner, Scores
from rockwise.lang.program import Program
from rockwise.layout.tiles import row_major

_ROWS_AT_ONCE = 32
_VECTOR = 4  # TMA reads lines that are whole vectors of f32.


def backward(program: Program, form: Form, for_queries: AttentionConfig, for_keys: AttentionConfig) -> None:
    with program.launch("attention_statistics", threads=256, overlaps=True):
        _write_statistics(program, form)
    with launching(program, "attention_dq", form, for_queries) as launch:
        for batch, head, row in launch.tiles((launch.batches, launch.heads), launch.queries, longest_last=True):
            _query_gradient(launch, batch, head, row)
    for wanted in (["dk"], ["dv"]) if form.sums_dk_and_dv_apart else (["dk", "dv"],):
        with launching(program, "_".join(["attention", *wanted]), form, for_keys) as launch:
            for batch, head, row in launch.tiles((launch.batches, launch.kv_heads), launch.keys, longest_last=False):
                _key_gradients(launch, batch, head, row, wanted)


def _statistics(program: Program) -> rl.View:
    """Two lines for each head: the level at which a query's weights sum to 1, and the mean of their gradients."""
    return _lines(program, "statistics", 2)


def _corrections(program: Program) -> rl.View:
    """For each query, 1 over the sum of its weights."""
    return _lines(program, "corrections", 1)


def _lines(program: Program, name: str, count: int) -> rl.View:
    queries = rl.ceil_div(program.size("queries"), _VECTOR) * _VECTOR
    return workspace(program, name, (program.size("batch"), program.size("heads"), count, queries))


def _write_statistics(program: Program, form: Form) -> None:
    batches, heads, queries = map(program.size, ("batch", "heads", "queries"))
    batch, head, block = rl.grid(batches, heads, rl.ceil_div(queries, _ROWS_AT_ONCE))
    row, shape = block * _ROWS_AT_ONCE, (_ROWS_AT_ONCE, form.value_width)
    out = rl.load(program.operand("out").tile((batch, head, row, 0), shape))
    grad = rl.load(program.operand("grad").tile((batch, head, row, 0), shape), like=out)
    lse = rl.load(program.operand("lse").tile((batch, head, row), (1, _ROWS_AT_ONCE)))
    level = rl.where(lse == -math.inf, math.inf, lse * Scores(program, form).levels_per_nat)  # It sees no key.
    for line, values in enumerate((level, rl.sum(out.astype("f32") * grad).T)):
        rl.store(values, _statistics(program).tile((batch, head, line, row), values.shape))


def _query_gradient(launch: Launch, batch: Any, head: Any, row: Any) -> None:
    form, config, program, scores = launch.form, launch.config, launch.program, launch.scores
    held = _rows(form, launch.q, program.operand("grad"), (batch, head, row), config.block_m)
    queries, grads = rl.prefetch(*held, depth=config.held_stages)
    sums, (whole, stop) = launch.accumulator(form.head_width), launch.key_blocks(row)
    lines = (_statistics(program).tile((batch, head, line, row), (1, config.block_m)) for line in range(2))
    level, mean = (rl.load(line.T, like=sums) for line in lines)
    total = for_each_row(sums, 0) if form.adds_mask else None
    for step, is_edge in launch.steps(0, stop - whole, stop):
        corner = Corner(batch, head, row, (stop - 1 - step) * config.block_n)
        streamed = _rows(form, launch.k, launch.v, (batch, head // launch.group, corner.key), config.block_n)
        keys, values = rl.prefetch(*streamed, depth=config.stages, ring="keys")
        products, slopes = launch.product(queries, keys), launch.product(grads, values)
        weights = scores.weights(scores.masked(products, corner, is_edge), level)
        kept = scores.kept(weights, corner) if form.dropout else None
        rl.gemm((weights * (_dropped(scores, slopes, kept) - mean)).astype(form.dtype), keys, sums)
        if total is not None:
            total.assign(total + rl.sum(weights))
    if total is not None:
        correction = share_of(total)
        rl.store(correction.T, _corrections(program).tile((batch, head, 0, row), (1, config.block_m)))
        sums = sums * correction
    rl.store(sums * scores.scale, program.operand("dq").tile((batch, head, row, 0), sums.shape))


def _key_gradients(launch: Launch, batch: Any, kv_head: Any, row: Any, wanted: Sequence[str]) -> None:
    """The products are transposed, so that each wave has whole keys and the weights stay in its registers.

    Queries past the end need no mask: their gradient reads as 0, and so does their mean.
    """
    form, config, program, scores = launch.form, launch.config, launch.program, launch.scores
    held = _rows(form, launch.k, launch.v, (batch, kv_head, row), config.block_m)
    keys, *values = rl.prefetch(*held[: 1 + ("dk" in wanted)], depth=config.held_stages)
    sums = {name: launch.accumulator(form.head_width if name == "dk" else form.value_width) for name in wanted}
    stop = rl.ceil_div(launch.queries, config.block_n)
    start = rl.minimum(scores.first_query_to_see(row) // config.block_n, stop)
    edges = rl.ceil_div(scores.first_query_to_see(row + config.block_m - 1), config.block_n)
    for member in rl.loop(launch.group):
        for step, is_edge in launch.steps(start, edges, stop):
            corner = Corner(batch, kv_head * launch.group + member, step * config.block_n, row)
            streamed = _rows(form, launch.q, program.operand("grad"), corner[:3], config.block_n)
            lines = _statistics(program).tile((batch, corner.head, 0, corner.query), (2, config.block_n))
            queries, grads = rl.prefetch(*streamed, depth=config.stages, ring="queries")
            (lines,) = rl.prefetch(lines, depth=config.stages, layouts=[row_major(lines.shape)], ring="statistics")
            products = launch.product(keys, queries).T
            slopes = launch.product(values[0], grads).T if values else None
            level, mean = (lines.tile((line, 0), (1, config.block_n)).T for line in range(2))
            level_tile = rl.load(level, like=products)
            weights = scores.weights(scores.masked(products, corner, is_edge), level_tile)
            if form.adds_mask:
                corrections = _corrections(program).tile((batch, corner.head, 0, corner.query), (1, config.block_n))
                weights = weights * rl.load(corrections.T, like=weights)
            kept = scores.kept(weights, corner) if form.dropout else None
            factors = {"dv": (_dropped(scores, weights, kept), grads)}
            if slopes is not None:
                factors["dk"] = weights * (_dropped(scores, slopes, kept) - rl.load(mean, like=weights)), queries
            narrowed = {name: factors[name][0].T.astype(form.dtype) for name in wanted}
            for name in wanted:
                rl.gemm(narrowed[name], factors[name][1], sums[name])
    for name, tile in sums.items():
        view = program.operand(name).tile((batch, kv_head, row, 0), tile.shape)
        rl.store(tile * scores.scale if name == "dk" else tile, view)


def _rows(form: Form, heads: rl.View, values: rl.View, origin: Sequence[Any], count: int) -> list[rl.View]:
    """The same rows of an array as wide as the keys, and of one as wide as the values."""
    return [x.tile((*origin, 0), (count, width)) for x, width in ((heads, form.head_width), (values, form.value_width))]


def _dropped(scores: Scores, tile: rl.Tile, kept: rl.Tile | None) -> rl.Tile:
    return tile if kept is None else rl.where(kept, tile * scores.boost, 0.0)
