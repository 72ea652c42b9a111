"""Gathers and scatters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

import rockwise as rw
from rockwise.errors import UnsupportedError
from rockwise.fusion.tensor import Tensor
from rockwise.torch.lowerings.arrangements import positions
from rockwise.torch.lowerings.table import Kind, register
from rockwise.torch.lowerings.views import along


def _unwrapped(index: Tensor, x: Tensor, axis: int) -> Tensor:
    """Only in a subscript does a negative index count from the end. Elsewhere it is out of range."""
    return rw.where(index < 0, x.shape[axis], index)


def _checked(values: Tensor, index: Tensor, least: int, length: int) -> Tensor:
    """PyTorch stops at an index that is out of range. A kernel cannot, but NaN does not pass for a result."""
    return rw.where((index >= least) & (index < length), values, math.nan) if values.dtype.is_float else values


def _take(x: Tensor, index: Tensor, axis: int, wraps: bool = False) -> Tensor:
    beside = index.reshape(*index.shape, *[1] * (x.ndim - 1 - axis % x.ndim))
    values = rw.take(x, index if wraps else _unwrapped(index, x, axis), axis)
    return _checked(values, beside, -x.shape[axis] * wraps, x.shape[axis])


def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    return _checked(rw.gather(x, dim, _unwrapped(index, x, dim)), index, 0, x.shape[dim])


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    first, last = axes[0], axes[-1]
    if last - first >= len(axes) or any(index is not None and index.dtype.bits == 8 for index in indices):
        raise UnsupportedError("its indices are masks, or are not next to each other")
    if first == last:
        return _take(x, indices[first], first, wraps=True)  # type: ignore[arg-type]
    flat, is_inside = rw.asarray(0), rw.asarray(True)
    for index, length in zip(indices[first : last + 1], x.shape[first : last + 1], strict=True):
        wide = rw.astype(index, "i64")
        flat, is_inside = flat * length + wide % length, is_inside & (wide >= -length) & (wide < length)
    merged = x.reshape(*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :])
    return _take(merged, rw.where(is_inside, flat, merged.shape[first]), first)


def _scatter(x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    """One index to a line, as for a label, is a comparison."""
    if not isinstance(source, Tensor) and x.ndim and index.shape == along(x, dim, slice(1)).shape:
        return rw.where(positions(x, dim) == index, rw.asarray(source, x.dtype), x)
    return rw.scatter(x, dim, _unwrapped(index, x, dim), source)


def _scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    if torch.are_deterministic_algorithms_enabled() and x.dtype.is_float:
        raise UnsupportedError("deterministic algorithms are asked for, and ours adds in no fixed order")
    return rw.scatter_add(x, dim, _unwrapped(index, x, dim), source)


def _embedding_backward(grad: Tensor, index: Tensor, rows: int, padding: int, by_frequency: bool) -> Tensor:
    if by_frequency:
        raise UnsupportedError("scale_grad_by_freq is not supported")
    index, grad = index.reshape(index.size, 1), grad.reshape(index.size, grad.shape[-1])
    zeros = rw.full((rows, grad.shape[1]), 0, grad.dtype)
    return _scatter_add(zeros, 0, rw.broadcast_to(index, grad.shape), rw.where(index == padding, 0, grad))


register(
    Kind.MEMORY,
    {
        "embedding.default": lambda table, index, *_: _take(table, index, 0),
        "index_select.default": lambda x, dim, index: _take(x, index.reshape(index.size), dim),
        "index.Tensor": _index,
        "gather.default": _gather,
        "scatter.src scatter.value": _scatter,
        "scatter_add.default": _scatter_add,
        "embedding_dense_backward.default": _embedding_backward,
    },
)
