"""Trigonometric and special functions, with eager mode's results for NaN, infinities and signed zeros."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch._inductor.inductor_prims

import rockwise as rw
from rockwise.base.errors import UnsupportedError
from rockwise.graph.graph import working_dtype
from rockwise.graph.tensor import Tensor
from rockwise.ops.special import FMA, SPECIAL, TRIGAMMA
from rockwise.torch.lowerings.table import Kind, register


def _ignoring_nan(name: str, of_integers: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: (SPECIAL[name] if a.dtype.is_float else of_integers)(a, b)


def _log_of_sum(exp: Callable[..., Any], scale: float) -> Callable[..., Any]:
    """The difference of equal infinities is NaN."""
    return lambda a, b: rw.where(rw.isinf(a) & (a == b), a, rw.maximum(a, b) + rw.log1p(exp(-abs(a - b))) * scale)


def _times_log(log: Callable[..., Any]) -> Callable[..., Any]:
    def product(x: Any, y: Any) -> Tensor:
        y = y if isinstance(y, Tensor) else rw.asarray(y, working_dtype(x.dtype))
        return rw.where(rw.logical_and(x == 0, y == y), 0, x * log(y))

    return product


def _logit(x: Tensor, eps: float | None = None) -> Tensor:
    if eps is not None and eps >= 0:
        x = rw.where(x < eps, eps, rw.where(x > 1 - eps, 1 - eps, x))
    return rw.log(x / (1 - x))


def _logit_backward(grad: Tensor, x: Tensor, eps: float | None = None) -> Tensor:
    least, outside = (0, math.nan) if eps is None or eps < 0 else (eps, 0)
    return rw.where((x < least) | (x > 1 - least), outside, grad / (x * (1 - x)))


def _polygamma(order: int, x: Tensor) -> Tensor:
    if order not in (0, 1):
        raise UnsupportedError("its order is above 1")
    return (TRIGAMMA if order else SPECIAL["digamma"])(x)


def _round(x: Tensor, decimals: int) -> Tensor:
    if not x.dtype.is_float:
        raise UnsupportedError("it rounds integers")
    scale = 10.0 ** abs(decimals)
    return rw.round(x / scale) * scale if decimals < 0 else rw.round(x * scale) / scale


def _signbit(x: Tensor) -> Tensor:
    return (rw.bitcast(x, f"i{x.dtype.bits}") if x.dtype.is_float else x) < 0


def _shrink_backward(grad: Tensor, x: Tensor, limit: float) -> Tensor:
    return rw.where((x >= -limit) & (x <= limit), 0, grad)


register(Kind.POINTWISE, {f"{name}.default": op for name, op in SPECIAL.items() if name != "copysign"})
register(
    Kind.POINTWISE,
    {
        "copysign.Tensor copysign.Scalar": SPECIAL["copysign"],
        "fmax.default": _ignoring_nan("fmax", rw.maximum),
        "fmin.default": _ignoring_nan("fmin", rw.minimum),
        "logaddexp.default": _log_of_sum(rw.exp, 1),
        "logaddexp2.default": _log_of_sum(rw.exp2, math.log2(math.e)),
        "xlogy": _times_log(rw.log),
        "special_xlog1py": _times_log(rw.log1p),
        "special_entr.default": lambda x: rw.where(x < 0, -math.inf, rw.where(x == 0, 0, -x * rw.log(x))),
        "polygamma.default": _polygamma,
        "logit.default": _logit,
        "logit_backward.default": _logit_backward,
        "sinc.default": lambda x: rw.where(x == 0, 1, rw.sin(x * math.pi) / (x * math.pi)),
        "deg2rad.default": lambda x: x * (math.pi / 180),
        "rad2deg.default": lambda x: x * (180 / math.pi),
        "frac.default": lambda x: x - rw.trunc(x),
        "round.decimals": _round,
        "signbit.default": _signbit,
        "heaviside.default": lambda x, at_zero: rw.where(x == 0, at_zero, x > 0),
        "hardshrink_backward.default softshrink_backward.default": _shrink_backward,
    },
)
if hasattr(torch.ops.prims, "fma"):  # Dynamo spells `addcmul_` with it, which optimisers call.
    register(Kind.POINTWISE, {"fma.default": FMA}, torch.ops.prims)
