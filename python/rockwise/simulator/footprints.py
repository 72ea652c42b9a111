"""The bytes of shared memory that one op touches."""

from __future__ import annotations

import numpy as np

from rockwise.simulator.lanes import Lanes
from rockwise.simulator.values import Array

BASE_ADDRESS = 1024  # Where a block's memory starts, as on Hopper.
CHUNK = 16  # The widest access, in bytes.


class Footprint:
    """Who touches which bytes. Loops and blocks repeat a few of these, so each is checked and costed once.

    `addresses` has one row for each thread, or a single row that all of them touch. Each starts `unit` bytes.
    """

    def __init__(self, lanes: Lanes, addresses: Array, unit: int) -> None:
        self.lanes, self.threads, self.unit = lanes, lanes.threads[:, None], unit
        self.units = addresses // unit
        self.low, self.high = int(addresses.min()), int(addresses.max()) + unit
        self.conflicts = 0
        self.overlaps_itself = False
        self.units_by_thread = self.units  # With rows for idle threads too.
        self.visits_peers = False
        self._cells = {unit: self.units}

    def cells(self, grain: int) -> Array:
        if grain not in self._cells:
            parts = self.unit // grain
            self._cells[grain] = (self.units[..., None] * parts + np.arange(parts)).reshape(len(self.units), -1)
        return self._cells[grain]
