"""Reading and writing by arrays of indices.

A negative index counts from the end. One that is still out of range is an error, unless `mode` is "fill": then it reads
as 0, and writes nothing.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from rockwise.base import dtypes
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.base.matmul_rules import broadcast_shapes
from rockwise.base.symbolic import example
from rockwise.graph import lookups, nodes
from rockwise.graph.differentiation import Composite
from rockwise.graph.graph import Node, working_dtype
from rockwise.graph.index_checks import noting_indices
from rockwise.graph.lookups import with_length
from rockwise.graph.primitives import Accumulating, Bounds, Gathering, Scattering
from rockwise.graph.scalars import as_integer, is_number
from rockwise.graph.tensor import Tensor
from rockwise.ops import creation, pointwise, reductions, shapes, updates
from rockwise.ops.base import checked_axis, node_of, operand, tensor_function
from rockwise.ops.runs import WIDE_ROW, runs_of, suits_atomics
from rockwise.runtime.memory import row_major_strides

_NORM_EPS = 1e-7  # PyTorch's.
_SPARSE = 8  # With one index for so many elements, sorting them takes less memory than a workspace like the array.
_MODES = {"raise": Bounds.RAISE, "fill": Bounds.FILL}


def index_node(index: Any, what: str = "indices") -> Node:
    is_list = isinstance(index, list | tuple)
    node = node_of(creation.asarray(index, None if index else dtypes.i64) if is_list else index)
    if node.dtype.is_float or node.dtype is dtypes.bool_:
        raise ArgumentError(f"{what} must be integers, not {node.dtype}")
    return node


def bounds_of(mode: Any) -> Bounds:
    if isinstance(mode, Bounds):
        return mode
    if not (isinstance(mode, str) and mode in _MODES):
        raise ArgumentError(f"mode must be 'raise' or 'fill', not {mode!r}")
    return _MODES[mode]


def _gather(source: Node, index: Node, shape: Sequence[int], axis: int, mode: Any) -> Node:
    """The indices are broadcast to the result's `shape`."""
    if reaches_nothing(source, spread := nodes.broadcast(index, shape), axis, mode):
        return nodes.full(shape, 0, source.dtype)
    return noting_indices(lookups.gather(source, spread, Gathering(axis, bounds_of(mode))), index)


def reaches_nothing(indexed: Node, index: Node, axis: int, mode: Any) -> bool:
    if bounds_of(mode) is not Bounds.FILL and index.size and not indexed.shape[axis]:
        raise ArgumentError(f"every index is out of range for the empty axis {axis} of the shape {indexed.shape}")
    return not (index.size and indexed.shape[axis])


def _flat_or_along(x: Any, axis: Any) -> tuple[Node, int]:
    node = node_of(x)
    return (nodes.reshape(node, [node.size]), 0) if axis is None else (node, checked_axis(axis, len(node.shape)))


@tensor_function
def take(x: Any, /, indices: Any, axis: Any = None, *, mode: Any = "raise") -> Any:
    """The axes of `indices` take the place of `axis`. None indexes the flattened array."""
    (source, axis), index = _flat_or_along(x, axis), index_node(indices)
    line = nodes.reshape(index, with_length([1] * len(source.shape), axis, index.size))
    result = _gather(source, line, with_length(source.shape, axis, index.size), axis, mode)
    return nodes.reshape(result, (*source.shape[:axis], *index.shape, *source.shape[axis + 1 :]))


@tensor_function
def take_along_axis(x: Any, /, indices: Any, axis: Any = -1, *, mode: Any = "raise") -> Any:
    """Each line along the axis has its own indices. The other axes broadcast."""
    (source, axis), index = _flat_or_along(x, axis), index_node(indices)
    _check_rank(index, source)
    if (shape := broadcast_shapes(with_length(source.shape, axis, 1), index.shape)) is None:
        raise ArgumentError(
            f"the shapes {source.shape} and {index.shape} of the indices do not broadcast beside axis {axis}"
        )
    source = nodes.broadcast(source, with_length(shape, axis, source.shape[axis]))
    return _gather(source, index, shape, axis, mode)


