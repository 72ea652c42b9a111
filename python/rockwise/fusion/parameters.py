"""What a kernel that is made of a graph takes, and the strides that its fast variants expect."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from rockwise.abi.description import Formula
from rockwise.base.dtypes import DType
from rockwise.base.symbolic import Size, ceil_div, example, is_symbolic
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.runtime.memory import row_major_strides


class ScalarParameter(NamedTuple):
    name: str
    example: int | float


class ArrayParameter(NamedTuple):
    name: str
    dtype: DType
    shape: tuple[int | str, ...]  # A name stands for a run-time size.
    strides: tuple[int, ...] | None = None  # Those of the example. None is row-major.
    has_any_pitch: bool = False  # Whether the fast variants take any aligned stride on all but the contiguous axis.
    has_any_strides: bool = False  # Whether every variant takes any strides and alignment.

    @property
    def per_chunk(self) -> int:
        return CHUNK_BYTES // self.dtype.bytes

    def example_shape(self, examples: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(examples[size] if isinstance(size, str) else size for size in self.shape)

    def example_strides(self, examples: Mapping[str, int]) -> list[int]:
        """An axis of length 1 has no stride of its own, so it gets the one that it would have in a row-major array."""
        shape = [max(size, 1) for size in self.example_shape(examples)]
        if self.strides is None or 0 in self.example_shape(examples):
            return list(row_major_strides(tuple(shape)))
        strides = list(self.strides)
        for axis in reversed(range(len(shape))):
            if shape[axis] == 1:
                strides[axis] = max(
                    [1, *(abs(x) * size for x, size in zip(strides[axis + 1 :], shape[axis + 1 :], strict=True))]
                )
        return strides

    def fastest_first(self, examples: Mapping[str, int]) -> list[int]:
        """The axes, in the order of the example's memory. Those that it broadcasts come last."""
        shape, strides = self.example_shape(examples), self.example_strides(examples)
        return sorted(range(len(shape)), key=lambda x: (abs(strides[x]) or math.inf, shape[x] > 1, -x))

    def dense_strides(self, shape: tuple[Size, ...], examples: Mapping[str, int]) -> tuple[Size, ...]:
        order = self.fastest_first(examples)
        return tuple(math.prod(shape[x] for x in order[: order.index(axis)]) for axis in range(len(shape)))

    def fast_strides(
        self, shape: tuple[Size, ...], examples: Mapping[str, int], new_stride: Callable[[Formula, Size], Size]
    ) -> tuple[Size, ...]:
        """Like those of the example. `new_stride` gives a symbol for a formula, from a typical value of it.

        Where an example with run-time sizes leaves a gap, as a slice of longer rows does, the stride is a symbol too.
        """
        lengths, strides = self.example_shape(examples), list[Size](self.example_strides(examples))
        dense, dense_example = 1, 1  # What the next stride is if it leaves no gap.
        varies = is_symbolic(shape) or self.has_any_pitch
        for place, axis in enumerate(x for x in self.fastest_first(examples) if strides[x] and varies):
            if (stride := strides[axis]) == dense_example and not (self.has_any_pitch and place):
                strides[axis] = dense
            elif place:
                step = math.gcd(stride, self.per_chunk) * (1 if stride > 0 else -1)
                typical = ceil_div(max(abs(stride), example(dense)), abs(step))
                strides[axis] = step * new_stride(f"{self.name}.stride{axis} // {step}", typical)
            dense, dense_example = abs(strides[axis]) * shape[axis], abs(stride) * max(lengths[axis], 1)
        return tuple(strides)
