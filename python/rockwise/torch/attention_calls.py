"""A call of `attention` or `varlen_attention` with any options, as one op.

The op takes the call's tensors, which start with q, k and v, its integers, and JSON for all the rest. There a list is
a tagged value: `["array", i]`, `["integer", i]`, `["tuple", items]`, `["function", steps, result]`, or within a
function `["step", i]`. A function's arguments count as its first steps.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

import rockwise as rw
from rockwise.graph.derivatives import gradients_of_call
from rockwise.graph.tensor import FUNCTIONS
from rockwise.ops.attention.functions import attention, varlen_attention
from rockwise.torch.attention import dtype_of_out, unify_sizes
from rockwise.torch.autograd import refuse_second_derivatives
from rockwise.torch.custom_ops import Op

_PARAMETERS = "Tensor[] arrays, SymInt[] integers, str options"


def _decoded(value: Any, given: dict[str, Sequence[Any]]) -> Any:
    if not isinstance(value, list):
        return value
    tag, content, *others = value
    if tag == "function":
        return functools.partial(_replay, content, *others, given)
    return tuple(_decoded(x, given) for x in content) if tag == "tuple" else given[tag][content]


def _replay(steps: Sequence[Any], result: Any, given: dict[str, Sequence[Any]], *arguments: Any) -> Any:
    made = list(arguments)
    given = given | {"step": made}
    for name, positional, named in steps:
        first, *others = _decoded(positional, given)
        function = type(first).__getitem__ if name == "getitem" else FUNCTIONS[name]
        made.append(function(first, *others, **{key: _decoded(x, given) for key, x in named}))
    return _decoded(result, given)


def _forward(arrays: Sequence[Any], integers: Sequence[Any], options: str) -> tuple[Any, ...]:
    named = {name: _decoded(x, {"array": arrays, "integer": integers}) for name, x in json.loads(options)}
    return (varlen_attention if "cu_seqlens_q" in named else attention)(**named, return_lse=True)


def _gradients(
    of_out: Any, of_lse: Any, out: Any, lse: Any, wanted: Sequence[bool], arrays: Sequence[Any], *others: Any
) -> list[Any]:
    return gradients_of_call(lambda *x: _forward(x, *others), arrays, wanted, [of_out, of_lse], [out, lse])


def _empty_results(arrays: Sequence[Any], _: Any, options: str) -> tuple[Any, Any]:
    q, k, v = arrays[:3]
    given = {name: arrays[x[1]] for name, x in json.loads(options) if isinstance(x, list) and x[0] == "array"}
    if "page_table" in given:  # The first axis of k is no batch, and its length that of a page.
        unify_sizes(k, k, v, None)
    else:
        unify_sizes(q, k, v, given.get("mask"))
    for first, second in (("q", "kv_lengths"), ("q", "page_table"), ("cu_seqlens_q", "cu_seqlens_k")):
        if all(name in given and given[name].ndim for name in (first, second)):
            guard_or_false(given[first].shape[0] == given[second].shape[0])
    rows = q.shape[1::-1] if q.ndim == 3 else q.shape[:3]
    return q.new_empty((*q.shape[:-1], *v.shape[-1:]), dtype=dtype_of_out(q)), q.new_empty(rows, dtype=torch.float32)


def _empty_gradients(*arguments: Any) -> list[Any]:
    return [x.new_empty(x.shape) for is_wanted, x in zip(*arguments[4:6], strict=True) if is_wanted]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *inputs[0])
    ctx.others = inputs[1:]


def _backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
    refuse_second_derivatives()
    out, lse, *arrays = ctx.saved_tensors
    wanted = [flag and any(x is not None for x in grads) for flag in ctx.needs_input_grad[0]]
    found = iter(
        ATTENTION_CALL_GRADIENTS.overload(*grads, out, lse, wanted, arrays, *ctx.others) if any(wanted) else ()
    )
    # An empty list counts as one of tensors.
    return [next(found) if flag else None for flag in wanted], None if ctx.others[0] else [], None


_fused_forward, _fused_gradients = rw.fuse(_forward), rw.fuse(_gradients)
ATTENTION_CALL = Op("attention_call", f"({_PARAMETERS}) -> (Tensor, Tensor)", _fused_forward, _empty_results)
ATTENTION_CALL_GRADIENTS = Op(
    "attention_call_gradients",
    f"(Tensor? of_out, Tensor? of_lse, Tensor out, Tensor lse, bool[] wanted, {_PARAMETERS}) -> Tensor[]",
    _fused_gradients,
    _empty_gradients,
)
ATTENTION_CALL.definition.register_autograd(_backward, setup_context=_save)
