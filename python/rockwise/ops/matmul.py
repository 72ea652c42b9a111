"""Matrix products inside a fusion. Pointwise work on the result becomes the GEMM's epilogue."""

from __future__ import annotations

import math
from typing import Any

from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import ArgumentError
from rockwise.base.matmul_rules import accumulator_dtype, check_precision, matmul_shape, result_dtype
from rockwise.graph import nodes
from rockwise.graph.graph import Node, current_graph
from rockwise.graph.operands import as_factor
from rockwise.graph.tensor import Tensor
from rockwise.ops.base import node_of, tensor_function

_WHY_STORED = "a matrix product, or attention, reads its operands from memory, by strides"


def traced_matmul(a: Any, b: Any, out: Any, out_dtype: Any, precision: str | None) -> Tensor:
    left, right = node_of(a), node_of(b)
    check_precision(precision)
    shape = matmul_shape(left.shape, right.shape, left.dtype, right.dtype)
    dtype = result_dtype(left.dtype) if out_dtype is None else as_dtype(out_dtype)
    if not (left.size and right.size):
        sums = nodes.full(shape, 0, dtype)
    else:
        left = nodes.reshape(left, (1, *left.shape)) if len(left.shape) == 1 else left
        right = nodes.reshape(right, (*right.shape, 1)) if len(right.shape) == 1 else right
        factors = _factors(_in_memory(left), _in_memory(right))
        (batch, m, _), n = factors[0].shape, factors[1].shape[2]
        sums = nodes.reshape(
            nodes.add("product", factors, (batch, m, n), accumulator_dtype(left.dtype), precision), shape
        )
    result = Tensor(nodes.convert(sums, dtype))
    if out is None:
        return result
    if not isinstance(out, Tensor) or (out.shape, out.dtype) != (shape, dtype):
        raise ArgumentError(f"out must be an argument of the fused function, of {dtype}{list(shape)}, unlike {out!r}")
    return out.copy_(result)


def _factors(left: Node, right: Node) -> list[Node]:
    """Both with exactly one batch axis."""
    (m, k), n = left.shape[-2:], right.shape[-1]
    if right.size == k * n and _is_strided(rows := nodes.reshape(left, (1, left.size // k, k))):
        return [rows, _strided(nodes.reshape(right, (1, k, n)))]  # Matrices that share their b are just more rows.
    batch = nodes.common_shape([nodes.position(left.shape[:-2]), nodes.position(right.shape[:-2])])
    spread = nodes.broadcast(left, (*batch, m, k)), nodes.broadcast(right, (*batch, k, n))
    return [_strided(nodes.reshape(node, (math.prod(batch), *node.shape[-2:]))) for node in spread]


def by_strides(node: Node) -> Node:
    """The same values, where a whole kernel can read them."""
    return _strided(_in_memory(node))


def _in_memory(node: Node) -> Node:
    """The same views, on an input or on a stored node."""
    result, views = nodes.under_views(node)
    if result.operation not in ("input", "call") and result.detail is not _WHY_STORED:
        result = _stored(result)
    return nodes.with_views(result, views)


def _stored(node: Node) -> Node:
    return nodes.add("stored", [nodes.cast(node, node.dtype)], node.shape, node.dtype, _WHY_STORED)


def _is_strided(node: Node) -> bool:
    source, graph = nodes.under_views(node)[0], current_graph.get()
    assert graph is not None
    return as_factor(node, graph.input_strides.get(source)) is not None


def _strided(node: Node) -> Node:
    return node if _is_strided(node) else _stored(node)


@tensor_function
def linear(x: Any, w: Any, bias: Any = None, *, precision: str | None = None) -> Any:
    """`x @ w.T + bias`, in one kernel. `w` is stored n x k. Only a float bias on integers changes the dtype."""
    weights = node_of(w)
    if len(weights.shape) != 2:
        raise ArgumentError(f"linear takes w of shape (n, k), not {weights.shape}")
    result = traced_matmul(x, nodes.permute(weights, (1, 0)), None, None, precision)
    if bias is None:
        return result
    total = (result + Tensor(nodes.broadcast(node_of(bias), result.shape))).node
    return total if total.dtype.is_float and not result.node.dtype.is_float else nodes.convert(total, result.dtype)
