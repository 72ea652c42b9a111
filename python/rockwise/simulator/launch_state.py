"""What all the cohorts of a launch share."""

from __future__ import annotations

import math
from typing import Any

from rockwise.abi.description import Launch
from rockwise.base.errors import ArgumentError
from rockwise.simulator.footprints import BASE_ADDRESS, CHUNK, Footprint
from rockwise.simulator.lanes import Geometry
from rockwise.simulator.ordering import Timeline
from rockwise.simulator.source import ParsedOp, Value
from rockwise.simulator.work import Budget
from rockwise.targets.archs import Arch

_MAX_GRID = {"nvidia": (2**31 - 1, 65535, 65535), "amd": (2**31 - 1,) * 3}


class LaunchState:
    def __init__(
        self,
        function: ParsedOp,
        launch: Launch,
        grid: tuple[int, int, int],
        arch: Arch,
        budget: Budget,
        is_stored: bool,
    ) -> None:
        self.entry, self.grid, self.arch, self.budget = launch.entry, grid, arch, budget
        # A kernel file must run as it was saved, and its TMA loads may lack the proxy fence after plain loads.
        self.is_stored = is_stored
        self.timeline = Timeline()
        self.footprints: dict[Any, Footprint] = {}
        self.groupings: dict[Any, list[Any]] = {}
        self.cohorts_left = 1.0
        self.fitting: frozenset[ParsedOp] = frozenset()  # The ops that cannot overflow.
        # A function's block has its arguments, then its workgroup buffers, then its private ones.
        buffers = function.blocks[0].arguments[len(launch.arguments) :]
        in_shared = function.attribute("workgroup_attributions", 0)
        self.private_buffers = buffers[in_shared:]
        self.shared_buffers: dict[Value, int] = {}  # Where each starts.
        end = 0
        for buffer in buffers[:in_shared]:
            self.shared_buffers[buffer] = end
            end += -(-buffer.type.bytes // CHUNK) * CHUNK
        self.dynamic_start = -(-end // BASE_ADDRESS) * BASE_ADDRESS
        self.shared_bytes = self.dynamic_start + launch.shared_bytes
        self.shared_stride = -(-max(self.shared_bytes, 1) // BASE_ADDRESS) * BASE_ADDRESS  # From block to block.
        self._check_shape(launch, end + launch.shared_bytes)
        self.geometry = Geometry(launch.block, launch.cluster, arch.wave_size)

    def _check_shape(self, launch: Launch, shared_bytes: int) -> None:
        arch, grid = self.arch, self.grid
        for is_bad, problem in (
            (not 0 < math.prod(launch.block) <= arch.max_threads, f"blocks of {launch.block} threads"),
            (shared_bytes > arch.shared_bytes, f"{shared_bytes} bytes of shared memory"),
            (not 0 < launch.cluster <= 2 * arch.max_cluster - 1, f"clusters of {launch.cluster} blocks"),
            (launch.cluster > 0 and grid[0] % launch.cluster, f"a grid of {grid} in clusters of {launch.cluster}"),
            (any(x > most for x, most in zip(grid, _MAX_GRID[arch.vendor], strict=True)), f"a grid of {grid}"),
        ):
            if is_bad:
                raise ArgumentError(f"{arch} cannot launch {self.entry} with {problem}")

    def foresee(self, more_work: float) -> None:
        """Raises if so much more work in this cohort, and in each later one, would pass the limit."""
        self.budget.foresee(more_work * self.cohorts_left, self.entry)

    def name_block(self, block: int) -> str:
        width, height, _ = self.grid
        return f"block ({block % width}, {block // width % height}, {block // width // height})"
