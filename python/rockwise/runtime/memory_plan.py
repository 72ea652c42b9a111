"""Decides where a program's stages end, and where the temporaries of a stage lie in its arena."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rockwise.abi.description import WORKSPACE_ALIGNMENT
from rockwise.base.symbolic import Size, Values, evaluator

_SLACK, _SLACK_BYTES = 1.01, 16 << 20  # So much memory is worth spending on fewer stages.


class Lifetime(NamedTuple):
    """The steps that first and last use an array. An input starts at -1, and a result outlives the last step."""

    bytes: int
    first: int
    last: int


class Arena:
    """An order of arrays in memory, such that those that are alive together lie apart, whatever their sizes are."""

    def __init__(self, lifetimes: Sequence[Lifetime]) -> None:
        placed: dict[int, tuple[int, int, int]] = {}  # The start, the end and the number of each array.
        alive_with = _alive_together(lifetimes)
        # The largest come first. The workspaces of one step then fill the gaps, in the order of their declaration.
        for number in sorted(
            range(len(lifetimes)), key=lambda x: -lifetimes[x].bytes * (lifetimes[x].last > lifetimes[x].first)
        ):
            start, size = 0, aligned(lifetimes[number].bytes)
            for low, high, _ in sorted(placed[x] for x in alive_with[number] if x in placed):
                if start + size <= low:
                    break
                start = max(start, high)
            placed[number] = start, start + size, number
        self._below = [(x, [y for y in alive_with[x] if placed[y] < placed[x]]) for *_, x in sorted(placed.values())]

    def offsets(self, sizes: Sequence[int]) -> tuple[list[int], int]:
        """With the bytes of the whole arena."""
        return self.placer(sizes)({})

    def placer(self, sizes: Sequence[Size]) -> Callable[[Values], tuple[list[int], int]]:
        """`offsets`, as a function of the symbols. Equal arrays that lie on equal ones are placed only once."""
        kinds, places, place_of = dict[Size, int](), dict[tuple[int, frozenset[int]], int](), [0] * len(sizes)
        for number, below in self._below:
            key = kinds.setdefault(sizes[number], len(kinds)), frozenset(place_of[x] for x in below)
            place_of[number] = places.setdefault(key, len(places))
        evaluators = list(map(evaluator, kinds))

        def place(values: Values) -> tuple[list[int], int]:
            lengths, starts, ends = [aligned(x(values)) for x in evaluators], list[int](), list[int]()
            for kind, below in places:
                starts.append(start := max(map(ends.__getitem__, below), default=0))
                ends.append(start + lengths[kind])
            return list(map(starts.__getitem__, place_of)), max(ends, default=0)

        return place


def aligned(size: int) -> int:
    return -(-max(size, 1) // WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT


def _alive_together(lifetimes: Sequence[Lifetime]) -> list[list[int]]:
    """For each array, the numbers of the others that are alive at one of its steps."""
    others: list[list[int]] = [[] for _ in lifetimes]
    alive: list[int] = []
    for number in sorted(range(len(lifetimes)), key=lambda x: lifetimes[x].first):
        alive = [x for x in alive if lifetimes[x].last >= lifetimes[number].first]
        others[number] += alive
        for each in alive:
            others[each].append(number)
        alive.append(number)
    return others


def stage_ends(lifetimes: Sequence[Lifetime], is_kernel: Sequence[bool]) -> list[int]:
    """The step after the last of each stage.

    A stage allocates all that outlives it before its first launch, and frees nothing until its last. So it ends where
    that would take more memory than freeing each array at once would at its worst moment.
    """
    count = len(is_kernel)
    born: list[list[Lifetime]] = [[] for _ in range(count + 1)]
    dying: list[list[Lifetime]] = [[] for _ in range(count + 1)]
    for each in lifetimes:
        born[each.first].append(each)  # Inputs go to the extra place at the end, as results do below.
        dying[min(each.last, count)].append(each)
    changes = (_total(born[step]) - _total(dying[step - 1] if step else ()) for step in range(count))
    alive = list(itertools.accumulate(changes, initial=_total(born[-1])))[1:]
    budget = max(alive, default=0) * _SLACK + _SLACK_BYTES
    ends = [0]
    while (start := ends[-1]) < count:
        held, end = alive[start] - _total(born[start]), start + 1
        in_arena: list[int] = []  # The bytes of the temporaries that are alive at each step of the stage.
        for step in itertools.takewhile(is_kernel.__getitem__, range(start, count)):
            held += _total(born[step])
            in_arena.append(0)
            for each in (x for x in dying[step] if x.first >= start):
                held -= each.bytes
                in_arena[each.first - start :] = [x + each.bytes for x in in_arena[each.first - start :]]
            if held + max(in_arena) <= budget:
                end = step + 1
        ends.append(end)
    return ends[1:]


def _total(lifetimes: Sequence[Lifetime]) -> int:
    return sum(each.bytes for each in lifetimes)
