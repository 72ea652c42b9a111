"""Sorting and top-k along one axis. Both are stable, and NaN is the largest value."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.base.symbolic import Size, Symbolic
from rockwise.graph import lookups, nodes
from rockwise.graph.graph import Node, working_dtype
from rockwise.graph.primitives import Bounds, RowFunction, Scattering
from rockwise.graph.scalars import as_integer
from rockwise.graph.tensor import Tensor
from rockwise.ops.base import node_of, tensor_function
from rockwise.ops.scans import Rows

LONGEST_ROW = 1 << 30  # A key has 31 bits for a position, and a tile may hang over the end.


class Ordering(NamedTuple):
    """The attributes of a sort."""

    dtype: DType  # It holds every value exactly.
    is_descending: bool
    k: Size | None  # Of a top-k.
    greatest: Size | None = None  # Of indices, none of which is negative.

    def __str__(self) -> str:
        return ("descending" if self.is_descending else "ascending") + f", first {self.k}" * (self.k is not None)


class _Sort(RowFunction):
    """Its members are the values, and the positions that they came from."""

    def member_dtypes(self, inputs: Sequence[Node]) -> list[DType]:
        return [inputs[0].dtype, dtypes.i32]

    def gradient(self, node: Node, grad: Mapping[int, Tensor]) -> Sequence[Tensor]:
        """No two positions are equal, so the order of the scatter does not matter."""
        positions = nodes.along_rows(self, node.inputs, node.shape[1], node.attrs)[1]
        terms = nodes.convert(grad[0].node, working_dtype(grad[0].dtype))
        scattering = Scattering(1, "set", Bounds.FILL, is_distinct=True)
        return [Tensor(lookups.scatter(node.inputs[0].shape[1], 0.0, positions, terms, scattering))]


SORT = _Sort("sort")


def _check_length(rows: Rows) -> None:
    if rows.length > LONGEST_ROW:
        raise UnsupportedError(f"an axis of {rows.length} elements is too long to sort; the limit is {LONGEST_ROW}")


def sorted_indices(indices: Node, axis: int, greatest: Size) -> list[Node]:
    """Integers from 0 to `greatest` in order, and the i32 positions that they came from."""
    _check_length(rows := Rows(indices, axis))
    return rows.apply(SORT, [rows.matrix], rows.length, Ordering(indices.dtype, False, None, greatest))


def _sorted(x: Any, axis: Any, is_descending: Any, count: Size | None = None) -> tuple[Node, Node]:
    rows = Rows(node := node_of(x), axis)
    if count is not None and not 0 <= count <= rows.length:
        raise ArgumentError(f"k is {count}, but must be from 0 to {rows.length}, the length of axis {axis}")
    _check_length(rows)
    ordering = Ordering(node.storage_dtype, bool(is_descending), count)
    values, positions = rows.apply(SORT, [rows.matrix], rows.length if count is None else count, ordering)
    return values, nodes.convert(positions, dtypes.i64)


@tensor_function
def sort(x: Any, /, axis: Any = -1, descending: Any = False) -> Any:
    """The values in order. NaN is the largest."""
    return _sorted(x, axis, descending)[0]


@tensor_function
def argsort(x: Any, /, axis: Any = -1, descending: Any = False) -> Any:
    """The i64 positions that sort `x`. Equal values keep their order."""
    return _sorted(x, axis, descending)[1]


@tensor_function
def topk(x: Any, /, k: Any, axis: Any = -1, largest: Any = True) -> Any:
    """The k largest or smallest values, in order, and their i64 positions. Of equal values, the first wins."""
    return _sorted(x, axis, largest, k if type(k) is Symbolic else as_integer(k, "k"))
