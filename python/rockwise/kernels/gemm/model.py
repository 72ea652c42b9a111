"""Estimates the time of a GEMM on matrix cores. It only has to rank configs, and it takes many at once.

A block's step takes as long as the slowest of the units that it keeps busy. The blocks run in waves, and all of
them together cannot beat device memory. `tools/fit_gemm_model.py` fits the constants to timings on an H100.
Those of other archs are derived from their cards' published rates.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rockwise.abi.configs import GemmConfig
from rockwise.kernels.gemm.config import loaded_lines, names_tcgen05
from rockwise.layout.expr import ceil_div
from rockwise.targets.archs import CACHE_LINE_BYTES, Arch
from rockwise.targets.cards import card_of

WGMMA_ROWS = 64
_LOADED_BYTES_PER_CYCLE, _MEMORY_LATENCY, _LAUNCH = 64, 0.6, 2.5
_SPARE_REGISTERS = 64  # What a thread needs beside its accumulator.


class GemmSizes(NamedTuple):
    batch: Any
    m: Any
    n: Any
    k: Any


@dataclass(frozen=True)
class Machine:
    """Rates are in bytes for each microsecond, and times in microseconds."""

    tensor_cores: float = 8.34e6  # Of one multiprocessor: tile area times bytes of k.
    one_warpgroup: float = 1.05  # No second one fills the gaps between its instructions.
    lds: float = 2.49e5
    tma: float = 2.46e5
    padding: float = 3.07  # What a line beyond the edge costs TMA on top of a real one.
    multicast_padding: float = 0.403
    step: float = 0.111  # The least that any step takes.
    latency: float = 0.246  # Of a load, which the stages in flight must cover.
    l2: float = 4.43e7  # Traffic slows every step a little, long before L2 is full.
    cold_lines: float = 1.51
    coupling: float = 0.44  # A cluster waits for the slower of its blocks, which shows when their own lines are cold.
    promotion: float = 0.12  # Adding fp8 sums to f32 ones, for each line of k.
    epilogue: float = 6.24e4
    narrow_stores: float = 0.402  # For a tile whose lines are no whole cache lines.
    tile: float = 0.282
    memory: float = 3.39e6
    fewer_readers: float = 0.0591
    short_lines: float = 0.0196
    launch: float = 1.25
    cluster: float = 0.722
    split: float = 1.2
    parts: float = 9.34e5
    sharpness: float = 5.79  # Units that are nearly as busy as the busiest slow it too.
    memory_sharpness: float = 2.48


def machine_of(arch: Arch, multiprocessors: int) -> Machine:
    if arch.has_wgmma:
        return Machine()
    card, hopper = card_of(arch), Machine()
    memory = card.memory_gigabytes_per_second * 1e3 * multiprocessors / card.multiprocessors
    return replace(
        hopper,
        tensor_cores=card.flops_per_cycle * card.megahertz,
        one_warpgroup=1,
        lds=card.lds_bytes_per_cycle * card.megahertz,
        tma=_LOADED_BYTES_PER_CYCLE * card.megahertz,
        padding=0,  # A masked load costs no more than a real one.
        latency=_MEMORY_LATENCY,
        l2=hopper.l2 * memory / hopper.memory / 2,
        memory=memory,
        parts=hopper.parts * memory / hopper.memory,
        split=_LAUNCH,  # The second launch cannot start early.
        sharpness=2,  # The same waves load, read LDS and multiply, so those overlap less.
    )


class Shapes:
    """The fields of many configs, as arrays. With wgmma, a line of a or of b counts as `line_costs` plain ones."""

    def __init__(
        self, configs: Sequence[GemmConfig], arch: Arch, element_bytes: int, line_costs: tuple[float, float] = (1, 1)
    ) -> None:
        fields = [
            (x.block_m, x.block_n, x.block_k, x.stages, x.split_k, x.cluster, x.cluster_along == "m", x.swap_operands)
            for x in configs
        ]
        self.m, self.n, self.k, self.stages, self.split_k, cluster, is_along_m, is_swapped = np.array(fields).T
        self.threads = np.array([config.threads for config in configs])
        self.occupancy = np.array([config.occupancy for config in configs])
        self.has_producer = np.array([arch.has_tma and config.loads in ("best", "tma") for config in configs])
        self.along_m, self.along_n = np.where(is_along_m, cluster, 1), np.where(is_along_m, 1, cluster)
        area: Any = self.m * self.n
        self.loaded_lines = np.array([loaded_lines(config) for config in configs])
        self.lds_lines: Any  # That pass through LDS in a step.
        self.resident: Any  # How many blocks a multiprocessor runs at once.
        if arch.has_wgmma:
            self.loaded_lines = self.m * line_costs[0] + self.n * line_costs[1]
            streamed: Any = np.where(is_swapped, self.m, self.n)  # The side that wgmma takes whole.
            self.lds_lines, self.resident = area / (WGMMA_ROWS * streamed) * (WGMMA_ROWS + streamed), 1
            self.in_flight: Any = np.maximum(self.stages - 1, 0.5)
            return
        waves = self.threads // arch.wave_size
        side: Any = np.minimum(
            np.sqrt(area / waves), np.minimum(self.m, self.n)
        )  # Of a wave's part, if that is square.
        self.lds_lines = waves * side + area / side + self.m + self.n
        by_lds = arch.shared_bytes // (self.stages * self.loaded_lines * self.k * element_bytes)
        by_registers = arch.registers_per_block // (area + _SPARE_REGISTERS * self.threads)
        self.resident = np.maximum(np.minimum(by_lds, by_registers), 1)
        # tcgen05 reads each line once, for all waves, and in a pair for both blocks.
        is_tcgen05 = np.array([names_tcgen05(config) for config in configs])
        self.lds_lines = np.where(is_tcgen05, self.loaded_lines, self.lds_lines)
        self.in_flight = np.maximum(self.stages - 1, 1)  # With one stage, the next step waits in registers.


def estimate(
    tiles: Shapes, sizes: GemmSizes, element_bytes: Any, multiprocessors: int, machine: Machine, promotes: bool = False
) -> np.ndarray:
    batch, m, n, k = (np.asarray(size, float) for size in sizes)
    rows = ceil_div(m, tiles.m * tiles.along_m) * tiles.along_m
    columns = ceil_div(n, tiles.n * tiles.along_n) * tiles.along_n
    blocks = batch * tiles.split_k * rows * columns
    waves, busy = ceil_div(blocks, multiprocessors), np.minimum(blocks, multiprocessors)
    depth, area, is_split = tiles.k * element_bytes, tiles.m * tiles.n, tiles.split_k > 1

    def step_with(missing_lines: Any) -> Any:
        return slowest(
            machine.sharpness,
            area * depth / machine.tensor_cores * np.where(tiles.threads > 128, 1, machine.one_warpgroup),
            tiles.lds_lines * depth / machine.lds,
            (tiles.loaded_lines + machine.padding * missing_lines) * depth / machine.tma,
            machine.step,
            machine.latency / tiles.in_flight / np.minimum(tiles.resident, waves),
        )

    # The slowest block meets an edge in at least one of its waves.
    missing_m = np.minimum(tiles.m, rows * tiles.m - m) * np.where(tiles.along_n > 1, machine.multicast_padding, 1)
    missing_n = np.minimum(tiles.n, columns * tiles.n - n) * np.where(tiles.along_m > 1, machine.multicast_padding, 1)
    at_m, at_n = np.maximum(tiles.along_m / rows, 1 / waves), np.maximum(tiles.along_n / columns, 1 / waves)
    step: Any = step_with(0)
    step = step + np.maximum(at_m * (step_with(missing_m) - step), at_n * (step_with(missing_n) - step))
    step = step + promotes * machine.promotion * depth / CACHE_LINE_BYTES
    # Blocks that wait for one line from memory slow each other, unless they are one cluster.
    a_lines = m / rows / tiles.along_n * (1 + machine.cold_lines * (columns > tiles.along_n) / columns)
    b_lines = n / columns / tiles.along_m * (1 + machine.cold_lines * (rows > tiles.along_m) / rows)
    step = step + (a_lines + b_lines) * depth * busy / machine.l2
    step = step * (1 + machine.coupling * np.where(tiles.along_m > 1, 1 / columns, (tiles.along_n > 1) / rows))

    out_bytes = np.where(is_split, 4, 2)
    narrowness = sum((tiles.n * out_bytes % width > 0) * 1.0 for width in (CACHE_LINE_BYTES, CACHE_LINE_BYTES // 2))
    epilogue = m / rows * n / columns * out_bytes / machine.epilogue * (1 + machine.narrow_stores * narrowness)
    working = waves * (ceil_div(ceil_div(k, tiles.k), tiles.split_k) * step + epilogue + machine.tile)
    # Operands from memory arrive at its full speed only if enough blocks ask for them, in long enough lines.
    readers = np.minimum(blocks / waves / multiprocessors, 1) ** machine.fewer_readers
    moving = batch * ((m + n) * k * element_bytes + m * n * 2) / machine.memory / readers
    moving = moving * (1 + machine.short_lines * (depth <= CACHE_LINE_BYTES))
    adding = is_split * (machine.split + batch * tiles.split_k * m * n * 4 / machine.parts)
    starting = machine.launch + machine.cluster * (tiles.along_m * tiles.along_n > 1)
    return starting + slowest(machine.memory_sharpness, working, moving) + adding


def slowest(sharpness: float, *times: Any) -> Any:
    return sum(np.float64(time) ** sharpness for time in times) ** (1 / sharpness)
