"""The gradients of attention, from weights that are computed again.

One block sums each gradient in a fixed order. So dq has a launch of its own, at the price of two more matmuls.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

from rockwise import lang as rl
from rockwise.abi.configs import AttentionBackwardConfig, AttentionConfig
from rockwise.kernels.attention import dropout
from rockwise.kernels.attention.config import AttentionSpec
from rockwise.kernels.attention.log_sum_exp import (
    RunningLse,
    flag_coarse_rows,
    has_coarse_rows,
    scaled_lse_of,
    subtract_maxes,
)
from rockwise.kernels.attention.schedule import (
    Part,
    Parts,
    Schedule,
    fill_between_sequences,
    group_size,
    query_lines,
    scheduled_launch,
)
from rockwise.kernels.attention.scores import Scores, ScoreTile
from rockwise.kernels.attention.sequences import Corner, coordinates
from rockwise.kernels.attention.walks import Walk, past_keys, past_queries
from rockwise.lang.module_builder import ModuleBuilder
from rockwise.layout.tiles import row_major

_ROWS_AT_ONCE, _WIDE_ROWS_AT_ONCE = 32, 8

# What a launch does about heads with coarse rows: nothing, a branch in each step, or those heads alone.
_Coarse: TypeAlias = Literal["ignored", "branch", "only"]
# Some rows of q and grad, or of k and v. Each function gives the view of some of their columns.
_Rows: TypeAlias = Sequence[Callable[[Part], rl.View]]


def backward_parts(spec: AttentionSpec, config: AttentionBackwardConfig) -> list[Callable[[ModuleBuilder], None]]:
    """Each adds its launches."""
    passes: dict[_Coarse, AttentionBackwardConfig] = {"branch": config}
    if config.dk_dv.peeled and spec.functions.score is None:
        # The main loops have no registers to spare, and a branch would wait for their matmuls. So further launches
        # compute the heads with coarse rows again, and end at once if there are none.
        light = replace(
            config.dk_dv, block_n=32, stages=2, peeled=False, ping_pong=False, held_in_registers=0, pinned_waits=False
        )
        passes = {"ignored": config, "only": AttentionBackwardConfig(dq=light, dk_dv=light)}
    parts: list[Callable[[ModuleBuilder], None]] = [functools.partial(_prepare, spec)]
    for coarse, each in passes.items():
        parts.append(functools.partial(_launch_dq, spec, each.dq, coarse))
        parts.append(functools.partial(_launch_dk_dv, spec, each.dk_dv, coarse))
    return parts


def _prepare(spec: AttentionSpec, builder: ModuleBuilder) -> None:
    with builder.launch("attention_statistics", threads=256, overlaps=True):
        _write_statistics(builder, spec)
    if spec.sequences.lengths == "packed":
        with builder.launch("attention_fill", threads=128, overlaps=True):
            fill_between_sequences(builder, dict.fromkeys(("dq", "dk", "dv"), 0))


def _launch_dq(spec: AttentionSpec, config: AttentionConfig, coarse: _Coarse, builder: ModuleBuilder) -> None:
    with scheduled_launch(builder, _name_of(["dq"], coarse), spec, config) as schedule:
        of_dq = Parts(spec, config, spec.head_width)
        leading = schedule.batches, schedule.heads, *of_dq.axes
        for batch, head, *part, row in schedule.tiles(leading, schedule.queries, longest_last=True):
            sequence = schedule.sequence(batch)
            with (
                schedule.if_within(row, sequence.queries),
                _taking(schedule, batch, head // schedule.group, coarse) as is_coarse,
            ):
                _query_gradient(schedule, Corner(sequence, head, row, 0), of_dq.at(part), is_coarse)


def _launch_dk_dv(spec: AttentionSpec, config: AttentionConfig, coarse: _Coarse, builder: ModuleBuilder) -> None:
    for wanted in (["dk"], ["dv"]) if spec.sums_dk_and_dv_apart or config.sums_apart else (["dk", "dv"],):
        with scheduled_launch(builder, _name_of(wanted, coarse), spec, config) as schedule:
            shares = {x: Parts(spec, config, spec.head_width if x == "dk" else spec.value_width) for x in wanted}
            leading = schedule.batches, schedule.kv_heads, *shares[wanted[0]].axes
            for batch, head, *part, row in schedule.tiles(leading, schedule.keys, longest_last=False):
                sequence, parts = schedule.sequence(batch), {name: x.at(part) for name, x in shares.items()}
                with schedule.if_within(row, sequence.keys), _taking(schedule, batch, head, coarse) as is_coarse:
                    _key_gradients(schedule, Corner(sequence, head, 0, row), parts, is_coarse)


def _name_of(gradients: Sequence[str], coarse: _Coarse) -> str:
    return "_".join(["attention", *gradients, *["coarse"] * (coarse == "only")])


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
    count = _WIDE_ROWS_AT_ONCE if spec.is_wide else _ROWS_AT_ONCE
    batch, head, block = rl.grid(batches, heads, rl.ceil_div(queries, count) + 1)
    with rl.when((block == 0) & (head % group_size() == 0)):
        flag_coarse_rows(builder, spec, batch, head // group_size())
    with rl.when(block > 0):
        row, shape = rl.maximum(block - 1, 0) * count, (count, spec.value_width)
        out = rl.load(builder.operand("out").tile((batch, head, row, 0), shape))
        grad = rl.load(builder.operand("grad").tile((batch, head, row, 0), shape), like=out)
        lse = rl.load(builder.operand("lse").tile((batch, head, row), (1, count)))
        for line, values in enumerate((scaled_lse_of(builder, spec, lse)[0], rl.sum(out.astype("f32") * grad).T)):
            rl.store(values, _statistics(builder).tile((batch, head, line, row), values.shape))


def _query_gradient(schedule: Schedule, origin: Corner, part: Part, is_coarse: Any) -> None:
    spec, config, builder, scores = schedule.spec, schedule.config, schedule.builder, schedule.scores
    sequence, head, row, _ = origin
    held = _query_rows(schedule, origin, config.block_m, is_masked=False)
    if not schedule.takes_chunks:
        queries, grads = schedule.hold(*_whole(spec, held))
    accumulator, walk = schedule.accumulator(part.width), past_keys(spec, config, sequence, head, row)
    lse_line, mean_line = (
        sequence.of_queries(_statistics(builder), (head, x, row), (1, config.block_m), axis=3).T for x in range(2)
    )
    running = None if is_coarse is False else RunningLse(schedule, origin, like=accumulator)
    scaled_lse = running.scaled_lse if running else rl.load(lse_line, like=accumulator)
    mean = rl.load(mean_line, like=accumulator)
    for block, is_edge, overhangs in _blocks(schedule, walk, sequence.keys if spec.sequences.lengths else None):
        corner, is_masked = origin._replace(key=block * config.block_n), overhangs or not schedule.streams_by_tma
        streamed = _key_rows(
            schedule, corner._replace(head=head // schedule.group), config.block_n, is_masked=is_masked
        )
        if schedule.takes_chunks:
            qk, weight_grads = _products_in_chunks(schedule, held, streamed)
            keys = rl.load_shared(streamed[0](part))
        else:
            keys, values = _in_lds(_whole(spec, streamed), config.stages, "keys", overhangs)
            qk, weight_grads = schedule.matmul(queries, keys), schedule.matmul(grads, values)
        tile = ScoreTile(spec, qk, corner, is_edge, stages=config.stages)
        if running:
            with _only_if(is_coarse):
                running.update(tile.masked, corner, accumulator)
        weights = scores.weights(tile.masked, scaled_lse)
        kept = dropout.kept(weights, corner) if spec.dropout else None
        rl.gemm(
            tile.gradient(weights, _dropped(scores, weight_grads, kept) - mean).astype(spec.dtype), keys, accumulator
        )
    if running:
        with _only_if(is_coarse), part.if_first():
            rl.store(running.scaled_lse, lse_line)
            running.store_maxes()
    rl.store(
        accumulator * scores.scale,
        sequence.of_queries(builder.operand("dq"), (head, row, part.column), accumulator.shape),
    )


def _key_gradients(schedule: Schedule, origin: Corner, wanted: Mapping[str, Part], is_coarse: Any) -> None:
    """The matmuls are transposed, so that each wave has whole keys and the weights stay in its registers.

    Without a score function, queries past the end need no mask: their gradient reads as 0, and so does their mean.
    """
    spec, config, builder, scores = schedule.spec, schedule.config, schedule.builder, schedule.scores
    (sequence, kv_head, _, row), is_packed = origin, spec.sequences.lengths == "packed"
    held = _key_rows(schedule, origin, config.block_m, is_masked=False)[: 1 + ("dk" in wanted)]
    if not schedule.takes_chunks:
        keys, *values = schedule.hold(*_whole(spec, held))
    accumulators = {name: schedule.accumulator(part.width) for name, part in wanted.items()}
    for member in rl.loop(schedule.group):
        head = kv_head * schedule.group + member
        walk = past_queries(spec, config, sequence, head, row)
        for block, is_edge, overhangs in _blocks(schedule, walk, sequence.queries if is_packed else None):
            corner, is_masked = (
                Corner(sequence, head, block * config.block_n, row),
                overhangs or not schedule.streams_by_tma,
            )
            streamed = _query_rows(schedule, corner, config.block_n, is_masked=is_masked)
            lines = sequence.of_queries(_statistics(builder), (head, 0, corner.query), (2, config.block_n), axis=3)
            if schedule.takes_chunks:
                qk, *weight_grads = (x.T for x in _products_in_chunks(schedule, held, streamed))
                factors = {name: rl.load_shared(streamed[name == "dv"](part)) for name, part in wanted.items()}
            else:
                queries, grads = _in_lds(_whole(spec, streamed), config.stages, "queries", overhangs)
                if not is_packed:  # TMA cannot start a line at any token.
                    (lines,) = rl.prefetch(
                        lines, depth=config.stages, layouts=[row_major(lines.shape)], ring="statistics"
                    )
                qk, factors = schedule.matmul(keys, queries).T, {"dk": queries, "dv": grads}
                weight_grads = [schedule.matmul(x, grads).T for x in values]
            lse_line, mean = (lines.tile((line, 0), (1, config.block_n)).T for line in range(2))
            scaled_lse = rl.load(lse_line, like=qk)
            tile = ScoreTile(
                spec, qk, corner, is_edge, stages=config.stages, hides_rows=spec.functions.score is not None
            )
            if is_coarse is not False:
                with _only_if(is_coarse):
                    subtract_maxes(tile.masked, corner)
            weights = scores.weights(tile.masked, scaled_lse)
            kept = dropout.kept(weights, corner) if spec.dropout else None
            operands = {"dv": _dropped(scores, weights, kept)}
            if weight_grads:
                slopes = _dropped(scores, weight_grads[0], kept) - rl.load(mean, like=weights)
                operands["dk"] = tile.gradient(weights, slopes)
            narrowed = {name: operands[name].T.astype(spec.dtype) for name in wanted}
            for name in wanted:
                rl.gemm(narrowed[name], factors[name], accumulators[name])
    for name, sums in accumulators.items():
        view = sequence.of_keys(
            builder.operand(name), kv_head, row, sums.shape, column=wanted[name].column, is_masked=is_packed
        )
        result = sums * scores.scale if name == "dk" else sums
        if spec.sequences.lengths == "keys":  # The rows past the length may have come from NaN.
            result = rl.where(coordinates(result, 0) < sequence.keys - row, result, 0.0)
        rl.store(result, view)


def _blocks(schedule: Schedule, walk: Walk, length: Any) -> Iterator[tuple[Any, Any, bool]]:
    """Loops over the blocks, each with whether it has scores to hide, and whether it overhangs the length."""
    if length is not None and schedule.streams_by_tma:
        steps, walk = schedule.overhanging(walk, length)
        for step in steps:
            yield walk.block(step), True, True
    for step, is_edge in schedule.steps(walk):
        yield walk.block(step), is_edge, False


def _in_lds(views: Sequence[rl.View], stages: int, ring: str, overhangs: bool) -> Sequence[rl.View]:
    return list(map(rl.load_shared, views)) if overhangs else rl.prefetch(*views, depth=stages, ring=ring)


def _only_if(condition: Any) -> contextlib.AbstractContextManager[None]:
    """The condition is True, or known only at run time."""
    return contextlib.nullcontext() if condition is True else rl.when(condition)


def _query_rows(schedule: Schedule, corner: Corner, count: int, *, is_masked: bool) -> _Rows:
    def view(array: rl.View, part: Part) -> rl.View:
        origin = corner.head, corner.query, part.column
        return corner.sequence.of_queries(array, origin, (count, part.width), is_masked=is_masked)

    return [functools.partial(view, x) for x in (schedule.q, schedule.builder.operand("grad"))]


def _key_rows(schedule: Schedule, corner: Corner, count: int, *, is_masked: bool) -> _Rows:
    def view(array: rl.View, part: Part) -> rl.View:
        shape = count, part.width
        return corner.sequence.of_keys(array, corner.head, corner.key, shape, column=part.column, is_masked=is_masked)

    return [functools.partial(view, x) for x in (schedule.k, schedule.v)]


def _whole(spec: AttentionSpec, rows: _Rows) -> list[rl.View]:
    return [view(Part(0, width)) for view, width in zip(rows, (spec.head_width, spec.value_width), strict=False)]


def _products_in_chunks(schedule: Schedule, held: _Rows, streamed: _Rows) -> list[rl.Tile]:
    """The scores, and the gradients of the weights if both `held` operands are given."""
    widths = schedule.spec.head_width, schedule.spec.value_width
    return [schedule.matmul_in_chunks(*each) for each in zip(held, streamed, widths, strict=False)]


def _dropped(scores: Scores, tile: rl.Tile, kept: rl.Tile | None) -> rl.Tile:
    return tile if kept is None else rl.where(kept, tile * scores.dropout_scale, 0.0)
