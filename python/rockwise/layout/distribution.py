"""How the registers of a block's threads together hold one tile."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from rockwise.layout.builders import TopDownBuilder
from rockwise.layout.maps import Stack, locate, lower_shape, upper_shape
from rockwise.layout.tiles import named, reshaped
from rockwise.layout.transforms import AddDim, Broadcast, product

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _remembered(method: _Method) -> _Method:
    """These answers take an enumeration, and a kernel asks the same ones again and again."""
    return cast(_Method, functools.lru_cache(maxsize=512)(method))


class Table(NamedTuple):
    """A static stack, worked out for every upper coordinate. Where `valid` is false the coordinates mean nothing."""

    coordinates: tuple[np.ndarray, ...]
    valid: np.ndarray


@functools.lru_cache(maxsize=256)
def tabulate(stack: Stack) -> Table:
    shape = upper_shape(stack)
    coordinates, conditions = locate(stack, np.indices(shape, sparse=True))
    valid = np.ones(shape, bool)
    for left, right in conditions:
        valid &= left < right
    return Table(tuple(np.broadcast_to(coordinate, shape) for coordinate in coordinates), valid)


@dataclass(frozen=True)
class Distribution:
    """A stack from (thread, register) to the tile's coordinates.

    A register whose coordinates are invalid holds nothing. AddDim and Broadcast make copies of an element, and
    the first copy is its *owner*: the one that is stored, and that a reduction counts.
    """

    stack: Stack

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.stack)

    @property
    def threads(self) -> int:
        return upper_shape(self.stack)[0]

    @property
    def registers(self) -> int:
        return upper_shape(self.stack)[1]

    @property
    def shape(self) -> tuple[int, ...]:
        return lower_shape(self.stack)

    @property
    def table(self) -> Table:
        return tabulate(self.stack)

    @functools.cached_property
    def owners(self) -> Distribution:
        """The same, but with every copy other than the first made invalid."""
        stack: Stack = ()
        for layer in self.stack:
            builder, has_copies = TopDownBuilder(**dict(layer.upper)), False
            for transform in layer.transforms:
                if isinstance(transform, AddDim | Broadcast):
                    upper, lower = layer.sizes_of(transform)
                    size, kept = product(upper), product(lower)
                    if isinstance(size, int) and size > kept:
                        has_copies = True
                        builder.pad(transform.upper[0], 0, size - kept)
            if has_copies:
                builder.below()
                padded = dict(builder.build()[-1].lower)
                for name, full in layer.upper:
                    if full is not None and padded[name] != full:
                        builder.slice(name, 0, of=full)
                stack += builder.build(*(dim.name for dim in layer.upper))
            stack += (layer,)
        return Distribution(stack)

    def elements(self, shape: Sequence[int] | None = None) -> np.ndarray:
        """The row-major number of the element in each (thread, register), or -1.

        With a `shape`, it is the element of a tile of that shape that broadcasts to this one.
        """
        shape = shape or self.shape
        coordinates = [c if size > 1 else 0 * c for c, size in zip(self.table.coordinates, shape, strict=True)]
        return np.where(self.table.valid, np.ravel_multi_index(coordinates, shape, mode="clip"), -1)

    @_remembered
    def covers_tile_once(self) -> bool:
        owned = self.owners.elements()
        return bool((np.bincount(owned[owned >= 0], minlength=product(self.shape)) == 1).all())

    @_remembered
    def matches(self, other: Distribution) -> bool:
        """Whether every register holds the same element in both, however the maps are written."""
        return self == other or (self.shape == other.shape and np.array_equal(self.elements(), other.elements()))

    @_remembered
    def registers_for(self, wanted: Distribution) -> list[int] | None:
        """For each register of `wanted`, one of these that has its element in every thread; None if there is none."""
        held, needed = self.elements(), wanted.elements(self.shape)
        found = []
        for column in needed.T:
            threads = np.flatnonzero(column >= 0)
            candidates = np.flatnonzero(held[threads[0]] == column[threads[0]]) if threads.size else [0]
            found.append(next((int(c) for c in candidates if (held[threads, c] == column[threads]).all()), -1))
            if found[-1] < 0:
                return None
        return found

    def permuted(self, axes: Sequence[int]) -> Distribution:
        """The same registers, as a tile whose axis i is this one's `axes[i]`."""
        names = list(named(self.shape))
        return Distribution(self.stack + TopDownBuilder(**named(self.shape)).build(*(names[axis] for axis in axes)))

    def with_rank(self, rank: int) -> Distribution:
        """The same registers, as a tile with leading axes of length 1."""
        builder, added = TopDownBuilder(**named(self.shape)), [f"unit{axis}" for axis in range(rank - len(self.shape))]
        for name in added:
            builder.const_dim(name, 0, 1)
        return Distribution(self.stack + builder.build(*added, *named(self.shape)))

    def lines(self, axis: int) -> list[list[int]]:
        """The registers, in groups that lie on one line along `axis` in every thread."""
        others = [c for each, c in enumerate(self.table.coordinates) if each != axis]
        groups: dict[bytes, list[int]] = {}
        for register in range(self.registers):
            groups.setdefault(b"".join(c[:, register].tobytes() for c in others), []).append(register)
        return list(groups.values())

    def picked(self, registers: Sequence[int]) -> Distribution | None:
        """Only these registers, which need not cover the tile; None if no map gives their numbers."""
        if (digits := _lattice([register - registers[0] for register in registers])) is None:
            return None
        builder = TopDownBuilder(thread=self.threads, register=len(registers))
        builder.merge("register", **{f"r{i}": count for i, (count, _) in enumerate(digits)}).below()
        builder.embed(
            "register", self.registers - registers[0], **{f"r{i}": step for i, (_, step) in enumerate(digits)}
        )
        if registers[0]:
            builder.below().slice("register", registers[0], of=self.registers)
        return Distribution(builder.build("thread", "register") + self.stack)

    def in_row_major_order(self) -> Distribution:
        """The same elements, with each thread's registers sorted, if a map gives that order."""
        return self.picked(self.elements()[0].argsort().tolist()) or self

    def reshaped(self, shape: Sequence[int]) -> Distribution:
        """The same registers, as another shape in row-major order."""
        return Distribution(self.stack + reshaped(shape, self.shape))

    def sliced(self, axis: int, positions: range) -> Distribution:
        """The same registers, of which those hold nothing that lie at other positions along `axis`."""
        sizes = named(self.shape)
        name, count, step = list(sizes)[axis], len(positions), positions.step
        builder = TopDownBuilder(**sizes).pad(name, positions.start, sizes[name] - positions.start - count * step)
        if step > 1:
            builder.below().merge(name, **{name: count, "skipped": step}).below()
            builder.pad("skipped", 0, step - 1).below().ignore("skipped")
        return Distribution(self.stack + builder.build(*sizes))

    def flipped(self, axis: int) -> Distribution:
        """The same registers, as a tile that is reversed along `axis`."""
        sizes = named(self.shape)
        name, length = list(sizes)[axis], self.shape[axis]
        builder = TopDownBuilder(**sizes).const_dim("last", length - 1, length).below()
        return Distribution(self.stack + builder.embed(name, length, last=1, **{name: -1}).build(*sizes))

    def joined(self, axis: int, count: int, *, interleaves: bool = False) -> Distribution:
        """That of `count` such tiles, one after another along `axis` and in the registers.

        If it `interleaves` them, their elements take turns instead, along both.
        """
        sizes = named(self.shape)
        name, way = list(sizes)[axis], -1 if interleaves else 1
        builder = TopDownBuilder(thread=self.threads, register=self.registers * count)
        builder.merge("register", **dict([("part", count), ("register", self.registers)][::way]))
        builder.through(self.stack, ["thread", "register"], list(sizes))
        return Distribution(builder.unmerge(name, *["part", name][::way]).build(*sizes))

    def broadcast_from(self, shape: Sequence[int]) -> Distribution:
        """For a tile of this shape and rank, from which no thread needs another's elements to broadcast it."""
        distribution = self
        for axis, size in enumerate(shape):
            distribution = distribution.reduced(axis) if size < self.shape[axis] else distribution
        return distribution

    def collapsed(self, axis: int) -> Distribution:
        """A tile of length 1 along `axis`, where each register holds a copy for the line that it lies on here."""
        sizes = named(self.shape)
        return Distribution(self.stack + TopDownBuilder(**sizes).broadcast(list(sizes)[axis], 1).build(*sizes))

    @_remembered
    def reduced(self, axis: int) -> Distribution:
        """Like `collapsed`, but if possible with one register for each of a thread's lines."""
        whole = self.collapsed(axis)
        compact = whole.picked([group[0] for group in self.lines(axis)])
        serves = compact is not None and compact.covers_tile_once() and compact.registers_for(self) is not None
        return compact if compact and serves else whole

    def fastest_axis(self) -> int:
        """The axis along which a thread's registers, or else neighbouring threads, follow each other."""
        for neighbour in ((0, min(1, self.registers - 1)), (min(1, self.threads - 1), 0)):
            for axis, coordinate in enumerate(self.table.coordinates):
                if coordinate[neighbour] - coordinate[0, 0] == 1:
                    return axis
        return len(self.shape) - 1


def _lattice(numbers: Sequence[int]) -> list[tuple[int, int]] | None:
    """(count, step) digits, slowest first, whose weighted sums are these numbers, which start at 0."""
    digits: list[tuple[int, int]] = []
    rest = np.array(numbers)
    while rest.size > 1:
        step = int(rest[1])
        count = next((i for i in range(rest.size) if rest[i] != i * step), rest.size)
        if rest.size % count or not (rest.reshape(-1, count) == rest[::count, None] + rest[:count]).all():
            return None
        digits.insert(0, (count, step))
        rest = rest[::count]
    return digits or [(1, 1)]
