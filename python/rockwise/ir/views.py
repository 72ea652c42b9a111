"""Views and register tiles: read from the ops that make them, and built from stacks."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mlir import ir
from mlir.dialects import vector

from rockwise.base.dtypes import DType
from rockwise.ir.control import filling, new_block
from rockwise.ir.dialect import RockOp, rock
from rockwise.ir.facts import Facts, lift
from rockwise.ir.indices import as_index, as_value
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number
from rockwise.ir.structure import defining_op, owner_of
from rockwise.ir.types import (
    LDS,
    REGISTERS,
    Space,
    bytes_of,
    dtype_of,
    index_type,
    integer_type,
    length_of,
    memref_type,
    shape_of,
    space_of,
    vector_type,
)
from rockwise.layout import analysis, expr
from rockwise.layout.builders import TopDownBuilder
from rockwise.layout.distribution import Distribution
from rockwise.layout.expr import Index
from rockwise.layout.maps import Place, Stack, check_depth, locate, upper_shape
from rockwise.layout.notation import symbol
from rockwise.layout.tiles import CHUNK_BYTES, SWIZZLE_ALIGNMENT
from rockwise.layout.transforms import Embed
from rockwise.targets.archs import BUFFER_BYTES

_LONGEST = 2**62  # Stands for the length of a buffer whose end the kernel does not know.

VIEW_OPS = ("rock.transform", "rock.distribute")


@dataclass(frozen=True)
class View:
    """A flat buffer under a stack, whose variables are SSA values."""

    buffer: ir.Value
    stack: Stack

    @classmethod
    def of(cls, value: ir.Value) -> View:
        stack: Stack = ()
        known: dict[ir.Value, Facts] = {}
        while (op := defining_op(value)) is not None and op.name == "rock.transform":
            stack, value = stack + bind_symbols(RockOp(op).maps, RockOp(op).symbols, known), op.operands[0]
            check_depth(stack)
        if not stack:
            stack = TopDownBuilder(offset=shape_of(value.type)[0] or _LONGEST).build()
        return cls(value, stack)

    @property
    def shape(self) -> tuple[Any, ...]:
        return upper_shape(self.stack)

    @property
    def dtype(self) -> DType:
        return dtype_of(self.buffer.type)

    @property
    def space(self) -> Space:
        return space_of(self.buffer.type)

    def under(self, stack: Stack) -> View:
        return View(self.buffer, stack + self.stack)

    def locate(self, coordinates: Sequence[Any]) -> Place:
        return locate(self.stack, [as_index(coordinate) for coordinate in coordinates])

    def vector_width(self, axis: int) -> int:
        return analysis.vector_width(self.stack, axis, 8 * self.dtype.bytes, 8 * alignment_of(self.buffer))

    def repeat_width(self, axis: int) -> int:
        """How many neighbours along `axis` are all one element of the buffer, and valid or invalid together."""
        return analysis.repeat_width(self.stack, axis)

    def fastest_axis(self) -> int:
        """The axis along which neighbours are closest in memory.

        Run-time strides cannot be compared, so a strided base lists its fastest dimension last.
        """
        axes = sorted(range(len(self.shape)), key=lambda axis: (self.shape[axis] == 1, -axis))
        bottom = self.stack[-1].transforms[0]
        is_strided = isinstance(bottom, Embed) and any(isinstance(stride, expr.Expr) for stride in bottom.parameters)

        def position(axis: int | None) -> Index:
            unit = [int(each == axis) for each in range(len(self.shape))]
            if not is_strided:
                return locate(self.stack, unit).coordinates[0]
            names = [dim.name for dim in self.stack[-1].upper]
            return locate(self.stack[:-1], unit).coordinates[names.index(bottom.upper[-1])]

        steps = {axis: position(axis) - position(None) for axis in axes if self.shape[axis] != 1}
        known = {axis: abs(step) for axis, step in steps.items() if isinstance(step, int) and step}
        return min(known, key=known.__getitem__, default=axes[0])


@dataclass(frozen=True)
class RegisterTile:
    registers: ir.Value
    distribution: Distribution

    @classmethod
    def of(cls, value: ir.Value) -> RegisterTile:
        op = RockOp(owner_of(value))
        return cls(op.registers, Distribution(op.maps))


def is_register_tile(value: ir.Value) -> bool:
    return (op := defining_op(value)) is not None and op.name == "rock.distribute"


def is_iota(buffer: ir.Value) -> bool:
    return (op := defining_op(buffer)) is not None and op.name == "rock.iota_buffer"


def buffer_of(value: ir.Value) -> ir.Value:
    """The buffer under any view or register tile."""
    while (op := defining_op(value)) is not None and op.name in VIEW_OPS:
        value = op.operands[0]
    return value


def alignment_of(buffer: ir.Value) -> int:
    """In bytes. An LDS buffer is as aligned as its size allows, which is all that a swizzle can need."""
    if space_of(buffer.type) == LDS and defining_op(buffer) is not None:
        return max(math.gcd(bytes_of(buffer.type), SWIZZLE_ALIGNMENT), CHUNK_BYTES)
    if space_of(buffer.type) == REGISTERS or is_iota(buffer):
        return CHUNK_BYTES
    return _meaning_of(buffer).get("alignment", dtype_of(buffer.type).bytes)


def has_descriptor(buffer: ir.Value) -> bool:
    """Whether AMD's buffer accesses, whose offsets have 32 bits and no sign, can reach all of a global array."""
    is_small = _meaning_of(buffer).get("max_bytes", math.inf) <= BUFFER_BYTES
    return is_small and bool(KernelFunction.around(owner_of(buffer)).arch.buffer_flags)


