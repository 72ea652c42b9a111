"""What `dynamic=` says: which axes of the examples have run-time sizes, and what those are called."""

from __future__ import annotations

import keyword
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from rockwise.base.errors import ArgumentError
from rockwise.fusion.parameters import ArrayParameter

Axes: TypeAlias = dict[tuple[int, int], str]  # From the number of an array, and its axis, to the name of a size.


class Example(NamedTuple):
    array: ArrayParameter  # With fixed sizes.
    keys: set[int | str]  # Its own name, and the name and the position of the argument that is or holds it.


def all_axes(examples: Sequence[Example]) -> Axes:
    return _by_value(examples, ((number, axis) for number, x in enumerate(examples) for axis in _long_axes(x.array)))


def _long_axes(array: ArrayParameter) -> list[int]:
    return [axis for axis, size in enumerate(array.shape) if size not in (0, 1)]


def _by_value(examples: Sequence[Example], axes: Iterable[tuple[int, int]]) -> Axes:
    """Sizes that are equal in the examples are taken to be one, which is named after the first."""
    names: dict[Any, str] = {}
    arrays = [x.array for x in examples]
    return {(x, axis): names.setdefault(arrays[x].shape[axis], f"{arrays[x].name}_size{axis}") for x, axis in axes}


def named_axes(examples: Sequence[Example], dynamic: Any) -> Axes:
    if dynamic is None or dynamic is False:
        return {}
    if not isinstance(dynamic, Mapping | tuple | list):
        raise ArgumentError(
            f'dynamic is {dynamic!r}, but must be None, a bool, or a dict such as {{"x": {{0: "rows"}}}}'
        )
    found: dict[tuple[int, int], str | None] = {}
    for key, axes in dynamic.items() if isinstance(dynamic, Mapping) else enumerate(dynamic):
        if axes is None or axes is False:
            continue
        if not (numbers := [number for number, x in enumerate(examples) if key in x.keys]):
            known = ", ".join(x.array.name for x in examples)
            raise ArgumentError(f"dynamic names the argument {key!r}, which holds no array; the arrays are {known}")
        for number in numbers:
            found |= {(number, axis): name for axis, name in _names_of(examples[number].array, axes).items()}
    named = {place: name for place, name in found.items() if name is not None}
    return named | _by_value(examples, sorted(found.keys() - named.keys()))


def _names_of(array: ArrayParameter, axes: Any) -> dict[int, str | None]:
    """None for an axis that varies, but was given no name."""
    if not isinstance(axes, Mapping):
        axes = dict.fromkeys(
            _long_axes(array) if axes is True else axes if isinstance(axes, tuple | list) else [axes], True
        )
    names, rank = dict[int, str | None](), len(array.shape)
    for axis, name in axes.items():
        if not (hasattr(axis, "__index__") and -rank <= operator.index(axis) < rank):
            raise ArgumentError(f"dynamic names the axis {axis!r} of {array.name}, which has the shape {array.shape}")
        if isinstance(name, str) and name.isidentifier() and name.isascii() and not keyword.iskeyword(name):
            names[operator.index(axis) % rank] = name
        elif name is True:
            names[operator.index(axis) % rank] = None
        elif name is not None:
            raise ArgumentError(f"dynamic calls axis {axis} of {array.name} {name!r}, which is no ASCII identifier")
    return names


def with_names(examples: Sequence[Example], axes: Axes) -> tuple[list[ArrayParameter], dict[str, int]]:
    """The arrays with those names in their shapes, and the example of each name."""
    arrays, sizes = [x.array for x in examples], dict[str, Any]()
    for (number, axis), name in axes.items():
        if sizes.setdefault(name, size := arrays[number].shape[axis]) != size:
            raise ArgumentError(
                f"dynamic calls axis {axis} of {arrays[number].name} {name!r}, but that is {size} in the examples, "
                f"and another axis of this name is {sizes[name]}"
            )
    shapes = [
        tuple(axes.get((number, axis), size) for axis, size in enumerate(x.shape)) for number, x in enumerate(arrays)
    ]
    return [x._replace(shape=shape) for x, shape in zip(arrays, shapes, strict=True)], sizes
