"""Attention and its gradients as ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import rockwise as rw
from rockwise.base.errors import UnsupportedError
from rockwise.graph.tensor import Tensor
from rockwise.ops.attention import attend
from rockwise.torch.custom_ops import Op
from rockwise.torch.dtensors import is_dtensor

# A seed or an offset is the array, if there is one. `order` is that of the axes in memory, slowest first.
_OPTIONS = (
    "Tensor? mask, str? causal, float? scale, float dropout, "
    "SymInt? seed, SymInt? offset, Tensor? seed_array, Tensor? offset_array, int[] order"
)
ROW_MAJOR = [0, 1, 2, 3]


def _empty(like: Any, shape: Sequence[Any], order: Sequence[int]) -> Any:
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


def _empty_results(q: Any, k: Any, v: Any, *options: Any) -> tuple[Any, Any]:
    return _empty(q, (*q.shape[:3], *v.shape[3:]), options[-1]), q.new_empty(q.shape[:3], dtype=torch.float32)


def _empty_gradients(grad: Any, q: Any, k: Any, v: Any, *rest: Any) -> tuple[Any, ...]:
    return tuple(_empty(x, x.shape, rest[-1]) for x in (q, k, v))


def _named(mask: Any, causal: Any, scale: Any, dropout: float, *counters: Any) -> dict[str, Any]:
    seed, offset = (counters[x] if counters[x + 2] is None else counters[x + 2] for x in (0, 1))
    return {"mask": mask, "causal": causal or False, "scale": scale, "dropout": dropout, "seed": seed, "offset": offset}


def _in_order(arrays: dict[str, Any], order: Sequence[int], **options: Any) -> list[Any]:
    """A fused function gives row-major arrays, so those of four axes come with their axes in this order."""
    return [x.permute(order) if x.ndim == 4 else x for x in attend(arrays, **options, has_lse=True, order=order)]


_in_order_on_arrays = rw.fuse(_in_order, static="order")


def _attend(arrays: dict[str, Any], *options: Any) -> tuple[Any, ...]:
    order = ROW_MAJOR if is_dtensor(arrays["q"]) else list(options[-1])
    if isinstance(arrays["q"], Tensor):
        return attend(arrays, **_named(*options), has_lse=True, order=order)
    results = _in_order_on_arrays(arrays, tuple(order), **_named(*options))
    # Without `detach` it would be a view, which autograd lets no one update.
    return tuple(
        x.permute([*map(order.index, ROW_MAJOR)]).detach() if x.ndim == 4 and order != ROW_MAJOR else x for x in results
    )


def _forward(q: Any, k: Any, v: Any, *options: Any) -> tuple[Any, ...]:
    return _attend({"q": q, "k": k, "v": v}, *options)


def _backward(grad: Any, q: Any, k: Any, v: Any, out: Any, lse: Any, *options: Any) -> tuple[Any, ...]:
    return _attend({"q": q, "k": k, "v": v, "grad": grad, "out": out, "lse": lse}, *options)


def _gradients(grads: Sequence[Any], wanted: Sequence[bool], *saved: Any) -> Sequence[Any]:
    (of_out, of_lse), (q, k, v, out, lse, mask, causal, scale, *others) = grads, saved
    if wanted[3]:
        raise UnsupportedError("attention gives no gradient for its mask; pass mask.detach()")
    dq, dk, dv = (None, None, None) if of_out is None else ATTENTION_BACKWARD(of_out, *saved)
    if of_lse is None:
        return dq, dk, dv
    # The scores get weights * (grad @ v.T - sum(grad * out)). These stand-ins make that weights * of_lse.
    ones, zeros, negated = torch.ones_like(out[..., :1]), torch.zeros_like(v[..., :1]), -of_lse[..., None].to(q.dtype)
    more = ATTENTION_BACKWARD(ones, q, k, zeros, negated, lse, mask, causal, scale, 0.0, *others[1:])
    return (more[0], more[1], None) if of_out is None else (dq + more[0], dk + more[1], dv)


ATTENTION = Op("attention", f"(Tensor q, Tensor k, Tensor v, {_OPTIONS}) -> (Tensor, Tensor)", _forward, _empty_results)
ATTENTION_BACKWARD = Op(
    "attention_backward",
    f"(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    _backward,
    _empty_gradients,
)
ATTENTION.set_gradient(lambda arguments, results: (*arguments[:3], *results, *arguments[3:]), _gradients)
