"""Element types, and the many ways that users spell them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from rockwise.base.errors import ArgumentError


@dataclass(frozen=True, eq=False)
class DType:
    """An element type. There is one instance of each, so compare with `is` or `==`."""

    name: str
    bits: int
    mlir: str
    numpy: np.dtype[Any]
    is_float: bool

    @property
    def bytes(self) -> int:
        return -(-self.bits // 8)

    @property
    def is_unsigned(self) -> bool:
        return self.mlir.startswith("u")

    @property
    def storage(self) -> DType:
        """What memory holds: e2m1 is packed in pairs, even element low, and a bool takes a byte."""
        return i8 if self in (e2m1, bool_) else self

    @property
    def per_storage(self) -> int:
        return max(8 // self.bits, 1)

    @property
    def dtype(self) -> np.dtype[Any]:
        """NumPy looks for this, in `np.finfo` and in comparisons with its own dtypes."""
        return self.numpy

    def __eq__(self, other: object) -> bool:
        """Any spelling is equal, so that a traced function can ask `x.dtype == torch.float16`."""
        return self is (other if isinstance(other, DType) else _BY_SPELLING.get(_spelling(other)))

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)


_BY_SPELLING: dict[str, DType] = {}
_BY_MLIR: dict[str, DType] = {}


def _define(name: str, bits: int, mlir: str, scalar: type, *spellings: str) -> DType:
    dtype = DType(name, bits, mlir, np.dtype(scalar), is_float=not mlir.startswith(("i", "u")))
    _BY_SPELLING.update(dict.fromkeys((name, mlir.lower(), dtype.numpy.name, *spellings), dtype))
    _BY_MLIR[mlir] = dtype
    return dtype


f64 = _define("f64", 64, "f64", np.float64, "fp64", "double")
f32 = _define("f32", 32, "f32", np.float32, "fp32", "float", "single")
f16 = _define("f16", 16, "f16", np.float16, "fp16", "half")
bf16 = _define("bf16", 16, "bf16", ml_dtypes.bfloat16)
e4m3 = _define("e4m3", 8, "f8E4M3FN", ml_dtypes.float8_e4m3fn, "e4m3fn", "fp8_e4m3")
e5m2 = _define("e5m2", 8, "f8E5M2", ml_dtypes.float8_e5m2, "fp8_e5m2")
e4m3fnuz = _define("e4m3fnuz", 8, "f8E4M3FNUZ", ml_dtypes.float8_e4m3fnuz)
e5m2fnuz = _define("e5m2fnuz", 8, "f8E5M2FNUZ", ml_dtypes.float8_e5m2fnuz)
e2m1 = _define("e2m1", 4, "f4E2M1FN", ml_dtypes.float4_e2m1fn, "fp4")
e8m0 = _define("e8m0", 8, "f8E8M0FNU", ml_dtypes.float8_e8m0fnu)
i8 = _define("i8", 8, "i8", np.int8)
u8 = _define("u8", 8, "ui8", np.uint8)
i16 = _define("i16", 16, "i16", np.int16)
i32 = _define("i32", 32, "i32", np.int32)
i64 = _define("i64", 64, "i64", np.int64)
u16 = _define("u16", 16, "ui16", np.uint16)
u32 = _define("u32", 32, "ui32", np.uint32)
u64 = _define("u64", 64, "ui64", np.uint64)
bool_ = _define("bool", 8, "i1", np.bool_)


WIDE_UNSIGNED = (u16, u32, u64)  # Kernels compute on these. Tensor functions only move and convert them.


def _spelling(spec: object) -> str:
    if isinstance(spec, np.dtype) or (isinstance(spec, type) and issubclass(spec, np.generic | int | float)):
        return np.dtype(spec).name if np.dtype(spec).isnative else str(spec)
    return str(spec).strip().lower().removeprefix("torch.")


def is_a_spelling(text: str) -> bool:
    return text in _BY_SPELLING


def as_dtype(spec: object) -> DType:
    """The dtype that a name, or a NumPy or PyTorch dtype, stands for."""
    if isinstance(spec, DType):
        return spec
    if (spelling := _spelling(spec)) not in _BY_SPELLING:
        known = " ".join(dtype.name for dtype in _BY_MLIR.values())
        raise ArgumentError(f"unknown dtype {spec!r}; the dtypes are {known}")
    return _BY_SPELLING[spelling]


def promote(first: DType, second: DType) -> DType:
    """The type of arithmetic between two others, by PyTorch's rules: any float beats any integer."""
    if first is second or second is bool_ or first is bool_:
        return second if first is bool_ else first
    if first.is_float != second.is_float:
        return first if first.is_float else second
    if first.is_unsigned != second.is_unsigned:
        unsigned, signed = (first, second) if first.is_unsigned else (second, first)
        if unsigned is u64:
            raise ArgumentError(f"no dtype holds both u64 and {signed}; convert one of them with astype")
        return as_dtype(f"i{max(2 * unsigned.bits, signed.bits)}")
    if first.bits == second.bits:
        return f32
    return first if first.bits > second.bits else second


def from_mlir(spelling: str) -> DType | None:
    """The dtype of an MLIR element type, given as text."""
    return _BY_MLIR.get(spelling)


def kind_of(dtype: DType) -> int:
    """Orders the kinds for promotion: bool, then integers, then floats."""
    return 2 if dtype.is_float else int(dtype is not bool_)


# The bits of the power of two at which each float's spacing is 1. A small integer can be written into its mantissa,
# which is several times faster than a conversion.
UNIT_SPACING = {f16: 0x6400, bf16: 0x4300, f32: 0x4B000000}
