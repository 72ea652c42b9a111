"""The operands that the kernels of attention and of its block lists share, and how a call is mapped onto them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Literal

from rockwise.abi.description import Operand
from rockwise.base.symbolic import Size, minimum
from rockwise.graph.graph import working_dtype
from rockwise.kernels.attention.config import SequenceSpec
from rockwise.kernels.family import Buffer, OpaqueProblem
from rockwise.lang.assumptions import Assumptions
from rockwise.ops.attention.options import AttentionOptions
from rockwise.ops.attention.subgraphs import KEY, NUMBER, Subgraph
from rockwise.runtime.kernel import Kernel
from rockwise.runtime.kernel_call import KernelCall


def sequence_spec(options: AttentionOptions, *, has_own_sizes: bool, page_size: int = 0) -> SequenceSpec:
    return SequenceSpec(
        has_window=options.band.left is not None,
        lengths=options.lengths,
        is_bottom_right=options.band.is_bottom_right and options.lengths is not None,
        page_size=page_size,
        has_own_sizes=has_own_sizes,
    )


def function_operands(sequences: SequenceSpec, functions: Subgraph) -> Iterator[Operand]:
    """The arrays. Those of the functions have sizes of their own, since q may be grouped or packed."""
    if sequences.lengths:
        yield Operand("lengths", "i32", ("sequences", "4" if sequences.lengths == "packed" else "1"))
    for name, (_, dtype, varies, bounds) in {x.name: x for x in functions.captured}.items():
        sizes = [f"{name}_size{axis}" if flag else "1" for axis, flag in enumerate((*varies, *[True] * bool(bounds)))]
        yield Operand(name, dtype.name, tuple(sizes))


def packed_mask(role: Literal["input", "output"]) -> Operand:
    """A word has the bits of one query, with the first key's lowest. Queries are contiguous, as a wave's rows are."""
    return Operand("packed_mask", "i32", ("list_batch", "list_heads", "mask_words", "mask_queries"), role)


def scalar_operands(sequences: SequenceSpec, functions: Subgraph) -> Iterator[Operand]:
    """Query i sees the keys from i + `lower` up to i + `diagonal`.

    An integer of a function is passed as 64 plain bits. As an i64 it would be an index, and a large one would slow the
    kernel down.
    """
    indices = ["diagonal", *["lower"] * sequences.has_window, *sequences.size_names * sequences.has_own_sizes]
    types = dict.fromkeys(indices, "i64")
    types |= {
        x.attrs: working_dtype(x.dtype).name if x.dtype.is_float else "f64" for x in functions.steps if x.op is NUMBER
    }
    return (Operand(name, dtype, (), "scalar") for name, dtype in types.items())


def with_aligned_captures(case: Assumptions, functions: Subgraph) -> Iterator[Assumptions]:
    """The case in which the functions' arrays can be read in vectors along the keys, if they have any such."""
    if names := {x.name for x in functions.captured if x.varies[KEY] and not x.bounds}:
        yield dataclasses.replace(case, aligned=case.aligned | names)


class Mapped:
    """A call's arrays and scalars, by the names that a kernel's signature has for them."""

    def __init__(self, problem: OpaqueProblem) -> None:
        self.options: AttentionOptions = problem.options
        self.arrays: dict[str, Buffer] = dict(zip(self.options.names, problem.buffers, strict=True))
        self.scalars: dict[str, Size] = dict(zip(self.options.scalar_names, problem.scalars, strict=True))

    def add_band(self, sequences: SequenceSpec, queries: Size, keys: Size) -> None:
        """With lengths, the kernel moves the band to the bottom right itself."""
        left, right, is_bottom_right = self.options.band
        shift = keys - queries if is_bottom_right and not sequences.lengths else 0
        self.scalars["diagonal"] = keys if right is None else shift + minimum(right, keys)
        if left is not None:
            self.scalars["lower"] = shift - minimum(left, queries + keys)

    def call(self, kernel: Kernel) -> KernelCall:
        names = [x.name for x in kernel._signature if x.role != "scalar"]
        scalars = [self.scalars[x.name] for x in kernel._signature if x.role == "scalar"]
        return KernelCall(kernel, [self.arrays[name].view for name in names], scalars, names)
