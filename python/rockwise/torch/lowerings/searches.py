"""Ops whose indices come from a binary search or from a running count."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import rockwise as rw
from rockwise.base.errors import UnsupportedError
from rockwise.base.symbolic import example
from rockwise.graph import nodes
from rockwise.graph.index_checks import checked
from rockwise.graph.primitives import Bounds
from rockwise.graph.tensor import Tensor
from rockwise.torch.lowerings.table import Kind, register


def _searchsorted(
    ordered: Tensor, x: Tensor, out_int32: bool = False, right: bool = False, side: Any = None, sorter: Any = None
) -> Tensor:
    """It halves the range as PyTorch does, so that both agree where a NaN or a disorder is in the way."""
    if sorter is not None:
        ordered = rw.gather(ordered, -1, sorter, mode=Bounds.RAISE_IF_NEGATIVE)
    dtype, length = nodes.common_dtype([ordered.node, x.node]), ordered.shape[-1]
    steps = example(length).bit_length()
    if not length < min(1 << steps, 1 << 30):  # For a symbolic length, this also leaves a guard.
        raise UnsupportedError("its sequence has 2^30 elements or more")
    start, end, x = rw.full(x.shape, 0, "i32"), rw.full(x.shape, length, "i32"), x.astype(dtype)
    for _ in range(steps):
        middle = (start + end) >> 1
        read = rw.take if ordered.ndim == 1 else rw.take_along_axis
        found = read(ordered, middle, -1, mode="fill").astype(dtype)
        is_after = ~(found > x if right or side == "right" else found >= x) & (start < end)
        start, end = rw.where(is_after, middle + 1, start), rw.where(is_after, end, middle)
    return start


def _repeat_interleave(repeats: Tensor, output_size: Any = None) -> Tensor:
    """Which of the counts each element of the result belongs to."""
    if output_size is None or not output_size or not repeats.size:
        raise UnsupportedError("its size depends on data, or it is empty")
    ends = rw.cumsum(repeats, 0)
    # Counts that are negative or do not add up make an index out of range.
    is_wrong = ((ends[-1] != output_size) | (repeats.min() < 0)).astype("i32")
    return _searchsorted(ends, rw.arange(output_size), right=True) + Tensor(checked(is_wrong.node, 1, Bounds.RAISE))


def _ranks(mask: Tensor) -> Tensor:
    """How many true elements come before each true one."""
    return rw.cumsum(mask.flatten(), 0).reshape(mask.shape) - 1


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    mask = rw.broadcast_to(mask, nodes.common_shape([x.node, mask.node]))
    return rw.where(mask, rw.take(source, rw.where(mask, _ranks(mask), 0)), x)


def _masked_scatter_backward(grad: Tensor, mask: Tensor, sizes: Sequence[int]) -> Tensor:
    mask, zeros = rw.broadcast_to(mask, grad.shape), rw.full(sizes, 0, grad.dtype).flatten()
    places = rw.where(mask, _ranks(mask), zeros.size)
    return rw.scatter(zeros, 0, places.flatten(), grad.flatten(), mode="fill").reshape(sizes)


register(
    Kind.OTHER,
    {
        "searchsorted.Tensor": _searchsorted,
        "bucketize.Tensor": lambda x, boundaries, **options: _searchsorted(boundaries, x, **options),
        "repeat_interleave.Tensor": _repeat_interleave,
        "masked_scatter.default": _masked_scatter,
        "masked_scatter_backward.default": _masked_scatter_backward,
    },
)
