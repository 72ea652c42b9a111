"""How a compiled kernel is called: plain data that the runtimes, the simulator and kernel files all read.

A `Formula` is the text of an integer expression (see `formulas`). Its names are the signature's size names,
`multiprocessors`, and for each operand or workspace `x`:

    x.address     the byte address of its first element
    x.stride0...  its strides in elements; 0 on an axis of length 1
    x.span        1 + the sum of (size - 1) * |stride|: no element lies further than this from the first
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from rockwise.base.records import OMITTED

Formula: TypeAlias = str
WORKSPACE_ALIGNMENT = 256


@dataclass(frozen=True)
class Operand:
    """An array that the caller passes, or that the call allocates if it is an output that was not passed.

    A "scalar" is a Python number instead. In a formula its name stands for its value, or for a float's bits.
    """

    name: str
    dtype: str
    shape: tuple[Formula, ...]  # A bare name takes its value from the first operand that has it.
    role: Literal["input", "output", "inout", "scalar"] = "input"
    contiguous_axis: int | None = None  # An array that has another axis contiguous, and not this one, is refused.
    batch_axes: int = 0  # An input may leave out this many leading axes, or give them length 1, to broadcast.


@dataclass(frozen=True)
class Pointer:
    """The address of an operand or a workspace."""

    array: str
    offset: Formula = field(default="0", metadata=OMITTED)  # In bytes.


@dataclass(frozen=True)
class Integer:
    value: Formula
    bits: Literal[32, 64]


@dataclass(frozen=True)
class TensorMap:
    """The recipe for a TMA descriptor, passed by value. Axes run from the contiguous one outwards."""

    array: str
    dtype: str
    sizes: tuple[Formula, ...]
    strides: tuple[Formula, ...]  # In elements; the contiguous axis has none.
    box: tuple[int, ...]
    swizzle_bytes: Literal[0, 32, 64, 128]
    offset: Formula = field(default="0", metadata=OMITTED)  # In bytes.
    # For the im2col mode: the lower corner, the upper corner and the stride of each spatial axis. The box's second
    # side then counts pixels along all of those, and on into the next image.
    traversals: tuple[tuple[int, int, int], ...] = field(default=(), metadata=OMITTED)


Argument: TypeAlias = Pointer | Integer | TensorMap


@dataclass(frozen=True)
class Launch:
    """One launch of one entry point. It is skipped when its grid is empty."""

    entry: str
    grid: tuple[Formula, Formula, Formula]  # In blocks, not clusters.
    block: tuple[int, int, int]
    arguments: tuple[Argument, ...]
    cluster: int = 1  # Blocks per cluster, along x.
    shared_bytes: int = 0  # The size of `gpu.dynamic_shared_memory`.
    starts_early: bool = False  # It may start before the launch ahead of it has ended, since it waits for that itself.


@dataclass(frozen=True)
class Workspace:
    """Global scratch memory that lives for one call."""

    name: str
    bytes: Formula
    zeroed: bool = False


@dataclass(frozen=True)
class LaunchDescription:
    launches: tuple[Launch, ...]
    workspaces: tuple[Workspace, ...] = ()


@dataclass(frozen=True)
class Resources:
    """What a binary needs from the hardware: registers and spills per thread, shared memory per block."""

    registers: int
    spill_bytes: int
    shared_bytes: int
