"""Converts frozen dataclasses to and from JSON values, checking every field against its declared type."""

from __future__ import annotations

import base64
import dataclasses
import functools
import re
import types
import typing
from typing import Any, Literal

from rockwise.base.errors import ArgumentError

_TAG = "record"
# For a field that is not written when it has its default, so that a reader which does not know it takes the record.
OMITTED = {"omitted": True}
_field_types = functools.cache(typing.get_type_hints)


def encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        pairs = ((field, getattr(value, field.name)) for field in dataclasses.fields(value) if field.init)
        fields = {field.name: encode(x) for field, x in pairs if not (field.metadata == OMITTED and x == field.default)}
        return {_TAG: type(value).__name__, **fields}
    if isinstance(value, tuple):
        return [encode(item) for item in value]
    return base64.b64encode(value).decode() if isinstance(value, bytes) else value


def record_name(data: Any) -> str | None:
    """The name of the dataclass that `data` was encoded from."""
    name = data.get(_TAG) if isinstance(data, dict) else None
    return name if isinstance(name, str) else None


def decode(kind: Any, data: Any, path: str) -> Any:
    """The value of type `kind` that `data` encodes. `path` names it in errors."""
    origin, parameters = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return data
    if origin in (types.UnionType, typing.Union):
        for member in parameters:
            if _resembles(member, data):
                return decode(member, data, path)
    elif not _resembles(kind, data):
        pass
    elif dataclasses.is_dataclass(kind):
        return _decode_record(kind, data, path)
    elif origin is tuple:
        kinds = [parameters[0]] * len(data) if parameters[-1] is ... else parameters
        if len(kinds) == len(data):
            return tuple(decode(kinds[index], item, f"{path}[{index}]") for index, item in enumerate(data))
    elif kind is bytes:
        try:
            return base64.b64decode(data, validate=True)
        except ValueError:
            raise ArgumentError(f"{path} is not base64") from None
    elif kind is str and not _is_unicode(data):
        raise ArgumentError(f"{path} is not Unicode text")
    else:
        return data
    raise ArgumentError(
        f"{path} is {data!r:.60}, where {getattr(kind, '__name__', kind) if not origin else kind} belongs"
    )


def _is_unicode(text: str) -> bool:
    """JSON can spell half of a surrogate pair, which MLIR and the drivers cannot be given."""
    return text.isascii() or not re.search("[\ud800-\udfff]", text)


def _resembles(kind: Any, data: Any) -> bool:
    """Whether `data` has the outer form of `kind`. Types are compared exactly, since True is an int."""
    if dataclasses.is_dataclass(kind):
        return record_name(data) == kind.__name__  # type: ignore[union-attr]
    if typing.get_origin(kind) is Literal:
        return any(type(data) is type(choice) and data == choice for choice in typing.get_args(kind))
    return type(data) is (list if typing.get_origin(kind) is tuple else str if kind is bytes else kind)


def _decode_record(kind: Any, data: dict[str, Any], path: str) -> Any:
    fields = {field.name: field for field in dataclasses.fields(kind) if field.init}
    if unknown := sorted(data.keys() - fields.keys() - {_TAG}):
        raise ArgumentError(f"{path} has the unknown field {unknown[0]!r}")
    for name, field in fields.items():
        if name not in data and field.default is dataclasses.MISSING:
            raise ArgumentError(f"{path} lacks the field {name!r}")
    hints = _field_types(kind)
    return kind(**{name: decode(hints[name], data[name], f"{path}.{name}") for name in fields if name in data})
