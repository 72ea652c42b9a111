"""The gradients of attention, from weights that are computed again.

One block sums each gradient in a fixed order. So dq has a launch of its own, at the price of two more products.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

from rockwise import lang as rl
from rockwise.kernels.attention.config import AttentionConfig, AttentionSpec
from rockwise.kernels.attention.launch import Launch, group_size, launching, query_lines
from rockwise.kernels.attention.levels import (
    RunningLevels,
    flag_coarse_rows,
    has_coarse_rows,
    levels_of,
    subtract_peaks,
)
from rockwise.kernels.attention.scores import Corner, Scores
from rockwise.lang.module_builder import ModuleBuilder
from rockwise.layout.tiles import row_major

_ROWS_AT_ONCE = 32

# What a launch does about heads with coarse rows: nothing, a branch in each step, or those heads alone.
_Coarse: TypeAlias = Literal["ignored", "branch", "only"]


def backward(
    program: ModuleBuilder, form: AttentionSpec, for_queries: AttentionConfig, for_keys: AttentionConfig
) -> None:
    with program.launch("attention_statistics", threads=256, overlaps=True):
        _write_statistics(program, form)
    if not for_keys.peeled or form.mask:
        _gradients(program, form, for_queries, for_keys, "branch")
        return
    # The tuned loops have no registers to spare, and a branch would wait for their products. So further launches
    # compute the heads with coarse rows again, and end at once if there are none.
    _gradients(program, form, for_queries, for_keys, "ignored")
    light = replace(for_keys, block_n=32, stages=2, peeled=False)
    _gradients(program, form, light, light, "only")


def _gradients(
    program: ModuleBuilder,
    form: AttentionSpec,
    for_queries: AttentionConfig,
    for_keys: AttentionConfig,
    coarse: _Coarse,
) -> None:
    suffix = ["coarse"] * (coarse == "only")
    with launching(program, "_".join(["attention_dq", *suffix]), form, for_queries) as launch:
        for batch, head, row in launch.tiles((launch.batches, launch.heads), launch.queries, longest_last=True):
            with _taking(launch, batch, head // launch.group, coarse) as is_coarse:
                _query_gradient(launch, batch, head, row, is_coarse)
    for wanted in (["dk"], ["dv"]) if form.sums_dk_and_dv_apart else (["dk", "dv"],):
        with launching(program, "_".join(["attention", *wanted, *suffix]), form, for_keys) as launch:
            for batch, head, row in launch.tiles((launch.batches, launch.kv_heads), launch.keys, longest_last=False):
                with _taking(launch, batch, head, coarse) as is_coarse:
                    _key_gradients(launch, batch, head, row, wanted, is_coarse)


@contextlib.contextmanager
def _taking(launch: Launch, batch: Any, kv_head: Any, coarse: _Coarse) -> Iterator[Any]:
    """Runs its body if the launch takes this head, and tells whether to allow for coarse rows."""
    if coarse == "only":
        with rl.when(has_coarse_rows(launch, batch, kv_head)):
            yield True
    else:
        yield coarse == "branch" and has_coarse_rows(launch, batch, kv_head)


def _statistics(program: ModuleBuilder) -> rl.View:
    """Two lines for each head: the level at which a query's weights sum to 1, and the mean of their gradients."""
    return query_lines(program, "statistics", 2)


def _write_statistics(program: ModuleBuilder, form: AttentionSpec) -> None:
    """A head's first block only looks for coarse rows."""
    batches, heads, queries = map(program.size, ("batch", "heads", "queries"))
    batch, head, block = rl.grid(batches, heads, rl.ceil_div(queries, _ROWS_AT_ONCE) + 1)
    with rl.when((block == 0) & (head % group_size() == 0)):
        flag_coarse_rows(program, form, batch, head // group_size())
    with rl.when(block > 0):
        row, shape = rl.maximum(block - 1, 0) * _ROWS_AT_ONCE, (_ROWS_AT_ONCE, form.value_width)
        out = rl.load(program.operand("out").tile((batch, head, row, 0), shape))
        grad = rl.load(program.operand("grad").tile((batch, head, row, 0), shape), like=out)
        lse = rl.load(program.operand("lse").tile((batch, head, row), (1, _ROWS_AT_ONCE)))
        for line, values in enumerate((levels_of(program, form, lse)[0], rl.sum(out.astype("f32") * grad).T)):
            rl.store(values, _statistics(program).tile((batch, head, line, row), values.shape))


def _query_gradient(launch: Launch, batch: Any, head: Any, row: Any, is_coarse: Any) -> None:
    form, config, program, scores = launch.form, launch.config, launch.program, launch.scores
    held = _rows(form, launch.q, program.operand("grad"), (batch, head, row), config.block_m)
    queries, grads = rl.prefetch(*held, depth=config.held_stages)
    sums, (whole, stop) = launch.accumulator(form.head_width), launch.key_blocks(row)
    level_line, mean_line = (_statistics(program).tile((batch, head, x, row), (1, config.block_m)).T for x in range(2))
    running = None if is_coarse is False else RunningLevels(launch, (batch, head, row), like=sums)
    level, mean = running.level if running else rl.load(level_line, like=sums), rl.load(mean_line, like=sums)
    for step, is_edge in launch.steps(0, stop - whole, stop):
        corner = Corner(batch, head, row, (stop - 1 - step) * config.block_n)
        streamed = _rows(form, launch.k, launch.v, (batch, head // launch.group, corner.key), config.block_n)
        keys, values = rl.prefetch(*streamed, depth=config.stages, ring="keys")
        products, slopes = launch.product(queries, keys), launch.product(grads, values)
        masked = scores.masked(products, corner, is_edge)
        if running:
            with _only_if(is_coarse):
                running.update(masked, corner, sums)
        weights = scores.weights(masked, level)
        kept = scores.kept(weights, corner) if form.dropout else None
        rl.gemm((weights * (_dropped(scores, slopes, kept) - mean)).astype(form.dtype), keys, sums)
    if running:
        with _only_if(is_coarse):
            rl.store(running.level, level_line)
            running.store_peaks()
    rl.store(sums * scores.scale, program.operand("dq").tile((batch, head, row, 0), sums.shape))


def _key_gradients(launch: Launch, batch: Any, kv_head: Any, row: Any, wanted: Sequence[str], is_coarse: Any) -> None:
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
            level_tile, masked = rl.load(level, like=products), scores.masked(products, corner, is_edge)
            if is_coarse is not False:
                with _only_if(is_coarse):
                    subtract_peaks(launch, masked, corner)
            weights = scores.weights(masked, level_tile)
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


def _only_if(condition: Any) -> contextlib.AbstractContextManager[None]:
    """The condition is True, or known only at run time."""
    return contextlib.nullcontext() if condition is True else rl.when(condition)


def _rows(form: AttentionSpec, heads: rl.View, values: rl.View, origin: Sequence[Any], count: int) -> list[rl.View]:
    """The same rows of an array as wide as the keys, and of one as wide as the values."""
    return [x.tile((*origin, 0), (count, width)) for x, width in ((heads, form.head_width), (values, form.value_width))]


def _dropped(scores: Scores, tile: rl.Tile, kept: rl.Tile | None) -> rl.Tile:
    return tile if kept is None else rl.where(kept, tile * scores.boost, 0.0)
