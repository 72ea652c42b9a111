"""What the 32 bits that describe a tcgen05 product say."""

from __future__ import annotations

import functools
from typing import NamedTuple

_FP8 = {0: "e4m3", 1: "e5m2"}
# For each kind: the types of operands by their codes, and the code of the accumulator's, or None if it takes scales.
KINDS: dict[str, tuple[dict[int, str], int | None]] = {
    "f16": ({0: "f16", 1: "bf16"}, 1),
    "tf32": ({2: "tf32"}, 1),
    "f8f6f4": (_FP8, 1),
    "i8": ({0: "u8", 1: "s8"}, 2),
    "mxf8f6f4": (_FP8, None),
    "mxf4": ({1: "e2m1"}, None),
    "mxf4nvf4": ({1: "e2m1"}, None),
}
# Sparsity, shifts, a deeper k, and the bits that are reserved.
_UNKNOWN_BITS, _UNKNOWN_WITH_SCALES = 0xE0800047, 0x8000004F


class Scales(NamedTuple):
    type: str
    block: int  # The elements of k that share one.
    first_bytes: tuple[int, int]  # Where those of a and of b start, in each word of tensor memory.


class Product(NamedTuple):
    m: int
    n: int
    types: tuple[str, str]
    are_k_major: tuple[bool, bool]
    negates: bool
    saturates: bool
    scales: Scales | None = None


def bits(number: int, first: int, count: int) -> int:
    return number >> first & (1 << count) - 1


@functools.cache
def decode(kind: str, descriptor: int, is_paired: bool = False, scale_block: int = 32) -> Product | None:
    """None for a descriptor that is invalid, or that asks for what is not simulated."""
    types, accumulator = KINDS[kind]
    a, b = (types.get(bits(descriptor, first, 3)) for first in (7, 10))
    m, n = bits(descriptor, 24, 5) << 4, bits(descriptor, 17, 6) << 3
    are_k_major, scales = (not bits(descriptor, 15, 1), not bits(descriptor, 16, 1)), None
    if accumulator is None:
        scales = _scales(kind, descriptor, scale_block)
        is_known, heights = scales is not None and not descriptor & _UNKNOWN_WITH_SCALES, [128]
    else:
        is_known, heights = not descriptor & _UNKNOWN_BITS and bits(descriptor, 4, 2) == accumulator, [64, 128]
    has_shape = m in ([256] if is_paired else heights) and 0 < n <= 256 and n % (m // 8) == 0
    if a is None or b is None or not (has_shape and is_known) or (kind != "f16" and not all(are_k_major)):
        return None
    negates = bits(descriptor, 13, 1) != bits(descriptor, 14, 1)
    return Product(m, n, (a, b), are_k_major, negates, bool(bits(descriptor, 3, 1)), scales)


def _scales(kind: str, descriptor: int, block: int) -> Scales | None:
    scales = Scales(
        ("ue4m3", "ue8m0")[bits(descriptor, 23, 1)], block, (bits(descriptor, 29, 2), bits(descriptor, 4, 2))
    )
    count = (32 if kind == "mxf8f6f4" else 64) // block
    has_type = scales[:2] == ("ue8m0", 32) or (kind == "mxf4nvf4" and block == 16)
    return scales if has_type and not any(first % count for first in scales.first_bytes) else None
