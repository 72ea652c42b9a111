"""Reductions of register tiles. A result keeps the reduced axis, with length 1, so that it broadcasts.

With `across_cluster`, a line goes on through the tiles of all blocks in the cluster.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from mlir import ir

from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.base.errors import ArgumentError
from rockwise.ir.control import new_block
from rockwise.ir.dialect import rock
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number, constant
from rockwise.ir.types import integer_type
from rockwise.lang.index_tiles import Sample, any_of, guarded, require_wide_indices
from rockwise.lang.locations import located
from rockwise.lang.promotion import arithmetic_type, register_type
from rockwise.lang.register_tiles import Tile, checked_tile, sample_of
from rockwise.lang.views import checked_axis

_SUFFIXES = ("", "1", "2")
_CHOICES = ("arith.select", "arith.minsi", "arith.maxsi")


@located
def sum(tile: Tile, axis: int = -1, *, across_cluster: bool = False) -> Tile:
    """Narrow floats are summed in f32 and narrow integers in i32, which is then the result's dtype."""
    return _reduce_by("sum", tile, axis, across_cluster)


@located
def prod(tile: Tile, axis: int = -1, *, across_cluster: bool = False) -> Tile:
    """It widens as `sum` does."""
    return _reduce_by("product", tile, axis, across_cluster)


@located
def max(tile: Tile, axis: int = -1, *, ignore_nan: bool = False, across_cluster: bool = False) -> Tile:
    return _as_dtype(_reduce_by("maxnum" if ignore_nan else "max", tile, axis, across_cluster), tile.dtype)


@located
def min(tile: Tile, axis: int = -1, *, ignore_nan: bool = False, across_cluster: bool = False) -> Tile:
    return _as_dtype(_reduce_by("minnum" if ignore_nan else "min", tile, axis, across_cluster), tile.dtype)


def _as_dtype(tile: Tile, dtype: DType) -> Tile:
    return tile if tile.dtype is dtype else tile.astype(dtype)


def widened(dtype: DType) -> DType:
    return dtype if dtype.bits >= 32 else dtypes.f32 if dtype.is_float else dtypes.i32


def _reduce_by(method: str, tile: Tile, axis: int, across_cluster: bool) -> Tile:
    axis = checked_axis(axis, len(checked_tile(tile, "a reduction").shape))
    if tile.dtype in (dtypes.u32, dtypes.u64) and method not in ("sum", "product"):
        sign, signed = (
            1 << tile.dtype.bits - 1,
            f"i{tile.dtype.bits}",
        )  # Flipping it gives the order of signed integers.
        return _reduce_by(method, (tile ^ sign).astype(signed), axis, across_cluster).astype(tile.dtype) ^ sign
    source = tile if tile.dtype is widened(tile.dtype) else tile.astype(widened(tile.dtype))
    result = Tile._empty(source._distribution.reduced(axis), source.dtype)
    rock.blockwise_broadcast_reduce(
        source._value, result._value, axis=axis, method=method, across_cluster=across_cluster
    )
    if tile._sample is not None:
        count = tile.shape[axis] * (KernelFunction.current().cluster if across_cluster else 1)
        sample = any_of(dtypes.i64) if method == "product" else sample_of(tile)
        result._sample = Sample(guarded(sample * count if method == "sum" else sample))
    return result


@located
def reduce(
    tiles: Sequence[Tile],
    axis: int,
    combine: Callable[..., Sequence[Any]],
    identities: Sequence[float],
    *,
    across_cluster: bool = False,
) -> tuple[Tile, ...]:
    """Reduces up to three tiles of one shape together, as for an argmax or a variance.

    `combine(left, right)` takes two tuples of scalars and returns one. It must be associative and commutative,
    and leave a tuple as it is when the other is `identities`.
    """
    if not (isinstance(tiles, Sequence) and isinstance(identities, Sequence)):
        raise ArgumentError(
            f"reduce takes a tuple of tiles and a tuple of identities, not {tiles!r} and {identities!r}"
        )
    given = [checked_tile(tile, "reduce").dtype for tile in tiles]
    # Scalars have neither a sign of their own nor 8-bit float arithmetic.
    if dtypes.u64 in given:
        raise ArgumentError("combine sees signed scalars, which cannot hold u64; bitcast the tile to i64")
    kept = (dtypes.bool_ if x is dtypes.bool_ else arithmetic_type(x) for x in given)
    tiles = [x if x.dtype is dtype else x.astype(widened(dtype)) for x, dtype in zip(tiles, kept, strict=True)]
    if not (1 <= len(tiles) == len(identities) <= len(_SUFFIXES) and len({tile.shape for tile in tiles}) == 1):
        raise ArgumentError(f"reduce takes 1 to {len(_SUFFIXES)} tiles of one shape, and an identity for each")
    distribution, axis = tiles[0]._distribution, checked_axis(axis, len(tiles[0].shape))
    reduced = distribution.reduced(axis)
    results = tuple(Tile._empty(reduced, tile.dtype) for tile in tiles)
    operands: dict[str, ir.Value] = {}
    for suffix, tile, result in zip(_SUFFIXES, tiles, results, strict=False):
        operands |= {f"source{suffix}": tile._in(distribution)._value, f"dest{suffix}": result._value}
    types = [register_type(tile.dtype) for tile in tiles]
    neutral = [constant(x, type_).value.owner.attributes["value"] for x, type_ in zip(identities, types, strict=True)]
    op = rock.blockwise_broadcast_reduce(
        **operands, axis=axis, method="region", identities=neutral, across_cluster=across_cluster
    )
    with ir.InsertionPoint(block := new_block(op.operation, 2 * types)):
        members = tuple(map(Number, block.arguments))
        merged = combine(members[: len(tiles)], members[len(tiles) :])
        if not isinstance(merged, Sequence) or [getattr(x, "type", None) for x in merged] != types:
            raise ArgumentError(
                f"combine must return a tuple of {', '.join(x.dtype.name for x in tiles)}, not {merged!r}"
            )
        ir.Operation.create("gpu.yield", operands=[member.value for member in merged])
    for tile, result in zip(tiles, results, strict=True):
        if tile._sample is not None:
            result._sample = Sample(_sample_after(block, tiles))
    return tuple(map(_as_dtype, results, given))


def _sample_after(combine: ir.Block, tiles: Sequence[Tile]) -> Number:
    """Indices keep their bound if `combine` only chooses among them and constants, as that of an argmax does."""
    samples = [sample_of(tile) for tile in tiles if tile._sample is not None]
    indices = {x for x, tile in zip(combine.arguments, 2 * list(tiles), strict=True) if tile._sample is not None}
    for op in (each.operation for each in combine.operations):
        if indices.isdisjoint(op.operands) or op.name in ("arith.cmpi", "gpu.yield"):
            continue
        others = [Number(x).constant for x in list(op.operands)[-2:] if x not in indices]
        if op.name not in _CHOICES or None in others:
            require_wide_indices()
        samples += [constant(number, integer_type(64)) for number in others if number is not None]
        indices.update(op.results)
    # A member that is replaced by another, or by a constant, has no known bound.
    returned = zip(list(combine.operations)[-1].operands, tiles, strict=True)
    if any((x in indices) != (tile._sample is not None) for x, tile in returned):
        require_wide_indices()
    return functools.reduce(Number.maximum, samples)