@tensor_function
def gather(x: Any, /, axis: Any, index: Any, *, mode: Any = "raise") -> Any:
    """As in PyTorch: the result has the shape of `index`, which does not broadcast."""
    source, index = node_of(x), index_node(index)
    axis = checked_axis(axis, len(source.shape))
    return _gather(corner_of(source, index, axis), index, index.shape, axis, mode)


@tensor_function
def scatter(x: Any, /, axis: Any, index: Any, source: Any, *, mode: Any = "raise") -> Any:
    """A copy of `x`, with `source` written where `gather` would read. Of equal indices, the last wins."""
    target, axis, index, values = scatter_operands(x, axis, index, source)
    if reaches_nothing(target, index, axis, mode):
        return target
    values, bounds = nodes.cast(values, target.dtype), bounds_of(mode)
    if is_written_in_place(index, target, axis, values):
        return written_at(target, corner_of(target, index, axis), axis, index, values, bounds)
    # The greatest of the positions that ask for a place does not depend on the order in which they arrive.
    positions = nodes.position(with_length([1] * len(index.shape), axis, index.shape[axis]))
    claims = nodes.broadcast(positions, index.shape)
    winners = Tensor(lookups.scatter(target.shape[axis], -1, index, claims, Scattering(axis, "max", bounds)))
    noting_indices(winners.node.inputs[1], index)
    won = lookups.gather(values, pointwise.maximum(winners, 0).node, Gathering(axis, Bounds.FILL))
    return over_corner(target, pointwise.where(winners >= 0, won, corner_of(target, index, axis)).node)


def is_written_in_place(index: Node, target: Node, axis: int, values: Node) -> bool:
    """Otherwise the indices are so many that a sort of them takes more memory and time than a claim for each place."""
    is_sparse = example(lookups.without_repeats(index, axis).size) * _SPARSE <= example(target.size)
    needs_no_sort = suits_atomics(index, values, Accumulating(axis, Bounds.FILL, method="last"))
    # A narrow float that is not rounded would be, in memory.
    return target.is_rounded and (is_sparse or needs_no_sort)


def written_at(whole: Node, seen: Node, axis: int, index: Node, values: Node, mode: Any) -> Tensor:
    """As `added_at`, but the last of equal indices replaces the old element."""
    result = added_at(whole, seen, axis, index, values, mode, method="last")
    return Tensor(whole) if result is whole else _LAST(Tensor(result), [whole, values, index], result.attrs)


def _of_last(grad: Tensor, result: Tensor, old: Tensor, new: Tensor, index: Tensor, how: Accumulating) -> Any:
    """Of equal indices, only the one that wins gets any."""
    seen, axis = lookups.seen_by(how, grad.node), how.axis
    _, order, ends = runs_of(index.node, axis, seen.shape[axis], Bounds.FILL)
    of_new = gather(seen, axis, ends, mode="fill").node
    if order is not None:
        terms, scattering = nodes.convert(of_new, working_dtype(grad.dtype)), Scattering(axis, "set", Bounds.FILL, True)
        of_new = nodes.convert(lookups.scatter(index.shape[axis], 0.0, order, terms, scattering), of_new.dtype)
    zeros = nodes.full(index.shape, 0, grad.dtype)
    return written_at(grad.node, seen, axis, index.node, zeros, Bounds.FILL), Tensor(of_new), None


_LAST = Composite("scatter", _of_last)


@tensor_function
def scatter_add(x: Any, /, axis: Any, index: Any, source: Any, *, mode: Any = "raise") -> Any:
    """As `scatter`, but all elements are added, with the same bits on every run. Narrow floats are summed in f32."""
    target, axis, index, values = scatter_operands(x, axis, index, source)
    return added_at(target, corner_of(target, index, axis), axis, index, values, mode)


def added_at(whole: Node, seen: Node, axis: int, index: Node, values: Node, mode: Any, **how: Any) -> Node:
    """`seen` is the view of `whole` that the indices are for. `how` may ask for another method than the sum."""
    if reaches_nothing(seen, index, axis, mode):
        return whole
    return noting_indices(lookups.accumulate(whole, seen, index, values, axis, bounds_of(mode), **how), index)


