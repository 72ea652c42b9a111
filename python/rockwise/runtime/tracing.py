"""How a `Kernel` joins the graph of a fused function that calls it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from rockwise.targets.archs import Arch


class KernelTracer(NamedTuple):
    arch: Arch  # The one that the function is compiled for.
    call: Callable[[Any, tuple[Any, ...]], Any]  # It takes the kernel and its arguments.
    pin: Callable[[Any], Any]  # It gives the value of a traced number, and makes the trace depend on that.


current_tracer: ContextVar[KernelTracer | None] = ContextVar("rockwise.kernel_tracer", default=None)


@contextlib.contextmanager
def tracing_kernels(tracer: KernelTracer) -> Iterator[None]:
    token = current_tracer.set(tracer)
    try:
        yield
    finally:
        current_tracer.reset(token)
