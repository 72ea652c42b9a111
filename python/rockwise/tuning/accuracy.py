"""Judges results against float64. The arrays may be NumPy's or PyTorch's, so that large ones stay on their GPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from rockwise.base.dtypes import DType

_TF32_BITS = -(1 << 13)  # The sign, the exponent, and 10 of the 23 bits of the fraction.


@dataclass(frozen=True)
class Expected:
    values: Any  # In float64.
    tolerance: Any  # How far each element may be from its value.


@dataclass(frozen=True)
class Comparison:
    elements: int
    wrong: int
    relative_error: float  # The norm of the error over the norm of the expected values.

    @property
    def passed(self) -> bool:
        return self.wrong == 0

    def __str__(self) -> str:
        verdict = f"{self.wrong} of {self.elements} elements are wrong" if self.wrong else "every element is in bounds"
        return f"{verdict}; the relative error against float64 is {self.relative_error:.1e}"


def poisoned(shape: tuple[int, ...], dtype: DType) -> Any:
    """A host array of NaN, or of an unlikely integer."""
    array = np.empty(shape, dtype.numpy)
    array.reshape(-1).view(np.uint8).fill(0x80 if array.dtype.kind == "i" or "fnuz" in dtype.name else 0xFF)
    return array


def compare(result: Any, expected: Expected) -> Comparison:
    """Compares a result, already widened to float64, element by element. NaN never passes."""
    if tuple(result.shape) != tuple(expected.values.shape):  # They might broadcast.
        elements = max(math.prod(expected.values.shape), 1)
        return Comparison(elements, elements, math.inf)
    error = abs(result - expected.values)
    right = error <= expected.tolerance
    wrong = int((~right).sum())
    error_norm, norm = float((error * error).sum()) ** 0.5, float((expected.values * expected.values).sum()) ** 0.5
    return Comparison(int(right.sum()) + wrong, wrong, error_norm / norm if norm else error_norm)


def combined(parts: Sequence[Comparison]) -> Comparison:
    """The relative error is that of the worst part."""
    worst = max((part.relative_error for part in parts), key=lambda error: math.inf if math.isnan(error) else error)
    return Comparison(sum(part.elements for part in parts), sum(part.wrong for part in parts), worst)


def expected_near(values: Any, dtype: DType, scale: Any = None) -> Expected:
    """The bounds on a result that is computed in f32, or f64, and rounded to `dtype` up to twice.

    Cancellation leaves an error that follows `scale`, the size of the terms; by default that of a typical value.
    """
    if not dtype.is_float:
        return Expected(values, 0.0)
    if scale is None:
        scale = ((values * values).sum() / max(math.prod(values.shape), 1)) ** 0.5
    limits, share = ml_dtypes.finfo(dtype.numpy), 2.0**-43 if dtype.bits == 64 else 2.0**-14
    rounding = 2 * float(limits.eps) * abs(values) + float(limits.smallest_subnormal)
    return Expected(values, rounding + share * (abs(values) + scale))


def expected_product(a: Any, b: Any, dtype: DType, out_dtype: DType, precision: str | None = None) -> Expected:
    """The product of float64 copies of operands of `dtype`, and the bounds on a GEMM's result.

    A sum may be off by a small share of |row of a| x |column of b|, which bounds the sum of its terms' sizes.
    Storing it may add one unit in the last place. The operands must be independent, and of both signs: matrix cores
    truncate, so their error on a long sum of terms of one sign, such as squares, grows past any fixed share.
    """
    values = a @ b
    row_norms, column_norms = (a * a).sum(-1) ** 0.5, (b * b).sum(-2) ** 0.5
    tolerance = _summing_error(dtype, precision) * row_norms[..., :, None] * column_norms[..., None, :]
    return _with_rounding(values, tolerance, out_dtype)


def expected_convolution(
    product: Callable[[Any, Any], Any], a: Any, b: Any, dtype: DType, out_dtype: DType, bias: Any = 0
) -> Expected:
    """As `expected_product`, for any function that sums products of the elements of `a` and `b`."""
    values = product(a, b) + bias
    # A library may convolve by way of a transform, and so give a sum of squares that is just below 0.
    norms = abs(product(a * a, b * 0 + 1) * product(a * 0 + 1, b * b)) ** 0.5
    return _with_rounding(values, _summing_error(dtype, None) * (norms + abs(bias)), out_dtype)


def _with_rounding(values: Any, tolerance: Any, out_dtype: DType) -> Expected:
    if out_dtype.is_float:
        limits = ml_dtypes.finfo(out_dtype.numpy)
        tolerance += float(limits.eps) * abs(values) + float(limits.smallest_subnormal)
    return Expected(values, tolerance)


def expected_attention(dtype: DType, weights: Any, q: Any, k: Any, v: Any, grad: Any = None) -> list[Expected]:
    """Attention's result, or with `grad` its gradients. Along their third axis from the end, k and v have one head.

    A kernel rounds the terms of its sums to `dtype`, so an error follows the norm of those.
    """
    limits, scale = ml_dtypes.finfo(dtype.numpy), q.shape[-1] ** -0.5

    def near(values: Any, squared_terms: Any) -> Expected:
        rounding = float(limits.eps) * (abs(values) + 4 * squared_terms**0.5)
        return Expected(values, rounding + 64 * float(limits.smallest_subnormal))

    out, out_terms = weights @ v, weights**2 @ v**2
    if grad is None:
        return [near(out, out_terms)]
    slopes = weights * (grad @ v.mT - (grad * out).sum(-1)[..., None]) * scale
    mean_terms = (grad**2 * (out**2 + out_terms)).sum(-1)[..., None] * scale**2  # From the rounded `out`.
    dk, dk_terms = slopes.mT @ q, (slopes**2 + weights**2 * mean_terms).mT @ q**2
    dv, dv_terms = weights.mT @ grad, weights.mT**2 @ grad**2
    return [
        near(slopes @ k, slopes**2 @ k**2 + mean_terms * (weights**2 @ k**2 + (weights @ k) ** 2)),
        *(near(*(x.sum(-3)[..., None, :, :] for x in pair)) for pair in ((dk, dk_terms), (dv, dv_terms))),
    ]


def _summing_error(dtype: DType, precision: str | None) -> float:
    if not dtype.is_float:
        return 0.0
    if dtype.bits <= 8:  # Hopper keeps about 14 bits of an fp8 sum, until it is promoted.
        return 2.0**-9 if precision == "fast" else 2.0**-11
    return 2.0**-47 if dtype.bits == 64 else 2.0**-18  # Matrix cores truncate, so their errors add up.


def representable_in_tf32(x: Any, library: Any) -> Any:
    """f32 data that TF32 holds exactly, so that a TF32 product can be judged as strictly as any other."""
    return (x.view(library.int32) & _TF32_BITS).view(library.float32)
