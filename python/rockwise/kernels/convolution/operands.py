"""The images and the gradients that a convolution's kernel takes."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from rockwise.abi.description import Operand
from rockwise.base.symbolic import Size, common_power_of_two, is_always_one, is_zero
from rockwise.kernels.family import Buffer
from rockwise.layout.tiles import CHUNK_BYTES

PIXELS, ALL_CHANNELS = slice(None, -2), slice(-2, None)  # Among their axes.


def images_operand(name: str, buffer: Buffer, sizes: str, channels: str) -> tuple[Operand, Buffer]:
    shape = *(f"{sizes}{axis}" for axis in range(len(buffer.shape) - 2)), "groups", channels
    return Operand(name, buffer.dtype.name, shape, contiguous_axis=len(shape) - 1), buffer


def in_either_order(name: str, buffer: Buffer, sizes: str, channels: str = "channels") -> tuple[Operand, Buffer]:
    """For an array (pixels..., channels) that may be contiguous along its last pixels instead."""
    rank = len(buffer.shape) - 1
    fast = next((axis for axis in (rank, rank - 1) if buffer.strides[axis] == 1), None)
    shape = *(f"{sizes}{axis}" for axis in range(rank)), channels
    return Operand(name, buffer.dtype.name, shape, contiguous_axis=fast), buffer


def widest_vector(buffer: Buffer, axis: int) -> int:
    """The elements along this axis that an aligned load can take."""
    if not (buffer.is_aligned and buffer.strides[axis] == 1):
        return 1
    others = (stride for each, stride in enumerate(buffer.strides) if each != axis % len(buffer.shape))
    return common_power_of_two(CHUNK_BYTES // buffer.dtype.bytes, buffer.shape[axis], buffer.offset, *others)


def can_merge(buffer: Buffer, axes: slice) -> bool:
    neighbours = itertools.pairwise(_long_axes(buffer, axes))
    return all(is_zero(outer - size * inner) for (_, outer), (size, inner) in neighbours)


def merged(operand: Operand, buffer: Buffer, axes: slice) -> tuple[Operand, Buffer]:
    names, shape, strides = list(operand.shape), list(buffer.shape), list(buffer.strides)
    strides[axes] = [_long_axes(buffer, axes)[-1][1]]
    names[axes], shape[axes] = [f"all_{names[axes][-1]}"], [math.prod(shape[axes])]
    operand = replace(operand, shape=tuple(names), contiguous_axis=len(names) - 1)
    return operand, buffer._replace(shape=tuple(shape), strides=tuple(strides))


def _long_axes(buffer: Buffer, axes: slice) -> list[tuple[Size, Size]]:
    """The sizes and strides of those that are longer than 1, or else of the last."""
    pairs = list(zip(buffer.shape[axes], buffer.strides[axes], strict=True))
    return [(size, stride) for size, stride in pairs if not is_always_one(size)] or pairs[-1:]
