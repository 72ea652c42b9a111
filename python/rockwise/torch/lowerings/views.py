"""Ops that move no data."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import rockwise as rw
from rockwise.base.symbolic import example, is_integer
from rockwise.graph.tensor import Tensor
from rockwise.torch.lowerings.table import Kind, register


def along(x: Tensor, axis: int, item: Any) -> Tensor:
    return x[(slice(None),) * (axis % x.ndim) + (item,)]


def _expand(x: Tensor, sizes: Sequence[int], implicit: bool = False) -> Tensor:
    own = (1,) * (len(sizes) - x.ndim) + x.shape
    return rw.broadcast_to(x, [old if new == -1 else new for old, new in zip(own, sizes, strict=True)])


def _squeeze(x: Tensor, axes: Any = None) -> Tensor:
    asked = range(x.ndim) if axes is None else [axes] if isinstance(axes, int) else axes
    return rw.squeeze(x, [axis for axis in asked if x.ndim and x.shape[axis] == 1])


def _split(x: Tensor, sizes: Any, axis: int = 0) -> list[Tensor]:
    if is_integer(sizes):  # PyTorch has guarded the count of the parts.
        sizes = [sizes] * max(example(-(-x.shape[axis] // max(sizes, 1))), 1)
    return [along(x, axis, slice(*ends)) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


register(
    Kind.VIEW,
    {
        "view.default _unsafe_view.default": rw.reshape,
        "view.dtype": rw.bitcast,
        "empty.memory_format empty_permuted.default empty_strided.default": lambda sizes, *_, **__: rw.full(sizes, 0),
        "new_empty_strided.default": lambda x, sizes, strides, **_: rw.full(sizes, 0),
        "alias.default detach.default": lambda x: x,
        "permute.default": rw.permute_dims,
        "t.default": lambda x: x.T,
        "transpose.int": lambda x, first, second: x.swapaxes(first, second) if x.ndim else x,
        "expand.default": _expand,
        "unsqueeze.default": rw.expand_dims,
        "squeeze.default squeeze.dim squeeze.dims": _squeeze,
        "select.int": along,
        "slice.Tensor": lambda x, axis=0, start=None, end=None, step=1: along(x, axis, slice(start, end, step)),
        "split.Tensor split_with_sizes.default": _split,
        "unbind.int": lambda x, axis=0: [along(x, axis, index) for index in range(example(x.shape[axis]))],
    },
)
