"""Matrix instructions as records. A fragment layout is a stack from (lane, element) to the operand's coordinates."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.base.matmul_rules import accumulator_dtype
from rockwise.layout.builders import TopDownBuilder
from rockwise.layout.maps import Stack
from rockwise.layout.tiles import PIECE_LINES
from rockwise.targets.archs import Arch

Family = Literal["mfma", "wmma", "mma", "wgmma", "tcgen05"]
SCALE_BLOCKS = {dtypes.e8m0: 32, dtypes.e4m3: 16}  # The elements of k that share one scale, by its type.


@dataclass(frozen=True)
class Fragment:
    """A layout in short. The lane and the element split into named digits, which make up the row and the column.

    Lanes that differ only in a digit that neither uses hold copies.
    """

    lane: tuple[tuple[str, int], ...]
    element: tuple[tuple[str, int], ...]
    row: tuple[str, ...]
    column: tuple[str, ...]

    @functools.cached_property
    def stack(self) -> Stack:
        lane, element = dict(self.lane), dict(self.element)
        builder = TopDownBuilder(lane=self.lanes, element=self.elements)
        builder.merge("lane", **lane).merge("element", **element).below()
        builder.ignore(*(name for name in lane if name not in self.row + self.column))
        return builder.unmerge("row", *self.row).unmerge("column", *self.column).build()

    @property
    def elements(self) -> int:
        return math.prod(size for _, size in self.element)

    @property
    def run(self) -> int:
        """How many of a lane's elements are neighbours along a row."""
        return dict(self.element).get(self.column[-1], 1)

    @property
    def lanes(self) -> int:
        return math.prod(size for _, size in self.lane)


@dataclass(frozen=True)
class MatrixInstruction:
    """C[m, n] += A[m, k] x B[k, n]. `a` lays out A, `b` lays out B *transposed*, so k is the column of both.

    The elements of a fragment are those of its type's storage, so for e2m1 they are pairs.
    """

    family: Family
    m: int
    n: int
    k: int
    a_type: DType
    b_type: DType
    c_type: DType
    a: Fragment
    b: Fragment | None  # None if the instruction reads B from shared memory; then it can read A from there too.
    c: Fragment
    is_tf32: bool = False
    scale_type: DType | None = None  # Of a block-scaled instruction.
    scale: Fragment | None = None  # If its scales come in registers: which (row, block of k) a lane gives the scale of.

    @property
    def name(self) -> str:
        inputs = "tf32" if self.is_tf32 else "_".join(dict.fromkeys((self.a_type.name, self.b_type.name)))
        inputs += "_by_e4m3" if self.scale_type is dtypes.e4m3 else ""
        return f"{'scaled_' if self.scale_type else ''}{self.family}_{self.m}x{self.n}x{self.k}_{inputs}"

    @property
    def scale_block(self) -> int:
        assert self.scale_type is not None
        return SCALE_BLOCKS[self.scale_type]

    @property
    def threads(self) -> int:
        """How many threads issue it together: a wave, or a warpgroup."""
        return self.c.lanes

    @property
    def can_pack(self) -> bool:
        """Whether k may be permuted. A descriptor or a block scale fixes its order."""
        return not self.reads_lds and self.scale_type is None

    @property
    def reads_lds(self) -> bool:
        """Such an instruction is also asynchronous."""
        return self.b is None

    @property
    def uses_tensor_memory(self) -> bool:
        """One thread issues it, for a whole tile, with A in LDS too. `c` is how `threads` load the result."""
        return self.family == "tcgen05"


def suits_a_pair(m: int, n: int) -> bool:
    """Whether two blocks can issue a tcgen05 instruction of this size as one. Each then holds half of B."""
    return m == 128 and n % 32 == 0


def tensor_memory_columns(instruction: MatrixInstruction) -> int:
    """What its accumulator takes. An allocation is a power of two, and at least 32."""
    return max(1 << (instruction.n - 1).bit_length(), 32)


@functools.cache
def instructions(arch: Arch) -> dict[str, MatrixInstruction]:
    """The matrix instructions of an arch, by name."""
    return {each.name: each for family in _FAMILIES[arch.name] for each in family()}


def _fragment(lane: dict[str, int], element: dict[str, int], row: str, column: str) -> Fragment:
    return Fragment(tuple(lane.items()), tuple(element.items()), tuple(row.split()), tuple(column.split()))


def _pairs(types: Sequence[DType]) -> list[tuple[DType, DType]]:
    """The two fp8 formats of an arch mix freely; other types do not."""
    return [(a, b) for a in types for b in types if a is b or (a.bits == b.bits == 8 and a.is_float and b.is_float)]


