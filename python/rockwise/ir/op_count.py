"""Stops a trace that builds too many ops, as a long Python loop does."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from contextvars import ContextVar

from rockwise.base.errors import UnsupportedError
from rockwise.base.signals import deliver_signals

MAX_OPS = 1 << 18
_traced_ops: ContextVar[Iterator[int] | None] = ContextVar("rockwise.traced_ops", default=None)


@contextlib.contextmanager
def counting_ops() -> Iterator[None]:
    token = _traced_ops.set(itertools.count(1))
    try:
        yield
    finally:
        _traced_ops.reset(token)


def count_op() -> None:
    deliver_signals()
    if (counter := _traced_ops.get()) is not None and next(counter) > MAX_OPS:
        raise UnsupportedError(
            f"the kernel has more ops than the limit of {MAX_OPS}; a Python loop unrolls, and `loop` does not"
        )
