"""Takes the sizes out of a scheduled group. What is left is a `KernelSpec`, which serves calls of any size."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from rockwise.abi.description import Operand
from rockwise.base import dtypes
from rockwise.base.symbolic import Size, common_power_of_two, divides, fits, is_always_one, is_symbolic
from rockwise.graph.op import Kind
from rockwise.graph.primitives import GATHER, SCALAR
from rockwise.kernels.dataflow import Buffer, Dataflow, MemoryAccess, carrier_of
from rockwise.kernels.edges import least_size
from rockwise.kernels.runs import has_runs, steady_steps
from rockwise.kernels.scheduling import Phase, Schedule, is_dense, is_transposed, phase_of, run_along
from rockwise.kernels.spec import LOAD, Access, KernelSize, KernelSpec, Step, SymbolicSize, Write
from rockwise.kernels.staging import stages_rows
from rockwise.lang.assumptions import MAX_32_BIT_INDEX
from rockwise.layout.strided import StridedMap, SubAxis
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.runtime.binding import float_bits
from rockwise.runtime.kernel_call import ArrayView

_GENERAL_SUB_AXES = 3  # A general kernel has room for this many on each axis, so that most views need no new one.
_FIXED = range(-255, 256)  # The whole numbers that a prologue compiles in.
_LEAST_SPLITS = (1, 64, 512)  # The more parts, the more threads add them up.


class Abstracted(NamedTuple):
    """A spec, and what to pass to its kernel."""

    spec: KernelSpec
    views: list[ArrayView]
    scalars: list[Size]


def abstract(dataflow: Dataflow, schedule: Schedule, leading: Sequence[Operand] = (), prefix: str = "") -> Abstracted:
    """`leading` declares the dataflow's operands. The names of all others start with the prefix."""
    return _Abstraction(dataflow, schedule, prefix).abstracted(leading)


