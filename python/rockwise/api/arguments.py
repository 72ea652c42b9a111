"""Takes nested arguments apart, and puts them together again."""

from __future__ import annotations

import collections
import dataclasses
import weakref
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import numpy as np

from rockwise.base.errors import ArgumentError, UnsupportedError

ARRAY, INTEGER, FLOAT, CONSTANT = "array", "int", "float", "constant"
MAX_ARRAYS = 4096
_STATIC = frozenset([int, float, bool, str, bytes, type(None), type(Ellipsis)])
_DICTS = (dict, collections.OrderedDict)
_BUILT_IN = frozenset([tuple, list, slice, *_DICTS])


class Arguments:
    """A call's arrays, run-time numbers, mutable containers and other objects, each in order.

    All the rest is in `structure`, which can be a key. It keeps no object alive that is told apart by its identity.
    """

    def __init__(self, positional: tuple[Any, ...], named: dict[str, Any], static: frozenset[int | str]) -> None:
        self.arrays: list[Any] = []
        self.numbers: list[int | float] = []
        self.containers: list[Any] = []
        self.constants: list[Any] = []
        self.classes: list[type] = []  # Those of the user's own containers, whose methods may read more state.
        self._places: dict[int, int] = {}
        self.structure = tuple(
            [(name, self._flatten(value, name in static)) for name, value in (*enumerate(positional), *named.items())]
        )
        if len(self.arrays) > MAX_ARRAYS:
            raise UnsupportedError(f"a fused function takes up to {MAX_ARRAYS} arrays, not {len(self.arrays)}")

    def _flatten(self, value: Any, is_static: bool) -> Any:
        kind = type(value)
        if hasattr(kind, "__dlpack__"):
            self.arrays.append(value)
            return ARRAY
        if (kind is int or kind is float) and not is_static:
            self.numbers.append(value)
            return FLOAT if kind is float else INTEGER
        if kind in _STATIC:
            return _Static(value)
        if isinstance(value, np.generic):
            return self._flatten(value.item(), is_static)
        if kind not in _BUILT_IN and (isinstance(value, tuple | list) or _is_a_record(value)):
            self.classes.append(kind)
        if isinstance(value, tuple):
            return kind, (), tuple([self._flatten(item, is_static) for item in value])
        if kind is slice:
            return kind, (), tuple([self._flatten(x, is_static) for x in (value.start, value.stop, value.step)])
        if not (isinstance(value, list) or kind in _DICTS or _is_a_record(value)):
            self.constants.append(value)
            return CONSTANT, _key_of(value)
        if id(value) in self._places:  # An update through one name shows through the other.
            return self._places[id(value)]
        self._places[id(value)] = len(self.containers)
        self.containers.append(value)
        keys, items = contents_of(value)
        return kind, tuple(map(_Static, keys)), tuple([self._flatten(item, is_static) for item in items])

    def rebuilt(self, arrays: Sequence[Any], numbers: Sequence[Any]) -> tuple[list[Any], dict[str, Any], list[Any]]:
        """The positional and the named arguments again, with these stand-ins; and the new mutable containers."""
        builder = _Builder(arrays, numbers, self.constants)
        values = {name: builder.build(structure) for name, structure in self.structure}
        named = {name: value for name, value in values.items() if isinstance(name, str)}
        return [value for name, value in values.items() if isinstance(name, int)], named, builder.containers


class _Builder:
    def __init__(self, arrays: Sequence[Any], numbers: Sequence[Any], constants: Sequence[Any]) -> None:
        self._left = {ARRAY: iter(arrays), CONSTANT: iter(constants), **dict.fromkeys((INTEGER, FLOAT), iter(numbers))}
        self.containers: list[Any] = []

    def build(self, structure: Any) -> Any:
        if isinstance(structure, _Static):
            return structure.value
        if isinstance(structure, int):
            return self.containers[structure]
        if isinstance(structure, str) or structure[0] is CONSTANT:
            return next(self._left[structure if isinstance(structure, str) else CONSTANT])
        kind, keys, items = structure
        if issubclass(kind, tuple | slice):
            return immutable_container(kind, list(map(self.build, items)))
        self.containers.append(container := kind.__new__(kind))
        set_contents(container, [key.value for key in keys], list(map(self.build, items)))
        return container


class _Static:
    """A static value. Unlike the value itself, it tells 1 from 1.0 and from True, and 0.0 from -0.0."""

    __slots__ = ("_key", "value")

    def __init__(self, value: Any) -> None:
        self.value, self._key = value, (type(value), repr(value) if isinstance(value, float) else value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def _is_a_record(value: Any) -> bool:
    """A dataclass that holds arrays, or that cannot be a key, is taken apart like a dict."""
    if not hasattr(type(value), "__dataclass_fields__"):
        return False
    try:
        hash(value)
    except TypeError:
        return True
    return type(value).__hash__ is not object.__hash__ and any(
        hasattr(type(item), "__dlpack__") for item in contents_of(value)[1]
    )


def _key_of(value: Any) -> Any:
    kind = type(value)
    if kind is MethodType:
        return _key_of(value.__func__), _key_of(value.__self__)
    if kind.__hash__ is object.__hash__ and kind.__eq__ is object.__eq__ and kind.__weakrefoffset__:
        return weakref.ref(value)
    try:
        hash(value)
    except TypeError:
        message = f"a fused function cannot take a {kind.__name__}: it is no array, and cannot be hashed"
        raise ArgumentError(message) from None
    if hasattr(kind, "__dataclass_fields__") and kind.__dataclass_params__.eq:  # Such as a config that names its model.
        return kind, *[_key_of(getattr(value, field.name)) for field in dataclasses.fields(value) if field.compare]
    return _Static(value)


def contents_of(container: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The keys and the items of a list, a dict or a dataclass. The keys of a list name its attributes, if any."""
    if isinstance(container, list):
        attributes = getattr(container, "__dict__", {})
        return tuple(attributes), (*attributes.values(), *container)
    if isinstance(container, dict):
        return tuple(container), tuple(container.values())
    fields = [field.name for field in dataclasses.fields(container) if hasattr(container, field.name)]
    names = tuple(dict.fromkeys([*fields, *getattr(container, "__dict__", ())]))
    return names, tuple(getattr(container, name) for name in names)


def set_contents(container: Any, keys: Sequence[Any], items: Sequence[Any]) -> None:
    if isinstance(container, list):
        container[:] = items[len(keys) :]
        for name, item in zip(keys, items, strict=False):
            setattr(container, name, item)
    elif isinstance(container, dict):
        container.clear()
        for key, item in zip(keys, items, strict=True):
            container[key] = item
    else:
        getattr(container, "__dict__", {}).clear()
        for name, item in zip(keys, items, strict=True):
            object.__setattr__(container, name, item)


def immutable_container(kind: type, items: Sequence[Any]) -> Any:
    return kind(*items) if kind is slice or hasattr(kind, "_fields") else kind(items)


def map_nested(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, tuple | list):
        return immutable_container(type(value), [map_nested(item, change) for item in value])
    if type(value) is dict:
        return {key: map_nested(item, change) for key, item in value.items()}
    return change(value)
