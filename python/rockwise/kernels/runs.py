"""What neighbouring elements of a tile can share: the index of a gather or a scatter, or a block of random numbers."""

from __future__ import annotations

from collections.abc import Sequence

from rockwise.graph.op import Kind
from rockwise.graph.primitives import GATHER
from rockwise.kernels.scheduling import Schedule, run_along
from rockwise.kernels.spec import ACCUMULATOR, LOAD, Step


def steady_steps(steps: Sequence[Step], schedule: Schedule) -> set[int]:
    """Those that have one value in each of the schedule's vectors."""
    axis, steady = schedule.fast_axis, set[int]()
    for number, step in enumerate(steps):
        if step.op in (LOAD, GATHER):
            is_steady = run_along(schedule.indexing(step.attrs), axis, schedule.vector[axis]) == 0
        else:
            is_steady = step.op is not ACCUMULATOR and step.op.kind is not Kind.SCAN
        if step.op.kind is Kind.REDUCTION:
            steady.update([number] if axis == 1 else [])
        elif is_steady and steady.issuperset(step.inputs):
            steady.add(number)
    return steady


def has_runs(positions: Step, length: int, schedule: Schedule) -> bool:
    """Whether these positions go up by one along the fast axis, in aligned runs of this length."""
    return not schedule.is_general and run_along(schedule.indexing(positions.attrs), schedule.fast_axis, length) == 1
