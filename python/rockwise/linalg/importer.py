"""Adds the ops of a function to the graph that is being traced."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlir import ir

from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.base.errors import UnsupportedError
from rockwise.base.symbolic import symbol
from rockwise.graph.tensor import Tensor
from rockwise.ir.structure import body_of, children, defining_op
from rockwise.linalg.arithmetic import predicate_of, rounded
from rockwise.linalg.bodies import SCALAR_OPS, compute
from rockwise.linalg.casts import truncated
from rockwise.linalg.integers import can_be_a_size, margins, note_integer
from rockwise.linalg.scope import Integer, Scope, blaming
from rockwise.linalg.structured import import_structured, is_structured
from rockwise.linalg.tensor_ops import TENSOR_OPS
from rockwise.linalg.types import dtype_of, is_tensor
from rockwise.ops import creation
from rockwise.ops.normalizations import softmax


def name_of(parameter: ir.BlockArgument) -> str:
    """As MLIR prints it. The parser keeps no names."""
    return f"arg{parameter.arg_number}"


def import_function(scope: Scope, function: ir.Operation, arguments: Sequence[Any]) -> list[Tensor]:
    """Gives its results. Each argument is a tensor, or for a scalar a number."""
    body = body_of(function)
    for parameter, argument in zip(body.arguments, arguments, strict=True):
        scope.define(parameter, argument if is_tensor(parameter.type) else _scalar(argument, dtype_of(parameter.type)))
        if not is_tensor(parameter.type) and can_be_a_size(parameter.type):
            number = symbol(name_of(parameter))
            scope.integers[parameter] = Integer(number, margins(number, parameter.type), reads_arguments=True)
    *ops, terminator = children(body)
    for op in ops:
        with blaming(op):
            for result, tensor in zip(op.results, _import_op(scope, op), strict=True):
                scope.define(result, tensor)
            note_integer(scope, op)
    return [scope.tensors[x] for x in terminator.operands]


def _scalar(number: Any, dtype: DType) -> Tensor:
    """An integer may be given with a sign or without."""
    return creation.asarray(number, dtype) if dtype.is_float else truncated(creation.asarray(number, dtypes.i64), dtype)


def _import_op(scope: Scope, op: ir.Operation) -> Sequence[Tensor]:
    for result in op.results:
        dtype_of(result.type)
    if op.name in TENSOR_OPS:
        return [TENSOR_OPS[op.name](scope, op)]
    if op.name in SCALAR_OPS or op.name == "linalg.softmax":
        _spell_shapes_alike(scope, op)
    if op.name in SCALAR_OPS:
        return compute(scope, op)
    if op.name == "linalg.softmax":
        return [_softmax(scope, op)]
    if op.name == "cf.assert":
        _assert(scope, op)
        return []
    if is_structured(op):
        return import_structured(scope, op)
    advice = "; run --inline first" if op.name == "func.call" else ""
    raise UnsupportedError(f"Rockwise has no such op on tensors{advice}")


def _spell_shapes_alike(scope: Scope, op: ir.Operation) -> None:
    """MLIR's elementwise ops never broadcast a tensor."""
    tensors = [x for x in op.operands if is_tensor(x.type)]
    for value in tensors[1:]:
        scope.tensors[value] = scope.with_shape(scope.tensors[value], scope.tensors[tensors[0]].shape)


def _softmax(scope: Scope, op: ir.Operation) -> Tensor:
    x = scope.tensors[op.operands[0]]
    if not x.dtype.is_float or dtype_of(op.result.type) is not x.dtype:
        raise UnsupportedError("its operand and its result must have one float type")
    return rounded(softmax(x, op.attributes["dimension"].value))


def _assert(scope: Scope, op: ir.Operation) -> None:
    """Front ends assert that dynamic sizes agree, or are in range."""
    test = defining_op(op.operands[0])
    if test is None or test.name != "arith.cmpi" or not all(x in scope.integers for x in test.operands):
        raise UnsupportedError("only a comparison of sizes can be asserted")
    (left, right), predicate = map(scope.offset, test.operands), predicate_of(test)
    if predicate == "eq":
        scope.agree(left, right)
    elif predicate in ("slt", "sle", "sgt", "sge"):
        low, high = (left, right) if predicate[1] == "l" else (right, left)
        scope.require_at_most(low + (predicate[2] == "t"), high, op.attributes["msg"].value)
    else:
        raise UnsupportedError(f"sizes can be asserted with eq, slt, sle, sgt and sge, but not with {predicate}")
