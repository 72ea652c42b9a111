"""Casts as the installed PyTorch does them on a device.

Out of range they differ between versions, and between a CPU and a GPU, so each rule is read off a few samples.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

import rockwise as rw
from rockwise.base import dtypes
from rockwise.base.dtypes import DType, as_dtype
from rockwise.base.errors import UnsupportedError
from rockwise.graph.tensor import Tensor
from rockwise.runtime.arrays import torch_dtype
from rockwise.torch.eager import run_eagerly

_SAMPLES = [sign * 1.2345678901 * 2**power for power in (7, 8, 14, 15, 16, 30, 31, 32, 62, 63, 64) for sign in (1, -1)]
_SAMPLES += [60000.0, -60000.0]  # An f16 that is too large for an i16, and whose low byte is not 0.


def cast(x: Tensor, dtype: Any, device: Any) -> Tensor:
    source, target = x.dtype, as_dtype(dtype)
    if source is target or target is dtypes.bool_:
        return x.astype(target)
    if not target.is_float:
        return _to_integer(x, target, device) if source.is_float else x.astype(target)
    if target.bits < 32 <= source.bits:  # PyTorch makes its narrow floats from f32, and so may round twice.
        x = x.astype(dtypes.f32)
    return _to_fp8(x, target, device) if target.bits == 8 else x.astype(target)


def wrapped(number: int, dtype: Any) -> int:
    """What an integer dtype keeps of a number."""
    limits = torch.iinfo(dtype)
    return (number - limits.min) % 2**limits.bits + limits.min


def _eager_casts(samples: Sequence[float], source: DType, target: DType, device: Any) -> tuple[list[Any], list[Any]]:
    """The samples as `source` holds them, and their casts."""

    def run() -> tuple[list[Any], list[Any]]:
        given = torch.tensor(samples, dtype=torch.float64, device="cpu").to(torch_dtype(source))
        try:
            return given.tolist(), given.to(device).to(torch_dtype(target)).tolist()
        except RuntimeError as error:
            raise UnsupportedError(f"PyTorch cannot cast {source} to {target} ({error})") from None

    return run_eagerly(run)


def _to_fp8(x: Tensor, target: DType, device: Any) -> Tensor:
    largest, clamps_infinity = _fp8_rule(target, device)
    if largest is None:
        return x.astype(target)
    x = x.astype(dtypes.f32)
    clamped = rw.clip(x, -largest, largest)
    return (clamped if clamps_infinity else rw.where(rw.isinf(x), x, clamped)).astype(target)


@functools.cache
def _fp8_rule(target: DType, device: Any) -> tuple[float | None, bool]:
    """The value at which an overflow stops, if it does, and whether an infinity stops there too."""
    if target is dtypes.e8m0:
        return None, False
    overflow, infinity = _eager_casts([1e9, math.inf], dtypes.f32, target, device)[1]
    return overflow if math.isfinite(overflow) else None, math.isfinite(infinity)


class _IntegerRule(NamedTuple):
    """A float is truncated to the dtype `through`, and that wraps. Those that do not fit give fixed values."""

    through: Any
    above: int
    below: int
    nan: int

    def apply(self, number: float, dtype: Any) -> int:
        limits = torch.iinfo(self.through)
        if math.isnan(number):
            return self.nan
        if limits.min <= number < limits.max + 1:
            return wrapped(int(number), dtype)
        return self.above if number > 0 else self.below


def _to_integer(x: Tensor, target: DType, device: Any) -> Tensor:
    rule, dtype = _integer_rule(x.dtype, target, device), torch_dtype(target)
    limits = torch.iinfo(rule.through)
    x = x.astype(dtypes.f64 if x.dtype is dtypes.f64 else dtypes.f32)  # It holds the limits.
    result = x.astype(rule.through).astype(target)  # Ours saturates, and gives 0 for NaN.
    if rule.above != wrapped(limits.max, dtype):
        result = rw.where(x >= float(limits.max + 1), rule.above, result)
    if rule.below != wrapped(limits.min, dtype):
        result = rw.where(x < float(limits.min), rule.below, result)
    return rw.where(rw.isnan(x), rule.nan, result) if rule.nan else result


@functools.cache
def _integer_rule(source: DType, target: DType, device: Any) -> _IntegerRule:
    dtype = torch_dtype(target)
    source = source if source.bits > 8 else dtypes.f32  # PyTorch widens an fp8 first.
    given, results = _eager_casts([math.inf, -math.inf, math.nan, *_SAMPLES], source, target, device)
    for through in (dtype, torch.int16, torch.int32, torch.int64):
        rule = _IntegerRule(through, *results[:3])
        if through.itemsize >= dtype.itemsize and [rule.apply(x, dtype) for x in given] == results:
            return rule
    raise UnsupportedError(f"Rockwise cannot match how PyTorch casts {source} to {target} out of range")
