"""Chooses the tile and the threads of a reduction from its sizes.

A config may depend on a size only through a few classes, since each new config is a new kernel.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any, cast

from rockwise.abi.configs import FusionConfig
from rockwise.base import symbolic
from rockwise.base.symbolic import Size
from rockwise.kernels.reduction.large import large_config
from rockwise.kernels.reduction.shapes import (
    HELD_ELEMENTS,
    REPEATS,
    THREADS,
    RowProblem,
    RowScheduler,
    across_lanes,
    on_lanes,
    repeats_for,
)
from rockwise.kernels.scheduling import power_of_two_from
from rockwise.layout.expr import ceil_div
from rockwise.targets.archs import Arch

_MOST_THREADS_ON_A_ROW = 512
_BLOCKS_PER_MULTIPROCESSOR = 8  # What a split aims for: enough rounds of blocks that the last costs little.
_PARTS_AT_ONCE, _MANY_TRIPS = 8, 12
_LARGE = 1 << 24  # So many elements fill the GPU with any tile. What counts then is the work beside the loads.
_FEW_REPEATS, _FEWEST_LANES, _MOST_ELEMENTS = 4, 4, 40
_STORING_LANES = 16  # Fewer would store single elements in parts of sectors.
_LOADED_BYTES, _LEAST_BYTES = 64, 48  # What a thread usually loads, and the least that it loads and stores.
_MORE_BLOCKS, _FEW_TRIPS = 4, 4
_HELD_TRIPS, _CACHED_COLUMNS = 5, 1 << 19


def general_config(scheduler: RowScheduler) -> FusionConfig:
    """For small problems, which gain nothing from a kernel of their own."""
    return FusionConfig(
        scheduler=scheduler, threads=128, tile=(4, 32), threads_along=(4, 32), vector=(1, 1), is_looped=True
    )


def is_large(sizes: tuple[int, int]) -> bool:
    return math.prod(sizes) >= _LARGE


def row_config(problem: RowProblem, is_peeled: bool, arch: Arch, multiprocessors: int) -> tuple[FusionConfig, int]:
    """Also gives the number of blocks that share a row."""
    scheduler, sizes, vector, (rows, columns) = problem.scheduler, problem.sizes, problem.vector, problem.sizes
    vectors, wanted = ceil_div(columns, vector), _BLOCKS_PER_MULTIPROCESSOR * multiprocessors
    if is_large(sizes) and (choice := large_config(problem, multiprocessors)):
        return choice
    has_rows_for_waves = scheduler == "reduction" and rows >= 4 * wanted
    if problem.fast_axis == 0:
        config = _across_rows(scheduler, rows, columns, vector)
    elif problem.is_normalization and (in_cluster := _for_cluster(problem, is_peeled, arch, multiprocessors)):
        return in_cluster, 1
    elif has_rows_for_waves and vector == 1 and vectors > 32 * arch.wave_size:
        # Single elements arrive too slowly for a block to afford a barrier, so each wave takes a row of its own.
        config = dataclasses.replace(on_lanes(scheduler, arch.wave_size, 16, 1), is_looped=True, occupancy=10)
    elif has_rows_for_waves and is_peeled and problem.members > 2:
        # Every thread combines its members with the ends of the row, and then with those of the others.
        config = on_lanes(scheduler, arch.wave_size, HELD_ELEMENTS // vector, vector, threads=arch.wave_size)
        return dataclasses.replace(config, is_looped=True), 1
    elif is_large(sizes) and columns <= HELD_ELEMENTS * arch.wave_size:
        config = _along_short_rows(problem, arch)
    else:
        config = _along_rows(scheduler, vectors, vector, arch, has_few_rows=rows < multiprocessors)
        if is_large(sizes) and not is_peeled and _barely_misses_a_second_block(problem, config):
            config = dataclasses.replace(config, occupancy=2)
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


def adding_config(config: FusionConfig, least_parts: int) -> FusionConfig:
    """For the launch that adds up the parts of split rows. It is all latency, so a thread loads its parts at once."""
    column_threads = min(max(config.threads_along[1], 4 * least_parts // _PARTS_AT_ONCE), config.threads)
    along = config.threads // column_threads, column_threads
    tile = along[0], column_threads * _PARTS_AT_ONCE
    return dataclasses.replace(config, tile=tile, threads_along=along, vector=(1, 1), is_split=False)


def other_configs(
    default: FusionConfig, sizes: tuple[int, int], arch: Arch, multiprocessors: int
) -> Iterator[tuple[FusionConfig, int]]:
    """For the tuner, each with its splits. They keep the vectors, which the arrays decide."""
    if default.fast_axis and default.vector[0] == 1:
        tiles = _others_along_rows(default, sizes[1], arch)
    else:
        tiles = _others_across_rows(dataclasses.replace(default, fast_axis=0), sizes)
    for config, blocks in itertools.product(tiles, (_BLOCKS_PER_MULTIPROCESSOR, 4, 2, 16)):
        yield _split(config, sizes, blocks * multiprocessors) if config.cluster == 1 else (config, 1)


def _others_along_rows(default: FusionConfig, columns: int, arch: Arch) -> Iterator[FusionConfig]:
    scheduler, vector = cast(RowScheduler, default.scheduler), default.vector[1]
    vectors, most_repeats = ceil_div(columns, vector), HELD_ELEMENTS // vector
    for lanes in (1 << x for x in range(11) if 1 << x <= power_of_two_from(vectors)):
        repeats = next((count for count in REPEATS if count * lanes >= vectors), None)
        if repeats and repeats <= 2 * most_repeats and (lanes >= 8 or repeats <= 2):
            counts = [count for count in (1, 2, 4) if count == 1 or count * repeats <= most_repeats]
            yield from (on_lanes(scheduler, lanes, repeats, vector, count) for count in counts)
        for repeats in (min(most_repeats, 16), max(min(most_repeats, 16) // 2, 1)):
            if arch.wave_size <= lanes <= _MOST_THREADS_ON_A_ROW and vectors >= 2 * lanes * repeats:
                yield dataclasses.replace(on_lanes(scheduler, lanes, repeats, vector), is_looped=True)
    if default.cluster > 1:
        blocks = [x for x in (default.cluster // 2, default.cluster, 2 * default.cluster) if 1 < x <= arch.max_cluster]
        yield from (_in_cluster(vector, count) for count in blocks)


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
    is_read_once = config.scheduler == "reduction" and config.fast_axis == 1 and is_large(sizes)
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
    most_repeats = HELD_ELEMENTS // vector
    lanes = max(min(power_of_two_from(vectors), arch.wave_size), power_of_two_from(ceil_div(vectors, most_repeats)))
    if has_few_rows:  # Then it is latency that counts.
        lanes = max(lanes, min(power_of_two_from(vectors), _MOST_THREADS_ON_A_ROW))
    if lanes > (_MOST_THREADS_ON_A_ROW if scheduler == "normalization" or has_few_rows else THREADS):
        return dataclasses.replace(on_lanes(scheduler, THREADS, min(most_repeats, 16), vector), is_looped=True)
    repeats = repeats_for(vectors, lanes)
    row_repeats = 1 if has_few_rows else max(min(16 // (repeats * vector), 4), 1)
    return on_lanes(scheduler, lanes, repeats, vector, row_repeats)


def _barely_misses_a_second_block(problem: RowProblem, config: FusionConfig) -> bool:
    """A layer norm of the longest held rows would take a few registers too many, and its block would then run alone."""
    is_light = problem.loaded_bytes <= 2 and problem.vector == 8 and problem.has_light_weights
    return is_light and problem.members > 2 and config.tile[1] == _MOST_THREADS_ON_A_ROW * HELD_ELEMENTS


def _along_short_rows(problem: RowProblem, arch: Arch) -> FusionConfig:
    """Each lane repeats what is done once for a row, so a row gets few.

    A block takes many rows, since an H200 starts less than one block in a nanosecond.
    """
    vector, vectors = problem.vector, ceil_div(problem.sizes[1], problem.vector)
    is_all_overhead = problem.members > 2 and vector == 1 and vectors <= 2 * _FEWEST_LANES
    fewest = min(power_of_two_from(vectors), _FEWEST_LANES // 2 if is_all_overhead else _FEWEST_LANES)
    if problem.is_normalization and vector == 1 and vectors > _STORING_LANES:
        fewest = _STORING_LANES
    most = min(max(power_of_two_from(ceil_div(vectors, _FEW_REPEATS)), fewest), arch.wave_size)
    choices = [
        (lanes, repeats)
        for lanes in (most, max(most // 2, fewest))
        for repeats in REPEATS
        if lanes * repeats >= vectors and (lanes == most or repeats <= min(_MOST_ELEMENTS // vector, 8))
    ]
    lanes, repeats = min(choices, key=math.prod)
    vector_bytes = vector * max(problem.loaded_bytes, 1)
    moved_bytes = repeats * vector_bytes * (2 if problem.is_normalization else 1)
    row_repeats = max(min(_LOADED_BYTES // vector_bytes, 16) // repeats, min(ceil_div(_LEAST_BYTES, moved_bytes), 8))
    return on_lanes(problem.scheduler, lanes, repeats, vector, row_repeats)


def _for_cluster(problem: RowProblem, is_peeled: bool, arch: Arch, multiprocessors: int) -> FusionConfig | None:
    """Each thread reduces its share on its own, so that the cluster meets only once for each round.

    Several blocks must fit on a multiprocessor to keep memory busy while one waits. Rows that their registers cannot
    hold are read again, from the cache, since few rows are under way at once.
    """
    (rows, columns), vector = problem.sizes, problem.vector
    blocks = _cluster_from(ceil_div(columns, _MOST_THREADS_ON_A_ROW * HELD_ELEMENTS))
    if blocks == 1 or arch.max_cluster == 1:
        return None
    if blocks > arch.max_cluster:
        fills_the_gpu = is_large(problem.sizes) and rows * arch.max_cluster >= 2 * multiprocessors
        is_cached = fills_the_gpu and columns <= _CACHED_COLUMNS
        return _in_cluster(vector, arch.max_cluster, _MOST_THREADS_ON_A_ROW) if is_cached else None
    is_one_array = problem.loaded_bytes <= 2 or problem.loaded_bytes == problem.element_bytes == 4
    # Weights crowd the registers of held rows. But shifted ones take as many in a loop, so three blocks have to do.
    has_shifted_weights = problem.has_light_weights and is_peeled and problem.element_bytes <= 2
    if vector >= 4 and is_one_array and (has_shifted_weights or not problem.has_weights):
        fewest, occupancy = (1, 3) if has_shifted_weights else (2, 4)
        config = on_lanes("normalization", THREADS, max(32 // max(problem.loaded_bytes, 2) // vector, 1), vector)
        tiles = ceil_div(columns, config.tile[1])
        if (count := max(_cluster_from(ceil_div(tiles, _HELD_TRIPS)), fewest)) <= arch.max_cluster:
            trips = ceil_div(tiles, count)
            return dataclasses.replace(config, is_looped=True, cluster=count, held_trips=trips, occupancy=occupancy)
    return _in_cluster(vector, blocks)


def _cluster_from(blocks: int) -> int:
    return blocks if blocks <= 3 else power_of_two_from(blocks)


def _in_cluster(vector: int, blocks: int, threads: int = THREADS) -> FusionConfig:
    config = on_lanes("normalization", threads, max(HELD_ELEMENTS * THREADS // threads // vector, 1), vector)
    return dataclasses.replace(config, is_looped=True, cluster=blocks)


def _across_rows(scheduler: RowScheduler, rows: int, columns: int, vector: int) -> FusionConfig:
    """Neighbouring rows are contiguous, so each thread has rows of its own."""
    is_short = columns <= 8 and vector <= 8  # Then a thread takes all of its rows, and the block needs no barrier.
    repeats = power_of_two_from(columns) if is_short else min(8, HELD_ELEMENTS // vector)
    is_tall = vector >= 4 and rows <= 512 * vector and columns >= 1024  # Then narrow tiles need fewer splits.
    row_threads = min(power_of_two_from(ceil_div(rows, vector)), 8 if is_tall else 32)
    column_threads = min(THREADS // row_threads, power_of_two_from(ceil_div(columns, repeats)))
    row_threads = THREADS // column_threads
    config = across_lanes(scheduler, (row_threads, column_threads), (1, repeats), vector)
    return dataclasses.replace(config, is_looped=columns > config.tile[1])
