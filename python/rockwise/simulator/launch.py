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
from rockwise.simulator.functions import CompiledFunction, load_functions
from rockwise.simulator.global_memory import GlobalMemory
from rockwise.simulator.lanes import Diverged
from rockwise.simulator.launch_state import LaunchState
from rockwise.simulator.private_memory import PrivateMemory
from rockwise.simulator.ranges import ops_that_fit
from rockwise.simulator.scheduler import Scheduler
from rockwise.simulator.strand import Registers
from rockwise.simulator.tensor_maps import TensorMap
from rockwise.simulator.values import Array, Pointer, uniform
from rockwise.simulator.work import Budget
from rockwise.targets.archs import Arch

_COHORT_THREADS = 16384  # More would fall out of the cache.
_MAX_SPLITS = 4  # Clusters that still differ after so many run alone.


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
        return _run(target_ir, file, description, arch, arrays, dict(values), Budget(work_limit))
    except MemoryError as error:
        raise UnsupportedError(f"the host has too little memory to simulate this call. {error}".strip()) from None


def _run(
    target_ir: str,
    file: str | None,
    description: described.LaunchDescription,
    arch: Arch,
    arrays: Mapping[str, Array],
    values: dict[str, int],
    budget: Budget,
) -> list[LaunchReport]:
    functions = load_functions(target_ir, file)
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
                if launch.entry not in functions:
                    raise ArgumentError(f"the IR has no gpu.func @{launch.entry}; it has {', '.join(functions)}")
                function = functions[launch.entry]
                state = LaunchState(function.op, launch, (x, y, z), arch, budget, is_stored=file is not None)
                dispatcher = _Dispatcher(function, state)
                dispatcher.bind(launch.arguments, memories, values)
                reports.append(LaunchReport(launch.entry, (x, y, z), dispatcher.run()))
    return reports


def _aligned_bytes(size: int) -> Array:
    raw = np.zeros(size + WORKSPACE_ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % WORKSPACE_ALIGNMENT :][:size]


class _Dispatcher:
    """Binds the arguments of a launch, and runs its grid one cohort after another."""

    def __init__(self, function: CompiledFunction, launch: LaunchState) -> None:
        self._function, self._launch = function, launch
        self._arguments: Registers = {}

    def bind(
        self, arguments: tuple[described.Argument, ...], memories: Mapping[str, GlobalMemory], values: Mapping[str, int]
    ) -> None:
        declared = self._function.op.attribute("function_type").split("->")[0]
        if len(arguments) > len(self._function.arguments) or bool(arguments) == declared.startswith("()"):
            entry = self._launch.entry
            raise ArgumentError(f"{entry} takes {declared.strip()}, but the launch has {len(arguments)} arguments")
        used, written = set(), set()
        for argument, value in zip(arguments, self._function.arguments, strict=False):
            if isinstance(argument, described.Integer):
                number = evaluate(argument.value, values)
                if not -(1 << argument.bits - 1) <= number < 1 << argument.bits:
                    raise ArgumentError(f"{argument.value} = {number} does not fit in {argument.bits} bits")
                self._arguments[value] = uniform(number, value.type.dtype)
                continue
            memory = memories[argument.array]
            used.add(memory)
            if value in self._function.written:
                written.add(memory)
            if isinstance(argument, described.TensorMap):
                self._arguments[value] = TensorMap(argument, memory, values)
            else:
                self._arguments[value] = Pointer(memory, uniform(evaluate(argument.offset, values)))
        for memory in used:
            memory.begin_launch(memory in written)
        numbers = tuple((value, x.item()) for value, x in self._arguments.items() if isinstance(x, np.ndarray))
        self._launch.fitting = ops_that_fit(self._function.op, numbers, max(self._launch.grid))

    def run(self) -> int:
        """Returns the number of bank conflicts."""
        launch, budget = self._launch, self._launch.budget
        clusters = math.prod(launch.grid) // launch.geometry.blocks
        size = max(_COHORT_THREADS // launch.geometry.threads, 1)
        conflicts, began = 0, budget.spent
        for first in range(0, clusters, size):
            if first:
                budget.foresee((budget.spent - began) / first * (clusters - first), launch.entry)
            launch.cohorts_left = max((clusters - first) / size, 1)
            conflicts += self._run_together(np.arange(first, min(first + size, clusters)), splits=0)
        return conflicts

    def _run_together(self, clusters: Array, splits: int) -> int:
        cohort = Cohort(self._launch, clusters)
        try:
            Scheduler(cohort, self._function.segments).run(self._registers(cohort))
        except Diverged as divergence:
            cohort.undo()
            cohort.printed.clear()
            alike: dict[Any, list[int]] = {}
            for cluster, behaviour in zip(clusters.tolist(), divergence.behaviour, strict=True):
                alike.setdefault(behaviour.tobytes() if splits < _MAX_SPLITS else cluster, []).append(cluster)
        else:
            return cohort.shared.bank_conflicts
        finally:
            if cohort.printed:
                print("".join(cohort.printed), end="")
            vars(cohort).clear()  # Its parts refer back to it, and are too large to leave to the cycle collector.
        return sum(self._run_together(np.array(some), splits + 1) for some in alike.values())

    def _registers(self, cohort: Cohort) -> Registers:
        registers = dict(self._arguments)
        for buffer, start in self._launch.shared_buffers.items():
            begin = uniform(start)
            registers[buffer] = Pointer(cohort.shared, begin, begin, begin + buffer.type.bytes)
        for buffer in self._launch.private_buffers:
            registers[buffer] = Pointer(PrivateMemory(cohort, buffer.type.bytes))
        return registers
