"""The rules for attention's operands and options."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rockwise.base import dtypes
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.base.symbolic import Size, is_symbolic
from rockwise.graph import nodes
from rockwise.graph.graph import Node
from rockwise.graph.opaque import ResultType
from rockwise.graph.scalars import pinned_value
from rockwise.ops.attention.options import Band
from rockwise.ops.base import node_of

MAX_HEAD_SIZE = 576
_FLOATS = (dtypes.f16, dtypes.bf16, dtypes.f32)
_FP8 = (dtypes.e4m3, dtypes.e5m2, dtypes.e4m3fnuz, dtypes.e5m2fnuz)
_ALIGNMENTS = ("top-left", "bottom-right")
_WIDEST_WINDOW = 2**60


def band_of(causal: Any, window: Any) -> Band:
    """These choose the kernel, so a fused function is traced again when they change."""
    if isinstance(causal := pinned_value(causal), numbers.Integral | np.bool_) and causal in (0, 1):
        causal = _ALIGNMENTS[0] if causal else None
    elif not (isinstance(causal, str) and causal in _ALIGNMENTS):
        raise ArgumentError(f"causal is {causal!r}, but must be False, True, 'top-left' or 'bottom-right'")
    ends = (
        [None, None] if window is None else list(map(pinned_value, window)) if isinstance(window, tuple | list) else []
    )
    if len(ends) != 2 or not all(x is None or (isinstance(x, numbers.Integral) and int(x) >= 0) for x in ends):
        raise ArgumentError(
            f"window is {window!r}, but must be (left, right): each a count of keys, or None for no limit"
        )
    left, right = (x if x is None else min(int(x), _WIDEST_WINDOW) for x in ends)
    return Band(left, 0 if causal else right, causal == "bottom-right")


def check_inputs(q: Node, k: Node, v: Node, *, is_paged: bool) -> None:
    if not q.dtype is k.dtype is v.dtype or q.dtype not in (*_FLOATS, *_FP8):
        found = f"q, k and v have the dtypes {q.dtype}, {k.dtype} and {v.dtype}"
        raise ArgumentError(f"{found}; use one of f16 bf16 f32, or one kind of fp8")
    shapes = f"q, k and v have the shapes {q.shape}, {k.shape} and {v.shape}"
    if not len(q.shape) == len(k.shape) == len(v.shape) == 4:
        raise ArgumentError(f"{shapes}, but each must be (batch, heads, length, head size)")
    heads, kv_heads = q.shape[1], k.shape[1]
    rules = {
        "k and v must have the same pages": not is_paged or k.shape[0] == v.shape[0],
        "a page must hold at least one key": not is_paged or k.shape[2] > 0,
        "they must have the same batch": is_paged or q.shape[0] == k.shape[0] == v.shape[0],
        "k and v must have the same heads and length": k.shape[1:3] == v.shape[1:3],
        "q and k must have the same head size": q.shape[3] == k.shape[3],
        "the heads of q must be a multiple of those of k": heads == kv_heads
        or (0 < kv_heads <= heads and heads % kv_heads == 0),
    }
    for rule, holds in rules.items():
        if not holds:
            raise ArgumentError(f"{shapes}, but {rule}")
    if is_symbolic([q.shape[3], v.shape[3]]):
        raise UnsupportedError(f"{shapes}, but a kernel is compiled for one head size")
    if is_paged and is_symbolic([k.shape[2]]):
        raise UnsupportedError(f"{shapes}, but a kernel is compiled for one page size")
    if not all(1 <= x.shape[3] <= MAX_HEAD_SIZE for x in (q, v)):
        raise UnsupportedError(f"{shapes}, but attention takes head sizes from 1 to {MAX_HEAD_SIZE}")


def checked_mask(value: Any, shape: Sequence[Size]) -> Node:
    """With four axes."""
    if (mask := node_of(value)).dtype not in (dtypes.bool_, *_FLOATS):
        raise ArgumentError(f"mask has dtype {mask.dtype}, but must be bool to keep keys, or f16, bf16 or f32 to add")
    if len(mask.shape) > 4 or any(x not in (size, 1) for x, size in zip(mask.shape[::-1], shape[::-1], strict=False)):
        raise ArgumentError(
            f"mask has shape {mask.shape}, which does not broadcast to (batch, heads, queries, keys) = {tuple(shape)}"
        )
    return nodes.reshape(mask, (1, 1, 1, 1, *mask.shape)[-4:])


def checked_sinks(value: Any, heads: Size) -> Node:
    """With the four axes of the scores."""
    if (sinks := node_of(value)).dtype not in _FLOATS or sinks.shape != (heads,):
        found = f"sinks has shape {sinks.shape} and dtype {sinks.dtype}"
        raise ArgumentError(f"{found}, but must hold an f16, bf16 or f32 for each of the {heads} heads of q")
    return nodes.reshape(sinks, (1, heads, 1, 1))


def checked_counter(name: str, value: Any) -> Node:
    if (x := node_of(value)).dtype not in (dtypes.i64, dtypes.i32) or math.prod(x.shape) != 1:
        raise ArgumentError(f"{name} has shape {x.shape} and dtype {x.dtype}, but must hold one i64 or i32")
    return nodes.reshape(x, (1, 1))


def check_saved(given: Mapping[str, Node], results: Mapping[str, ResultType]) -> None:
    """`results` are those of the forward call."""
    for name, (shape, dtype, _) in {"grad": results["out"], **results}.items():
        if (given[name].shape, given[name].dtype) != (shape, dtype):
            found = f"{name} has shape {given[name].shape} and dtype {given[name].dtype}"
            raise ArgumentError(f"{found}, but for these q and v it must have shape {shape} and dtype {dtype}")
