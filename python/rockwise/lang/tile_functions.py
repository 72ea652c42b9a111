"""The functions on tiles that are no operators, math or reductions."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from rockwise.base import dtypes
from rockwise.base.errors import ArgumentError
from rockwise.ir.dialect import rock
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number, constant, select
from rockwise.ir.types import bytes_of, index_type
from rockwise.lang.index_tiles import (
    any_below,
    given_dtype,
)
from rockwise.lang.locations import located
from rockwise.lang.promotion import (
    register_type,
    scalar_dtype,
)
from rockwise.lang.register_tiles import (
    Tile,
    as_registers,
    as_wide_constant,
    checked_layout,
    checked_tile,
    common_distribution,
    common_dtype,
    elementwise,
    full,
    is_as_wide_as_index,
    mapped,
    with_sample,
)
from rockwise.lang.scalars import (
    fitted,
    is_in_combine,
    is_narrowed,
)
from rockwise.lang.views import checked_axis
from rockwise.layout.distribution import Distribution


@located
def pin(tile: Tile) -> Tile:
    """The same values, across which no compiler moves or shares arithmetic. That can keep registers free.

    It does nothing on an arch without wgmma or tcgen05, or if a thread's share of the tile is no whole number of
    32-bit registers.
    """
    registers = checked_tile(tile, "pin")._registers()
    if not KernelFunction.current().arch.has_async_gemms or tile.dtype is dtypes.bool_ or bytes_of(registers.type) % 4:
        return tile
    return Tile._holding(Number(rock.pin(registers, result=registers.type).result), tile.layout, tile.dtype)


@located
def coordinates(tile: Tile | Distribution, axis: int, dtype: Any = None) -> Tile:
    """Each element's coordinate along an axis of a tile or a layout. The default dtype holds any index."""
    is_index, dtype = dtype is None, given_dtype(dtype or f"i{KernelFunction.current().index_bits}")
    layout = checked_layout(tile) if isinstance(tile, Distribution) else checked_tile(tile, "coordinates")._distribution
    axis = checked_axis(axis, len(layout.shape))

    def compute(distribution: Distribution) -> Tile:
        result = Tile._empty(distribution, dtypes.i64 if dtype is dtypes.i64 else dtypes.i32)
        rock.blockwise_iota(result._value, axis=axis)
        return result

    result = compute(layout)._computed_by(compute)
    if is_index:
        return with_sample(result, operator.pos, [any_below(layout.shape[axis])])
    return result if result.dtype is dtype else result.astype(dtype)


@located
def where(condition: Tile | Number, if_true: Any, if_false: Any) -> Any:
    """Of tiles or of scalars."""
    if not any(isinstance(x, Tile) for x in (condition, if_true, if_false)):
        dtype = common_dtype([if_true, if_false])
        if scalar_dtype(condition) and not isinstance(condition, Number):
            return if_true if condition else if_false
        assert isinstance(condition, Number)
        if not (isinstance(if_true, Number) or isinstance(if_false, Number)):
            is_index = dtype is dtypes.i32 and not is_in_combine()
            if_true = constant(if_true, index_type() if is_index else register_type(dtype))
        return select(condition if scalar_dtype(condition) is dtypes.bool_ else condition != 0, if_true, if_false)
    distribution, dtype = common_distribution([if_true, if_false, condition]), common_dtype([if_true, if_false])
    if is_as_wide_as_index([if_true, if_false]):
        if_true, if_false = as_wide_constant(if_true), as_wide_constant(if_false)

    def compute(*held: Any) -> Number:
        layout = next(x._distribution for x in held if isinstance(x, Tile))
        choices = (as_registers(fitted(choice, dtype), layout, dtype) for choice in held[1:])
        return select(as_registers(held[0], layout, dtypes.bool_), *choices)

    tile = mapped(compute, [condition, if_true, if_false], distribution, dtype)
    return with_sample(tile, Number.maximum, [if_true, if_false])


def maximum(first: Any, second: Any) -> Any:
    """Of tiles or of scalars. A NaN propagates."""
    return _extreme(Number.maximum, max, first, second)


def minimum(first: Any, second: Any) -> Any:
    """Of tiles or of scalars. A NaN propagates."""
    return _extreme(Number.minimum, min, first, second)


def _extreme(traced: Callable[..., Number], plain: Callable[..., Any], first: Any, second: Any) -> Any:
    if isinstance(first, Tile) or isinstance(second, Tile):
        dtype, number = common_dtype([first, second]), second if isinstance(first, Tile) else first
        if is_narrowed(number, dtype):  # Beyond the other end of the dtype's range, it is never the result.
            end = int(np.iinfo(dtype.numpy).min if plain is max else np.iinfo(dtype.numpy).max)
            first = first if isinstance(first, Tile) else second
            second = full(first, traced(number, end))
        elif isinstance(number, numbers.Integral) and dtype.numpy.kind in "iu":
            low, high = np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max
            if not (
                low <= plain(number, low if plain is max else high) <= high or is_as_wide_as_index([first, second])
            ):
                raise ArgumentError(f"the result would be {number} everywhere, which is no {dtype}; widen the tile")
        return elementwise(traced, first, second, is_exact=True, compares=True)
    if isinstance(first, Number) or isinstance(second, Number):
        return traced(first, second) if isinstance(first, Number) else traced(second, first)
    return plain(first, second)
