"""Scans, sorts and top-k. Ours are always stable and in order, which PyTorch allows where it does not ask for it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import rockwise as rw
from rockwise.graph.tensor import Tensor
from rockwise.torch.lowerings.table import Kind, register


def _accumulation(function: Callable[..., Any]) -> Callable[..., Any]:
    def accumulate(x: Tensor, dim: int, dtype: Any = None) -> Any:
        """With a dtype, the operand arrives in it."""
        return function(x, dim, None if dtype is None else x.dtype)

    return accumulate


def _argsort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    return rw.argsort(x, dim, descending)


def _sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    return rw.sort(x, dim, descending), rw.argsort(x, dim, descending)


def _topk(x: Tensor, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return rw.topk(x, k, dim, largest)


register(
    Kind.OTHER,
    {
        "cumsum.default": _accumulation(rw.cumsum),
        "cumprod.default": _accumulation(rw.cumprod),
        "cummax.default": rw.cummax,
        "cummin.default": rw.cummin,
        "logcumsumexp.default _logcumsumexp.default": rw.logcumsumexp,
        "sort.default sort.stable": _sort,
        "argsort.default argsort.stable": _argsort,
        "topk.default": _topk,
    },
)
