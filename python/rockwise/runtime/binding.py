"""Matches the arrays of a call with a kernel's signature, and gives each formula name its value."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rockwise.abi.description import Operand
from rockwise.abi.formulas import evaluate
from rockwise.base.dtypes import DType, as_dtype
from rockwise.base.errors import ArgumentError
from rockwise.base.symbolic import Size, current_guards, maximum
from rockwise.runtime.memory import HOST, Device, Layout, overlap, overlaps_itself


@dataclass(frozen=True)
class Binding:
    """Arrays that fit a signature. It holds for any addresses that pass `check_addresses`."""

    signature: tuple[Operand, ...]
    layouts: tuple[Layout, ...]  # Each has its operand's full shape: omitted batch axes are back, with stride 0.
    values: Mapping[str, int]  # Sizes, strides and spans.
    labels: tuple[str, ...]  # What the caller calls each array.
    scalars: tuple[str, ...] = ()  # A call's "addresses" are those of the arrays, and then a word for each of these.

    @property
    def device(self) -> Device:
        return self.layouts[0].device if self.layouts else HOST

    @property
    def writes_nothing(self) -> bool:
        written = [x for operand, x in zip(self.signature, self.layouts, strict=True) if operand.role != "input"]
        return bool(written) and all(layout.is_empty for layout in written)

    def values_at(self, addresses: Sequence[Size], multiprocessors: int) -> dict[str, Size]:
        """The value of every name that a formula may use, but for those of workspaces."""
        values = {**self.values, "multiprocessors": multiprocessors}
        names = [f"{operand.name}.address" for operand in self.signature]
        return values | dict(zip([*names, *self.scalars], addresses, strict=True))


def bind(signature: tuple[Operand, ...], layouts: Sequence[Layout], labels: Sequence[str] | None = None) -> Binding:
    """Binds one array to each operand, or raises `ArgumentError`."""
    scalars = tuple(operand.name for operand in signature if operand.role == "scalar")
    signature = tuple(operand for operand in signature if operand.role != "scalar")
    labels = tuple(labels or (operand.name for operand in signature))
    check_same_place(labels, layouts)
    pairs = list(zip(signature, layouts, strict=True))
    sizes = _Sizes(pairs)
    values, full_layouts = dict(sizes.values), []
    for (operand, layout), label in zip(pairs, labels, strict=True):
        full = _with_batch_axes(layout, sizes.shape_of(operand))
        _check_contiguous_axis(operand, full, layout)
        if operand.role != "input":
            check_writable(label, layout)
        full_layouts.append(full)
        values.update({f"{operand.name}.stride{axis}": stride for axis, stride in enumerate(full.strides)})
        low, high = full.byte_range
        values[f"{operand.name}.span"] = maximum((high - low) // full.dtype.bytes, 1)
    return Binding(signature, tuple(full_layouts), values, labels, scalars)


def scalar_word(operand: Operand, value: object) -> int:
    """How a scalar travels: an integer as it is, and a float as the signed integer with its bits."""
    dtype = as_dtype(operand.dtype)
    if not isinstance(value, numbers.Real if dtype.is_float else numbers.Integral):
        raise ArgumentError(
            f"{operand.name} must be a Python {'number' if dtype.is_float else 'integer'}, not {value!r}"
        )
    if not dtype.is_float:
        return int(value)  # type: ignore[call-overload]
    return float_bits(dtype, value)


def float_bits(dtype: DType, value: Any) -> int:
    with np.errstate(over="ignore"):
        return int(np.array(value, dtype.numpy).view(f"i{dtype.bytes}"))


def missing_outputs(
    signature: tuple[Operand, ...], layouts: Sequence[Layout | None]
) -> list[tuple[tuple[int, ...], DType]]:
    """The shape and dtype of each output that has None for its layout."""
    given = [(operand, layout) for operand, layout in zip(signature, layouts, strict=True) if layout is not None]
    check_same_place([operand.name for operand, _ in given], [layout for _, layout in given])
    sizes = _Sizes(given)
    kept = max((len(x.shape) - len(op.shape) + op.batch_axes for op, x in given if op.role != "output"), default=0)
    outputs = []
    for operand, layout in zip(signature, layouts, strict=True):
        if layout is None:
            shape = sizes.shape_of(operand)
            for _ in range(operand.batch_axes - kept):
                shape = shape[1:] if shape[0] == 1 else shape
            outputs.append((shape, as_dtype(operand.dtype)))
    return outputs


def check_same_place(labels: Sequence[str], layouts: Sequence[Layout]) -> None:
    if len({layout.device for layout in layouts}) > 1:
        places = ", ".join(f"{label} is on {layout.device}" for label, layout in zip(labels, layouts, strict=False))
        raise ArgumentError(f"the arrays must be on one device, but {places}")


def check_writable(label: str, layout: Layout) -> None:
    if overlaps_itself(layout.at(current_guards().examples) if layout.is_symbolic else layout):
        raise ArgumentError(
            f"{label} is written, but with shape {layout.shape} and strides {layout.strides} "
            "some of its elements share memory"
        )
    if not layout.writable:
        raise ArgumentError(f"{label} is written, but the array is read-only")


def check_addresses(
    labels: Sequence[str], roles: Sequence[str], layouts: Sequence[Layout], addresses: Sequence[int]
) -> None:
    """Raises unless each array has memory that can hold its dtype, and no written one overlaps another."""
    arrays = list(zip(labels, roles, layouts, addresses, strict=True))
    for label, _, layout, address in arrays:
        if address == 0 and not layout.is_empty:
            raise ArgumentError(f"{label} has shape {layout.shape} but no memory: its address is 0")
        if address % layout.dtype.bytes and not layout.is_empty:
            raise ArgumentError(
                f"{label} starts at {address:#x}, which is no multiple of its {layout.dtype.bytes}-byte elements; "
                "pass a copy"
            )
    if all(role == "input" for role in roles):
        return
    for first, second in sorted(_with_ranges_that_meet(layouts, addresses)):
        (label, role, layout, address), (other, other_role, *other_array) = arrays[first], arrays[second]
        # A plain gpu.func does not say what it writes, so all its operands are inout, and `add(x, x, y)` is fair.
        if role == other_role == "input" or (role == other_role == "inout" and [layout, address] == other_array):
            continue
        if overlap(layout, address, *other_array):  # type: ignore[arg-type]
            written, read = (label, other) if other_role == "input" else (other, label)
            raise ArgumentError(f"{written} is written, but overlaps {read} in memory; pass a separate array")


def _with_ranges_that_meet(layouts: Sequence[Layout], addresses: Sequence[int]) -> Iterator[list[int]]:
    ranges = [
        (x + layout.byte_range[0], x + layout.byte_range[1]) for layout, x in zip(layouts, addresses, strict=True)
    ]
    earlier: list[int] = []
    for number in sorted(range(len(ranges)), key=ranges.__getitem__):
        earlier = [x for x in earlier if ranges[x][1] > ranges[number][0]]
        yield from (sorted((x, number)) for x in earlier)
        earlier.append(number)


class _Sizes:
    """The value of each size name, taken from the arrays and checked against all of them."""

    def __init__(self, pairs: Sequence[tuple[Operand, Layout]]) -> None:
        self.values: dict[str, int] = {}
        self._sources: dict[str, str] = {}
        for operand, layout in pairs:
            _check_dtype_and_rank(operand, layout)
        # Inputs go first, so that an output of the wrong shape gets the blame.
        for is_input, broadcasting in ((True, False), (True, True), (False, False)):
            for operand, layout in pairs:
                if (operand.role == "input") == is_input:
                    self._take(operand, layout, broadcasting)
        for operand, layout in pairs:
            self._check(operand, layout)

    def shape_of(self, operand: Operand) -> tuple[int, ...]:
        for formula in operand.shape:
            if formula.isidentifier() and formula not in self.values:
                raise ArgumentError(f"no input gives the size {formula} of {operand.name}, so pass it with out=")
        shape = tuple(0 + evaluate(formula, self.values) for formula in operand.shape)  # A comparison gives a bool.
        if any(size < 0 for size in shape):
            raise ArgumentError(f"{_declared(operand)} would have the negative shape {shape}")
        return shape

    def _take(self, operand: Operand, layout: Layout, broadcasting: bool) -> None:
        for formula, size, broadcasts in _axes(operand, layout):
            if formula.isidentifier() and formula not in self.values and broadcasts == broadcasting:
                self.values[formula] = size
                self._sources[formula] = f" from {operand.name} of shape {layout.shape}"

    def _check(self, operand: Operand, layout: Layout) -> None:
        for formula, size, broadcasts in _axes(operand, layout):
            if not broadcasts and size != (expected := evaluate(formula, self.values)):
                wanted = formula if formula == str(expected) else f"{formula} = {expected}"
                raise ArgumentError(
                    f"{operand.name} has shape {layout.shape}, which does not fit {_declared(operand)}: "
                    f"expected {wanted}{self._sources.get(formula, '')}, but got {size}"
                )


def _axes(operand: Operand, layout: Layout) -> list[tuple[str, int, bool]]:
    """For each axis of the operand: its formula, the array's length there, and whether that broadcasts."""
    shape = (1,) * (len(operand.shape) - len(layout.shape)) + layout.shape
    may_broadcast = operand.batch_axes if operand.role == "input" else 0
    return [(operand.shape[axis], size, axis < may_broadcast and size == 1) for axis, size in enumerate(shape)]


