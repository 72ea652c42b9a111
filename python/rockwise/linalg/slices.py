"""Reads and writes of slices. Each call checks that they lie within their tensors.

A slice is a view, unless its offset is a scalar argument. Then it is a gather, since a view's offset shapes the code.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mlir import ir

from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.base.symbolic import Size, is_symbolic
from rockwise.graph import nodes
from rockwise.graph.lookups import with_length
from rockwise.graph.tensor import Tensor
from rockwise.linalg.bodies import loop_index
from rockwise.linalg.scope import Scope
from rockwise.linalg.types import DYNAMIC, declared_shape, mixed_lists
from rockwise.ops import indexing, pointwise
from rockwise.ops.updates import Span, with_slice
from rockwise.runtime.memory import row_major_strides

_LISTS = ("static_offsets", "static_sizes", "static_strides")


class Axis(NamedTuple):
    start: Size  # Or a tensor with no axes.
    step: int
    length: Size


def extract_slice(scope: Scope, op: ir.Operation) -> Tensor:
    source = scope.tensors[op.operands[0]]
    part = _read(source, _axes(scope, source.shape, *mixed_lists(op, 1, *_LISTS)))
    return Tensor(nodes.reshape(part.node, [part.shape[x] for x in _kept_axes(op, op.result.type)]))


def extract(scope: Scope, op: ir.Operation) -> Tensor:
    source, ones = scope.tensors[op.operands[0]], [1] * (len(op.operands) - 1)
    return _read(source, _axes(scope, source.shape, list(op.operands)[1:], ones, ones)).reshape(())


def insert_slice(scope: Scope, op: ir.Operation) -> Tensor:
    source, whole = (scope.tensors[op.operands[x]] for x in range(2))
    axes = _axes(scope, whole.shape, *mixed_lists(op, 2, *_LISTS))
    if not all(axis.step for axis in axes):
        raise ArgumentError("a stride of 0 would write an element twice")
    source = scope.with_shape(source, [axes[x].length for x in _kept_axes(op, op.operands[0].type)])
    return written(whole, Tensor(nodes.reshape(source.node, [axis.length for axis in axes])), axes)


def _axes(
    scope: Scope,
    shape: Sequence[Size],
    offsets: Sequence[ir.Value | int],
    sizes: Sequence[ir.Value | int],
    strides: Sequence[ir.Value | int],
) -> list[Axis]:
    axes, lengths = [], scope.checked_shape(list(map(scope.size, sizes)))
    for size, offset, length, stride in zip(shape, offsets, lengths, strides, strict=True):
        if not isinstance(stride, int) and not (stride in scope.integers and type(scope.offset(stride)) is int):
            raise UnsupportedError("the strides of a slice must be constants")
        start, step = scope.offset(offset), scope.offset(stride)
        low, high = (start, start + (length - 1) * step)[:: 1 if step >= 0 else -1]
        if isinstance(length, int) and not length:  # It may start at the end.
            low, high = start, start - 1
        fault = f"{length} elements from {start}, in steps of {step}, are not within an axis of length {size}"
        scope.require_at_most(0, low, fault)
        scope.require_at_most(high + 1, size, fault)
        is_data = not isinstance(offset, int) and scope.integers[offset].reads_arguments
        axes.append(Axis(scope.tensors[offset] if is_data else start, step, length))
    return axes


def _kept_axes(op: ir.Operation, type_: ir.Type) -> list[int]:
    """Those of a slice that a type of lower rank keeps. The others have the static size 1."""
    wanted, kept = [DYNAMIC if x is None else x for x in declared_shape(type_)], list[int]()
    for axis, size in enumerate(op.attributes["static_sizes"]):
        if len(kept) < len(wanted) and (size == wanted[len(kept)] or size != 1):
            kept.append(axis)
    return kept


def _read(source: Tensor, axes: Sequence[Axis]) -> Tensor:
    spans = [Span(0, 1, n) if isinstance(x.start, Tensor) else x for x, n in zip(axes, source.shape, strict=True)]
    pairs = list(zip(spans, row_major_strides(source.shape), strict=True))
    strides, offset = [x.step * stride for x, stride in pairs], sum(x.start * stride for x, stride in pairs)
    part = Tensor(nodes.strided(source.node, [x.length for x in spans], strides, offset))
    for number, (start, step, length) in enumerate(axes):
        if isinstance(start, Tensor):
            part = indexing.take(part, loop_index([length], 0) * step + start, axis=number, mode="fill")
    return part


def written(whole: Tensor, part: Tensor, axes: Sequence[Axis]) -> Tensor:
    if not part.size:
        return whole
    if not any(
        isinstance(x.start, Tensor) or is_symbolic((x.start, x.length, n))
        for x, n in zip(axes, whole.shape, strict=True)
    ):
        return Tensor(with_slice([Span(*axis) for axis in axes], whole.node, part.node))
    if all(axis.step == 1 and not isinstance(axis.start, Tensor) for axis in axes):
        return Tensor(nodes.place(part.node, [axis.start for axis in axes], whole.node))
    is_inside: Tensor | bool = True
    for number, ((start, step, length), size) in enumerate(zip(axes, whole.shape, strict=True)):
        distance = loop_index([size], 0) - start
        places, is_hit = (distance, True) if step == 1 else (distance // step, distance % step == 0)
        is_inside = ((places >= 0) & (places < length) & is_hit).reshape(
            with_length([1] * len(axes), number, size)
        ) & is_inside
        part = indexing.take(part, places, axis=number, mode="fill")
    return pointwise.where(is_inside, part, whole)
