"""Where an array's elements lie, whichever library owns it. An array is a `Layout` and an address."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np

from rockwise.base.dtypes import DType
from rockwise.base.symbolic import Size, Values, evaluator, is_symbolic, maximum, minimum

# Views made by slicing are decided in a few steps. Beyond this many, two arrays count as overlapping.
_MAX_OVERLAP_WORK: Any = 100_000


class Device(NamedTuple):
    """The host, or one GPU."""

    kind: Literal["host", "cuda", "hip"]
    ordinal: int = 0

    def __str__(self) -> str:
        return "the host" if self.kind == "host" else f"{self.kind}:{self.ordinal}"


HOST = Device("host")


@dataclass(frozen=True, eq=False)
class Layout:
    """All that a program depends on. It hashes by identity, which is fast; `layout_of` reuses instances."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In elements; 0 on an axis of length 1, and on every axis of an empty array.
    dtype: DType
    device: Device
    writable: bool = True

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @functools.cached_property
    def byte_range(self) -> tuple[int, int]:
        """The half-open range of bytes that the elements lie in, relative to the first element."""
        if any(type(size) is int and not size for size in self.shape):
            return 0, 0
        ends = [(size - 1) * stride * self.dtype.bytes for size, stride in zip(self.shape, self.strides, strict=True)]
        return sum(minimum(x, 0) for x in ends), sum(maximum(x, 0) for x in ends) + self.dtype.bytes

    @functools.cached_property
    def is_symbolic(self) -> bool:
        return is_symbolic(self.shape + self.strides)

    def at(self, values: Values) -> Layout:
        """For these values of its symbolic sizes."""
        if not self.is_symbolic:
            return self
        shape, strides = (tuple([evaluator(x)(values) for x in part]) for part in (self.shape, self.strides))
        return Layout(shape, strides, self.dtype, self.device, self.writable)

    def view(self, shape: tuple[Size, ...], strides: tuple[Size, ...]) -> Layout:
        # A cached answer would leave no guards.
        make = layout_of.__wrapped__ if is_symbolic(shape + strides) else layout_of
        return make(shape, strides, self.dtype, self.device, self.writable)


@functools.lru_cache(maxsize=8192)
def layout_of(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType, device: Device, writable: bool = True
) -> Layout:
    """The layout with these strides, less the ones that reach no element: libraries put anything there."""
    is_empty = 0 in shape
    used = tuple(0 if size == 1 or is_empty else stride for size, stride in zip(shape, strides, strict=True))
    return Layout(shape, used, dtype, device, writable)


def row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def as_numpy(layout: Layout, address: int) -> np.ndarray[Any, Any]:
    """A NumPy view that owns nothing. Only a view of host memory may be read, or printed."""
    if layout.is_empty:
        return np.empty(layout.shape, layout.dtype.numpy)
    interface = {
        "version": 3,
        "data": (address, not layout.writable),
        "typestr": f"=u{layout.dtype.bytes}",  # The interface cannot name the types of ml_dtypes.
        "shape": layout.shape,
        "strides": tuple(stride * layout.dtype.bytes for stride in layout.strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(layout.dtype.numpy)


def overlap(first: Layout, first_address: int, second: Layout, second_address: int) -> bool:
    """Whether two arrays may have a byte in common. Interleaved views, such as two halves of each row, do not."""
    (first_low, first_high), (second_low, second_high) = first.byte_range, second.byte_range
    if first_address + first_high <= second_address + second_low:
        return False
    if second_address + second_high <= first_address + first_low:
        return False
    try:
        return np.shares_memory(as_numpy(first, first_address), as_numpy(second, second_address), _MAX_OVERLAP_WORK)
    except (np.exceptions.TooHardError, OverflowError):
        return True


def overlaps_itself(layout: Layout) -> bool:
    """Whether two indices may name the same element."""
    if layout.is_empty:
        return False
    origin = 1 << 60  # Any address serves, if negative strides cannot take it below zero.
    # Two such indices first differ on some axis. Shift them so that one is 0 there, and both are 0 before it.
    for axis, (size, stride) in enumerate(zip(layout.shape, layout.strides, strict=True)):
        first = layout.view(layout.shape[axis + 1 :], layout.strides[axis + 1 :])
        others = layout.view((size - 1, *first.shape), layout.strides[axis:])
        if overlap(first, origin, others, origin + stride * layout.dtype.bytes):
            return True
    return False
