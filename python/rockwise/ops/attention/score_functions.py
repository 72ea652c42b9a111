"""Traces `softcap`, `score_mod`, `mask_mod` and `mask` into one subgraph."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.base.symbolic import Size, fits
from rockwise.graph import nodes
from rockwise.graph.differentiation import dependents, gradients
from rockwise.graph.graph import Node, traced_graph
from rockwise.graph.primitives import CAST, CONVERT, SCALAR, VIEW, Source
from rockwise.graph.scalars import pinned_value
from rockwise.graph.tensor import Tensor
from rockwise.graph.vectorization import Vectorization
from rockwise.ops.attention.subgraphs import SCORE, SCORE_GRADIENT, Extraction, Subgraph, is_always_zero
from rockwise.ops.base import node_of
from rockwise.ops.pointwise import ADD, WHERE, logical_not, tanh
from rockwise.ops.pointwise_op import Pointwise

_ARGUMENT = Source("argument")  # One of a function's, while that is traced on single numbers.
_BOTH = Pointwise("both", lambda a, b: a & b, dtype=lambda _: dtypes.bool_)


class Bound(NamedTuple):
    """A subgraph, with what a call must pass for it."""

    subgraph: Subgraph
    arrays: dict[str, Node]
    scalars: dict[str, tuple[nodes.Literal, DType]]


class ScoreFunctions:
    """For scores of (batch, heads, queries, keys). The order is: the cap, `score_mod`, and then an additive mask."""

    def __init__(self, shape: Sequence[Size], mask: Node | None, softcap: Any, score_mod: Any, mask_mod: Any) -> None:
        for name, function in {"score_mod": score_mod, "mask_mod": mask_mod}.items():
            if not (function is None or callable(function)):
                raise ArgumentError(f"{name} is {function!r:.80}, but must be a function or None")
        if not (
            (cap := pinned_value(softcap)) is None or (isinstance(cap, numbers.Real) and 1e-30 < float(cap) < 1e30)
        ):
            raise ArgumentError(f"softcap is {cap!r}, but must be a positive Python number or None")
        self._shape, self._mask = shape, mask and _as_boolean(mask)
        self._results: dict[str, Node] = {}
        self._body: set[Node] = set()
        self.gradient_error: str | None = None
        if cap is not None or score_mod or mask_mod:
            self._trace(None if cap is None else float(cap), score_mod, mask_mod)

    def bound(self, *, only_keep: bool = False) -> Bound:
        extraction = Extraction(self._shape)
        if any(map(is_always_zero, self._shape)):
            return Bound(Subgraph(), {}, {})
        wanted = {name: x for name, x in self._results.items() if name == "keep" or not only_keep}
        results = {name: extraction.add_function(x, self._body) for name, x in wanted.items()}
        if self._mask and not self._mask.dtype.is_float:
            keep = extraction.add_mask(self._mask)
            results["keep"] = extraction.step(_BOTH, dtypes.bool_, results["keep"], keep) if "keep" in results else keep
        elif self._mask and not only_keep:
            score = results["score"] if "score" in results else extraction.step(SCORE, dtypes.f32)
            term = extraction.step(CONVERT, dtypes.f32, extraction.add_mask(self._mask))
            results["score"] = extraction.step(ADD, dtypes.f32, score, term)
        return Bound(Subgraph(extraction.steps, **results), extraction.arrays, extraction.scalars)

    def _trace(self, cap: float | None, score_mod: Any, mask_mod: Any) -> None:
        graph, index_type = traced_graph(), dtypes.i32 if all(fits(x, 2**31 - 1) for x in self._shape) else dtypes.i64
        score, grad, *coordinates = stand_ins(dtypes.f32, dtypes.f32, *[index_type] * 4)
        updates, results = dict(graph.updates), {}
        if cap or score_mod:
            new = (tanh(Tensor(score) * (1 / cap)) * cap).node if cap else score
            results["score"] = nodes.convert(called(score_mod, [new, *coordinates]), dtypes.f32) if score_mod else new
            errors: list[str] = []
            active = dependents(graph.all_nodes()[score.number :], [score])
            found = gradients([(results["score"], grad)], active, errors).get(score) or nodes.full((), 0, dtypes.f32)
            results |= {} if found is grad or errors else {"gradient": found}
            results = {} if results["score"] is score else results
            self.gradient_error = next(iter(errors), None)
        if mask_mod:
            results["keep"] = called(mask_mod, coordinates)
        if graph.updates != updates:
            raise UnsupportedError("a score or mask function cannot update an array")
        sources = {x: nodes.add(op, [], self._shape, dtypes.f32) for x, op in ((score, SCORE), (grad, SCORE_GRADIENT))}
        vectorized = Vectorization(self._shape, coordinates, sources)
        self._results, self._body = {name: vectorized(x) for name, x in results.items()}, vectorized.made


def stand_ins(*types: DType) -> list[Node]:
    return [nodes.add(_ARGUMENT, [], (), dtype, object()) for dtype in types]


def called(function: Callable[..., Any], arguments: Sequence[Node]) -> Node:
    """A score function, or with one argument fewer a mask function."""
    is_mask, returned = len(arguments) == 4, function(*map(Tensor, arguments))
    name, wanted = ("mask_mod", "bool") if is_mask else ("score_mod", "number")
    result = node_of(returned) if isinstance(returned, Tensor | numbers.Real) else None
    if result is None or result.size != 1 or (result.dtype is dtypes.bool_) != is_mask:
        raise ArgumentError(f"{name} gives {returned!r:.80}, but must give one {wanted} for each query and key")
    return nodes.reshape(result, ())


def _as_boolean(mask: Node) -> Node:
    """An additive mask that only chooses between 0 and -inf lets blocks be skipped too."""
    node, views = mask, []
    while node.op is VIEW or (node.op in (CAST, CONVERT) and all(map(_holds_infinity, (node, *node.inputs)))):
        views += [node] * (node.op is VIEW)
        node = node.inputs[0]
    choices = [constant_of(x) for x in node.inputs[1:]] if node.op is WHERE else None
    if choices not in ([0, -math.inf], [-math.inf, 0]):
        return mask
    return nodes.with_views(node.inputs[0] if choices[0] == 0 else logical_not(node.inputs[0]).node, views)


def constant_of(node: Node) -> float | None:
    while node.op is VIEW or (node.op in (CAST, CONVERT) and _holds_infinity(node)):
        node = node.inputs[0]
    return node.attrs.number if node.op is SCALAR and type(node.attrs.number) in (int, float) else None


def _holds_infinity(node: Node) -> bool:
    return node.dtype.is_float and node.dtype.bits >= 16
