"""Runs PyTorch's real kernels while a graph is compiled, to learn what they do in this version and on this device."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_Result = TypeVar("_Result")


def run_eagerly(function: Callable[[], _Result]) -> _Result:
    """Fake tensors, tracing and autocast are all settings of a thread, so a new one is free of them."""
    outcome = Future[_Result]()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run).start()  # A pool refuses work once the main thread has ended.
    return outcome.result()
