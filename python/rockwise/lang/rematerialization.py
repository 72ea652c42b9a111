"""Lets a tile take the layout of its use, by computing it again in that layout, where it was first computed.

That is possible for what is loaded with no layout of its own, and for pointwise work on such tiles. The first
computation is removed afterwards if nothing reads it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from mlir import ir

from rockwise.ir.effects import accesses_to, is_pure, own_accesses, writers_of
from rockwise.ir.structure import after, defining_op, is_used
from rockwise.ir.types import REGISTERS, space_of
from rockwise.layout.distribution import Distribution

MAX_DEPTH = 48  # A longer chain of ops is converted instead, which bounds the recursion.
_replaced: ContextVar[list[ir.Value]] = ContextVar("rockwise.replaced_tiles")


class Origin:
    """How the registers of a tile were filled. The views of the tile share it."""

    def __init__(self, buffer: ir.Value, compute: Callable[[Distribution], Any], depth: int) -> None:
        self.depth, self.is_updated = depth, False
        self.copies: list[tuple[Distribution, Any]] = []  # An update of the tile must reach these too.
        self._buffer, self._compute = buffer, compute

    @property
    def can_repeat(self) -> bool:
        return not self.is_updated and self.depth < MAX_DEPTH

    def copy_in(self, distribution: Distribution) -> Any:
        for known, copy in self.copies:
            if known.matches(distribution):
                return copy
        (writer,) = writers_of(self._buffer)
        with after(writer):
            self.copies.append((distribution, copy := self._compute(distribution)))
        _replaced.get().append(self._buffer)
        return copy


@contextlib.contextmanager
def noting_replaced_tiles() -> Iterator[list[ir.Value]]:
    token = _replaced.set(buffers := list[ir.Value]())
    try:
        yield buffers
    finally:
        _replaced.reset(token)


def remove_unread(buffers: list[ir.Value]) -> None:
    """Removes what fills those of these register buffers that nothing reads, and in turn what only that read."""
    pending = list(buffers)
    while pending:
        found = accesses_to(pending.pop())
        if all(access.is_write and access.op.name in _FILLING_ONE_TILE for access in found):
            for access in found:
                pending += _erase(access.op)


_FILLING_ONE_TILE = ("vector.store", "rock.blockwise_load_tile", "rock.blockwise_iota", "rock.convert_layout")


def _erase(first: ir.Operation) -> list[ir.Value]:
    """With the arithmetic that only it used. Gives the register buffers that these read."""
    pending, read = [first], []
    while pending:
        op = pending.pop()
        producers = [defining_op(x) for x in dict.fromkeys(op.operands) if not isinstance(x.type, ir.MemRefType)]
        read += [x.buffer for x in own_accesses(op) if not x.is_write and space_of(x.buffer.type) == REGISTERS]
        op.erase()
        for producer in dict.fromkeys(filter(None, producers)):
            if (is_pure(producer) or producer.name.startswith("vector.")) and not any(map(is_used, producer.results)):
                pending.append(producer)
    return read
