"""Matrix multiplication. Pointwise work on the result becomes the GEMM's epilogue."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from rockwise.base.dtypes import DType, as_dtype
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.base.matmul_rules import accumulator_dtype, broadcast_shapes, check_precision, matmul_shape, result_dtype
from rockwise.base.symbolic import is_always_one
from rockwise.graph import nodes
from rockwise.graph.differentiation import GradientOf
from rockwise.graph.graph import Node
from rockwise.graph.operands import as_operand, strides_and_offset, strides_of_view
from rockwise.graph.primitives import CONVERT, VIEW, Contraction
from rockwise.graph.tensor import Tensor
from rockwise.layout.strided import StridedMap, SubAxis
from rockwise.ops.base import node_of, tensor_function
from rockwise.ops.packed_matmul import packed_matmul
from rockwise.runtime.packed_weight import PackedWeight


class _Matmul(Contraction):
    is_plain = True

    def gradient(self, node: Node, grad: Tensor) -> Sequence[Any]:
        (a, b), (batch, m, n) = node.inputs, node.shape
        rounded, k = rounded_gradient(grad.node, a.dtype), a.shape[2]
        of_a = self._like(a, rounded, transposed(b), node.attrs)
        repeated = nodes.under_reshapes(b)
        is_shared = repeated.op is VIEW and repeated.attrs == StridedMap.flat([SubAxis(batch, 0), SubAxis(k * n, 1)])
        if not is_shared or repeated.inputs[0].size != k * n:
            return of_a, self._like(b, transposed(a), rounded, node.attrs)
        # A matrix that the whole batch shares gets its sum from the matmul itself.
        shared, rows = repeated.inputs[0], nodes.reshape(a, (1, batch * m, k))
        operands = transposed(rows), nodes.reshape(rounded, (1, batch * m, n))
        of_b = self._like(nodes.reshape(shared, (1, k, n)), *operands, node.attrs)
        return of_a, GradientOf(shared, of_b.reshape(shared.shape))

    def _like(self, operand: Node, left: Node, right: Node, precision: str | None) -> Tensor:
        """`left @ right`. For an operand that is a transpose it is computed transposed, and so needs no copy."""
        if is_transposed := is_a_transpose(operand):
            left, right = transposed(right), transposed(left)
        shape = (*left.shape[:2], right.shape[2])
        result = nodes.convert(
            nodes.add(self, [left, right], shape, accumulator_dtype(left.dtype), precision), left.dtype
        )
        return Tensor(transposed(result) if is_transposed else result)


def is_a_transpose(matrices: Node) -> bool:
    source, views = nodes.under_views(matrices)
    found = strides_of_view(matrices.shape, [x.attrs for x in views], [source.size], [1])
    return found is not None and found[0][1] == 1 and found[0][2] > 1


def transposed(matrices: Node) -> Node:
    return nodes.permute(matrices, (0, 2, 1))


def rounded_gradient(node: Node, dtype: DType) -> Node:
    """Rounded to the operands' dtype. A value that was only widened is read where it is."""
    if dtype.bits < 16:
        raise UnsupportedError(f"a matmul of {dtype} has no gradient, which would have to be rounded to that")
    source, views = nodes.under_views(node)
    if source.op is CONVERT and source.inputs[0].dtype is dtype:
        return as_operand(nodes.with_views(source.inputs[0], views))
    return nodes.with_views(nodes.cast(source, dtype), views)


MATMUL = _Matmul("matmul")


@tensor_function
def matmul(a: Any, b: Any, *, out: Any = None, out_dtype: Any = None, precision: str | None = None) -> Any:
    """The matrix product, with NumPy's rules for 1-D operands and for broadcasting leading axes.

    It runs on the arrays' GPU and current stream, or in the simulator for host arrays. The accumulator has 32 bits
    or more. `out` must have the result's shape and dtype. `precision` may be "tf32" for f32, or "fast" for fp8.
    """
    left, right = node_of(a), node_of(b)
    check_precision(precision)
    shape = matmul_shape(left.shape, right.shape, left.dtype, right.dtype)
    dtype = result_dtype(left.dtype) if out_dtype is None else as_dtype(out_dtype)
    if not (left.size and right.size):
        result = nodes.full(shape, 0, dtype)
    else:
        left = nodes.reshape(left, (1, *left.shape)) if len(left.shape) == 1 else left
        right = nodes.reshape(right, (*right.shape, 1)) if len(right.shape) == 1 else right
        operands = _with_one_batch_axis(as_operand(left), as_operand(right))
        (batch, m, _), n = operands[0].shape, operands[1].shape[2]
        result = nodes.add(MATMUL, operands, (batch, m, n), accumulator_dtype(left.dtype), precision)
    result = nodes.convert(nodes.reshape(result, shape), dtype)
    if out is None:
        return result
    if not isinstance(out, Tensor):
        raise ArgumentError(f"out must be an argument of the fused function, of {dtype}{list(shape)}, unlike {out!r}")
    if out.shape != shape:
        shapes = f"{node_of(a).shape} and {node_of(b).shape}"
        raise ArgumentError(f"out has shape {out.shape}, but the product of {shapes} has shape {shape}")
    if out.dtype is not dtype:
        advice = "" if out_dtype else f"; pass out_dtype='{out.dtype}' if that is meant"
        raise ArgumentError(f"out has dtype {out.dtype}, but the product has dtype {dtype}{advice}")
    return out.copy_(Tensor(result))


def _with_one_batch_axis(left: Node, right: Node) -> list[Node]:
    """An operand that no strides can describe in this form will be copied."""
    (m, k), n = left.shape[-2:], right.shape[-1]
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2]) or ()
    left, of_right = (
        nodes.broadcast(left, (*batch, m, k)),
        (*[1] * len(batch), *right.shape[:-2])[len(right.shape) - 2 :],
    )
    # Matrices that share their b are just more rows, and that fills the tiles better.
    kept = max((axis + 1 for axis, size in enumerate(of_right) if not is_always_one(size)), default=0)
    rows = nodes.reshape(left, (math.prod(batch[:kept]), math.prod(batch[kept:]) * m, k))
    if not strides_and_offset(rows) and strides_and_offset(apart := nodes.reshape(left, (math.prod(batch), m, k))):
        rows, kept = apart, len(batch)
    spread = nodes.broadcast(nodes.reshape(right, (*of_right[:kept], k, n)), (*batch[:kept], k, n))
    return [rows, nodes.reshape(spread, (rows.shape[0], k, n))]


@tensor_function
def linear(x: Any, w: Any, bias: Any = None, *, precision: str | None = None) -> Any:
    """`x @ w.T + bias`, in one kernel. `w` is stored n x k, or comes from `pack_weight`.

    Only a float bias on integers changes the dtype.
    """
    if isinstance(w, PackedWeight):
        result = packed_matmul(node_of(x), w, precision)
    elif len((weights := node_of(w)).shape) == 2:
        result = matmul(x, nodes.permute(weights, (1, 0)), precision=precision)
    else:
        raise ArgumentError(f"linear takes w of shape (n, k), not {weights.shape}")
    if bias is None:
        return result
    total = (result + Tensor(nodes.broadcast(node_of(bias), result.shape))).node
    return total if total.dtype.is_float and not result.node.dtype.is_float else nodes.convert(total, result.dtype)
