"""Moves gathers ahead of squeezes and of pointwise operations, so that a large tensor is never computed or stored.

An operation is passed if it is unary along the gather's axis: all its other operands are broadcast along that.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from rockwise.base.symbolic import example
from rockwise.graph import lookups, nodes
from rockwise.graph.graph import Node
from rockwise.graph.op import Kind
from rockwise.graph.primitives import VIEW, Bounds, Conversion, Gathering
from rockwise.graph.tensor import Tensor
from rockwise.layout.strided import StridedMap
from rockwise.ops import pointwise
from rockwise.ops.pointwise_op import Pointwise

_MANY = 8  # Indices that read at least one in so many elements.


def moved_earlier(gather: Node) -> Node:
    (source, index), (axis, bounds) = gather.inputs, gather.attrs
    passed: list[Callable[[Node], Node]] = []  # What must now follow the gather, last first.
    keeps_zero, last = True, _worth_storing_in_an_epilogue(source, index)
    while example(index.size) <= example(source.size) and nodes.under_views(source)[0] is not last:
        if (kept := _axes_kept_by_squeeze(source)) is not None:
            passed.append(functools.partial(nodes.reshape, shape=index.shape))
            source, axis = source.inputs[0], kept[axis]
            index = nodes.reshape(index, lookups.with_length(source.shape, axis, index.shape[kept.index(axis)]))
            continue
        operation, views = nodes.under_views(source)
        if not isinstance(operation.op, Pointwise | Conversion) or example(index.size) > example(operation.size):
            break
        operands = [nodes.with_views(each, views) for each in operation.inputs]
        if len(varying := {each for each in operands if lookups.varies(each, axis)}) != 1:
            break
        (source,) = varying
        strides = lookups.strides_across(source.shape, axis)
        others = [None if each is source else nodes.strided(each, index.shape, strides) for each in operands]
        passed.append(functools.partial(_applied, operation, others))
        keeps_zero &= not isinstance(operation.op, Pointwise) or operation.op.keeps_zero
    result = lookups.gather(source, index, Gathering(axis, bounds))
    result = functools.reduce(lambda node, step: step(node), reversed(passed), result)
    result = result if keeps_zero or bounds is not Bounds.FILL else _zero_where_out_of_range(result, gather)
    return nodes.cast(result, gather.dtype) if gather.is_rounded else result


def _worth_storing_in_an_epilogue(source: Node, index: Node) -> Node | None:
    """If the source comes from a product, something of its size is stored anyway. That should be the narrowest value.

    For few indices it is the first such, which other work may need too. For many it is the last that the epilogue has.
    """
    chain = [nodes.under_views(source)[0]]
    while isinstance((node := chain[-1]).op, Pointwise | Conversion):
        whole = {x for x, _ in map(nodes.under_views, node.inputs) if x.size == node.size}
        if len(whole) != 1:
            return None
        chain += whole
    if (product := chain[-1]).kind is not Kind.CONTRACTION:
        return None
    candidates = chain[::-1]
    if example(index.size) * _MANY >= example(source.size):
        in_epilogue = itertools.takewhile(lambda x: not _has_operand_from(x, product), candidates)
        candidates = [*in_epilogue][::-1]
    return min(candidates, key=lambda x: x.storage_dtype.bytes)


def _has_operand_from(node: Node, product: Node) -> bool:
    """Whether a broadcast operand of the node, such as a row's max, needs the product."""
    pending, seen = [x for x, _ in map(nodes.under_views, node.inputs) if x.size != node.size], set[Node]()
    while pending and product not in seen:
        seen.add(each := pending.pop())
        pending += (x for x in each.inputs if x.number >= product.number and x not in seen)
    return product in seen


def _axes_kept_by_squeeze(node: Node) -> list[int] | None:
    """The axis of its input that each of its own was; None if it is no squeeze."""
    if node.op is not VIEW or node.attrs != StridedMap.identity(node.size) or node.size != node.inputs[0].size:
        return None
    kept: list[int] = []
    for axis, size in enumerate(node.inputs[0].shape):
        if node.shape[len(kept) : len(kept) + 1] == (size,):
            kept.append(axis)
        elif size != 1:
            return None
    return kept if len(kept) == len(node.shape) else None


def _applied(operation: Node, others: Sequence[Node | None], gathered: Node) -> Node:
    operands = [gathered if each is None else each for each in others]
    return nodes.add(operation.op, operands, gathered.shape, operation.dtype)


def _zero_where_out_of_range(result: Node, gather: Node) -> Node:
    """Such an index must still give 0, and not `exp(0)`."""
    source, index = gather.inputs
    length = source.shape[gather.attrs.axis]
    is_inside = (Tensor(index) >= -length) & (Tensor(index) < length)
    return pointwise.where(is_inside, result, nodes.full(result.shape, 0, result.dtype)).node
