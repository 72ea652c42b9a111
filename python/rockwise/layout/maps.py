"""Transform maps, stacks of them, and following a coordinate down a stack."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

from rockwise.layout.expr import Expr, Index, bounds
from rockwise.layout.transforms import LayoutError, Merge, Transform, Unmerge

MAX_MAPS = 128
MAX_INDEX_SIZE = 4096  # Each map of a stack can double the expression of a coordinate.
_NAME = re.compile(r"\w+", re.ASCII)  # Names go into the text of the IR as they are.


class Dim(NamedTuple):
    name: str
    size: Index | None  # None only at the bottom of a view, for a buffer of unknown length.

    def __str__(self) -> str:
        return f"{self.name}: {'?' if self.size is None else self.size}"


@dataclass(frozen=True)
class TransformMap:
    """Transforms that between them read each upper dimension once, and write each lower dimension once."""

    upper: tuple[Dim, ...]
    lower: tuple[Dim, ...]
    transforms: tuple[Transform, ...]

    def __post_init__(self) -> None:
        for side, dims in (("upper", self.upper), ("lower", self.lower)):
            declared = [dim.name for dim in dims]
            used = [name for transform in self.transforms for name in getattr(transform, side)]
            if len(set(declared)) != len(declared) or sorted(declared) != sorted(used):
                raise LayoutError(f"the transforms must name each {side} dimension once: {declared}, not {used}")
            for dim in dims:
                if not _NAME.fullmatch(dim.name):
                    raise LayoutError(f"a dimension's name has only ASCII letters, digits and _, unlike {dim.name!r}")
                if (isinstance(dim.size, int) and dim.size < 1) or (dim.size is None and side == "upper"):
                    raise LayoutError(f"the {side} dimension '{dim}' needs a positive size")
        for transform in self.transforms:
            upper, lower = self.sizes_of(transform)
            if not transform.fits(upper, lower):
                raise LayoutError(f"'{transform}' does not fit upper sizes {upper} and lower sizes {lower}")

    def sizes_of(self, transform: Transform) -> tuple[list[Index | None], list[Index | None]]:
        upper, lower = dict(self.upper), dict(self.lower)
        return [upper[name] for name in transform.upper], [lower[name] for name in transform.lower]

    def indices(self) -> list[Index]:
        """Every size and parameter."""
        sizes = [dim.size for dim in self.upper + self.lower if dim.size is not None]
        return sizes + [parameter for transform in self.transforms for parameter in transform.parameters]

    def with_indices(self, change: Callable[[Index], Index]) -> TransformMap:
        """This map with every run-time size and parameter changed, which is how symbols are bound."""
        if not any(isinstance(index, Expr) for index in self.indices()):
            return self

        def new(index: Any) -> Any:
            return change(index) if isinstance(index, Expr) else index

        def changed(dims: tuple[Dim, ...]) -> tuple[Dim, ...]:
            return tuple(Dim(name, new(size)) for name, size in dims)

        transforms = (replace(each, parameters=tuple(map(new, each.parameters))) for each in self.transforms)
        return TransformMap(changed(self.upper), changed(self.lower), tuple(transforms))

    def signature(self) -> str:
        return f"({', '.join(map(str, self.upper))}) -> ({', '.join(map(str, self.lower))})"


# Top first. One map's lower dimensions are the next one's upper, by position.
Stack: TypeAlias = tuple[TransformMap, ...]


def upper_shape(stack: Stack) -> tuple[Any, ...]:
    return tuple(dim.size for dim in stack[0].upper)


def lower_shape(stack: Stack) -> tuple[Any, ...]:
    return tuple(dim.size for dim in stack[-1].lower)


def check_stack(stack: Stack) -> None:
    if not stack:
        raise LayoutError("a stack needs at least one map")
    check_depth(stack)
    for above, below in pairwise(stack):
        if lower_shape((above,)) != upper_shape((below,)):
            raise LayoutError(f"the map {above.signature()} does not stack on {below.signature()}")


def check_depth(stack: Stack) -> None:
    if len(stack) > MAX_MAPS:
        raise LayoutError(f"a stack has more maps than the limit of {MAX_MAPS}")


class Less(NamedTuple):
    """The condition `left < right`."""

    left: Any
    right: Any


class Place(NamedTuple):
    """Where a coordinate lands. It is valid if all the conditions hold; otherwise the coordinates mean nothing."""

    coordinates: tuple[Any, ...]
    conditions: tuple[Less, ...]


def locate(stack: Stack, coordinates: Sequence[Any]) -> Place:
    """Composes a stack: the lower coordinates of upper ones that are in range, and the checks that ranges leave."""
    conditions: list[Less] = []
    undone: dict[tuple[Any, ...], Sequence[Any]] = {}
    for layer in stack:
        upper = {dim.name: coordinate for dim, coordinate in zip(layer.upper, coordinates, strict=True)}
        lower: dict[str, Any] = {}
        for transform in layer.transforms:
            results = _apply(transform, [upper[name] for name in transform.upper], undone)
            lower.update(zip(transform.lower, results, strict=True))
            if transform.can_leave_bounds and (size := layer.sizes_of(transform)[1][0]) is not None:
                conditions += [Less(-1, results[0]), Less(results[0], size)]
        coordinates = [lower[dim.name] for dim in layer.lower]
        if any(isinstance(each, Expr) and each.size > MAX_INDEX_SIZE for each in coordinates):
            raise LayoutError(f"the maps compose to an index with more terms than the limit of {MAX_INDEX_SIZE}")
    return Place(tuple(coordinates), tuple(condition for condition in conditions if not _is_certain(condition)))


def _apply(transform: Transform, upper: list[Any], undone: dict[tuple[Any, ...], Sequence[Any]]) -> Sequence[Any]:
    """Ranges cancel a static Merge and Unmerge. With run-time sizes, `undone` remembers what would cancel."""
    if not isinstance(transform, Merge | Unmerge) or not any(isinstance(n, Expr) for n in transform.parameters):
        return transform.apply(upper)
    lower = undone.get((type(transform), transform.parameters, *upper)) or transform.apply(upper)
    undone[(Unmerge if isinstance(transform, Merge) else Merge, transform.parameters, *lower)] = upper
    return lower


def _is_certain(condition: Less) -> bool:
    margin = condition.right - condition.left
    return isinstance(margin, int | Expr) and bounds(margin)[0] > 0
