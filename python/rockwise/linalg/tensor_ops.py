"""The ops of the `tensor` dialect. Most become views."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from mlir import ir

from rockwise.base import dtypes
from rockwise.base.errors import ArgumentError
from rockwise.base.symbolic import Size
from rockwise.graph import nodes
from rockwise.graph.tensor import Tensor
from rockwise.ir.structure import body_of, children
from rockwise.linalg import slices
from rockwise.linalg.bodies import compute_body, loop_index
from rockwise.linalg.constants import is_all_zeros
from rockwise.linalg.scope import Integer, Padding, Scope
from rockwise.linalg.types import declared_shape, dtype_of, mixed_lists
from rockwise.ops import creation, shapes
from rockwise.runtime.memory import row_major_strides


def _sizes(scope: Scope, op: ir.Operation, *names: str) -> list[list[Size]]:
    return [list(map(scope.size, each)) for each in mixed_lists(op, 1, *names)]


def _result_shape(scope: Scope, op: ir.Operation, dynamic: Iterable[ir.Value]) -> Sequence[Size]:
    sizes = map(scope.size, dynamic)
    return scope.checked_shape([next(sizes) if x is None else x for x in declared_shape(op.result.type)])


def _source(scope: Scope, op: ir.Operation) -> Tensor:
    return scope.tensors[op.operands[0]]


def _empty(scope: Scope, op: ir.Operation) -> Tensor:
    return creation.full(_result_shape(scope, op, op.operands), 0, dtype_of(op.result.type))


def _splat(scope: Scope, op: ir.Operation) -> Tensor:
    return shapes.broadcast_to(_source(scope, op), _result_shape(scope, op, list(op.operands)[1:]))


def _from_elements(scope: Scope, op: ir.Operation) -> Tensor:
    return creation.asarray([scope.tensors[x] for x in op.operands], dtype_of(op.result.type)).reshape(
        op.result.type.shape
    )


def _dim(scope: Scope, op: ir.Operation) -> Tensor:
    shape, axis = _source(scope, op).shape, scope.size(op.operands[1])
    if not (isinstance(axis, int) and 0 <= axis < len(shape)):
        raise ArgumentError(f"{axis} is none of the tensor's {len(shape)} axes")
    scope.integers[op.result] = Integer(shape[axis])
    return creation.asarray(shape[axis], dtypes.i64)


def _collapse_shape(scope: Scope, op: ir.Operation) -> Tensor:
    source, groups = _source(scope, op), op.attributes["reassociation"]
    for size in () if len(groups) else source.shape:
        scope.agree(size, 1)
    return Tensor(nodes.reshape(source.node, [math.prod(source.shape[x.value] for x in group) for group in groups]))


def _expand_shape(scope: Scope, op: ir.Operation) -> Tensor:
    source, (shape,) = _source(scope, op), _sizes(scope, op, "static_output_shape")
    strides, groups = [0] * len(scope.checked_shape(shape)), op.attributes["reassociation"]
    for group, size, stride in zip(groups, source.shape, row_major_strides(source.shape), strict=True):
        for axis in reversed([x.value for x in group]):
            strides[axis], stride = stride, stride * shape[axis]
        scope.agree(size, math.prod(shape[x.value] for x in group))
    return Tensor(nodes.strided(source.node, shape, strides))


def _reshape(scope: Scope, op: ir.Operation) -> Tensor:
    source, shape = _source(scope, op), scope.checked_shape(scope.size(op.operands[1]))
    scope.agree(source.size, math.prod(shape))
    return Tensor(nodes.reshape(source.node, shape))


def _generated(scope: Scope, op: ir.Operation, shape: Sequence[Size]) -> Tensor:
    """By the op's body, from each element's indices."""
    body = body_of(op)
    *steps, terminator = children(body)
    scope.tensors.update({x: loop_index(shape, axis) for axis, x in enumerate(body.arguments)})
    compute_body(scope, steps, lambda axis: loop_index(shape, axis))
    return shapes.broadcast_to(scope.tensors[terminator.operands[0]], shape)


def _generate(scope: Scope, op: ir.Operation) -> Tensor:
    return _generated(scope, op, _result_shape(scope, op, op.operands))


def _pad(scope: Scope, op: ir.Operation) -> Tensor:
    source, (low, high) = _source(scope, op), _sizes(scope, op, "static_low", "static_high")
    shape = scope.checked_shape(list(map(sum, zip(low, source.shape, high, strict=True))))
    if is_all_zeros(background := _generated(scope, op, shape)):
        scope.zero_paddings[op.result] = Padding(source, low, high)
    return Tensor(nodes.place(source.node, low, background.node))


def _concat(scope: Scope, op: ir.Operation) -> Tensor:
    parts, axis = [scope.tensors[x] for x in op.operands], op.attributes["dim"].value
    shape = [None if each == axis else size for each, size in enumerate(parts[0].shape)]
    return shapes.concat([scope.with_shape(part, shape) for part in parts], axis)


TENSOR_OPS: dict[str, Callable[[Scope, ir.Operation], Tensor]] = {
    "tensor.cast": _source,
    "tensor.collapse_shape": _collapse_shape,
    "tensor.concat": _concat,
    "tensor.dim": _dim,
    "tensor.empty": _empty,
    "tensor.expand_shape": _expand_shape,
    "tensor.extract": slices.extract,
    "tensor.extract_slice": slices.extract_slice,
    "tensor.from_elements": _from_elements,
    "tensor.generate": _generate,
    "tensor.insert_slice": slices.insert_slice,
    "tensor.pad": _pad,
    "tensor.reshape": _reshape,
    "tensor.splat": _splat,
}
