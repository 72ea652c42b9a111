"""The names that code mentions. They are read off its instructions, and nothing is run."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from types import CodeType
from typing import Any, NamedTuple

OPAQUE_PACKAGES = frozenset(["rockwise", "mlir", "logging"])  # No result depends on the fields of their objects.
_LIBRARIES = OPAQUE_PACKAGES | sys.stdlib_module_names | {"cupy", "ml_dtypes", "numpy", "torch"}
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def is_library(module: object) -> bool:
    """Whether the module of this name is one whose own globals are taken as fixed."""
    return package_of(module) in _LIBRARIES


def importable_name(wrapper: Any) -> str | None:
    """The name under which pickle would find this wrapper of a function, if there is one."""
    found, name = sys.modules.get(wrapper.__module__), getattr(wrapper, "__qualname__", "")
    for part in name.split("."):
        found = getattr(found, part, None)
    return name if found is wrapper else None


class Mentions(NamedTuple):
    globals: frozenset[str]
    variables: frozenset[str]
    attributes: frozenset[str]  # With the strings that could name one.
    imports: frozenset[str]
    pairs: frozenset[tuple[str, str | None]]  # Each "name" or ".attribute", with the attribute after it or None.


@functools.lru_cache(maxsize=4096)
def mentions_in(code: CodeType) -> Mentions:
    """Nested functions count. A list that is only appended to is not read, so such a mention does not."""
    found = Mentions(*(set() for _ in Mentions._fields))._asdict()  # type: ignore[arg-type]
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for instruction, following in itertools.pairwise(instructions):
        names_two = "FAST" in instruction.opname and isinstance(instruction.argval, tuple)
        name = instruction.argval[-1] if names_two else instruction.argval
        taken = following.argval if following.opname in _ATTRIBUTE_LOADS else None
        if isinstance(name, str) and (kind := _kind_of(instruction.opname)) and taken != "append":
            found[kind].add(name)
            found["pairs"].add(("." * (kind == "attributes") + name, taken))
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