@tensor_function
def index_copy(x: Any, /, axis: Any, index: Any, source: Any, *, mode: Any = "raise") -> Any:
    """A copy of `x`, with the slices of `source` along the axis at the places that a vector of indices names."""
    target, index = node_of(x), index_node(index)
    if len(index.shape) > 1:
        raise ArgumentError(f"index_copy takes a vector of indices, not the shape {index.shape}")
    axis, rows = checked_axis(axis, len(target.shape)), node_of(source)
    index = nodes.reshape(index, [index.size])
    updates.check_rows(target, index, rows, axis)
    if example(index.size) > 1 and example(rows.size) < WIDE_ROW * example(index.size):
        # A claim for each of such short rows would take about as much memory as the array.
        spread, values = lookups.along(index, axis, rows.shape), nodes.cast(rows, target.dtype)
        if is_written_in_place(spread, target, axis, values):
            return written_at(target, target, axis, spread, values, mode)
    return updates.with_rows(target, index, rows, Gathering(axis, bounds_of(mode)))


def scatter_operands(x: Any, axis: Any, index: Any, source: Any) -> tuple[Node, int, Node, Node]:
    target, index, values = node_of(x), index_node(index), operand(source)
    axis = checked_axis(axis, len(target.shape))
    corner_of(target, index, axis)  # Raises if the indices do not fit.
    if not isinstance(values, Node):
        return target, axis, index, nodes.full(index.shape, values, target.dtype)
    return target, axis, index, corner_of(values, index) if values.shape else nodes.broadcast(values, index.shape)


def _check_rank(index: Node, array: Node) -> None:
    if len(index.shape) != len(array.shape):
        raise ArgumentError(f"indices of shape {index.shape} need as many axes as the array, of shape {array.shape}")


def corner_of(array: Node, index: Node, whole_axis: int | None = None) -> Node:
    """The part of an array that PyTorch pairs with these indices."""
    _check_rank(index, array)
    shape = index.shape if whole_axis is None else with_length(index.shape, whole_axis, array.shape[whole_axis])
    if longer := [axis for axis, (a, b) in enumerate(zip(shape, array.shape, strict=True)) if a > b]:
        raise ArgumentError(f"indices of shape {index.shape} exceed the shape {array.shape} along axis {longer[0]}")
    return nodes.strided(array, shape, row_major_strides(array.shape))


def over_corner(array: Node, corner: Node) -> Node:
    return corner if corner.shape == array.shape else nodes.place(corner, [0] * len(array.shape), array)


@tensor_function
def embedding(
    index: Any, table: Any, *, padding_idx: Any = None, max_norm: Any = None, norm_type: Any = 2, mode: Any = "raise"
) -> Any:
    """Rows of the table, scaled down to `max_norm` if their norm is greater. The table is never changed.

    As in PyTorch, `padding_idx` names a row that gets no gradient, and that is read like any other.
    """
    if len(shape := node_of(table).shape) != 2:
        raise ArgumentError(f"an embedding table has two axes, unlike the shape {shape}")
    if padding_idx is not None and not -shape[0] <= (row := as_integer(padding_idx, "padding_idx")) < shape[0]:
        raise ArgumentError(f"padding_idx {row} is out of range for a table of {shape[0]} rows")
    rows = take(table, index, 0, mode=mode)
    result = rows if max_norm is None or not rows.size else _renormalized(rows, max_norm, norm_type)
    return _EMBEDDING(result, [rows.node, index_node(index)], None if padding_idx is None else row, shape[0])


def _of_embedding(grad: Tensor, result: Tensor, rows: Tensor, index: Tensor, padding: int | None, count: int) -> Any:
    """As in PyTorch, the scaling to `max_norm` is not differentiated."""
    if padding is None:
        return grad, None
    is_padding = (index == padding % count) | (index == padding % count - count)
    return pointwise.where(is_padding[..., None], 0, grad), None


_EMBEDDING = Composite("embedding", _of_embedding)


