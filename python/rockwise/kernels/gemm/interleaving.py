"""Splits a prologue whose neighbouring elements come from one word, as unpacked weights do.

Seen one element at a time, such a prologue reads each word several times, in loads that are no vectors, and masks the
parts of a `stack`. So it is written out once for each place in a word. The copies share their loads, which are then
contiguous, and each knows which part of the join it lies in.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rockwise.graph.primitives import GATHER
from rockwise.kernels.dataflow import Dataflow, MemoryAccess
from rockwise.kernels.spec import IS_POSITION, LOAD, Step
from rockwise.layout.strided import StridedMap, SubAxis, compose
from rockwise.ops.pointwise import WHERE

_COUNTS = (8, 4, 2)


class Interleaved(NamedTuple):
    """The results take turns along the last axis of the operand. The arrangement is that of one of them."""

    dataflow: Dataflow
    results: tuple[int, ...]
    arrangement: StridedMap


def interleaved(dataflow: Dataflow, result: int, arrangement: StridedMap) -> Interleaved:
    if (count := _elements_in_a_word(dataflow, arrangement)) == 1:
        return Interleaved(dataflow, (result,), arrangement)
    steps: dict[Step, int] = {}
    length = dataflow.length // count
    places = [StridedMap.flat([SubAxis(length, count)], place) for place in range(count)]
    results = tuple(_add_copy(steps, dataflow.steps, result, place) for place in places)
    *others, (*outer, inner) = arrangement.axes
    axes = [[x._replace(stride=x.stride // count) for x in axis] for axis in (*others, outer)]
    axes[-1].append(inner._replace(size=inner.size // count))
    return Interleaved(dataflow._replace(length=length, steps=tuple(steps)), results, StridedMap.of(axes))


def _elements_in_a_word(dataflow: Dataflow, arrangement: StridedMap) -> int:
    """How many neighbours read one element of an array that is contiguous from there on."""
    if not (columns := arrangement.axes[-1]) or columns[-1].stride != 1:
        return 1
    counts = [1]
    for access in dataflow.reads:
        *outer, inner = compose((arrangement,), *access.indexing)[0].axes[-1] or columns
        is_repeated = access.buffer and not access.lookup and outer and (outer[-1].stride, inner.stride) == (1, 0)
        if is_repeated and type(inner.size) is int and inner.size in _COUNTS and columns[-1].split(inner.size):
            counts.append(inner.size)
    return max(counts)


def _add_copy(steps: dict[Step, int], originals: Sequence[Step], result: int, place: StridedMap) -> int:
    """Adds those steps that the result needs at these positions, and gives the number of its copy."""
    moved = [x._replace(attrs=_at(x.attrs, place)) if x.op in (LOAD, GATHER) else x for x in originals]
    chosen = [_chosen_input(step, moved) for step in moved]
    needed = {result}
    for number in reversed(range(len(moved))):
        if number in needed:
            needed.update(moved[number].inputs if (only := chosen[number]) is None else [only])
    copies: dict[int, int] = {}
    for number in sorted(needed):
        if (only := chosen[number]) is not None:
            copies[number] = copies[only]
        else:
            step = moved[number]._replace(inputs=tuple(copies[x] for x in moved[number].inputs))
            copies[number] = steps.setdefault(step, len(steps))
    return copies[result]


def _at(access: MemoryAccess, place: StridedMap) -> MemoryAccess:
    lookup = access.lookup and access.lookup._replace(starts=compose((place,), *access.lookup.starts))
    return access._replace(indexing=compose((place,), *access.indexing), lookup=lookup)


def _chosen_input(step: Step, steps: Sequence[Step]) -> int | None:
    """For a pad that is now padding everywhere, or nowhere."""
    if step.op is not WHERE or (condition := steps[step.inputs[0]]).op is not IS_POSITION:
        return None
    masks = [x.valid for mapping in steps[condition.inputs[0]].attrs.indexing for x in mapping.sub_axes if x.valid]
    return step.inputs[1] if not masks else step.inputs[2] if (0, 0) in masks else None
