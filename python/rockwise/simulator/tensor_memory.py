"""The tensor memory of one block, and the checks on its use.

The tensor cores that a thread issues to are an agent, whose time reaches others only through a commit. A barrier orders
accesses to tensor memory only between a `before` fence on one side and an `after` fence on the other.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from rockwise.base.errors import SimulationError
from rockwise.simulator.clusters import ActiveThreads, ClusterSet
from rockwise.simulator.lanes import Lanes
from rockwise.simulator.source import ParsedOp
from rockwise.simulator.values import Array

LANES, COLUMNS = 128, 512
_QUARTER = 32  # The lanes that one warp reaches.


@dataclass
class _Load:
    warp: Lanes
    lanes: range
    columns: range
    time: int
    is_waited_for: bool = False
    fenced_at: int = 0  # When the first `before` fence followed its wait.


class TensorMemory:
    def __init__(self, cohort: ClusterSet, block: int, fenced: dict[int, Array]) -> None:
        self._cohort, self._ordering, self._block = cohort, cohort.ordering, block
        self.words = np.zeros((cohort.size, LANES, COLUMNS), np.uint32)
        self.may_allocate, self.is_paired = True, False
        self._allocations: dict[range, ParsedOp] = {}
        self._writer, self._written_at = np.zeros((2, LANES, COLUMNS), np.int32)  # A time of 0 is never.
        self._loads: list[_Load] = []
        self._issuers: dict[int, tuple[int, int]] = {}  # For each agent, its thread and the time of its last product.
        self._fenced = fenced  # What each thread of the cluster knew at its last `after` fence.

    def allocate(self, strand: ActiveThreads, warp: Lanes, count: int) -> int:
        """From the top down, so that a kernel which ignores the address goes wrong."""
        thread = warp.threads[0]
        if count < 32 or count > COLUMNS or count.bit_count() != 1:
            raise strand.fault("misaligned", thread, f"asks for {count} columns, not a power of two from 32 to 512")
        if not self.may_allocate:
            raise strand.fault("deadlock", thread, "allocates tensor memory after its block has given up that right")
        for start in range(COLUMNS - count, -1, -count):
            if not any(_overlap(range(start, start + count), taken) for taken in self._allocations):
                self._allocations[range(start, start + count)] = strand.op
                return start
        raise strand.fault("deadlock", thread, f"waits for {count} columns of tensor memory, which its own block holds")

    def free(self, strand: ActiveThreads, warp: Lanes, address: int, count: int) -> None:
        thread, columns = int(warp.threads[0]), range(address, address + count)
        if columns not in self._allocations:
            problem = f"frees {count} columns of tensor memory at {address:#x}, which are no allocation"
            raise strand.fault("out-of-bounds", thread, problem)
        self.check_unused(strand, thread, columns)
        del self._allocations[columns]
        self._forget_loads(range(LANES), columns)
        self._written_at[:, address : address + count] = 0

    def check_unused(self, strand: ActiveThreads, thread: int, columns: range) -> None:
        self._check_products(strand, thread, "frees", slice(None), columns)
        self._check_loads(strand, thread, "frees", range(LANES), columns)

    def check_departure(self) -> None:
        for columns, op in self._allocations.items():
            problem = f"leaves without freeing the {len(columns)} columns of tensor memory from {op}"
            raise SimulationError("deadlock", f"{self._cohort.name_block(self._block)} {problem}")

    def agent_of(self, thread: int) -> int:
        geometry = self._cohort.geometry
        return geometry.threads + int(geometry.warpgroup_of[thread])

    def last_product_of(self, thread: int) -> int:
        issuer, time = self._issuers.get(self.agent_of(thread), (thread, 0))
        return time if issuer == thread else 0

    def note_product(
        self, strand: ActiveThreads, thread: int, lanes: Array, columns: range, adds: bool, now: int
    ) -> None:
        """A copy counts as one, since it runs in order with the thread's products."""
        agent, place = self.agent_of(thread), (lanes, slice(columns.start, columns.stop))
        if self._issuers.get(agent, (thread,))[0] != thread:
            raise strand.op.unsupported("only one thread of a warpgroup may issue products")
        self._check_bounds(strand, thread, range(lanes[0], lanes[-1] + 1), columns)
        if adds:
            self._check_written(strand, thread, "adds to", lanes, columns)
        self._check_products(strand, thread, "writes", lanes, columns, in_order_with=agent)
        self._check_loads(strand, thread, "writes", range(lanes[0], lanes[-1] + 1), columns)
        self._forget_loads(range(lanes[0], lanes[-1] + 1), columns)
        self._writer[place], self._written_at[place], self._issuers[agent] = agent, now, (thread, now)

    def read_scales(self, strand: ActiveThreads, thread: int, address: int, lines: int, now: int) -> Array:
        """For a product: four bytes for each line. Lines that lie 32 apart share a lane, in every quarter."""
        line, columns = np.arange(lines), range(address, address + -(-lines // _QUARTER))
        self._check_bounds(strand, thread, range(LANES), columns)
        self._check_written(strand, thread, "takes scales from", slice(None), columns)
        self.note_product(strand, thread, np.arange(LANES), columns, False, now)  # They are in use until it ends.
        return self.words[:, line % LANES, address + line // _QUARTER, None].copy().view(np.uint8)

    def note_load(self, strand: ActiveThreads, warp: Lanes, lanes: range, columns: range) -> None:
        thread, rows = int(warp.threads[0]), slice(lanes.start, lanes.stop)
        own = int(self._cohort.geometry.in_block[thread]) % LANES
        if lanes.start < own or lanes.stop > own + _QUARTER:
            problem = f"reaches for lanes {lanes[0]} to {lanes[-1]} of tensor memory, but its warp has lanes {own} to "
            raise strand.fault("out-of-bounds", thread, f"{problem}{own + _QUARTER - 1}")
        self._check_bounds(strand, thread, lanes, columns)
        self._check_written(strand, thread, "reads", rows, columns)
        self._check_products(strand, thread, "reads", rows, columns)
        self._loads.append(_Load(warp, lanes, columns, strand.tick()))

    def wait_for_loads(self, warp: Lanes) -> None:
        for load in self._loads:
            load.is_waited_for |= bool(warp.row[load.warp.threads[0]])

    def fence_before(self, lanes: Lanes, now: int) -> None:
        for load in self._loads:
            if load.is_waited_for and not load.fenced_at and lanes.row[load.warp.threads].all():
                load.fenced_at = now

    def fence_after(self, lanes: Lanes, now: int) -> None:
        for part in lanes.by_wave:
            self._fenced.update(dict.fromkeys(part.threads.tolist(), self._ordering.release(part, now)))

    def _check_bounds(self, strand: ActiveThreads, thread: int, lanes: range, columns: range) -> None:
        if lanes.stop > LANES or not any(columns[0] in x and columns[-1] in x for x in self._allocations):
            place = f"lanes {lanes[0]} to {lanes[-1]} and columns {columns[0]} to {columns[-1]} of tensor memory"
            raise strand.fault("out-of-bounds", thread, f"reaches for {place}, which are not all allocated")

    def _check_written(
        self, strand: ActiveThreads, thread: int, verb: str, lanes: Array | slice, columns: range
    ) -> None:
        if not self._written_at[lanes, columns.start : columns.stop].all():
            raise strand.fault(
                "uninitialized", thread, f"{verb} {_name(columns)}, where nothing has written some lanes"
            )

    def _check_products(
        self,
        strand: ActiveThreads,
        thread: int,
        verb: str,
        lanes: Array | slice,
        columns: range,
        in_order_with: int = 0,
    ) -> None:
        place = lanes, slice(columns.start, columns.stop)
        for agent in self._issuers.keys() - {in_order_with}:
            if time := int(self._written_at[place][self._writer[place] == agent].max(initial=0)):
                if not self._ordering.precedes(agent, time, np.array([thread])).all():
                    why = "no wait for its commit comes first"
                elif self._known_at_fence(thread)[agent] < time:
                    why = "no tcgen05.fence follows the wait"
                else:
                    continue
                earlier = f"the product in {self._cohort.timeline.op_at(time)}"
                raise strand.fault("race", thread, f"{verb} {_name(columns)} during {earlier}: {why}")

    def _check_loads(self, strand: ActiveThreads, thread: int, verb: str, lanes: range, columns: range) -> None:
        for load in (x for x in self._loads if _overlap(x.lanes, lanes) and _overlap(x.columns, columns)):
            if why := self._why_unordered(load, thread):
                reader = self._cohort.name_agent(load.warp.threads[0])
                earlier = f"the load by {reader} in {self._cohort.timeline.op_at(load.time)}"
                raise strand.fault("race", thread, f"{verb} {_name(columns)} during {earlier}: {why}")

    def _forget_loads(self, lanes: range, columns: range) -> None:
        def is_covered(load: _Load) -> bool:
            return _overlap(load.lanes, lanes) and load.columns[0] in columns and load.columns[-1] in columns

        self._loads = [load for load in self._loads if not is_covered(load)]

    def _why_unordered(self, load: _Load, thread: int) -> str:
        readers = load.warp.threads
        if not self._ordering.precedes(readers, load.time, np.full_like(readers, thread)).all():
            return "no barrier orders them"
        if not load.is_waited_for:
            return "no wait for it comes first"
        if (
            not load.fenced_at
            or not self._ordering.precedes(readers, load.fenced_at, np.full_like(readers, thread)).all()
        ):
            return "no tcgen05.fence lies between its wait and the barrier"
        if (self._known_at_fence(thread)[readers] < load.fenced_at).any():
            return "no tcgen05.fence follows the barrier"
        return ""

    def _known_at_fence(self, thread: int) -> Array:
        return self._fenced[thread] if thread in self._fenced else self._ordering.blank()


def _overlap(first: range, second: range) -> bool:
    return first.start < second.stop and second.start < first.stop


def _name(columns: range) -> str:
    return f"columns {columns[0]} to {columns[-1]} of tensor memory"
