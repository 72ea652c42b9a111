"""Ops that put elements in places which the shapes alone decide."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import rockwise as rw
from rockwise.graph.tensor import Tensor
from rockwise.torch.lowerings.table import Kind, register


def _cat(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    """An empty vector joins anything."""
    return rw.concat([part for part in parts if part.shape != (0,)] or list(parts[:1]), dim)


def _pad(x: Tensor, widths: Sequence[int], value: Any = 0) -> Tensor:
    pairs = list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    return rw.pad(x, [(0, 0)] * (x.ndim - len(pairs)) + pairs, value=value)


def positions(x: Tensor, axis: int) -> Tensor:
    return rw.arange(x.shape[axis], dtype="i32" if x.size < 2**31 else "i64").reshape(
        [size if each == axis % x.ndim else 1 for each, size in enumerate(x.shape)]
    )


def _with_part(x: Tensor, dim: int, item: Any, part: Tensor) -> Tensor:
    result = Tensor(x.node)  # It shares no update with x.
    result[(slice(None),) * (dim % x.ndim) + (item,)] = part
    return result


def _slice_scatter(x: Tensor, part: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    return _with_part(x, dim, slice(start, end, step), part)


def _triangle(keeps: Callable[[Tensor, int], Tensor]) -> Callable[..., Any]:
    return lambda x, diagonal=0: rw.where(keeps(positions(x, -1) - positions(x, -2), diagonal), x, False)


register(
    Kind.OTHER,
    {
        "cat.default": _cat,
        "constant_pad_nd.default": _pad,
        "flip.default": rw.flip,
        "repeat.default": rw.tile,
        "slice_scatter.default": _slice_scatter,
        "select_scatter.default": lambda x, part, dim, index: _with_part(x, dim, index, part),
        "tril.default": _triangle(operator.le),
        "triu.default": _triangle(operator.ge),
    },
)
