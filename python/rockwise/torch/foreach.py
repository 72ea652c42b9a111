"""The `_foreach` ops of optimisers, as one op for each tensor. Those then fuse like any others."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

_SAME_NAME = (
    "abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min clone cos cosh div erf erfc exp expm1 floor frac "
    "lerp lgamma log log10 log1p log2 max mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh "
    "trunc"
)


def _with_factor(op: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, first, second, value=1: op(x, first, second, value=value)


_FUNCTIONS: dict[str, Callable[..., Any]] = {name: getattr(torch, name) for name in _SAME_NAME.split()} | {
    "addcdiv": _with_factor(torch.addcdiv),
    "addcmul": _with_factor(torch.addcmul),
    "copy": torch.ops.aten.copy.default,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "zero": torch.zeros_like,
}


def _for_each(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> list[Any]:
    """An argument that is no list serves every tensor."""
    count = next(len(x) for x in arguments if isinstance(x, list | tuple))
    columns = [x if isinstance(x, list | tuple) else [x] * count for x in arguments]
    return [function(*row, **keywords) for row in zip(*columns, strict=True)]


def foreach_decompositions() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = {}
    for name, function in _FUNCTIONS.items():
        packet = getattr(torch.ops.aten, f"_foreach_{name}", None)  # Older versions of PyTorch lack a few.
        for op in (getattr(packet, x) for x in packet.overloads()) if packet else ():
            reads_numbers_from_a_tensor = name.startswith("addc") and op._overloadname == "Tensor"
            if not (op._schema.is_mutable or reads_numbers_from_a_tensor):
                table[op] = functools.partial(_for_each, function)
    return table
