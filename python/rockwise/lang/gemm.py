"""Matmuls of tiles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rockwise.base import dtypes
from rockwise.base.dtypes import DType, as_dtype
from rockwise.base.errors import ArgumentError
from rockwise.base.matmul_rules import accumulator_dtype
from rockwise.ir.dialect import rock
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.tilings import lies_in_pieces
from rockwise.ir.views import new_register_tile
from rockwise.lang.locations import located
from rockwise.lang.memory import default_layout, load, prefetch, shared, store
from rockwise.lang.promotion import register_type
from rockwise.lang.register_tiles import Tile
from rockwise.lang.views import View, static_shape
from rockwise.layout.builders import TopDownBuilder
from rockwise.layout.distribution import Distribution
from rockwise.layout.maps import Stack
from rockwise.layout.tiles import (
    CHUNK_BYTES,
    for_transposing_reads,
    for_transposing_writes,
    in_pieces,
    swizzled,
    widest_swizzle,
)
from rockwise.targets.selection import choose_tiling, needs_promotion, usable_instructions, with_k_dividing
from rockwise.targets.tiling import FMA_GROUP_SIDE, FMA_GROUPS, AccelTiling, FmaTiling

_RESULT_RUN = 4
_PROMOTION_INTERVAL = 128  # Of k. Hopper's fp8 accumulators keep about 14 bits, which is enough for this many products.


@dataclass(frozen=True)
class _MatmulChoice:
    """How an accumulator's matmuls are computed. With `is_swapped` the instructions compute its transpose."""

    tiling: AccelTiling | FmaTiling
    operand_types: tuple[DType, DType]
    is_swapped: bool = False
    k_pack: int | None = None
    promotes: bool = False

    @property
    def distribution(self) -> Distribution:
        return self.tiling.c.permuted((1, 0)) if self.is_swapped else self.tiling.c


class Accumulator(Tile):
    """A tile that `gemm` can add to."""

    def __init__(self, choice: _MatmulChoice) -> None:
        dtype, distribution = accumulator_dtype(choice.operand_types[0]), choice.distribution
        super().__init__(new_register_tile(distribution, register_type(dtype)), distribution, dtype)
        self._choice = choice
        self.assign(0)


