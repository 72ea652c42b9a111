"""Records the values that are reachable from some objects, and checks later that they are still the same.

The walk follows the names that the user's functions mention, and every item of a container. It records the way to each
value and holds other objects weakly, so a snapshot keeps no model alive.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import inspect
import io
import operator
import pickle
import random
import re
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from rockwise.python_state import reads
from rockwise.python_state.names import OPAQUE_PACKAGES, is_library, mentions_in, package_of
from rockwise.python_state.reads import (
    are_same,
    has_length,
    is_compared_by_identity,
    is_container,
    is_plain,
    items_of,
    matcher,
)

MAX_DEPTH = 24
_MAX_READS, _MAX_ARRAY_BYTES = 20_000, 1 << 16
_RANDOM_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
# Functions whose results depend on a clock, a generator or a setting that no walk can reach.
_IMPURE = re.compile(
    r"(time|secrets|uuid)\.\w+|os\.(getenv|urandom)|datetime\.(datetime|date)"
    r"|torch\.(rand\w*|normal|bernoulli|multinomial|(initial_)?seed|is_\w+_enabled|get_\w+)"
)
_WRAPPED = ("__func__", "__self__", "func", "args", "keywords", "fget")
_WRAPPERS = (MethodType, functools.partial, staticmethod, classmethod, property, functools.cached_property)
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_DESCRIBING = frozenset(["shape", "dtype", "ndim", "size", "device"])
_CONVERTING = frozenset(["item", "tolist", "numpy", "float", "int"])
_REFLECTING = frozenset(["getattr", "vars", "__dict__", "asdict", "astuple"])
_MISSING = object()


class _Read(NamedTuple):
    parent: int  # The number of the value that this one is read from.
    read: Callable[[Any], Any]
    matches: Callable[[Any], bool]
    label: str


class Snapshot:
    """`roots` are the objects to start from, by name. The caller holds them, and hands them to each check."""

    def __init__(self, roots: Mapping[str, Any], *, code: Any = None) -> None:
        """The attributes that `code` mentions are followed too, although no function of the roots has it."""
        names = _Names()
        if code is not None:
            names.add(code)
        while True:  # A function that is found late may name attributes of objects that were found early.
            known, walk = len(names.attributes), _Walk(roots, names)
            if len(names.attributes) == known:
                break
        self._reads, self._aliases = walk.reads, walk.aliases
        self.has_user_code, self.globals_mentioned = walk.has_user_code, frozenset(names.globals)
        self.unchecked = walk.unchecked  # The name of something that the code may read and that no check can cover.
        self._first_names = dict(zip(map(id, map(type, walk.values[::-1])), walk.labels[::-1], strict=True))

    def find_change(self, roots: Sequence[Any]) -> str | None:
        """The name of the first value that differs, if any does."""
        values, label = list(roots), ""
        try:
            for parent, read, matches, label in self._reads:
                if not matches(value := read(values[parent])):
                    return label
                values.append(value)
        except Exception:  # The way to it is gone.
            return label
        return next((label for first, second, label in self._aliases if values[first] is not values[second]), None)

    def name_of_first(self, *kinds: type) -> str | None:
        """Of a value that has one of these classes."""
        return next((self._first_names[id(kind)] for kind in kinds if id(kind) in self._first_names), None)

    def holds(self, roots: Sequence[Any]) -> bool:
        return not self.unchecked and not (self._reads and self.find_change(roots))


class _Names:
    def __init__(self) -> None:
        self.globals, self.attributes = set[str](), set[str]()
        self.taken_of: dict[str, set[str | None]] = collections.defaultdict(set)

    def add(self, code: Any) -> None:
        mentions = mentions_in(code)
        self.globals |= mentions.globals
        self.attributes |= mentions.attributes | (mentions.globals & (_REFLECTING | _CONVERTING))
        for name, attribute in mentions.pairs:
            self.taken_of[name].add(attribute)


class _Walk:
    """Breadth first, so that each object is met at its least depth."""

    def __init__(self, roots: Mapping[str, Any], names: _Names) -> None:
        self.values, self.labels, self._depths = list(roots.values()), list(roots), [0] * len(roots)
        self.reads, self.aliases = list[_Read](), list[tuple[int, int, str]]()
        self.has_user_code, self.unchecked, self._names = False, "", names
        self._pending, first_seen = collections.deque(range(len(roots))), dict[int, int]()
        while self._pending and len(self.reads) < _MAX_READS:
            number = self._pending.popleft()
            if (first := first_seen.setdefault(id(self.values[number]), number)) != number:
                if isinstance(self.values[number], ModuleType):  # Its other name may be followed by other attributes.
                    self._try_to_visit(number)
                elif not is_compared_by_identity(self.values[number]):
                    self.aliases.append((first, number, self.labels[number]))
            elif self._depths[number] < MAX_DEPTH:
                self._try_to_visit(number)
        if self._pending:
            self._give_up_on(self._pending[0])

    def _add(self, parent: int, read: Callable[[Any], Any], label: str, matches: Any = None) -> int:
        """With `matches`, the value is not followed."""
        value = read(self.values[parent])
        self.reads.append(_Read(parent, read, matches(value) if matches else matcher(value), label))
        self.values.append(value)
        self.labels.append(label)
        self._depths.append(self._depths[parent] + 1)
        if matches is None and not is_plain(value):
            self._pending.append(len(self.values) - 1)
        return len(self.values) - 1

    def _add_attribute(self, parent: int, name: str, read: Callable[[Any], Any] | None = None) -> None:
        self._add(parent, read or operator.attrgetter(name), f"{self.labels[parent]}.{name}")

    def _add_summary(self, parent: int, read: Callable[[Any], Any]) -> None:
        self._add(parent, read, self.labels[parent], lambda old: functools.partial(operator.eq, old))

    def _name_of(self, number: int) -> str:
        return "".join(self.labels[number].rpartition(".")[1:])

    def _taken_of(self, number: int) -> set[str | None]:
        """The attributes that follow the value's name in the code. None stands for any other use."""
        return self._names.taken_of.get(self._name_of(number), {None})

    def _give_up_on(self, number: int) -> None:
        self.unchecked = self.unchecked or self.labels[number]

    def _try_to_visit(self, number: int) -> None:
        try:
            self._visit(number)
        except Exception:  # A container or a proxy of the user's may refuse in any way, and the call must not fail.
            self._give_up_on(number)

    def _visit(self, number: int) -> None:
        value, kind = self.values[number], type(self.values[number])
        if is_plain(value):
            return
        if issubclass(kind, _WRAPPERS):
            for name in _WRAPPED:
                if hasattr(type(value), name) or name in getattr(value, "__dict__", ()):
                    self._add_attribute(number, name)
        elif kind is FunctionType:
            self._visit_function(number, value)
        elif inspect.getattr_static(value, "__wrapped__", None) is not None:
            self._add_attribute(number, "__wrapped__")
        elif issubclass(kind, ModuleType):
            self._visit_module(number, value)
        elif issubclass(kind, type):
            self._visit_class(number, value, _CONSTRUCTORS)
        elif hasattr(kind, "__dlpack__"):
            self._visit_array(number, value)
        elif package_of(kind.__module__) not in OPAQUE_PACKAGES and not issubclass(kind, io.IOBase):
            self._visit_object(number, value)
        if callable(value) and _is_impure(value):
            self._give_up_on(number)

    def _visit_function(self, number: int, function: FunctionType) -> None:
        if "__wrapped__" in vars(function):
            self._add_attribute(number, "__wrapped__")
        if is_library(function.__globals__.get("__name__")):
            return
        self.has_user_code, code = True, function.__code__
        self._names.add(code)
        self._add_attribute(number, "__code__")
        mentions = mentions_in(code)
        for name in sorted(mentions.globals & function.__globals__.keys()):
            self._add(number, functools.partial(reads.read_global, name), name)
        for place, name in enumerate(code.co_freevars):
            if name in mentions.variables:
                with contextlib.suppress(ValueError):  # A cell may have no value yet.
                    self._add(number, functools.partial(reads.read_cell, place), name)
        for name in sorted(mentions.imports):
            self._add(number, functools.partial(reads.read_module, name), name)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._add_attribute(number, name)
        self._add_own_attributes(number, vars(function))

    def _visit_module(self, number: int, module: ModuleType) -> None:
        if not is_library(module.__name__):
            self._add_own_attributes(number, vars(module))
        elif package_of(module.__name__) not in OPAQUE_PACKAGES:  # It has so many names that only exact mentions count.
            for name in sorted(filter(None, self._taken_of(number))):
                if hasattr(module, name):
                    self._add_attribute(number, name)

    def _add_own_attributes(self, number: int, own: Mapping[str, Any]) -> None:
        takes_all = not _REFLECTING.isdisjoint(self._names.attributes)
        for name in sorted(x for x in own if x in self._names.attributes or (takes_all and x[:1] != "_")):
            self._add_attribute(number, name, functools.partial(reads.read_own_attribute, name))

    def _visit_class(self, number: int, kind: type, called: Sequence[str]) -> None:
        """`called` are the methods that Python may call although the code does not name them."""
        for base in kind.__mro__[:-1]:
            members, is_the_users = vars(base), not is_library(base.__module__)
            if package_of(base.__module__) in OPAQUE_PACKAGES:
                continue
            if is_the_users:
                self._add_summary(number, functools.partial(reads.count_members, weakref.ref(base)))
            for name in sorted(members.keys() & {*self._names.attributes, *called}):
                member = members[name]
                if is_the_users or is_plain(member):
                    self._add_attribute(number, name, functools.partial(reads.read_member, weakref.ref(base), name))
                elif name[0] != "_" and (code := getattr(getattr(member, "fget", member), "__code__", None)):
                    # A library's method, such as a scheduler's `get_last_lr`, may read the object's own fields.
                    self._names.attributes |= {x for x in mentions_in(code).attributes if not hasattr(kind, x)}

    def _visit_object(self, number: int, value: Any) -> None:
        kind = type(value)
        if isinstance(value, _RANDOM_GENERATORS) and kind is not random.SystemRandom:
            return self._add_summary(number, pickle.dumps)
        if isinstance(getattr(value, "__self__", None) if inspect.isbuiltin(value) else None, Iterator | Mapping):
            return self._add_attribute(number, "__self__")
        if isinstance(value, Iterator | random.SystemRandom):
            self._give_up_on(number)
            return self._add_summary(number, lambda x: (operator.length_hint(x), repr(x)))
        if isinstance(value, contextvars.ContextVar):
            self._add(number, lambda x: x.get(_MISSING), self.labels[number])
        if isinstance(value, weakref.ref):
            self._add(number, operator.call, self.labels[number])
        if is_container(value):
            self._visit_container(number, value)
        if (own := _own_attributes(value)) is not None:
            self._add_summary(number, lambda x: len(x.__dict__))
            self._add_own_attributes(number, own)
            if "_modules" in own and hasattr(kind, "__iter__"):  # A list of PyTorch's layers.
                self._add_attribute(number, "_modules")
        if kind.__module__ != "builtins":
            self._visit_class(number, kind, self._special_methods(number, kind))
            self._add_other_attributes(number, value)

    def _special_methods(self, number: int, kind: type) -> list[str]:
        methods = [x for base in kind.__mro__ for x, y in vars(base).items() if x[:2] == "__" and callable(y)]
        # The `self` of a fused method is not called, and its `forward` reads much that the method does not.
        is_called = self._name_of(number) not in ("self", ".__self__") and None in self._taken_of(number)
        unused = {*_CONSTRUCTORS, "__repr__", "__setstate__", *([] if is_called else ["__call__"])}
        return [name for name in methods if name not in unused] + ["forward"] * is_called

    def _add_other_attributes(self, number: int, value: Any) -> None:
        """Those in slots, and the layers and arrays of a PyTorch module. No code of the object's own is run."""
        own = _own_attributes(value) or {}
        stores = [own[x] for x in ("_modules", "_parameters", "_buffers") if isinstance(own.get(x), dict)]
        for name in sorted(x for x in self._names.attributes if x[:2] != "__"):
            is_slot = isinstance(getattr(type(value), name, None), MemberDescriptorType)
            if (is_slot or any(name in store for store in stores)) and hasattr(value, name):
                self._add_attribute(number, name)

    def _visit_container(self, number: int, container: Any) -> None:
        label, items = self.labels[number], items_of(container)
        if all(map(is_plain, items)):
            self._add(number, items_of, label, lambda old: functools.partial(are_same, old))
            return
        flat = self._add(number, items_of, label, lambda old: functools.partial(has_length, len(old)))
        keys = [*items[: len(items) // 2]] * 2 if isinstance(container, Mapping) else range(len(items))
        for place, key in enumerate(keys):
            self._add(flat, operator.itemgetter(place), f"{label}[{key if is_plain(key) else ...!r}]")

    def _visit_array(self, number: int, array: Any) -> None:
        """An array cannot be an operand unless it is an argument, but the code may take numbers from it."""
        self._add_summary(number, lambda x: (getattr(x, "shape", None), getattr(x, "dtype", None)))
        if self._taken_of(number) <= _DESCRIBING:
            return
        may_give_numbers = {*getattr(array, "shape", ())} <= {1} or _CONVERTING & self._names.attributes
        if isinstance(array, np.ndarray) and array.nbytes <= _MAX_ARRAY_BYTES:
            self._add_summary(number, np.ndarray.tobytes)
        elif isinstance(array, np.ndarray) or may_give_numbers:
            self._give_up_on(number)


def _own_attributes(value: Any) -> Mapping[str, Any] | None:
    return getattr(value, "__dict__", None) if type(value).__dictoffset__ else None


def _is_impure(function: Any) -> bool:
    owner = getattr(function, "__self__", None) if inspect.isbuiltin(function) else None
    if isinstance(owner, _RANDOM_GENERATORS):
        return True
    name = getattr(function, "__name__", "") if inspect.isroutine(function) or inspect.isclass(function) else ""
    return bool(name and _IMPURE.fullmatch(f"{package_of(getattr(function, '__module__', ''))}.{name}"))
