"""Values for other processes: as a pickle, and as a key that is the same in every process."""

from __future__ import annotations

import functools
import io
import operator
import pickle
import struct
import sys
import types
from typing import Any

from rockwise.base import cache

# The key of the cache covers our own sources. From these libraries come only containers, numbers and their types.
_LIBRARIES = ("rockwise", "builtins", "copyreg", "functools", "collections", "fractions", "numpy", "ml_dtypes")
_NOT_FOR_WORKERS = "rockwise.torch"


def dumps(value: object) -> bytes:
    """Without what cached properties have kept, since a kept hash is wrong in another process."""
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def fingerprint(value: object) -> str | None:
    """None if the value holds a closure, code from outside Rockwise, or an object that is equal only to itself.

    The bytes of a pickle would not do: they change with the order of a set, and with which equal parts are one object.
    Nor would equality, since 1 == 1.0 == True and 0.0 == -0.0, and yet they give different kernels.
    """
    try:
        return _Walk().key_of(value)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError):  # Each is how some object refuses.
        return None


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        has_kept = not isinstance(value, type) and any(_is_kept(value, name) for name in getattr(value, "__dict__", ()))
        return _reduced(value) if has_kept else NotImplemented


class _Walk:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[object, str]] = {}  # It keeps each value alive, so that no other gets its id.

    def key_of(self, value: Any) -> str:
        kind = type(value)
        if value is None or kind in (bool, int, str, bytes):
            return repr(value)
        if kind is float:
            return f"float {struct.pack('<d', value).hex()}"
        if id(value) not in self._seen:
            self._seen[id(value)] = value, cache.key_of(kind.__qualname__, *self._parts(value))
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> list[str]:
        kind = type(value)
        if kind in (tuple, list):
            return [self.key_of(item) for item in value]
        if kind in (set, frozenset):
            return sorted(map(self.key_of, value))
        if kind is dict:
            return [self.key_of(item) for pair in value.items() for item in pair]
        if isinstance(value, type | types.FunctionType):
            return _reference(value, value.__qualname__)
        if all(getattr(kind, name) is getattr(object, name) for name in ("__eq__", "__reduce__", "__reduce_ex__")):
            raise pickle.PicklingError(f"a {kind.__name__} is equal only to itself")
        if isinstance(reduced := _reduced(value), str):
            return _reference(value, reduced)
        make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        return [self.key_of(part) for part in (make, arguments, state, list(items or ()), list(pairs or ()))]


def _reduced(value: Any) -> Any:
    reduced = value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    if isinstance(reduced, str) or len(reduced) < 3 or type(reduced[2]) is not dict:
        return reduced
    state = {name: x for name, x in reduced[2].items() if not _is_kept(value, name)}
    return *reduced[:2], state or None, *reduced[3:]


def _is_kept(value: object, name: str) -> bool:
    return isinstance(getattr(type(value), name, None), functools.cached_property)


def _reference(value: Any, name: str) -> list[str]:
    module = value.__module__ or ""
    is_ours = module.partition(".")[0] in _LIBRARIES and not module.startswith(_NOT_FOR_WORKERS)
    if not is_ours or operator.attrgetter(name)(sys.modules.get(module)) is not value:
        raise pickle.PicklingError(f"another process cannot import {module}.{name}")
    return [module, name]
