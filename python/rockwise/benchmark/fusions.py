"""Suites of the chains of operations that models have, each of which should be one kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import rockwise as rw
from rockwise.base.dtypes import DType, as_dtype, bool_, f32, i64
from rockwise.base.errors import ArgumentError
from rockwise.benchmark.computation import COMPILED, Array, Computation, FunctionProblem
from rockwise.benchmark.memory import EPS, MEMORY_SUITE
from rockwise.benchmark.precompile import precompile
from rockwise.benchmark.suite import SuiteKind
from rockwise.tuning.accuracy import Expected, expected_near, expected_product
from rockwise.tuning.suite_files import Column, dtype_among, one_of, sizes

_Shape: TypeAlias = tuple[int, ...]
_SCORE_SCALE = 0.125
_STEEPEST_GELU = 1.13


def _add_rms_norm(shape: _Shape, dtype: DType) -> Computation:
    def ours(x: Any, residual: Any, weight: Any) -> Any:
        h = x + residual
        return h, rw.rms_norm(h, weight, eps=EPS)

    def theirs(torch: Any, x: Any, residual: Any, weight: Any) -> Any:
        h = x + residual
        return h, torch.nn.functional.rms_norm(h, weight.shape, weight, EPS)

    x = Array(shape, dtype)
    return Computation([x, x, Array(shape[-1:], dtype, None)], [x, x], ours, theirs)


def _layer_norm_stats(shape: _Shape, dtype: DType) -> Computation:
    def ours(x: Any, weight: Any, bias: Any) -> Any:
        wide = x.astype("f32")
        variance, mean = rw.var_mean(wide, -1, keepdims=True)
        rstd = rw.rsqrt(variance + EPS)
        return ((wide - mean) * rstd * weight + bias).astype(x.dtype), mean, rstd

    def theirs(torch: Any, x: Any, weight: Any, bias: Any) -> Any:
        wide = x if x.dtype == torch.float64 else x.float()
        variance, mean = torch.var_mean(wide, -1, correction=0, keepdim=True)
        rstd = torch.rsqrt(variance + EPS)
        return ((wide - mean) * rstd * weight + bias).to(x.dtype), mean, rstd

    x, parameter, statistic = Array(shape, dtype), Array(shape[-1:], dtype, None), Array((shape[0], 1), f32)
    return Computation([x, parameter, parameter], [x, statistic, statistic], ours, theirs)


def _masked_softmax(shape: _Shape, dtype: DType) -> Computation:
    scores = Array(shape, dtype, deviation=1 / _SCORE_SCALE)
    return Computation(
        [scores, Array((shape[0], 1, *shape[2:]), bool_)],
        [scores],
        lambda x, mask: rw.softmax(rw.where(mask, x * _SCORE_SCALE, -math.inf)),
        lambda torch, x, mask: torch.where(mask, x * _SCORE_SCALE, -math.inf).softmax(-1),
    )


def _bias_gelu(shape: _Shape, dtype: DType) -> Computation:
    return Computation(
        [Array(shape, dtype), Array(shape[-1:], dtype, None)],
        [Array(shape, dtype)],
        lambda x, bias: rw.gelu(x + bias),
        lambda torch, x, bias: torch.nn.functional.gelu(x + bias),
    )


def _rotary(shape: _Shape, dtype: DType) -> Computation:
    half, is_odd = divmod(shape[-1], 2)
    if is_odd:
        raise ArgumentError(f"rotary pairs the halves of a head, whose size must be even, unlike {shape[-1]}")

    def rotated(library: Any, x: Any, cos: Any, sin: Any) -> Any:
        first, second = x[..., :half], x[..., half:]
        return library.concat([first * cos - second * sin, second * cos + first * sin], -1)

    x, table = Array(shape, dtype), Array((shape[1], 1, half), dtype, None)
    return Computation([x, table, table], [x], lambda *inputs: rotated(rw, *inputs), rotated)


def _add_transposed(shape: _Shape, dtype: DType) -> Computation:
    a, b = Array(shape, dtype), Array(shape[::-1], dtype, 1)
    return Computation([a, b], [a], lambda a, b: a + b.T, lambda torch, a, b: a + b.T)


def _cross_entropy(shape: _Shape, dtype: DType) -> Computation:
    """Written out, so that the cast comes ahead of the gather. It gives each token's loss."""

    def ours(logits: Any, labels: Any) -> Any:
        scores = logits.astype("f32").squeeze(0)
        return rw.logsumexp(scores, -1) - rw.take_along_axis(scores, labels[:, None], -1).squeeze(-1)

    def theirs(torch: Any, logits: Any, labels: Any) -> Any:
        scores = (logits if logits.dtype == torch.float64 else logits.float()).squeeze(0)
        return scores.logsumexp(-1) - scores.gather(-1, labels.long()[:, None]).squeeze(-1)

    tokens, classes = shape
    inputs = [Array((1, tokens, classes), dtype, 1), Array((tokens,), i64, classes=classes)]
    return Computation(inputs, [Array((tokens,), f32)], ours, theirs)


