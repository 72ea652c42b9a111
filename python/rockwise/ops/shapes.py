"""Views, padding and joining. Inside a fusion they move no data; on their own they give a row-major copy."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.base.symbolic import Size, ceil_div
from rockwise.graph import nodes
from rockwise.graph.aliasing import put_back_permuted, put_back_reshaped
from rockwise.graph.graph import Node, current_graph
from rockwise.graph.operands import asked_strides
from rockwise.graph.primitives import CAST, CONVERT
from rockwise.graph.scalars import as_integer, as_integers, is_number
from rockwise.graph.tensor import Tensor, view_of
from rockwise.layout.strided import StridedMap, SubAxis
from rockwise.ops.base import checked_axes, checked_axis, node_of, operand, tensor_function
from rockwise.ops.updates import Span, with_slice
from rockwise.runtime.memory import row_major_strides

# Each element of a join tests every part, so a long list is first joined in short runs.
_MOST_PARTS, _RUN_OF_PARTS = 16, 8


@tensor_function
def reshape(x: Any, /, shape: Any) -> Any:
    """One size may be -1."""
    node, asked = node_of(x), as_integers(shape, "a size")
    known = math.prod(size for size in asked if size != -1)
    is_sound = asked.count(-1) <= 1 and all(size >= -1 for size in asked) and (known or -1 not in asked)
    sizes = [node.size // known if size == -1 else size for size in asked] if is_sound else [-1]
    if math.prod(sizes) != node.size:
        raise ArgumentError(f"cannot reshape {node.shape}, which has {node.size} elements, to {asked}")
    return view_of(x, nodes.reshape(node, sizes), put_back_reshaped, may_copy=True)


@tensor_function
def permute_dims(x: Any, /, axes: Any = None) -> Any:
    """Axis i of the result is `axes[i]`. None reverses them."""
    node = node_of(x)
    order = checked_axes(axes, len(node.shape))[:: -1 if axes is None else 1]
    if len(order) != len(node.shape):
        raise ArgumentError(f"{order} is no permutation of the {len(node.shape)} axes of {node.shape}")
    return view_of(x, nodes.permute(node, order), functools.partial(put_back_permuted, order))


@tensor_function
def swapaxes(x: Tensor, first: Any, second: Any) -> Tensor:
    order, first, second = list(range(x.ndim)), checked_axis(first, x.ndim), checked_axis(second, x.ndim)
    order[first], order[second] = second, first
    return permute_dims(x, order)


@tensor_function
def squeeze(x: Any, /, axis: Any = None) -> Any:
    """Removes these axes of length 1, or all such axes."""
    node = node_of(x)
    axes = [x for x in checked_axes(axis, len(node.shape)) if axis is not None or node.shape[x] == 1]
    if longer := [each for each in axes if node.shape[each] != 1]:
        raise ArgumentError(f"cannot squeeze axis {longer[0]} of the shape {node.shape}, whose length is not 1")
    shape = [size for each, size in enumerate(node.shape) if each not in axes]
    return view_of(x, nodes.reshape(node, shape), put_back_reshaped)


@tensor_function
def expand_dims(x: Any, /, axis: Any = 0) -> Any:
    """Inserts axes of length 1, at these positions of the result."""
    node, added = node_of(x), as_integers(axis, "an axis")
    axes, sizes = checked_axes(added, len(node.shape) + len(added)), iter(node.shape)
    shape = [1 if each in axes else next(sizes) for each in range(len(node.shape) + len(added))]
    return view_of(x, nodes.reshape(node, shape), put_back_reshaped)


@tensor_function
def broadcast_to(x: Any, /, shape: Any) -> Any:
    """By NumPy's rules."""
    result = nodes.broadcast(node := node_of(x), as_integers(shape, "a size"))
    return view_of(x, result, put_back_reshaped if result.size == node.size else None)


