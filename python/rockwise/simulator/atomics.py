"""Atomic updates, and the order that they create between clusters."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rockwise.simulator.clusters import ActiveThreads, ClusterSet
from rockwise.simulator.values import Array

Combine: TypeAlias = Callable[[Array, Array], Array]


def update_in_order(
    memory: Array, index: Array, operands: Array, combine: Combine, expected: Array | None = None
) -> Array:
    """Applies the updates as if one after another, and returns what each one found.

    With `expected`, an update that finds anything else changes nothing.
    """
    order = np.argsort(index, kind="stable")
    places, starts, counts = np.unique(index[order], return_index=True, return_counts=True)
    found = np.empty_like(operands)
    if isinstance(combine, np.ufunc) and len(places) < counts.max():
        for place, turns in zip(places, np.split(order, starts[1:]), strict=True):
            history = combine.accumulate(np.append(memory[place], operands[turns]), dtype=operands.dtype)
            found[turns], memory[place] = history[:-1], history[-1]
        return found
    for turn in range(counts.max()):
        turns = order[starts[counts > turn] + turn]
        found[turns] = memory[index[turns]]
        turns = turns if expected is None else turns[found[turns] == expected[turns]]
        memory[index[turns]] = combine(found[turns], operands[turns])
    return found


class ReleaseChain:
    """What has been released through one address, in the order of the atomics on it."""

    def __init__(self) -> None:
        self.length = 0
        self._clocks: dict[int, list[tuple[int, Array]]] = defaultdict(list)  # By releasing cluster.
        self._inherited: list[tuple[int, Prefix]] = []

    def append(self, cluster: int, clock: Array, inherited: list[Prefix]) -> None:
        self._clocks[cluster].append((self.length, clock))
        self._inherited += [(self.length, prefix) for prefix in inherited if prefix.chain is not self]
        self.length += 1

    def pop(self, cluster: int) -> None:
        self.length -= 1
        self._clocks[cluster].pop()
        self._inherited = [entry for entry in self._inherited if entry[0] < self.length]

    def clocks_of(self, cluster: int, length: int, seen: set[Prefix]) -> list[Array]:
        clocks = [clock for position, clock in self._clocks.get(cluster, ()) if position < length]
        for position, prefix in self._inherited:
            if position < length and prefix not in seen:
                seen.add(prefix)
                clocks += prefix.chain.clocks_of(cluster, prefix.length, seen)
        return clocks


class Prefix(NamedTuple):
    """The releases that one atomic came after."""

    chain: ReleaseChain
    length: int


class Handovers:
    """Release and acquire, for one cohort. A fence then an atomic releases; an atomic then a fence acquires."""

    def __init__(self, cohort: ClusterSet) -> None:
        self._cohort = cohort
        self._released: dict[int, tuple[Array, int]] = {}  # By thread id: what it knew at its last fence, and when.
        self._seen: dict[int, list[Prefix]] = defaultdict(list)  # By thread id, since that fence.
        self._acquired: dict[int, list[tuple[int, int, Prefix]]] = defaultdict(list)  # By cluster: thread, time.

    def fence(self, strand: ActiveThreads, releases: bool, acquires: bool) -> None:
        cohort, now = self._cohort, strand.tick()
        geometry = cohort.geometry
        ids = cohort.active(strand.lanes, cohort.thread_ids)
        if acquires:
            for thread_id in self._seen.keys() & ids.tolist():
                cluster, thread = divmod(thread_id, geometry.threads)
                self._acquired[cluster] += [(thread, now, prefix) for prefix in self._seen.pop(thread_id)]
        if releases:
            lanes = geometry.lanes(np.logical_or.reduce(strand.lanes.mask)[None])
            if cohort.ordering.lockstep:
                cohort.ordering.fence(lanes, now)
            for wave in lanes.by_wave:
                known = cohort.ordering.global_part(cohort.ordering.release(wave, now))
                if not cohort.ordering.lockstep and wave.count > 1:  # A lane does not speak for its neighbours.
                    known[wave.threads] = cohort.ordering.observed(wave.threads, wave.threads)
                fencing = cohort.active(strand.lanes.where(wave.mask), cohort.thread_ids)
                self._released.update(dict.fromkeys(fencing.tolist(), (known, now)))

    def pass_through(self, chains: dict[int, ReleaseChain], ids: Array, offsets: Array, is_read: bool) -> None:
        """Notes the atomics of these threads, in order. One whose result is not read learns nothing."""
        if not chains and not self._released:
            return
        for thread_id, offset in zip(ids.tolist(), offsets.tolist(), strict=True):
            cluster, thread = divmod(thread_id, self._cohort.geometry.threads)
            if is_read and offset in chains:
                self._seen[thread_id].append(Prefix(chains[offset], chains[offset].length))
            if thread_id in self._released:
                known, fenced_at = self._released[thread_id]
                clock = known.copy()
                clock[thread] = fenced_at
                inherited = [prefix for by, time, prefix in self._acquired.get(cluster, ()) if clock[by] >= time]
                chain = chains.setdefault(offset, ReleaseChain())
                chain.append(cluster, clock, inherited)
                self._cohort.on_undo(chain.pop, cluster)

    def precedes(self, earlier_ids: Array, times: Array, ids: Array) -> Array:
        """Whether each earlier access was handed over to the thread beside it."""
        result = np.zeros(len(ids), bool)
        threads = self._cohort.geometry.threads
        pairs = ids // threads << 32 | earlier_ids // threads
        order = np.argsort(pairs, kind="stable")
        distinct, starts = np.unique(pairs[order], return_index=True)
        for pair, some in zip(distinct.tolist(), np.split(order, starts[1:]), strict=True):
            for by, time, prefix in self._acquired.get(pair >> 32, ()):
                informed: Any = self._cohort.ordering.precedes(by, time, ids[some] % threads)
                for clock in prefix.chain.clocks_of(pair & 0xFFFFFFFF, prefix.length, set()):
                    result[some] |= informed & (clock[earlier_ids[some] % threads] >= times[some])
        return result
