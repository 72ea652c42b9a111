"""Ranks configs for a GEMM whose operands are no plain matrices, so that TMA can load them only at a price, or not."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from rockwise.abi.configs import GemmConfig
from rockwise.base.dtypes import as_dtype
from rockwise.kernels.gemm.candidates import microseconds_of
from rockwise.kernels.gemm.choice import SMALL_SIDE, has_model, plain_config, promising_configs
from rockwise.kernels.gemm.config import ring_room
from rockwise.kernels.gemm.key import GemmKey
from rockwise.kernels.gemm.model import GemmSizes
from rockwise.kernels.gemm.variants import lighter
from rockwise.runtime.simulation import Target
from rockwise.targets.archs import CACHE_LINE_BYTES

Ranking: TypeAlias = list[tuple[float, GemmConfig]]  # Each with its estimated time.

_WITHOUT_A_PRODUCER = 1.5  # The threads that multiply also load, and wait for each step's product. It is a guess.
_LARGEST_TILE = 128 * 128  # The addresses of the loads need registers too.
_MOST_LINES_OF_A_WAVE, _MOST_STAGES, _MOST_RANKED = 64, 4, 16
_SPLITS, _LEAST_STEPS = (1, 2, 4, 8, 16, 32, 64, 128), 8


def cheapest_first(*rankings: Ranking) -> list[GemmConfig]:
    timed = sorted((each for ranking in rankings for each in ranking), key=lambda each: each[0])
    return list(dict.fromkeys(config for _, config in timed))


def loaded_by_tma(
    key: GemmKey,
    target: Target,
    padding: Callable[[GemmConfig], Mapping[str, float] | None],
    fitted: Callable[[GemmConfig], Iterable[GemmConfig]] = lambda config: [config],
    line_costs: tuple[float, float] = (1, 1),
) -> Ranking:
    """`padding` says how many times longer m, n or k become with a config, or gives None if that cannot serve.

    `fitted` gives the configs that take the place of each of the model's.
    """
    if not (target.arch.has_tma and has_model(target.arch, as_dtype(key.dtype), key.precision)) or _transposes(key):
        return []
    configs = dict.fromkeys(x for config in modelled_configs(key, target) for x in fitted(config))
    shares = {config: found for config in configs if (found := padding(config)) is not None}
    if not shares:
        return []
    sizes = {name: np.array([x.get(name, 1) for x in shares.values()]) * getattr(key, name) for name in "mnk"}
    times = microseconds_of(list(shares), replace(key, **sizes), target.arch, target.multiprocessors, line_costs)
    return [(time, replace(config, loads="tma")) for time, config in zip(times, shares, strict=True)]


def loaded_by_threads(
    key: GemmKey, target: Target, slowdown: float = _WITHOUT_A_PRODUCER, line_costs: tuple[float, float] = (1, 1)
) -> Ranking:
    arch, dtype = target.arch, as_dtype(key.dtype)
    if not has_model(arch, dtype, key.precision):
        config = plain_config(arch, dtype, key.precision, is_small=max(key.m, key.n) <= SMALL_SIDE)
        return [(0, _split_within_a_wave(config, key, target))]
    configs = [x for x in modelled_configs(key, target) if _is_easy_to_load(x, key, target)][:_MOST_RANKED]
    configs = [_sharing_a_multiprocessor(x, key, target) for x in configs] if arch.has_tma else configs
    times = microseconds_of(configs, key, arch, target.multiprocessors, line_costs)
    if _transposes(key) and arch.vendor == "nvidia":
        configs = [lighter(config, arch, dtype, key.precision, 32) for config in configs]
    return [(time * slowdown, config) for time, config in zip(times, configs, strict=True)]


def _is_easy_to_load(config: GemmConfig, key: GemmKey, target: Target) -> bool:
    """With sides that are powers of two, a thread's loads lie in one column, and share its index arithmetic."""
    area, is_deep = config.block_m * config.block_n, config.block_k * as_dtype(key.dtype).bytes > CACHE_LINE_BYTES
    lines = (config.block_m + config.block_n) * target.arch.wave_size // config.threads
    is_light = area <= _LARGEST_TILE and area & (area - 1) == 0 and lines <= _MOST_LINES_OF_A_WAVE
    return is_light and config.cluster == 1 and not is_deep


def modelled_configs(key: GemmKey, target: Target) -> Sequence[GemmConfig]:
    sizes, layouts = GemmSizes(key.batch, key.m, key.n, key.k), (key.a_layout, key.b_layout)
    return promising_configs(target.arch, as_dtype(key.dtype), sizes, target.multiprocessors, *layouts, key.precision)


def _transposes(key: GemmKey) -> bool:
    """Only 16-bit operands can reach the matrix cores along m or n without passing through registers."""
    return as_dtype(key.dtype).bits != 16 and (key.a_layout, key.b_layout) != ("mk", "nk")


def _sharing_a_multiprocessor(config: GemmConfig, key: GemmKey, target: Target) -> GemmConfig:
    """A second block multiplies while this one waits, if LDS has room for two steps of each."""
    stage = (config.block_m + config.block_n) * config.block_k * as_dtype(key.dtype).bytes
    room = ring_room(target.arch, config.threads, staged_pieces=1, occupancy=2)
    if room < 2 * stage:
        return replace(config, persistent=False, loads="async")
    stages = max(min(room // stage, config.stages, _MOST_STAGES), 2)
    return replace(config, stages=stages, occupancy=2, persistent=False, loads="async")


def _split_within_a_wave(config: GemmConfig, key: GemmKey, target: Target) -> GemmConfig:
    """Two blocks share a multiprocessor."""
    most = min(2 * target.multiprocessors // key.tiles(config), key.k // (_LEAST_STEPS * config.block_k))
    return replace(config, split_k=max(parts for parts in _SPLITS if parts <= max(most, 1)))
