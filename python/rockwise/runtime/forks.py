"""Keeps a fork from catching another thread half way through work that the child would need.

A child has only the thread that forked. A lock that another thread held would stay held there for ever, and what it
guards, such as a module that is being lowered, would stay half made. So a fork waits for such work to end.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging  # noqa: F401  (Its fork hook takes a lock. Registered before ours, it runs after our wait.)
import os
import sys
import threading
import time

_PACKAGE = __name__.partition(".")[0]
_POLL_SECONDS = 0.002


class _ForkDelay:
    """A fork in another thread waits until this `with` has ended. Any number of threads may be in one."""

    def __init__(self) -> None:
        self._gate = threading.RLock()  # Held across a fork, so that no thread starts what it would have to wait for.
        self._depths: dict[int, int] = {}

    def __enter__(self) -> None:
        if (thread := threading.get_ident()) in self._depths:
            self._depths[thread] += 1
        else:
            with self._gate:
                self._depths[thread] = 1

    def __exit__(self, *failure: object) -> None:
        if self._depths[thread := threading.get_ident()] > 1:
            self._depths[thread] -= 1
        else:
            del self._depths[thread]

    def before_fork(self) -> None:
        if threading.get_ident() not in self._depths:  # Otherwise the others may be waiting for this one.
            self._gate.acquire()
            while self._depths or _is_importing_elsewhere():
                time.sleep(_POLL_SECONDS)

    def in_parent(self) -> None:
        with contextlib.suppress(RuntimeError):  # `before_fork` did not take it.
            self._gate.release()

    def in_child(self) -> None:
        self._gate = threading.RLock()
        self._depths = {thread: depth for thread, depth in self._depths.items() if thread == threading.get_ident()}
        if sys.version_info < (3, 12):
            _renew_property_locks()


delaying_forks = _ForkDelay()
os.register_at_fork(
    before=delaying_forks.before_fork, after_in_parent=delaying_forks.in_parent, after_in_child=delaying_forks.in_child
)


class ForkSafeLock:
    """A reentrant lock that no other thread holds at a fork."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        delaying_forks.__enter__()
        try:
            self._lock.acquire()
        except BaseException:
            delaying_forks.__exit__()
            raise

    def __exit__(self, *failure: object) -> None:
        self._lock.release()
        delaying_forks.__exit__()


def _is_importing_elsewhere() -> bool:
    """Most of us and of MLIR loads on first use, under a lock on each module. Python has no public way to ask."""
    locks = getattr(getattr(importlib, "_bootstrap", None), "_module_locks", {}).copy()
    ours = (lock() for name, lock in locks.items() if name.partition(".")[0] in (_PACKAGE, "mlir"))
    others = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}
    return not others.isdisjoint(getattr(lock, "owner", None) for lock in ours)


def _renew_property_locks() -> None:
    """Before Python 3.12, a cached property has one lock for all instances."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == _PACKAGE and module is not None:
            for kind in (x for x in vars(module).values() if isinstance(x, type)):
                for member in vars(kind).values() if kind.__module__ == name else ():
                    if type(member) is functools.cached_property:
                        vars(member)["lock"] = threading.RLock()
