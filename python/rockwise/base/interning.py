"""A cache for objects that are told apart by identity, such as kernels.

Threads that miss a `functools.cache` together each keep their own result. Each would then compile its own kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from rockwise.base.forks import ForkSafeLock

_Made = TypeVar("_Made")


class Interned(Generic[_Made]):
    """Equal arguments give every thread the same object: the first that was finished."""

    def __init__(self, make: Callable[..., _Made], most: int | None = None) -> None:
        functools.update_wrapper(self, make, updated=())
        self._make, self._lock = make, ForkSafeLock()
        slots = functools.lru_cache(maxsize=most)(lambda *arguments: list[_Made]())
        self._slot_for, self.cache_info, self.cache_clear = slots, slots.cache_info, slots.cache_clear

    def __call__(self, *arguments: Hashable) -> _Made:
        with self._lock:
            slot = self._slot_for(*arguments)
        if not slot:
            slot.append(self._make(*arguments))  # Outside the lock, since it may import, or run the user's code.
            del slot[1:]
        return slot[0]
