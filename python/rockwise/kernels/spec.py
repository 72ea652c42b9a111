"""What one fused kernel computes, and how. It holds no size, so it is also the key under which the kernel is kept.

A kernel iterates over rows and columns. Each of its steps is a tile of that space, and a reduction runs along the
columns. Every array is reached through its own `Indexing` from (row, column).
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from rockwise.abi.description import Formula, Operand
from rockwise.base.dtypes import DType
from rockwise.graph.op import Kind, Op
from rockwise.graph.primitives import Bounds, Source
from rockwise.layout.strided import Indexing
from rockwise.ops.pointwise_op import Pointwise

_OPS_IN_A_NAME = 3


class SymbolicSize(NamedTuple):
    """An integer that the host computes, and what the kernel may assume of it."""

    formula: Formula
    divisor: int = 1
    least: int | None = 0


KernelSize: TypeAlias = int | SymbolicSize


class Access(NamedTuple):
    """An axis with no sub-axes is one along which nothing changes, so the tile has length 1 there."""

    array: str | None  # None for the positions themselves, which are -1 in padding.
    indexing: Indexing
    is_aligned: bool = False  # Whether the array starts on 16 bytes.
    is_transposed: bool = False  # Whether its fast axis is not the config's.
    index_run: int = 0  # If not 0, one more axis takes an index, which so many neighbours along the fast axis share.
    bounds: Bounds = Bounds.FILL
    is_in_phase: bool = False  # Whether its rows have the schedule's `phase`, so that their bodies are aligned.
    is_shifted: bool = False  # Whether its rows start on vectors though the large arrays' do not, as weights do.
    is_skewed: bool = False  # Whether each of its columns is read from the start of a vector, as `skewed` tells.
    is_staged: bool = False  # Whether a tile of it is one run in memory, which goes through LDS.


class Step(NamedTuple):
    """An op of the graph on tiles, or one of those below. These have other attributes than their nodes:

    gather    an `Access`; its input is the indices
    scatter   the method; its inputs are the indices and the values of a write
    scalar    the name of a scalar operand, or a whole number that the kernel knows
    a reduction in an epilogue: the axis of (batch, row, column) along which it runs
    an op with a `run_length`: whether its positions come in such runs along the fast axis
    """

    op: Op
    dtype: DType
    inputs: tuple[int, ...] = ()  # Earlier steps.
    attrs: Any = None


LOAD = Source("load")  # It reads an `Access`.
ACCUMULATOR = Source("accumulator")  # That of the kernel's GEMM. Its attributes say which, if there are two.
IS_POSITION = Pointwise("is_position", lambda position: position >= 0)


class Write(NamedTuple):
    step: int
    access: Access


@dataclass(frozen=True)
class KernelSpec:
    signature: tuple[Operand, ...]
    steps: tuple[Step, ...]
    writes: tuple[Write, ...]
    sizes: tuple[KernelSize, ...]
    config: Any
    index_bits: int
    splits: KernelSize = 1
    may_crowd: bool = False

    def named(self, kind: str) -> str:
        """What profilers show for a launch: its kind, and its costliest ops in their order."""
        ops = [x.op for x in self.steps if x.op.kind is Kind.GATHER or (x.op.instructions and not x.op.only_moves)]
        ops = [op for op in dict.fromkeys(ops) if op is not IS_POSITION and op.name != kind]
        shown = sorted(ops, key=lambda op: (op.kind is Kind.POINTWISE, -op.instructions))[:_OPS_IN_A_NAME]
        return re.sub(r"\W", "_", "_".join([kind, *(op.name for op in ops if op in shown)]), flags=re.ASCII)
