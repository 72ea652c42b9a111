"""The names that code mentions. They are read off its instructions, and nothing is run."""

from __future__ import annotations

import collections
import dis
import functools
import inspect
import sys
from types import CodeType
from typing import Any, NamedTuple

OPAQUE_PACKAGES = frozenset(["rockwise", "mlir", "logging"])  # No result depends on the fields of their objects.
_LIBRARIES = OPAQUE_PACKAGES | sys.stdlib_module_names | {"cupy", "ml_dtypes", "numpy", "torch"}
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_REFLECTING = frozenset(["getattr", "attrgetter", "methodcaller", "vars", "globals", "__dict__", "asdict", "astuple"])
IS_NONE = "is None"


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def is_library(module: object) -> bool:
    """Whether the module of this name is one whose own globals are taken as fixed."""
    return package_of(module) in _LIBRARIES


def importable_name(wrapper: Any) -> str | None:
    """The name under which pickle would find this wrapper of a function, if there is one."""
    return wrapper.__qualname__ if global_named_like(wrapper) is wrapper else None


def global_named_like(wrapper: Any) -> Any:
    """What its module has under its name, if anything."""
    found = sys.modules.get(wrapper.__module__)
    for part in getattr(wrapper, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    return found


class Mentions(NamedTuple):
    globals: frozenset[str]
    variables: frozenset[str]
    attributes: frozenset[str]  # With the strings that could name one.
    imports: frozenset[str]
    # Each "name" or ".attribute", with the attribute that is then taken of it, `IS_NONE`, or None for any other use.
    uses: frozenset[tuple[str, str | None]]


@functools.lru_cache(maxsize=4096)
def mentions_in(code: CodeType) -> Mentions:
    """Nested functions count."""
    found: dict[str, set[Any]] = {field: set() for field in Mentions._fields}
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for instruction, following, after in zip(
        instructions, instructions[1:], [*instructions[2:], instructions[-1]], strict=False
    ):
        if kind := _kind_of(instruction.opname):
            is_pair = kind == "variables" and isinstance(instruction.argval, tuple)  # Some instructions load two.
            *others, name = instruction.argval if is_pair else [instruction.argval]
            if isinstance(name, str):
                found[kind].update([*others, name])
                found["uses"].update((other, None) for other in others)
                found["uses"].add(("." * (kind == "attributes") + name, _use_by(following, after)))
    for nested in (mentions_in(each) for each in code.co_consts if isinstance(each, CodeType)):
        for kind, names in nested._asdict().items():
            found[kind] |= names
    return Mentions(*map(frozenset, found.values()))


def _kind_of(operation: str) -> str | None:
    if operation in (*_ATTRIBUTE_LOADS, "STORE_ATTR", "LOAD_CONST"):
        return "attributes"
    if operation in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL"):
        return "globals"
    if operation == "IMPORT_NAME":
        return "imports"
    return "variables" if "LOAD_FAST" in operation or operation in ("LOAD_DEREF", "STORE_DEREF") else None


def _use_by(following: dis.Instruction, after: dis.Instruction) -> str | None:
    if following.opname in (*_ATTRIBUTE_LOADS, "STORE_ATTR"):
        return following.argval
    is_tested = following.opname.endswith("_NONE") or (after.opname == "IS_OP" and following.argrepr == "None")
    return IS_NONE if is_tested else None


class Names:
    """What all the functions that a walk has met mention."""

    def __init__(self, function: Any) -> None:
        self.globals, self.attributes, self.reflects = set[str](), set[str](), False
        self._uses: dict[str, set[str | None]] = collections.defaultdict(set)
        self._own_package = package_of(getattr(inspect.unwrap(function), "__module__", ""))

    @property
    def count(self) -> int:
        return len(self.attributes) + sum(map(len, self._uses.values())) + self.reflects

    def add(self, code: CodeType, *, is_installed: bool = False) -> None:
        """What an installed package does to all its objects alike says nothing of the user's."""
        mentions = mentions_in(code)
        self.attributes |= mentions.attributes
        for name, use in mentions.uses:
            self._uses[name].add(use)
        if not is_installed:
            self.globals |= mentions.globals
            self.reflects |= not _REFLECTING.isdisjoint(mentions.globals | mentions.attributes)

    def uses_of(self, name: str) -> set[str | None]:
        """A value that has no name in the code, such as an item of a list, may be used in any way."""
        return self._uses.get(name, {None})

    def is_installed(self, module: str) -> bool:
        """Whether it is of an installed package other than that of the traced function itself."""
        path = getattr(sys.modules.get(module), "__file__", None) or ""
        return ("site-packages" in path or "dist-packages" in path) and package_of(module) != self._own_package
