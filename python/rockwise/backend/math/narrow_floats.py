"""The codes of floats of 8 bits and fewer, from and to f32 and f64. The results are those of ml_dtypes."""

from __future__ import annotations

import math
from dataclasses import dataclass

from rockwise.backend.math.floats import absolute, format_of, from_bits, to_bits
from rockwise.ir.number import Number, select
from rockwise.ir.types import integer_type


@dataclass(frozen=True)
class NarrowFormat:
    """A sign, an exponent and a fraction, with subnormals. The codes here are without their sign."""

    bits: int
    fraction_bits: int
    bias: int
    largest: int  # The code of the largest finite number.
    nan: int | None = None
    infinity: int | None = None

    @property
    def sign(self) -> int:
        return 1 << self.bits - 1

    @property
    def has_negative_zero(self) -> bool:
        """The "fnuz" formats spend that code on NaN."""
        return self.nan != self.sign


E2M1 = NarrowFormat(4, 1, bias=1, largest=0x7)
FP8_FORMATS = {
    "f8E4M3FN": NarrowFormat(8, 3, bias=7, largest=0x7E, nan=0x7F),
    "f8E5M2": NarrowFormat(8, 2, bias=15, largest=0x7B, nan=0x7E, infinity=0x7C),
    "f8E4M3FNUZ": NarrowFormat(8, 3, bias=8, largest=0x7F, nan=0x80),
    "f8E5M2FNUZ": NarrowFormat(8, 2, bias=16, largest=0x7F, nan=0x80),
}


def decode(code: Number, narrow: NarrowFormat) -> Number:
    """The f32 for the low bits of an integer."""
    code = code.cast(integer_type(32), unsigned=True)
    wide, magnitude, sign = format_of(code), code & narrow.sign - 1, code & narrow.sign
    # With its fields in f32's places the number is off by a power of two, and that holds for a subnormal too.
    value = from_bits(magnitude << wide.fraction_bits - narrow.fraction_bits) * 2.0 ** (wide.bias - narrow.bias)
    if not narrow.has_negative_zero:
        value = select((magnitude | sign) == narrow.sign, math.nan, value)
    elif narrow.nan is not None:
        value = select(magnitude > narrow.largest, math.nan, value)
    if narrow.infinity is not None:
        value = select(magnitude == narrow.infinity, math.inf, value)
    return from_bits(to_bits(value) | sign << wide.bits - narrow.bits)


def decode_e8m0(code: Number) -> Number:
    """It is f32's exponent field alone, but 0 means 2^-127 and 255 means NaN."""
    code = code.cast(integer_type(32), unsigned=True)
    return from_bits(code << 23 | select((code == 0) | (code == 255), code.like(1 << 22), 0))


def encode(x: Number, narrow: NarrowFormat) -> Number:
    """Rounds to the nearest even. What overflows becomes infinity, or NaN in a format that has none."""
    assert narrow.nan is not None
    wide, a, i32 = format_of(x), absolute(x), integer_type(32)
    dropped = wide.fraction_bits - narrow.fraction_bits
    rebiased = to_bits(a) - (wide.bias - narrow.bias << wide.fraction_bits)
    normal = (rebiased + ((1 << dropped - 1) - 1) + (rebiased >> dropped & 1)) >> dropped
    shifter = a.like(2.0 ** (1 - narrow.bias + dropped))  # Its last place is worth the smallest subnormal.
    subnormal = to_bits(a + shifter) - to_bits(shifter)
    code = select(a < 2.0 ** (1 - narrow.bias), subnormal, normal).cast(i32).minimum(narrow.largest + 1)
    code = select(x != x, narrow.nan, code)  # NVIDIA's abs of an f64 may keep a NaN's sign, so its bits are no guide.
    sign = (to_bits(x) >> wide.bits - narrow.bits).cast(i32) & narrow.sign
    code = code | sign if narrow.has_negative_zero else select(code == 0, code, code | sign)
    return code.cast(integer_type(narrow.bits))