def _renormalized(rows: Tensor, max_norm: Any, norm_type: Any) -> Tensor:
    if not rows.dtype.is_float:
        raise ArgumentError(f"max_norm needs a table of floats, not of {rows.dtype}")
    norms = _norms(rows, norm_type)
    scaled = rows * pointwise.where(norms > max_norm, max_norm / (norms + _NORM_EPS), 1)
    return Tensor(nodes.convert(scaled.node, rows.dtype))


def _norms(rows: Tensor, norm_type: Any) -> Any:
    """In the working dtype, so that no number beside them is rounded to a narrow one."""
    if not (is_number(norm_type) and (power := float(norm_type)) > 0):
        raise ArgumentError(f"norm_type must be a positive number, not {norm_type!r}")
    sizes = pointwise.abs(nodes.convert(rows.node, working_dtype(rows.dtype)))
    if power == math.inf:
        return reductions.max(sizes, -1, keepdims=True)
    if power == 1:
        return reductions.sum(sizes, -1, keepdims=True)
    total = reductions.sum(sizes**power, -1, keepdims=True)
    return pointwise.sqrt(total) if power == 2 else total ** (1 / power)


@tensor_function
def subscript_by_tensor(x: Tensor, items: Sequence[Any], *, integers_are_arrays: bool) -> Tensor:
    """Indexing where one of the items is an integer tensor, or where the first few are single integers."""
    if (
        sum(isinstance(item, Tensor) for item in items) > 1
        and isinstance(items[0], Tensor | int)
        and _are_single(items)
    ):
        return x[items[0]][tuple(items[1:])]
    sliced, axis, index, order = _taken_apart(x, items, integers_are_arrays)
    return Tensor(nodes.permute(take(sliced, index, axis).node, order))


def _are_single(items: Sequence[Any]) -> bool:
    return all(not item.shape for item in items if isinstance(item, Tensor))


@tensor_function
def assign_by_tensor(x: Tensor, items: Sequence[Any], value: Any, *, integers_are_arrays: bool) -> None:
    sliced, axis, index, order = _taken_apart(x, items, integers_are_arrays)
    shape = (*sliced.shape[:axis], *index.shape, *sliced.shape[axis + 1 :])
    given = creation.asarray(value, x.dtype).node
    extra = max(len(given.shape) - len(shape), 0)  # Both libraries drop leading axes of length 1.
    given = nodes.reshape(given, given.shape[extra:]) if math.prod(given.shape[:extra]) == 1 else given
    values = nodes.permute(nodes.broadcast(given, [shape[each] for each in order]), [*map(order.index, sorted(order))])
    rows = nodes.reshape(values, with_length(sliced.shape, axis, index.size))
    sliced.index_copy_(axis, index.reshape(index.size), Tensor(rows))


def _taken_apart(x: Tensor, items: Sequence[Any], integers_are_arrays: bool) -> tuple[Tensor, int, Tensor, list[int]]:
    """The view that the other items give, its axis that the tensor indexes, the tensor, and the result's axes."""
    place, *others = (place for place, item in enumerate(items) if isinstance(item, Tensor))
    if others or items[place].dtype is dtypes.bool_:
        raise UnsupportedError("only one tensor, of integers, can index a tensor; use rw.take_along_axis or rw.where")
    sliced = shapes.subscript(x, (*items[:place], slice(None), *items[place + 1 :]))
    is_integer = [not (item is None or item is Ellipsis or isinstance(item, slice)) for item in items]
    if any(item is Ellipsis for item in items[:place]):
        axis = sliced.ndim - 1 - is_integer[place:].count(False)
    else:
        axis = is_integer[:place].count(False)
    count, order = items[place].ndim, list(range(sliced.ndim - 1 + items[place].ndim))
    # NumPy alone counts an integer as an array too. The axes of arrays come first if anything stands between them.
    places = [place for place, flag in enumerate(is_integer) if flag]
    if places[-1] - places[0] >= len(places) and integers_are_arrays:
        order = [*order[axis : axis + count], *order[:axis], *order[axis + count :]]
    return sliced, axis, items[place], order
