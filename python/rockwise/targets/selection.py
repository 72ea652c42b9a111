"""Chooses the matrix instruction, and how waves share a tile, from the arch and the types."""

from __future__ import annotations

from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.base.errors import UnsupportedError
from rockwise.base.matmul_rules import check_precision
from rockwise.layout.transforms import LayoutError
from rockwise.targets.archs import Arch
from rockwise.targets.matrix import MatrixInstruction, instructions
from rockwise.targets.tiling import AccelTiling


def needs_promotion(arch: Arch, dtype: DType, precision: str | None) -> bool:
    """Hopper's fp8 sums keep about 14 bits, so they are added to a second set of sums every so often."""
    return arch.has_narrow_fp8_accumulator and dtype.is_float and dtype.bits == 8 and precision != "fast"


def usable_instructions(
    arch: Arch, a: DType, b: DType, precision: str | None = None, *, scale_type: DType | None = None
) -> list[MatrixInstruction]:
    """Empty if plain multiply-adds must serve. Raises if they cannot either."""
    check_precision(precision)
    is_tf32 = precision == "tf32" and a is dtypes.f32
    wanted = a, b, is_tf32, scale_type
    found = [x for x in instructions(arch).values() if (x.a_type, x.b_type, x.is_tf32, x.scale_type) == wanted]
    has_plain_form = a is b and a in (dtypes.f64, dtypes.f32, dtypes.f16, dtypes.bf16, dtypes.i8)
    if not found and (is_tf32 or scale_type or not has_plain_form):
        asked = "tf32" if is_tf32 else " x ".join(dict.fromkeys((a.name, b.name)))
        own = ["tf32" if x.is_tf32 else x.a_type.name for x in instructions(arch).values() if not x.scale_type]
        served = " ".join(dict.fromkeys(["f64", "f32", "f16", "bf16", "i8", *own]))
        asked = f"scaled {asked}" if scale_type else asked
        raise UnsupportedError(f"{arch} cannot multiply {asked} matrices; it can do {served}")
    return found


def choose_tiling(
    candidates: list[MatrixInstruction], m: int, n: int, threads: int, waves: tuple[int, int] | None = None
) -> AccelTiling:
    """The largest instruction that fits, with the waves that then read the least LDS."""
    tilings = []
    for instruction in candidates:
        if instruction.uses_tensor_memory and (instruction.m, instruction.n, instruction.threads) != (m, n, threads):
            continue
        count, rest = divmod(threads, instruction.threads)
        grids = [(along_m, count // along_m) for along_m in range(count, 0, -1) if count % along_m == 0]
        for grid in [] if rest else grids:
            if waves in (None, grid) and m % (grid[0] * instruction.m) == n % (grid[1] * instruction.n) == 0:
                tilings.append(AccelTiling(instruction, m, n, grid))
    if not tilings and all(instruction.uses_tensor_memory for instruction in candidates):
        if candidates[0].scale_type:
            raise LayoutError(
                f"block-scaled tcgen05 takes no tile of {m} x {n} on {threads} threads; it takes 128 x 128 on 128 "
                "threads, or 128 x 256 on 256"
            )
        raise LayoutError(
            f"tcgen05 takes no tile of {m} x {n} on {threads} threads; it takes 64 or 128 rows, and either up to 128 "
            "columns in steps of 16 on 128 threads, or up to 256 in steps of 32 on 256 threads, as one wave"
        )
    if not tilings:
        smallest = min(candidates, key=lambda instruction: instruction.m * instruction.n)
        among = f"{threads} threads" if waves is None else f"{waves[0]} x {waves[1]} waves of {threads} threads in all"
        raise LayoutError(f"a tile of {m} x {n} does not split among {among} into instructions like {smallest.name}")

    def merit(tiling: AccelTiling) -> tuple[int, ...]:
        instruction = tiling.instruction
        return instruction.m * instruction.n, instruction.k, -(m // tiling.waves[0] + n // tiling.waves[1])

    return max(tilings, key=merit)


def with_k_dividing(instruction: MatrixInstruction, arch: Arch, k: int) -> MatrixInstruction:
    """The deepest instruction that divides k, among those that keep C in the same registers."""

    def form(each: MatrixInstruction) -> tuple[object, ...]:
        return each.c, each.a_type, each.b_type, each.is_tf32, each.scale_type

    alike = [each for each in instructions(arch).values() if form(each) == form(instruction) and k % each.k == 0]
    if not alike:
        raise LayoutError(f"k = {k} is no multiple of {instruction.k}, which {instruction.name} takes at once")
    return max(alike, key=lambda each: each.k)
