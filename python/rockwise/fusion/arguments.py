"""Takes nested arguments and results apart, and puts them together again."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from rockwise.errors import ArgumentError, UnsupportedError

ARRAY, INTEGER, FLOAT = "array", "int", "float"
MAX_ARRAYS = 4096


class Arguments:
    """A call's arrays and run-time numbers, in order. All the rest is in `structure`, which can be a key."""

    def __init__(self, positional: tuple[Any, ...], named: dict[str, Any], static: frozenset[int | str]) -> None:
        self.arrays: list[Any] = []
        self.numbers: list[int | float] = []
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
        if isinstance(value, np.generic) and not isinstance(value, str):
            return self._flatten(value.item(), is_static)
        if kind is not bool and isinstance(value, int | float) and not is_static:
            self.numbers.append(value)
            return FLOAT if isinstance(value, float) else INTEGER
        if isinstance(value, tuple | list):
            return kind, tuple([self._flatten(item, is_static) for item in value])
        if kind is dict:
            return kind, tuple([self._flatten(item, is_static) for item in value.values()]), tuple(value)
        if kind is slice:
            return kind, tuple([self._flatten(x, is_static) for x in (value.start, value.stop, value.step)])
        if not isinstance(value, Hashable):
            raise ArgumentError(f"a fused function cannot take a {kind.__name__}: it is no array, and cannot be hashed")
        return _Fixed(value)

    def rebuilt(self, array: Callable[[], Any], number: Callable[[], Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments again, with stand-ins for the arrays and the numbers."""

        def build(structure: Any) -> Any:
            if isinstance(structure, str):
                return array() if structure == ARRAY else number()
            if isinstance(structure, _Fixed):
                return structure.value
            return _container(structure[0], [build(item) for item in structure[1]], *structure[2:])

        values = [(name, build(structure)) for name, structure in self.structure]
        return [x for name, x in values if isinstance(name, int)], {
            name: x for name, x in values if isinstance(name, str)
        }


class _Fixed:
    """A static value. Unlike the value itself, it tells 1 from 1.0 and from True, and 0.0 from -0.0."""

    __slots__ = ("_key", "value")

    def __init__(self, value: Any) -> None:
        self.value, self._key = value, (type(value), repr(value) if isinstance(value, float) else value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Fixed) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def _container(kind: type, items: list[Any], keys: tuple[Any, ...] = ()) -> Any:
    if kind is dict:
        return dict(zip(keys, items, strict=True))
    return kind(*items) if kind is slice or hasattr(kind, "_fields") else kind(items)


def map_nested(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, tuple | list):
        return _container(type(value), [map_nested(item, change) for item in value])
    if type(value) is dict:
        return {key: map_nested(item, change) for key, item in value.items()}
    return change(value)
