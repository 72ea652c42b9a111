"""Finds a matmul, pointwise work, perhaps a softmax, and a second matmul, among any views and casts.

All the arrays between the matmuls have the same elements in some order. A `Placed` says which: its map goes from the
row-major position in the (batch, queries, keys) of the second matmul to that in the node.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.fusion.placed_nodes import Placed, is_pointwise_in
from rockwise.graph.graph import Node
from rockwise.graph.op import Op
from rockwise.graph.primitives import CAST, CONVERT, MEMBER, SCALAR, VIEW
from rockwise.graph.vectorization import is_elementwise
from rockwise.layout.strided import StridedMap, SubAxis
from rockwise.ops.matmul import MATMUL
from rockwise.ops.pointwise import DIVIDE, EXP, MULTIPLY, SOFTMAX_WEIGHT, SUBTRACT
from rockwise.ops.reductions import MAX, SOFTMAX, SUM

_MOST_NODES = 128  # Between the matmuls.
_FLOATS = (dtypes.f16, dtypes.bf16, dtypes.f32)


class Product(NamedTuple):
    """A matmul, or the transpose of one."""

    node: Node
    is_transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        batch, m, n = self.node.shape
        return (batch, n, m) if self.is_transposed else (batch, m, n)

    @property
    def factors(self) -> Sequence[Node]:
        """The left one and the right one. If the product is transposed, so is each of these."""
        return self.node.inputs[::-1] if self.is_transposed else self.node.inputs


class WrittenAttention(NamedTuple):
    first: Product  # Of the queries and the keys.
    second: Product  # Of the weights and the values.
    scores: Placed  # What the softmax takes, or without one the second matmul.
    between: Collection[Node]  # The nodes that follow from the first matmul, up to the second.
    has_softmax: bool


def matrices(shape: Sequence[int], is_transposed: bool) -> StridedMap:
    """Into an array of this shape, or of its transposes."""
    _, m, n = shape
    return StridedMap.flat(map(SubAxis, shape, (m * n, 1, m) if is_transposed else (m * n, n, 1)))


def find_attention(
    matmul: Node, users: Mapping[Node, Sequence[Node]], results: Container[Node], *, has_softmax: bool
) -> WrittenAttention | None:
    """With this as its second matmul. Nothing else may use its scores or its weights."""
    dtype = matmul.inputs[0].dtype
    if dtype not in _FLOATS or not _is_plain(matmul, dtype):
        return None
    for second in (Product(matmul, False), Product(matmul, True)):
        weights, values = second.factors
        shape = *second.shape[:2], matmul.inputs[0].shape[2]
        placed = Placed(weights, matrices(shape, second.is_transposed))
        if not (scores := _Softmax(shape, dtype).input_of(placed) if has_softmax else placed):
            continue
        products = list(_products_under(scores, shape, dtype))
        # Two products under a gate do better as one launch of their own.
        for first in products if has_softmax or len({x.node for x in products}) == 1 else ():
            between = _nodes_between(first.node, matmul, users, results)
            product = Placed(first.node, matrices(shape, first.is_transposed))
            if between and values not in between and is_pointwise_in(product, scores, between):
                return WrittenAttention(first, second, scores, between, has_softmax)
    return None


def _is_plain(matmul: Node, dtype: DType) -> bool:
    return matmul.op is MATMUL and matmul.attrs is None and all(x.dtype is dtype for x in matmul.inputs)


class _Softmax:
    """`exp(x - max(x))`, over its sum. The kernel rounds the weights to `dtype`, so casts to that may lie between."""

    def __init__(self, shape: Sequence[int], dtype: DType) -> None:
        self._dtype, rows, columns = dtype, shape[0] * shape[1], shape[2]
        self._rows = rows, columns
        self._whole, self._by_row = (
            StridedMap.identity(rows * columns),
            StridedMap.flat([SubAxis(rows, 1), SubAxis(columns, 0)]),
        )

    def input_of(self, weights: Placed) -> Placed | None:
        for exponentials, total in self._quotients(self._plain(weights)):
            shifted = self._plain(exponentials.inputs()[0]) if exponentials.node.op in (EXP, SOFTMAX_WEIGHT) else None
            if shifted is None or shifted.node.op is not SUBTRACT:
                continue
            scores, peak = shifted.inputs()
            scores = self._plain(scores, may_round=False)
            of_peak = self._reduced(peak, SOFTMAX, 0) or self._reduced(peak, MAX, 0)
            if of_peak is None or self._plain(of_peak, may_round=False) != scores:
                continue
            of_total = self._reduced(total, SUM, 0)
            if self._reduced(total, SOFTMAX, 1) == of_peak or (of_total and self._plain(of_total) == exponentials):
                return scores
        return None

    def _quotients(self, x: Placed) -> Iterator[tuple[Placed, Placed]]:
        if x.node.op is DIVIDE:
            yield self._plain(x.inputs()[0]), x.inputs()[1]
        for dividend, factor in (x.inputs(), x.inputs()[::-1]) if x.node.op is MULTIPLY else ():
            if (factor := self._plain(factor)).node.op is DIVIDE:
                one, divisor = factor.inputs()
                if (number := self._plain(one).node).op is SCALAR and number.attrs.spelling in ("1", "1.0"):
                    yield self._plain(dividend), divisor

    def _reduced(self, x: Placed, op: Op, member: int) -> Placed | None:
        """What it is reduced from, if that is along the keys."""
        node, mapping = self._plain(x)
        if node.op is not MEMBER or node.attrs != member or node.inputs[0].op is not op or mapping != self._by_row:
            return None
        (rows,) = node.inputs[0].inputs
        return Placed(rows, self._whole) if rows.shape == self._rows else None

    def _plain(self, x: Placed, *, may_round: bool = True) -> Placed:
        """Below views, and conversions that keep the values."""
        while True:
            op, dtype = x.node.op, x.node.dtype
            if op is VIEW and (below := x.under_view()):
                x = below
            elif op in (CAST, CONVERT) and dtype in _FLOATS and x.node.inputs[0].dtype in _FLOATS:
                if op is CAST and dtype is not dtypes.f32 and not (may_round and dtype is self._dtype):
                    return x
                (x,) = x.inputs()
            else:
                return x


def _products_under(scores: Placed, shape: Sequence[int], dtype: DType) -> Iterator[Product]:
    """Of several, as with relative positions, one is the attention's and the others are a bias."""
    pending, seen = [scores], set[Placed]()
    while pending and len(seen) < _MOST_NODES:
        if (x := pending.pop(0)) in seen:
            continue
        seen.add(x)
        if x.node.op is VIEW:
            pending += filter(None, [x.under_view()])
        elif is_elementwise(x.node):
            pending += x.inputs()
        elif _is_plain(x.node, dtype):
            for product in (Product(x.node, False), Product(x.node, True)):
                if product.shape == tuple(shape) and x.map == matrices(shape, product.is_transposed):
                    yield product


def _nodes_between(
    first: Node, second: Node, users: Mapping[Node, Sequence[Node]], results: Container[Node]
) -> dict[Node, None] | None:
    """None unless all that follows from the first passes through the second."""
    found, pending = {first: None}, [first]
    while pending:
        if (node := pending.pop()) in results or len(found) > _MOST_NODES:
            return None
        pending += (new := [x for x in users[node] if x is not second and x not in found])
        found |= dict.fromkeys(new)
    return found
