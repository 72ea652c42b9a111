"""The order in which a block of threads visits the blocks of scores that are not wholly hidden."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from rockwise import lang as rl
from rockwise.abi.configs import AttentionConfig
from rockwise.kernels.attention.config import AttentionSpec
from rockwise.kernels.attention.sequences import Sequence
from rockwise.ops.attention.options import LISTED_BLOCK
from rockwise.ops.attention.subgraphs import BATCH, HEAD


class Walk(NamedTuple):
    """Steps before `edges` have scores to hide. Only the first steps can reach past the end of the sequence."""

    start: Any
    edges: Any
    stop: Any
    block: Callable[[Any], Any]  # Of each step.

    def part(self, number: Any, parts: Any) -> Walk:
        share = rl.ceil_div(self.stop, parts)
        return self._replace(
            start=rl.minimum(number * share, self.stop), stop=rl.minimum((number + 1) * share, self.stop)
        )


def past_keys(spec: AttentionSpec, config: AttentionConfig, sequence: Sequence, head: Any, row: Any) -> Walk:
    """For a tile of queries."""
    if spec.has_lists:
        return _listed("query_lists", spec, config, sequence, head, 0 if spec.sequences.is_grouped else row)
    return _with_edges(spec, _keys_in_band(spec, config, sequence, row))


def _with_edges(spec: AttentionSpec, walk: Walk) -> Walk:
    """A mask whose blocks were not sorted may hide scores in any step."""
    return walk if spec.functions.keep is None else walk._replace(edges=walk.stop)


def _keys_in_band(spec: AttentionSpec, config: AttentionConfig, sequence: Sequence, row: Any) -> Walk:
    if spec.sequences.is_plain:
        whole, stop = key_blocks(config, sequence, row)
        return Walk(0, stop - whole, stop, lambda step: stop - 1 - step)
    first, last = (0, 0) if spec.sequences.is_grouped else (row, rl.minimum(row + config.block_m, sequence.queries) - 1)
    return _along_the_band(config.block_n, first, last, sequence.lower, sequence.diagonal, sequence.keys)


def key_blocks(config: AttentionConfig, sequence: Sequence, row: Any) -> tuple[Any, Any]:
    """How many blocks of keys all the queries of a tile see whole, and how many any of them sees."""
    first, last = (sequence.keys_seen_by(row + x) for x in (0, config.block_m - 1))
    return first // config.block_n, rl.ceil_div(last, config.block_n)


def past_queries(spec: AttentionSpec, config: AttentionConfig, sequence: Sequence, head: Any, row: Any) -> Walk:
    """For a tile of keys."""
    if spec.has_lists:
        return _listed("key_lists", spec, config, sequence, head, row)
    return _with_edges(spec, _queries_in_band(spec, config, sequence, row))


def _queries_in_band(spec: AttentionSpec, config: AttentionConfig, sequence: Sequence, row: Any) -> Walk:
    if spec.sequences.is_plain and spec.functions.score is None:
        stop = rl.ceil_div(sequence.queries, config.block_n)
        start = rl.minimum(sequence.first_query_to_see(row) // config.block_n, stop)
        edges = rl.ceil_div(sequence.first_query_to_see(row + config.block_m - 1), config.block_n)
        return Walk(start, edges, stop, lambda step: step)
    last, latest = rl.minimum(row + config.block_m, sequence.keys) - 1, sequence.lower
    queries = rl.where(row < sequence.keys, sequence.queries, 0)
    return _along_the_band(
        config.block_n, row, last, -sequence.diagonal, latest if latest is None else -latest, queries
    )


def _along_the_band(size: int, first: Any, last: Any, low: Any, high: Any, length: Any) -> Walk:
    """Row i, from `first` to `last`, meets the columns from i + `low` up to i + `high`. None is no limit.

    The edge at the high end comes first, then the other, and then the blocks between them.
    """

    def within(column: Any) -> Any:
        return rl.minimum(rl.maximum(column, 0), length)

    begin, whole_begin = (0, 0) if low is None else (within(first + low), within(last + low))
    whole_end, end = (length, length) if high is None else (within(first + high + 1), within(last + high + 1))
    start = begin // size
    stop = rl.where(end > begin, rl.ceil_div(end, size), start)
    whole_start = rl.minimum(rl.ceil_div(whole_begin, size), stop)
    whole_stop = rl.minimum(rl.maximum(whole_end // size, whole_start), stop)
    if low is None:
        return Walk(0, stop - whole_stop, stop, lambda step: stop - 1 - step)
    high_edges, low_edges = stop - whole_stop, whole_start - start

    def block(step: Any) -> Any:
        later = rl.where(step < high_edges + low_edges, whole_start - whole_stop, low_edges)
        return stop - 1 - step + rl.where(step < high_edges, 0, later)

    return Walk(0, high_edges + low_edges, stop - start, block)


def _listed(name: str, spec: AttentionSpec, config: AttentionConfig, sequence: Sequence, head: Any, row: Any) -> Walk:
    """A listed block takes one step or several."""
    lists, steps = sequence.builder.operand(name), LISTED_BLOCK // config.block_n
    varies = spec.lists_vary
    line = lists[sequence.batch if varies[BATCH] else 0, head if varies[HEAD] else 0, row // LISTED_BLOCK]
    edges, count = (rl.load_scalar(line, x).maximum(0) * steps for x in (0, 1))

    def block(step: Any) -> Any:
        step = rl.maximum(step, 0)
        return rl.load_scalar(line, 2 + step // steps) * steps + (steps - 1 - step % steps)

    return Walk(0, edges, count, block)
