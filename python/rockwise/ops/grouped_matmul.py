"""The products of a mixture of experts: one axis is cut into groups, whose ends are on the device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rockwise.base import dtypes
from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.base.matmul_rules import accumulator_dtype, result_dtype
from rockwise.base.symbolic import Size
from rockwise.graph import nodes
from rockwise.graph.graph import Node
from rockwise.graph.operands import as_operand
from rockwise.graph.primitives import Contraction
from rockwise.graph.tensor import Tensor
from rockwise.ops.base import node_of, tensor_function
from rockwise.ops.checked_numbers import below
from rockwise.ops.indexing import index_node
from rockwise.ops.matmul import is_a_transpose, matmul, rounded_gradient
from rockwise.ops.pointwise import where
from rockwise.ops.shapes import pad


class _GroupedRows(Contraction):
    """Of a (rows, k), the weights (groups, n, k) and the ends. Each group of rows has its own weights."""

    def contiguous_axes(self, node: Node, position: int) -> Sequence[int]:
        operand = node.inputs[position]
        k_axis = len(operand.shape) - 1
        return () if position == 2 else (k_axis,) if operand.dtype.bits == 8 else (k_axis, k_axis - 1)

    def gradient(self, node: Node, grad: Tensor) -> Sequence[Any]:
        (a, weights, ends), rounded = (
            map(Tensor, node.inputs),
            Tensor(rounded_gradient(grad.node, node.inputs[0].dtype)),
        )
        of_weights = _by_terms(a, rounded, ends).mT if is_a_transpose(weights.node) else _by_terms(rounded, a, ends)
        return _by_rows(rounded, weights.mT, ends), of_weights, None


class _GroupedTerms(Contraction):
    """Of a (k, m), b (k, n) and the ends. Each group of k gives a matrix of its own."""

    def contiguous_axes(self, node: Node, position: int) -> Sequence[int]:
        """A group starts anywhere, so vectors along k would not be aligned."""
        return (1,) if position < 2 else ()

    def gradient(self, node: Node, grad: Tensor) -> Sequence[Any]:
        (a, b, ends), rounded = map(Tensor, node.inputs), Tensor(rounded_gradient(grad.node, node.inputs[0].dtype))
        return _by_rows(b, rounded, ends), _by_rows(a, rounded.mT, ends), None


GROUPED_ROWS, GROUPED_TERMS = _GroupedRows("grouped_matmul"), _GroupedTerms("grouped_terms_matmul")


def _by_rows(a: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    return _product(GROUPED_ROWS, a, weights, ends, (a.shape[0], weights.shape[1]))


def _by_terms(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return _product(GROUPED_TERMS, a, b, ends, (ends.size, a.shape[1], b.shape[1]))


def _product(op: Contraction, a: Tensor, b: Tensor, ends: Tensor, shape: Sequence[Size]) -> Tensor:
    if not (a.size and b.size and ends.size):
        return Tensor(nodes.full(shape, 0, accumulator_dtype(a.dtype)))
    return Tensor(nodes.add(op, [as_operand(a.node), as_operand(b.node), ends.node], shape, accumulator_dtype(a.dtype)))


@tensor_function
def grouped_matmul(a: Any, b: Any, offsets: Any = None, *, out_dtype: Any = None) -> Any:
    """As `torch._grouped_mm`. `offsets` holds the end of each group, and stays on the device.

    (m, k) by (groups, k, n) cuts the rows, and (groups, m, k) by (k, n) the columns; what lies past the last end is 0.
    (m, k) by (k, n) cuts k, and gives (groups, m, n). Two operands with three axes take no offsets.
    """
    a, b = Tensor(node_of(a)), Tensor(node_of(b))
    shapes = f"a of shape {a.shape} by b of shape {b.shape}"
    if not {a.ndim, b.ndim} <= {2, 3}:
        raise ArgumentError(f"cannot multiply {shapes} in groups: each needs two or three axes")
    if a.dtype is not b.dtype:
        raise ArgumentError(f"a has dtype {a.dtype} and b has dtype {b.dtype}; cast one of them to the other's")
    if a.shape[-1] != b.shape[-2]:
        raise ArgumentError(f"cannot multiply {shapes}: a has k = {a.shape[-1]}, but b has k = {b.shape[-2]}")
    if (offsets is None) != (a.ndim == b.ndim == 3):
        raise ArgumentError(f"to multiply {shapes} in groups, pass {'' if offsets is None else 'no '}offsets")
    if offsets is None:
        if a.shape[0] != b.shape[0]:
            raise ArgumentError(f"cannot multiply {shapes}: they have different counts of groups")
        return matmul(a, b, out_dtype=out_dtype)
    if not (a.dtype.is_float or a.dtype is dtypes.i8):
        raise UnsupportedError(f"grouped_matmul takes floats or i8, not {a.dtype}")
    given, batched = index_node(offsets, "offsets"), max(a, b, key=lambda x: x.ndim)
    if len(given.shape) != 1 or (batched.ndim == 3 and given.shape[0] != batched.shape[0]):
        raise ArgumentError(f"offsets has shape {given.shape}, but must have one end for each group of {shapes}")
    dtype = result_dtype(a.dtype) if out_dtype is None else as_dtype(out_dtype)
    if b.ndim == 3:
        return nodes.convert(_by_rows(a, b.mT, _checked_ends(given, a.shape[0])).node, dtype)
    if a.ndim == 3:
        return Tensor(nodes.convert(_by_rows(b.mT, a, _checked_ends(given, b.shape[1])).node, dtype)).mT
    return nodes.convert(_by_terms(a.mT, b, _checked_ends(given, a.shape[1])).node, dtype)


def _checked_ends(offsets: Node, length: Size) -> Tensor:
    """An end that comes before the previous one counts as the index -1."""
    if not offsets.size:
        return Tensor(offsets)
    ends = Tensor(offsets).astype(dtypes.promote(offsets.dtype, dtypes.i32))
    return below(offsets, length + 1, where(ends < pad(ends, (1, -1)), -1, ends).node)
