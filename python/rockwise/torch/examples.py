"""What an FX node's example value says. Sizes may be symbols; reading their hints here adds no guard."""

from __future__ import annotations

import math
from typing import Any

import torch

from rockwise.base.errors import UnsupportedError
from rockwise.runtime.memory import row_major_strides


def value_of(node: Any) -> Any:
    return node.meta.get("val")


def tensors_in(value: Any) -> list[Any]:
    if isinstance(value, tuple | list):
        return [x for each in value for x in tensors_in(each)]
    return [value] if isinstance(value, torch.Tensor) else []


def hint(number: Any) -> Any:
    """Its value in the call that is being compiled."""
    if not isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return number
    if number.node.hint is None:
        raise UnsupportedError("a size or a number in it depends on data")
    return number.node.hint


def shape_of(tensor: Any) -> tuple[int, ...]:
    return tuple(map(hint, tensor.shape))


def size_of(node: Any) -> int:
    return math.prod(shape_of(value_of(node)))


def memory_order(tensor: Any) -> tuple[int, ...] | None:
    """The axes from the slowest to the fastest, or None for row-major."""
    shape, strides = shape_of(tensor), tuple(map(hint, tensor.stride()))
    order = tuple(sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1)))
    return None if strides == row_major_strides(shape) or 0 in shape or order == tuple(range(len(shape))) else order


def is_dense(tensor: Any) -> bool:
    """Whether it fills its memory from the start, in some order of its axes."""
    order, shape = memory_order(tensor) or range(tensor.ndim), shape_of(tensor)
    wanted = row_major_strides(tuple(shape[axis] for axis in order))
    fits = all(shape[axis] == 1 or hint(tensor.stride(axis)) == x for axis, x in zip(order, wanted, strict=True))
    return 0 in shape or (fits and hint(tensor.storage_offset()) == 0)
