"""Computes a spec's steps on one tile."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from rockwise import lang as rl
from rockwise.base import dtypes
from rockwise.base.dtypes import DType, as_dtype
from rockwise.graph.primitives import GATHER, MEMBER, SCALAR, SCATTER, Bounds
from rockwise.kernels.edges import start_of, up_to, window, without_ends
from rockwise.kernels.spec import LOAD, Access, KernelSize, KernelSpec, Step, Write
from rockwise.kernels.staging import StagedRows
from rockwise.kernels.threads import log2
from rockwise.kernels.turning import arriving
from rockwise.lang import Tile, View
from rockwise.lang.assumptions import MAX_32_BIT_INDEX
from rockwise.lang.module_builder import descriptor_bytes, flat_array, host_scalar, host_value
from rockwise.layout.builders import TopDownBuilder
from rockwise.layout.distribution import Distribution
from rockwise.layout.expr import Index, bounds
from rockwise.layout.maps import Stack
from rockwise.layout.strided import StridedMap, SubAxis


class Columns(NamedTuple):
    """Some of a row's columns."""

    view: Callable[[Access, View, View], View]  # From an access, its flat array and its view.
    shift: Any = None  # How far ahead of the first column the view of a shifted array starts.


def size_value(value: KernelSize) -> Any:
    """In the kernel that is being traced."""
    if isinstance(value, int):
        return value
    facts = {} if value.least is None else {"min": value.least}
    return host_value(
        value.formula, divisor=value.divisor, **facts, **({"max": MAX_32_BIT_INDEX} if value.least else {})
    )


def _index(size: KernelSize) -> Index:
    return size if isinstance(size, int) else size_value(size).as_index()


def _length(mapping: StridedMap, axis: int) -> Index:
    return math.prod(_index(sub_axis.size) for sub_axis in mapping.axes[axis])


def _as_stack(mapping: StridedMap, lower_size: Index | None) -> Stack:
    builder = TopDownBuilder(**{f"axis{axis}": _length(mapping, axis) for axis in range(len(mapping.axes))})
    sub_axes: dict[str, SubAxis] = {}
    for axis, parts in enumerate(mapping.axes):
        if len(parts) > 1:
            names = [f"axis{axis}_{place}" for place in range(len(parts))]
            builder.merge(f"axis{axis}", **{x: _index(part.size) for x, part in zip(names, parts, strict=True)})
        sub_axes |= dict(zip(names if len(parts) > 1 else [f"axis{axis}"], parts or [SubAxis(1, 0)], strict=True))
    if len(sub_axes) > len(mapping.axes):
        builder.below()
    offset, weights = (
        _index(mapping.offset),
        {x: _index(sub_axis.stride) for x, sub_axis in sub_axes.items()},
    )
    for name, sub_axis in sub_axes.items():
        if sub_axis.valid:
            size, low, high = (_index(number) for number in (sub_axis.size, *sub_axis.valid))
            builder.pad(name, low, size - high)
            offset += low * weights[name]
    if offset != 0:
        builder.const_dim("origin", offset, offset + 1 if not isinstance(offset, int) else abs(offset) + 1)
        weights["origin"] = 1
    if offset != 0 or mapping.is_masked:
        builder.below()
    return builder.embed("position", lower_size, **weights).build()


def _suits_a_descriptor(access: Access) -> bool:
    """Its offsets have no sign."""
    offsets = access.indexing[-1]
    terms = map(_index, (offsets.offset, *(sub_axis.stride for sub_axis in offsets.sub_axes)))
    return access.is_aligned and not access.index_run and all(bounds(x)[0] >= 0 for x in terms)


def _by_index(view: View, batch: Sequence[Any]) -> View:
    """The view's last axis takes the index. It becomes the first, ahead of the rows and the columns."""
    *leading, rows, columns, indices = range(len(batch) + 3)
    view = view.permute(*leading, indices, rows, columns)
    return view[tuple(batch)] if batch else view


_ATOMICS = {"amax": "max", "amin": "min", "exchange": "exchange"}
STRICTNESS: dict[Bounds, bool | str] = {
    Bounds.FILL: False,
    Bounds.RAISE: "assert",
    Bounds.RAISE_IF_NEGATIVE: "assert non-negative",
}


