"""A *strand* is those threads that are at the same place in the code, and a *segment* is a piece of that code."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from rockwise.base.errors import SimulationError
from rockwise.simulator.cohort import Cohort
from rockwise.simulator.lanes import Lanes
from rockwise.simulator.source import ParsedOp, Value
from rockwise.simulator.values import Array, blend, spread

Registers: TypeAlias = dict[Value, Any]
Action: TypeAlias = Callable[["Strand", Registers], None]


@dataclass(frozen=True)
class Wait:
    """Both functions take the strand and the op's operands."""

    holds: Callable[..., Array]  # A mask of the threads that may not go on yet.
    explain: Callable[..., str]  # What they wait for.


@dataclass(eq=False)
class Segment:
    number: int
    actions: list[Action] = field(default_factory=list)
    converges: str = ""  # "wave" or "warpgroup", if it starts with an op that they execute as one.
    wait: Wait | None = None  # What threads wait for before they enter.
    op: ParsedOp | None = None  # The op that converges or waits.
    condition: Value | None = None
    following: Segment | None = None  # None ends the thread.
    otherwise: Segment | None = None  # For threads whose condition is false.
    fixed_work: float = 5
    lane_work: float = 0


class Strand:
    op: ParsedOp  # The one being executed.

    def __init__(self, cohort: Cohort, segment: Segment, lanes: Lanes, registers: Registers) -> None:
        self.cohort, self.segment, self.lanes, self.registers = cohort, segment, lanes, registers
        self.work = 0.0
        self.held_at = -1  # The cohort's progress when the strand was last found unable to go on.
        self._loops: dict[ParsedOp, tuple[float, float, int]] = {}  # Work at entry, trips, and trips made.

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

    def enter_loop(self, op: ParsedOp, trips: Array, synchronises: bool) -> None:
        if trips.size > 1:
            trips = np.where(self.lanes.mask & (trips > 0), trips, 0)
            if synchronises:  # The cohort would have to split after the shortest loop, so do it now.
                self.lanes.common(trips)
        self._loops[op] = self.work, float(trips.max()), 0

    def repeat_loop(self, op: ParsedOp, enclosing: Sequence[ParsedOp]) -> None:
        """`enclosing` are the loops of which every trip runs this one."""
        began, trips, made = self._loops[op]
        self._loops[op] = began, trips, made + 1
        if made in (1, 16, 256):
            runs = math.prod(self._loops[outer][1] - self._loops[outer][2] for outer in enclosing)
            self.cohort.launch.foresee((self.work - began) / (made + 1) * (trips * runs - made - 1))

    def enter_while(self, op: ParsedOp) -> None:
        self._loops[op] = self.work, math.inf, 0

    def repeat_while(self, op: ParsedOp) -> None:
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
