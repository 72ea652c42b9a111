"""Chooses the tile and the threads of a reduction from its sizes.

A config may depend on a size only through a few classes, since each new config is a new kernel.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any, Literal, cast

from rockwise.abi.configs import FusionConfig
from rockwise.base import symbolic
from rockwise.base.symbolic import Size
from rockwise.kernels.scheduling import power_of_two_from
from rockwise.layout.expr import ceil_div
from rockwise.targets.archs import Arch

_THREADS = 256
_HELD_ELEMENTS = 32  # Of a row, in each thread. More would leave too few threads to hide latency.
_MOST_THREADS_ON_A_ROW = 512
_REPEATS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 20, 24, 28, 32)
_BLOCKS_PER_MULTIPROCESSOR = 8  # What a split aims for: enough rounds of blocks that the last costs little.
_PARTS_AT_ONCE, _MANY_TRIPS = 8, 12
_LARGE = 1 << 24  # So many elements fill the GPU with any tile. What counts then is the work beside the loads.
_FEW_REPEATS, _FEWEST_LANES, _MOST_ELEMENTS = 4, 4, 40
_LOADED_BYTES, _LEAST_BYTES = 64, 48  # What a thread usually loads, and the least that it loads and stores.
_LONG_COLUMNS, _WIDE_ROWS = 1024, 1024
_MORE_BLOCKS, _FEW_TRIPS = 4, 4
_BUSY_THREADS = 1024  # Of a multiprocessor, to keep memory busy.
_PARTIALS_OF_A_THREAD = 8

RowScheduler = Literal["reduction", "normalization"]


def general_config(scheduler: RowScheduler) -> FusionConfig:
    """For small problems, which gain nothing from a kernel of their own."""
    return FusionConfig(
        scheduler=scheduler, threads=128, tile=(4, 32), threads_along=(4, 32), vector=(1, 1), is_looped=True
    )


def row_config(
    scheduler: RowScheduler,
    sizes: tuple[int, int],
    fast_axis: int,
    vector: int,
    loaded_bytes: int,
    members: int,
    arch: Arch,
    multiprocessors: int,
) -> tuple[FusionConfig, int]:
    """Also gives the number of blocks that share a row. `loaded_bytes` is what the kernel reads for each element.

    `members` is how many numbers the widest partial result has.
    """
    rows, columns = sizes
    vectors, wanted = ceil_div(columns, vector), _BLOCKS_PER_MULTIPROCESSOR * multiprocessors
    blocks_for_row = power_of_two_from(ceil_div(columns, _MOST_THREADS_ON_A_ROW * _HELD_ELEMENTS))
    is_large = rows * columns >= _LARGE
    if fast_axis == 0 and is_large:
        config = _across_many_rows(scheduler, sizes, vector, loaded_bytes, members, multiprocessors)
        wanted *= 2 if scheduler == "reduction" and columns >= _LONG_COLUMNS else 1
    elif fast_axis == 0:
        config = _across_rows(scheduler, rows, columns, vector)
    elif scheduler == "normalization" and 1 < blocks_for_row <= arch.max_cluster:
        return _in_cluster(vectors, vector, blocks_for_row, loaded_bytes), 1
    elif scheduler == "reduction" and vector == 1 and rows >= 4 * wanted and vectors > 32 * arch.wave_size:
        # Single elements arrive too slowly for a block to afford a barrier, so each wave takes a row of its own.
        config = dataclasses.replace(_on_lanes(scheduler, arch.wave_size, 16, 1), is_looped=True, occupancy=10)
    elif is_large and columns <= _HELD_ELEMENTS * arch.wave_size:
        config = _along_short_rows(scheduler, vectors, vector, loaded_bytes, members, arch)
    else:
        config = _along_rows(scheduler, vectors, vector, arch, has_few_rows=rows < multiprocessors)
    return _split(config, sizes, wanted)


def peeled_config(config: FusionConfig) -> FusionConfig:
    """Each row starts elsewhere within a vector, so a block takes only one."""
    if config.is_looped:
        return config
    lanes = config.threads_along[1]
    changes: dict[str, Any] = {"threads": lanes, "tile": (1, config.tile[1]), "threads_along": (1, lanes)}
    return dataclasses.replace(config, is_looped=True, held_trips=1, **changes)


def splits_for(config: FusionConfig, sizes: tuple[int, Size], multiprocessors: int) -> Size:
    """As `row_config` gives them, for a row of symbolic length."""
    return symbolic.maximum(_splits(config, sizes, _BLOCKS_PER_MULTIPROCESSOR * multiprocessors), 1)


def adding_config(config: FusionConfig) -> FusionConfig:
    """For the launch that adds up the parts of split rows. It is all latency, so a thread loads its parts at once."""
    row_threads, column_threads = config.threads_along
    tile = row_threads, column_threads * _PARTS_AT_ONCE
    return dataclasses.replace(config, tile=tile, vector=(1, 1), is_split=False)


def other_configs(
    default: FusionConfig, sizes: tuple[int, int], arch: Arch, multiprocessors: int
) -> Iterator[tuple[FusionConfig, int]]:
    """For the tuner, each with its splits. They keep the vectors and the fast axis, which the arrays decide."""
    tiles = _others_along_rows(default, sizes[1], arch) if default.fast_axis else _others_across_rows(default, sizes)
    for config, blocks in itertools.product(tiles, (_BLOCKS_PER_MULTIPROCESSOR, 4, 2, 16)):
        yield _split(config, sizes, blocks * multiprocessors) if config.cluster == 1 else (config, 1)


def _others_along_rows(default: FusionConfig, columns: int, arch: Arch) -> Iterator[FusionConfig]:
    scheduler, vector = cast(RowScheduler, default.scheduler), default.vector[1]
    vectors, most_repeats = ceil_div(columns, vector), _HELD_ELEMENTS // vector
    for lanes in (1 << x for x in range(11) if 1 << x <= power_of_two_from(vectors)):
        repeats = next((count for count in _REPEATS if count * lanes >= vectors), None)
        if repeats and repeats <= 2 * most_repeats and (lanes >= 8 or repeats <= 2):
            counts = [count for count in (1, 2, 4) if count == 1 or count * repeats <= most_repeats]
            yield from (_on_lanes(scheduler, lanes, repeats, vector, count) for count in counts)
        for repeats in (min(most_repeats, 16), max(min(most_repeats, 16) // 2, 1)):
            if arch.wave_size <= lanes <= _MOST_THREADS_ON_A_ROW and vectors >= 2 * lanes * repeats:
                yield dataclasses.replace(_on_lanes(scheduler, lanes, repeats, vector), is_looped=True)
    if default.cluster > 1:
        blocks = [x for x in (default.cluster // 2, default.cluster, 2 * default.cluster) if 1 < x <= arch.max_cluster]
        yield from (_in_cluster(vectors, vector, count, loaded_bytes=4) for count in blocks)


def _others_across_rows(default: FusionConfig, sizes: tuple[int, int]) -> Iterator[FusionConfig]:
    columns, vector = sizes[1], default.vector[0]
    usual = default.tile[1] // default.threads_along[1]
    for threads, row_threads, repeats in itertools.product(
        (256, 128, 512), (1 << x for x in range(10)), dict.fromkeys((usual, max(usual // 2, 1), 2 * usual))
    ):
        tile = row_threads * vector, threads // row_threads * repeats
        is_coalesced = row_threads >= min(default.threads_along[0], 8)
        fits = all(0 < x <= max(2 * y, z) for x, y, z in zip(tile, sizes, default.tile, strict=True))
        if is_coalesced and fits:
            along = row_threads, threads // row_threads
            changes: dict[str, Any] = {"is_looped": columns > tile[1], "is_split": False}
            yield dataclasses.replace(default, threads=threads, tile=tile, threads_along=along, **changes)


def _split(config: FusionConfig, sizes: tuple[int, int], wanted: int) -> tuple[FusionConfig, int]:
    """Shares the rows among about `wanted` blocks, if they would otherwise be too few."""
    blocks, splits = ceil_div(sizes[0], config.tile[0]), _splits(config, sizes, wanted)
    is_read_once = config.scheduler == "reduction" and config.fast_axis == 1 and sizes[0] * sizes[1] >= _LARGE
    if config.is_looped and splits > 1 and 2 * blocks < wanted * (_MORE_BLOCKS if is_read_once else 1):
        return dataclasses.replace(config, is_split=True), splits
    return config, 1


def _splits(config: FusionConfig, sizes: tuple[int, Size], wanted: int) -> Any:
    """A block that goes across rows has much to add up at its end. So it gets many trips, once the GPU is full."""
    blocks, trips = map(symbolic.ceil_div, sizes, config.tile)
    most = symbolic.minimum(ceil_div(wanted, blocks), trips // 2)
    if config.fast_axis == 1:  # Long rows can afford more rounds of blocks.
        return symbolic.maximum(most, symbolic.minimum(_MORE_BLOCKS * wanted // blocks, trips // _FEW_TRIPS))
    return symbolic.minimum(most, symbolic.maximum(max(wanted // 4 // blocks, 1), trips // _MANY_TRIPS))


def _along_rows(scheduler: RowScheduler, vectors: int, vector: int, arch: Arch, has_few_rows: bool) -> FusionConfig:
    """A row is contiguous, so neighbouring threads share it."""
    most_repeats = _HELD_ELEMENTS // vector
    lanes = max(min(power_of_two_from(vectors), arch.wave_size), power_of_two_from(ceil_div(vectors, most_repeats)))
    if has_few_rows:  # Then it is latency that counts.
        lanes = max(lanes, min(power_of_two_from(vectors), _MOST_THREADS_ON_A_ROW))
    if lanes > (_MOST_THREADS_ON_A_ROW if scheduler == "normalization" or has_few_rows else _THREADS):
        return dataclasses.replace(_on_lanes(scheduler, _THREADS, min(most_repeats, 16), vector), is_looped=True)
    repeats = next(count for count in _REPEATS if count * lanes >= vectors)
    row_repeats = 1 if has_few_rows else max(min(16 // (repeats * vector), 4), 1)
    return _on_lanes(scheduler, lanes, repeats, vector, row_repeats)


def _along_short_rows(
    scheduler: RowScheduler, vectors: int, vector: int, loaded_bytes: int, members: int, arch: Arch
) -> FusionConfig:
    """Each lane repeats what is done once for a row, so a row gets few.

    A block takes many rows, since an H200 starts less than one block in a nanosecond.
    """
    is_all_overhead = members > 2 and vector == 1 and vectors <= 2 * _FEWEST_LANES
    fewest = min(power_of_two_from(vectors), _FEWEST_LANES // 2 if is_all_overhead else _FEWEST_LANES)
    most = min(max(power_of_two_from(ceil_div(vectors, _FEW_REPEATS)), fewest), arch.wave_size)
    choices = [
        (lanes, repeats)
        for lanes in (most, max(most // 2, fewest))
        for repeats in _REPEATS
        if lanes * repeats >= vectors and (lanes == most or repeats <= min(_MOST_ELEMENTS // vector, 8))
    ]
    lanes, repeats = min(choices, key=math.prod)
    vector_bytes = vector * max(loaded_bytes, 1)
    moved_bytes = repeats * vector_bytes * (2 if scheduler == "normalization" else 1)
    row_repeats = max(min(_LOADED_BYTES // vector_bytes, 16) // repeats, min(ceil_div(_LEAST_BYTES, moved_bytes), 8))
    return _on_lanes(scheduler, lanes, repeats, vector, row_repeats)


def _in_cluster(vectors: int, vector: int, blocks: int, loaded_bytes: int) -> FusionConfig:
    """Each thread reduces its share on its own, so that the cluster meets only once for each round.

    Four blocks must fit on a multiprocessor to keep memory busy while one waits. So only 16-bit rows stay in
    registers. Wider ones are read again, from the cache, since few rows are under way at once.
    """
    is_held = loaded_bytes <= 2 and vector >= 4
    repeats = max((_HELD_ELEMENTS // 2 if is_held else _HELD_ELEMENTS) // vector, 1)
    config = dataclasses.replace(_on_lanes("normalization", _THREADS, repeats, vector), is_looped=True, cluster=blocks)
    trips = ceil_div(vectors, _THREADS * blocks * repeats)
    return dataclasses.replace(config, held_trips=trips, occupancy=4) if is_held else config


def _on_lanes(scheduler: RowScheduler, lanes: int, repeats: int, vector: int, row_repeats: int = 1) -> FusionConfig:
    threads = max(lanes, 128)
    tile, along = (threads // lanes * row_repeats, lanes * repeats * vector), (threads // lanes, lanes)
    return FusionConfig(scheduler=scheduler, threads=threads, tile=tile, threads_along=along, vector=(1, vector))


def _across_rows(scheduler: RowScheduler, rows: int, columns: int, vector: int) -> FusionConfig:
    """Neighbouring rows are contiguous, so each thread has rows of its own."""
    is_short = columns <= 8 and vector <= 8  # Then a thread takes all of its rows, and the block needs no barrier.
    repeats = power_of_two_from(columns) if is_short else min(8, _HELD_ELEMENTS // vector)
    is_tall = vector >= 4 and rows <= 512 * vector and columns >= 1024  # Then narrow tiles need fewer splits.
    row_threads = min(power_of_two_from(ceil_div(rows, vector)), 8 if is_tall else 32)
    column_threads = min(_THREADS // row_threads, power_of_two_from(ceil_div(columns, repeats)))
    row_threads = _THREADS // column_threads
    return FusionConfig(
        scheduler=scheduler,
        threads=_THREADS,
        tile=(row_threads * vector, column_threads * repeats),
        threads_along=(row_threads, column_threads),
        vector=(vector, 1),
        fast_axis=0,
        is_looped=columns > column_threads * repeats,
    )


def _across_many_rows(
    scheduler: RowScheduler, sizes: tuple[int, int], vector: int, loaded_bytes: int, members: int, multiprocessors: int
) -> FusionConfig:
    """Combining partial results is dear: between threads, and between trips if they have several members.

    So threads share a row only as far as the GPU needs them, and wide results get fewer rows and longer trips.
    """
    (rows, columns), usual = sizes, _across_rows(scheduler, *sizes, vector)
    if usual.threads_along[1] == 1:
        return usual
    row_threads, repeats = usual.threads_along[0], usual.tile[1] // usual.threads_along[1]
    if members > 1 or vector * loaded_bytes <= 2:
        vector = min(vector, max(_PARTIALS_OF_A_THREAD // power_of_two_from(members), 1))
        repeats = min(_HELD_ELEMENTS // vector, 16, power_of_two_from(columns))
        row_threads = min(power_of_two_from(ceil_div(rows, vector)), 64 if vector == 1 else 32)
    # Two passes make a block last long, so there have to be several rounds of them.
    needed = ceil_div(_BUSY_THREADS * multiprocessors * vector * (4 if scheduler == "normalization" else 1), rows)
    if columns >= _LONG_COLUMNS and rows >= _WIDE_ROWS * vector:  # Splits fill the GPU then, and read longer lines.
        needed = min(needed, 2)
    column_threads = min(_THREADS // row_threads, *map(power_of_two_from, (needed, ceil_div(columns, repeats))))
    if members == 1 and column_threads > 1:  # Each load then has a mask of its own, and predicates are few.
        repeats = min(repeats, 8)
    along = _THREADS // column_threads, column_threads
    tile = along[0] * vector, along[1] * repeats
    return dataclasses.replace(usual, tile=tile, threads_along=along, vector=(vector, 1), is_looped=columns > tile[1])
