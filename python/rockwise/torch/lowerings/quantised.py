"""Products of quantised matrices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import rockwise as rw
from rockwise.base import dtypes
from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import UnsupportedError
from rockwise.base.symbolic import ceil_div
from rockwise.graph.tensor import Tensor
from rockwise.ops.scaled_matmul import F32_BLOCK, with_f32_scales
from rockwise.torch.lowerings.table import Kind, register

_LARGEST_E4M3 = 448


def _scaled(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> Tensor:
    dtype = as_dtype(out_dtype or a.dtype)
    if scale_a.dtype is not dtypes.f32 or scale_b.dtype is not dtypes.f32:
        raise UnsupportedError("its scales are not f32, and so lie in an order that depends on the device")
    if dtype.bits == 8 and (scale_result is not None or dtype is not dtypes.e4m3):
        raise UnsupportedError("PyTorch's devices differ in how they scale and round such an fp8 result")
    scales = [x.reshape(1, 1) if x.ndim != 2 else x for x in (scale_a, scale_b)]
    result = with_f32_scales(a, scales[0], b, scales[1], "fast" if use_fast_accum else None)
    result = result if bias is None else result + bias.reshape(-1)
    return rw.clip(result, -_LARGEST_E4M3, _LARGEST_E4M3) if dtype is dtypes.e4m3 else result


def _scaled_by_recipes(
    a: Tensor,
    b: Tensor,
    scale_a: Sequence[Tensor],
    recipe_a: Sequence[int],
    swizzle_a: Sequence[int],
    scale_b: Sequence[Tensor],
    recipe_b: Sequence[int],
    swizzle_b: Sequence[int],
    bias: Tensor | None,
    out_dtype: Any,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    if any((*swizzle_a, *swizzle_b)) or len(scale_a) != 1 or len(scale_b) != 1:
        raise UnsupportedError("its scales are swizzled, or have two levels")
    if [axis % 2 for axis in contraction_dim] not in ([], [1, 0]):
        raise UnsupportedError("it sums over other axes than a matmul does")
    of_a, of_b = _by_line(scale_a[0], recipe_a[0], a.shape[1]), _by_line(scale_b[0], recipe_b[0], a.shape[1])
    return _scaled(a, b, of_a, of_b.T, bias, None, out_dtype, use_fast_accum)


def _by_line(scale: Tensor, recipe: int, k: Any) -> Tensor:
    """With k as its last axis. Those of square blocks come with k first, and padded."""
    name = torch.nn.functional.ScalingType(recipe).name
    if name == "BlockWise128x128":
        return scale[: ceil_div(k, F32_BLOCK)].T
    if name not in ("TensorWise", "RowWise", "BlockWise1x128"):
        raise UnsupportedError(f"its scales follow the recipe {name}")
    return scale if name == "BlockWise1x128" else scale.reshape(-1, 1)


def _with_int8_weights(x: Tensor, weights: Tensor, scales: Tensor) -> Tensor:
    """Every float that x may be holds an int8 exactly, so the scales can wait for the epilogue."""
    return rw.matmul(x, weights.astype(x.dtype).T, out_dtype=dtypes.f32) * scales


register(Kind.OTHER, {"_scaled_mm.default": _scaled, "_weight_int8pack_mm.default": _with_int8_weights})
if hasattr(torch.ops.aten, "_scaled_mm_v2"):
    register(Kind.OTHER, {"_scaled_mm_v2.default": _scaled_by_recipes})
