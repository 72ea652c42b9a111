"""Moves gathers ahead of squeezes and of pointwise operations, so that a large tensor is never computed or stored.

An operation is passed if it is unary along the gather's axis: all its other operands are broadcast along that.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from rockwise.base import dtypes
from rockwise.graph import lookups, nodes
from rockwise.graph.graph import Graph, Node
from rockwise.kernels.operations import OPERATIONS
from rockwise.kernels.segment import Bounds
from rockwise.layout.strided import StridedMap, SubAxis, compose
from rockwise.runtime.memory import row_major_strides

_CASTS = ("cast", "convert", "bitcast")
_KEEP_ZERO = (*_CASTS, "abs", "relu", "sqrt", "sin", "tanh", "floor", "ceil", "round", "trunc")


def move_gathers_earlier(graph: Graph) -> None:
    graph.replace_each("gather", _moved)


def _moved(gather: Node) -> Node:
    (source, index), (axis, bounds) = gather.inputs, gather.detail
    passed: list[Callable[[Node], Node]] = []  # What must now follow the gather, last first.
    keeps_zero = True
    while index.size <= source.size:
        if (kept := _axes_kept_by_squeeze(source)) is not None:
            passed.append(functools.partial(nodes.reshape, shape=index.shape))
            source, axis = source.inputs[0], kept[axis]
            index = nodes.reshape(index, lookups.with_length(source.shape, axis, index.shape[kept.index(axis)]))
            continue
        operation, views = nodes.under_views(source)
        if not _is_pointwise(operation) or index.size > operation.size:
            break
        operands = [nodes.with_views(each, views) for each in operation.inputs]
        if len(varying := {each for each in operands if _varies(each, axis)}) != 1:
            break
        (source,) = varying
        strides = lookups.strides_across(source.shape, axis)
        others = [None if each is source else nodes.strided(each, index.shape, strides) for each in operands]
        passed.append(functools.partial(_applied, operation, others))
        keeps_zero &= operation.operation in _KEEP_ZERO
    result = lookups.gather(source, index, lookups.Gathering(axis, bounds))
    result = functools.reduce(lambda node, step: step(node), reversed(passed), result)
    result = result if keeps_zero or bounds is not Bounds.FILL else _zero_where_out_of_range(result, gather)
    return nodes.cast(result, gather.dtype) if gather.is_rounded else result


def _axes_kept_by_squeeze(node: Node) -> list[int] | None:
    """The axis of its input that each of its own was; None if it is no squeeze."""
    if node.operation != "view" or node.detail != StridedMap.identity(node.size) or node.size != node.inputs[0].size:
        return None
    kept: list[int] = []
    for axis, size in enumerate(node.inputs[0].shape):
        if node.shape[len(kept) : len(kept) + 1] == (size,):
            kept.append(axis)
        elif size != 1:
            return None
    return kept if len(kept) == len(node.shape) else None


def _is_pointwise(node: Node) -> bool:
    return node.operation in OPERATIONS or node.operation in _CASTS


def _varies(node: Node, axis: int) -> bool:
    axes = StridedMap.of([digit] for digit in map(SubAxis, node.shape, row_major_strides(node.shape)))
    level = compose((axes,), *(view.detail for view in nodes.under_views(node)[1]))[0]
    return any(digit.stride for digit in level.axes[axis])


def _applied(operation: Node, others: Sequence[Node | None], gathered: Node) -> Node:
    operands = [gathered if each is None else each for each in others]
    return nodes.add(operation.operation, operands, gathered.shape, operation.dtype)


def _zero_where_out_of_range(result: Node, gather: Node) -> Node:
    """Such an index must still give 0, and not `exp(0)`."""
    source, index = gather.inputs
    length = source.shape[gather.detail.axis]
    bounds = [nodes.pointwise(x, [index, y], dtypes.i64, dtypes.bool_) for x, y in (("ge", -length), ("lt", length))]
    is_inside = nodes.pointwise("and", bounds, dtypes.bool_)
    return nodes.add("where", [is_inside, result, nodes.full(result.shape, 0, result.dtype)], index.shape, result.dtype)