def _meaning_of(buffer: ir.Value) -> dict[str, Any]:
    if defining_op(buffer) is None and (function := owner_of(buffer)).name == "gpu.func":
        return KernelFunction(function).meaning(ir.BlockArgument(buffer).arg_number)
    return {}


def bind_symbols(stack: Stack, symbols: Sequence[ir.Value], known: dict[ir.Value, Facts] | None = None) -> Stack:
    if not symbols:
        return stack
    known = {} if known is None else known
    values = {f"s{position}": lift(value, known) for position, value in enumerate(symbols)}
    return tuple(layer.with_indices(lambda index: expr.bind(index, values)) for layer in stack)


def _extract_symbols(*stacks: Stack) -> tuple[list[Stack], list[ir.Value]]:
    unknowns = expr.variables(*(index for stack in stacks for layer in stack for index in layer.indices()))
    if not unknowns:
        return list(stacks), []
    symbols = {unknown.name: symbol(position) for position, unknown in enumerate(unknowns)}
    renamed = [tuple(layer.with_indices(lambda index: expr.bind(index, symbols)) for layer in x) for x in stacks]
    return renamed, list(symbols)


def allocate(length: int, element: ir.Type, space: Space, **options: Any) -> ir.Value:
    return rock.alloc(result=memref_type([length], element, space), **options).result


def transform(source: ir.Value, stack: Stack) -> ir.Value:
    (maps,), symbols = _extract_symbols(stack)
    result = memref_type(upper_shape(maps), source.type.element_type, space_of(source.type))
    return rock.transform(source, symbols, maps=maps, result=result).result


def distribute(registers: ir.Value, distribution: Distribution) -> ir.Value:
    result = memref_type(distribution.shape, registers.type.element_type, REGISTERS)
    return rock.distribute(registers, maps=distribution.stack, result=result).result


def new_register_tile(distribution: Distribution, element: ir.Type) -> ir.Value:
    return distribute(allocate(distribution.registers, element, REGISTERS), distribution)


def read_registers(registers: ir.Value) -> Number:
    """A whole flat buffer, as one vector."""
    result = vector_type(length_of(registers.type), registers.type.element_type)
    return Number(vector.load(result, registers, [as_value(0)]))


def write_registers(value: Number, registers: ir.Value) -> None:
    vector.store(value.value, registers, [as_value(0)])


@contextlib.contextmanager
def transforming_for(
    domains: Sequence[tuple[Stack, Sequence[Any]]], bounds: Sequence[int], strides: Sequence[int]
) -> Iterator[tuple[list[Number], list[Number]]]:
    """Over (stack, start) pairs that each end in a flat buffer. Gives each one's offset, and each one's validity."""
    stacks, symbols = _extract_symbols(*(stack for stack, _ in domains))
    starts = [coordinate for _, start in domains for coordinate in start]
    op = rock.transforming_for(starts, symbols, stacks=stacks, bounds=bounds, strides=strides, index_differences=True)
    types = [index_type()] * len(domains) + [integer_type(1)] * len(domains)
    with filling(new_block(op.operation, types), "gpu.yield") as arguments:
        yield arguments[: len(domains)], arguments[len(domains) :]
