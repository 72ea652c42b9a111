"""Chooses the tile and the threads of a pointwise kernel. Each new config is a new kernel, so there are few."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rockwise.abi.configs import FusionConfig
from rockwise.kernels.edges import LANES, mostly_fills
from rockwise.kernels.scheduling import power_of_two_from
from rockwise.kernels.staging import stages_rows
from rockwise.layout.expr import ceil_div

_THREADS = 256
LONG = 1 << 20
WHOLE_LINE = 256  # Elements of the output. A tile may take such a line whole.
# For small problems, which gain nothing from a kernel of their own.
GENERAL_CONFIG = FusionConfig(scheduler="pointwise", threads=128, tile=(1, 128), threads_along=(1, 128), vector=(1, 1))


def pointwise_config(length: int, vector: int, arrays: int, is_narrow: bool = False) -> FusionConfig:
    """Several vectors to a thread keep more loads in flight, once there are blocks enough for the whole GPU."""
    threads, repeats = 128, 1 if length < LONG else 8 if vector == 1 else 4 if arrays <= 3 else 2
    repeats *= 2 if is_narrow and vector == 1 and arrays <= 2 else 1
    tile = 1, threads * repeats * vector
    return FusionConfig(
        scheduler="pointwise", threads=threads, tile=tile, threads_along=(1, threads), vector=(1, vector)
    )


def long_runs_config(vector: int) -> FusionConfig:
    """Runs that lie far apart arrive fastest with one vector to a thread."""
    return _in_rows((1, _THREADS), (1, _THREADS * vector), vector)


def short_runs_config(vector: int) -> FusionConfig:
    """The waves of a block read neighbouring runs, so the cache fetches each of their lines once."""
    return _in_rows((4, LANES), (16, LANES * (8 if vector < 4 else vector)), vector)


def many_axes_config(vector: int) -> FusionConfig:
    """A thread takes the same columns of several rows."""
    return _in_rows((1, 128), (4, 128 * vector), vector) if vector >= 4 else short_runs_config(vector)


def short_rows_config(rows: int, element_bytes: int, is_ragged: bool) -> FusionConfig:
    """For a transposed array whose rows are few, so that a wave's columns lie close together and need no LDS."""
    if is_ragged and rows > 8:  # Then each wave writes longer lines.
        return _in_rows((4, LANES), (ceil_div(rows, 4) * 4, 256), 1)
    if is_ragged and element_bytes <= 2 and rows > 2:  # Or even one line alone.
        return _in_rows((rows + rows % 2, LANES), (rows + rows % 2, 1024), 1)
    return _in_rows((1, 128), (rows, 256 if rows > 8 else 512 if rows > 3 else 1024), 1)


