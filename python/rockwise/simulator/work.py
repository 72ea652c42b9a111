"""Refuses work that would take too long, as early as it can be foreseen."""

from __future__ import annotations

from rockwise.errors import UnsupportedError

DEFAULT_LIMIT = 300_000_000  # A unit is about a microsecond, but is counted, so that every machine agrees.
LANES_PER_UNIT = 2048  # NumPy computes about this many numbers in the time that it takes to start.


class Budget:
    def __init__(self, limit: int | None) -> None:
        self._limit = DEFAULT_LIMIT if limit is None else limit
        self.spent = 0.0

    def foresee(self, more: float, entry: str) -> None:
        """Raises if so much more work would pass the limit."""
        if (total := self.spent + more) > self._limit:
            amount = f"about {total:.2g} units of work, over the limit" if more else "more work than the limit"
            raise UnsupportedError(
                f"simulating {entry} would take {amount} of {self._limit:,} (a million take about a second). "
                "Use smaller arrays or a GPU, look for an endless loop, or pass more to rw.simulate(work_limit=...)"
            )
