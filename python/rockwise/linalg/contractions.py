"""A sum of products as a matmul."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.base.errors import UnsupportedError
from rockwise.base.matmul_rules import accumulator_dtype
from rockwise.base.symbolic import Size, is_always_one
from rockwise.graph import nodes
from rockwise.graph.graph import Node
from rockwise.graph.primitives import CAST, CONVERT
from rockwise.graph.tensor import Tensor
from rockwise.linalg.bodies import Loops
from rockwise.ops.matmul import matmul
from rockwise.targets.archs import Arch
from rockwise.targets.selection import usable_instructions

_MOST_I8_PRODUCTS = 2**31 // 128**2 - 1  # No sum of so many overflows an i32.


def contracted(factors: Sequence[Tensor], loops: Loops, arch: Arch, *, takes_vectors: bool) -> Tensor | None:
    """The sum of the two factors' products, not yet rounded. None if no GEMM should compute it."""
    if not all(x.shape for x in factors):
        return None
    in_a, in_b = ({loop for loop, size in enumerate(x.shape) if not is_always_one(size)} for x in factors)
    sizes, inner = loops.sizes, [x for x in loops.reduced if not is_always_one(loops.sizes[x])]
    batch, rows, columns = ([x for x in loops.kept if x in each] for each in (in_a & in_b, in_a - in_b, in_b - in_a))
    if not (any if takes_vectors else all)((rows, columns)) or not inner or not set(inner) <= in_a & in_b:
        return None
    dtype, length = factors[0].dtype, math.prod(sizes[x] for x in inner)
    if (operands := narrowest([x.node for x in factors], length, arch)) is None:
        return None
    a, b = operands
    if rows and columns and loops.kept.index(rows[-1]) > loops.kept.index(columns[-1]):  # An epilogue cannot transpose.
        a, b, rows, columns = b, a, columns, rows
    matrices = grouped(a, batch, rows, inner), grouped(b, batch, inner, columns)
    product = nodes.convert(matmul(*matrices, out_dtype=accumulator_dtype(a.dtype)).node, dtype)
    return in_loop_order(product, [*batch, *rows, *columns], sizes)


def in_loop_order(node: Node, loops: Sequence[int], sizes: Sequence[Size]) -> Tensor:
    """With an axis for each loop. The node's elements are in the row-major order of these loops."""
    order = _with_the_rest(loops, len(sizes))
    node = nodes.reshape(node, [sizes[x] if x in loops else 1 for x in order])
    return Tensor(nodes.permute(node, [order.index(x) for x in range(len(sizes))]))


def _with_the_rest(loops: Sequence[int], count: int) -> list[int]:
    return [*loops, *(x for x in range(count) if x not in loops)]


def grouped(node: Node, *groups: Sequence[int]) -> Node:
    """With one axis for each group of loops."""
    permuted = nodes.permute(node, _with_the_rest([x for group in groups for x in group], len(node.shape)))
    return nodes.reshape(permuted, [math.prod(node.shape[x] for x in group) for group in groups])


def narrowest(factors: Sequence[Node], length: Size, arch: Arch) -> tuple[Node, Node] | None:
    """Factors that were only widened are read as they were, if the GEMM's accumulator then loses nothing."""
    dtype, (of_a, of_b) = factors[0].dtype, map(_before_widening, factors)
    is_short = isinstance(length, int) and length <= _MOST_I8_PRODUCTS
    for narrow in sorted((x for x in of_a if x in of_b), key=lambda x: x.bits):
        if accumulator_dtype(narrow).bits >= dtype.bits or (narrow is dtypes.i8 and is_short):
            with contextlib.suppress(UnsupportedError):
                usable_instructions(arch, narrow, narrow)
                return of_a[narrow], of_b[narrow]
    if dtype.is_float:  # An fp8 that the arch cannot multiply.
        return nodes.convert(factors[0], dtypes.f32), nodes.convert(factors[1], dtypes.f32)
    return None


def _before_widening(node: Node) -> dict[DType, Node]:
    found = {node.dtype: node}
    while True:
        source, views = nodes.under_views(node)
        if source.op not in (CAST, CONVERT):
            return found
        before = source.inputs[0]
        if before.dtype.is_float != node.dtype.is_float or before.dtype.bits >= node.dtype.bits:
            return found
        node = found[before.dtype] = nodes.with_views(before, views)
