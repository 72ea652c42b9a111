"""LLVM's math intrinsics. The approximate ones give the nearest result, but flush subnormals where the GPU does."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from rockwise.simulator.ops.arithmetic import BINARY
from rockwise.simulator.ops.table import functions, pure
from rockwise.simulator.source import ParsedOp
from rockwise.simulator.values import Array, unsigned


def _two_sum(left: Array, right: Array) -> tuple[Array, Array]:
    total = left + right
    part = total - left
    return total, (left - (total - part)) + (right - part)


def _add_rounding_to_odd(left: Array, right: Array) -> Array:
    """An inexact sum gets an odd last bit, after which a second rounding gives what a single one would."""
    total, error = _two_sum(left, right)
    bits = total.view(np.int64)
    moves = (np.abs(error) > 0) & (bits & 1 == 0)
    return (bits + moves * np.where((error > 0) == (total > 0), 1, -1)).view(np.float64)


def _halves(value: Array) -> tuple[Array, Array]:
    scaled = value * (2.0**27 + 1)
    high = scaled - (scaled - value)
    return high, value - high


def fused_multiply_add(left: Array, right: Array, addend: Array) -> Array:
    if left.dtype != np.float64:
        product, wide = np.multiply(left, right, dtype=np.float64), addend.astype(np.float64)
        total = product + wide
        if (total.view(np.int64) & (1 << 29) - 1 == 1 << 28).any():  # Halfway between two f32, perhaps by rounding.
            total = _add_rounding_to_odd(product, wide)
        return total.astype(left.dtype)
    product, (a, b), (c, d) = left * right, _halves(left), _halves(right)
    total, error = _two_sum(addend, product)
    correction = _add_rounding_to_odd(error, ((a * c - product) + a * d + b * c) + b * d)
    return np.where(np.abs(correction) > 0, total + correction, total)


def _count_leading_zeros(value: Array) -> Array:
    smeared = unsigned(value)
    for shift in (1, 2, 4, 8, 16, 32):
        smeared = smeared | smeared >> shift
    return np.bitwise_count(~smeared).astype(value.dtype)


def _funnel_shift_left(high: Array, low: Array, distance: Array) -> Array:
    bits = high.itemsize * 8
    shift = unsigned(distance) % bits
    return (unsigned(high) << shift | unsigned(low) >> bits - shift).view(high.dtype)


def _in_f64(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda value: function(value.astype(np.float64)).astype(value.dtype)


def flush_subnormals(value: Array, smallest_normal: float = 2.0**-126) -> Array:
    return np.where(np.abs(value) < smallest_normal, np.copysign(np.zeros_like(value), value), value)


_EXACT: dict[str, Callable[..., Array]] = {
    "exp2": _in_f64(np.exp2),
    "sqrt": np.sqrt,
    "fma": fused_multiply_add,
    "fabs": np.abs,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "rint": np.rint,
    "roundeven": np.rint,
    "copysign": np.copysign,
    "maxnum": BINARY["maxnumf"],
    "minnum": BINARY["minnumf"],
    "maximum": BINARY["maximumf"],
    "minimum": BINARY["minimumf"],
    "ctlz": lambda value, *zero_is_poison: _count_leading_zeros(value),
    "ctpop": lambda value: np.bitwise_count(unsigned(value)).astype(value.dtype),
    "fshl": _funnel_shift_left,
}
_APPROXIMATE: dict[str, Callable[[Array], Array]] = {
    "nvvm.ex2": np.exp2,
    "nvvm.lg2": np.log2,
    "nvvm.rcp": np.reciprocal,
    "nvvm.rsqrt": lambda value: 1 / np.sqrt(value),
    "nvvm.sqrt": np.sqrt,
    "nvvm.tanh": np.tanh,
    "nvvm.sin": np.sin,
    "nvvm.cos": np.cos,
    "amdgcn.exp2": np.exp2,
    "amdgcn.log": np.log2,
    "amdgcn.rcp": np.reciprocal,
    "amdgcn.rsq": lambda value: 1 / np.sqrt(value),
    "amdgcn.sqrt": np.sqrt,
}
functions({f"llvm.intr.{name}": function for name, function in _EXACT.items()})
pure("vector.fma", "llvm.intr.fma", lane_work=8)(lambda op: fused_multiply_add)


@pure("llvm.call_intrinsic", lane_work=8)
def _call(op: ParsedOp) -> Any:
    name = op.attribute("intrin")
    if (exact := re.fullmatch(r"llvm\.(\w+)(\.(v\d+)?(b?f|i)\d+)?", name)) and exact[1] in _EXACT:
        return _EXACT[exact[1]]
    approximate = re.fullmatch(r"llvm\.(nvvm\.\w+(?=\.approx)|amdgcn\.\w+)(\.approx)?(\.ftz)?\.f(32)?", name)
    if approximate is None or approximate[1] not in _APPROXIMATE:
        raise op.unsupported(f"it does not know the intrinsic {name}")
    function = _in_f64(_APPROXIMATE[approximate[1]])
    if approximate[3] or "amdgcn" in name:
        return lambda value: flush_subnormals(function(flush_subnormals(value)))
    return function
