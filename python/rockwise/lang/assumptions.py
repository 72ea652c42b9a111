"""What one variant takes for granted about its arrays: as guards for the host, and as facts for the compiler."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from rockwise.abi.description import Formula, Operand
from rockwise.base.dtypes import as_dtype
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.passes.tma import span_guard

MAX_32_BIT_INDEX = 2**30  # Sizes and offsets up to this leave room in 32 bits for a tile that hangs over the edge.


def fast_axis(operand: Operand) -> int:
    return len(operand.shape) - 1 if operand.contiguous_axis is None else operand.contiguous_axis


def _per_chunk(operand: Operand) -> int:
    return CHUNK_BYTES // as_dtype(operand.dtype).bytes


@dataclass(frozen=True)
class Assumptions:
    """An `aligned` operand is not empty, is contiguous along its fast axis, and is made of whole 16-byte chunks."""

    signature: tuple[Operand, ...]
    aligned: frozenset[str]
    index_bits: int
    requirements: tuple[Formula, ...] = ()  # What the kernel asks for in any variant.
    has_no_empty: bool = False  # Whether the requirements imply that no size is 0.

    @property
    def name(self) -> str:
        names = [operand.name for operand in self.signature if operand.shape]
        which = "aligned" if self.aligned >= set(names) else " ".join(["aligned", *sorted(self.aligned)])
        return f"{which if self.aligned else 'any strides'}, {self.index_bits}-bit"

    def guards(self) -> tuple[Formula, ...]:
        guards = list(self.requirements)
        for operand in self.signature:
            name, sizes = operand.name, [size for size in operand.shape if not size.isdigit()]
            if name in self.aligned:
                guards.append(f"{name}.address % {CHUNK_BYTES} == 0")
                guards += [f"{size} >= 1 and {size} <= {MAX_32_BIT_INDEX}" for size in sizes]
                for axis, size in enumerate(operand.shape):
                    stride = f"{name}.stride{axis}"
                    if axis == fast_axis(operand):
                        guards += [f"{stride} == 1", f"{size} % {_per_chunk(operand)} == 0"]
                    elif size != "1":
                        guards.append(f"{stride} >= 0 and {stride} % {_per_chunk(operand)} == 0")
            if self.index_bits == 32 and operand.role == "scalar":
                guards += [f"max({name}, -{name}) <= {MAX_32_BIT_INDEX}"] * (operand.dtype == "i64")
            elif self.index_bits == 32:
                elements = " * ".join(f"max({size}, 1)" for size in operand.shape) or "1"
                guards.append(f"max({name}.span, {elements}) <= {MAX_32_BIT_INDEX}")
            elif self.aligned and operand.role != "scalar" and operand.shape:  # TMA may serve any of its arrays.
                guards.append(span_guard(operand))
        return tuple(dict.fromkeys(guards))

    def size_facts(self, size: Formula) -> dict[str, int]:
        holders = [operand for operand in self.signature if operand.name in self.aligned and size in operand.shape]
        divisor = math.lcm(*(_per_chunk(x) for x in holders if x.shape[fast_axis(x)] == size))
        facts = {"min": int(bool(holders) or self.has_no_empty), "divisor": divisor}
        return facts | {"max": MAX_32_BIT_INDEX} if holders or self.index_bits == 32 else facts

    def stride_facts(self, operand: Operand) -> dict[str, int]:
        """Of any axis but the fast one of an aligned operand, whose stride is 1."""
        return {"min": 0, "divisor": _per_chunk(operand)} if operand.name in self.aligned else {}


def usual_assumptions(signature: tuple[Operand, ...], among: Collection[str] | None = None) -> list[Assumptions]:
    """From the fastest code to code that takes anything. Static sizes rule some out.

    Only the operands `among` these are ever taken to be aligned.
    """

    def alignable(operands: Iterable[Operand]) -> frozenset[str]:
        def can_be(operand: Operand) -> bool:
            length = operand.shape[fast_axis(operand)]
            return "0" not in operand.shape and not (length.isdigit() and int(length) % _per_chunk(operand))

        return frozenset(
            operand.name
            for operand in operands
            if operand.shape and can_be(operand) and operand.name in (among or [operand.name])
        )

    everything, inputs = alignable(signature), alignable(x for x in signature if x.role == "input")
    classes = [(everything, 32), (everything, 64), (inputs, 32), (frozenset[str](), 32), (frozenset[str](), 64)]
    may_be_small = all(
        math.prod(int(x) for x in operand.shape if x.isdigit()) <= MAX_32_BIT_INDEX for operand in signature
    )
    return [Assumptions(signature, names, bits) for names, bits in dict.fromkeys(classes) if may_be_small or bits == 64]