def short_lines_config(columns: int, vector: int) -> FusionConfig:
    """The lanes run along the rows of a transposed array, and the output's short lines leave through LDS."""
    along, vector = (128, 1) if columns <= 16 else (64, 2), min(vector, 2)
    repeats = ceil_div(columns, along[1])
    tile = along[0] * vector * min(max(32 // (repeats * vector), 1), 8), along[1] * repeats
    changes: dict[str, Any] = {"vector": (vector, 1), "fast_axis": 0, "through_lds": True}
    return replace(_in_rows(along, tile, 1), **changes)


def _in_rows(along: tuple[int, int], tile: tuple[int, int], vector: int) -> FusionConfig:
    threads = along[0] * along[1]
    return FusionConfig(scheduler="pointwise", threads=threads, tile=tile, threads_along=along, vector=(1, vector))


def transpose_config(
    sizes: tuple[int, int], vector: tuple[int, int], element_bytes: int, is_ragged: bool
) -> FusionConfig:
    """The columns are contiguous in the first output, and the rows in the transposed arrays.

    The output is ragged if its lines start within sectors. It is slow to write a part of one, so a tile then takes
    longer lines.
    """
    is_wide = is_ragged and sizes[1] > 96 and element_bytes <= 4  # Wider elements would not fit in LDS.
    is_whole, width = sizes[1] <= WHOLE_LINE, 128 if sizes[1] <= 128 else 256
    if min(vector) >= 4 and element_bytes <= 2 and sizes[1] >= 32:
        is_widest = is_wide and width == 256 and (is_whole or mostly_fills(sizes[1], width))
        if vector == (8, 8) and element_bytes == 2 and sizes[0] > 64 and sizes[1] > 32 and not is_widest:
            return _through_lds((64, 128) if is_ragged and sizes[1] > 64 else (128, 64), vector)
        # Bytes or longer lines would make LDS reads slow, and a thread's block already fills whole sectors.
        across = min(power_of_two_from(sizes[1] // vector[1]), 8)
        along = (8, 32) if is_widest else (8, 16) if is_wide or sizes[0] <= 8 * vector[0] else (128 // across, across)
        if sizes[0] == vector[0] and sizes[1] >= 128 * vector[1]:  # Further lanes along the rows would idle.
            along = 1, 128
        tile = along[0] * vector[0], along[1] * vector[1]
        return FusionConfig(
            scheduler="transpose", threads=along[0] * along[1], tile=tile, threads_along=along, vector=vector
        )
    # A short axis is taken whole, and the other grows in its place.
    short = min(range(2), key=lambda axis: sizes[axis])
    sides = [64, 64]
    sides[short] = sizes[short] if sizes[short] <= 8 else min(power_of_two_from(sizes[short]), 64)
    sides[1 - short] = 4096 // power_of_two_from(sides[short])
    if element_bytes > 2 and min(vector) > 1 and 8 < sizes[0] <= 32:
        vector = vector[0], 1  # In so few rows, vectors along both axes would meet in the banks.
    if is_wide and 64 < sizes[0] <= 80 and max(vector) == 1:
        sides = [96, 64]
    elif is_wide and sizes[0] > 16 and element_bytes <= 2:
        sides = [64 if (vector[0] > 1 or width == 128) and sizes[0] >= 48 else 32, width]
    elif is_wide and sizes[0] > 16 and vector[1] == 1:
        sides = [32, width] if sizes[0] <= 32 or is_whole else [64, 128]
    elif 64 < sizes[short] <= 96:
        sides[short] = 96
    return _through_lds((sides[0], sides[1]), vector)


def _through_lds(tile: tuple[int, int], vector: tuple[int, int]) -> FusionConfig:
    return FusionConfig(
        scheduler="transpose", threads=_THREADS, tile=tile, threads_along=(1, _THREADS), vector=vector, through_lds=True
    )


def other_configs(default: FusionConfig) -> Iterator[FusionConfig]:
    """For the tuner. They keep the vectors, which the arrays decide."""
    (rows, columns), vector = default.tile, default.vector
    if stages_rows(default):
        yield from (replace(default, tile=(default.threads_along[0] * vector[0] * x, columns)) for x in (1, 2, 4))
    elif default.scheduler == "pointwise":
        for threads, repeats in itertools.product((128, 256, 512), (1, 2, 4, 8)):
            yield replace(default, threads=threads, tile=(1, threads * repeats * vector[1]), threads_along=(1, threads))
    elif default.through_lds:
        heights, widths = ([x // 2, x, 2 * x] if x >= 32 else [x] for x in (rows, columns))
        for threads, height, width in itertools.product((128, 256, 512), heights, widths):
            if 8 * threads <= height * width <= 32 * threads and height * width <= 8192:
                yield replace(default, threads=threads, tile=(height, width), threads_along=(1, threads))
    else:
        for down, across in ((8, 8), (8, 16), (16, 16), (32, 4), (32, 8), (8, 32)):
            tile = down * vector[0], across * vector[1]
            yield replace(default, threads=down * across, tile=tile, threads_along=(down, across))