@tensor_function
def repeat(x: Any, /, repeats: Any, axis: Any = None) -> Any:
    """Repeats each element along an axis, or in the flattened array."""
    if not is_number(repeats):
        raise UnsupportedError("repeat takes one count for all elements, since a result's shape cannot depend on data")
    node = node_of(x)
    node = nodes.reshape(node, [node.size]) if axis is None else node
    axis, count = checked_axis(axis if axis is not None else 0, len(node.shape)), _count(repeats)
    before, size, after = node.shape[:axis], node.shape[axis], node.shape[axis + 1 :]
    copies = nodes.broadcast(nodes.reshape(node, (*before, size, 1, *after)), (*before, size, count, *after))
    return nodes.reshape(copies, (*before, size * count, *after))


@tensor_function
def tile(x: Any, /, reps: Any) -> Any:
    """Repeats the whole array along each axis."""
    node, counts = node_of(x), [_count(count) for count in as_integers(reps, "a count")]
    rank = max(len(counts), len(node.shape))
    pairs = list(zip([1] * (rank - len(counts)) + counts, (1,) * (rank - len(node.shape)) + node.shape, strict=True))
    single = nodes.reshape(node, [each for _, size in pairs for each in (1, size)])
    return nodes.reshape(nodes.broadcast(single, [x for pair in pairs for x in pair]), list(map(math.prod, pairs)))


def _count(value: Any) -> int:
    if (count := as_integer(value, "a count")) < 0:
        raise ArgumentError(f"a count cannot be negative, as {count} is")
    return count


@tensor_function
def flip(x: Any, /, axis: Any = None) -> Any:
    """Reverses these axes, or all of them."""
    node = node_of(x)
    axes = checked_axes(axis, len(node.shape))
    steps = tuple(slice(None, None, -1 if each in axes else 1) for each in range(len(node.shape)))
    return subscript(x if isinstance(x, Tensor) and not x._is_pytorchs else Tensor(node), steps)  # PyTorch's copies.


@tensor_function
def ascontiguousarray(x: Any, /, dtype: Any = None) -> Any:
    """A row-major copy. Inside a fusion it changes only what would have had its channels last."""
    node = node_of(x) if dtype is None else Tensor(node_of(x)).astype(dtype).node
    if asked_strides(node) is not None:
        node = nodes.add(CAST if node.is_rounded else CONVERT, [node], node.shape, node.dtype, "row-major")
        node.strides = row_major_strides(node.shape)
    return node


@tensor_function
def concat(arrays: Sequence[Any], /, axis: Any = 0) -> Any:
    """Joins arrays along an axis, or with None their flattened forms."""
    parts = _as_nodes(arrays)
    parts = [nodes.reshape(part, [part.size]) for part in parts] if axis is None else parts
    first, dtype = parts[0].shape, nodes.common_dtype(parts)
    axis = checked_axis(axis if axis is not None else 0, len(first))
    for part in parts:
        if len(part.shape) != len(first) or any(
            a != b for x, (a, b) in enumerate(zip(part.shape, first, strict=True)) if x != axis
        ):
            raise ArgumentError(f"cannot join the shapes {first} and {part.shape} along axis {axis}")
    parts = [nodes.convert(part, dtype) for part in parts]
    while len(parts) > _MOST_PARTS:
        runs = [_joined(parts[start : start + _RUN_OF_PARTS], axis) for start in range(0, len(parts), _RUN_OF_PARTS)]
        parts = [nodes.copy(run, "a kernel can join only a few arrays") for run in runs]
    return _joined(parts, axis)


def _joined(parts: Sequence[Node], axis: int) -> Node:
    first, length = parts[0].shape, sum(part.shape[axis] for part in parts)
    result, origin = nodes.full((*first[:axis], length, *first[axis + 1 :]), 0, parts[0].dtype), [0] * len(first)
    strides, windows = row_major_strides(result.shape), []
    for part in parts:
        windows.append((part, StridedMap.flat(map(SubAxis, part.shape, strides), origin[axis] * strides[axis])))
        result = nodes.place(part, origin, result)
        origin[axis] += part.shape[axis]
    if (graph := current_graph.get()) is not None and all(part.size for part in parts):
        graph.joins[result] = windows
    return result


