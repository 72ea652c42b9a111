"""Adds nodes to the graph being traced, with broadcasting, promotion and the simplifications that sizes allow."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.base.errors import ArgumentError
from rockwise.base.matmul_rules import broadcast_shapes
from rockwise.base.symbolic import Size, Symbolic, fits, is_integer
from rockwise.graph.graph import Node, traced_graph, working_dtype
from rockwise.graph.op import Op
from rockwise.graph.primitives import (
    CAST,
    CONVERT,
    COPY,
    INPUT,
    MEMBER,
    PAD,
    POSITION,
    SCALAR,
    VIEW,
    Argument,
    Copy,
    Reduction,
    RowFunction,
)
from rockwise.graph.scalars import Scalar, current_value, derive
from rockwise.layout.strided import StridedMap, SubAxis
from rockwise.runtime.memory import row_major_strides


class Literal(NamedTuple):
    """A number in a node. It is compared by its spelling, which tells 0.0 from -0.0 and finds a NaN equal."""

    spelling: str
    number: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and self.spelling == other.spelling

    def __hash__(self) -> int:
        return hash(self.spelling)

    def __str__(self) -> str:
        return str(current_value(self.number)) if type(self.number) is Scalar else self.spelling

    @staticmethod
    def of(number: Any) -> Literal:
        return Literal(f"slot {number._slot}" if type(number) is Scalar else repr(number), number)


def add(op: Op, inputs: Sequence[Node], shape: Sequence[Size], dtype: DType, attrs: Any = None) -> Node:
    return traced_graph().add(op, inputs, shape, dtype, attrs)


def argument(position: int, shape: Sequence[Size], dtype: DType, strides: tuple[Size, ...] | None) -> Node:
    return add(INPUT, [], shape, dtype, Argument(position, strides))


def copy(node: Node, reason: str, *, is_unique: bool = False) -> Node:
    return add(COPY, [node], node.shape, node.dtype, Copy(reason, object() if is_unique else None))


def dtype_of_number(number: Any) -> DType:
    value = current_value(number)
    return (
        dtypes.bool_ if isinstance(value, bool) else dtypes.i64 if isinstance(value, numbers.Integral) else dtypes.f32
    )


def scalar(number: Any, dtype: DType) -> Node:
    """Constants are arguments of the kernel too. That costs nothing, and a size that is used as one then stays free."""
    if not dtype.is_float:
        number = derive(bool, number) if dtype is dtypes.bool_ else derive(fitted, dtype, number)
    return add(SCALAR, [], (), dtype, Literal.of(number))


def size_as_scalar(size: Size, dtype: DType = dtypes.i64) -> Node:
    """For a size that is known to fit. Unlike `scalar` it adds no check, which only Python could make."""
    return add(SCALAR, [], (), dtype, Literal.of(size))


def fitted(dtype: DType, number: Any) -> Size:
    limits = np.iinfo(dtype.numpy)
    if not limits.min - 1 < number < limits.max + 1:
        raise ArgumentError(f"{number} does not fit {dtype}; widen the array with astype")
    return number if type(number) is Symbolic and is_integer(number) else int(number)


def full(shape: Sequence[int], number: Any, dtype: DType) -> Node:
    return broadcast(cast(scalar(number, dtype), dtype), shape)


def position(shape: Sequence[int]) -> Node:
    return add(POSITION, [], shape, dtypes.i32 if fits(math.prod(shape), 2**31 - 1) else dtypes.i64)


def cast(node: Node, dtype: DType) -> Node:
    return node if node.dtype is dtype and node.is_rounded else add(CAST, [node], node.shape, dtype)


def convert(node: Node, dtype: DType) -> Node:
    return node if node.dtype is dtype else add(CONVERT, [node], node.shape, dtype)


def common_dtype(operands: Sequence[Any]) -> DType:
    """A number or a 0-d array never widens an array, but may raise its kind: from bool to integer, or to float."""
    arrays = [operand for operand in operands if isinstance(operand, Node)]
    by_priority = (
        [array.dtype for array in arrays if array.shape],
        [array.dtype for array in arrays if not array.shape],
        [dtype_of_number(operand) for operand in operands if not isinstance(operand, Node)],
    )
    return max((functools.reduce(dtypes.promote, each, dtypes.bool_) for each in by_priority), key=dtypes.kind_of)


def common_shape(operands: Sequence[Any]) -> tuple[int, ...]:
    shapes = [operand.shape for operand in operands if isinstance(operand, Node)]
    if (shape := broadcast_shapes(*shapes)) is None:
        raise ArgumentError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
    return shape


def as_node(operand: Any, dtype: DType, shape: Sequence[int]) -> Node:
    return broadcast(convert(operand, dtype) if isinstance(operand, Node) else scalar(operand, dtype), shape)


def pointwise(op: Op, operands: Sequence[Any], dtype: DType, result: DType | None = None) -> Node:
    """On nodes and numbers, which are first converted to `dtype`."""
    shape = common_shape(operands)
    return add(op, [as_node(operand, dtype, shape) for operand in operands], shape, result or dtype)


def strided(node: Node, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Node:
    """A view, by strides in the node's row-major positions."""
    mapping = StridedMap.flat(map(SubAxis, shape, strides), offset)
    if tuple(shape) == node.shape and (mapping == StridedMap.identity(node.size) or not node.size):
        return node
    return add(VIEW, [node], shape, node.dtype, mapping)


