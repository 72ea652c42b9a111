"""A module's signature and launch description, which its attributes hold.

rock.signature    the operands, as the caller passes them
rock.guards       formulas that must hold for this code to be right
rock.workspaces   global scratch memory
rock.grid, rock.cluster, rock.shared_bytes   on each function; the functions launch in order
"""

from __future__ import annotations

import dataclasses
from typing import Any

from mlir import ir

from rockwise.abi.description import (
    Argument,
    Formula,
    Integer,
    Launch,
    LaunchDescription,
    Operand,
    Pointer,
    TensorMap,
    Workspace,
)
from rockwise.abi.formulas import MAX_FORMULA_LENGTH
from rockwise.ir.attributes import get_attribute, set_attributes, to_attribute
from rockwise.ir.facts import constant_of
from rockwise.ir.kernel_function import MEANING, KernelFunction
from rockwise.ir.structure import defining_op, fail, owner_of
from rockwise.ir.types import GLOBAL, dtype_of, shape_of, space_of
from rockwise.layout import expr
from rockwise.layout.expr import Index

FORMAT_VERSION = 1
_UNBOUNDED = (-float("inf"), float("inf"))
_FORMULAS = {
    "arith.addi": "({} + {})",
    "arith.subi": "({} - {})",
    "arith.muli": "({} * {})",
    "arith.divui": "({} // {})",
    "arith.remui": "({} % {})",
    "arith.minsi": "min({}, {})",
    "arith.maxsi": "max({}, {})",
}


def record_fields(record: Any) -> dict[str, Any]:
    """A dataclass as a dictionary attribute wants it, without the fields that have their defaults."""
    values = ((field, getattr(record, field.name)) for field in dataclasses.fields(record))
    return {field.name: value for field, value in values if value != field.default}


def signature_of(module: ir.Operation) -> tuple[Operand, ...]:
    return tuple(Operand(**fields) for fields in get_attribute(module, "rock.signature", ()))


def workspaces_of(module: ir.Operation) -> tuple[Workspace, ...]:
    return tuple(Workspace(**fields) for fields in get_attribute(module, "rock.workspaces", ()))


def describe(module: ir.Operation) -> LaunchDescription:
    return LaunchDescription(tuple(map(_launch, KernelFunction.all_in(module))), workspaces_of(module))


def _launch(kernel: KernelFunction) -> Launch:
    pairs = zip(kernel.parameters, kernel.meanings(), strict=True)
    return Launch(
        entry=kernel.name,
        grid=get_attribute(kernel.op, "rock.grid"),
        block=kernel.block,
        arguments=tuple(_argument(kernel, parameter, meaning) for parameter, meaning in pairs),
        cluster=kernel.cluster,
        shared_bytes=get_attribute(kernel.op, "rock.shared_bytes", 0),
        starts_early=kernel.starts_early,
    )


def _argument(kernel: KernelFunction, parameter: ir.Value, meaning: dict[str, Any]) -> Argument:
    if "array" in meaning:
        return Pointer(meaning["array"], meaning.get("offset", "0"))
    if "tensor_map" in meaning:
        return TensorMap(**meaning["tensor_map"])
    bits: Any = kernel.index_bits if isinstance(parameter.type, ir.IndexType) else parameter.type.width
    return Integer(meaning["value"], bits)


def describe_plain_kernel(module: ir.Operation) -> None:
    """Gives a module that has no signature the one that its static memref arguments imply."""
    if "rock.signature" in module.attributes:
        return
    kernels = KernelFunction.all_in(module)
    if len(kernels) != 1:
        fail(module, f"has no 'rock.signature', so it must hold one kernel gpu.func, not {len(kernels)}")
    (kernel,) = kernels
    if (grid := get_attribute(kernel.op, "known_grid_size")) is None:
        fail(kernel.op, "needs a 'known_grid_size'")
    operands, meanings = [], []
    for position, parameter in enumerate(kernel.parameters):
        type_, name = parameter.type, f"arg{position}"
        is_plain = isinstance(type_, ir.MemRefType) and type_.has_static_shape and space_of(type_) == GLOBAL
        if not is_plain or str(type_.layout) != str(ir.MemRefType.get(type_.shape, type_.element_type).layout):
            fail(kernel.op, f"argument {position} is {type_}, but must be a static row-major memref in global memory")
        operands.append(Operand(name, dtype_of(type_).name, tuple(map(str, shape_of(type_))), "inout"))
        meanings.append(to_attribute({MEANING: kernel.meaning(position) | {"array": name}}))
    kernel.set_argument_attributes(meanings)
    set_attributes(kernel.op, {"rock.grid": [str(blocks) for blocks in grid]})
    guards = [guard for each in zip(operands, kernel.meanings(), strict=True) for guard in _dense_guards(*each)]
    set_attributes(module, {"rock.signature": [record_fields(x) for x in operands], "rock.guards": guards})


def _dense_guards(operand: Operand, meaning: dict[str, Any]) -> list[Formula]:
    guards, stride = [], 1
    for axis, size in reversed(list(enumerate(map(int, operand.shape)))):
        if size > 1:
            guards.append(f"{operand.name}.stride{axis} == {stride}")
        stride *= size
    if "alignment" in meaning:
        guards.append(f"{operand.name}.address % {meaning['alignment']} == 0")
    return guards


def host_formula(index: Index | ir.Value) -> Formula | None:
    """How the host computes an index, or None if only the kernel can."""
    if isinstance(index, int):
        return str(index)
    if isinstance(index, expr.Expr):
        formulas = {unknown.name: host_formula(unknown.name) for unknown in expr.variables(index)}
        if None in formulas.values():
            return None
        text = str(expr.bind(index, {value: expr.variable(x, bounds=_UNBOUNDED) for value, x in formulas.items()}))
        return None if "^" in text else text
    if (number := constant_of(index)) is not None:
        return str(number)
    if (op := defining_op(index)) is None:
        if (function := owner_of(index)).name != "gpu.func":
            return None
        formula = KernelFunction(function).meaning(ir.BlockArgument(index).arg_number).get("value")
        return formula if formula is None or formula.replace(".", "").isidentifier() else f"({formula})"
    if op.name not in _FORMULAS:
        return None
    # A value may be used twice at each step, so the first that is too long has to end the search.
    if (left := host_formula(op.operands[0])) is None or (right := host_formula(op.operands[1])) is None:
        return None
    text = _FORMULAS[op.name].format(left, right)
    return text if len(text) <= MAX_FORMULA_LENGTH else None
