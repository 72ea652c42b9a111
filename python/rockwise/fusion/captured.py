"""The plain constants that a function reads from its closure and its globals. A trace holds while they stay."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any

_PLAIN = (int, float, str, type(None))


def captured_constants(function: Callable[..., Any]) -> list[tuple[Callable[[], Any], Any]]:
    """Each with the way to read it again, and its value now."""
    function = getattr(function, "__func__", function)
    if not inspect.isfunction(function):
        return []
    names = _names_in(function.__code__) & function.__globals__.keys()
    readers: list[Callable[[], Any]] = [functools.partial(function.__globals__.get, name) for name in names]
    readers += [functools.partial(getattr, cell, "cell_contents") for cell in function.__closure__ or ()]
    found = []
    for read in readers:
        with contextlib.suppress(ValueError):  # A cell may have no value yet.
            if isinstance(value := read(), _PLAIN):
                found.append((read, value))
    return found


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))
