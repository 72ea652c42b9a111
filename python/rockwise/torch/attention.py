"""Attention and its gradients as ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

import rockwise as rw
from rockwise.base.dtypes import as_dtype
from rockwise.base.matmul_rules import result_dtype
from rockwise.graph.derivatives import gradients_of_call
from rockwise.graph.scalars import as_integers
from rockwise.graph.tensor import Tensor
from rockwise.ops.attention.functions import attend
from rockwise.runtime.arrays import torch_dtype
from rockwise.torch.custom_ops import Op, backward_op

# A seed or an offset is the array, if there is one. `order` is that of the axes in memory, slowest first.
_OPTIONS = (
    "Tensor? mask, str? causal, float? scale, float dropout, "
    "SymInt? seed, SymInt? offset, Tensor? seed_array, Tensor? offset_array, int[] order"
)
ROW_MAJOR = [0, 1, 2, 3]


def dtype_of_out(operand: Any) -> Any:
    return torch_dtype(result_dtype(as_dtype(operand.dtype)))


def _empty(like: Any, shape: Sequence[Any], order: Sequence[int]) -> Any:
    return torch.empty_permuted(shape, order, dtype=dtype_of_out(like), device=like.device)


def unify_sizes(q: Any, k: Any, v: Any, mask: Any) -> None:
    """Each input has symbols of its own. A guard makes those that must be equal one, as the checks of the call need."""
    pairs = [*zip(k.shape[:-1], v.shape[:-1], strict=False)]
    if q.ndim == k.ndim == 4:
        pairs += zip(q.shape[::3], k.shape[::3], strict=True)
        pairs += zip(() if mask is None else mask.shape[::-1], (k.shape[2], *q.shape[2::-1]), strict=False)
    for first, second in pairs:
        guard_or_false(first == second)


def _empty_results(q: Any, k: Any, v: Any, *options: Any) -> tuple[Any, Any]:
    unify_sizes(q, k, v, options[0])
    return _empty(q, (*q.shape[:3], *v.shape[3:]), options[-1]), q.new_empty(q.shape[:3], dtype=torch.float32)


def _empty_gradients(grad: Any, q: Any, k: Any, v: Any, *rest: Any) -> tuple[Any, ...]:
    return tuple(_empty(x, x.shape, rest[-1]) for x in (q, k, v))


def _named(mask: Any, causal: Any, scale: Any, dropout: float, *counters: Any) -> dict[str, Any]:
    seed, offset = (counters[x] if counters[x + 2] is None else counters[x + 2] for x in (0, 1))
    return {"mask": mask, "causal": causal or False, "scale": scale, "dropout": dropout, "seed": seed, "offset": offset}


def _in_order(arrays: dict[str, Any], order: Sequence[int], **options: Any) -> list[Any]:
    """A fused function gives row-major arrays, so those of four axes come with their axes in this order."""
    return [x.permute(order) if x.ndim == 4 else x for x in attend(arrays, True, order, **options)]


_in_order_on_arrays = rw.fuse(_in_order, static="order")


def _attend(arrays: dict[str, Any], *options: Any) -> tuple[Any, ...]:
    order = list(as_integers(options[-1], "an axis"))
    if isinstance(arrays["q"], Tensor):
        return attend(arrays, True, order, **_named(*options))
    results = _in_order_on_arrays(arrays, tuple(order), **_named(*options))
    # Without `detach` it would be a view, which autograd lets no one update.
    return tuple(
        x.permute([*map(order.index, ROW_MAJOR)]).detach() if x.ndim == 4 and order != ROW_MAJOR else x for x in results
    )


def _forward(q: Any, k: Any, v: Any, *options: Any) -> tuple[Any, ...]:
    return _attend({"q": q, "k": k, "v": v}, *options)


def _backward(grad: Any, q: Any, k: Any, v: Any, out: Any, lse: Any, *options: Any) -> tuple[Any, ...]:
    return _attend({"q": q, "k": k, "v": v, "grad": grad, "out": out, "lse": lse}, *options)


def _gradients(grads: Sequence[Any], wanted: Sequence[bool], out: Any, lse: Any, *arguments: Any) -> Sequence[Any]:
    """The usual case is the op of `attention_backward`, whose mask a compiled graph may still find to be causal."""
    if grads[1] is not None or wanted[3]:
        return ATTENTION_GRADIENTS.overload(*grads, out, lse, wanted, *arguments)
    found = ATTENTION_BACKWARD.overload(grads[0], *arguments[:3], out, lse, *arguments[3:])
    return [x for x, is_wanted in zip(found, wanted, strict=False) if is_wanted]


_PARAMETERS = f"Tensor q, Tensor k, Tensor v, {_OPTIONS}"
ATTENTION = Op("attention", f"({_PARAMETERS}) -> (Tensor, Tensor)", _forward, _empty_results)
ATTENTION_GRADIENTS = backward_op(
    "attention_gradients",
    f"Tensor? of_out, Tensor? of_lse, Tensor out, Tensor lse, bool[] wanted, {_PARAMETERS}",
    lambda of_out, of_lse, out, lse, wanted, *x: gradients_of_call(_forward, x, wanted, [of_out, of_lse], [out, lse]),
)
ATTENTION_BACKWARD = Op(
    "attention_backward",
    f"(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    _backward,
    _empty_gradients,
)
ATTENTION.set_gradient(lambda arguments, results: (*results, *arguments), _gradients)
