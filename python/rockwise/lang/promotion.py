"""The types in which tiles and scalars are held and computed, and conversions between them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from mlir import ir

from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.base.errors import ArgumentError
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number, constant
from rockwise.ir.types import dtype_of, index_type, scalar_type


def register_type(dtype: DType) -> ir.Type:
    return scalar_type(dtype if dtype is dtypes.bool_ else dtype.storage)


def convert(value: Number, source: DType, dest: DType) -> Number:
    if source is dest and dtype_of(value.type).bits == dest.storage.bits:
        return value.cast(register_type(dest))
    if dtypes.e2m1 in (source, dest):
        raise ArgumentError("a tile of e2m1 holds packed pairs, which only a scaled GEMM reads")
    if dest is dtypes.bool_:
        return convert(value, source, arithmetic_type(source)) != 0
    is_unsigned = source.is_unsigned or (source.is_float and dest.is_unsigned)
    return value.cast(register_type(dest), unsigned=is_unsigned)


def arithmetic_type(dtype: DType) -> DType:
    """Hardware has no arithmetic on 8-bit floats, and `Number` takes all integers to be signed."""
    return dtypes.f32 if dtype.is_float and dtype.bits <= 8 else _HOLDING_UNSIGNED.get(dtype, dtype)


# Nothing holds u64, so the operators that depend on the sign have forms of their own for it.
_HOLDING_UNSIGNED = {dtypes.bool_: dtypes.i16, dtypes.u8: dtypes.i16, dtypes.u16: dtypes.i32, dtypes.u32: dtypes.i64}


def scalar_dtype(value: Any) -> DType:
    if isinstance(value, Number):
        return (
            dtypes.i32
            if value.type == index_type() and KernelFunction.current().index_bits == 32
            else dtype_of(value.type)
        )
    if isinstance(value, bool | np.bool_):
        return dtypes.bool_
    if not isinstance(value, numbers.Real):
        raise ArgumentError(f"expected a tile or a number, not {value!r}")
    if isinstance(value, numbers.Integral):
        return dtypes.i32 if fits(int(value), dtypes.i32) else dtypes.i64
    return dtypes.f32


def fits(value: int, dtype: DType) -> bool:
    return -(1 << dtype.bits - 1) <= value < 1 << dtype.bits - 1


def holding_scalars(dtype: DType, operands: Sequence[Any]) -> DType:
    """Integers wrap, which is right for a sum. But `bytes < 1000` must compare with 1000."""
    for x in operands:
        if isinstance(x, Number) or (isinstance(x, numbers.Integral) and not fits(int(x), dtype)):
            dtype = dtype if dtype.is_float else dtypes.promote(dtype, scalar_dtype(x))
    return dtype


def is_value_of(dtype: DType, scalar: Any) -> bool:
    """Whether a float dtype is sure to hold a number or a scalar exactly."""
    if isinstance(scalar, Number):
        return scalar_dtype(scalar) in (dtype, dtypes.bool_)
    return math.isnan(scalar) or rounded(scalar, dtype) == scalar


def rounded(number: Any, dtype: DType) -> float:
    with np.errstate(all="ignore"):
        return float(np.float64(number).astype(dtype.numpy))


def convert_scalar(value: Any, dtype: DType) -> Number:
    source = scalar_dtype(value)
    return convert(value, source, dtype) if isinstance(value, Number) else constant(value, register_type(dtype))
