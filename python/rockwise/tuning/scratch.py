"""Arrays of random data with a problem's layouts, and programs of one kernel that run on them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rockwise.abi.description import WORKSPACE_ALIGNMENT, Operand
from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.base.symbolic import Size, Values, assuming, evaluator
from rockwise.kernels.family import Buffer, Filling, Trial
from rockwise.runtime.arrays import adapter_of, torch_dtype
from rockwise.runtime.binding import scalar_word
from rockwise.runtime.kernel_call import KernelCall, KernelChoice, KernelStep
from rockwise.runtime.launch_stage import choose
from rockwise.runtime.memory import Layout
from rockwise.runtime.memory_plan import aligned
from rockwise.runtime.program import InputArray, Program
from rockwise.runtime.variant import Variant
from rockwise.tuning.gpu import Gpu
from rockwise.tuning.keys import parts_of
from rockwise.tuning.timing import count_of_sets

AT_ONCE = 1 << 22  # Elements that are drawn or compared together, so that temporaries stay small.


class Extent(NamedTuple):
    """The memory of one of a problem's arrays, in elements."""

    dtype: DType
    origin: int  # Where the kernel's address points.
    length: int

    @property
    def bytes(self) -> int:
        return self.length * self.dtype.bytes

    @property
    def is_float(self) -> bool:
        """Whether PyTorch sees it so. It gets packed floats as bytes."""
        return self.dtype.is_float and self.dtype.bits >= 8


def extents_of(problem: Any) -> dict[int, Extent]:
    """By the number of each array. One that is misaligned stays so."""
    buffers, extents = {x for x in parts_of(problem) if isinstance(x, Buffer)}, {}
    for array in sorted({x.array for x in buffers}):
        views = [x for x in buffers if x.array == array]
        size = (dtype := views[0].dtype).bytes
        ends = [x.offset * size + end for x in views for end in x.layout.byte_range]
        origin = aligned(max(-min(ends), 0)) + size * (not views[0].is_aligned)
        extents[array] = Extent(dtype, origin // size, aligned(origin + max(ends)) // size)
    return extents


def with_scalars(call: KernelCall, values: Values) -> KernelCall:
    """A run-time scalar gets its value, or 1 if only a call to the host could give that."""

    def word(operand: Operand, scalar: Size) -> int:
        try:
            return evaluator(scalar)(values)
        except KeyError:
            return scalar_word(operand, 1)

    operands = [x for x in call.kernel._signature if x.role == "scalar"]
    return dataclasses.replace(call, scalars=list(map(word, operands, call.scalars)))


def variant_of(call: KernelCall, extents: Mapping[int, Extent], multiprocessors: int) -> Variant:
    """The one that will run on scratch arrays."""
    addresses = {array: WORKSPACE_ALIGNMENT + x.origin * x.dtype.bytes for array, x in extents.items()}
    with assuming({}):
        chosen = choose(_step(call, extents), addresses, multiprocessors)
    assert chosen is not None
    return chosen.variant


def _step(call: KernelCall, extents: Mapping[int, Extent]) -> KernelStep:
    return KernelStep(KernelChoice(lambda: call), tuple(range(max(extents) + 1)))


class Scratch:
    """Sets of a problem's arrays, which together are too large for the cache. Results are checked on the first."""

    def __init__(self, gpu: Gpu, trial: Trial) -> None:
        self.gpu, self.extents, self._fillings = gpu, extents_of(trial.problem), trial.fillings
        self.count = count_of_sets(gpu, sum(x.bytes for x in self.extents.values()))
        # An array has a row for each set.
        self.arrays = {array: self._empty(x) for array, x in self.extents.items()}

    def _empty(self, extent: Extent) -> Any:
        torch, dtype = self.gpu.torch, extent.dtype
        # PyTorch has few ops for its wider unsigned types.
        kind = torch_dtype(dtype) if extent.is_float or dtype is dtypes.u8 else getattr(torch, f"int{8 * dtype.bytes}")
        return torch.empty(self.count, extent.length, dtype=kind, device=self.gpu.device)

    def fill(self, shaped: Callable[[Any], Any] = lambda normal: normal) -> None:
        """All sets get the same values. `shaped` changes the standard normal numbers that floats are made from."""
        torch, device = self.gpu.torch, self.gpu.device
        for array, rows in self.arrays.items():
            extent, filling = self.extents[array], self._fillings.get(array, Filling())
            for part in rows[0].split(AT_ONCE):
                if extent.is_float:
                    normal = torch.randn(len(part), dtype=torch.float32, device=device)
                    part.copy_(shaped(normal) * filling.deviation + filling.mean)
                else:
                    part.random_(*_within(filling.integers, extent.dtype))
            rows[1:].copy_(rows[0])

    def view(self, buffer: Buffer) -> Any:
        """The elements of a buffer in the first set. Along an axis with a negative stride, they are reversed."""
        layout, first = buffer.layout, self.extents[buffer.array].origin + buffer.offset
        start = first + layout.byte_range[0] // buffer.dtype.bytes
        return self.arrays[buffer.array].as_strided(layout.shape, [abs(x) for x in layout.strides], start)

    def read(self, buffer: Buffer) -> Any:
        backwards = [axis for axis, stride in enumerate(buffer.layout.strides) if stride < 0]
        return self.view(buffer).flip(backwards) if backwards else self.view(buffer)

    @functools.cached_property
    def addresses(self) -> list[tuple[int, ...]]:
        """Of the arrays of each set."""
        return list(zip(*map(self._addresses_of, range(max(self.extents) + 1)), strict=True))

    def _addresses_of(self, array: int) -> Iterator[int]:
        if (extent := self.extents.get(array)) is None:
            return iter([0] * self.count)
        first = self.arrays[array].data_ptr() + extent.origin * extent.dtype.bytes
        return iter(range(first, first + self.count * extent.bytes, extent.bytes))

    def launcher(self, call: KernelCall) -> Callable[[int], None]:
        """It takes the number of a set."""
        place, step = self.gpu.place, _step(call, self.extents)
        inputs = {x: InputArray(f"array {x}", Layout((), (), y.dtype, place)) for x, y in self.extents.items()}
        program = Program(place, [step], len(step.slots), inputs, uses_graphs=False)
        adapter, like = adapter_of(self.gpu.torch.Tensor), next(iter(self.arrays.values()))
        stream = adapter.current_stream(like)
        return lambda number: program.launch(self.addresses[number], stream, adapter, like)


def _within(integers: range, dtype: DType) -> tuple[int, int]:
    if dtype is dtypes.bool_:
        return 0, 2
    limits = np.iinfo(np.int8 if dtype.is_float else dtype.numpy)
    return max(integers.start, limits.min), min(integers.stop, 1 << 8 * dtype.bytes - 1)
