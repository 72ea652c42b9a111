"""The gradients of attention, from weights that are computed again.

One block sums each gradient in a fixed order. So dq has a launch of its own, at the price of two more matmuls.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

from rockwise import lang as rl
from rockwise.abi.configs import AttentionBackwardConfig
from rockwise.kernels.attention.config import AttentionSpec
from rockwise.kernels.attention.log_sum_exp import (
    RunningLse,
    flag_coarse_rows,
    has_coarse_rows,
    scaled_lse_of,
    subtract_maxes,
)
from rockwise.kernels.attention.schedule import Schedule, group_size, query_lines, scheduled_launch
from rockwise.kernels.attention.scores import Corner, Scores
from rockwise.lang.module_builder import ModuleBuilder
from rockwise.layout.tiles import row_major

_ROWS_AT_ONCE = 32

# What a launch does about heads with coarse rows: nothing, a branch in each step, or those heads alone.
_Coarse: TypeAlias = Literal["ignored", "branch", "only"]


def backward(builder: ModuleBuilder, spec: AttentionSpec, config: AttentionBackwardConfig) -> None:
    with builder.launch("attention_statistics", threads=256, overlaps=True):
        _write_statistics(builder, spec)
    if not config.dk_dv.peeled or spec.mask:
        _gradients(builder, spec, config, "branch")
        return
    # The tuned loops have no registers to spare, and a branch would wait for their matmuls. So further launches
    # compute the heads with coarse rows again, and end at once if there are none.
    _gradients(builder, spec, config, "ignored")
    light = replace(config.dk_dv, block_n=32, stages=2, peeled=False)
    _gradients(builder, spec, AttentionBackwardConfig(dq=light, dk_dv=light), "only")


def _gradients(builder: ModuleBuilder, spec: AttentionSpec, config: AttentionBackwardConfig, coarse: _Coarse) -> None:
    suffix = ["coarse"] * (coarse == "only")
    with scheduled_launch(builder, "_".join(["attention_dq", *suffix]), spec, config.dq) as schedule:
        for batch, head, row in schedule.tiles((schedule.batches, schedule.heads), schedule.queries, longest_last=True):
            with _taking(schedule, batch, head // schedule.group, coarse) as is_coarse:
                _query_gradient(schedule, batch, head, row, is_coarse)
    for wanted in (["dk"], ["dv"]) if spec.sums_dk_and_dv_apart else (["dk", "dv"],):
        with scheduled_launch(builder, "_".join(["attention", *wanted, *suffix]), spec, config.dk_dv) as schedule:
            leading = schedule.batches, schedule.kv_heads
            for batch, head, row in schedule.tiles(leading, schedule.keys, longest_last=False):
                with _taking(schedule, batch, head, coarse) as is_coarse:
                    _key_gradients(schedule, batch, head, row, wanted, is_coarse)


@contextlib.contextmanager
def _taking(schedule: Schedule, batch: Any, kv_head: Any, coarse: _Coarse) -> Iterator[Any]:
    """Runs its body if the launch takes this head, and tells whether to allow for coarse rows."""
    if coarse == "only":
        with rl.when(has_coarse_rows(schedule, batch, kv_head)):
            yield True
    else:
        yield coarse == "branch" and has_coarse_rows(schedule, batch, kv_head)


def _statistics(builder: ModuleBuilder) -> rl.View:
    """Two lines for each head: each query's scaled log-sum-exp, and the mean gradient of its weights."""
    return query_lines(builder, "statistics", 2)


