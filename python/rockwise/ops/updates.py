"""Arrays with some elements replaced: a slice, or the rows that indices name.

On an argument the update stays one node, so that planning can write only those elements, in place.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rockwise.base import dtypes
from rockwise.base.errors import ArgumentError
from rockwise.base.symbolic import Size, is_always_one
from rockwise.graph import lookups, nodes
from rockwise.graph.graph import Node
from rockwise.graph.lookups import with_length
from rockwise.graph.primitives import INPUT, OVERWRITE, SCATTER, Bounds, Gathering, PartialUpdate, Scattering
from rockwise.graph.tensor import Tensor
from rockwise.layout.strided import StridedMap, SubAxis
from rockwise.ops import pointwise
from rockwise.runtime.memory import row_major_strides


class Span(NamedTuple):
    """The positions that a slice takes along one axis."""

    start: Size
    step: Size
    length: Size


def is_an_argument(node: Node) -> bool:
    while isinstance(node.op, PartialUpdate):
        node = node.inputs[0]
    return node.op is INPUT


def with_slice(spans: Sequence[Span], whole: Node, part: Node) -> Node:
    if not part.size:
        return whole
    if all(span == (0, 1, size) for span, size in zip(spans, whole.shape, strict=True)):
        return nodes.reshape(part, whole.shape)
    if not is_an_argument(whole):
        return _laid_over(spans, whole, part)
    return nodes.add(_SLICE_UPDATE, [whole, nodes.cast(part, whole.dtype)], whole.shape, whole.dtype, tuple(spans))


def _laid_over(spans: Sequence[Span], whole: Node, part: Node) -> Node:
    lengths, steps = [x.length for x in spans], [abs(x.step) if abs(x.step) > 1 and x.length > 1 else 1 for x in spans]
    strides = [x if span.step > 0 else -x for span, x in zip(spans, row_major_strides(tuple(lengths)), strict=True)]
    offset = sum((1 - length) * stride for length, stride in zip(lengths, strides, strict=True) if stride < 0)
    # Each element is repeated up to the next one, and the repeats are then masked.
    pairs = (x for n, stride, step in zip(lengths, strides, steps, strict=True) for x in ((n, stride), (step, 0)))
    axes = [(size, stride) for size, stride in pairs if not is_always_one(size)]
    spread = nodes.strided(part, [size for size, _ in axes], [stride for _, stride in axes], offset)
    spread = nodes.reshape(spread, [length * step for length, step in zip(lengths, steps, strict=True)])
    origin = [x.start if x.step > 0 else x.start + (x.length - 1) * x.step for x in spans]
    if spread.shape == whole.shape == tuple(lengths):
        return spread
    result = nodes.place(spread, origin, whole)
    for axis, (start, step) in enumerate(zip(origin, steps, strict=True)):
        if step > 1:
            places = Tensor(nodes.position(with_length([1] * len(whole.shape), axis, whole.shape[axis])))
            result = pointwise.where(places % step == start % step, result, whole).node
    return result


class _SliceUpdate(PartialUpdate):
    """Its attributes are a `Span` for each axis."""

    def as_value(self, node: Node) -> Node:
        return nodes.cast(_laid_over(node.attrs, *node.inputs), node.dtype)

    def in_place(self, node: Node) -> Node:
        axes = list(zip(node.attrs, row_major_strides(node.shape), strict=True))
        sub_axes = [SubAxis(span.length, span.step * stride) for span, stride in axes]
        window = StridedMap.flat(sub_axes, sum(span.start * stride for span, stride in axes))
        return nodes.add(OVERWRITE, node.inputs, node.shape, node.dtype, window)


def check_rows(whole: Node, index: Node, rows: Node, axis: int) -> None:
    if rows.shape != (wanted := with_length(whole.shape, axis, index.size)):
        raise ArgumentError(f"{index.size} indices into {whole.shape} need values of shape {wanted}, not {rows.shape}")
    if index.size and not whole.shape[axis]:
        raise ArgumentError(f"every index is out of range for the empty axis {axis} of the shape {whole.shape}")


def with_rows(whole: Node, index: Node, rows: Node, gathering: Gathering) -> Node:
    """`index` is a vector, and `rows` has its length along the axis. Of equal indices, the last wins."""
    if not rows.size:
        return whole
    node = nodes.add(_ROW_UPDATE, [whole, index, nodes.cast(rows, whole.dtype)], whole.shape, whole.dtype, gathering)
    return node if is_an_argument(whole) else _ROW_UPDATE.as_value(node)


class _RowUpdate(PartialUpdate):
    """Its attributes are a `Gathering`."""

    def as_value(self, node: Node) -> Node:
        (whole, _, rows), axis = node.inputs, node.attrs.axis
        winners = Tensor(lookups.along(self._winners(node), axis, node.shape))
        won = lookups.gather(rows, pointwise.maximum(winners, 0).node, Gathering(axis, Bounds.FILL))
        return nodes.cast(pointwise.where(winners >= 0, won, whole).node, node.dtype)

    def in_place(self, node: Node) -> Node:
        (whole, index, rows), (axis, bounds) = node.inputs, node.attrs
        if not is_always_one(
            index.size
        ):  # All but the last of equal indices are sent out of range, where they write nothing.
            winner = Tensor(lookups.gather(self._winners(node), index, Gathering(0, Bounds.FILL)))
            is_last = winner == Tensor(nodes.position(index.shape))
            index = pointwise.where(
                is_last, nodes.convert(index, dtypes.i64), nodes.size_as_scalar(node.shape[axis])
            ).node
            bounds = Bounds.FILL
        inputs = [whole, lookups.along(index, axis, rows.shape), rows]
        scatter = nodes.add(SCATTER, inputs, rows.shape, node.dtype, Scattering(axis, "set", bounds))
        return nodes.add(OVERWRITE, [whole, scatter], node.shape, node.dtype)

    def _winners(self, node: Node) -> Node:
        """For each row, the last index that names it, or -1. This also checks the indices."""
        index, (axis, bounds) = node.inputs[1], node.attrs
        return lookups.scatter(node.shape[axis], -1, index, nodes.position(index.shape), Scattering(0, "max", bounds))


_SLICE_UPDATE, _ROW_UPDATE = _SliceUpdate("update_slice"), _RowUpdate("update_rows")
