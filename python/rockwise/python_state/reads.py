"""The single steps of a snapshot: ways to read a value from its parent, and to compare it with an earlier one."""

from __future__ import annotations

import functools
import hashlib
import operator
import re
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, MappingView, Sequence, Set
from types import MethodType, ModuleType
from typing import Any

import numpy as np

from rockwise.python_state.tensor_values import is_tensor

_PLAIN = frozenset([int, float, complex, bool, str, bytes, range, type(None)])


def read_global(name: str, function: Any) -> Any:
    return function.__globals__[name]


def read_cell(place: int, function: Any) -> Any:
    return function.__closure__[place].cell_contents


def read_module(name: str, function: Any) -> Any:
    return sys.modules.get(name)


def read_own_attribute(name: str, owner: Any) -> Any:
    return owner.__dict__[name]


def read_stored_attribute(store: str, name: str, owner: Any) -> Any:
    return owner.__dict__[store][name]


def own_attributes(value: Any) -> Mapping[str, Any] | None:
    has_some = type(value).__dictoffset__ or isinstance(value, threading.local)
    return getattr(value, "__dict__", None) if has_some else None


def count_attributes(owner: Any) -> int:
    return len(owner.__dict__)


def lacks(names: frozenset[str], owner: Any) -> bool:
    return owner.__dict__.keys().isdisjoint(names)


def read_referent(holder: Any) -> Any:
    return holder() if isinstance(holder, weakref.ref) else holder.get(None)


def read_setting(getter: Any) -> Any:
    """One of PyTorch's. Those of autocast take the type of a device."""
    return [getter(x) for x in ("cpu", "cuda")] if re.search("autocast_(enabled|dtype)", getter.__name__) else getter()


def read_progress(iterator: Any) -> Any:
    """As much of it as shows without taking an item."""
    frame = getattr(iterator, "gi_frame", None)
    variables = frame and (frame.f_lasti, [repr(x) for x in frame.f_locals.values() if is_plain(x)])
    return operator.length_hint(iterator), repr(iterator), variables


def describe_array(array: Any) -> tuple[Any, ...]:
    return tuple([getattr(array, name, None) for name in ("shape", "dtype", "device", "requires_grad")])


def summarise_values(array: Any) -> Any:
    """It changes when they do. For a PyTorch tensor, `count_changes` sees the writes that this misses."""
    if is_tensor(array):
        return array._version, array.data_ptr()
    return hashlib.sha256(array.tobytes()).digest()  # Without that method, the function is traced at each call.


def read_member(base: weakref.ref[type], name: str, owner: Any) -> Any:
    return vars(base())[name]


def count_members(base: weakref.ref[type], owner: Any) -> int:
    return len(vars(base()))


def is_plain(value: Any) -> bool:
    return type(value) in _PLAIN or issubclass(type(value), np.generic)


def is_container(value: Any) -> bool:
    return issubclass(type(value), Mapping | MappingView | Sequence | Set) and not issubclass(type(value), str | bytes)


def items_of(container: Any) -> tuple[Any, ...]:
    return (*container.keys(), *container.values()) if isinstance(container, Mapping) else tuple(container)


def _is_same(old: Any, new: Any) -> bool:
    """It tells 1 from 1.0 and 0.0 from -0.0, and finds a NaN the same."""
    return old is new or (type(old) is type(new) and repr(old) == repr(new))


def are_same(old: tuple[Any, ...], new: tuple[Any, ...]) -> bool:
    return len(old) == len(new) and (all(map(operator.is_, old, new)) or all(map(_is_same, old, new)))


def has_length(length: int, items: tuple[Any, ...]) -> bool:
    return len(items) == length


def is_compared_by_identity(value: Any) -> bool:
    """The others are compared by their parts, since they are made anew all the time or cannot be held weakly."""
    kind = type(value)
    has_parts = is_container(value) or kind is MethodType or (kind.__dictoffset__ and not kind.__weakrefoffset__)
    return not has_parts


def matcher(value: Any) -> Callable[[Any], bool]:
    kind = type(value)
    if is_plain(value):
        return functools.partial(_is_same, value)
    if not is_compared_by_identity(value):
        return lambda new: type(new) is kind
    if not kind.__weakrefoffset__ or issubclass(kind, ModuleType):
        return functools.partial(operator.is_, value)
    reference = weakref.ref(value)
    return lambda new: new is not None and reference() is new
