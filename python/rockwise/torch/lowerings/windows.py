"""Sliding windows and diagonals, and the ops that put them back."""

from __future__ import annotations

from collections.abc import Sequence

import rockwise as rw
from rockwise.base.errors import UnsupportedError
from rockwise.graph import nodes
from rockwise.graph.differentiation import through_view
from rockwise.graph.lookups import with_length
from rockwise.graph.tensor import Tensor
from rockwise.runtime.memory import row_major_strides
from rockwise.torch.lowerings.arrangements import positions
from rockwise.torch.lowerings.table import Kind, register
from rockwise.torch.lowerings.views import along

_MOST_OVERLAPS = 16


def _windows(x: Tensor, axis: int, size: int, step: int, dilation: int = 1) -> Tensor:
    """The axis counts the windows, and a new last one runs through each."""
    count, strides = (x.shape[axis] - (size - 1) * dilation - 1) // step + 1, row_major_strides(x.shape)
    steps = *with_length(strides, axis, strides[axis] * step), strides[axis] * dilation
    return Tensor(nodes.strided(x.node, (*with_length(x.shape, axis, count), size), steps))


def _folded(windows: Tensor, axis: int, length: int, step: int, dilation: int = 1) -> Tensor:
    """The sum of each element's places in the windows. Each term takes a part that is too short to overlap."""
    size, part = windows.shape[-1], (step - 1) // dilation + 1
    if not windows.size or size > part * _MOST_OVERLAPS:
        raise UnsupportedError(f"it is empty, or more than {_MOST_OVERLAPS} windows overlap")
    whole = nodes.full(with_length(windows.shape[:-1], axis, length), 0, windows.dtype)
    strides, terms = row_major_strides(whole.shape), []
    steps = *with_length(strides, axis, strides[axis] * step), strides[axis] * dilation
    for first in range(0, size, part):
        piece = windows[..., first : first + part]
        terms.append(through_view(nodes.strided(whole, piece.shape, steps, first * steps[-1]), piece)[0])
    return sum(terms[1:], terms[0])


def _pair(numbers: Sequence[int]) -> Sequence[int]:
    return [*numbers] * (2 // len(numbers))


def _im2col(x: Tensor, *geometry: Sequence[int]) -> Tensor:
    sizes, dilations, paddings, steps = map(_pair, geometry)
    lead, x = x.ndim - 3, rw.pad(x, [(0, 0)] * (x.ndim - 2) + [(each, each) for each in paddings])
    for axis, window in enumerate(zip(sizes, steps, dilations, strict=True), lead + 1):
        x = _windows(x, axis, *window)
    x = rw.permute_dims(x, [*range(lead + 1), lead + 3, lead + 4, lead + 1, lead + 2])
    return x.reshape(*x.shape[:lead], x.shape[lead] * sizes[0] * sizes[1], x.shape[-2] * x.shape[-1])


def _col2im(x: Tensor, *geometry: Sequence[int]) -> Tensor:
    lengths, sizes, dilations, paddings, steps = map(_pair, geometry)
    padded, lead = [a + 2 * b for a, b in zip(lengths, paddings, strict=True)], x.ndim - 2
    counts = [(n - (k - 1) * d - 1) // s + 1 for n, k, d, s in zip(padded, sizes, dilations, steps, strict=True)]
    x = x.reshape(*x.shape[:lead], x.shape[lead] // (sizes[0] * sizes[1]), *sizes, *counts)
    x = rw.permute_dims(x, [*range(lead + 1), lead + 3, lead + 4, lead + 1, lead + 2])
    for side in (1, 0):
        x = _folded(x, lead + 1 + side, padded[side], steps[side], dilations[side])
        x = along(x, lead + 1 + side, slice(paddings[side], paddings[side] + lengths[side]))
    return x


def _diagonal_scatter(x: Tensor, diagonal: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    if not diagonal.size:
        return x
    axis, other = (each % x.ndim for each in ((dim1, dim2) if offset >= 0 else (dim2, dim1)))
    line = rw.pad(diagonal, [(0, 0)] * (diagonal.ndim - 1) + [(0, x.shape[axis] - diagonal.shape[-1])])
    order = [*(each for each in range(x.ndim) if each not in (axis, other)), axis, other]
    line = rw.permute_dims(line[..., None], [*map(order.index, range(x.ndim))])
    return rw.where(positions(x, dim2) - positions(x, dim1) == offset, line.astype(x.dtype), x)


def _diag_embed(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    sizes = list(x.shape[:-1])
    for axis in sorted(each % (x.ndim + 1) for each in (dim1, dim2)):
        sizes.insert(axis, x.shape[-1] + abs(offset))
    return _diagonal_scatter(rw.full(sizes, 0, x.dtype), x, offset, dim1, dim2)


register(
    Kind.OTHER,
    {
        "im2col.default": _im2col,
        "col2im.default": _col2im,
        "unfold_backward.default": lambda grad, sizes, dim, size, step: _folded(
            grad, dim % len(sizes), sizes[dim], step
        ),
        "diagonal_scatter.default": _diagonal_scatter,
        "diagonal_backward.default": lambda grad, sizes, *place: _diagonal_scatter(
            rw.full(sizes, 0, grad.dtype), grad, *place
        ),
        "diag_embed.default": _diag_embed,
    },
)
