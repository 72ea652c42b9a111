"""Elements that are packed in wider ones, lowest bits first."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from rockwise.backend.math.narrow_floats import E2M1, decode
from rockwise.base import dtypes
from rockwise.base.dtypes import DType, as_dtype
from rockwise.base.errors import ArgumentError
from rockwise.ir.number import Number
from rockwise.ir.types import dtype_of, index_type, integer_type, scalar_type
from rockwise.lang.locations import located
from rockwise.lang.promotion import convert
from rockwise.lang.register_tiles import Tile, checked_tile, default_distribution, mapped
from rockwise.lang.tile_functions import coordinates
from rockwise.lang.views import checked_axis
from rockwise.layout.distribution import Distribution

_POWERS = {dtypes.f16: 2**10, dtypes.bf16: 2**7, dtypes.f32: 2**23}  # The values of `UNIT_SPACING`.


@located
def unpack(tile: Tile, packed: str, *, axis: int = -1, dtype: Any = "f16") -> Tile:
    """Splits each integer into values of the format `packed`, such as "u4", "i4", "u2" or "e2m1". The axis grows."""
    if not (isinstance(packed, str) and re.fullmatch(r"[ui][1248]|e2m1", packed)):
        raise ArgumentError(f"unpack knows u1, u2, u4, u8, their signed forms such as i4, and e2m1, not {packed!r}")
    source, dest = checked_tile(tile, "unpack").dtype, as_dtype(dtype)
    if source is dtypes.bool_ or (source.is_float and source is not dtypes.e2m1):
        raise ArgumentError(f"unpack takes a tile of integers, not {tile!r}")
    bits = 4 if packed == "e2m1" else int(packed[1])
    sign = 1 << bits - 1 if packed[0] == "i" else 0

    def value_of(shifted: Number) -> Number:
        word = shifted.cast(integer_type(32))
        if packed == "e2m1":
            return convert(decode(word, E2M1), dtypes.f32, dest)
        biased = word & (1 << bits) - 1 ^ sign
        pattern, power = dtypes.UNIT_SPACING.get(dest, 0), _POWERS.get(dest, 0)
        if 1 << bits > power:
            return convert(biased - sign, dtypes.i32, dest)
        return (biased | pattern).cast(integer_type(dest.bits)).bitcast(scalar_type(dest)) - float(power + sign)

    return _fields(tile, bits, checked_axis(axis, len(tile.shape)), value_of, dest)


@located
def bitcast(x: Any, dtype: Any) -> Any:
    """The same bits, as another dtype. If that has another width, a tile's last axis grows or shrinks."""
    if not isinstance(x, Tile | Number) or (isinstance(x, Number) and x.type == index_type()):
        raise ArgumentError(f"bitcast takes a tile, or a run-time scalar that has a dtype, not {x!r}")
    source, dest = x.dtype if isinstance(x, Tile) else dtype_of(x.type), as_dtype(dtype)
    if source is dest:
        return x
    if {source, dest} & {dtypes.bool_, dtypes.e2m1} or (isinstance(x, Number) and source.bits != dest.bits):
        raise ArgumentError(
            f"cannot bitcast {source} to {dest}: neither may be bool or e2m1, and a scalar keeps its width"
        )
    element = scalar_type(dest)
    if isinstance(x, Number):
        return x.bitcast(element)
    if source.bits == dest.bits:
        return mapped(lambda held: held._registers().bitcast(element), [x], x.layout, dest)
    if source.bits < dest.bits:
        return _packed(x, dest)
    return _fields(
        x, dest.bits, len(x.shape) - 1, lambda word: word.cast(integer_type(dest.bits)).bitcast(element), dest
    )


def _fields(tile: Tile, bits: int, axis: int, value_of: Callable[[Number], Number], dtype: DType) -> Tile:
    """`value_of` takes each word, shifted so that the field is in its low bits."""
    width = tile.dtype.storage.bits
    before, after, count = tile.shape[: axis + 1], tile.shape[axis + 1 :], width // bits
    words, word = tile.reshape(*before, 1, *after), integer_type(max(width, 32))

    def compute(distribution: Distribution) -> Tile:
        split = distribution.reshaped((*before, count, *after))
        held = words._following(split)._registers().bitcast(integer_type(width)).cast(word, unsigned=True)
        shifts = (coordinates(split, axis + 1, dtypes.i32)._registers() * bits & width - 1).cast(word)
        return Tile._holding(value_of(held.shift_right_unsigned(shifts)), distribution, dtype)

    result = compute(tile.layout.joined(axis, count, interleaves=True))
    return result._computed_by(compute) if tile._can_follow else result


def _packed(tile: Tile, dtype: DType) -> Tile:
    (*leading, length), count = tile.shape, dtype.bits // tile.dtype.bits
    if length % count:
        raise ArgumentError(f"cannot bitcast {tile!r} to {dtype}: its last axis is no multiple of {count}")
    shape = *leading, length // count

    def compute(distribution: Distribution) -> Tile:
        held = tile._following(distribution.joined(len(leading), count, interleaves=True))._registers()
        words = held.bitcast(integer_type(tile.dtype.bits)).bitcast(integer_type(dtype.bits))
        return Tile._holding(words.bitcast(scalar_type(dtype)), distribution, dtype)

    own = tile.layout.reshaped((*shape, count)).reduced(len(shape)).reshaped(shape)
    stays = tile.layout.registers_for(own.joined(len(leading), count, interleaves=True)) is not None
    result = compute(own if stays else default_distribution(shape))
    return result._computed_by(compute) if tile._can_follow else result
