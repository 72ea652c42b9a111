"""Refuses work that would take too long, as early as it can be foreseen."""

from __future__ import annotations

from rockwise.base.errors import UnsupportedError

DEFAULT_LIMIT = 300_000_000  # A unit is about a microsecond, but is counted, so that every machine agrees.
WHILE_SHARE = 50  # The trips of a while loop cannot be foreseen, so each run of one gets only this part of the limit.
LANES_PER_UNIT = 2048  # NumPy computes about this many numbers in the time that it takes to start.


class Budget:
    def __init__(self, limit: int | None) -> None:
        self._limit = DEFAULT_LIMIT if limit is None else limit
        self.spent = 0.0

    def check_while(self, spent: float, loop: object) -> None:
        if spent * WHILE_SHARE > self._limit:
            raise UnsupportedError(
                f"{loop} has not ended within 1/{WHILE_SHARE} of the limit of {self._limit:,} units of work. "
                "Look for an endless loop, or pass more to rw.simulate(work_limit=...)"
            )

    def foresee(self, more: float, entry: str) -> None:
        """Raises if so much more work would pass the limit."""
        if (total := self.spent + more) > self._limit:
            amount = f"about {total:.2g} units of work, over the limit" if more else "more work than the limit"
            raise UnsupportedError(
                f"simulating {entry} would take {amount} of {self._limit:,} (a million take about a second). "
                "Use smaller arrays or a GPU, look for an endless loop, or pass more to rw.simulate(work_limit=...)"
            )
