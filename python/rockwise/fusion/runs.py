"""What neighbouring elements of a tile can share: the index of a gather or a scatter, or a block of random numbers."""

from __future__ import annotations

from collections.abc import Sequence

from rockwise.fusion.scheduling import Schedule, run_along
from rockwise.kernels.philox import WORDS
from rockwise.kernels.segment import Step


def steady_steps(steps: Sequence[Step], schedule: Schedule) -> set[int]:
    """Those that have one value in each of the schedule's vectors."""
    axis, steady = schedule.fast_axis, set[int]()
    for number, step in enumerate(steps):
        if step.operation in ("load", "gather"):
            is_steady = run_along(schedule.indexing(step.detail), axis, schedule.vector[axis]) == 0
        else:
            is_steady = step.operation != "product"
        if step.operation == "reduce":
            steady.update([number] if axis == 1 else [])
        elif is_steady and steady.issuperset(step.inputs):
            steady.add(number)
    return steady


def shares_blocks(positions: Step, schedule: Schedule) -> bool:
    """Whether these positions of random numbers go up by one along the fast axis, in aligned runs of a block."""
    return not schedule.is_general and run_along(schedule.indexing(positions.detail), schedule.fast_axis, WORDS) == 1
