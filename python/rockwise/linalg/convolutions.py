"""A sum of products as a convolution, if one factor reads windows: `pixel * stride + tap * dilation`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from mlir import ir

from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.base.symbolic import is_always_one, is_symbolic
from rockwise.graph import nodes
from rockwise.graph.tensor import Tensor
from rockwise.ir.structure import defining_op
from rockwise.linalg.bodies import Loops
from rockwise.linalg.contractions import grouped, in_loop_order, narrowest
from rockwise.linalg.indexing_maps import Access, Index, along_loops, loops_of
from rockwise.linalg.scope import Scope, is_natural
from rockwise.ops.convolution.contractions import Axis
from rockwise.ops.convolution.products import Convolution

_MOST_AXES = 3


def access_of(scope: Scope, factor: ir.Value) -> Access | None:
    """If the factor is an element of an operand, which may have been widened."""
    while (op := defining_op(factor)) is not None and op.name in ("arith.extf", "arith.extsi"):
        factor = op.operands[0]
    found = scope.accesses.get(factor)
    return None if found is None or found.operand.dtype is dtypes.bool_ else found


def convolved(scope: Scope, factors: Sequence[ir.Value], loops: Loops) -> Tensor | None:
    """The sum of the two factors' products, not yet rounded. None if no convolution should compute it."""
    first, second = (access_of(scope, x) for x in factors)
    if first is None or second is None or first.has_windows == second.has_windows:
        return None
    images, weights = (first, second) if first.has_windows else (second, first)
    sizes, in_images, in_weights = loops.sizes, loops_of(images.indices), set(loops_of(weights.indices))
    windows = [sorted(x.steps, key=loops.reduced.__contains__) for x in images.indices if len(x.steps) > 1]
    if len(windows) > _MOST_AXES or max(map(len, windows)) > 2 or len(set(in_images)) < len(in_images):
        return None
    pixels, taps = zip(*windows, strict=True)
    shared = in_weights.intersection(in_images)
    if not (set(pixels) <= set(loops.kept) - in_weights and set(taps) <= set(loops.reduced) <= shared):
        return None
    kinds = (set(in_images) - in_weights - set(pixels), shared, in_weights - shared)
    batch, groups, results = ([x for x in loops.kept if x in each] for each in kinds)
    channels, count = [x for x in loops.reduced if x not in taps], math.prod(sizes[x] for x in groups)
    # The taps are part of the kernel. With one channel in the result, a reduction wastes less than a GEMM.
    if is_symbolic(sizes[x] for x in taps) or all(is_always_one(sizes[x]) for x in (*groups, *results)):
        return None
    if not (all(sizes[x] for x in taps) and is_natural(count - 1)):
        return None
    x, starts = _before_padding(scope, images)
    axes, indices, whole = list[Axis](), list(images.indices), list(sizes)
    for number, index in enumerate(images.indices):
        if len(index.steps) > 1:
            pixel, tap = windows[len(axes)]
            axes.append(Axis(sizes[tap], index.steps[pixel], starts[number] - index.constant, index.steps[tap]))
            indices[number], whole[pixel] = Index({pixel: 1}), x.shape[number]
    if any(axis.stride < 0 or axis.dilation < 0 or axis.padding < 0 for axis in axes):
        return None
    dtype, length = scope.tensors[factors[0]].dtype, math.prod(sizes[x] for x in loops.reduced)
    if (
        operands := narrowest([nodes.convert(y.node, dtype) for y in (x, weights.operand)], length, scope.arch)
    ) is None:
        return None
    x, w = (Tensor(nodes.convert(node, _multiplied_as(node.dtype))) for node in operands)
    x = Tensor(grouped(along_loops(x, indices, whole).node, batch, [*groups, *channels], *([x] for x in pixels)))
    w = Tensor(
        grouped(along_loops(w, weights.indices, sizes).node, [*groups, *results], channels, *([x] for x in taps))
    )
    total = Convolution(tuple(axes), count, None).forward(x, w, [sizes[x] for x in pixels])
    return in_loop_order(nodes.convert(total.node, dtype), [*batch, *groups, *results, *pixels], sizes)


def _before_padding(scope: Scope, images: Access) -> tuple[Tensor, Sequence[int]]:
    """With the padding at the start of each axis. A convolution reads zeros outside its images by itself."""
    if (padding := scope.zero_paddings.get(images.value)) is not None and not is_symbolic(padding.low):
        widths = zip(images.indices, padding.low, padding.high, strict=True)
        if all(
            low >= 0 and is_natural(high) if len(index.steps) > 1 else isinstance(high, int) and low == high == 0
            for index, low, high in widths
        ):
            return padding.source, padding.low
    return images.operand, [0] * len(images.indices)


def _multiplied_as(dtype: DType) -> DType:
    """No convolution takes fp8, and bf16 holds all its values."""
    return dtypes.bf16 if dtype.is_float and dtype.bits <= 8 else dtype
