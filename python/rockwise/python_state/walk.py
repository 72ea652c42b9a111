"""Finds the values that code may read: those that its functions name, and every item of a container."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import inspect
import io
import operator
import os
import pickle
import random
import re
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from rockwise.python_state import reads
from rockwise.python_state.names import IS_NONE, OPAQUE_PACKAGES, Names, is_library, mentions_in, package_of
from rockwise.python_state.reads import is_container, is_plain, items_of
from rockwise.python_state.tensor_values import count_changes, is_tensor

MAX_DEPTH = 24
_MAX_INSTALLED_DEPTH = 2  # Of calls within an installed package. Deeper, a walk would take in the whole package.
_MAX_READS, _MAX_ITEMS = 5000, 1000
_RANDOM_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_IMPURE = re.compile(r"(time|secrets|uuid)\.\w+|posix\.urandom|_?io\.open|datetime\.date(time)?|numpy\.default_rng")
_SETTINGS = re.compile(r"torch\.(is_\w+_enabled|get_(default|autocast|float32)_\w+|initial_seed)")
_PARTIALS = (functools.partial, functools.partialmethod, functools.cached_property)
_WRAPPERS = (MethodType, staticmethod, classmethod, property, *_PARTIALS)
_WRAPPED = ("__func__", "__self__", "func", "args", "keywords", "fget")
_CONSTRUCTORS = {"__new__", "__init__", "__post_init__"}
_CALLED = {"__call__", "forward"}
_LOOKUPS = {"__getattr__", "__getattribute__", "__getitem__"}
_NEVER_RUN = {"__repr__", "__setstate__", "__getstate__", "__del__", "__init_subclass__"}
_DESCRIBING = {"shape", "dtype", "ndim", "size", "device", "requires_grad", "numel", "dim", "is_cuda", IS_NONE}
MODULE_STORES = ("_modules", "_parameters", "_buffers")  # Where a PyTorch module keeps some of its attributes.
_MODULE_METHODS = re.compile(r"(named_|get_sub|get_)?(children|modules?|parameters?|buffers?)")


class Root(NamedTuple):
    value: Any
    label: str  # For messages.
    name: str = ""  # What the code calls it, if that is known.


class Read(NamedTuple):
    parent: int  # The number of the value that this one is read from.
    read: Callable[[Any], Any]
    matches: Callable[[Any], bool]
    label: str


class _Found(NamedTuple):
    number: int
    value: Any
    label: str
    name: str
    depth: int = 0
    installed_depth: int = 0
    is_incidental: bool = False  # It lies under a key that the code does not mention, beside one that it does.


class Walk:
    """Breadth first, so that each object is met at its least depth. No code of the objects' own is run."""

    def __init__(self, roots: Sequence[Root], names: Names) -> None:
        self.found = [_Found(number, *root) for number, root in enumerate(roots)]
        self.reads, self.aliases, self.iterators = list[Read](), list[tuple[int, int, str]](), list[str]()
        self.has_user_code, self.unchecked, self._names = False, "", names
        self._pending, first_seen = collections.deque(self.found), dict[Any, int]()
        while self._pending and len(self.reads) < _MAX_READS:
            found = self._pending.popleft()
            # Under another name, the code may use the same object in another way.
            key = id(found.value), frozenset(self._uses(found)), found.is_incidental
            if (first := first_seen.setdefault(key, found.number)) != found.number:
                if not reads.is_compared_by_identity(found.value):
                    self.aliases.append((first, found.number, found.label))
            elif found.depth < MAX_DEPTH:
                try:
                    self._visit(found)
                except Exception:  # A container or a proxy of the user's may refuse in any way.
                    self._give_up_on(found)
        if self._pending:
            self._give_up_on(self._pending[0])

    def _uses(self, found: _Found) -> set[str | None]:
        return self._names.uses_of(found.name)

    def _give_up_on(self, found: _Found) -> None:
        self.unchecked = self.unchecked or found.label

    def _add(self, parent: _Found, read: Callable[[Any], Any], label: str, name: str = "", **changes: Any) -> None:
        """A value that is followed in its turn."""
        value = read(parent.value)
        found = self._record(parent, read, value, reads.matcher(value), label)
        if not is_plain(value):
            self._pending.append(found._replace(name=name, **changes))

    def _add_attribute(self, parent: _Found, name: str, read: Callable[[Any], Any] | None = None) -> None:
        called = "self" if name == "__self__" else f".{name}"
        self._add(parent, read or operator.attrgetter(name), f"{parent.label}.{name}", called, is_incidental=False)

    def _add_summary(self, parent: _Found, read: Callable[[Any], Any], matches: Any = operator.eq) -> _Found:
        value = read(parent.value)
        return self._record(parent, read, value, functools.partial(matches, value), parent.label)

    def _record(self, parent: _Found, read: Any, value: Any, matches: Callable[[Any], bool], label: str) -> _Found:
        self.reads.append(Read(parent.number, read, matches, label))
        self.found.append(parent._replace(number=len(self.found), value=value, label=label, depth=parent.depth + 1))
        return self.found[-1]

    def _visit(self, found: _Found) -> None:
        value, kind = found.value, type(found.value)
        if is_plain(value):
            return
        if issubclass(kind, _WRAPPERS):
            for name in _WRAPPED:
                if hasattr(kind, name) or name in getattr(value, "__dict__", ()):
                    self._add_attribute(found, name)
        elif issubclass(kind, ModuleType):
            self._visit_module(found)
        elif issubclass(kind, type):
            self._visit_class(found, value, is_constructed=None in self._uses(found))
            if not is_library(kind.__module__):  # A metaclass of the user's.
                self._visit_class(found, kind)
        elif kind in (operator.attrgetter, operator.methodcaller):
            self._names.reflects = True
        elif hasattr(kind, "__dlpack__"):
            self._visit_array(found)
        else:
            if "__wrapped__" in (reads.own_attributes(value) or ()):
                self._add_attribute(found, "__wrapped__")
            if kind is FunctionType:
                self._visit_function(found)
            elif package_of(kind.__module__) not in OPAQUE_PACKAGES and not issubclass(kind, io.IOBase):
                self._visit_object(found)
        if (inspect.isroutine(value) or issubclass(kind, type)) and not found.installed_depth:
            self._visit_library_function(found)

    def _visit_library_function(self, found: _Found) -> None:
        name = f"{package_of(getattr(found.value, '__module__', ''))}.{getattr(found.value, '__name__', '')}"
        if _IMPURE.fullmatch(name):
            self._give_up_on(found)
        elif _SETTINGS.fullmatch(name):
            self._add_summary(found, reads.read_setting)
        elif name == "os.getenv":
            self._add_summary(found, lambda _: os.environ.copy())

    def _visit_function(self, found: _Found) -> None:
        function, module = found.value, found.value.__globals__.get("__name__")
        if is_library(module):
            if "registry" in vars(function):  # Of `functools.singledispatch`.
                self._add_attribute(found, "registry")
            return
        is_installed, code = self._names.is_installed(module), function.__code__
        found = found._replace(installed_depth=found.installed_depth + 1 if is_installed else 0, is_incidental=False)
        if found.installed_depth > _MAX_INSTALLED_DEPTH:
            return
        self.has_user_code, mentions = True, mentions_in(code)
        self._names.add(code, is_installed=is_installed)
        self._add_attribute(found, "__code__")
        if not is_installed and (mentions.globals - function.__globals__.keys()) & {"open", "input"}:
            self.unchecked = self.unchecked or "a file"
        named = mentions.globals | mentions.attributes if "globals" in mentions.globals else mentions.globals
        for name in sorted(named & function.__globals__.keys()):
            self._add(found, functools.partial(reads.read_global, name), name, name)
        for place, name in enumerate(code.co_freevars):
            if name in mentions.variables:
                with contextlib.suppress(ValueError):  # A cell may have no value yet.
                    self._add(found, functools.partial(reads.read_cell, place), name, name)
        for name in sorted(mentions.imports):
            self._add(found, functools.partial(reads.read_module, name), name, name)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._add_attribute(found, name)
        for name in sorted(vars(function).keys() & self._names.attributes):
            self._add_attribute(found, name)

    def _visit_module(self, found: _Found) -> None:
        module = found.value
        if not (is_library(module.__name__) or self._names.is_installed(module.__name__)):
            self._add_own_attributes(found, vars(module), takes_all=False)
        elif package_of(module.__name__) not in OPAQUE_PACKAGES and not found.installed_depth:
            for name in sorted(filter(None, self._uses(found))):  # It has so many names that only exact mentions count.
                if hasattr(module, name):
                    self._add_attribute(found, name)

    def _add_own_attributes(self, found: _Found, own: Mapping[str, Any], *, takes_all: bool) -> None:
        is_module = "_modules" in own  # One of PyTorch's, whose private attributes are its bookkeeping.
        others = {x for x in own if not x.startswith("_" if is_module else "__")} if takes_all else ()
        for name in sorted(own.keys() & self._names.attributes | {*others}):
            self._add_attribute(found, name, functools.partial(reads.read_own_attribute, name))
        # An attribute that is set later must show. A cached property that is first read is no change.
        absent = [x for x in self._names.attributes - own.keys() if not _is_cached_property(type(found.value), x)]
        summary = reads.count_attributes if takes_all else functools.partial(reads.lacks, frozenset(absent))
        self._add_summary(found, summary)

    def _visit_class(self, found: _Found, kind: type, *, is_constructed: bool = False) -> None:
        """Python calls some methods although the code does not name them."""
        is_called = None in self._uses(found)
        for base in kind.__mro__[:-1]:
            members, reference = vars(base), weakref.ref(base)
            if package_of(base.__module__) in OPAQUE_PACKAGES:
                continue
            if is_library(base.__module__):
                self._visit_library_class(found, base, kind)
                continue
            if self._names.is_installed(base.__module__):
                if found.installed_depth and found.value is kind:
                    continue
                implicit = _LOOKUPS | (_CALLED if is_called else set())
            else:
                self._add_summary(found, functools.partial(reads.count_members, reference))
                special = {name for name, member in members.items() if callable(member) and name[:2] == "__"}
                implicit = special - _NEVER_RUN - _CONSTRUCTORS - _CALLED
                implicit |= (_CALLED if is_called else set()) | (_CONSTRUCTORS if is_constructed else set())
                implicit |= {x for x in members if x[:2] != "__" and self._names.reflects}
            for name in sorted(members.keys() & (self._names.attributes | implicit)):
                self._add_attribute(found, name, functools.partial(reads.read_member, reference, name))

    def _visit_library_class(self, found: _Found, base: type, kind: type) -> None:
        for name in sorted(vars(base).keys() & self._names.attributes):
            if is_plain(member := vars(base)[name]):
                self._add_attribute(found, name, functools.partial(reads.read_member, weakref.ref(base), name))
            elif name[0] != "_" and (code := getattr(getattr(member, "fget", member), "__code__", None)):
                # A method, such as a scheduler's `get_last_lr`, may read the object's own fields.
                self._names.attributes |= {x for x in mentions_in(code).attributes if not hasattr(kind, x)}

    def _visit_object(self, found: _Found) -> None:
        value, kind = found.value, type(found.value)
        if kind in (list, collections.deque) and self._uses(found) == {"append"}:  # It is written, but never read.
            return
        if isinstance(value, _RANDOM_GENERATORS):
            self._add_summary(found, pickle.dumps)
        elif isinstance(value, Iterator):
            self._visit_iterator(found)
        elif inspect.isbuiltin(value) and not isinstance(value.__self__, ModuleType | None):
            if value.__name__ != "append":
                self._add(found, operator.attrgetter("__self__"), found.label)
        elif isinstance(value, contextvars.ContextVar | weakref.ref):
            self._add(found, reads.read_referent, found.label, found.name)
        elif is_container(value):
            self._visit_container(found)
            if isinstance(value, collections.defaultdict):
                self._add_attribute(found, "default_factory")
        if (own := reads.own_attributes(value)) is not None:
            self._add_own_attributes(found, own, takes_all=self._names.reflects)
            if "_modules" in own:
                self._visit_pytorch_module(found, own)
        if kind.__module__ != "builtins":
            self._visit_class(found, kind)
            for name in sorted(x for x in self._names.attributes if x[:2] != "__"):
                if isinstance(getattr(kind, name, None), MemberDescriptorType) and hasattr(value, name):
                    self._add_attribute(found, name)

    def _visit_pytorch_module(self, found: _Found, own: Mapping[str, Any]) -> None:
        for store in MODULE_STORES:
            for name in sorted(own.get(store, {}).keys() & self._names.attributes):
                self._add_attribute(found, name, functools.partial(reads.read_stored_attribute, store, name))
        lists_its_parts = any(_MODULE_METHODS.fullmatch(x or "") for x in self._uses(found)) or self._names.reflects
        whole = list(MODULE_STORES if lists_its_parts else ["_modules"] * hasattr(type(found.value), "__iter__"))
        for name in whole + ["_forward_pre_hooks", "_forward_hooks"] * (None in self._uses(found)):
            if name in own:  # The values of parameters count only where the code names them.
                self._add(found, functools.partial(reads.read_own_attribute, name), found.label, is_incidental=True)

    def _visit_iterator(self, found: _Found) -> None:
        if not getattr(found.value, "gi_running", False):
            self._give_up_on(found)
            self.iterators.append(found.label)
            self._add_summary(found, reads.read_progress)

    def _visit_container(self, found: _Found) -> None:
        if all(map(is_plain, items := items_of(found.value))):
            self._add_summary(found, items_of, reads.are_same)
            return
        if len(items) > _MAX_ITEMS:
            self._give_up_on(found)
            return
        flat = self._record(found, items_of, items, functools.partial(reads.has_length, len(items)), found.label)
        keys = [*items[: len(items) // 2]] * 2 if isinstance(found.value, Mapping) else range(len(items))
        named = {key for key in keys if type(key) is str and key in self._names.attributes}
        for place, key in enumerate(keys):
            is_incidental = key not in named if named and type(key) is str else found.is_incidental
            label = f"{found.label}[{key if is_plain(key) else ...!r}]"
            self._add(flat, operator.itemgetter(place), label, is_incidental=is_incidental)

    def _visit_array(self, found: _Found) -> None:
        """An array cannot be an operand unless it is an argument, but the code may take numbers from it."""
        self._add_summary(found, reads.describe_array)
        if self._uses(found) <= _DESCRIBING:
            return
        if not (found.is_incidental and is_tensor(found.value)):  # For a tensor, the next check sees what was read.
            self._add_summary(found, reads.summarise_values)
        self._add_summary(found, count_changes)
        for name in sorted(self._names.attributes & (reads.own_attributes(found.value) or {}).keys()):
            self._add_attribute(found, name, functools.partial(reads.read_own_attribute, name))
        if "grad" in self._names.attributes and getattr(found.value, "is_leaf", False):
            self._add(found, operator.attrgetter("grad"), f"{found.label}.grad", ".grad")


def _is_cached_property(kind: type, name: str) -> bool:
    return isinstance(getattr(kind, name, None), functools.cached_property)