@tensor_function
def stack(arrays: Sequence[Any], /, axis: Any = 0) -> Any:
    """Joins arrays of one shape along a new axis."""
    parts = _as_nodes(arrays)
    if other := [part.shape for part in parts if part.shape != parts[0].shape]:
        raise ArgumentError(f"cannot stack the shapes {parts[0].shape} and {other[0]}")
    return concat([expand_dims(part, axis) for part in parts], axis)


def _as_nodes(arrays: Any) -> list[Node]:
    if not isinstance(arrays, list | tuple) or not arrays:
        raise ArgumentError(f"expected a list of at least one array, not {arrays!r:.80}")
    return [node_of(array) for array in arrays]


@tensor_function
def pad(x: Any, /, widths: Any, *, value: Any = 0) -> Any:
    """`widths` is as for NumPy: a (before, after) pair for each axis, one pair or one number.

    A negative width crops the padded result.
    """
    node = node_of(x)
    is_nested = isinstance(widths, Sequence) and all(isinstance(each, Sequence) for each in widths)
    pairs = [as_integers(pair, "a width") for pair in (widths if is_nested else [widths])]
    pairs = [pair * 2 if len(pair) == 1 else pair for pair in pairs * (len(node.shape) if len(pairs) == 1 else 1)]
    if len(pairs) != len(node.shape) or any(len(pair) != 2 for pair in pairs):
        raise ArgumentError(f"the widths {pairs} are not a (before, after) pair for each axis of {node.shape}")
    shape = [before + size + after for size, (before, after) in zip(node.shape, pairs, strict=True)]
    if any(size < 0 for size in shape):
        raise ArgumentError(f"the widths {pairs} crop more than the shape {node.shape} has")
    fill = nodes.cast(nodes.as_node(operand(value), node.dtype, ()), node.dtype)
    return nodes.place(node, [before for before, _ in pairs], nodes.broadcast(fill, shape))


@tensor_function
def subscript(x: Tensor, index: Any) -> Tensor:
    """NumPy's basic indexing."""
    node, items = x.node, list(index) if isinstance(index, tuple) else [index]
    if any(isinstance(item, Tensor | list | bool) or hasattr(type(item), "__dlpack__") for item in items):
        raise UnsupportedError("only integers, slices, None, ... and a traced tensor can index a tensor; use rw.take")
    ellipses = [place for place, item in enumerate(items) if item is Ellipsis]
    missing = len(node.shape) - sum(item is not None and item is not Ellipsis for item in items)
    if missing < 0 or len(ellipses) > 1:
        raise ArgumentError(f"too many indices for the shape {node.shape}")
    gap = ellipses[0] if ellipses else len(items)
    items[gap : gap + 1] = [slice(None)] * missing
    axes, shape, strides, offset = zip(node.shape, row_major_strides(node.shape), strict=True), [], [], 0
    spans: list[Span] = []
    for item in items:
        size, stride = (1, 0) if item is None else next(axes)
        if item is None or isinstance(item, slice):
            taken = Span(0, 1, 1) if item is None else _sliced(size, item)
            shape.append(taken.length)
            strides.append(taken.step * stride)
            offset += taken.start * stride
            spans += [] if item is None else [taken]
        elif -size <= (position := as_integer(item, "an index")) < size:
            spans.append(Span(position + size if position < 0 else position, 1, 1))
            offset += spans[-1].start * stride
        else:
            raise ArgumentError(f"the index {position} is out of range for an axis of length {size}")
    return view_of(x, nodes.strided(node, shape, strides, offset), functools.partial(with_slice, spans))


def _sliced(size: Size, item: slice) -> Span:
    """As `range(size)[item]`, which takes no symbolic size."""
    start, stop, step = (
        x if x is None else as_integer(x, "a slice's bound") for x in (item.start, item.stop, item.step)
    )
    if step == 0:
        raise ArgumentError("a slice's step cannot be 0")
    step = 1 if step is None else step
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(bound: Size, default: Size) -> Size:
        return default if bound is None else min(max(bound + size if bound < 0 else bound, low), high)

    first, last = (low, high) if step > 0 else (high, low)
    start, stop = clamped(start, first), clamped(stop, last)
    return Span(start, step, max(ceil_div(stop - start if step > 0 else start - stop, abs(step)), 0))
