"""The ops of attention, and their gradients."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from rockwise.base.errors import UnsupportedError
from rockwise.graph import nodes
from rockwise.graph.graph import Node
from rockwise.graph.opaque import Call, Opaque, ResultType, result_of
from rockwise.graph.operands import as_operand
from rockwise.graph.tensor import Tensor
from rockwise.ops.attention.captured_gradients import captured_gradients, gradient_of_sinks
from rockwise.ops.attention.options import ROW_MAJOR, AttentionOptions, Scalars
from rockwise.ops.attention.subgraphs import BATCH, HEAD


class _Attention(Opaque):
    def independent_axes(self, call: Call) -> int:
        """A part of the problem would not know the positions that dropout and the functions go by."""
        options = call.options
        counts = "dropout" in options.scalar_names or any(map(options.functions.counts_along, (BATCH, HEAD)))
        return 0 if counts or options.lengths == "packed" or "page_table" in options.names else 2

    def of(
        self, inputs: Mapping[str, Node], results: Mapping[str, ResultType], options: AttentionOptions, scalars: Scalars
    ) -> tuple[Tensor, ...]:
        order = options.order
        stored = [
            x._replace(shape=tuple(x.shape[y] for y in order)) if len(x.shape) == 4 else x for x in results.values()
        ]
        named = options._replace(names=(*inputs, *results), scalar_names=tuple(scalars))
        made = self(list(map(as_operand, inputs.values())), Call(tuple(stored), named, tuple(scalars.values())))
        return tuple(Tensor(_from_order(x, order) if len(x.shape) == 4 else x) for x in made)


class _Forward(_Attention):
    def gradient(self, node: Node, grad: Mapping[int, Tensor]) -> Sequence[Any]:
        options = node.attrs.options
        given = dict(zip(options.names, node.inputs, strict=False))
        scalars = dict(zip(options.scalar_names, node.attrs.scalars, strict=True))
        out, lse = _from_order(result_of(node, 0), options.order), result_of(node, 1)
        of_out = Tensor(_from_order(grad[0].node, options.order)) if 0 in grad else None
        parts: list[Sequence[Tensor]] = []
        if of_out is not None:
            parts.append(backward(given | {"grad": of_out.node, "out": out, "lse": lse}, options, scalars))
        if 1 in grad:
            # The scores get weights * (grad @ v.T - sum(grad * out)). These stand-ins make that weights * grad[1].
            rows, dtype = (*lse.shape, 1), out.dtype
            stand_ins = {name: x for name, x in given.items() if name not in ("seed", "offset")} | {
                "v": nodes.full((*given["v"].shape[:3], 1), 0, dtype),
                "grad": nodes.full(rows, 1, dtype),
                "out": nodes.convert((-grad[1]).reshape(rows).node, dtype),
                "lse": lse,
            }
            others = {name: x for name, x in scalars.items() if name not in _OF_DROPOUT}
            parts.append(backward(stand_ins, options, others)[:2])
        sums = [functools.reduce(operator.add, [x[place] for x in parts]) for place in (0, 1)]
        found = dict(zip("qkv", [*sums, *parts[0][2:]], strict=False))
        found |= captured_gradients(given, options, scalars, of_out, grad.get(1))
        if "sinks" in given:
            found["sinks"] = gradient_of_sinks(Tensor(given["sinks"]), Tensor(out), Tensor(lse), of_out, grad.get(1))
        return list(map(found.get, given))


ATTENTION, ATTENTION_BACKWARD = _Forward("attention"), _Attention("attention_backward")
BLOCK_LISTS = _Attention("block_lists")
_OF_DROPOUT = ("dropout", "dropout_scale", "seed", "offset")


def backward(inputs: Mapping[str, Node], options: AttentionOptions, scalars: Scalars) -> tuple[Tensor, ...]:
    """The gradients of q, k and v."""
    if "page_table" in inputs:
        raise UnsupportedError("attention with a page_table has no gradient")
    if inputs["q"].dtype.bits == 8:
        raise UnsupportedError(
            f"attention on {inputs['q'].dtype} has no gradient, which would have to be rounded to that"
        )
    if options.gradient_error:
        raise UnsupportedError(f"score_mod cannot be differentiated: {options.gradient_error}")
    if "query_lists" in inputs:  # The call that gave these gives the lists for the keys too.
        inputs = {**inputs, "key_lists": result_of(nodes.under_views(inputs["query_lists"])[0].inputs[0], 1)}
    results = {f"d{name}": ResultType(inputs[name].shape, inputs[name].dtype) for name in "qkv"}
    return ATTENTION_BACKWARD.of(inputs, results, options, scalars)


def _from_order(stored: Node, order: Sequence[int]) -> Node:
    return nodes.permute(stored, [*map(order.index, ROW_MAJOR)])
