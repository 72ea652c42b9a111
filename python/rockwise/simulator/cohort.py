"""A *cohort* is some clusters that do the same things to shared memory and barriers, though on different data.

One NumPy operation serves them all, and one check. If they turn out to differ, the cohort is undone and split.
"""

from __future__ import annotations

from typing import Any

from rockwise.base.errors import SimulationError
from rockwise.simulator.atomics import Handovers
from rockwise.simulator.barriers import Barriers, CommitGroups
from rockwise.simulator.clusters import ClusterSet
from rockwise.simulator.launch_state import LaunchState
from rockwise.simulator.shared_memory import SharedMemory
from rockwise.simulator.tensor_memory import TensorMemory
from rockwise.simulator.values import Array


class Cohort(ClusterSet):
    def __init__(self, launch: LaunchState, clusters: Array) -> None:
        super().__init__(launch, clusters)
        self.barriers = Barriers(self)
        self.shared = SharedMemory(self, self.barriers)
        self.handovers = Handovers(self)
        self.copies, self.bulk_reads, self.bulk_writes = (CommitGroups(self.geometry.threads) for _ in range(3))
        self.tensor_cores: dict[int, Any] = {}  # By warpgroup.
        self.tensor_memories: dict[int, TensorMemory] = {}  # By block.
        self.tensor_memory_fences: dict[int, Array] = {}
        self.has_marks = False  # Whether any result has been undefined.
        self.printed: list[str] = []

    def check_departures(self) -> None:
        """Raises if a block has ended while its shared memory may still be in use, or with tensor memory."""
        for store in self.bulk_reads.unfinished:
            thread = self.name_agent(store.threads[store.remaining][0])
            raise SimulationError("deadlock", f"{thread} leaves with no wait for {store.op}, which reads its memory")
        for memory in self.tensor_memories.values():
            memory.check_departure()
        self.barriers.check_departures()
