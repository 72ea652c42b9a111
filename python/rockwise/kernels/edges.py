"""Tiles at the edges of large arrays, where masks would cost more than the work on 16-bit elements.

Such a kernel knows each size in whole rounds of its threads, up to a tile. So an axis that is shorter than a tile has
masks only in its last round. On a longer one, the last tile moves back until it lies inside, and its loads have none.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from rockwise import lang as rl
from rockwise.abi.configs import FusionConfig
from rockwise.kernels.spec import KernelSpec
from rockwise.kernels.staging import stages_rows
from rockwise.lang import View
from rockwise.lang.assumptions import MAX_32_BIT_INDEX
from rockwise.layout.builders import TopDownBuilder
from rockwise.layout.strided import StridedMap
from rockwise.layout.tiles import named

LANES = 32  # The threads that tiles put side by side: a wave, or half of a wide one.
_ENDLESS = 3 * MAX_32_BIT_INDEX // 2  # A tile that lies inside is seen to end far below it, so nothing is checked.
_LEAST_KNOWN = 2  # Any kernel takes its sizes to be at least 1.


class Inside(NamedTuple):
    """The start of a tile that lies wholly inside an axis."""

    start: Any
    overlap: Any = 0  # So many of its first lines belong to the tile before, which writes them.


def least_size(config: FusionConfig, axis: int, size: int) -> int:
    if axis == 1 and config.held_trips > 1 and size >= _before_last_trip(config):
        return _before_last_trip(config)
    if size >= (full := max(config.tile[axis], _LEAST_KNOWN)):
        return full
    step = (
        LANES
        if config.through_lds and config.scheduler == "transpose"
        else config.threads_along[axis] * config.vector[axis]
    )
    return max(size // step * step, 1)


def mostly_fills(size: int, tile: int) -> bool:
    """Whether the part of the last tile that is masked, or that is read twice, costs little."""
    return -size % tile <= size // 6


def fills_tile(spec: KernelSpec, axis: int) -> bool:
    return _known_least(spec, axis) >= spec.config.tile[axis]


def trips_inside(spec: KernelSpec) -> int:
    """Of those that a block holds."""
    config = spec.config
    return config.held_trips - 1 if config.held_trips > 1 and _known_least(spec, 1) >= _before_last_trip(config) else 0


def tile_start(spec: KernelSpec, axis: int, number: Any, size: Any) -> Any:
    """Of the tile with this number. It does not move to read what another block writes, or out of alignment."""
    length = spec.config.tile[axis]
    if 0 < _known_least(spec, axis) < length:
        return 0
    is_updated = any(operand.role == "inout" for operand in spec.signature)
    if is_updated or stages_rows(spec.config) or not fills_tile(spec, axis):
        return number * length
    moved = rl.minimum(number * length, size - length)
    return Inside(moved, number * length - moved if length > 1 else 0)


def start_of(place: Any) -> Any:
    return place.start if isinstance(place, Inside) else place


def window(view: View, origin: Sequence[Any], shape: Sequence[int], *, is_written: bool = False) -> View:
    """As `view.tile`, for an origin that may have moved."""
    tile, sizes = view.tile(list(map(start_of, origin)), shape), named(shape)
    for name, place in zip(sizes, origin[-len(shape) :], strict=True):
        if is_written and isinstance(place, Inside) and not isinstance(place.overlap, int):
            builder = TopDownBuilder(**sizes).pad(name, place.overlap, 0).below()
            tile = tile.under(builder.slice(name, place.overlap, of=sizes[name]).build(*sizes))
    return tile


def zeros_of_shape(shape: Sequence[Any]) -> View:
    """It takes no memory. Loaded with other padding, it tells what lies inside, by one comparison for each vector."""
    sizes = named(shape)
    return rl.positions().under(TopDownBuilder(**sizes).embed("position", None, **dict.fromkeys(sizes, 0)).build())


def up_to(view: View, ends: Sequence[Any]) -> View:
    """With its last axes cut off at these ends. None leaves an axis whole."""
    if all(end is None for end in ends):
        return view
    return view[(slice(None),) * (len(view.shape) - len(ends)) + tuple(map(slice, ends))]


def without_ends(mapping: StridedMap, origin: Sequence[Any]) -> StridedMap:
    """The map, with no end to the axes that the tile lies inside of."""
    axes = list(mapping.axes)
    for axis, place in enumerate(origin):
        if isinstance(place, Inside) and not axes[axis][0].valid:
            axes[axis] = axes[axis][0]._replace(size=_ENDLESS), *axes[axis][1:]
    return StridedMap(tuple(axes), mapping.offset)


def _before_last_trip(config: FusionConfig) -> int:
    """The columns of a cluster's other trips, and those that may be peeled off."""
    return (config.held_trips - 1) * config.cluster * config.tile[1] + 2 * config.vector[1]


def _known_least(spec: KernelSpec, axis: int) -> int:
    size = spec.sizes[axis]
    least = 0 if isinstance(size, int) else size.least or 0
    return least if least >= _LEAST_KNOWN else 0
