"""The two ways to write a stack: downwards from the view's shape, or upwards from the storage's.

Each method consumes dimensions of the current level, and names new ones. `below` and `above` end a level, and
dimensions that nothing consumed pass through. A run-time size is an expression, or a scalar of the kernel language.
"""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

from rockwise.layout.expr import Expr, Index
from rockwise.layout.maps import Dim, Stack, TransformMap
from rockwise.layout.transforms import (
    AddDim,
    Broadcast,
    ConstDim,
    Embed,
    LayoutError,
    Merge,
    Pad,
    PassThrough,
    Slice,
    Transform,
    Unmerge,
    Xor,
    product,
)


def _index(number: Any) -> Any:
    if number is None or isinstance(number, int | Expr):
        return number
    if isinstance(number, numbers.Integral):
        return int(number)
    if not hasattr(number, "as_index"):
        raise LayoutError(f"a size, a stride or an offset is an integer or a run-time one, unlike {number!r}")
    return number.as_index()


def _indices(sizes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _index(size) for name, size in sizes.items()}


class _Builder:
    _downwards: ClassVar[bool]

    def __init__(self, **sizes: Index | None) -> None:
        self._level: dict[str, Any] = _indices(sizes)
        self._next: dict[str, Any] = {}
        self._transforms: list[Transform] = []
        self._maps: list[TransformMap] = []

    def pass_through(self, name: str, new_name: str | None = None) -> Self:
        return self._add(PassThrough, [name], {new_name or name: self._size(name)})

    def xor(self, name: str, *, by: str, step: int, period: int) -> Self:
        """Flips the low bits of `name` by `by // step % period`."""
        return self._add(Xor, [by, name], {by: self._size(by), name: self._size(name)}, step, period)

    def build(self, *order: str) -> Stack:
        """The stack. `order` arranges the dimensions of the last level; by default they stand as they were made."""
        if self._transforms or not self._maps or (order and list(order) != list(self._level)):
            self._end_level(order)
        return tuple(self._maps if self._downwards else reversed(self._maps))

    def _size(self, name: str) -> Any:
        if name not in self._level:
            raise LayoutError(f"no dimension '{name}' at this level, which has {list(self._level)}")
        return self._level[name]

    def _add(self, kind: type[Transform], old: Sequence[str], new: dict[str, Any], *parameters: Index) -> Self:
        upper, lower = (old, new) if self._downwards else (new, old)
        self._transforms.append(kind(tuple(upper), tuple(lower), tuple(map(_index, parameters))))
        self._next.update(_indices(new))
        return self

    def _end_level(self, order: Sequence[str] = ()) -> Self:
        consumed = {name for each in self._transforms for name in (each.upper if self._downwards else each.lower)}
        if rest := {name: size for name, size in self._level.items() if name not in consumed}:
            self._add(PassThrough, list(rest), rest)
        if order and sorted(order) != sorted(self._next):
            raise LayoutError(f"{list(order)} is no ordering of {list(self._next)}")
        new = {name: self._next[name] for name in order or self._next}
        sides = [tuple(Dim(*item) for item in level.items()) for level in (self._level, new)]
        upper, lower = sides if self._downwards else reversed(sides)
        self._maps.append(TransformMap(upper, lower, tuple(self._transforms)))
        self._level, self._next, self._transforms = new, {}, []
        return self


class TopDownBuilder(_Builder):
    """Starts from the upper shape."""

    _downwards = True

    def below(self) -> Self:
        return self._end_level()

    def merge(self, upper: str, /, **lower: Index) -> Self:
        """Splits `upper` into digits."""
        return self._add(Merge, [upper], lower, *lower.values())

    def unmerge(self, lower: str, *upper: str) -> Self:
        """Joins digits into `lower`."""
        sizes = [self._size(name) for name in upper]
        return self._add(Unmerge, upper, {lower: product(sizes)}, *sizes)

    def embed(self, lower: str, size: Index | None, /, **weights: Index) -> Self:
        return self._add(Embed, list(weights), {lower: size}, *weights.values())

    def pad(self, name: str, left: Index, right: Index) -> Self:
        """Says that `name` includes this much padding."""
        return self._add(Pad, [name], {name: self._size(name) - _index(left) - _index(right)}, left, right)

    def slice(self, name: str, begin: Index, *, of: Index) -> Self:
        """Says that `name` is a window from `begin` on a dimension of length `of`."""
        return self._add(Slice, [name], {name: of}, begin, _index(begin) + self._size(name))

    def broadcast(self, name: str, length: Index) -> Self:
        """Wraps `name` around a dimension of this length."""
        return self._add(Broadcast, [name], {name: length}, length)

    def ignore(self, *names: str) -> Self:
        for name in names:
            self._add(AddDim, [name], {}, self._size(name))
        return self

    def const_dim(self, name: str, value: Index, length: Index) -> Self:
        return self._add(ConstDim, [], {name: length}, value, length)

    def through(self, stack: Stack, upper: Sequence[str], lower: Sequence[str]) -> Self:
        """Sends the dimensions `upper` down another stack, whose results get the names `lower`."""
        if self._transforms:
            self.below()
        bystanders = set(self._level) - set(upper)
        for layer in stack:
            inner = [f"{name}_" if name in bystanders else name for name, _ in layer.lower]
            results = lower if layer is stack[-1] else inner
            upper_names = {dim.name: name for dim, name in zip(layer.upper, upper, strict=True)}
            lower_names = {dim.name: name for dim, name in zip(layer.lower, results, strict=True)}
            self._next = {lower_names[name]: size for name, size in layer.lower}
            self._transforms = [
                replace(
                    each,
                    upper=tuple(upper_names[name] for name in each.upper),
                    lower=tuple(lower_names[name] for name in each.lower),
                )
                for each in layer.transforms
            ]
            self.below()
            upper = results
        return self


class BottomUpBuilder(_Builder):
    """Starts from the lower shape."""

    _downwards = False

    def above(self) -> Self:
        return self._end_level()

    def merge(self, upper: str, *lower: str) -> Self:
        """Flattens the `lower` dimensions into one."""
        sizes = [self._size(name) for name in lower]
        return self._add(Merge, lower, {upper: product(sizes)}, *sizes)

    def unmerge(self, lower: str, /, **upper: Index) -> Self:
        """Reshapes `lower` into several dimensions."""
        return self._add(Unmerge, [lower], upper, *upper.values())

    def embed(self, lower: str, /, **upper: tuple[Index, Index]) -> Self:
        """Views `lower` through dimensions that are each given as (size, stride)."""
        sizes = {name: size for name, (size, _) in upper.items()}
        return self._add(Embed, [lower], sizes, *(stride for _, stride in upper.values()))

    def pad(self, name: str, left: Index, right: Index) -> Self:
        return self._add(Pad, [name], {name: _index(left) + self._size(name) + _index(right)}, left, right)

    def slice(self, name: str, begin: Index, end: Index) -> Self:
        return self._add(Slice, [name], {name: _index(end) - _index(begin)}, begin, end)

    def add_dim(self, name: str, size: Index) -> Self:
        return self._add(AddDim, [], {name: size}, size)

    def broadcast(self, name: str, size: Index) -> Self:
        """Repeats `name` up to this size."""
        return self._add(Broadcast, [name], {name: size}, self._size(name))

    def const_dim(self, name: str, value: Index) -> Self:
        """Holds `name` at one value, which removes it from the view."""
        return self._add(ConstDim, [name], {}, value, self._size(name))
