"""What is known of a tile that is as wide as an index: i32 in a 32-bit variant, and i64 in a 64-bit one.

In a 32-bit variant each op on such a tile is repeated on i64 scalars that stand for any element. No code is left of
them, but the guards on indices see them. So where the tile could wrap, a call takes a variant in which it is i64.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from mlir import ir

from rockwise.base import dtypes
from rockwise.base.dtypes import DType, as_dtype
from rockwise.ir.control import block_id
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number, constant
from rockwise.ir.types import index_type, integer_type
from rockwise.lang.index_guards import MOST_INDEX
from rockwise.lang.locations import is_user_code, kernel_frame

# Whether the author has read the dtype of such a tile in this trace.
width_is_known = ContextVar("rockwise.width_is_known", default=False)


class Sample:
    """A scalar whose bound holds for every element of a tile. The views of a tile share it."""

    def __init__(self, value: Number) -> None:
        self._set(value)

    def _set(self, value: Number) -> None:
        self.value, self._block = value.minimum(value), ir.InsertionPoint.current.block  # An op that `update` may edit.

    def update(self, value: Number) -> None:
        if ir.InsertionPoint.current.block == self._block:
            self._set(value)
            return
        # A loop or a branch updates it any number of times, so even earlier reads may see any index.
        with ir.InsertionPoint(op := self.value.value.owner):
            op.operands[1] = constant(-MOST_INDEX, integer_type(64)).value


def has_samples() -> bool:
    """The assumptions of the library's kernels cover their arithmetic."""
    return KernelFunction.current().index_bits == 32 and is_user_code(kernel_frame())


def guarded(value: Number) -> Number:
    """Keeps a call off this variant unless the host can show that the value fits an index."""
    value.cast(index_type())
    return value


@contextlib.contextmanager
def watching_widths() -> Iterator[None]:
    token = width_is_known.set(False)
    try:
        yield
    finally:
        width_is_known.reset(token)


def given_dtype(dtype: Any) -> DType:
    """For a new tile. If the author may have taken it from a tile of indices, it is i64 in other variants."""
    if dtype is dtypes.i32 and width_is_known.get():
        require_wide_indices()
    return as_dtype(dtype)


def any_below(size: int) -> Number:
    return block_id().remainder_unsigned(size)


def any_of(dtype: DType) -> Number:
    """Stands for data, of which only the dtype is known."""
    magnitude = 1 if dtype is dtypes.bool_ else 2**62 if dtype.is_float else 2 ** min(dtype.bits, 62)
    return any_below(2).cast(integer_type(64)) * -magnitude


def require_wide_indices() -> None:
    guarded(any_of(dtypes.i64))
