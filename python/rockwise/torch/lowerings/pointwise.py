"""Pointwise ops. Their operands arrive promoted."""

from __future__ import annotations

import operator
from typing import Any

import torch

import rockwise as rw
from rockwise.graph.tensor import Tensor
from rockwise.torch.lowerings.table import Kind, register


def times(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode != "trunc":
        return rw.floor_divide(a, b) if rounding_mode else rw.divide(a, b)
    floored = rw.floor_divide(a, b)
    return rw.trunc(rw.divide(a, b)) if floored.dtype.is_float else floored + ((floored < 0) & (floored * b != a))


def _truncated_remainder(a: Tensor, b: Any) -> Tensor:
    if not rw.remainder(a, b).dtype.is_float:
        return a - _divide(a, b, "trunc") * b
    rest = rw.remainder(abs(a), abs(b))
    return rw.where(rest == 0, a * 0, rw.where(a < 0, -rest, rest))


def _power(base: Any, exponent: Any) -> Tensor:
    """As in PyTorch, these are not `pow`, which is slower and differs at -0 and -inf."""
    special = {0.5: rw.sqrt, -0.5: rw.rsqrt, -1: lambda x: 1 / x, -2: lambda x: 1 / (x * x), 1: lambda x: x}
    if not isinstance(exponent, Tensor) and base.dtype.is_float and exponent in special:
        return special[exponent](base)
    return rw.pow(base, exponent)


_SAME_NAME = "abs ceil cos erf exp exp2 expm1 floor isinf isnan log log1p log2 relu rsqrt sigmoid silu sin sqrt tanh"
_SAME_NAME += " trunc maximum minimum logical_and logical_not logical_or logical_xor"
register(Kind.POINTWISE, {f"{name}.default": getattr(rw, name) for name in _SAME_NAME.split()})
register(
    Kind.POINTWISE,
    {
        **{f"bitwise_{x}": getattr(rw, f"bitwise_{x}") for x in ("and", "or", "xor", "left_shift", "right_shift")},
        **{f"{x}.Tensor {x}.Scalar": getattr(operator, x) for x in ("eq", "ne", "lt", "le", "gt", "ge")},
        "add.Tensor add.Scalar": lambda a, b, alpha=1: rw.add(a, times(b, alpha)),
        "sub.Tensor sub.Scalar": lambda a, b, alpha=1: rw.subtract(a, times(b, alpha)),
        "rsub.Tensor rsub.Scalar": lambda a, b, alpha=1: rw.subtract(b, times(a, alpha)),
        "mul.Tensor mul.Scalar": rw.multiply,
        "div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode": _divide,
        "floor_divide.default": rw.floor_divide,
        "remainder.Tensor remainder.Scalar": rw.remainder,
        "fmod.Tensor fmod.Scalar": _truncated_remainder,
        "pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar": _power,
        "neg.default": rw.negative,
        "reciprocal.default": lambda x: 1 / x,
        "round.default": rw.round,
        "sign.default sgn.default": lambda x: (x > 0).astype("i32") - (x < 0).astype("i32"),
        "isposinf.default": lambda x: rw.isinf(x) & (x > 0),
        "isneginf.default": lambda x: rw.isinf(x) & (x < 0),
        "bitwise_not.default": rw.bitwise_invert,
        "gelu.default": lambda x, approximate="none": rw.gelu(x, approximate=approximate),
        "where.self": rw.where,
        "masked_fill.Scalar masked_fill.Tensor": lambda x, mask, value: rw.where(mask, rw.asarray(value, x.dtype), x),
        "clamp.default clamp.Tensor": rw.clip,
        "clamp_min": lambda x, least: rw.clip(x, least),
        "clamp_max": lambda x, most: rw.clip(x, None, most),
        "clone.default _to_copy.default lift_fresh_copy.default": lambda x, **_: x,
        "copy.default": lambda x, source, non_blocking=False: rw.broadcast_to(source, x.shape),
    },
)
register(Kind.POINTWISE, {"convert_element_type.default": lambda x, dtype: x}, torch.ops.prims)