class Evaluation:
    """The values of steps on the tile at `origin`, which the threads hold as `layout` says.

    A value has length 1 along an axis on which it does not depend, and then takes fewer registers. The rows and the
    columns from their `ends` on are neither read nor written. If only some `columns` count, the origin is among those.
    With `uses_descriptors`, the arrays that allow it take AMD's buffer accesses.
    A transposed array is loaded in a layout of its own, and may arrive from there with its registers in another order.
    """

    def __init__(
        self,
        spec: KernelSpec,
        origin: Sequence[Any],
        layout: Distribution,
        known: dict[int, Any] | None = None,
        transposed_layout: Distribution | None = None,
        *,
        arriving_layout: Distribution | None = None,
        ends: tuple[Any, Any] = (None, None),
        columns: Columns | None = None,
        uses_descriptors: bool = False,
    ) -> None:
        self.spec, self.origin, self.layout, self._ends, self._columns = spec, origin, layout, ends, columns
        self.values, self._transposed_layout = dict(known or {}), transposed_layout
        self._arriving_layout, self._uses_descriptors = arriving_layout, uses_descriptors
        self._dtypes = {operand.name: as_dtype(operand.dtype) for operand in spec.signature}

    def compute(self, wanted: Iterable[int]) -> list[Any]:
        """Loads come first, so that they are all in flight together."""
        wanted, steps = list(wanted), self.spec.steps
        for number in sorted(self.needed_for(wanted), key=lambda x: (steps[x].op is not LOAD, x)):
            self.values[number] = self._evaluate(steps[number])
        return [self.values[number] for number in wanted]

    def needed_for(self, wanted: Iterable[int]) -> set[int]:
        needed, pending = set(), list(wanted)
        while pending:
            if (number := pending.pop()) not in needed and number not in self.values:
                needed.add(number)
                pending += self.spec.steps[number].inputs
        return needed

    def store(self, writes: Sequence[Write], *, finishes_first: bool = False) -> None:
        """With `finishes_first`, LLVM may not sink any of the arithmetic in among the stores."""
        values = self.compute(write.step for write in writes)
        if finishes_first:
            values = [self._finished(value, write.access) for value, write in zip(values, writes, strict=True)]
        for (step, access), value in zip(writes, values, strict=True):
            if access.index_run:
                self._scatter(access, self.spec.steps[step].attrs, *value)
            else:
                view, origin, layout = self._window(access, None)
                value = value if value.dtype is view.dtype else value.astype(view.dtype)
                if access.is_staged:
                    self._staged(access).store(value.to_layout(layout))
                else:
                    rl.store(value.to_layout(layout), window(view, origin, layout.shape, is_written=True))

    def _scatter(self, access: Access, method: str, indices: Tile, values: Tile) -> None:
        view, origin, layout = self._window(access, None, is_ours=method == "max")  # See lookups.scatter.
        if method in _ATOMICS:
            rl.atomic(values.to_layout(layout), view, indices, origin=origin, method=_ATOMICS[method])
        else:
            runs, strict = self._runs(access.index_run), STRICTNESS[access.bounds]
            rl.scatter(values.to_layout(layout), view, indices, origin, method=method, strict=strict, runs=runs)

    def _finished(self, value: Any, access: Access) -> Any:
        if access.index_run or (dtype := self._dtypes[access.array or ""]).bits not in (16, 32):
            return value
        return rl.pin(self.everywhere(value.astype(dtype)))

    def everywhere(self, value: Tile) -> Tile:
        return value.to_layout(self.layout)

    def layout_of(self, shape: Sequence[int], base: Distribution | None = None) -> Distribution:
        return (base or self.layout).broadcast_from(shape)

    def _evaluate(self, step: Step) -> Any:
        inputs = [self.values[number] for number in step.inputs]
        if step.op is LOAD and step.attrs.is_staged:
            return self._staged(step.attrs).load()
        if step.op is LOAD and step.attrs.is_shifted and self._columns and self._columns.shift is not None:
            return self._shifted(step.attrs, step.dtype, self._columns.shift)
        if step.op is LOAD:
            view, origin, layout = self._window(step.attrs, step.dtype)
            tile = rl.load(window(view, origin, layout.shape), layout=layout, padding=0 if step.attrs.array else -1)
            if step.attrs.is_transposed and self._arriving_layout:
                tile = arriving(tile, self.layout_of(tile.shape, self._arriving_layout), self.spec.config)
            return tile.to_layout(self.layout_of(tile.shape))
        if step.op is GATHER:
            view, origin, layout = self._window(step.attrs, step.dtype)
            runs, strict = self._runs(step.attrs.index_run), STRICTNESS[step.attrs.bounds]
            return rl.gather(view, inputs[0], origin, layout.shape, strict=strict, layout=layout, runs=runs)
        if step.op is SCATTER:
            return tuple(inputs)
        if step.op is MEMBER:
            return inputs[0][step.attrs]
        if step.op is SCALAR:
            number = host_scalar(step.attrs, self._dtypes[step.attrs]) if isinstance(step.attrs, str) else step.attrs
            return rl.full(self.layout_of((1, 1)), number, step.dtype)
        layout, attrs = self.layout_of([max(tile.shape[axis] for tile in inputs) for axis in range(2)]), step.attrs
        if (run := step.op.run_length) > 1:
            runs = self._runs(run if attrs else 1)
            attrs = runs.index(run) if run in runs else None
        return step.op.emit([tile.to_layout(layout) for tile in inputs], step.dtype, attrs)

    def _shifted(self, access: Access, dtype: DType, shift: Any) -> Tile:
        """A thread loads the two vectors that its columns lie in, and rotates those columns into place."""
        view, (row, column), layout = self._window(access, dtype)
        vector = self.spec.config.vector[1]
        first, second = (
            rl.load(window(view, (row, start_of(column) + x), layout.shape), layout=layout) for x in (0, vector)
        )
        tile = rl.where(rl.coordinates(first, 1) % vector >= shift, first, second)
        for step in (1 << x for x in range(log2(vector))):
            rotated = tile.registers([x - x % vector + (x + step) % vector for x in range(layout.registers)])
            tile = rl.where(shift // step % 2 == 1, rotated.reinterpret(layout), tile)
        return tile

    def _staged(self, access: Access) -> StagedRows:
        assert access.array is not None
        rows, columns = map(size_value, self.spec.sizes)
        array = flat_array(access.array, self._dtypes[access.array], True)
        return StagedRows(array, (rows, columns), self.origin[0], self.layout)

    def _runs(self, length: int) -> list[int]:
        """For each axis, how much of an aligned run along the fast one is sure to be aligned in the tile too."""
        fast = getattr(self.spec.config, "fast_axis", 1)  # A product's is its columns.
        return [math.gcd(length, size) if axis == fast else 1 for axis, size in enumerate(self.layout.shape)]

    def _window(
        self, access: Access, dtype: DType | None, *, is_ours: bool = False
    ) -> tuple[View, list[Any], Distribution]:
        """The array, where the tile starts in it, and the tile's layout. An indexed array keeps its axis of indices."""
        mappings = access.indexing
        if access.array is None:
            base = rl.positions(dtype or dtypes.i64)
        else:
            stored = self._dtypes[access.array]
            reach = descriptor_bytes(access.array, stored) if self._uses_descriptors else None
            max_bytes = reach if reach and _suits_a_descriptor(access) else None
            base = flat_array(access.array, stored, access.is_aligned, max_bytes, is_ours=is_ours)
        sizes = [_length(mapping, 0) for mapping in mappings[1:]]
        varies = [bool(sub_axes) for sub_axes in mappings[0].axes[: len(self.origin)]]
        origin = [start if changes else 0 for start, changes in zip(self.origin, varies, strict=True)]
        mappings = without_ends(mappings[0], origin), *mappings[1:]
        view = base.under(functools.reduce(tuple.__add__, map(_as_stack, mappings, [*sizes, None])))
        shape = [size if changes else 1 for size, changes in zip(self.layout.shape, varies[-2:], strict=True)]
        if self._columns and varies[-1]:
            view = self._columns.view(access, base, view)
        ends = [end if changes else None for end, changes in zip(self._ends, varies[-2:], strict=True)]
        view = up_to(view, [*ends, None] if access.index_run else ends)
        if access.index_run:
            view, origin = _by_index(view, origin[:-2]), origin[-2:]
        return view, origin, self.layout_of(shape, self._transposed_layout if access.is_transposed else None)