def _declared(operand: Operand) -> str:
    return f"{operand.name}[{', '.join(operand.shape)}]"


def _check_dtype_and_rank(operand: Operand, layout: Layout) -> None:
    if layout.dtype is not as_dtype(operand.dtype):
        raise ArgumentError(f"{operand.name} has dtype {layout.dtype}, but the kernel takes {as_dtype(operand.dtype)}")
    most, fewest = len(operand.shape), len(operand.shape) - operand.batch_axes
    if not fewest <= len(layout.shape) <= most:
        ranks = f"{most}" if fewest == most else f"{fewest} to {most}"
        raise ArgumentError(f"{operand.name} has shape {layout.shape}, but {_declared(operand)} takes {ranks} axes")


def _with_batch_axes(layout: Layout, shape: tuple[int, ...]) -> Layout:
    return layout.view(shape, (0,) * (len(shape) - len(layout.shape)) + layout.strides)


def _check_contiguous_axis(operand: Operand, full: Layout, given: Layout) -> None:
    wanted = operand.contiguous_axis
    if wanted is None or full.shape[wanted] == 1 or full.strides[wanted] == 1:
        return
    if 1 in full.strides[operand.batch_axes :]:
        omitted = len(full.shape) - len(given.shape)
        found = full.strides.index(1, operand.batch_axes)
        raise ArgumentError(
            f"{operand.name} has the wrong layout: the kernel takes it contiguous along axis {wanted - omitted}, "
            f"but with shape {given.shape} and strides {given.strides} it is contiguous along axis {found - omitted}"
        )
