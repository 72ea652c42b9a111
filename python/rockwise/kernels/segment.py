"""What one fused kernel computes, and how. It holds no size, so it is also the key under which the kernel is kept.

A segment iterates over rows and columns. Each of its steps is a tile of that space, and a reduction runs along the
columns. Every array is reached through its own `Indexing` from (row, column).
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from rockwise.abi.description import Formula, Operand
from rockwise.base.dtypes import DType
from rockwise.layout.strided import Indexing


class Quantity(NamedTuple):
    """An integer that the host computes, and what the kernel may assume of it."""

    formula: Formula
    divisor: int = 1
    least: int | None = 0


Amount: TypeAlias = int | Quantity


class Bounds(enum.Enum):
    """What becomes of an index out of range."""

    FILL = "a read gives 0, and a write is dropped"
    RAISE = "it is an error"
    RAISE_IF_NEGATIVE = "it is an error, and so is any negative index"


class Access(NamedTuple):
    """An axis with no digits is one along which nothing changes, so the tile has length 1 there."""

    array: str | None  # None for the positions themselves, which are -1 in padding.
    indexing: Indexing
    is_aligned: bool = False  # Whether the array starts on 16 bytes.
    is_transposed: bool = False  # Whether its fast axis is not the config's.
    index_run: int = 0  # If not 0, one more axis takes an index, which so many neighbours along the fast axis share.
    bounds: Bounds = Bounds.FILL


class Draw(NamedTuple):
    distribution: str  # "bits", "uniform" or "normal".
    shares_blocks: bool  # Whether the positions come in aligned runs of a Philox block along the fast axis.


class Step(NamedTuple):
    """One of these operations, or a name from `operations`:

    load      reads `detail`, an `Access`
    gather    the same, at the indices that are its input
    scatter   its inputs, indices and values, for a write that updates atomically by the method `detail`
    random    numbers for its inputs: positions, a seed and an offset; `detail` is a `Draw`
    scalar    the scalar operand that `detail` names
    amount    `detail`, an `Amount`
    reduce    the tuple that the reducer `detail` makes of its inputs
    member    part number `detail` of such a tuple
    product   the sums of the kernel's GEMM
    """

    operation: str
    dtype: DType
    inputs: tuple[int, ...] = ()  # Earlier steps.
    detail: Any = None


class Write(NamedTuple):
    step: int
    access: Access


@dataclass(frozen=True)
class Segment:
    signature: tuple[Operand, ...]
    steps: tuple[Step, ...]
    writes: tuple[Write, ...]
    sizes: tuple[Amount, ...]
    config: Any
    index_bits: int
    splits: Amount = 1
    guards: tuple[Formula, ...] = ()
