"""Keeps a fork from catching another thread half way through work that the child would need.

A child has only the thread that forked. A lock that another thread held would stay held there for ever, and what it
guards, such as a module that is being lowered, would stay half made. So a fork waits for such work to end.
"""

from __future__ import annotations

import functools
import itertools
import logging  # noqa: F401  (Its fork hook takes a lock. Registered before ours, it runs after our wait.)
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

_PACKAGE = __name__.partition(".")[0]
_POLL_SECONDS = 0.002


class ForkSafeLock:
    """A reentrant lock that no other thread holds at a fork.

    `with` gets the methods of a lock that is written in C. In Python's own, a Ctrl-C could leave the lock held.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _forks.locks.add(weakref.ref(self._lock, _forks.locks.discard))

    @property
    def __enter__(self) -> Callable[[], object]:
        _forks.give_way()
        return self._lock.__enter__

    @property
    def __exit__(self) -> Callable[..., None]:
        return self._lock.__exit__


class _ForkDelay(ForkSafeLock, threading.local):
    """A fork in another thread waits until this `with` has ended. Each thread has a lock of its own."""


class _Forks:
    def __init__(self) -> None:
        self.locks: set[weakref.ref[Any]] = set()
        self._gate = threading.RLock()  # Held across a fork, so that no thread starts what it would have to wait for.
        self._is_waiting = False
        self._taken: list[Any] = []

    def give_way(self) -> None:
        if self._is_waiting and not self._holds_a_lock():
            with self._gate:
                pass

    def before(self) -> None:
        if not self._holds_a_lock():  # Otherwise the others may be waiting for this one.
            self._gate.acquire()
            self._is_waiting = True
            while not self._take_all() or _is_importing_elsewhere():
                self._release_all()
                time.sleep(_POLL_SECONDS)

    def in_parent(self) -> None:
        if self._gate._is_owned():  # type: ignore[attr-defined]
            self._release_all()
            self._is_waiting = False
            self._gate.release()

    def in_child(self) -> None:
        self.in_parent()
        self._gate, self._is_waiting, self._taken = threading.RLock(), False, []
        if sys.version_info < (3, 12):
            _renew_property_locks()

    def _all(self) -> list[Any]:
        return [lock for reference in self.locks.copy() if (lock := reference()) is not None]

    def _holds_a_lock(self) -> bool:
        return any(lock._is_owned() for lock in self._all())

    def _take_all(self) -> bool:
        for lock in self._all():
            if not lock.acquire(blocking=False):
                return False
            self._taken.append(lock)
        return True

    def _release_all(self) -> None:
        while self._taken:
            self._taken.pop().release()


_forks = _Forks()
delaying_forks = _ForkDelay()
os.register_at_fork(before=_forks.before, after_in_parent=_forks.in_parent, after_in_child=_forks.in_child)


def _is_importing_elsewhere() -> bool:
    """Most of us and of MLIR loads on first use, under a lock on each module that the child could never take."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return any(map(_is_importing, frames.values()))


def _is_importing(innermost: FrameType) -> bool:
    """Whether our code has called for an import, or an import is running our code."""
    packages = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in traceback.walk_stack(innermost))
    return any(set(call) in ({"importlib", _PACKAGE}, {"importlib", "mlir"}) for call in itertools.pairwise(packages))


def _renew_property_locks() -> None:
    """Before Python 3.12, a cached property has one lock for all instances."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == _PACKAGE and module is not None:
            for kind in (x for x in vars(module).values() if isinstance(x, type)):
                for member in vars(kind).values() if kind.__module__ == name else ():
                    if type(member) is functools.cached_property:
                        vars(member)["lock"] = threading.RLock()
