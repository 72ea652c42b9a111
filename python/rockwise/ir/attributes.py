"""Python values as MLIR attributes, and back."""

from __future__ import annotations

import functools
import json
from typing import Any

from mlir import ir

from rockwise.layout.maps import TransformMap
from rockwise.layout.notation import parse_map
from rockwise.layout.transforms import LayoutError

_MAP_PREFIX = "#rock.map<"


def to_attribute(value: Any) -> ir.Attribute:
    match value:
        case ir.Attribute():
            return value
        case True:
            return ir.UnitAttr.get()
        case int():
            return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
        case float():
            return ir.FloatAttr.get(ir.F64Type.get(), value)
        case str():
            return ir.StringAttr.get(value)
        case TransformMap():
            transforms = json.dumps([str(transform) for transform in value.transforms])
            return ir.Attribute.parse(f'{_MAP_PREFIX}"{value.signature()}", {transforms}>')
        case dict():
            return ir.DictAttr.get({name: to_attribute(item) for name, item in value.items() if item is not None})
        case [int(), *_] if all(isinstance(item, int) for item in value):
            return ir.DenseI64ArrayAttr.get(list(value))
    return ir.ArrayAttr.get([to_attribute(item) for item in value])


@functools.lru_cache(maxsize=512, typed=True)  # Few, since each keeps its context alive.
def from_attribute(attribute: ir.Attribute) -> Any:
    """Arrays become tuples. An attribute that has no Python form is returned as it is. Callers share each dict."""
    match attribute:
        case ir.UnitAttr():
            return True
        case ir.IntegerAttr() if getattr(attribute.type, "width", 64) > 64:
            return attribute  # Reading its value would abort the process.
        case ir.BoolAttr() | ir.IntegerAttr() | ir.FloatAttr() | ir.StringAttr():
            return attribute.value
        case ir.DenseI64ArrayAttr() | ir.DenseI32ArrayAttr():
            return tuple(attribute)
        case ir.ArrayAttr():
            return tuple(from_attribute(item) for item in attribute)
        case ir.DictAttr():
            return {item.name: from_attribute(item.attr) for item in (attribute[i] for i in range(len(attribute)))}
    text = str(attribute)
    return _parse_map_attribute(text) if text.startswith(_MAP_PREFIX) else attribute


def get_attribute(op: ir.Operation, name: str, default: Any = None) -> Any:
    attributes = op.attributes
    return from_attribute(attributes[name]) if name in attributes else default


def set_attributes(op: ir.Operation, values: dict[str, Any]) -> None:
    for name, value in values.items():
        op.attributes[name] = to_attribute(value)


@functools.lru_cache(maxsize=4096)
def _parse_map_attribute(text: str) -> TransformMap:
    # Python cannot read the parameters of an IRDL attribute, but their text is nearly always JSON.
    try:
        signature, transforms = json.loads(f"[{text.removeprefix(_MAP_PREFIX).removesuffix('>')}]")
    except ValueError:
        transforms = [None]
    if not all(isinstance(transform, str) for transform in transforms):
        raise LayoutError(f"a map holds a signature and an array of strings, all in plain ASCII, unlike {text}")
    return parse_map(signature, transforms)
