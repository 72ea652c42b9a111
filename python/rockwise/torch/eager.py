"""Runs PyTorch's real kernels while a graph is compiled, to learn what they do in this version and on this device."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Result = TypeVar("_Result")


def run_eagerly(function: Callable[[], _Result]) -> _Result:
    """Fake tensors, tracing and autocast are all settings of a thread, so a new one is free of them."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()
