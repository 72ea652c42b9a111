"""Spares a long compile Python's full collections of garbage."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_NEVER = 1 << 30


@contextlib.contextmanager
def postponing_full_collections() -> Iterator[None]:
    """Each visits every object of the process, and a compile keeps so many new ones that it would set off dozens.

    Young objects are still collected. Of several threads, the one that came first ends the postponement.
    """
    young, middle, old = gc.get_threshold()
    if old in (0, _NEVER):  # It is 0 where Python collects in increments.
        yield
        return
    try:
        gc.set_threshold(young, middle, _NEVER)
        yield
    finally:
        gc.set_threshold(*gc.get_threshold()[:2], old)
