"""What the memories and barriers of a cohort build on: its threads, their clocks, and a log to undo its writes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from rockwise.base.errors import SimulationError
from rockwise.simulator.lanes import Lanes
from rockwise.simulator.launch_state import LaunchState
from rockwise.simulator.ordering import Ordering
from rockwise.simulator.source import ParsedOp
from rockwise.simulator.values import Array, spread

MAX_MBARRIERS = 96  # For each block; each one has a place in every clock.


class ActiveThreads(Protocol):
    """The threads that execute an op."""

    op: ParsedOp
    lanes: Lanes

    def tick(self) -> int: ...
    def fault(self, kind: str, thread: int, problem: str) -> SimulationError: ...


class ClusterSet:
    def __init__(self, launch: LaunchState, clusters: Array) -> None:
        self.launch, self.clusters, self.size = launch, clusters, len(clusters)
        self.geometry = geometry = launch.geometry
        self.timeline = launch.timeline
        self.thread_ids = clusters[:, None] * geometry.threads + np.arange(geometry.threads)
        on_amd = launch.arch.vendor == "amd"
        self.ordering = Ordering(
            geometry, 0 if on_amd else geometry.warpgroups + MAX_MBARRIERS * geometry.blocks, on_amd
        )
        self.engine_names: dict[int, str] = {}  # Of the agents that copy.
        self._undo: list[tuple[Callable[..., Any], tuple[Any, ...]]] = []

    def active(self, lanes: Lanes, value: Array) -> Array:
        """A scalar value as a flat array, with an item for each active lane of each cluster."""
        value = spread(value, self.size, self.geometry.threads)
        if lanes.is_all:
            return value.reshape(-1)
        return value.take(lanes.threads, axis=1).reshape(-1) if len(lanes.mask) == 1 else value[lanes.mask]

    def scatter(self, lanes: Lanes, items: Array) -> Array:
        """The reverse of `active`. Opaque items get an axis of their own, to be viewed as bytes."""
        if lanes.is_all:
            value = items.reshape(self.thread_ids.shape)
        else:
            value = np.zeros(self.thread_ids.shape, items.dtype)
            value[spread(lanes.mask, *value.shape)] = items
        return value[..., None] if items.dtype.type is np.void else value

    def on_undo(self, function: Callable[..., Any], *arguments: Any) -> None:
        if self.size > 1:
            self._undo.append((function, arguments))

    def will_change(self, array: Array, index: Any) -> None:
        if self.size > 1:
            self._undo.append((array.__setitem__, (index, array[index])))

    def undo(self) -> None:
        """Takes back all that the cohort has done to global memory."""
        for function, arguments in reversed(self._undo):
            function(*arguments)

    def name_thread(self, thread_id: int) -> str:
        block, thread = divmod(int(thread_id), self.geometry.block_stride)
        return f"thread {thread} of {self.launch.name_block(block)}"

    def name_block(self, rank: int) -> str:
        return self.launch.name_block(int(self.clusters[0]) * self.geometry.blocks + rank)

    def name_agent(self, agent: int) -> str:
        geometry = self.geometry
        if agent < geometry.threads:
            return self.name_thread(self.thread_ids[0, agent])
        if agent < geometry.threads + geometry.warpgroups:
            rank, warpgroup = divmod(agent - geometry.threads, geometry.warpgroups // geometry.blocks)
            return f"warpgroup {warpgroup} of {self.name_block(rank)}"
        return self.engine_names[agent]
