"""What a matrix product takes and gives, whichever front end asks and whichever arch serves."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from rockwise.base import dtypes
from rockwise.base.dtypes import DType, as_dtype
from rockwise.base.errors import ArgumentError


def check_precision(precision: object) -> None:
    if precision not in (None, "tf32", "fast"):
        raise ArgumentError(f"unknown precision {precision!r}; it may be None, 'tf32' or 'fast'")


def dtype_and_precision(spelling: object, precision: str | None = None) -> tuple[DType, str | None]:
    """The operands' dtype may be spelt "tf32", which sets both."""
    if not (isinstance(spelling, str) and spelling.lower() == "tf32"):
        return as_dtype(spelling), precision
    if precision not in (None, "tf32"):
        raise ArgumentError(f"the dtype tf32 means f32 with the precision tf32, so it cannot have {precision!r} too")
    return dtypes.f32, "tf32"


def accumulator_dtype(dtype: DType) -> DType:
    return dtypes.f64 if dtype is dtypes.f64 else dtypes.f32 if dtype.is_float else dtypes.i32


def result_dtype(dtype: DType) -> DType:
    if dtype.bits > 8:
        return dtype
    return dtypes.bf16 if dtype.is_float else dtypes.i32


def matmul_shape(a: tuple[int, ...], b: tuple[int, ...], a_dtype: DType, b_dtype: DType) -> tuple[int, ...]:
    """By NumPy's rules for 1-D operands and for batch axes. Raises if the operands do not fit each other."""
    shapes = f"cannot multiply a of shape {a} by b of shape {b}"
    if not a or not b:
        raise ArgumentError(f"{shapes}: each needs at least one axis")
    if a_dtype is not b_dtype:
        raise ArgumentError(f"a has dtype {a_dtype} and b has dtype {b_dtype}; cast one of them to the other's")
    b_rows, *columns = b[-2:]
    if a[-1] != b_rows:
        raise ArgumentError(f"{shapes}: a has k = {a[-1]}, but b has k = {b_rows}")
    if (batch := broadcast_shapes(a[:-2], b[:-2])) is None:
        raise ArgumentError(f"{shapes}: the batch axes {a[:-2]} and {b[:-2]} do not broadcast")
    return (*batch, *a[-2:-1], *columns)


def broadcast_shapes(*shapes: Sequence[Any]) -> tuple[Any, ...] | None:
    """None if they do not broadcast. Unlike NumPy's, it takes symbolic sizes."""
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        if len(others := {size for size in sizes if size != 1}) > 1:
            return None
        result.append(others.pop() if others else 1)
    return tuple(reversed(result))


def layouts_of(a_strides: Sequence[int], b_strides: Sequence[int]) -> tuple[str, str]:
    """The `a_layout` and `b_layout` of operands with these strides."""
    (a_m, a_k), (b_k, b_n) = a_strides[-2:], b_strides[-2:]
    return "km" if a_m == 1 and a_k != 1 else "mk", "nk" if b_k == 1 and b_n != 1 else "kn"
