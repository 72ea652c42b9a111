"""The product with a packed weight, which the GEMM dequantises as it goes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from rockwise.base import dtypes
from rockwise.base.errors import ArgumentError
from rockwise.base.matmul_rules import check_precision
from rockwise.graph import nodes
from rockwise.graph.graph import Node
from rockwise.graph.operands import as_operand
from rockwise.graph.primitives import Contraction
from rockwise.graph.scalars import as_integer
from rockwise.graph.tensor import FUNCTIONS, Tensor
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.ops.base import node_of
from rockwise.runtime.packed_weight import (
    LANE_WORDS,
    LANES,
    LINE_ROWS,
    STEP,
    PackedWeight,
    checked_bits,
    line_words,
    padded_rows,
)

_FLOATS = (dtypes.f16, dtypes.bf16, dtypes.f32)


class Packing(NamedTuple):
    bits: int
    group_size: int | None  # None if a row is one group, so that k is no part of the kernel.
    precision: str | None

    def __str__(self) -> str:
        return f"{self.bits} bits, " + (f"groups of {self.group_size}" if self.group_size else "one group in a row")


class _PackedMatmul(Contraction):
    """From x, which is m x k, the words, the scales and any zero points to 1 x m x n. x may be padded with zeros."""

    def contiguous_axes(self, node: Node, position: int) -> Sequence[int]:
        return (len(node.inputs[position].shape) - 1,)

    def gradient(self, node: Node, grad: Tensor) -> Sequence[Any]:
        (x, words, *by_group), (bits, group_size, precision) = map(Tensor, node.inputs), node.attrs
        (groups, rows), n, matmul = by_group[0].shape, node.shape[2], FUNCTIONS["matmul"]
        k = groups * group_size if group_size else x.shape[1]
        scales, *zeros = (each.T[:n, :, None].astype(dtypes.f32) for each in by_group)
        codes = _codes(words, bits)[:n, :k].reshape(n, groups, group_size or k).astype(dtypes.f32)
        centred = codes - (zeros[0] if zeros else 1 << bits - 1)
        rounded = grad.reshape(x.shape[0], n).astype(x.dtype)
        of_x = matmul(rounded, (centred * scales).reshape(n, k).astype(x.dtype), precision=precision)
        of_weights = matmul(rounded.T, x[:, :k], out_dtype=dtypes.f32, precision=precision).reshape(codes.shape)
        of_groups = [(of_weights * factor).sum(2).T for factor in (centred, -scales)[: len(by_group)]]
        return _widened(of_x, x.shape[1]), None, *(_widened(each, rows) for each in of_groups)


PACKED_MATMUL = _PackedMatmul("packed_matmul")


def _codes(words: Tensor, bits: int) -> Tensor:
    """The padded matrix."""
    (steps, lines, _), arange = words.shape, FUNCTIONS["arange"]
    stored = words.reshape(steps, lines, bits // 4, LINE_ROWS, LANES, LANE_WORDS)
    by_column = Tensor(nodes.permute(stored.node, (1, 3, 0, 2, 5, 4)))[..., None, :, None]
    shifts = arange(16 // bits, dtype="i32")[:, None, None] * bits + arange(2, dtype="i32") * 16
    return (by_column >> shifts & (1 << bits) - 1).reshape(lines * LINE_ROWS, steps * STEP)


def _widened(matrix: Tensor, columns: int) -> Tensor:
    return matrix if matrix.shape[1] == columns else FUNCTIONS["pad"](matrix, ((0, 0), (0, columns - matrix.shape[1])))


def packed_matmul(x: Node, weight: PackedWeight, precision: str | None) -> Tensor:
    """`x @ weight.T`, in the dtype of x."""
    check_precision(precision)
    n, k, group_size, bits = (as_integer(size, "a size of a packed weight") for size in weight[4:])
    arrays = _checked_arrays(weight, n, k, group_size, checked_bits(bits))
    if x.dtype not in _FLOATS:
        raise ArgumentError(f"x has dtype {x.dtype}, but a packed weight takes f16, bf16 or f32")
    if not x.shape or x.shape[-1] != k:
        raise ArgumentError(f"x has shape {x.shape}, but the packed weight has shape {(n, k)}, and so needs k = {k}")
    shape, m = (*x.shape[:-1], n), math.prod(x.shape[:-1])
    if not (x.size and n):
        return Tensor(nodes.full(shape, 0, x.dtype))
    rows = Tensor(nodes.reshape(x, (m, k)))
    rows = rows if weight.order is None else FUNCTIONS["take"](rows, weight.order, 1)
    # Rows that end within a vector would have the whole step loaded element by element.
    rows = _widened(rows, k + -k % (CHUNK_BYTES // x.dtype.bytes))
    packing = Packing(bits, None if group_size == k else group_size, precision if x.dtype is dtypes.f32 else None)
    product = nodes.add(PACKED_MATMUL, list(map(as_operand, [rows.node, *arrays])), (1, m, n), dtypes.f32, packing)
    return Tensor(nodes.convert(nodes.reshape(product, shape), x.dtype))


def _checked_arrays(weight: PackedWeight, n: int, k: int, group_size: int, bits: int) -> list[Node]:
    """The words, the scales and any zero points. A weight that was put together by hand may not be what it says."""
    if group_size < 1 or k % group_size:
        raise ArgumentError(f"the packed weight has k = {k}, which is no multiple of its group size, {group_size}")
    by_group = (k // group_size, padded_rows(n))
    wanted = {
        "words": ((-(-k // STEP), padded_rows(n) // LINE_ROWS, line_words(bits)), (dtypes.i32,)),
        "scales": (by_group, _FLOATS),
        "zeros": (by_group, (dtypes.u8, dtypes.f32)),
        "order": ((k,), (dtypes.i32,)),
    }
    found = {x: node_of(y) for x, y in zip(wanted, weight, strict=False) if y is not None or x in ("words", "scales")}
    for name, node in found.items():
        shape, allowed = wanted[name]
        if (k and node.shape != shape) or node.dtype not in allowed:
            kind = f"a {bits}-bit weight of shape {(n, k)} in groups of {group_size}"
            needed = f"{' or '.join(x.name for x in allowed)} of shape {shape}"
            raise ArgumentError(f"{kind} needs {name} of {needed}, not {node.dtype} of shape {node.shape}")
    return [node for name, node in found.items() if name != "order"]