class _Abstraction:
    def __init__(self, dataflow: Dataflow, schedule: Schedule, prefix: str) -> None:
        self.dataflow, self.schedule, self.config, self.prefix = dataflow, schedule, schedule.config, prefix
        self.scalars: list[tuple[Operand, Size]] = []
        accesses = dataflow.accesses
        self.buffers = list(dict.fromkeys(access.buffer for access in accesses[::-1] if access.buffer))
        spans = [buffer.layout.byte_range for buffer in self.buffers]
        extents = [(high - low) // x.dtype.bytes for x, (low, high) in zip(self.buffers, spans, strict=True)]
        maps = [each for access in accesses for each in access.indexing]
        maps += [each for access in accesses if access.lookup for each in schedule.indexing(access)]
        extents += [abs(x.offset) + sum(axis.size * abs(axis.stride) for axis in x.sub_axes) for x in maps]
        self.index_bits = (
            32 if all(fits(x, MAX_32_BIT_INDEX) for x in dict.fromkeys([dataflow.length, *extents])) else 64
        )
        self.shared: dict[tuple[Any, ...], KernelSize] = {}
        vector = schedule.vector
        self.sizes = [self._size(size, width) for size, width in zip(schedule.sizes, vector, strict=True)]
        if self.config.scheduler == "pointwise" and is_always_one(schedule.sizes[0]):
            self.sizes[0] = 1
        if schedule.fixes_columns:
            self.sizes[2] = schedule.sizes[2]
        if schedule.knows_least_sizes and self.index_bits == 32 and not any(x.lookup for x in accesses):
            self.sizes = [self._with_least(size, axis) for axis, size in enumerate(self.sizes)]

    def abstracted(self, leading: Sequence[Operand]) -> Abstracted:
        dataflow = self.dataflow
        along_row = _needed_without_reducing(dataflow.steps, [x.step for x in dataflow.writes if x.is_per_row])
        steady = steady_steps(dataflow.steps, self.schedule) if any(x.lookup for x in dataflow.accesses) else set()
        steps = []
        for number, step in enumerate(dataflow.steps):
            if step.op is LOAD:
                step = step._replace(attrs=self._access(step.attrs, number in along_row))
            elif step.op is GATHER:
                access = self._access(step.attrs, number in along_row)
                step = step._replace(attrs=self._indexed(access, step.inputs[0] in steady))
            elif step.op.run_length > 1:
                step = step._replace(attrs=has_runs(dataflow.steps[step.inputs[0]], step.op.run_length, self.schedule))
            elif step.op is SCALAR:
                known = _small_whole_number(step) if self.schedule.fixes_format else None
                name = self._pass(step.attrs, carrier_of(step.dtype).name) if known is None else None
                step = step._replace(attrs=name or known)
            steps.append(step)
        writes = []
        for number, written, is_per_row in dataflow.writes:
            access = self._access(written, is_per_row, is_write=True)
            writes.append(
                Write(number, self._indexed(access, steps[number].inputs[0] in steady) if written.lookup else access)
            )
        splits = self._size(self.schedule.splits) if not is_always_one(self.schedule.splits) else 1
        if self.schedule.knows_least_sizes and isinstance(splits, SymbolicSize) and type(self.schedule.splits) is int:
            splits = splits._replace(least=max(x for x in _LEAST_SPLITS if x <= self.schedule.splits))
        signature = (*leading, *map(self._operand, self.buffers), *(operand for operand, _ in self.scalars))
        sizes, may_crowd = tuple(self.sizes), self.schedule.may_crowd
        spec = KernelSpec(
            signature, tuple(steps), tuple(writes), sizes, self.config, self.index_bits, splits, may_crowd
        )
        views = [buffer.view for buffer in (*dataflow.operands, *map(self._as_passed, self.buffers))]
        return Abstracted(spec, views, [number for _, number in self.scalars])

    def _as_passed(self, buffer: Buffer) -> Buffer:
        """A dense array is passed as a vector, so that its rank makes no new kernel. A general one takes any."""
        size = math.prod(buffer.shape)
        is_flat = not self.schedule.is_general and buffer.to_offsets.is_permutation_of(size)
        return buffer._replace(shape=(size,), strides=(1,)) if is_flat else buffer

    def _name(self, buffer: Buffer) -> str:
        return f"{self.prefix}array{self.buffers.index(buffer)}"

    def _operand(self, buffer: Buffer) -> Operand:
        name, writes = self._name(buffer), [x.access for x in self.dataflow.writes if x.access.buffer == buffer]
        is_read = any(x.buffer == buffer for x in self.dataflow.reads) or any(x.lookup for x in writes)
        rank = len(self._as_passed(buffer).shape)
        role: Any = "input" if not writes else "inout" if is_read else "output"
        return Operand(name, buffer.dtype.name, tuple(f"{name}_{x}" for x in range(rank)), role)

    def _pass(self, number: Any, dtype: str = "i64") -> str:
        self.scalars.append((Operand(f"{self.prefix}scalar{len(self.scalars)}", dtype, (), "scalar"), number))
        return self.scalars[-1][0].name

    def _size(self, size: Size, divisor: int = 1) -> KernelSize:
        least = 1 if fits(size, MAX_32_BIT_INDEX) else 0
        return SymbolicSize(self._pass(size), divisor if divides(divisor, size) else 1, least)

    def _with_least(self, size: KernelSize, axis: int) -> KernelSize:
        if isinstance(size, int) or type(number := self.schedule.sizes[axis]) is not int:
            return size
        return size._replace(least=least_size(self.config, axis, number))

    def _access(self, memory_access: MemoryAccess, is_along_row: bool, is_write: bool = False) -> Access:
        indexing, is_general = self.schedule.indexing(memory_access), self.schedule.is_general
        transposed = self.config.scheduler == "transpose" and not memory_access.lookup and is_transposed(indexing)
        axis = 0 if transposed else self.schedule.fast_axis
        width = self.schedule.vector[axis]
        is_aligned = memory_access.buffer is None or memory_access.buffer.is_aligned
        run = run_along(indexing, axis, width) if width > 1 else None
        is_whole = (
            is_write or memory_access.lookup is not None
        )  # An index is checked wherever its own element is valid.
        fixed = [self._is_fixed(indexing[0], each, is_along_row, is_whole) for each in range(len(self.sizes))]
        if self.dataflow.operands and self.schedule.sizes[1] == 1 and memory_access.is_vector and not is_whole:
            fixed[1] = not memory_access.may_be_padding  # So that one row takes the same kernel as a few.
        fixed += [False] if memory_access.lookup else []
        mappings = [
            self._abstract_map(indexing[0], fixed, axis, run, width, memory_access.may_be_padding and is_general, True)
        ]
        for mapping in indexing[1:]:
            mappings.append(
                self._abstract_map(mapping, [False], 0, run, width, memory_access.may_be_padding and is_general, False)
            )
        name = self._name(memory_access.buffer) if memory_access.buffer else None
        access = Access(name, tuple(mappings), bool(name) and is_aligned and run == 1, transposed)
        if self.schedule.phase and (phase := phase_of(self.schedule.arrangement, memory_access, width)):
            if phase == self.schedule.phase:
                access = access._replace(is_aligned=True, is_in_phase=True)
            elif phase == Phase(0, 0) and not is_write and memory_access.element_bytes <= 2:  # Wider ones gain nothing.
                access = access._replace(is_aligned=True, is_shifted=True)
        if self.schedule.is_skewed and not (fixed[0] or fixed[1]):
            access = access._replace(is_aligned=True, is_skewed=True)
        if stages_rows(self.config) and not is_along_row and is_dense(self.schedule.arrangement, memory_access):
            is_aligned = self.config.tile[0] * memory_access.element_bytes % CHUNK_BYTES == 0
            access = access._replace(is_aligned=is_aligned, is_staged=is_aligned)
        return access._replace(bounds=memory_access.lookup.bounds) if memory_access.lookup else access

    def _indexed(self, access: Access, is_index_steady: bool) -> Access:
        return access._replace(index_run=self.schedule.vector[self.schedule.fast_axis] if is_index_steady else 1)

    def _is_fixed(self, mapping: StridedMap, axis: int, is_along_row: bool, is_whole: bool) -> bool:
        """Whether the kernel may take it that nothing changes along an axis."""
        if is_along_row and axis == self.schedule.reduced_axis:
            return True
        if self.sizes[axis] == 1:
            return not any(sub_axis.valid for sub_axis in mapping.axes[axis]) or axis == 1
        sub_axes = mapping.axes[axis]
        return bool(sub_axes) and not (
            is_whole or self.schedule.is_general or any(x.stride or x.valid for x in sub_axes)
        )

    def _abstract_map(
        self,
        mapping: StridedMap,
        fixed: list[bool],
        fast: int,
        run: int | None,
        width: int,
        masks_all: bool,
        is_top: bool,
    ) -> StridedMap:
        is_general, axes = self.schedule.is_general, []
        multiple = width if run == 1 else 1  # Of every stride and offset but the run's own.
        for axis, sub_axes in enumerate(mapping.axes):
            room = _GENERAL_SUB_AXES if is_general else 1
            padded = [] if fixed[axis] else [SubAxis(1, 0)] * (room - len(sub_axes)) + list(sub_axes)
            abstracted = []
            for place, sub_axis in enumerate(padded):
                is_run = axis == fast and place == len(padded) - 1
                divisor = width if is_run and run is not None and divides(width, sub_axis.size) else 1
                is_innermost = is_top and axis < len(self.sizes) and 0 < place == len(padded) - 1
                if self.schedule.knows_least_sizes and is_innermost:
                    # A vector then divides once.
                    divisor = common_power_of_two(self.schedule.vector[axis], sub_axis.size)
                is_known = self.schedule.fixes_format and place > 0 and type(sub_axis.size) is int
                if is_known or (self.schedule.fixes_columns and is_top and axis == 2):
                    size: KernelSize = sub_axis.size
                elif is_top and len(padded) == 1 and axis < len(self.sizes):
                    size = self.sizes[axis]
                else:
                    size = self._shared_size((axis, is_top, place, *(x.size for x in padded)), sub_axis.size, divisor)
                if not is_general and sub_axis.stride in ((0, 1) if is_run else (0,) if sub_axis.size != 1 else ()):
                    stride: KernelSize = int(sub_axis.stride == 1)  # A symbolic one has left a guard.
                else:
                    stride = self._number(sub_axis.stride, multiple)
                ends = sub_axis.span if sub_axis.valid or masks_all else None
                if ends and not (is_known and not is_symbolic(ends)):
                    ends = tuple(self._number(end, divisor) for end in ends)  # type: ignore[assignment]
                abstracted.append(SubAxis(size, stride, ends))
            axes.append(tuple(abstracted))
        return StridedMap(tuple(axes), self._number(mapping.offset, multiple) if mapping.offset or is_general else 0)

    def _shared_size(self, key: tuple[Any, ...], size: int, divisor: int) -> KernelSize:
        """Arrays that split an axis alike share the divisions. A general kernel must not depend on such luck."""
        if self.schedule.is_general or (*key, divisor) not in self.shared:
            self.shared[*key, divisor] = self._size(size, divisor)
        return self.shared[*key, divisor]

    def _number(self, number: int, divisor: int) -> SymbolicSize:
        is_natural = fits(-number, 0) and not self.schedule.is_general
        return SymbolicSize(self._pass(number), common_power_of_two(divisor, number), 0 if is_natural else None)


def _small_whole_number(scalar: Step) -> int | None:
    """Its value, if the program spells out such a number."""
    if type(word := scalar.attrs) is not int:
        return None
    if scalar.dtype.is_float:
        return _fixed_floats().get(word) if scalar.dtype is dtypes.f32 else None
    return word if word in _FIXED and scalar.dtype is not dtypes.bool_ else None


@functools.cache
def _fixed_floats() -> dict[int, int]:
    """By their bits in f32."""
    return {float_bits(dtypes.f32, number): number for number in _FIXED}


def _needed_without_reducing(steps: Sequence[Step], roots: list[int]) -> set[int]:
    found = set(roots)
    for number in reversed(range(len(steps))):
        if number in found and steps[number].op.kind is not Kind.REDUCTION:
            found.update(steps[number].inputs)
    return found
