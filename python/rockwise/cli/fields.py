"""Reads `key=value` text as the fields of a dataclass: the options of a pass, or a kernel's config."""

from __future__ import annotations

import dataclasses
import re
import types
import typing
from typing import Any, Literal

from rockwise.base.errors import ArgumentError

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def parse_fields(record: Any, text: str, owner: str) -> dict[str, Any]:
    """The fields that `text` sets, each of its declared type. Errors call the record `owner`.

    Commas or spaces separate the settings. A bare key turns a flag on, and `x` separates the items of a tuple.
    """
    hints = typing.get_type_hints(record)
    names = [field.name for field in dataclasses.fields(record) if field.init]
    fields: dict[str, Any] = {}
    for setting in re.findall(r"[^,\s]+", re.sub(r"\s*=\s*", "=", text)):
        key, has_value, spelling = setting.partition("=")
        name = key.replace("-", "_")
        if name not in names:
            known = f"its options are {' '.join(names)}" if names else "it has none"
            raise ArgumentError(f"{owner} has no option '{key}'; {known}")
        if name in fields:
            raise ArgumentError(f"{owner} is given '{key}' twice")
        try:
            fields[name] = _convert(hints[name], spelling if has_value else "true")
        except ValueError:
            raise ArgumentError(f"'{key}' of {owner} takes {_describe(hints[name])}, not '{spelling}'") from None
    return fields


def format_fields(record: Any) -> str:
    """All the fields of a dataclass, as `parse_fields` reads them."""
    return ",".join(f"{x.name}={spelled(getattr(record, x.name))}" for x in dataclasses.fields(record) if x.init)


def spelled(value: object) -> str:
    if isinstance(value, tuple | list):
        return "x".join(map(spelled, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _convert(kind: Any, text: str) -> Any:
    origin, parameters = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        for member in sorted(parameters, key=lambda member: member is str):  # Any text would do as a str.
            try:
                return _convert(member, text)
            except ValueError:
                continue
    elif origin is Literal:
        for choice in parameters:
            if spelled(choice) == text:
                return choice
    elif origin is tuple:
        items = text.split("x")
        kinds = [parameters[0]] * len(items) if parameters[-1] is ... else parameters
        return tuple(_convert(*pair) for pair in zip(kinds, items, strict=True))
    elif kind is bool and text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    elif kind is types.NoneType and text.lower() == "none":
        return None
    elif kind in (int, float, str):
        return kind(text)
    raise ValueError(text)


def _describe(kind: Any) -> str:
    origin, parameters = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return " or ".join(map(_describe, parameters))
    if origin is Literal:
        return " or ".join(map(spelled, parameters))
    if origin is tuple:
        return "values joined by x, as in 2x4"
    return {bool: "true or false", int: "an integer", float: "a number", types.NoneType: "none"}.get(kind, "a name")
