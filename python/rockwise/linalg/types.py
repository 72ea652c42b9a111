"""Reads dtypes and shapes off MLIR's types and attributes."""

from __future__ import annotations

from mlir import ir

from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.base.errors import UnsupportedError

_ELEMENTS = "i1 i8 i16 i32 i64 index ui8 f16 bf16 f32 f64 f8E4M3FN f8E5M2 f8E4M3FNUZ f8E5M2FNUZ"
DYNAMIC = -(2**63)
_DTYPES = {name: dtypes.from_mlir(name) or dtypes.i64 for name in _ELEMENTS.split()}


def is_tensor(type_: ir.Type) -> bool:
    return isinstance(type_, ir.RankedTensorType)


def dtype_of(type_: ir.Type) -> DType:
    """Of a scalar, or of a tensor's elements. It raises for a type that a graph cannot hold."""
    if isinstance(type_, ir.ShapedType) and not is_tensor(type_):
        raise UnsupportedError(f"only scalars and ranked tensors are supported, unlike {type_}")
    if is_tensor(type_) and type_.encoding is not None:
        raise UnsupportedError(f"a tensor cannot have an encoding, as {type_} has")
    element = str(type_.element_type if is_tensor(type_) else type_)
    if element not in _DTYPES:
        raise UnsupportedError(f"{element} is none of the supported element types, which are {_ELEMENTS}")
    return _DTYPES[element]


def declared_shape(type_: ir.Type) -> list[int | None]:
    """None stands for a dynamic size. A scalar has no axes."""
    return [None if size < 0 else size for size in type_.shape] if is_tensor(type_) else []


def mixed_lists(op: ir.Operation, first_operand: int, *names: str) -> list[list[ir.Value | int]]:
    """The lists in these attributes, with the next operand for each dynamic entry."""
    operands = iter(list(op.operands)[first_operand:])
    return [[next(operands) if x == DYNAMIC else x for x in op.attributes[name]] for name in names]
