"""Chooses the tile and the threads of a pointwise kernel. Each new config is a new kernel, so there are few."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from rockwise.abi.configs import FusionConfig
from rockwise.kernels.scheduling import power_of_two_from

_THREADS = 256
LONG = 1 << 20
# For small problems, which gain nothing from a kernel of their own.
GENERAL_CONFIG = FusionConfig(scheduler="pointwise", threads=128, tile=(1, 128), threads_along=(1, 128), vector=(1, 1))


def pointwise_config(length: int, vector: int, arrays: int) -> FusionConfig:
    """Several vectors to a thread keep more loads in flight, once there are blocks enough for the whole GPU."""
    threads, repeats = 128, 1 if length < LONG else 8 if vector == 1 else 4 if arrays <= 3 else 2
    tile = 1, threads * repeats * vector
    return FusionConfig(
        scheduler="pointwise", threads=threads, tile=tile, threads_along=(1, threads), vector=(1, vector)
    )


def short_runs_config(vector: int) -> FusionConfig:
    """A thread reads neighbouring runs, one in each of its rows, so the cache fetches each of their lines once."""
    tile = 8, 128 * max(vector, 2)
    return FusionConfig(scheduler="pointwise", threads=128, tile=tile, threads_along=(1, 128), vector=(1, vector))


def transpose_config(sizes: tuple[int, int], vector: tuple[int, int], ragged_bytes: int = 0) -> FusionConfig:
    """The columns are contiguous in the first output, and the rows in the transposed arrays.

    `ragged_bytes` is the size of an element if the output's lines start within sectors. It is slow to write a part of
    one, so a tile then takes longer lines.
    """
    is_wide = ragged_bytes > 0 and sizes[1] > 128
    if min(vector) >= 8 and all(size >= 8 * width for size, width in zip(sizes, vector, strict=True)):
        # Narrow elements would make LDS reads slow, and a thread's block of them already fills whole sectors.
        along = (8, 32) if is_wide else (16, 8)
        tile = along[0] * vector[0], along[1] * vector[1]
        return FusionConfig(
            scheduler="transpose", threads=along[0] * along[1], tile=tile, threads_along=along, vector=vector
        )
    # A short axis is taken whole, and the other grows in its place.
    short = min(range(2), key=lambda axis: sizes[axis])
    sides = [64, 64]
    sides[short] = sizes[short] if sizes[short] <= 8 else min(power_of_two_from(sizes[short]), 64)
    sides[1 - short] = 4096 // power_of_two_from(sides[short])
    if is_wide and sizes[0] > 16 and vector[1] == 1:
        sides = [32, 256] if ragged_bytes <= 2 or sizes[0] <= 32 else [64, 128]
    elif 64 < sizes[short] <= 96:
        sides[short] = 96
    return FusionConfig(
        scheduler="transpose",
        threads=_THREADS,
        tile=(sides[0], sides[1]),
        threads_along=(1, _THREADS),
        vector=vector,
        through_lds=True,
    )


def other_configs(default: FusionConfig) -> Iterator[FusionConfig]:
    """For the tuner. They keep the vectors, which the arrays decide."""
    (rows, columns), vector = default.tile, default.vector
    if default.scheduler == "pointwise":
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
