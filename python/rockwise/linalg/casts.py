"""MLIR's casts. Its integers have no sign, so each cast says how to read them; a graph's are signed."""

from __future__ import annotations

from collections.abc import Callable

from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.graph import nodes
from rockwise.graph.graph import working_dtype
from rockwise.graph.tensor import Tensor
from rockwise.ops.mlir_arithmetic import UNSIGNED_CAST
from rockwise.ops.pointwise import astype, bitcast


def converted(x: Tensor, dtype: DType) -> Tensor:
    """With no rounding to a narrow float. A matmul can look through it."""
    return Tensor(nodes.convert(x.node, dtype))


def truncated(x: Tensor, dtype: DType) -> Tensor:
    return astype(x & 1 if dtype is dtypes.bool_ else x, dtype)


def sign_extended(x: Tensor, dtype: DType) -> Tensor:
    """The one bit of an i1 is its sign."""
    return -converted(x, dtype) if x.dtype is dtypes.bool_ else converted(x, dtype)


def zero_extended(x: Tensor, dtype: DType) -> Tensor:
    if x.dtype is dtypes.i8:
        return converted(bitcast(x, dtypes.u8), dtype)
    return converted(x, dtype) if x.dtype in (dtypes.bool_, dtype) else converted(x, dtype) & 2**x.dtype.bits - 1


def with_unsigned_order(x: Tensor) -> Tensor:
    """Signed integers that compare as these do with no sign. It is its own inverse."""
    return x ^ -(2 ** (x.dtype.bits - 1))


def _unsigned_cast(x: Tensor, dtype: DType) -> Tensor:
    return Tensor(nodes.add(UNSIGNED_CAST, [x.node], x.shape, dtype))


def _from_signed(x: Tensor, dtype: DType) -> Tensor:
    return astype(sign_extended(x, dtypes.i8) if x.dtype is dtypes.bool_ else x, dtype)


def _from_unsigned(x: Tensor, dtype: DType) -> Tensor:
    return astype(x if x.dtype is dtypes.bool_ else _unsigned_cast(x, working_dtype(dtype)), dtype)


def _to_signed(x: Tensor, dtype: DType) -> Tensor:
    return truncated(astype(x, dtypes.i8), dtype) if dtype is dtypes.bool_ else astype(x, dtype)


def _to_unsigned(x: Tensor, dtype: DType) -> Tensor:
    return _to_signed(x, dtype) if dtype is dtypes.bool_ else _unsigned_cast(x, dtype)


def _resized(extended: Callable[[Tensor, DType], Tensor]) -> Callable[[Tensor, DType], Tensor]:
    return lambda x, dtype: extended(x, dtype) if dtype is dtypes.i64 else truncated(x, dtype)


def _bitcast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype is dtype else bitcast(x, dtype)


CASTS: dict[str, Callable[[Tensor, DType], Tensor]] = {
    "arith.extf": lambda x, dtype: converted(x, dtype) if dtype is working_dtype(dtype) else astype(x, dtype),
    "arith.truncf": astype,
    "arith.extsi": sign_extended,
    "arith.extui": zero_extended,
    "arith.trunci": truncated,
    "arith.index_cast": _resized(sign_extended),
    "arith.index_castui": _resized(zero_extended),
    "arith.sitofp": _from_signed,
    "arith.uitofp": _from_unsigned,
    "arith.fptosi": _to_signed,
    "arith.fptoui": _to_unsigned,
    "arith.bitcast": _bitcast,
    "tensor.bitcast": _bitcast,
}
