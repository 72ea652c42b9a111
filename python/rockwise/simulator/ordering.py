"""Happens-before inside a cluster, by vector clocks.

An *agent* is a thread, or an engine that works behind the threads' backs: the tensor cores of a warpgroup, or the
copies that one mbarrier counts. Every access is stamped with its agent and the time. A *clock* says, for each
agent, up to what time its accesses are known to be over. It has a second half for what has also passed a fence:
the proxy fence on NVIDIA, and on AMD a fence that covers global memory, which an LDS barrier does not.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from rockwise.simulator.lanes import Geometry, Lanes
from rockwise.simulator.source import ParsedOp
from rockwise.simulator.values import Array

UNFINISHED = 1 << 30  # Added to the time of an access that no wait has covered yet, so that no clock reaches it.
_ATOMICS = ("memref.atomic_rmw", "llvm.atomicrmw", "llvm.cmpxchg")


class Timeline:
    """Gives out times, and remembers which op took each."""

    def __init__(self) -> None:
        self._ops: list[Any] = [None]

    def tick(self, op: ParsedOp) -> int:
        self._ops.append(op)
        return len(self._ops) - 1

    def op_at(self, time: int) -> ParsedOp:
        return self._ops[time % UNFINISHED]

    def is_atomic(self, times: Array) -> Array:
        distinct, inverse = np.unique(times, return_inverse=True)
        ops = [self.op_at(time) for time in distinct.tolist()]
        return np.array([op is not None and op.name in _ATOMICS for op in ops])[inverse].reshape(times.shape)


class Ordering:
    def __init__(self, geometry: Geometry, engines: int, lockstep: bool) -> None:
        self._geometry, self.lockstep = geometry, lockstep
        self.nobody = geometry.threads + engines  # The agent of what was never written.
        self._half = self.nobody + 1
        self._waves = np.zeros((geometry.threads // geometry.wave_size, 2 * self._half), np.int32)
        self._row_of = geometry.wave_of * 2 * self._half
        self._lanes: dict[Lanes, Array] = {}  # What some lanes know and the rest of their wave does not.
        self._fenced_at = np.zeros(geometry.threads, np.int32)

    def blank(self) -> Array:
        return np.zeros(2 * self._half, np.int32)

    def release(self, lanes: Lanes, now: int) -> Array:
        """A clock of all that these threads have done or know of."""
        lanes = lanes.widened if self.lockstep else lanes
        clock = self._known_to(lanes)
        clock[lanes.threads] = now
        fenced = clock[self._half :]
        fenced[lanes.threads] = np.maximum(fenced[lanes.threads], self._fenced_at[lanes.threads])
        return clock

    def _known_to(self, lanes: Lanes) -> Array:
        clock = self._waves[lanes.waves].max(axis=0)
        for some, extra in self._lanes.items():
            if some is lanes or some.row[lanes.threads].any():
                np.maximum(clock, extra, out=clock)
        return clock

    def known_to_all(self, lanes: Lanes, fenced: bool = False) -> Array:
        """A clock of what every one of these threads knows. It may leave some of that out."""
        clock = self._waves[lanes.waves].min(axis=0)
        clock = np.maximum(clock, self._lanes[lanes]) if lanes in self._lanes else clock
        return clock[self._half :] if fenced else clock

    def acquire(self, lanes: Lanes, clock: Array) -> None:
        if self.lockstep or lanes.has_whole_waves:
            self._waves[lanes.waves] = np.maximum(self._waves[lanes.waves], clock)
        else:
            self._lanes[lanes] = np.maximum(self._lanes.get(lanes, 0), clock)

    def observe(self, lanes: Lanes, engine: int, time: int) -> None:
        """Whole waves learn that an engine has finished what it began up to `time`."""
        self._waves[lanes.waves, engine] = time

    def observed(self, threads: Array, engines: Array) -> Array:
        return self._waves[self._geometry.wave_of[threads], engines]

    def sync_waves(self, lanes: Lanes, now: int) -> None:
        """The lanes that are in the same wave meet."""
        if not lanes.has_whole_waves:
            for part in lanes.by_wave:
                self.acquire(part, self.release(part, now))
            return
        for some, extra in list(self._lanes.items()):
            if (meeting := some.where(lanes.mask)).count:
                self.acquire(meeting.widened, extra)
                if meeting.count == some.count:
                    del self._lanes[some]
        own = self._row_of[lanes.threads] + lanes.threads
        flat = self._waves.reshape(-1)
        flat[own] = now
        flat[own + self._half] = np.maximum(flat[own + self._half], self._fenced_at[lanes.threads])

    def fence(self, lanes: Lanes, now: int) -> None:
        """All that these threads have done or know of has now passed a fence."""
        lanes = lanes.widened if self.lockstep else lanes
        self._fenced_at[lanes.threads] = now
        if lanes.has_whole_waves:
            self._waves[lanes.waves, self._half :] = self._waves[lanes.waves, : self._half]
            for some, extra in self._lanes.items():
                if lanes.row[some.threads].all():
                    extra[self._half :] = extra[: self._half]
            return
        for part in lanes.by_wave:
            self.acquire(part, np.tile(self._known_to(part)[: self._half], 2))

    def precedes(self, agent: Any, time: Any, thread: Any, fenced: bool = False) -> Array:
        """Whether each access (agent, time) happens before what `thread` does now. The arguments broadcast."""
        column = agent + self._half * (agent < self._geometry.threads) if fenced else agent
        known = self._waves.take(self._row_of[thread] + column) >= time
        if np.count_nonzero(known) == known.size:
            return known
        own_limit = self._fenced_at[thread] if fenced and not self.lockstep else UNFINISHED
        # Even in lockstep a lane is ordered only with itself, since LLVM moves accesses to different addresses.
        known |= (agent == thread) & (time <= own_limit)
        for some, extra in self._lanes.items():
            if known.all():
                break
            if np.count_nonzero(is_among := some.row[thread]):
                known |= is_among & (extra[column] >= time)
        return known

    def global_part(self, clock: Array) -> Array:
        """The part of a clock that speaks for global memory."""
        return clock[self._half :] if self.lockstep else clock[: self._half]
