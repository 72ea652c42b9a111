"""Puts our attention op in place of `scaled_dot_product_attention`, before PyTorch picks one of its own kernels."""

from __future__ import annotations

import functools
import types
from typing import Any

import torch
from torch.nn import functional

from rockwise.ops.attention.checks import MAX_HEAD_SIZE
from rockwise.torch.attention import ATTENTION, ROW_MAJOR
from rockwise.torch.custom_ops import is_transformed
from rockwise.torch.dtensors import is_dtensor
from rockwise.torch.examples import memory_order

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_LENGTH_FIRST = [2, 0, 1, 3]  # What multi-head attention projects next.


def replace_attention(module: Any) -> None:
    """In a graph of PyTorch's own functions, as Dynamo gives it."""
    for each in module.modules():
        for node in each.graph.nodes if isinstance(each, torch.fx.GraphModule) else ():
            if node.target is functional.scaled_dot_product_attention:
                result = node.meta["example_value"]
                # The code that follows may take views that only the strides of PyTorch's own result allow.
                if result.ndim == 4 and not is_dtensor(result) and _has_hints(result):
                    node.target = _attention
                    node.update_kwarg("order", list(memory_order(result) or ROW_MAJOR))
                    node.update_kwarg("may_be_updated", result.requires_grad and not _is_saved(result))
            elif node.target is functional.multi_head_attention_forward:
                node.target = _multi_head_attention()
        if isinstance(each, torch.fx.GraphModule):
            each.recompile()


def _is_saved(result: Any) -> bool:
    """PyTorch's fused kernels save their result for the backward pass, as ours does. Its plain matmuls do not."""
    steps = [result.grad_fn, *(x for x, _ in result.grad_fn.next_functions)] if result.grad_fn else []
    return any("Attention" in x.name() for x in steps if x is not None)


def _has_hints(tensor: Any) -> bool:
    return all(isinstance(x, int) or x.node.hint is not None for x in (*tensor.shape, *tensor.stride()))


@functools.cache
def _multi_head_attention() -> Any:
    """Dynamo keeps this function whole, so a copy of it gets globals in which the name is ours."""
    original = functional.multi_head_attention_forward
    names = {**original.__globals__, "scaled_dot_product_attention": _attention}
    copy = types.FunctionType(original.__code__, names, "multi_head_attention", original.__defaults__)
    copy.__module__, copy.__qualname__ = __name__, copy.__name__
    names[original.__name__] = copy  # While it is traced, it calls itself once by that name.
    return copy


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    order: list[int] = _LENGTH_FIRST,
    may_be_updated: bool = False,
) -> Any:
    q, k, v, mask = map(_autocast, (query, key, value, attn_mask))
    if not _is_supported(q, k, v, mask, enable_gqa):
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return functional.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
    seed = torch.randint(2**62, (), device=q.device) if dropout_p else None
    causal = "top-left" if is_causal else None
    result = ATTENTION.overload(q, k, v, mask, causal, scale, dropout_p, None, 0, seed, None, list(order))[0]
    return result.clone() if may_be_updated else result


def _autocast(x: Any) -> Any:
    if x is None or x.dtype not in _FLOATS or not torch.is_autocast_enabled(x.device.type):
        return x
    return x.to(torch.get_autocast_dtype(x.device.type))


def _is_supported(q: Any, k: Any, v: Any, mask: Any, enable_gqa: bool) -> bool:
    if is_transformed():
        return False
    if any(x.ndim != 4 or x.is_nested or is_dtensor(x) or x.dtype not in _FLOATS for x in (q, k, v)):
        return False
    if mask is not None and mask.dtype not in (torch.bool, *_FLOATS):
        return False
    return (
        q.device.type in ("cpu", "cuda")
        and q.shape[0] == k.shape[0] == v.shape[0]
        and k.shape[1] == v.shape[1]
        and (enable_gqa or q.shape[1] == k.shape[1])
        and all(1 <= x.shape[3] <= MAX_HEAD_SIZE for x in (q, v))
    )
