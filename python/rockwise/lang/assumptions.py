"""What one variant takes for granted about its arrays: as guards for the host, and as facts for the compiler."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from rockwise.abi.description import Formula, Operand
from rockwise.abi.formulas import evaluate
from rockwise.base.dtypes import as_dtype
from rockwise.base.symbolic import Size
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.passes.tma import span_guard

MAX_32_BIT_INDEX = 2**30  # Sizes and offsets up to this leave room in 32 bits for a tile that hangs over the edge.
# Operands whose chunks have fewer bytes than usual, and how many.
NarrowChunks: TypeAlias = tuple[tuple[str, int], ...]


def fast_axis(operand: Operand) -> int:
    return len(operand.shape) - 1 if operand.contiguous_axis is None else operand.contiguous_axis


def _per_chunk(operand: Operand, chunk_bytes: int = CHUNK_BYTES) -> int:
    return chunk_bytes // as_dtype(operand.dtype).bytes


def _alignment_guards(operand: Operand, *, is_ragged: bool, chunk_bytes: int = CHUNK_BYTES) -> list[Formula]:
    guards, per_chunk = [f"{operand.name}.address % {chunk_bytes} == 0"], _per_chunk(operand, chunk_bytes)
    guards += [f"{size} >= 1 and {size} <= {MAX_32_BIT_INDEX}" for size in operand.shape if not size.isdigit()]
    for axis, size in enumerate(operand.shape):
        stride = f"{operand.name}.stride{axis}"
        if axis == fast_axis(operand):
            guards += [f"{stride} == 1"] + [f"{size} % {per_chunk} == 0"] * (not is_ragged)
        elif size != "1":
            guards.append(f"{stride} >= 0 and {stride} % {per_chunk} == 0")
    return guards


@dataclass(frozen=True)
class Assumptions:
    """An `aligned` operand is not empty, is contiguous along its fast axis, and is made of whole chunks."""

    signature: tuple[Operand, ...]
    aligned: frozenset[str]
    index_bits: int
    requirements: tuple[Formula, ...] = ()  # What the kernel asks for in any variant.
    has_no_empty: bool = False  # Whether the requirements imply that no size is 0.
    ragged: frozenset[str] = frozenset()  # Those of the aligned operands whose lines may end inside a chunk.
    narrow_chunks: NarrowChunks = ()

    def chunk_bytes(self, name: str) -> int:
        return dict(self.narrow_chunks).get(name, CHUNK_BYTES)

    @property
    def name(self) -> str:
        names = [operand.name for operand in self.signature if operand.shape]
        which = "aligned" if self.aligned >= set(names) else " ".join(["aligned", *sorted(self.aligned)])
        least = min(map(self.chunk_bytes, self.aligned), default=CHUNK_BYTES)
        which += f" to {least} bytes" * (least != CHUNK_BYTES)
        ragged = f"ragged {' '.join(sorted(self.ragged))}, " if self.ragged else ""
        return f"{which if self.aligned else 'any strides'}, {ragged}{self.index_bits}-bit"

    def guards(self) -> tuple[Formula, ...]:
        guards = list(self.requirements)
        for operand in self.signature:
            if (name := operand.name) in self.aligned:
                guards += _alignment_guards(operand, is_ragged=name in self.ragged, chunk_bytes=self.chunk_bytes(name))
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
        whole = [x for x in holders if x.shape[fast_axis(x)] == size and x.name not in self.ragged]
        divisor = math.lcm(*(_per_chunk(x, self.chunk_bytes(x.name)) for x in whole))
        facts = {"min": int(bool(holders) or self.has_no_empty), "divisor": divisor}
        return facts | {"max": MAX_32_BIT_INDEX} if holders or self.index_bits == 32 else facts

    def stride_facts(self, operand: Operand) -> dict[str, int]:
        """Of any axis but the fast one of an aligned operand, whose stride is 1."""
        divisor = _per_chunk(operand, self.chunk_bytes(operand.name))
        return {"min": 0, "divisor": divisor} if operand.name in self.aligned else {}


def usual_assumptions(
    signature: tuple[Operand, ...], among: Collection[str] | None = None, narrow_chunks: NarrowChunks = ()
) -> list[Assumptions]:
    """From the fastest code to code that takes anything. Static sizes rule some out.

    Only the operands `among` these are ever taken to be aligned.
    """
    chosen = [x for x in signature if among is None or x.name in among]
    everything = _alignable(chosen, narrow_chunks)
    inputs = everything.intersection(x.name for x in chosen if x.role == "input")
    return _listed(signature, [(everything, 32), (everything, 64), (inputs, 32)], narrow_chunks)


def assumptions_for_any_call(signature: tuple[Operand, ...]) -> list[Assumptions]:
    """The usual ones, and those that leave the side arrays out, since their lengths and offsets are often odd.

    A side array has one axis. Where all arrays have, it is one whose size is not that of the first.
    """
    arrays = [x for x in signature if x.shape]
    main = [x for x in arrays if len(x.shape) > 1] or [x for x in arrays if x.shape == arrays[0].shape]
    classes = [(_alignable(x), bits) for x in (arrays, main) for bits in (32, 64) if _alignable(x)]
    inputs = _alignable(x for x in arrays if x.role == "input")
    return _listed(signature, [*classes, (inputs, 32)])


def assumptions_of_call(signature: tuple[Operand, ...], values: Mapping[str, Size]) -> list[Assumptions]:
    """The most that holds for each array of this call, in each index width, and then code that takes anything."""

    def holds(operand: Operand, *, is_ragged: bool) -> bool:
        return all(evaluate(guard, values) for guard in _alignment_guards(operand, is_ragged=is_ragged))

    arrays = [x for x in signature if x.shape and "0" not in x.shape]
    whole = frozenset(x.name for x in arrays if holds(x, is_ragged=False))
    # A ragged array gains TMA loads, which need two axes.
    matrices = [x for x in arrays if x.role == "input" and len(x.shape) > 1 and x.name not in whole]
    ragged = frozenset(x.name for x in matrices if holds(x, is_ragged=True))
    own = [Assumptions(signature, whole | ragged, bits, ragged=ragged) for bits in _index_widths(signature)]
    return list(dict.fromkeys([*own, Assumptions(signature, frozenset(), 64)]))


def _alignable(operands: Iterable[Operand], narrow_chunks: NarrowChunks = ()) -> frozenset[str]:
    def can_be(operand: Operand) -> bool:
        length, chunk_bytes = operand.shape[fast_axis(operand)], dict(narrow_chunks).get(operand.name, CHUNK_BYTES)
        return "0" not in operand.shape and not (length.isdigit() and int(length) % _per_chunk(operand, chunk_bytes))

    return frozenset(operand.name for operand in operands if operand.shape and can_be(operand))


def _listed(
    signature: tuple[Operand, ...], classes: list[tuple[frozenset[str], int]], narrow_chunks: NarrowChunks = ()
) -> list[Assumptions]:
    every, widths = dict.fromkeys([*classes, (frozenset[str](), 32), (frozenset[str](), 64)]), _index_widths(signature)
    return [Assumptions(signature, names, bits, narrow_chunks=narrow_chunks) for names, bits in every if bits in widths]


def _index_widths(signature: tuple[Operand, ...]) -> tuple[int, ...]:
    static_sizes = (math.prod(int(x) for x in operand.shape if x.isdigit()) for operand in signature)
    return (32, 64) if all(size <= MAX_32_BIT_INDEX for size in static_sizes) else (64,)
