"""Keeps Ctrl-C from the places that an exception would leave broken.

A signal's handler may raise between any two steps of Python. MLIR's bindings then keep an insertion point open, or
wrap the exception in one of their own, or refuse a second import of a dialect. LLVM's bindings drop it in a `__del__`.
"""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGALRM, signal.SIGTERM)  # Ctrl-C, and the usual means of a time limit.
_innermost: ContextVar[_Hold | None] = ContextVar("rockwise.held_signals", default=None)


def _nowhere(frame: FrameType) -> bool:
    return False


class _Hold:
    def __init__(self) -> None:
        self.is_open, self._waiting = True, list[int]()
        self.is_safe: Callable[[FrameType], bool] = _nowhere
        self.handlers: dict[int, Any] = {x: handler for x in _SIGNALS if callable(handler := signal.getsignal(x))}

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if number in self._waiting:  # Whoever asks twice is not kept waiting.
            self._waiting.remove(number)
            handler = self.handlers[number]
            while isinstance(handler, _Hold):
                handler = handler.handlers[number]
            handler(number, frame)
        elif self.is_open and (frame is None or not self.is_safe(frame)):
            self._waiting.append(number)
        else:
            self.handlers[number](number, frame)

    def deliver(self) -> None:
        while self._waiting and threading.current_thread() is threading.main_thread():
            number = self._waiting.pop(0)
            self.handlers[number](number, None)


@contextlib.contextmanager
def holding_signals(unless: Callable[[FrameType], bool] = _nowhere) -> Iterator[None]:
    """Python's handlers run at the end, or at `deliver_signals`; or at once, in a frame for which `unless` is true."""
    if threading.current_thread() is not threading.main_thread():  # Handlers run in no other.
        yield
        return
    hold, outer = _Hold(), _innermost.get()
    try:
        for number in hold.handlers:
            signal.signal(number, hold)
        _innermost.set(hold)
        hold.is_safe = unless
        yield
    finally:
        hold.is_safe = _nowhere
        _innermost.set(outer)
        try:
            for number, handler in hold.handlers.items():
                if signal.getsignal(number) is hold:
                    signal.signal(number, handler)
        finally:
            hold.is_open = False  # In case a handler that was back in place kept the others from theirs.
            hold.deliver()


def deliver_signals() -> None:
    """For a place in long work at which an exception does no harm."""
    if (hold := _innermost.get()) is not None:
        hold.deliver()
