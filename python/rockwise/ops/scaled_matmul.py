"""The product of block-scaled fp4 and fp8 matrices."""

from __future__ import annotations

from typing import Any

from rockwise.base import dtypes
from rockwise.base.errors import ArgumentError
from rockwise.graph.graph import Node
from rockwise.graph.opaque import Call, Opaque, ResultType
from rockwise.graph.operands import as_operand
from rockwise.graph.tensor import Tensor
from rockwise.ops.base import tensor_function
from rockwise.targets.matrix import SCALE_BLOCK

SCALED_MATMUL = Opaque("scaled_matmul")  # Its options say whether a and b hold two e2m1 in each byte.
LABELS = ("a", "a_scale", "b", "b_scale", "the result")
_DATA_TYPES = (dtypes.e2m1, dtypes.e4m3, dtypes.e5m2, dtypes.e4m3fnuz, dtypes.e5m2fnuz)


@tensor_function
def scaled_matmul(a: Any, a_scale: Any, b: Any, b_scale: Any, are_packed: tuple[bool, bool] = (False, False)) -> Any:
    """The f32 product of an m x k and a k x n matrix of e2m1 or fp8, with an e8m0 scale for each 32 elements of k.

    `a_scale` is m x k/32 and `b_scale` is k/32 x n. e2m1 comes one to a byte from ml_dtypes, or as PyTorch's
    `float4_e2m1fn_x2`, which is packed along k and so has k/2 in its shape. The two dtypes may differ.
    """
    for label, value in zip(LABELS, (a, a_scale, b, b_scale), strict=False):
        if not isinstance(value, Tensor):
            raise ArgumentError(f"cannot use {label}: it is a {value.__class__.__name__}, not an array")
    inputs = [x.node for x in (a, a_scale, b, b_scale)]
    result = ResultType(_result_shape(inputs, are_packed), dtypes.f32)
    return SCALED_MATMUL(list(map(as_operand, inputs)), Call((result,), are_packed))[0]


def _result_shape(inputs: list[Node], are_packed: tuple[bool, bool]) -> tuple[int, int]:
    a, a_scale, b, b_scale = inputs
    for label, node in zip(LABELS, inputs, strict=False):
        if len(node.shape) != 2:
            raise ArgumentError(f"{label} has shape {node.shape}, but scaled_matmul takes matrices")
    for label, node, is_packed in zip("ab", (a, b), are_packed, strict=True):
        if not is_packed and node.dtype not in _DATA_TYPES:
            known = " ".join(dtype.name for dtype in _DATA_TYPES)
            raise ArgumentError(f"{label} has dtype {node.dtype}, but scaled_matmul takes {known}")
    m, n, k, b_rows = a.shape[0], b.shape[1], a.shape[1] << are_packed[0], b.shape[0] << are_packed[1]
    if k != b_rows:
        shapes = f"cannot multiply a of shape {a.shape} by b of shape {b.shape}"
        raise ArgumentError(f"{shapes}: a has k = {k}, but b has k = {b_rows}")
    if k % SCALE_BLOCK:
        raise ArgumentError(f"k = {k} is no multiple of {SCALE_BLOCK}, the number of elements that share a scale")
    blocks = k // SCALE_BLOCK
    for label, node, shape in (("a_scale", a_scale, (m, blocks)), ("b_scale", b_scale, (blocks, n))):
        if node.dtype is not dtypes.e8m0:
            raise ArgumentError(f"{label} has dtype {node.dtype}, but scales are e8m0 (float8_e8m0fnu)")
        if node.shape != shape:
            raise ArgumentError(f"{label} has shape {node.shape}, but m, n, k = {m}, {n}, {k} needs {shape}")
    return m, n
