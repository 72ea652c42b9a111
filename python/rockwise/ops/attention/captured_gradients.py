"""The gradients of the sinks, of an additive mask, and of the arrays that a score function captures."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from rockwise.base import dtypes
from rockwise.graph import nodes
from rockwise.graph.derivatives import gradients_of_call
from rockwise.graph.graph import Node
from rockwise.graph.primitives import SCALAR
from rockwise.graph.tensor import Tensor
from rockwise.ops.attention.options import AttentionOptions, Scalars
from rockwise.ops.attention.subgraphs import ARRAY, TABLE, as_nodes
from rockwise.ops.indexing import take
from rockwise.ops.matmul import matmul
from rockwise.ops.normalizations import softmax
from rockwise.ops.pointwise import exp, sigmoid, where
from rockwise.ops.random import uniform
from rockwise.ops.reductions import logsumexp


def gradient_of_sinks(sinks: Tensor, out: Tensor, lse: Tensor, of_out: Tensor | None, of_lse: Tensor | None) -> Tensor:
    """A sink is a key whose value is 0."""
    slopes: Any = 0 if of_lse is None else of_lse
    slopes = slopes if of_out is None else slopes - (out.astype(dtypes.f32) * of_out).sum(3)
    terms = where(lse == -math.inf, 0, exp(sinks[..., 0] - lse) * slopes)
    return terms.sum((0, 2)).reshape(sinks.shape)


def captured_gradients(
    given: Mapping[str, Node], options: AttentionOptions, scalars: Scalars, of_out: Tensor | None, of_lse: Tensor | None
) -> dict[str, Tensor]:
    """No kernel gives the gradients of the scores, so here they pass through memory."""
    functions = options.functions
    read = (x.attrs for x in functions.needed_for(functions.score) if x.op is ARRAY or x.op is TABLE)
    if not (names := list(dict.fromkeys(x.name for x in read if x.dtype.is_float))):
        return {}
    padded, all_names = _Padded(given, options, scalars), list(dict.fromkeys(x.name for x in functions.captured))

    def number(name: str) -> Tensor:
        return Tensor(nodes.add(SCALAR, [], (), scalars[name][1], scalars[name][0]))

    def scores_of(scaled: Tensor, in_band: Tensor, *arrays: Tensor) -> Tensor:
        named = {name: x.node for name, x in zip(all_names, arrays, strict=True)}
        keep = as_nodes(functions, scaled.node, named, scalars)[1]
        visible = in_band & Tensor(keep) if keep else in_band
        scores = as_nodes(functions, scaled.node, named, scalars, visible)[0] or scaled.node
        return where(visible, nodes.broadcast(scores, scaled.shape), -math.inf)

    q, k, v = padded.queries(Tensor(given["q"])), padded.keys(Tensor(given["k"])), padded.keys(Tensor(given["v"]))
    arguments = [_by_groups(q, k) * number("scale"), padded.band(), *(Tensor(given[name]) for name in all_names)]
    scores = scores_of(*arguments)
    weights = where((lse := logsumexp(scores, 3, keepdims=True)) == -math.inf, 0, softmax(scores))
    if "sinks" in given:
        weights = where(weights == 0, 0, weights * sigmoid(lse - Tensor(given["sinks"])))
    slopes: Any = 0 if of_out is None else _by_groups(padded.queries(of_out), v)
    if "dropout" in scalars:
        counters = {
            name: Tensor(given[name]).reshape(()) if name in given else number(name) for name in ("seed", "offset")
        }
        slopes = where(uniform(scores.shape, **counters) >= number("dropout"), slopes * number("dropout_scale"), 0)
    slopes = slopes - (weights * slopes).sum(3, keepdims=True)
    slopes = slopes if of_lse is None else slopes + padded.queries(of_lse[..., None])
    wanted = [False, False, *(name in names for name in all_names)]
    found = gradients_of_call(scores_of, arguments, wanted, [weights * slopes])
    return dict(zip([name for name in all_names if name in names], found, strict=True))


def _by_groups(rows: Tensor, shared: Tensor) -> Tensor:
    batch, heads, queries, width = rows.shape
    grouped = rows.reshape(batch, shared.shape[1], heads // max(shared.shape[1], 1) * queries, width)
    return matmul(grouped, shared.mT, out_dtype=dtypes.f32).reshape(batch, heads, queries, shared.shape[2])


class _Padded:
    """The sequences as a batch of equal lengths, with zeros after their ends."""

    def __init__(self, given: Mapping[str, Node], options: AttentionOptions, scalars: Scalars) -> None:
        self._options, sizes = options, [given[name].shape[2] for name in "qk"]
        self._starts: list[Any] = [None, None]
        self._counts: list[Any] = list(sizes)
        if options.lengths == "packed":
            sizes, lengths = [scalars[f"most_{x}"][0].number for x in ("queries", "keys")], Tensor(given["lengths"])
            self._starts, self._counts = (
                [lengths[:, x : x + 1] for x in (0, 2)],
                [lengths[:, x, None, None, None] for x in (1, 3)],
            )
        elif options.lengths:
            self._counts[1] = Tensor(given["lengths"])[..., None, None]
        self._places = [Tensor(nodes.position([size])) for size in sizes]

    def queries(self, x: Tensor) -> Tensor:
        return self._rows(x, 0) if self._options.lengths == "packed" else x

    def keys(self, x: Tensor) -> Tensor:
        return self._rows(x, 1) if self._options.lengths else x

    def _rows(self, x: Tensor, side: int) -> Tensor:
        if self._starts[side] is not None:
            x = take(x[0], self._starts[side] + self._places[side], 1, mode="fill").permute(1, 0, 2, 3)
        return where(self._places[side][:, None] < self._counts[side], x, 0)

    def band(self) -> Tensor:
        (queries, keys), (left, right, is_bottom_right) = self._counts, self._options.band
        query, key = self._places[0][:, None], self._places[1]
        ahead = (key - query - (keys - queries if is_bottom_right else 0)).astype(dtypes.i64)
        inside = (query < queries) & (key < keys)
        inside = inside if left is None else inside & (ahead >= -left)
        return inside if right is None else inside & (ahead <= right)
