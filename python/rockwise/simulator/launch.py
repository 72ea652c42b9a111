"""Runs the launches of a description: workspaces, arguments, and the division of a grid into cohorts."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rockwise.abi import description as described
from rockwise.abi.description import WORKSPACE_ALIGNMENT
from rockwise.abi.formulas import evaluate
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.simulator.cohort import Cohort
from rockwise.simulator.global_memory import GlobalMemory
from rockwise.simulator.lanes import Diverged, Geometry
from rockwise.simulator.ordering import Timeline
from rockwise.simulator.private_memory import PrivateMemory
from rockwise.simulator.program import Program, Registers, load_programs
from rockwise.simulator.ranges import ops_that_fit
from rockwise.simulator.shared_memory import BASE_ADDRESS, CHUNK, Footprint
from rockwise.simulator.source import Op, Value
from rockwise.simulator.tensor_maps import TensorMap
from rockwise.simulator.values import Array, Pointer, uniform
from rockwise.simulator.work import Budget
from rockwise.targets.archs import Arch

_COHORT_THREADS = 16384  # More would fall out of the cache.
_MAX_SPLITS = 4  # Clusters that still differ after so many run alone.
_MAX_GRID = {"nvidia": (2**31 - 1, 65535, 65535), "amd": (2**31 - 1,) * 3}


@dataclass(frozen=True)
class LaunchReport:
    entry: str
    grid: tuple[int, int, int]
    bank_conflicts: int


def run(
    target_ir: str,
    description: described.LaunchDescription,
    arch: Arch,
    arrays: Mapping[str, Array],
    values: Mapping[str, int],
    *,
    work_limit: int | None = None,
    file: str | None = None,
) -> list[LaunchReport]:
    """Runs the launches in order, writing into the arrays. Those with an empty grid are left out.

    `file` names the kernel file that the IR is from, if the compiler did not just write it.
    """
    try:
        return _run(load_programs(target_ir, file), description, arch, arrays, dict(values), Budget(work_limit))
    except MemoryError as error:
        raise UnsupportedError(f"the host has too little memory to simulate this call. {error}".strip()) from None


def _run(
    programs: Mapping[str, Program],
    description: described.LaunchDescription,
    arch: Arch,
    arrays: Mapping[str, Array],
    values: dict[str, int],
    budget: Budget,
) -> list[LaunchReport]:
    memories: dict[str, GlobalMemory] = {}
    by_place: dict[Any, GlobalMemory] = {}  # An array that is passed twice has one shadow.
    for name, array in arrays.items():
        memory = GlobalMemory(name, array)
        memories[name] = by_place.setdefault((memory.address, array.shape, array.strides, array.itemsize), memory)
    for workspace in description.workspaces:
        name, size = workspace.name, min(max(evaluate(workspace.bytes, values), 0), 1 << 62)
        budget.foresee(size / 1024, name)
        memories[name] = GlobalMemory(name, _aligned_bytes(size), is_initialised=workspace.zeroed)
        values |= {f"{name}.address": memories[name].address, f"{name}.stride0": 1, f"{name}.span": max(size, 1)}
    reports = []
    with np.errstate(all="ignore"):
        for launch in description.launches:
            x, y, z = (evaluate(formula, values) for formula in launch.grid)
            if min(x, y, z) > 0:
                if launch.entry not in programs:
                    raise ArgumentError(f"the IR has no gpu.func @{launch.entry}; it has {', '.join(programs)}")
                running = RunningLaunch(programs[launch.entry], launch, (x, y, z), arch, budget)
                running.bind(launch.arguments, memories, values)
                reports.append(LaunchReport(launch.entry, (x, y, z), running.run()))
    return reports


def _aligned_bytes(size: int) -> Array:
    raw = np.zeros(size + WORKSPACE_ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % WORKSPACE_ALIGNMENT :][:size]


class RunningLaunch:
    grid: tuple[int, int, int]

    def __init__(
        self, program: Program, launch: described.Launch, grid: tuple[int, int, int], arch: Arch, budget: Budget
    ) -> None:
        self.program, self.entry, self.grid, self.arch, self.budget = program, launch.entry, grid, arch, budget
        self.timeline = Timeline()
        self.footprints: dict[Any, Footprint] = {}
        self.groupings: dict[Any, list[Any]] = {}
        self.cohorts_left = 1.0
        self.fitting: frozenset[Op] = frozenset()  # The ops that cannot overflow.
        self._arguments: Registers = {}
        # A function's block has its arguments, then its workgroup buffers, then its private ones.
        buffers = program.arguments[len(launch.arguments) :]
        in_shared = program.function.attribute("workgroup_attributions", 0)
        self._private_buffers = buffers[in_shared:]
        self._shared_buffers: dict[Value, int] = {}
        end = 0
        for buffer in buffers[:in_shared]:
            self._shared_buffers[buffer] = end
            end += -(-buffer.type.bytes // CHUNK) * CHUNK
        self.dynamic_start = -(-end // BASE_ADDRESS) * BASE_ADDRESS
        self.shared_bytes = self.dynamic_start + launch.shared_bytes
        self._check_shape(launch, end + launch.shared_bytes)
        self.geometry = Geometry(launch.block, launch.cluster, arch.wave_size)

    def _check_shape(self, launch: described.Launch, shared_bytes: int) -> None:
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

    def bind(
        self, arguments: tuple[described.Argument, ...], memories: Mapping[str, GlobalMemory], values: Mapping[str, int]
    ) -> None:
        declared = self.program.function.attribute("function_type").split("->")[0]
        if len(arguments) > len(self.program.arguments) or bool(arguments) == declared.startswith("()"):
            raise ArgumentError(f"{self.entry} takes {declared.strip()}, but the launch has {len(arguments)} arguments")
        used, written = set(), set()
        for argument, value in zip(arguments, self.program.arguments, strict=False):
            if isinstance(argument, described.Integer):
                number = evaluate(argument.value, values)
                if not -(1 << argument.bits - 1) <= number < 1 << argument.bits:
                    raise ArgumentError(f"{argument.value} = {number} does not fit in {argument.bits} bits")
                self._arguments[value] = uniform(number, value.type.dtype)
                continue
            memory = memories[argument.array]
            used.add(memory)
            if value in self.program.written:
                written.add(memory)
            is_map = isinstance(argument, described.TensorMap)
            self._arguments[value] = TensorMap(argument, memory, values) if is_map else Pointer(memory)  # type: ignore[arg-type]
        for memory in used:
            memory.begin_launch(memory in written)
        numbers = tuple((value, x.item()) for value, x in self._arguments.items() if isinstance(x, np.ndarray))
        self.fitting = ops_that_fit(self.program.function, numbers, max(self.grid))

    def run(self) -> int:
        """Returns the number of bank conflicts."""
        clusters = math.prod(self.grid) // self.geometry.blocks
        size = max(_COHORT_THREADS // self.geometry.threads, 1)
        conflicts, began = 0, self.budget.spent
        for first in range(0, clusters, size):
            if first:
                self.budget.foresee((self.budget.spent - began) / first * (clusters - first), self.entry)
            self.cohorts_left = max((clusters - first) / size, 1)
            conflicts += self._run_together(np.arange(first, min(first + size, clusters)), splits=0)
        return conflicts

    def _run_together(self, clusters: Array, splits: int) -> int:
        cohort = Cohort(self, clusters)
        try:
            cohort.run(self.program.segments[0], self._registers(cohort))
        except Diverged as divergence:
            cohort.undo()
            cohort.printed.clear()
            alike: dict[Any, list[int]] = {}
            for cluster, behaviour in zip(clusters.tolist(), divergence.behaviour, strict=True):
                alike.setdefault(behaviour.tobytes() if splits < _MAX_SPLITS else cluster, []).append(cluster)
        else:
            return cohort.bank_conflicts
        finally:
            if cohort.printed:
                print("".join(cohort.printed), end="")
            vars(cohort).clear()  # Its parts refer back to it, and are too large to leave to the cycle collector.
        return sum(self._run_together(np.array(some), splits + 1) for some in alike.values())

    def _registers(self, cohort: Cohort) -> Registers:
        registers = dict(self._arguments)
        for buffer, start in self._shared_buffers.items():
            begin = uniform(start)
            registers[buffer] = Pointer(cohort.shared, begin, begin, begin + buffer.type.bytes)
        for buffer in self._private_buffers:
            registers[buffer] = Pointer(PrivateMemory(cohort, buffer.type.bytes))
        return registers

    def name_block(self, block: int) -> str:
        width, height, _ = self.grid
        return f"block ({block % width}, {block // width % height}, {block // width // height})"
