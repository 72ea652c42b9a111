"""Calls to a vendor's driver, whose bindings return a status ahead of any result."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from rockwise.base.errors import DeviceError

FORK_ADVICE = "fork before the first use of a GPU, or start processes with multiprocessing's 'spawn' method"
_SIZE_LIMIT = 1 << 63  # The bindings raise OverflowError some way beyond it.


class Driver:
    def __init__(self, name: str, explain: Callable[[Any], str]) -> None:
        self._name, self._explain = name, explain
        self._has_started = self._is_inherited = False
        os.register_at_fork(after_in_child=self._note_fork)

    def _note_fork(self) -> None:
        self._is_inherited = self._has_started

    def check_process(self) -> None:
        """In the child of a fork, the driver's threads are gone, and a call may never return."""
        if self._is_inherited:
            raise DeviceError(f"{self._name} cannot be used in a process forked from one that used it; {FORK_ADVICE}")

    def failure(self, status: Any, action: str) -> DeviceError:
        return DeviceError(f"{action} failed with {self._explain(status)}")

    def call(self, function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
        """Gives the result that follows the status, if there is one."""
        self.check_process()
        status, *results = function(*arguments)
        if int(status):
            raise self.failure(status, function.__name__)
        self._has_started = True
        return results[0] if results else None

    def allocate(self, function: Callable[..., tuple[Any, ...]], size: int, *arguments: Any) -> int:
        """Gives the address."""
        if size >= _SIZE_LIMIT:
            raise DeviceError(f"cannot allocate {size} bytes: no GPU has so much memory")
        try:
            return int(self.call(function, size, *arguments))
        except DeviceError as error:
            raise DeviceError(f"cannot allocate {size} bytes: {error}") from None
