"""Estimates the time of a GEMM with TMA and wgmma. It only has to rank configs, and it takes many at once.

A block's step takes as long as the slowest of the units that it keeps busy. The blocks run in waves, and all of
them together cannot beat device memory. `tools/fit_gemm_model.py` fits the constants to timings on an H100.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rockwise.kernels.gemm_config import GemmConfig
from rockwise.layout.expr import ceil_div

_WGMMA_ROWS = 64
_LINE_BYTES = 128


class GemmSizes(NamedTuple):
    batch: Any
    m: Any
    n: Any
    k: Any


@dataclass(frozen=True)
class Machine:
    """Rates are in bytes for each microsecond, and times in microseconds."""

    tensor_cores: float = 7.85e6  # Of one multiprocessor: tile area times bytes of k.
    lds: float = 2.5e5
    tma: float = 1.91e5
    padding: float = 2.16  # What a line beyond the edge costs TMA on top of a real one.
    multicast_padding: float = 1.29
    step: float = 0.129  # The least that any step takes.
    latency: float = 0.276  # Of a load, which the stages in flight must cover.
    l2: float = 5.92e7  # Traffic slows every step a little, long before L2 is full.
    epilogue: float = 4.95e4
    narrow_stores: float = 0.323  # For a tile whose lines are no whole cache lines.
    tile: float = 0.122
    memory: float = 3.73e6
    launch: float = 1.78
    cluster: float = 1.1
    split: float = 1.98
    parts: float = 1.24e6
    sharpness: float = 5.43  # Units that are nearly as busy as the busiest slow it too.
    memory_sharpness: float = 2.48


class Shapes:
    """The fields of many configs, as arrays."""

    def __init__(self, configs: Sequence[GemmConfig]) -> None:
        fields = [
            (x.block_m, x.block_n, x.block_k, x.stages, x.split_k, x.cluster, x.cluster_along == "m", x.swap_operands)
            for x in configs
        ]
        self.m, self.n, self.k, self.stages, self.split_k, cluster, is_along_m, is_swapped = np.array(fields).T
        self.along_m, self.along_n = np.where(is_along_m, cluster, 1), np.where(is_along_m, 1, cluster)
        self.streamed = np.where(is_swapped, self.m, self.n)  # The side that wgmma takes whole.


def estimate(tiles: Shapes, sizes: GemmSizes, element_bytes: Any, multiprocessors: int, machine: Machine) -> np.ndarray:
    batch, m, n, k = (np.asarray(size, float) for size in sizes)
    rows = ceil_div(m, tiles.m * tiles.along_m) * tiles.along_m
    columns = ceil_div(n, tiles.n * tiles.along_n) * tiles.along_n
    blocks = batch * tiles.split_k * rows * columns
    waves, busy = ceil_div(blocks, multiprocessors), np.minimum(blocks, multiprocessors)
    depth, area, is_split = tiles.k * element_bytes, tiles.m * tiles.n, tiles.split_k > 1

    def step_with(missing_lines: Any) -> Any:
        return _slowest(
            machine.sharpness,
            area * depth / machine.tensor_cores,
            area / (_WGMMA_ROWS * tiles.streamed) * (_WGMMA_ROWS + tiles.streamed) * depth / machine.lds,
            (tiles.m + tiles.n + machine.padding * missing_lines) * depth / machine.tma,
            machine.step,
            machine.latency / np.maximum(tiles.stages - 1, 0.5),
        )

    # The slowest block meets an edge in at least one of its waves.
    missing_m = np.minimum(tiles.m, rows * tiles.m - m) * np.where(tiles.along_n > 1, machine.multicast_padding, 1)
    missing_n = np.minimum(tiles.n, columns * tiles.n - n) * np.where(tiles.along_m > 1, machine.multicast_padding, 1)
    at_m, at_n = np.maximum(tiles.along_m / rows, 1 / waves), np.maximum(tiles.along_n / columns, 1 / waves)
    step = step_with(0)
    step = step + np.maximum(at_m * (step_with(missing_m) - step), at_n * (step_with(missing_n) - step))
    step = step + (m / rows / tiles.along_n + n / columns / tiles.along_m) * depth * busy / machine.l2

    out_bytes = np.where(is_split, 4, 2)
    narrowness = sum((tiles.n * out_bytes % width > 0) * 1.0 for width in (_LINE_BYTES, _LINE_BYTES // 2))
    epilogue = m / rows * n / columns * out_bytes / machine.epilogue * (1 + machine.narrow_stores * narrowness)
    working = waves * (ceil_div(ceil_div(k, tiles.k), tiles.split_k) * step + epilogue + machine.tile)
    moving = batch * ((m + n) * k * element_bytes + m * n * 2) / machine.memory
    adding = is_split * (machine.split + batch * tiles.split_k * m * n * 4 / machine.parts)
    starting = machine.launch + machine.cluster * (tiles.along_m * tiles.along_n > 1)
    return starting + _slowest(machine.memory_sharpness, working, moving) + adding


def _slowest(sharpness: float, *times: Any) -> Any:
    return sum(np.float64(time) ** sharpness for time in times) ** (1 / sharpness)
