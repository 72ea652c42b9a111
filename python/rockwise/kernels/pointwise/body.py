"""The kernel for work without reductions, which may transpose."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

from rockwise import lang as rl
from rockwise.abi.configs import FusionConfig
from rockwise.kernels.edges import LANES, tile_start
from rockwise.kernels.evaluation import Evaluation, size_value
from rockwise.kernels.peeling import config_for_ends, peeled_row
from rockwise.kernels.spec import KernelSpec
from rockwise.lang.module_builder import ModuleBuilder
from rockwise.layout.distribution import Distribution
from rockwise.layout.tiles import blocked, spread

_BAND, _WIDEST_BAND = 8, 256  # In tiles.


def layout_of(config: FusionConfig, *, transposed: bool = False) -> Distribution:
    """How the threads hold a tile; with `transposed`, for the arrays whose fast axis is the other one."""
    fast = 1 - config.fast_axis if transposed else config.fast_axis
    if config.through_lds and config.scheduler == "transpose":
        return _beside_lds(config, fast)
    has_whole_rows = config.scheduler == "normalization" and config.threads_along[1] == 1 and not config.is_looped
    if has_whole_rows and fast == 0 and config.vector[0] == 1 and config.tile[0] > config.threads:
        return _in_waves(config)
    # Both kinds of array give a thread the same elements, so it transposes them within its own registers.
    return _blocked(config, config.threads_along, config.fast_axis, fast)


def _blocked(config: FusionConfig, along: Sequence[int], thread_axis: int, register_axis: int) -> Distribution:
    orders = ((1 - axis, axis) for axis in (thread_axis, register_axis))
    return Distribution(blocked(config.tile, config.threads, along, config.vector, *orders))


def _in_waves(config: FusionConfig) -> Distribution:
    """A wave's rows follow each other, so that it writes the sectors between two of its stores all at once."""
    waves, (height, width) = config.threads // LANES, config.tile
    stack = blocked((waves, height // waves, width), config.threads, (waves, LANES, 1), (1, 1, 1), None, (2, 0, 1))
    return Distribution(stack).reshaped(config.tile)


def _beside_lds(config: FusionConfig, fast: int) -> Distribution:
    """Where arrays have no vectors along `fast`, a thread holds those of the other side, and LDS moves them whole."""
    tile, vector = config.tile, config.vector
    lines = math.gcd(config.threads // LANES, tile[1 - fast] // vector[1 - fast])
    if vector[fast] > 1 or tile[fast] % (config.threads // lines):
        return Distribution(spread(tile, config.threads, vector[fast], fast))
    # With several elements on each of its lines, a thread has fewer lines to find.
    return _blocked(config, (lines, config.threads // lines)[:: 1 if fast else -1], fast, fast)


def pointwise(program: ModuleBuilder, spec: KernelSpec) -> None:
    config: FusionConfig = spec.config
    height, width = config.tile
    with program.launch(
        spec.named(config.scheduler), threads=config.threads, occupancy=config.occupancy, overlaps=True
    ):
        rows, columns = map(size_value, spec.sizes)
        counts = rl.ceil_div(columns, width), rl.ceil_div(rows, height)
        column, row = _in_bands(*counts, spec) if height > 1 else rl.grid(*counts)
        origin, peeled = (tile_start(spec, 0, row, rows), tile_start(spec, 1, column, columns)), peeled_row(spec, row)
        if config.scheduler == "transpose":
            layout, transposed = layout_of(config), layout_of(config, transposed=True)
            # In the order of memory, the cache can join the stores of a thread.
            tile = Evaluation(spec, origin, layout.in_row_major_order(), None, transposed, arriving_layout=layout)
        else:
            tile = Evaluation(spec, origin, layout_of(config), columns=peeled.body if peeled else None)
        with rl.when(column < counts[0]) if height > 1 else contextlib.nullcontext():
            tile.store(spec.writes)
        if peeled:
            with rl.when(column == 0):
                Evaluation(spec, (row, 0), layout_of(config_for_ends(config)), columns=peeled.ends).store(spec.writes)


def _in_bands(columns: Any, rows: Any, spec: KernelSpec) -> tuple[Any, Any]:
    """This block's tile. Neighbours along both axes run together, so the cache joins the lines that they share.

    Memory is fastest at writing long runs. So one band takes the output's whole lines, unless they are very long.
    """
    bands = rl.ceil_div(columns, _BAND)
    if all(len(write.access.indexing[0].axes[1]) == 1 for write in spec.writes):
        bands *= rl.minimum(columns // (_WIDEST_BAND + 1), 1)
    bands = rl.maximum(bands, 1)
    width = rl.ceil_div(columns, bands)
    number, row, place = rl.grid(bands, rows, width)
    return number * width + place, row