def _mfma(k_at_32: int, *types: DType, is_tf32: bool = False) -> Iterator[MatrixInstruction]:
    """The 32 x 32 instruction with this k, and the 16 x 16 one with twice that."""
    for size, k in ((32, k_at_32), (16, 2 * k_at_32)):
        lane = {"group": 64 // size, "x": size}
        operand = _fragment(lane, {"e": k * size // 64}, "x", "group e")
        result = _fragment(lane, {"block": size * size // 256, "e": 4}, "block group e", "x")
        for a, b in _pairs(types):
            yield MatrixInstruction(
                "mfma", size, size, k, a, b, accumulator_dtype(a), operand, operand, result, is_tf32
            )


def _scaled_mfma() -> Iterator[MatrixInstruction]:
    def operand(lane: dict[str, int], dtype: DType) -> Fragment:
        return _fragment(lane, {"run": dtype.bits // 4, "e": 16}, "x", "run group e")

    for size, k in ((32, 64), (16, 128)):
        lane = {"group": 64 // size, "x": size}
        result = _fragment(lane, {"block": size * size // 256, "e": 4}, "block group e", "x")
        scale = _fragment(lane, {"e": 1}, "x", "group e")
        for a, b in itertools.product((dtypes.e2m1, *_OCP_FP8), repeat=2):
            fragments = operand(lane, a), operand(lane, b), result
            yield MatrixInstruction(
                "mfma", size, size, k, a, b, dtypes.f32, *fragments, scale_type=dtypes.e8m0, scale=scale
            )


def _wide_fp8_mfma() -> Iterator[MatrixInstruction]:
    """The scaled instructions, with scales of 1. They multiply fp8 twice as fast as the plain ones."""
    of_fp8 = (x for x in _scaled_mfma() if {x.a_type, x.b_type} <= set(_OCP_FP8))
    return (dataclasses.replace(x, scale_type=None, scale=None) for x in of_fp8)


def _mfma_f64() -> Iterator[MatrixInstruction]:
    lane, f64 = {"group": 4, "x": 16}, dtypes.f64
    operand, result = _fragment(lane, {"e": 1}, "x", "group e"), _fragment(lane, {"e": 4}, "e group", "x")
    yield MatrixInstruction("mfma", 16, 16, 4, f64, f64, f64, operand, operand, result)


def _wmma_rdna3() -> Iterator[MatrixInstruction]:
    lane = {"half": 2, "x": 16}
    operand, result = _fragment(lane, {"e": 16}, "x", "e"), _fragment(lane, {"e": 8}, "e half", "x")
    for dtype in (dtypes.f16, dtypes.bf16, dtypes.i8):
        yield MatrixInstruction("wmma", 16, 16, 16, dtype, dtype, accumulator_dtype(dtype), operand, operand, result)


def _wmma_rdna4() -> Iterator[MatrixInstruction]:
    lane = {"half": 2, "x": 16}
    result = _fragment(lane, {"e": 8}, "half e", "x")
    for a, b in _pairs([dtypes.f16, dtypes.bf16, dtypes.i8, *_OCP_FP8]):
        operand = _fragment(lane, {"run": a.bytes, "e": 8 // a.bytes}, "x", "run half e")
        yield MatrixInstruction("wmma", 16, 16, 16, a, b, accumulator_dtype(a), operand, operand, result)


def _nvidia_a(dtype: DType, warps: int) -> Fragment:
    lane, element = {"warp": warps, "g": 8, "q": 4}, {"run": 2, "half": 2, "e": 4 // dtype.bytes}
    return _fragment(lane, element, "warp half g", "run q e")


def _nvidia_c(n: int, warps: int) -> Fragment:
    return _fragment({"warp": warps, "g": 8, "q": 4}, {"run": n // 8, "half": 2, "e": 2}, "warp half g", "run q e")


def _mma(*types: DType) -> Iterator[MatrixInstruction]:
    for a, b in _pairs(types):
        b_fragment = _fragment({"g": 8, "q": 4}, {"run": 2, "e": 4 // a.bytes}, "g", "run q e")
        fragments = _nvidia_a(a, 1), b_fragment, _nvidia_c(8, 1)
        yield MatrixInstruction(
            "mma", 16, 8, 32 // a.bytes, a, b, accumulator_dtype(a), *fragments, is_tf32=a is dtypes.f32
        )


def _shallow_mma(*types: DType) -> Iterator[MatrixInstruction]:
    """Each takes 16 bytes of k, half as much as the usual one. Turing has no others."""
    lane = {"g": 8, "q": 4}
    for dtype in types:
        m, run = 16 if dtype.is_float else 8, 4 // dtype.bytes
        a, c = (_fragment(lane, {"half": m // 8, "e": e}, "half g", "q e") for e in (run, 2))
        b = _fragment(lane, {"e": run}, "g", "q e")
        yield MatrixInstruction("mma", m, 8, 4 * run, dtype, dtype, accumulator_dtype(dtype), a, b, c)


def _mma_f64() -> Iterator[MatrixInstruction]:
    lane, f64 = {"g": 8, "q": 4}, dtypes.f64
    operand, result = _fragment(lane, {"e": 1}, "g", "q e"), _fragment(lane, {"e": 2}, "g", "q e")
    yield MatrixInstruction("mma", 8, 8, 4, f64, f64, f64, operand, operand, result)


def _mma_f64_hopper() -> Iterator[MatrixInstruction]:
    """These run at twice the rate of the one with 8 rows."""
    lane, f64 = {"g": 8, "q": 4}, dtypes.f64
    for k in (4, 8):
        a = _fragment(lane, {"run": k // 4, "half": 2, "e": 1}, "half g", "run q e")
        b = _fragment(lane, {"run": k // 4, "e": 1}, "g", "run q e")
        yield MatrixInstruction("mma", 16, 8, k, f64, f64, f64, a, b, _nvidia_c(8, 1))


def _wgmma() -> Iterator[MatrixInstruction]:
    for a, b in _pairs([*_AMPERE_TYPES, *_OCP_FP8]):
        for n in range(8, 257, 8):
            if a.is_float or n <= 32 or n % 16 == 0:
                fragments = _nvidia_a(a, 4), None, _nvidia_c(n, 4)
                yield MatrixInstruction(
                    "wgmma", 64, n, 32 // a.bytes, a, b, accumulator_dtype(a), *fragments, a is dtypes.f32
                )


def _tcgen05(*types: DType) -> Iterator[MatrixInstruction]:
    """Above 128 columns, two warpgroups share the result, since one has too few registers."""
    for m, n in itertools.product((64, 128), (*range(16, 129, 16), *range(160, 257, 32))):
        sides = 1 + (n > 128)
        lane = {"side": sides, "warp": 4, "g": 8, "q": 4}
        width = math.gcd(n // sides, 64)  # Of a strip. A load takes 16 rows of it, and fills up to 32 registers.
        element = {"strip": n // sides // width, "load": m // 64, "run": width // 8, "half": 2, "e": 2}
        c = _fragment(lane, element, "warp load half g", "side strip run q e")
        for a, b in _pairs(types):
            fragments = _nvidia_a(a, m // 16), None, c
            yield MatrixInstruction(
                "tcgen05", m, n, 256 // a.bits, a, b, accumulator_dtype(a), *fragments, a is dtypes.f32
            )


def _scaled_tcgen05() -> Iterator[MatrixInstruction]:
    """MXFP8, MXFP4 and NVFP4. Their scales come in whole pieces of 128 lines."""
    for plain in _tcgen05(*_OCP_FP8, dtypes.e2m1):
        if plain.m == PIECE_LINES and plain.n % PIECE_LINES == 0:
            scale_types = SCALE_BLOCKS if plain.a_type is dtypes.e2m1 else [dtypes.e8m0]
            yield from (dataclasses.replace(plain, scale_type=x) for x in scale_types)


_OCP_FP8 = (dtypes.e4m3, dtypes.e5m2)
_FNUZ_FP8 = (dtypes.e4m3fnuz, dtypes.e5m2fnuz)
_AMPERE_TYPES = (dtypes.f16, dtypes.bf16, dtypes.f32, dtypes.i8)
_of = functools.partial
_CDNA = [_of(_mfma, 2, dtypes.f32), _of(_mfma, 8, dtypes.f16)]
_CDNA2 = [*_CDNA, _mfma_f64, _of(_mfma, 8, dtypes.bf16)]
_AMPERE = [_of(_shallow_mma, dtypes.f16, dtypes.bf16), _of(_mma, *_AMPERE_TYPES), _mma_f64]
_ADA = [*_AMPERE, _of(_mma, *_OCP_FP8)]
_FAMILIES: dict[str, list] = {
    "gfx908": [*_CDNA, _of(_mfma, 4, dtypes.bf16), _of(_mfma, 8, dtypes.i8)],
    "gfx90a": [*_CDNA2, _of(_mfma, 8, dtypes.i8)],
    "gfx942": [*_CDNA2, _of(_mfma, 16, dtypes.i8, *_FNUZ_FP8), _of(_mfma, 4, dtypes.f32, is_tf32=True)],
    "gfx950": [
        *_CDNA2,
        _of(_mfma, 16, dtypes.f16, dtypes.bf16, dtypes.i8, *_OCP_FP8),
        _of(_mfma, 32, dtypes.i8),
        _scaled_mfma,
        _wide_fp8_mfma,
    ],
    **{name: [_wmma_rdna3] for name in ("gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151")},
    "gfx1200": [_wmma_rdna4],
    "gfx1201": [_wmma_rdna4],
    "sm_75": [_of(_shallow_mma, dtypes.f16, dtypes.i8)],
    "sm_80": _AMPERE,
    "sm_86": _AMPERE,
    "sm_87": _AMPERE,
    "sm_89": _ADA,
    "sm_90a": [*_ADA, _mma_f64_hopper, _wgmma],
    "sm_100": _ADA,
    "sm_100a": [*_ADA, _of(_tcgen05, *_AMPERE_TYPES, *_OCP_FP8), _scaled_tcgen05],
    "sm_103a": [*_ADA, _of(_tcgen05, dtypes.f16, dtypes.bf16, dtypes.f32, *_OCP_FP8), _scaled_tcgen05],
    "sm_120": _ADA,
    "sm_121": _ADA,
}
