"""Printing from a running kernel."""

from __future__ import annotations

import re
from typing import Any

from mlir import ir
from mlir.dialects import gpu

from rockwise.base import dtypes
from rockwise.base.errors import ArgumentError
from rockwise.ir.control import thread_id, unrolled, when
from rockwise.ir.dialect import rock
from rockwise.ir.indices import as_index, emit_all_hold
from rockwise.lang.locations import located
from rockwise.lang.promotion import convert_scalar
from rockwise.lang.register_tiles import Tile, common_distribution
from rockwise.layout.maps import locate

_CONVERSION = re.compile(r"%%|(%[-+ #0]*\d*(?:\.\d+)?)l{0,2}([dixfeg])|%")


@located
def printf(text: str, *values: Any) -> None:
    """C's printf, with %d, %x, %f, %e and %g.

    With scalars alone, each block prints once. With tiles, it prints once for each element, in no fixed order.
    """
    if not isinstance(text, str):
        raise ArgumentError(f"printf takes a format first, not {text!r}")
    conversions = [found for found in _CONVERSION.finditer(text) if found[0] != "%%"]
    if len(conversions) != len(values) or not all(found[2] for found in conversions):
        raise ArgumentError(f"the format {text!r} needs one of %d %x %f %e %g for each of its {len(values)} values")
    kinds = [dtypes.f64 if found[2] in "feg" else dtypes.i64 for found in conversions]
    # Every integer is passed in 64 bits, so that the format need not know the width of an index.
    text = _CONVERSION.sub(lambda x: f"{x[1]}ll{x[2]}" if x[2] in ("d", "i", "x") else x[0], text)
    tiles = [value for value in values if isinstance(value, Tile)]
    if not tiles:
        with when(thread_id() == 0):
            gpu.printf(text, *(convert_scalar(value, kind).value for value, kind in zip(values, kinds, strict=True)))
        return
    pairs, distribution = zip(values, kinds, strict=True), common_distribution(tiles)
    held = [x.astype(kind)._in(distribution) if isinstance(x, Tile) else convert_scalar(x, kind) for x, kind in pairs]
    owners = distribution.owners
    with unrolled(owners.registers) as register:
        conditions = locate(owners.stack, [as_index(thread_id()), as_index(register)]).conditions
        with when(emit_all_hold(conditions)):
            gpu.printf(text, *(_element(x, register) if isinstance(x, Tile) else x.value for x in held))


def _element(tile: Tile, register: Any) -> ir.Value:
    return rock.in_bounds_load(tile._buffer, register, result=tile._buffer.type.element_type).result
