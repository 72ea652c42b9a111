"""Moves values between the lanes of a wave, and combines them there, by the cheapest means that the arch has.

On AMD a shuffle goes through the LDS unit, and has to be waited for. DPP and the permlane instructions do not.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from mlir import ir
from mlir.dialects import amdgpu, gpu, llvm, rocdl

from rockwise.ir.control import thread_id
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number, concatenate, constant, from_elements, select
from rockwise.ir.types import integer_type

Partials: TypeAlias = list[Number]  # A vector for each member of a reduction's tuple, all of one length.
Combine: TypeAlias = Callable[[Partials, Partials], Partials]
_Move: TypeAlias = Callable[[Number], Number]  # Of a scalar of 32 bits.

_ROW = 16  # The lanes that DPP permutes among themselves.
_WITHIN_A_ROW = (1, 2, 4, 8)


def shuffle(value: Number, lane: Number, mode: str) -> Number:
    """A scalar from another lane: from `lane` itself with the mode "idx", or from this lane "xor" it."""
    return _move_scalar(value, functools.partial(_shuffle_word, lane=lane, mode=mode))


def combine_lanes(partials: Partials, masks: Sequence[int], combine: Combine, *, is_commutative: bool) -> Partials:
    """Combines the lanes that differ only in the bits `masks`, which ascend. All of those end with the same bits.

    Unless `combine` is commutative, it always takes the lower lane first, since it may round differently otherwise.
    """
    arch = KernelFunction.current().arch
    for done, mask in enumerate(masks):
        if mask >= _ROW and arch.has_permlane_swap:
            partials = combine(*_swap_rows(partials, mask))
        elif mask == _ROW and arch.has_row_broadcast and tuple(masks[:done]) == _WITHIN_A_ROW:
            return _combine_rows(partials, combine, whole_wave=masks[-1] > _ROW)
        else:
            theirs = _move(partials, _from_partner(mask, masks[:done]))
            partials = combine(partials, theirs) if is_commutative else combine(*_in_lane_order(partials, theirs, mask))
    return partials


def can_pair(mask: int) -> bool:
    """Whether lanes that differ in the bit `mask` can trade values without a shuffle."""
    arch = KernelFunction.current().arch
    return arch.has_dpp if mask < _ROW else arch.has_permlane_swap or arch.has_permlanex16


def from_both_lanes(values: Number, mask: int) -> Number:
    """Of two lanes that differ in the bit `mask`, each gets the lower one's vector followed by the upper one's."""
    if mask >= _ROW and KernelFunction.current().arch.has_permlane_swap:
        lower, upper = _swap_rows([values], mask)
    else:
        lower, upper = _in_lane_order([values], _move([values], _from_partner(mask, ())), mask)
    return concatenate(lower + upper)


def _from_partner(mask: int, combined: Sequence[int]) -> _Move:
    """From the lane that differs in the bit `mask`, or from any that holds the same by now."""
    arch = KernelFunction.current().arch
    if arch.has_dpp and mask < _ROW:
        if mask == 8:
            return lambda word: _dpp(word, "row_ror", ir.IntegerAttr.get(integer_type(32), 8))
        if mask != 4:
            return lambda word: _within_quads(word, mask)
        if tuple(combined) == (1, 2):
            return lambda word: _dpp(word, "row_half_mirror")
        return lambda word: _within_quads(_dpp(word, "row_half_mirror"), 3)
    if arch.has_permlanex16 and mask == _ROW:
        return _from_other_row
    return lambda word: _shuffle_word(word, constant(mask), "xor")


def _in_lane_order(mine: Partials, theirs: Partials, mask: int) -> tuple[Partials, Partials]:
    is_first = thread_id() & mask == 0
    first = [select(is_first, a, b) for a, b in zip(mine, theirs, strict=True)]
    return first, [select(is_first, b, a) for a, b in zip(mine, theirs, strict=True)]


def _combine_rows(partials: Partials, combine: Combine, *, whole_wave: bool) -> Partials:
    """For rows whose lanes agree. Totals gather in the last lane of a half or of the wave, and are read from there."""
    partials = combine(_move(partials, lambda word: _dpp(word, "row_bcast_15")), partials)
    if whole_wave:
        partials = combine(_move(partials, lambda word: _dpp(word, "row_bcast_31")), partials)
        return _move(partials, lambda word: _read_lane(word, 63))
    is_low = thread_id() & 32 == 0
    return _move(partials, lambda word: select(is_low, _read_lane(word, 31), _read_lane(word, 63)))


def _swap_rows(partials: Partials, mask: int) -> tuple[Partials, Partials]:
    """A swap between two copies of a register leaves the lower lane's value in one, and the upper's in the other."""
    word, swap = integer_type(32), rocdl.permlane16_swap if mask == _ROW else rocdl.permlane32_swap
    pairs: list[ir.Value] = []

    def lower(value: Number) -> Number:
        bits = value.bitcast(word).value
        pairs.append(swap(llvm.StructType.get_literal([word, word]), bits, bits, False, False))
        return Number(llvm.extractvalue(word, pairs[-1], [0])).bitcast(value.type)

    def upper(value: Number) -> Number:
        return Number(llvm.extractvalue(word, pairs.pop(0), [1])).bitcast(value.type)

    return _move(partials, lower), _move(partials, upper)


def _move(partials: Partials, move: _Move) -> Partials:
    return [from_elements([_move_scalar(x, move) for x in each.elements()]) for each in partials]


def _move_scalar(value: Number, move: _Move) -> Number:
    word, bits = integer_type(32), value.type.width
    if bits > word.width:
        halves = [move(half) for half in value.splat(1).bitcast(word).elements()]
        return from_elements(halves).bitcast(value.type).element(0)
    if bits < word.width:
        return move(value.bitcast(integer_type(bits)).cast(word)).cast(integer_type(bits)).bitcast(value.type)
    return move(value)


def _shuffle_word(value: Number, lane: Number, mode: str) -> Number:
    word = integer_type(32)
    width = constant(KernelFunction.current().arch.wave_size, word)
    kind = ir.Attribute.parse(f"#gpu<shuffle_mode {mode}>")
    return Number(gpu.shuffle(value.value, lane.cast(word).value, width.value, kind)[0])


def _dpp(word: Number, kind: str, argument: ir.Attribute | None = None) -> Number:
    """With `bound_ctrl` no lane keeps its old value, so LLVM can make the move a modifier of the op that uses it."""
    return Number(amdgpu.dpp(word.value, word.value, amdgpu.DPPPerm[kind], perm_argument=argument, bound_ctrl=True))


def _within_quads(word: Number, mask: int) -> Number:
    sources = [ir.IntegerAttr.get(integer_type(32), lane ^ mask) for lane in range(4)]
    return _dpp(word, "quad_perm", ir.ArrayAttr.get(sources))


def _from_other_row(word: Number) -> Number:
    same_places = (constant(x, integer_type(32)).value for x in (0x76543210, 0xFEDCBA98 - 2**32))  # 4 bits a lane.
    return Number(rocdl.permlanex16(word.type, word.value, word.value, *same_places, False, True))


def _read_lane(word: Number, lane: int) -> Number:
    return Number(rocdl.readlane(word.type, word.value, constant(lane, integer_type(32)).value))
