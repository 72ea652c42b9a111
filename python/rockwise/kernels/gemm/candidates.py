"""The configs that are worth timing for a problem."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rockwise.abi.configs import GemmConfig
from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import ArgumentError
from rockwise.kernels.gemm.calls import default_config
from rockwise.kernels.gemm.choice import has_model, promising_configs
from rockwise.kernels.gemm.config import tiling_of
from rockwise.kernels.gemm.key import GemmKey
from rockwise.kernels.gemm.model import GemmSizes, Shapes, estimate, machine_of
from rockwise.kernels.gemm.multiply_adds import uses_multiply_adds
from rockwise.targets.archs import Arch
from rockwise.targets.selection import needs_promotion

_GROUPS = (1, 4, 16, 32)
_REGROUPED = 2  # How many of the most promising configs are also tried with each of those groups.
_CHANGED = 4
_SIDES = (16, 32, 64, 128, 256)
_SPLITS = (1, 2, 4, 8, 16, 32)
_LEAST_STEPS = 4  # Of each part of a split.
_SUMS_PER_THREAD = range(16, 129)
_PER_TILE = 4  # So that a short list is not all one tile.


def candidates_for(problem: GemmKey, arch: Arch, multiprocessors: int) -> Iterator[GemmConfig]:
    """Distinct configs that fit the arch. The default one comes first."""
    yield (default := default_config(problem, arch, multiprocessors))
    found = {default}
    kind = arch, as_dtype(problem.dtype), problem.precision
    is_modelled = has_model(*kind) or uses_multiply_adds(*kind)
    for config in (_from_model if is_modelled else _from_grid)(problem, arch, multiprocessors, default):
        try:
            tiling_of(config, arch, as_dtype(problem.dtype), problem.precision)
        except ArgumentError:
            continue
        if config not in found:
            found.add(config)
            yield config


def microseconds_of(
    configs: Sequence[GemmConfig],
    problem: GemmKey,
    arch: Arch,
    multiprocessors: int,
    line_costs: tuple[float, float] = (1, 1),
) -> list[float]:
    dtype, sizes = as_dtype(problem.dtype), GemmSizes(problem.batch, problem.m, problem.n, problem.k)
    promotes = needs_promotion(arch, dtype, problem.precision)
    tiles, machine = Shapes(configs, arch, dtype.bytes, line_costs), machine_of(arch, multiprocessors)
    return estimate(tiles, sizes, dtype.bytes, multiprocessors, machine, promotes).tolist()


def _from_model(problem: GemmKey, arch: Arch, multiprocessors: int, default: GemmConfig) -> Iterator[GemmConfig]:
    sizes = GemmSizes(problem.batch, problem.m, problem.n, problem.k)
    ranked = promising_configs(
        arch, as_dtype(problem.dtype), sizes, multiprocessors, problem.a_layout, problem.b_layout, problem.precision
    )
    # The model knows nothing of the order of the tiles, which matters once they take more than one wave.
    regrouped = [
        replace(config, group=group)
        for config in ranked[:_REGROUPED]
        for group in _GROUPS
        if problem.tiles(config) > multiprocessors and problem.m > config.block_m and problem.n > config.block_n
    ]
    changed = [] if arch.has_wgmma else [x for config in ranked[:_CHANGED] for x in _untimed_changes(config, arch)]
    for some in itertools.zip_longest(ranked, changed, regrouped):
        yield from filter(None, some)


def _untimed_changes(config: GemmConfig, arch: Arch) -> Iterator[GemmConfig]:
    """Choices that the model cannot weigh."""
    if arch.vendor == "amd":
        yield replace(config, instruction="auto")  # The largest.
        yield replace(config, stages=3 - config.stages)
    else:
        yield from (replace(config, stages=stages) for stages in (2, 4))
    yield replace(config, block_k=config.block_k // 2)
    yield replace(config, block_m=config.block_n, block_n=config.block_m)


def _from_grid(problem: GemmKey, arch: Arch, multiprocessors: int, default: GemmConfig) -> Iterator[GemmConfig]:
    """For what has no model: tiles, each with a few changes to the default's way of running it.

    That of matrix cores orders them. It was not made for these, but waves, traffic and splits weigh alike.
    """
    tiles = []
    for m, n, waves, split_k in itertools.product(_SIDES, _SIDES, (1, 2, 4, 8), _SPLITS):
        threads = waves * arch.wave_size
        is_deep = split_k == 1 or problem.k >= split_k * _LEAST_STEPS * default.block_k
        if is_deep and m * n // threads in _SUMS_PER_THREAD:
            tiles.append(replace(default, block_m=m, block_n=n, threads=threads, split_k=split_k))

    # It cannot tell which count of threads suits a tile here, so it sees the default's.
    times = microseconds_of([replace(x, threads=default.threads) for x in tiles], problem, arch, multiprocessors)
    costs = {
        x: (time, abs(math.log2(x.block_m * x.block_n / x.threads / 64))) for x, time in zip(tiles, times, strict=True)
    }
    depths, other_stages = (default.block_k, default.block_k // 2), (2, 4) if arch.vendor == "nvidia" else (2,)
    changes = [{"block_k": k, "stages": x} for x in (default.stages, *other_stages) for k in depths]
    ranked = sorted(tiles, key=costs.__getitem__)
    for some in (changes[:_PER_TILE], changes[_PER_TILE:]):
        for tile, change in itertools.product(ranked, some):
            yield replace(tile, block_k=change["block_k"], stages=change["stages"])
