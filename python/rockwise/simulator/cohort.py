"""Runs clusters in step.

A *cohort* is some clusters that do the same things to shared memory and barriers, though on different data. One
NumPy operation serves them all, and one check. If they turn out to differ, the cohort is undone and split.

A *strand* is those threads that are at the same place in the program. A branch may split one, and strands that meet
merge. No strand has to wait for another to rejoin it, so producers and consumers run side by side.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rockwise.base.errors import SimulationError
from rockwise.simulator.atomics import Handovers
from rockwise.simulator.barriers import MAX_MBARRIERS, Barriers, CommitGroups
from rockwise.simulator.lanes import Geometry, Lanes
from rockwise.simulator.ordering import Ordering
from rockwise.simulator.shared_memory import SharedMemory
from rockwise.simulator.source import Op
from rockwise.simulator.values import Array, blend, spread
from rockwise.simulator.work import LANES_PER_UNIT

if TYPE_CHECKING:
    from rockwise.simulator.launch import RunningLaunch
    from rockwise.simulator.program import Registers, Segment


class Strand:
    op: Op  # The one being executed.

    def __init__(self, cohort: Cohort, segment: Segment, lanes: Lanes, registers: Registers) -> None:
        self.cohort, self.segment, self.lanes, self.registers = cohort, segment, lanes, registers
        self.work = 0.0
        self.held_at = -1  # The cohort's progress when the strand was last found unable to go on.
        self._loops: dict[Op, tuple[float, float, int]] = {}  # Work at entry, trips, and trips made.

    def split_off(self, lanes: Lanes) -> Strand:
        other = Strand(self.cohort, self.segment, lanes, self.registers.copy())
        other.work, other._loops = self.work, self._loops.copy()
        self.lanes = self.lanes.where(~lanes.mask)
        return other

    def absorb(self, other: Strand) -> None:
        mine, theirs = self.registers, other.registers
        for key in [key for key, value in theirs.items() if mine.get(key, value) is not value]:
            mine[key] = blend(other.lanes.mask, theirs[key], mine[key])
        self.lanes = self.cohort.geometry.lanes(self.lanes.mask | other.lanes.mask)
        self.work, self.held_at = max(self.work, other.work), -1

    def enter_loop(self, op: Op, trips: Array, synchronises: bool) -> None:
        if trips.size > 1:
            trips = np.where(self.lanes.mask & (trips > 0), trips, 0)
            if synchronises:  # The cohort would have to split after the shortest loop, so do it now.
                self.lanes.common(trips)
        self._loops[op] = self.work, float(trips.max()), 0

    def repeat_loop(self, op: Op, enclosing: Sequence[Op]) -> None:
        """`enclosing` are the loops of which every trip runs this one."""
        began, trips, made = self._loops[op]
        self._loops[op] = began, trips, made + 1
        if made in (1, 16, 256):
            runs = math.prod(self._loops[outer][1] - self._loops[outer][2] for outer in enclosing)
            self.cohort.foresee((self.work - began) / (made + 1) * (trips * runs - made - 1))

    def enter_while(self, op: Op) -> None:
        self._loops[op] = self.work, math.inf, 0

    def repeat_while(self, op: Op) -> None:
        self.cohort.launch.budget.check_while(self.work - self._loops[op][0], op)

    def tick(self) -> int:
        return self.cohort.timeline.tick(self.op)

    def fault(self, kind: str, thread: int, problem: str) -> SimulationError:
        """An error of a thread that does the same in every cluster of the cohort."""
        return self.fault_of(kind, self.cohort.thread_ids[0, thread], problem)

    def fault_of(self, kind: str, thread_id: int, problem: str) -> SimulationError:
        return SimulationError(kind, f"in {self.op}, {self.cohort.name_thread(thread_id)} {problem}")

    def check(self, kind: str, bad: Array, problem: str, *details: Array) -> None:
        """Raises for the first active lane that is bad. Its details fill the braces of `problem`."""
        if bad.any() and (bad := bad & self.lanes.mask).any():
            ids = self.cohort.thread_ids
            thread_id, *found = (np.broadcast_to(x, ids.shape)[spread(bad, *ids.shape)][0] for x in (ids, *details))
            raise self.fault_of(kind, thread_id, problem.format(*found))


class Cohort:
    launch: RunningLaunch
    geometry: Geometry

    def __init__(self, launch: RunningLaunch, clusters: Array) -> None:
        self.launch, self.clusters, self.size = launch, clusters, len(clusters)
        self.geometry = geometry = launch.geometry
        self.timeline = launch.timeline
        self.thread_ids = clusters[:, None] * geometry.threads + np.arange(geometry.threads)
        on_amd = launch.arch.vendor == "amd"
        self.ordering = Ordering(
            geometry, 0 if on_amd else geometry.warpgroups + MAX_MBARRIERS * geometry.blocks, on_amd
        )
        self.shared = SharedMemory(self, launch.shared_bytes)
        self.barriers = Barriers(self)
        self.handovers = Handovers(self)
        self.copies, self.bulk_reads, self.bulk_writes = (CommitGroups(geometry.threads) for _ in range(3))
        self.tensor_cores: dict[int, Any] = {}  # By warpgroup.
        self.bank_conflicts = 0
        self.has_marks = False  # Whether any result has been undefined.
        self.printed: list[str] = []
        self._undo: list[tuple[Callable[..., Any], tuple[Any, ...]]] = []
        self._strands: list[Strand] = []
        self._progress = 0
        self._lane_cost = self.thread_ids.size / LANES_PER_UNIT

    def run(self, first: Segment, registers: Registers) -> None:
        self._strands = [Strand(self, first, self.geometry.everyone, registers)]
        while self._strands:
            strand = next((x for x in self._strands if self._may_go_on(x)), None) or self._last_resort()
            self._strands.remove(strand)
            self._advance(strand)
        for store in self.bulk_reads.unfinished:
            thread = self.name_agent(store.threads[store.remaining][0])
            raise SimulationError("deadlock", f"{thread} leaves with no wait for {store.op}, which reads its memory")
        self.barriers.check_departures()

    def _advance(self, strand: Strand) -> None:
        """Runs a strand until it ends, splits, has to wait, or may have met or overtaken another."""
        budget, registers = self.launch.budget, strand.registers
        rivals = [x.segment.number for x in self._strands if x.segment.number > strand.segment.number]
        horizon = min(rivals, default=len(self.launch.program.segments))
        while True:
            segment = strand.segment
            for step in segment.steps:
                step(strand, registers)
            work = segment.fixed_work + segment.lane_work * self._lane_cost
            strand.work += work
            budget.spent += work
            self._progress += 1
            following = segment.following
            if segment.condition is not None:
                assert segment.otherwise is not None
                condition = registers[segment.condition]
                if condition.size == 1:
                    following = following if condition.item() else segment.otherwise
                elif not np.count_nonzero(taking := strand.lanes.mask & condition):
                    following = segment.otherwise
                elif np.count_nonzero(rest := strand.lanes.mask ^ taking):
                    self._enqueue(strand.split_off(self.geometry.lanes(rest)), segment.otherwise)
                    horizon = min(horizon, segment.otherwise.number)
            if following is None:
                return
            strand.segment = following
            if following.number <= segment.number:
                self.foresee(0)
            if following.number >= horizon or self._is_occupied(following) or not self._may_go_on(strand):
                return self._enqueue(strand, following)

    def _is_occupied(self, segment: Segment) -> bool:
        return any(strand.segment is segment for strand in self._strands)

    def _enqueue(self, strand: Strand, segment: Segment) -> None:
        strand.segment = segment
        for other in self._strands:
            if other.segment is segment:
                return other.absorb(strand)
        self._strands.append(strand)
        self._strands.sort(key=lambda strand: strand.segment.number)

    def _may_go_on(self, strand: Strand) -> bool:
        segment = strand.segment
        if segment.wait is not None:
            if strand.held_at == self._progress or self._held(strand).count:
                strand.held_at = self._progress
                return False
        elif segment.converges:
            return strand.lanes.has_whole_waves if segment.converges == "wave" else strand.lanes.has_whole_warpgroups
        return True

    def _held(self, strand: Strand) -> Lanes:
        assert strand.segment.wait is not None and strand.segment.op is not None
        strand.op = strand.segment.op
        return strand.lanes.where(strand.segment.wait.holds(strand, *[strand.registers[x] for x in strand.op.operands]))

    def _last_resort(self) -> Strand:
        """When no strand can go on as a whole: part of one, or else one whose missing lanes will never come."""
        for strand in self._strands:
            if strand.segment.wait is not None and (held := self._held(strand)).count < strand.lanes.count:
                self._strands.append(strand.split_off(held))
                self._strands.sort(key=lambda strand: strand.segment.number)
                return strand
        for strand in self._strands:
            if strand.segment.wait is None:
                return strand
        raise SimulationError("deadlock", "no thread can go on: " + "; ".join(map(self._explain, self._strands)))

    def _explain(self, strand: Strand) -> str:
        assert strand.segment.wait is not None
        reason = strand.segment.wait.explain(strand, *[strand.registers[x] for x in strand.op.operands])
        others = f" and {strand.lanes.count - 1} more wait" if strand.lanes.count > 1 else " waits"
        return f"{self.name_agent(strand.lanes.threads[0])}{others} in {strand.op} for {reason}"

    def foresee(self, more_work: float) -> None:
        self.launch.budget.foresee(more_work * self.launch.cohorts_left, self.launch.entry)

    def active(self, lanes: Lanes, value: Array) -> Array:
        """A scalar value as a flat array, with an item for each active lane of each cluster."""
        value = spread(value, self.size, self.geometry.threads)
        if lanes.is_all:
            return value.reshape(-1)
        return value.take(lanes.threads, axis=1).reshape(-1) if len(lanes.mask) == 1 else value[lanes.mask]

    def scatter(self, lanes: Lanes, items: Array) -> Array:
        """The reverse of `active`. Opaque items get an axis of their own, to be viewed as bytes."""
        if lanes.is_all:
            value = items.reshape(self.thread_ids.shape)
        else:
            value = np.zeros(self.thread_ids.shape, items.dtype)
            value[spread(lanes.mask, *value.shape)] = items
        return value[..., None] if items.dtype.type is np.void else value

    def on_undo(self, function: Callable[..., Any], *arguments: Any) -> None:
        if self.size > 1:
            self._undo.append((function, arguments))

    def will_change(self, array: Array, index: Any) -> None:
        if self.size > 1:
            self._undo.append((array.__setitem__, (index, array[index])))

    def undo(self) -> None:
        """Takes back all that the cohort has done to global memory."""
        for function, arguments in reversed(self._undo):
            function(*arguments)

    def name_thread(self, thread_id: int) -> str:
        block, thread = divmod(int(thread_id), self.geometry.block_stride)
        return f"thread {thread} of {self.launch.name_block(block)}"

    def name_block(self, rank: int) -> str:
        return self.launch.name_block(int(self.clusters[0]) * self.geometry.blocks + rank)

    def name_agent(self, agent: int) -> str:
        geometry = self.geometry
        if agent < geometry.threads:
            return self.name_thread(self.thread_ids[0, agent])
        if agent < geometry.threads + geometry.warpgroups:
            rank, warpgroup = divmod(agent - geometry.threads, geometry.warpgroups // geometry.blocks)
            return f"warpgroup {warpgroup} of {self.name_block(rank)}"
        return self.barriers.name_engine(agent)
