"""Views and builders for the rock ops, both made from the dialect's definition.

op = rock.blockwise_load_tile(source, dest, padding=-1.0)
op.source, op.padding, op.cache   # A value, -1.0 and the default
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mlir import ir

from rockwise.ir.attributes import from_attribute, get_attribute, to_attribute
from rockwise.ir.context import dialect_source, plain_context
from rockwise.ir.indices import as_value
from rockwise.ir.op_count import count_op

SEGMENTS = "operandSegmentSizes"


@dataclass(frozen=True)
class Definition:
    name: str
    operands: dict[str, str]  # By name: "single", "optional" or "variadic".
    results: tuple[str, ...]
    regions: tuple[str, ...]
    required: tuple[str, ...]
    defaults: dict[str, Any]
    choices: dict[str, tuple[str, ...]]
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    stage: str
    is_pure: bool

    @property
    def has_segments(self) -> bool:
        return sum(kind != "single" for kind in self.operands.values()) > 1


@functools.cache
def definitions() -> dict[str, Definition]:
    """By full name, such as "rock.fill"."""
    with plain_context():
        module = ir.Module.parse(dialect_source())
        members = module.body.operations[0].regions[0].blocks[0]
        found = [_read_definition(op.operation) for op in members if op.operation.name == "irdl.operation"]
    return {definition.name: definition for definition in found}


def _read_definition(op: ir.Operation) -> Definition:
    parts = {part.operation.name: part.operation for block in op.regions[0] for part in block}

    def names(part: str, attribute: str = "names") -> tuple[str, ...]:
        return get_attribute(parts[part], attribute) if part in parts else ()

    kinds = str(names("irdl.operands", "variadicity")).partition("[")[2].rstrip("]>").replace(",", " ").split()
    optional = get_attribute(op, "rock.optional", {})
    choices = {name: value for name, value in optional.items() if isinstance(value, tuple) and value}
    return Definition(
        name=f"rock.{get_attribute(op, 'sym_name')}",
        operands=dict(zip(names("irdl.operands"), kinds, strict=True)),
        results=names("irdl.results"),
        regions=names("irdl.regions"),
        required=names("irdl.attributes", "attributeValueNames"),
        defaults=optional | {name: values[0] for name, values in choices.items()},
        choices=choices,
        reads=get_attribute(op, "rock.reads", ()),
        writes=get_attribute(op, "rock.writes", ()),
        stage=get_attribute(op, "rock.stage"),
        is_pure=get_attribute(op, "rock.pure", False),
    )


class RockOp:
    """A rock op, with its operands, attributes and regions as Python attributes.

    An absent optional operand is None, a variadic one is a list, and a region is its block. A name that Python
    reserves takes an underscore: `op.async_`.
    """

    def __init__(self, operation: ir.Operation) -> None:
        self.operation = operation.operation
        self.definition = definitions()[self.operation.name]

    @property
    def result(self) -> ir.Value:
        return self.operation.results[0]

    @functools.cached_property
    def _operands(self) -> dict[str, Any]:
        values, kinds = list(self.operation.operands), self.definition.operands
        if self.definition.has_segments:
            counts = get_attribute(self.operation, SEGMENTS)
        else:
            counts = [1 if kind == "single" else len(values) - len(kinds) + 1 for kind in kinds.values()]
        groups = {}
        for (name, kind), count in zip(kinds.items(), counts, strict=True):
            group, values = values[:count], values[count:]
            groups[name] = group if kind == "variadic" else next(iter(group), None)
        return groups

    def __getattr__(self, name: str) -> Any:
        name, definition = name.removesuffix("_"), self.definition
        if name in definition.operands:
            return self._operands[name]
        if name in definition.regions:
            return next(iter(self.operation.regions[definition.regions.index(name)]), None)
        if name in definition.required or name in definition.defaults:
            attributes = self.operation.attributes
            return from_attribute(attributes[name]) if name in attributes else definition.defaults[name]
        raise AttributeError(f"{definition.name} has no '{name}'")

    def options(self, *names: str) -> dict[str, Any]:
        """Some attributes, to hand on to another op."""
        return {name: getattr(self, name) for name in names}


class _Builders:
    def __getattr__(self, name: str) -> Callable[..., RockOp]:
        if (definition := definitions().get(f"rock.{name}")) is None:
            raise AttributeError(f"the rock dialect has no op '{name}'")
        return functools.partial(_build, definition)


rock = _Builders()


def _build(definition: Definition, *operands: Any, result: ir.Type | None = None, **named: Any) -> RockOp:
    count_op()
    given = dict(zip(definition.operands, operands, strict=False))
    given |= {name.removesuffix("_"): value for name, value in named.items()}
    groups = [_as_values(given.pop(name, None)) for name in definition.operands]
    attributes = {
        name: to_attribute(value)
        for name, value in given.items()
        if name in definition.required or not _is_same(value, definition.defaults[name])
    }
    if definition.has_segments:
        attributes[SEGMENTS] = ir.DenseI32ArrayAttr.get([len(group) for group in groups])
    values = [value for group in groups for value in group]
    results = [] if result is None else [result]
    return RockOp(ir.Operation.create(definition.name, results, values, attributes, regions=len(definition.regions)))


def _is_same(value: Any, default: Any) -> bool:
    return repr(value) == repr(default)  # Unlike ==, this tells -0.0 from 0.0.


def _as_values(operand: Any) -> list[ir.Value]:
    if operand is None:
        return []
    return [as_value(each) for each in operand] if isinstance(operand, Sequence) else [as_value(operand)]
