"""Gathers and scatters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

import rockwise as rw
from rockwise.base.errors import UnsupportedError
from rockwise.graph.primitives import Bounds
from rockwise.graph.tensor import Tensor
from rockwise.torch.lowerings.arrangements import positions
from rockwise.torch.lowerings.table import Kind, register
from rockwise.torch.lowerings.views import along

_UNWRAPPED = Bounds.RAISE_IF_NEGATIVE  # Only in a subscript does a negative index count from the end.


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    first, last = axes[0], axes[-1]
    if last - first >= len(axes) or any(index is not None and index.dtype.bits == 8 for index in indices):
        raise UnsupportedError("its indices are masks, or are not next to each other")
    if first == last:
        return rw.take(x, indices[first], first)
    flat, is_inside = rw.asarray(0), rw.asarray(True)
    for index, length in zip(indices[first : last + 1], x.shape[first : last + 1], strict=True):
        wide = rw.astype(index, "i64")
        flat, is_inside = flat * length + wide % length, is_inside & (wide >= -length) & (wide < length)
    merged = x.reshape(*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :])
    return rw.take(merged, rw.where(is_inside, flat, merged.shape[first]), first)


def _index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    (axis, index), *others = ((axis, index) for axis, index in enumerate(indices) if index is not None)
    if others or accumulate or index.dtype.bits == 8:
        raise UnsupportedError("it accumulates, or its indices are a mask or several tensors")
    result = Tensor(x.node)  # It shares no update with x.
    result[(slice(None),) * axis + (index,)] = values
    return result


def _index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return rw.index_copy(x, dim, index, source, mode=_UNWRAPPED)


def _scatter(x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    """One index to a line, as for a label, is a comparison."""
    if not isinstance(source, Tensor) and x.ndim and index.shape == along(x, dim, slice(1)).shape:
        # Each index reads itself from a line of its copies, and that checks it.
        checked = rw.gather(rw.broadcast_to(index, x.shape), dim, index, mode=_UNWRAPPED)
        return rw.where(positions(x, dim) == checked, rw.asarray(source, x.dtype), x)
    return rw.scatter(x, dim, index, source, mode=_UNWRAPPED)


def _scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    if torch.are_deterministic_algorithms_enabled() and x.dtype.is_float:
        raise UnsupportedError("deterministic algorithms are asked for, and ours adds in no fixed order")
    return rw.scatter_add(x, dim, index, source, mode=_UNWRAPPED)


def _embedding_backward(grad: Tensor, index: Tensor, rows: int, padding: int, by_frequency: bool) -> Tensor:
    if by_frequency:
        raise UnsupportedError("scale_grad_by_freq is not supported")
    index, grad = index.reshape(index.size, 1), grad.reshape(index.size, grad.shape[-1])
    zeros = rw.full((rows, grad.shape[1]), 0, grad.dtype)
    return _scatter_add(zeros, 0, rw.broadcast_to(index, grad.shape), rw.where(index == padding, 0, grad))


register(
    Kind.OTHER,
    {
        "embedding.default": lambda table, index, *_: rw.take(table, index, 0, mode=_UNWRAPPED),
        "index_select.default": lambda x, dim, index: rw.take(x, index.reshape(index.size), dim, mode=_UNWRAPPED),
        "index.Tensor": _index,
        "index_put.default": _index_put,
        "index_copy.default": _index_copy,
        "gather.default": lambda x, dim, index, sparse_grad=False: rw.gather(x, dim, index, mode=_UNWRAPPED),
        "scatter.src scatter.value": _scatter,
        "scatter_add.default": _scatter_add,
        "embedding_dense_backward.default": _embedding_backward,
    },
)
