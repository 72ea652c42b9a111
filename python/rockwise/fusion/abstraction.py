"""Takes the sizes out of a scheduled group. What is left is a `Segment`, which serves every call of its structure."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rockwise.abi.description import Operand
from rockwise.base import dtypes
from rockwise.base.matmul_rules import layouts_of
from rockwise.fusion.runs import shares_blocks, steady_steps
from rockwise.fusion.scheduling import Schedule, is_transposed, run_along
from rockwise.fusion.segmentation import Group
from rockwise.fusion.steps import Buffer, MemoryAccess, Program
from rockwise.kernels.gemm.variants import operands
from rockwise.kernels.segment import Access, Amount, Draw, Quantity, Segment, Step, Write
from rockwise.lang.assumptions import MAX_32_BIT_INDEX
from rockwise.layout.strided import StridedMap, SubAxis

_GENERAL_DIGITS = 3  # A general kernel has room for this many on each axis, so that most views need no new one.


@dataclass(frozen=True)
class Call:
    """A segment, and what to pass to its kernel."""

    segment: Segment
    buffers: list[Buffer]
    scalars: list[tuple[Operand, Any]]  # Each with a Python number, or a `Scalar` to evaluate at each call.


def abstract(group: Group, program: Program, schedule: Schedule) -> Call:
    return _Abstraction(group, program, schedule).call()


class _Abstraction:
    def __init__(self, group: Group, program: Program, schedule: Schedule) -> None:
        self.group, self.program, self.schedule, self.config = group, program, schedule, schedule.config
        self.scalars: list[tuple[Operand, Any]] = []
        self.buffers = list(dict.fromkeys(reach.buffer for reach in program.reaches[::-1] if reach.buffer))
        spans = [buffer.layout.byte_range for buffer in self.buffers]
        reach = [(high - low) // x.layout.dtype.bytes for x, (low, high) in zip(self.buffers, spans, strict=True)]
        levels = [level for each in program.reaches for level in each.indexing]
        levels += [level for each in program.reaches if each.lookup for level in schedule.indexing(each)]
        reach += [abs(x.offset) + sum(digit.size * abs(digit.stride) for digit in x.sub_axes) for x in levels]
        self.index_bits = 32 if max([group.length, *reach]) <= MAX_32_BIT_INDEX else 64
        self.shared: dict[tuple[Any, ...], Amount] = {}
        vector = schedule.vector
        self.sizes = [self._size(size, width) for size, width in zip(schedule.sizes, vector, strict=True)]
        if group.sizes is None and self.config.scheduler == "pointwise":
            self.sizes[0] = 1

    def call(self) -> Call:
        program, group = self.program, self.group
        per_row = [group.sizes is not None and visit.node.size == group.sizes[0] for visit, _ in group.writes]
        along_row = _needed_without_reducing(
            program.steps, [x for (x, _), flag in zip(program.writes, per_row, strict=True) if flag]
        )
        steady = steady_steps(program.steps, self.schedule) if any(x.lookup for x in program.reaches) else set()
        steps = []
        for number, step in enumerate(program.steps):
            if step.operation == "load":
                step = step._replace(detail=self._access(step.detail, number in along_row))
            elif step.operation == "gather":
                access = self._access(step.detail, number in along_row)
                step = step._replace(detail=self._indexed(access, step.inputs[0] in steady))
            elif step.operation == "random":
                step = step._replace(
                    detail=Draw(step.detail, shares_blocks(program.steps[step.inputs[0]], self.schedule))
                )
            elif step.operation == "scalar":
                carrier = step.dtype if step.dtype.is_float else dtypes.i64
                step = step._replace(detail=self._pass(step.detail.number, carrier.name))
            steps.append(step)
        writes = []
        for (number, reach), flag in zip(program.writes, per_row, strict=True):
            access = self._access(reach, flag, is_write=True)
            writes.append(
                Write(number, self._indexed(access, steps[number].inputs[0] in steady) if reach.lookup else access)
            )
        splits = self._size(self.schedule.splits) if self.schedule.splits > 1 else 1
        written = {reach.buffer for _, reach in program.writes}
        arrays = [self._operand(buffer, buffer in written) for buffer in self.buffers]
        signature = (*self._factors(), *arrays, *(operand for operand, _ in self.scalars))
        segment = Segment(
            signature, tuple(steps), tuple(writes), tuple(self.sizes), self.config, self.index_bits, splits
        )
        return Call(segment, program.factors + self.buffers, self.scalars)

    def _factors(self) -> Iterable[Operand]:
        if not self.program.factors:
            return ()
        a, b = (factor.layout for factor in self.program.factors)
        return operands({name: name for name in ("batch", "m", "n", "k")}, a.dtype, *layouts_of(a.strides, b.strides))

    def _name(self, buffer: Buffer) -> str:
        return f"array{self.buffers.index(buffer)}"

    def _operand(self, buffer: Buffer, is_written: bool) -> Operand:
        name = self._name(buffer)
        is_scattered_to = any(reach.lookup and reach.buffer is buffer for _, reach in self.program.writes)
        role: Any = (
            "input" if not is_written else "inout" if buffer.place.kind == "input" or is_scattered_to else "output"
        )
        return Operand(
            name, buffer.layout.dtype.name, tuple(f"{name}_{x}" for x in range(len(buffer.layout.shape))), role
        )

    def _pass(self, number: Any, dtype: str = "i64") -> str:
        self.scalars.append((Operand(f"scalar{len(self.scalars)}", dtype, (), "scalar"), number))
        return self.scalars[-1][0].name

    def _size(self, size: int, divisor: int = 1) -> Amount:
        least = 1 if size <= MAX_32_BIT_INDEX else 0
        return Quantity(self._pass(size), divisor if size % divisor == 0 else 1, least)

    def _access(self, reach: MemoryAccess, is_along_row: bool, is_write: bool = False) -> Access:
        indexing, is_general = self.schedule.indexing(reach), self.schedule.is_general
        transposed = self.config.scheduler == "transpose" and not reach.lookup and is_transposed(indexing)
        axis = 0 if transposed else self.schedule.fast_axis
        width = self.schedule.vector[axis]
        is_aligned = reach.buffer is None or reach.buffer.is_aligned
        run = run_along(indexing, axis, width) if width > 1 else None
        is_whole = is_write or reach.lookup is not None  # An index is checked wherever its own element is valid.
        fixed = [self._is_fixed(indexing[0], each, is_along_row, is_whole) for each in range(len(self.sizes))]
        if self.group.product and self.schedule.sizes[1] == 1 and reach.is_vector and not is_whole:
            fixed[1] = not reach.may_be_padding  # So that one row takes the same kernel as a few.
        fixed += [False] if reach.lookup else []
        levels = [self._level(indexing[0], fixed, axis, run, width, reach.may_be_padding and is_general, True)]
        for level in indexing[1:]:
            levels.append(self._level(level, [False], 0, run, width, reach.may_be_padding and is_general, False))
        name = self._name(reach.buffer) if reach.buffer else None
        access = Access(name, tuple(levels), bool(name) and is_aligned and run == 1, transposed)
        return access._replace(bounds=reach.lookup.bounds) if reach.lookup else access

    def _indexed(self, access: Access, is_index_steady: bool) -> Access:
        return access._replace(index_run=self.schedule.vector[self.schedule.fast_axis] if is_index_steady else 1)

    def _is_fixed(self, level: StridedMap, axis: int, is_along_row: bool, is_whole: bool) -> bool:
        """Whether the kernel may take it that nothing changes along an axis."""
        if self.sizes[axis] == 1 or (is_along_row and axis == 1):
            return not any(digit.valid for digit in level.axes[axis]) or axis == 1
        digits = level.axes[axis]
        return bool(digits) and not (is_whole or self.schedule.is_general or any(x.stride or x.valid for x in digits))

    def _level(
        self,
        level: StridedMap,
        fixed: list[bool],
        fast: int,
        run: int | None,
        width: int,
        masks_all: bool,
        is_top: bool,
    ) -> StridedMap:
        is_general, axes = self.schedule.is_general, []
        multiple = width if run == 1 else 1  # Of every stride and offset but the run's own.
        for axis, digits in enumerate(level.axes):
            room = _GENERAL_DIGITS if is_general else 1
            padded = [] if fixed[axis] else [SubAxis(1, 0)] * (room - len(digits)) + list(digits)
            abstracted = []
            for place, digit in enumerate(padded):
                is_run = axis == fast and place == len(padded) - 1
                divisor = width if is_run and run is not None and digit.size % width == 0 else 1
                if is_top and len(padded) == 1 and axis < len(self.sizes):
                    size = self.sizes[axis]
                else:
                    size = self._shared_size((axis, is_top, place, *(x.size for x in padded)), digit.size, divisor)
                if not is_general and digit.stride in ((0, 1) if is_run else (0,) if digit.size > 1 else ()):
                    stride: Amount = digit.stride
                else:
                    stride = self._number(digit.stride, multiple)
                ends = digit.span if digit.valid or masks_all else None
                abstracted.append(SubAxis(size, stride, ends and tuple(self._number(end, divisor) for end in ends)))  # type: ignore[arg-type]
            axes.append(tuple(abstracted))
        return StridedMap(tuple(axes), self._number(level.offset, multiple) if level.offset or is_general else 0)

    def _shared_size(self, key: tuple[Any, ...], size: int, divisor: int) -> Amount:
        """Arrays that split an axis alike share the divisions. A general kernel must not depend on such luck."""
        if self.schedule.is_general or (*key, divisor) not in self.shared:
            self.shared[*key, divisor] = self._size(size, divisor)
        return self.shared[*key, divisor]

    def _number(self, number: int, divisor: int) -> Quantity:
        is_natural = number >= 0 and not self.schedule.is_general
        return Quantity(self._pass(number), math.gcd(number, divisor), 0 if is_natural else None)


def _needed_without_reducing(steps: Sequence[Step], roots: list[int]) -> set[int]:
    found = set(roots)
    for number in reversed(range(len(steps))):
        if number in found and steps[number].operation != "reduce":
            found.update(steps[number].inputs)
    return found