def _write_statistics(builder: ModuleBuilder, spec: AttentionSpec) -> None:
    """A head's first block only looks for coarse rows."""
    batches, heads, queries = map(builder.size, ("batch", "heads", "queries"))
    batch, head, block = rl.grid(batches, heads, rl.ceil_div(queries, _ROWS_AT_ONCE) + 1)
    with rl.when((block == 0) & (head % group_size() == 0)):
        flag_coarse_rows(builder, spec, batch, head // group_size())
    with rl.when(block > 0):
        row, shape = rl.maximum(block - 1, 0) * _ROWS_AT_ONCE, (_ROWS_AT_ONCE, spec.value_width)
        out = rl.load(builder.operand("out").tile((batch, head, row, 0), shape))
        grad = rl.load(builder.operand("grad").tile((batch, head, row, 0), shape), like=out)
        lse = rl.load(builder.operand("lse").tile((batch, head, row), (1, _ROWS_AT_ONCE)))
        for line, values in enumerate((scaled_lse_of(builder, spec, lse)[0], rl.sum(out.astype("f32") * grad).T)):
            rl.store(values, _statistics(builder).tile((batch, head, line, row), values.shape))


def _query_gradient(schedule: Schedule, batch: Any, head: Any, row: Any, is_coarse: Any) -> None:
    spec, config, builder, scores = schedule.spec, schedule.config, schedule.builder, schedule.scores
    held = _rows(spec, schedule.q, builder.operand("grad"), (batch, head, row), config.block_m)
    queries, grads = rl.prefetch(*held, depth=config.held_stages)
    accumulator, (whole, stop) = schedule.accumulator(spec.head_width), schedule.key_blocks(row)
    lse_line, mean_line = (_statistics(builder).tile((batch, head, x, row), (1, config.block_m)).T for x in range(2))
    running = None if is_coarse is False else RunningLse(schedule, (batch, head, row), like=accumulator)
    scaled_lse = running.scaled_lse if running else rl.load(lse_line, like=accumulator)
    mean = rl.load(mean_line, like=accumulator)
    for step, is_edge in schedule.steps(0, stop - whole, stop):
        corner = Corner(batch, head, row, (stop - 1 - step) * config.block_n)
        streamed = _rows(spec, schedule.k, schedule.v, (batch, head // schedule.group, corner.key), config.block_n)
        keys, values = rl.prefetch(*streamed, depth=config.stages, ring="keys")
        qk, weight_grads = schedule.matmul(queries, keys), schedule.matmul(grads, values)
        masked = scores.masked(qk, corner, is_edge)
        if running:
            with _only_if(is_coarse):
                running.update(masked, corner, accumulator)
        weights = scores.weights(masked, scaled_lse)
        kept = scores.kept(weights, corner) if spec.dropout else None
        rl.gemm((weights * (_dropped(scores, weight_grads, kept) - mean)).astype(spec.dtype), keys, accumulator)
    if running:
        with _only_if(is_coarse):
            rl.store(running.scaled_lse, lse_line)
            running.store_maxes()
    rl.store(accumulator * scores.scale, builder.operand("dq").tile((batch, head, row, 0), accumulator.shape))


def _key_gradients(
    schedule: Schedule, batch: Any, kv_head: Any, row: Any, wanted: Sequence[str], is_coarse: Any
) -> None:
    """The matmuls are transposed, so that each wave has whole keys and the weights stay in its registers.

    Queries past the end need no mask: their gradient reads as 0, and so does their mean.
    """
    spec, config, builder, scores = schedule.spec, schedule.config, schedule.builder, schedule.scores
    held = _rows(spec, schedule.k, schedule.v, (batch, kv_head, row), config.block_m)
    keys, *values = rl.prefetch(*held[: 1 + ("dk" in wanted)], depth=config.held_stages)
    accumulators = {x: schedule.accumulator(spec.head_width if x == "dk" else spec.value_width) for x in wanted}
    stop = rl.ceil_div(schedule.queries, config.block_n)
    start = rl.minimum(scores.first_query_to_see(row) // config.block_n, stop)
    edges = rl.ceil_div(scores.first_query_to_see(row + config.block_m - 1), config.block_n)
    for member in rl.loop(schedule.group):
        for step, is_edge in schedule.steps(start, edges, stop):
            corner = Corner(batch, kv_head * schedule.group + member, step * config.block_n, row)
            streamed = _rows(spec, schedule.q, builder.operand("grad"), corner[:3], config.block_n)
            lines = _statistics(builder).tile((batch, corner.head, 0, corner.query), (2, config.block_n))
            queries, grads = rl.prefetch(*streamed, depth=config.stages, ring="queries")
            (lines,) = rl.prefetch(lines, depth=config.stages, layouts=[row_major(lines.shape)], ring="statistics")
            qk = schedule.matmul(keys, queries).T
            weight_grads = schedule.matmul(values[0], grads).T if values else None
            lse_line, mean = (lines.tile((line, 0), (1, config.block_n)).T for line in range(2))
            scaled_lse, masked = rl.load(lse_line, like=qk), scores.masked(qk, corner, is_edge)
            if is_coarse is not False:
                with _only_if(is_coarse):
                    subtract_maxes(schedule, masked, corner)
            weights = scores.weights(masked, scaled_lse)
            kept = scores.kept(weights, corner) if spec.dropout else None
            operands = {"dv": (_dropped(scores, weights, kept), grads)}
            if weight_grads is not None:
                operands["dk"] = weights * (_dropped(scores, weight_grads, kept) - rl.load(mean, like=weights)), queries
            narrowed = {name: operands[name][0].T.astype(spec.dtype) for name in wanted}
            for name in wanted:
                rl.gemm(narrowed[name], operands[name][1], accumulators[name])
    for name, tile in accumulators.items():
        view = builder.operand(name).tile((batch, kv_head, row, 0), tile.shape)
        rl.store(tile * scores.scale if name == "dk" else tile, view)


def _only_if(condition: Any) -> contextlib.AbstractContextManager[None]:
    """The condition is True, or known only at run time."""
    return contextlib.nullcontext() if condition is True else rl.when(condition)


def _rows(spec: AttentionSpec, heads: rl.View, values: rl.View, origin: Sequence[Any], count: int) -> list[rl.View]:
    """The same rows of an array as wide as the keys, and of one as wide as the values."""
    return [x.tile((*origin, 0), (count, width)) for x, width in ((heads, spec.head_width), (values, spec.value_width))]


def _dropped(scores: Scores, tile: rl.Tile, kept: rl.Tile | None) -> rl.Tile:
    return tile if kept is None else rl.where(kept, tile * scores.dropout_scale, 0.0)