def reshape(node: Node, shape: Sequence[int]) -> Node:
    return strided(node, shape, row_major_strides(tuple(shape)))


def permute(node: Node, axes: Sequence[int]) -> Node:
    strides = row_major_strides(node.shape)
    return strided(node, [node.shape[axis] for axis in axes], [strides[axis] for axis in axes])


def broadcast(node: Node, shape: Sequence[int]) -> Node:
    added = len(shape) - len(node.shape)
    if (
        added < 0
        or any(size < 0 for size in shape)
        or any(a not in (1, b) for a, b in zip(node.shape, shape[added:], strict=True))
    ):
        raise ArgumentError(
            f"cannot broadcast the shape {node.shape} to {tuple(shape)}: only an axis of length 1 expands"
        )
    strides = [stride * (size != 1) for size, stride in zip(node.shape, row_major_strides(node.shape), strict=True)]
    return strided(node, shape, [0] * added + strides)


def under_views(node: Node) -> tuple[Node, list[Node]]:
    """The first node that is no view, and the views on it, top first."""
    views = []
    while node.op is VIEW:
        views.append(node)
        node = node.inputs[0]
    return node, views


def under_reshapes(node: Node) -> Node:
    while node.op is VIEW and node.attrs == StridedMap.identity(node.inputs[0].size):
        node = node.inputs[0]
    return node


def with_views(node: Node, views: Sequence[Node]) -> Node:
    """The node, seen as those views see their own source. They come top first."""
    for view in reversed(views):
        node = add(VIEW, [node], view.shape, node.dtype, view.attrs)
    return node


def place(node: Node, origin: Sequence[int], background: Node) -> Node:
    """`background`, with `node` laid over it from `origin`. What falls outside is cropped."""
    if not node.size or not background.size:
        return background
    strides, sub_axes = row_major_strides(node.shape), []
    for start, length, size, stride in zip(origin, node.shape, background.shape, strides, strict=True):
        low = min(max(start, 0), size)
        sub_axes.append(SubAxis(size, stride, (low, max(min(start + length, size), low))))
    mapping = StridedMap.flat(sub_axes, -sum(start * stride for start, stride in zip(origin, strides, strict=True)))
    return add(PAD, [node, background], background.shape, node.dtype, mapping)


def as_rows(node: Node, axes: Sequence[int]) -> Node:
    """A matrix with the `axes` along its rows."""
    kept = [axis for axis in range(len(node.shape)) if axis not in axes]
    sizes = [math.prod(node.shape[axis] for axis in group) for group in (kept, axes)]
    return reshape(permute(node, [*kept, *axes]), sizes)


def reduce(op: Reduction, inputs: Sequence[Node], members: Sequence[DType]) -> list[Node]:
    """Along the rows of matrices. It gives one node for each of the tuple's first members."""
    rows = inputs[0].shape[:1]
    tuples = add(op, inputs, rows, working_dtype(inputs[0].dtype))
    return [add(MEMBER, [tuples], rows, dtype, number) for number, dtype in enumerate(members)]


def along_rows(op: RowFunction, inputs: Sequence[Node], columns: Size, attrs: Any) -> list[Node]:
    """On matrices. It gives a matrix with so many columns for each member of the tuple."""
    tuples = add(op, inputs, (inputs[0].shape[0], columns), working_dtype(inputs[0].dtype), attrs)
    return [add(MEMBER, [tuples], tuples.shape, dtype, number) for number, dtype in enumerate(op.member_dtypes(inputs))]