def _embedding(shape: _Shape, dtype: DType) -> Computation:
    tokens, rows, columns = shape
    return Computation(
        [Array((rows, columns), dtype, None), Array((tokens,), i64, classes=rows)],
        [Array((tokens, columns), dtype)],
        lambda table, index: rw.embedding(index, table),
        lambda torch, table, index: torch.nn.functional.embedding(index.long(), table),
    )


def _linear_arrays(shape: _Shape, dtype: DType) -> tuple[Array, Array, Array]:
    """x, a weight that keeps the sums near 1, and the result."""
    m, n, k = shape
    return Array((m, k), dtype), Array((n, k), dtype, None, k**-0.5), Array((m, n), dtype)


def _linear_gelu(shape: _Shape, dtype: DType) -> Computation:
    def bounds(values: Any, x: Any, w: Any, bias: Any) -> list[Expected]:
        product = expected_product(x, w.T, dtype, dtype)  # PyTorch rounds it, before or after the bias.
        before = product.tolerance + expected_near(bias, dtype).tolerance
        return [Expected(values, expected_near(values, dtype).tolerance + _STEEPEST_GELU * before)]

    x, w, y = _linear_arrays(shape, dtype)
    return Computation(
        [x, w, Array(shape[1:2], dtype, None)],
        [y],
        lambda x, w, bias: rw.gelu(rw.linear(x, w, bias)),
        lambda torch, x, w, bias: torch.nn.functional.gelu(torch.nn.functional.linear(x, w, bias)),
        bounds,
    )


def _linear_residual(shape: _Shape, dtype: DType) -> Computation:
    def bounds(values: Any, x: Any, w: Any, residual: Any) -> list[Expected]:
        product = expected_product(x, w.T, dtype, dtype)
        return [Expected(values, expected_near(values, dtype).tolerance + product.tolerance)]

    x, w, y = _linear_arrays(shape, dtype)
    return Computation(
        [x, w, y],
        [y],
        lambda x, w, residual: rw.linear(x, w) + residual,
        lambda torch, x, w, residual: torch.nn.functional.linear(x, w) + residual,
        bounds,
    )


# Each with the axes of its column `shape`.
_FUSIONS: dict[str, tuple[str, Callable[[_Shape, DType], Computation]]] = {
    "add_rms_norm": ("rows columns", _add_rms_norm),
    "layer_norm_stats": ("rows columns", _layer_norm_stats),
    "masked_softmax": ("batch heads queries keys", _masked_softmax),
    "bias_gelu": ("rows columns", _bias_gelu),
    "rotary": ("batch positions heads head_size", _rotary),
    "add_transposed": ("rows columns", _add_transposed),
    "cross_entropy": ("tokens classes", _cross_entropy),
    "embedding": ("tokens rows columns", _embedding),
    "linear_gelu": ("m n k", _linear_gelu),
    "linear_residual": ("m n k", _linear_residual),
}


@dataclass(frozen=True)
class FusionProblem(FunctionProblem):
    fusion: str
    shape: _Shape
    dtype: str

    @property
    def description(self) -> str:
        return f"{'x'.join(map(str, self.shape))} {self.dtype}"

    def computation(self) -> Computation:
        axes, make = _FUSIONS[self.fusion]
        if len(self.shape) != len(axes.split()):
            raise ArgumentError(f"the shape of {self.fusion} is {' x '.join(axes.split())}, unlike {self.shape}")
        return make(self.shape, as_dtype(self.dtype))


FUSION_SUITE = SuiteKind(
    name="fusions",
    unit=MEMORY_SUITE.unit,
    columns={
        "fusion": Column(one_of(*_FUSIONS)),
        "shape": Column(sizes),
        "dtype": Column(dtype_among("f32", "f16", "bf16")),
    },
    problem=FusionProblem,
    peers=lambda gpu: [COMPILED],
    prepare=precompile,
)
