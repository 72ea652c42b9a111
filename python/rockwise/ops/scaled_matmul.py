"""The product of fp8 or fp4 matrices that have scales."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from rockwise.base import dtypes
from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import ArgumentError
from rockwise.base.symbolic import Size, ceil_div, is_zero
from rockwise.graph import nodes
from rockwise.graph.graph import Node
from rockwise.graph.operands import as_operand
from rockwise.graph.primitives import Contraction
from rockwise.graph.tensor import Tensor
from rockwise.ops.base import tensor_function
from rockwise.ops.matmul import matmul
from rockwise.targets.matrix import SCALE_BLOCKS

LABELS = ("a", "a_scale", "b", "b_scale", "the result")
F32_BLOCK = 128  # The side of a block that shares an f32 scale.
_FP8 = (dtypes.e4m3, dtypes.e5m2, dtypes.e4m3fnuz, dtypes.e5m2fnuz)

# Both take a, b and then their scales, each with k as its last axis, and give 1 x m x n.
SCALED_MATMUL = Contraction("scaled_matmul")  # With e8m0 or e4m3 scales. Its attributes say which operands are packed.


class Blocks(NamedTuple):
    """How many rows of a, and columns of b, share a scale. None if the operand has no scales that vary along k."""

    a: int | None
    b: int | None


class _BlockMatmul(Contraction):
    def contiguous_axes(self, node: Node, position: int) -> Sequence[int]:
        return (1,) if position < 2 else ()


BLOCK_MATMUL = _BlockMatmul("block_matmul")  # With an f32 scale for each 128 of k. Its attributes are `Blocks`.


@tensor_function
def scaled_matmul(
    a: Any,
    a_scale: Any,
    b: Any,
    b_scale: Any,
    are_packed: tuple[bool, bool] = (False, False),
    *,
    out_dtype: Any = "f32",
) -> Any:
    """The product of an m x k and a k x n matrix, each of whose elements is multiplied by the scale of its block.

    f32 scales are for fp8. Along each axis, such a scale has the length 1, or one element for each 128. Along m and n
    it may also have one for each row or column.

    e8m0 scales are for e2m1 and fp8, and are m x k/32 and k/32 x n. e2m1 comes one to a byte from ml_dtypes, or as
    PyTorch's `float4_e2m1fn_x2`, which is packed along k and so has k/2 in its shape. The two dtypes may differ.

    e4m3 scales are for e2m1, as in NVFP4, and are m x k/16 and k/16 x n. A negative one counts as NaN.
    """
    for label, value in zip(LABELS, (a, a_scale, b, b_scale), strict=False):
        if not isinstance(value, Tensor):
            raise ArgumentError(f"cannot use {label}: it is a {value.__class__.__name__}, not an array")
    if not (dtype := as_dtype(out_dtype)).is_float or dtype in (dtypes.e2m1, dtypes.e8m0):
        raise ArgumentError(f"out_dtype is {dtype}, but must be a float of 8 bits or more, with a sign")
    if a_scale.dtype is dtypes.f32 and b_scale.dtype is dtypes.f32 and not any(are_packed):
        return nodes.convert(with_f32_scales(a, a_scale, b, b_scale).node, dtype)
    return nodes.convert(_with_block_scales(a.node, a_scale.node, b.node, b_scale.node, are_packed), dtype)


def with_f32_scales(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, precision: str | None = None) -> Tensor:
    """Scales that do not vary along k are left to the epilogue. `precision` applies if all are of that kind."""
    m, n, k = _sizes(a.node, b.node, (False, False))
    for label, operand in zip("ab", (a, b), strict=True):
        if operand.dtype is dtypes.e2m1:
            raise ArgumentError(f"{label} is e2m1, whose scales must be e8m0 or e4m3, and not f32")
    of_a, of_b = _Scale.of("a", a_scale.node, m, k), _Scale.of("b", b_scale.node, n, k)
    blocks = Blocks(*(x.lines if x.varies_along_k else None for x in (of_a, of_b)))
    if not (m and n and k):
        return Tensor(nodes.full((m, n), 0, dtypes.f32))
    if blocks == (None, None) and a.dtype is b.dtype:
        result = matmul(a, b, out_dtype=dtypes.f32, precision=precision)
    else:
        inputs = [a.node, b.T.node, *(x.node for x in (of_a, of_b) if x.varies_along_k)]
        result = Tensor(_product(BLOCK_MATMUL, inputs, blocks))
    result = result if of_a.varies_along_k else result * of_a.of_each_line(m)
    return result if of_b.varies_along_k else result * of_b.of_each_line(n).T


class _Scale(NamedTuple):
    """The f32 scales of one operand, as a matrix whose last axis is along k."""

    node: Node
    lines: int  # How many rows of a, or columns of b, share one.
    varies_along_k: bool

    @staticmethod
    def of(operand: str, scale: Node, length: Size, k: Size) -> _Scale:
        way = 1 if operand == "a" else -1
        if len(scale.shape) < 2 and scale.size == 1:
            scale = nodes.reshape(scale, (1, 1))
        allowed = (length, ceil_div(length, F32_BLOCK), 1), (ceil_div(k, F32_BLOCK), 1)
        sizes = zip(scale.shape[::way], allowed, strict=False)
        if len(scale.shape) != 2 or not all(any(is_zero(size - x) for x in each) for size, each in sizes):
            rows, columns = (" or ".join(dict.fromkeys(map(str, each))) for each in allowed[::way])
            needed = f"{operand} of shape {(length, k)[::way]} needs ({rows}, {columns})"
            raise ArgumentError(f"{operand}_scale has shape {scale.shape}, but {needed}")
        count, steps = scale.shape[::way]
        node = nodes.permute(scale, (0, 1)[::way])
        if count == 1 and steps != 1:
            node = nodes.broadcast(node, (ceil_div(length, F32_BLOCK), steps))
        return _Scale(node, 1 if count != 1 and is_zero(count - length) else F32_BLOCK, steps != 1)

    def of_each_line(self, length: Size) -> Tensor:
        """A column that broadcasts over so many lines."""
        if (count := self.node.shape[0]) == 1:
            return Tensor(self.node)
        repeated = nodes.reshape(nodes.broadcast(self.node, (count, self.lines)), (count * self.lines,))
        return Tensor(nodes.strided(repeated, (length, 1), (1, 0)))


def _with_block_scales(a: Node, a_scale: Node, b: Node, b_scale: Node, are_packed: tuple[bool, bool]) -> Node:
    m, n, k = _sizes(a, b, are_packed)
    are_fp4 = all(is_packed or x.dtype is dtypes.e2m1 for x, is_packed in zip((a, b), are_packed, strict=True))
    is_nvfp4 = are_fp4 and a_scale.dtype is b_scale.dtype is dtypes.e4m3
    for label, node in (("a_scale", a_scale), ("b_scale", b_scale)):
        if node.dtype is not dtypes.e8m0 and not is_nvfp4:
            allowed = "scales are e8m0 (float8_e8m0fnu), or both f32 for fp8 operands, or both e4m3 for e2m1 operands"
            raise ArgumentError(f"{label} has dtype {node.dtype}, but {allowed}")
    if k % (block := SCALE_BLOCKS[a_scale.dtype]):
        raise ArgumentError(f"k = {k} is no multiple of {block}, the number of elements that share a scale")
    blocks = k // block
    for label, node, shape in (("a_scale", a_scale, (m, blocks)), ("b_scale", b_scale, (blocks, n))):
        if node.shape != shape:
            raise ArgumentError(f"{label} has shape {node.shape}, but m, n, k = {m}, {n}, {k} needs {shape}")
    if not (m and n and k):
        return nodes.full((m, n), 0, dtypes.f32)
    return _product(SCALED_MATMUL, [a, nodes.permute(b, (1, 0)), a_scale, nodes.permute(b_scale, (1, 0))], are_packed)


def _product(op: Contraction, inputs: Sequence[Node], attrs: Any) -> Node:
    shape = inputs[0].shape[0], inputs[1].shape[0]
    return nodes.reshape(nodes.add(op, list(map(as_operand, inputs)), (1, *shape), dtypes.f32, attrs), shape)


def _sizes(a: Node, b: Node, are_packed: tuple[bool, bool]) -> tuple[Size, Size, Size]:
    """m, n and k."""
    for label, node, is_packed in zip("ab", (a, b), are_packed, strict=True):
        if len(node.shape) != 2:
            raise ArgumentError(f"{label} has shape {node.shape}, but scaled_matmul takes matrices")
        if not is_packed and node.dtype not in (dtypes.e2m1, *_FP8):
            known = " ".join(dtype.name for dtype in (dtypes.e2m1, *_FP8))
            raise ArgumentError(f"{label} has dtype {node.dtype}, but scaled_matmul takes {known}")
    k, b_rows = a.shape[1] * (1 + are_packed[0]), b.shape[0] * (1 + are_packed[1])
    if k != b_rows:
        shapes = f"cannot multiply a of shape {a.shape} by b of shape {b.shape}"
        raise ArgumentError(f"{shapes}: a has k = {k}, but b has k = {b_rows}")
    return a.shape[0], b.shape[1], k
