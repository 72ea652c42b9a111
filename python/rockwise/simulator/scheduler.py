"""Runs the strands of a cohort.

A branch may split a strand, and strands that meet merge. No strand has to wait for another to rejoin it, so producers
and consumers run side by side.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rockwise.base.errors import SimulationError
from rockwise.simulator.cohort import Cohort
from rockwise.simulator.lanes import Lanes
from rockwise.simulator.strand import Registers, Segment, Strand
from rockwise.simulator.work import LANES_PER_UNIT


class Scheduler:
    def __init__(self, cohort: Cohort, segments: Sequence[Segment]) -> None:
        self._cohort, self._segments = cohort, segments
        self._strands: list[Strand] = []
        self._progress = 0
        self._lane_cost = cohort.thread_ids.size / LANES_PER_UNIT

    def run(self, registers: Registers) -> None:
        self._strands = [Strand(self._cohort, self._segments[0], self._cohort.geometry.everyone, registers)]
        while self._strands:
            strand = next((x for x in self._strands if self._may_go_on(x)), None) or self._last_resort()
            self._strands.remove(strand)
            self._advance(strand)
        self._cohort.check_departures()

    def _advance(self, strand: Strand) -> None:
        """Runs a strand until it ends, splits, has to wait, or may have met or overtaken another."""
        budget, registers = self._cohort.launch.budget, strand.registers
        rivals = [x.segment.number for x in self._strands if x.segment.number > strand.segment.number]
        horizon = min(rivals, default=len(self._segments))
        while True:
            segment = strand.segment
            for action in segment.actions:
                action(strand, registers)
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
                    self._enqueue(strand.split_off(self._cohort.geometry.lanes(rest)), segment.otherwise)
                    horizon = min(horizon, segment.otherwise.number)
            if following is None:
                return
            strand.segment = following
            if following.number <= segment.number:
                self._cohort.launch.foresee(0)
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
        return f"{self._cohort.name_agent(strand.lanes.threads[0])}{others} in {strand.op} for {reason}"
