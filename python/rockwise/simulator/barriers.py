"""The things that threads wait for: barriers, mbarriers, and groups of asynchronous copies."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rockwise.base.errors import SimulationError
from rockwise.simulator.clusters import MAX_MBARRIERS, ActiveThreads, ClusterSet
from rockwise.simulator.footprints import Footprint
from rockwise.simulator.lanes import Lanes
from rockwise.simulator.source import ParsedOp
from rockwise.simulator.values import Array

_MAX_COUNT = (1 << 20) - 1


@dataclass
class _Meeting:
    """A barrier that some threads have reached."""

    expected: int
    clock: Array
    arrived: int = 0
    waiting: list[Lanes] = field(default_factory=list)


class MBarrier:
    def __init__(self, engine: int, count: int, creator: tuple[int, int], blank: Array) -> None:
        self.engine = engine  # The agent of the copies that it counts.
        self.creator = creator  # Thread and time.
        self.count = self.pending = count
        self.bytes = self.phase = 0
        self.clock = blank  # Of all arrivals so far.
        self.completed = self.completed_before = blank  # The same at the ends of the last two phases.
        self.informed: set[Lanes] = set()  # Those that are known to come after the creator.

    def advance(self, arrivals: int, expected_bytes: int) -> None:
        self.pending -= arrivals
        self.bytes += expected_bytes
        if self.pending == 0 and self.bytes == 0:
            self.phase, self.pending = self.phase + 1, self.count
            self.completed_before, self.completed = self.completed, self.clock

    def __str__(self) -> str:
        return f"in phase {self.phase}, which lacks {self.pending} of {self.count} arrivals and {self.bytes} bytes"


class Barriers:
    def __init__(self, cohort: ClusterSet) -> None:
        self._cohort, self._ordering, self._geometry = cohort, cohort.ordering, cohort.geometry
        self.held = np.zeros(self._geometry.threads, bool)  # Those that wait at a barrier of their block.
        self._meetings: dict[tuple[int, int], _Meeting] = {}  # By block and barrier id.
        self._mbarriers: dict[int, MBarrier] = {}  # By address.
        self._cluster_arrivals = np.zeros(self._geometry.threads, int)
        self._cluster_clocks: dict[int, Array] = {}  # By round.
        self._fenced: dict[Lanes, Array] = {}  # The clock of the latest release fence that these threads passed.
        self._visitors = np.zeros((self._geometry.blocks, self._ordering.nobody), np.int32)

    def arrive(self, strand: ActiveThreads, lanes: Lanes, block: int, name: int, expected: int, waits: bool) -> bool:
        """Threads of one block reach one of its barriers. Tells whether the whole cluster has now met there."""
        clock = self._ordering.release(lanes, strand.tick())
        meeting = self._meetings.setdefault((block, name), _Meeting(expected, clock))
        meeting.clock = np.maximum(meeting.clock, clock)
        meeting.arrived += lanes.count
        if meeting.expected != expected or meeting.arrived > expected:
            problem = f"reaches barrier {name}, which waits for {meeting.expected} threads"
            problem += f", as one of {meeting.arrived}" if meeting.expected == expected else f", expecting {expected}"
            raise strand.fault("deadlock", lanes.threads[-1], problem)
        if waits:
            meeting.waiting.append(lanes)
            self.held |= lanes.row
        if meeting.arrived < expected:
            return False
        del self._meetings[block, name]
        for waiting in meeting.waiting:
            self._ordering.acquire(waiting, meeting.clock)
            self.held[waiting.threads] = False
        return sum(waiting.count for waiting in meeting.waiting) == self._geometry.everyone.count

    def fence_for_cluster(self, strand: ActiveThreads) -> None:
        if self._geometry.blocks > 1:
            self._fenced[strand.lanes] = self._ordering.release(strand.lanes, strand.tick())

    def arrive_in_cluster(self, strand: ActiveThreads, is_relaxed: bool) -> None:
        """A relaxed arrival releases only what came before a fence."""
        for (_, turn), lanes in strand.lanes.group_by(self._cluster_arrivals[None]):
            if is_relaxed and self._geometry.blocks > 1:
                fenced = [clock for some, clock in self._fenced.items() if some.row[lanes.threads].any()]
                clock = np.maximum.reduce([self._ordering.blank(), *fenced])
            else:
                clock = self._ordering.release(lanes, strand.tick())
            self._cluster_clocks[turn] = np.maximum(self._cluster_clocks.get(turn, 0), clock)
            self._cluster_clocks.pop(turn - 2, None)
        self._cluster_arrivals[strand.lanes.threads] += 1

    def has_met_cluster(self, thread: int) -> bool:
        return bool(self._cluster_arrivals[thread])

    def held_by_cluster(self) -> Array:
        arrivals = self._cluster_arrivals
        return (arrivals > arrivals[self._geometry.exists].min()) | (arrivals == 0)

    def leave_cluster_barrier(self, strand: ActiveThreads) -> None:
        for (_, turns), lanes in strand.lanes.group_by(self._cluster_arrivals[None]):
            self._ordering.acquire(lanes, self._cluster_clocks[turns - 1])

    def create(self, strand: ActiveThreads, thread: int, address: int, count: int) -> None:
        if not 1 <= count <= _MAX_COUNT:
            raise strand.fault("deadlock", thread, f"gives an mbarrier the count {count}, outside 1 to {_MAX_COUNT}")
        geometry = self._geometry
        if address in self._mbarriers:
            engine = self._mbarriers[address].engine
        elif len(self._mbarriers) < MAX_MBARRIERS * geometry.blocks:
            engine = geometry.threads + geometry.warpgroups + len(self._mbarriers)
            self._cohort.engine_names[engine] = f"a copy counted by {self.name(address)}"
        else:
            raise strand.op.unsupported(f"it follows at most {MAX_MBARRIERS} mbarriers in a block")
        self._mbarriers[address] = MBarrier(engine, count, (thread, strand.tick()), self._ordering.blank())

    def find(self, strand: ActiveThreads, lanes: Lanes, address: int) -> MBarrier:
        """The mbarrier at an address, which these threads must know to have been set up."""
        barrier = self._mbarriers.get(address)
        if barrier is not None and lanes in barrier.informed:
            return barrier
        if barrier is None:
            problem = f"uses {self.name(address)} before any mbarrier.init of it"
            raise strand.fault("uninitialized", lanes.threads[0], problem)
        creator, time = barrier.creator
        if not (ordered := self._ordering.precedes(creator, time, lanes.threads)).all():
            setup = f"{self._cohort.name_agent(creator)} sets it up in {self._cohort.timeline.op_at(time)}"
            problem = f"uses {self.name(address)} while {setup}: no barrier orders them"
            raise strand.fault("race", lanes.threads[ordered.argmin()], problem)
        barrier.informed.add(lanes)
        return barrier

    def signal(self, strand: ActiveThreads, lanes: Lanes, address: int, arrivals: int, expected_bytes: int) -> None:
        """Each of the threads arrives `arrivals` times, and announces so many bytes."""
        barrier, now = self.find(strand, lanes, address), strand.tick()
        if arrivals * lanes.count > barrier.pending:
            problem = f"arrives once too often on {self.name(address)}, {barrier}"
            raise strand.fault("race", lanes.threads[-1], problem)
        if arrivals:
            barrier.clock = np.maximum(barrier.clock, self._ordering.release(lanes, now))
        self.visit(address // self._cohort.launch.shared_stride, lanes.threads, now)
        barrier.advance(arrivals * lanes.count, expected_bytes * lanes.count)

    def deliver(self, barrier: MBarrier, block: int, copied_bytes: int, now: int) -> None:
        barrier.clock = barrier.clock.copy()
        barrier.clock[barrier.engine] = now
        self.visit(block, barrier.engine, now)
        barrier.advance(0, -copied_bytes)

    def pass_phase(self, strand: ActiveThreads, lanes: Lanes, address: int) -> None:
        barrier = self._mbarriers[address]
        # A parity names every second phase. Unless the threads know that the one before is over, they may pass early.
        if barrier.phase > 1 and (barrier.completed_before > self._ordering.release(lanes, strand.tick())).any():
            problem = (
                f"waits for phase {barrier.phase - 1} of {self.name(address)}, but nothing orders it after phase "
                f"{barrier.phase - 2}, during which the wait would pass at once"
            )
            raise strand.fault("race", lanes.threads[0], problem)
        self._ordering.acquire(lanes, barrier.completed)

    def check_untouched(self, strand: ActiveThreads, write: Footprint) -> None:
        for address in self._mbarriers:
            if write.low < address + 8 and address < write.high:
                starts = write.units * write.unit
                if (hit := ((starts < address + 8) & (address < starts + write.unit)).any(axis=1)).any():
                    raise strand.fault("race", write.threads[hit.argmax(), 0], f"writes over {self.name(address)}")

    def visit(self, block: int, agents: Any, now: int) -> None:
        """Notes that the block must not leave before it knows of this."""
        self._visitors[block, agents] = now

    def check_departures(self) -> None:
        cohort = self._cohort
        for block, lanes in self._geometry.everyone.by_block:
            visitors = self._visitors[block]
            if visitors.any() and (late := visitors > self._ordering.release(lanes, 1 << 30)[: len(visitors)]).any():
                agent = int(late.argmax())
                visit = (
                    f"{cohort.name_agent(agent)} reaches its shared memory in {cohort.timeline.op_at(visitors[agent])}"
                )
                raise SimulationError("deadlock", f"{cohort.name_block(block)} may leave before {visit}")

    def name(self, address: int) -> str:
        block, offset = divmod(address, self._cohort.launch.shared_stride)
        return f"the mbarrier at byte {offset}" + (f" of rank {block}" if self._geometry.blocks > 1 else "")


@dataclass
class Unfinished:
    op: ParsedOp
    threads: Array
    groups: Array  # For each thread, how many groups it had committed before.
    finish: Callable[[Array], None]  # Takes a mask over `threads`.
    remaining: Array


class CommitGroups:
    """Asynchronous work that each thread gathers into groups, and waits for in order."""

    def __init__(self, threads: int) -> None:
        self._committed = np.zeros(threads, int)
        self.unfinished: list[Unfinished] = []

    def begin(self, op: ParsedOp, threads: Array, finish: Callable[[Array], None]) -> None:
        self.unfinished.append(Unfinished(op, threads, self._committed[threads], finish, np.ones(len(threads), bool)))

    def commit(self, lanes: Lanes) -> None:
        self._committed += lanes.row

    def wait(self, lanes: Lanes, groups_left: int) -> None:
        limit = np.where(lanes.row, self._committed - groups_left, 0)
        kept = []
        for work in self.unfinished:
            if (done := work.remaining & (work.groups < limit[work.threads])).any():
                work.finish(done)
                work.remaining = work.remaining & ~done
                if not work.remaining.any():
                    continue
            kept.append(work)
        self.unfinished = kept