@located
def accumulator(
    shape: Sequence[int],
    operands: Any,
    *,
    precision: str | None = None,
    waves: tuple[int, int] | None = None,
    instruction: str | None = None,
    swap_operands: bool | None = None,
    k_pack: int | None = None,
    per_thread: tuple[int, int] | None = None,
    scaled: Any = False,
) -> Accumulator:
    """A tile of zeros for sums of products of the dtype `operands`, or of a pair of dtypes. It is f32, i32 or f64.

    The arch's matrix instruction, and the grid of `waves` along m and n, are chosen unless they are given. The
    instruction "fma" means plain multiply-adds. `swap_operands` computes the transposed product, which is the
    default where that leaves each lane neighbours along n. `k_pack` is how much of k a lane reads at once.
    With multiply-adds, a thread has runs of up to `per_thread` neighbouring rows and columns, by default 16 bytes.
    `scaled` is the dtype of the block scales that `gemm` will take, "e8m0" or "e4m3". True stands for the first.
    """
    kernel, shape = KernelFunction.current(), static_shape(shape, "an accumulator")
    if len(shape) != 2:
        raise ArgumentError(f"an accumulator has two axes, not the shape {shape}")
    a, b = map(as_dtype, operands if isinstance(operands, tuple) else (operands, operands))
    scale_type = None if not scaled else dtypes.e8m0 if scaled is True else as_dtype(scaled)
    candidates = usable_instructions(kernel.arch, a, b, precision, scale_type=scale_type)
    if instruction == "fma" or not (candidates or instruction):
        longest = per_thread or (CHUNK_BYTES // accumulator_dtype(a).bytes,) * 2
        return Accumulator(_MatmulChoice(_fma_tiling(shape, kernel.threads, longest), (a, b), k_pack=k_pack))
    if swap_operands is None:
        swap_operands = kernel.arch.vendor == "amd"
    if swap_operands:
        candidates = usable_instructions(kernel.arch, b, a, precision, scale_type=scale_type)
        shape, waves = shape[::-1], waves and (waves[1], waves[0])
    if instruction is not None:
        named = [each for each in candidates if instruction in (each.name, each.family)]
        if not named:
            known = " ".join([each.name for each in candidates][-4:]) or "fma"
            raise ArgumentError(f"{kernel.arch} has no instruction '{instruction}' for {a}; it has such as {known}")
        candidates = named
    elif not scaled:  # Outside a loop of nothing but loads, each product would pass through tensor memory on its own.
        candidates = [each for each in candidates if not each.uses_tensor_memory]
    tiling = choose_tiling(candidates, shape[0], shape[1], kernel.threads, waves)
    promotes = needs_promotion(kernel.arch, a, precision)
    return Accumulator(_MatmulChoice(tiling, (a, b), swap_operands, k_pack, promotes))


def _fma_tiling(shape: Sequence[int], threads: int, longest: Sequence[int]) -> FmaTiling:
    if not (isinstance(longest, Sequence) and len(longest) == 2 and all(type(x) is int and x > 0 for x in longest)):
        raise ArgumentError(f"per_thread must be two positive integers, not {longest!r}")
    sides = zip(shape, FMA_GROUPS.get(threads, (1, 1)), longest, strict=True)
    rows, columns = (math.gcd(size // (groups * FMA_GROUP_SIDE), run) for size, groups, run in sides)
    return FmaTiling(shape[0], shape[1], threads, (rows, columns), KernelFunction.current().arch.vendor == "nvidia")


@located
def operand_layout(
    into: Accumulator, view: View, k_axis: int, *, transposing_reads: bool = True, other_is_a_result: bool = False
) -> Stack:
    """The LDS layout that `into` reads best. It follows global memory where the readers can transpose.

    If the other operand comes from an accumulator, a lane may read less of k at once.
    """
    arch, axis = KernelFunction.current().arch, k_axis
    if isinstance(into._choice.tiling, FmaTiling):
        axis = 1 - k_axis
    elif view.dtype.bits == 16 and (arch.has_matrix_load or (transposing_reads and arch.has_transposing_read)):
        axis, instruction = view.contiguous_axis, into._choice.tiling.instruction
        if instruction.reads_lds and axis != k_axis:  # Each instruction's part must be made of whole slabs.
            part = instruction.m if (k_axis == 1) != into._choice.is_swapped else instruction.n
            return swizzled(view.shape, axis, view.dtype.bytes, widest_swizzle(part * view.dtype.bytes))
        if arch.has_transposing_read and axis != k_axis and view.shape[axis] % 16 == 0:
            return for_transposing_reads(view.shape, axis)
    elif (
        arch.vendor == "amd"
        and view.contiguous_axis != k_axis
        and view.shape[k_axis] * view.dtype.bytes % CHUNK_BYTES == 0
    ):
        is_short = other_is_a_result and into._choice.tiling.instruction.family == "mfma"
        read_bytes = min(_RESULT_RUN * view.dtype.bytes, CHUNK_BYTES) if is_short else CHUNK_BYTES
        if arch.banks == 32:
            return for_transposing_writes(view.shape, k_axis, view.dtype.bytes, read_bytes)
    return default_layout(view.shape, view.dtype, axis)


@located
def prefetch_operands(into: Accumulator, a: View, b: View, *, depth: int = 2, **options: Any) -> tuple[View, ...]:
    """`prefetch` for the two operands of a `gemm`, in the layouts that suit it."""
    _check_operands(a, b, into)
    return prefetch(a, b, depth=depth, layouts=[operand_layout(into, a, 1), operand_layout(into, b, 0)], **options)


@located
def gemm(
    a: View | Tile, b: View | Tile, into: Accumulator, *, a_scale: View | None = None, b_scale: View | None = None
) -> None:
    """`into += a @ b`, for tiles in LDS or in registers. A scaled accumulator takes a scale for each block of k."""
    k = _check_operands(a, b, into)
    choice = into._choice
    if any(isinstance(operand, View) and not operand._is_shared for operand in (a, b)):
        raise ArgumentError("gemm takes tiles in LDS or in registers; prefetch or load them first")
    if choice.promotes:
        _gemm_with_promotion(a, b, into, k)
    elif isinstance(choice.tiling, FmaTiling):
        _gemm_by_fma(_in_lds(a, into, 1), _in_lds(b, into, 0), into, choice.tiling, k)
    elif choice.is_swapped:
        scales = [scale and scale.T for scale in (b_scale, a_scale)]
        _gemm_accel(b.T, a.T, into.T, into, choice.tiling, k, scales)
    else:
        _gemm_accel(a, b, into, into, choice.tiling, k, [a_scale, b_scale])


def _check_operands(a: Any, b: Any, into: Any) -> int:
    """Gives k."""
    if not (isinstance(a, View | Tile) and isinstance(b, View | Tile) and isinstance(into, Accumulator)):
        raise ArgumentError(f"expected two tiles and an accumulator, not {a!r}, {b!r} and {into!r}")
    if (a.dtype, b.dtype) != (types := into._choice.operand_types):
        raise ArgumentError(f"the accumulator is for {types[0]} x {types[1]}, not {a.dtype} x {b.dtype}; use astype")
    (m, n), are_static = into.shape, all(isinstance(size, int) for size in a.shape + b.shape)
    k = a.shape[-1] * a.dtype.per_storage
    if not are_static or a.shape != (m, k // a.dtype.per_storage) or b.shape != (k // b.dtype.per_storage, n):
        raise ArgumentError(f"cannot add the product of {a!r} and {b!r} to {into!r}")
    return k


def _in_lds(operand: View | Tile, into: Accumulator, k_axis: int) -> View:
    if isinstance(operand, View):
        return operand
    is_fma = isinstance(into._choice.tiling, FmaTiling)
    store(operand, copy := shared(operand.shape, operand.dtype, contiguous_axis=1 - k_axis if is_fma else k_axis))
    return copy


def _in_pieces(scales: View) -> View:
    if lies_in_pieces(scales._resolved):
        return scales
    store(load(scales), copy := shared(scales.shape, scales.dtype, layout=in_pieces(scales.shape)))
    return copy


def _gemm_with_promotion(a: View | Tile, b: View | Tile, into: Accumulator, k: int) -> None:
    depth = max(size for size in range(32, _PROMOTION_INTERVAL + 1, 32) if k % size == 0 or size == 32)
    for start in range(0, k, depth):
        partial = Accumulator(replace(into._choice, promotes=False))
        if k <= depth:
            gemm(a, b, partial)
        else:
            a, b, (m, n) = _in_lds(a, into, 1), _in_lds(b, into, 0), into.shape
            gemm(a.tile((0, start), (m, depth)), b.tile((start, 0), (depth, n)), partial)
        into += partial


def _gemm_by_fma(a: View, b: View, into: Accumulator, tiling: FmaTiling, k: int) -> None:
    pack = math.gcd(into._choice.k_pack or 1, k)

    def packed(lines: View) -> View:
        builder = TopDownBuilder(k=k // pack, line=lines.shape[0], pack=pack)
        return lines.under(builder.unmerge("column", "k", "pack").build("line", "column"))

    # In a longer step, ptxas reads later slices during the multiply-adds of earlier ones.
    k_step = math.gcd(k // pack, max((8 if KernelFunction.current().arch.vendor == "nvidia" else 4) // pack, 1))
    rock.blockwise_gemm(packed(a)._value, packed(b.T)._value, into._value, per_thread=tiling.per_thread, k_step=k_step)


def _gemm_accel(
    a: View | Tile, b: View | Tile, c: Tile, into: Accumulator, tiling: AccelTiling, k: int, scales: list[Any]
) -> None:
    instruction = tiling.instruction
    if k % instruction.k:
        instruction = with_k_dividing(instruction, KernelFunction.current().arch, k)
    tiling = _with_k_packing(replace(tiling, instruction=instruction), a, b, k, into._choice.k_pack)
    if instruction.family in ("mfma", "wmma") and instruction.can_pack and not _stays_in_place(tiling, a, b, k):
        tiling, a, b = _with_k_in_the_order_of_an_accumulator(tiling, a, b, k)
    if isinstance(a, Tile):
        a = _in_lds(a, into, 1) if instruction.uses_tensor_memory else a._following(tiling.a(k))
    if isinstance(b, Tile):
        b = _in_lds(b, into, 0) if instruction.reads_lds else b._following(tiling.b(k))
    if instruction.uses_tensor_memory and instruction.scale_type and all(isinstance(x, View) for x in scales):
        scales = [_in_pieces(scales[0]), _in_pieces(scales[1].T).T]
    k_pack = tiling.packed * instruction.a.run if tiling.packed > 1 else 0
    operands = [tile and tile._value for tile in scales]
    options = {"instruction": instruction.name, "waves": tiling.waves, "k_pack": k_pack}
    rock.blockwise_gemm_accel(a._value, b._value, c._value, *operands, **options)


def _with_k_packing(tiling: AccelTiling, a: View | Tile, b: View | Tile, k: int, k_pack: int | None) -> AccelTiling:
    instruction = tiling.instruction
    run = instruction.a.run
    if k_pack is not None:
        if k_pack % run or k_pack < run or (k_pack > run and not instruction.can_pack):
            allowed = f"a multiple of {run}" if instruction.can_pack else f"only {run}"
            raise ArgumentError(f"k_pack is {k_pack}, but {instruction.name} takes {allowed}")
        return replace(tiling, packed=k_pack // run)
    if not instruction.can_pack or instruction.family == "mma":  # ldmatrix needs no packing.
        return tiling
    # The widest reads, unless an operand that is already in registers would then have to move between lanes.
    widest = math.gcd(max(CHUNK_BYTES // (run * instruction.a_type.bytes), 1), k // instruction.k)
    options = [replace(tiling, packed=widest >> shift) for shift in range(widest.bit_length())]

    return next((option for option in options if _stays_in_place(option, a, b, k)), options[0])


def _stays_in_place(tiling: AccelTiling, a: View | Tile, b: View | Tile, k: int) -> bool:
    pairs = (a, tiling.a), (b, tiling.b)
    held = ((x, wanted) for x, wanted in pairs if isinstance(x, Tile) and not x._can_follow)
    return all(x.layout.registers_for(wanted(k)) is not None for x, wanted in held)


def _with_k_in_the_order_of_an_accumulator(tiling: AccelTiling, a: Any, b: Any, k: int) -> tuple[AccelTiling, Any, Any]:
    """On AMD, a lane's runs of a result may differ from those of an operand. But k may be in any order that both
    operands share, so one that is a result stays in its lanes, and the other is read in that order."""
    instruction, unpacked = tiling.instruction, replace(tiling, packed=1)
    runs, groups = instruction.a.elements // _RESULT_RUN, instruction.k // instruction.a.elements
    if runs < 2:
        return tiling, a, b
    (m, _), (_, n), parts = a.shape, b.shape, (k // instruction.k, runs, groups, _RESULT_RUN)
    left = a.reshape(m, *parts).permute(0, 1, 3, 2, 4).reshape(m, k)
    right = b.reshape(*parts, n).permute(0, 2, 1, 3, 4).reshape(k, n)
    return (unpacked, left, right) if _stays_in_place(unpacked, left, right, k) else (tiling, a, b)
