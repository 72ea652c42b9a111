"""Packs the arguments of all the launches of a stage into one buffer.

What no call changes is written once, into a template. A call with new addresses or scalars copies the template, and
one NumPy operation writes every pointer as a base plus an offset.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rockwise.abi.description import Formula, Integer, Launch, Pointer, TensorMap
from rockwise.abi.formulas import evaluate
from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.base.symbolic import Size, Symbolic, Values, evaluator, is_symbolic
from rockwise.runtime.context import (
    TENSOR_MAP_BYTES,
    ArgumentBlock,
    DeviceContext,
    Field,
    Packed,
    PackedLaunch,
    TensorMapShape,
)

_BUFFER_ALIGNMENT = 64  # That of a tensor map.
_MAX_GRID = (2**31 - 1, 65535, 65535)
_WORD_MASK = (1 << 64) - 1
_Encoder: TypeAlias = Callable[[int], bytes]


class BoundLaunch(NamedTuple):
    launch: Launch
    function: Any
    values: Mapping[str, Size]  # Of the names in its formulas.
    pointers: Mapping[str, tuple[int, Size]]  # For each array and workspace, the number of its base and an offset.


class Template:
    """Each call fills a table: its bases, the stream, the buffer's own address, 0, and then the numbers that vary.

    A word of the buffer is the template's, plus one entry of the table for its base and one for its offset.
    """

    def __init__(self, context: DeviceContext, launches: Sequence[BoundLaunch], bases: int) -> None:
        self._context, self._stream, self._self, self._zero = context, bases, bases + 1, bases + 2
        self._data, self.launches = bytearray(), list[PackedLaunch]()
        self._numbers: dict[Size, int] = {}
        self._checks: dict[Any, Callable[[Values], Any]] = {}
        self._shapes: dict[TensorMapShape, int] = {}
        self._maps: dict[tuple[int, int, int], int] = {}  # Each is a shape, a base and an offset.
        self._writes: dict[str, list[tuple[int, ...]]] = {"bases": [], "offsets": [], "halves": [], "maps": []}
        for launch in launches:
            self._add(launch)
        self._template = np.frombuffer(self._data + bytes(-len(self._data) % 8), np.uint8)
        self._bases, self._offsets, self._halves, self._map_words, self._map_parts = (
            tuple(np.array(column, np.intp) for column in zip(*rows, strict=True))
            for rows in (*self._writes.values(), self._maps)
        )
        self._evaluators = list(map(evaluator, self._numbers))
        self._encoders = [_encoder_evaluator(context, shape) for shape in self._shapes]

    def pack(self, bases: Sequence[int], stream: int, values: Values) -> Packed:
        for check in self._checks.values():
            check(values)
        memory = np.empty(len(self._template) + _BUFFER_ALIGNMENT, np.uint8)
        start = -(address := memory.ctypes.data) % _BUFFER_ALIGNMENT
        (buffer := memory[start : start + len(self._template)])[:] = self._template
        numbers = [*bases, stream, address + start, 0, *[x(values) & _WORD_MASK for x in self._evaluators]]
        table, words = np.array(numbers, np.uint64), buffer.view(np.uint64)
        for places, entries in filter(None, (self._bases, self._offsets)):
            words[places] += table[entries]
        if self._halves:
            buffer.view(np.uint32)[self._halves[0]] = table[self._halves[1]]
        if self._maps:
            encoders, (shapes, map_bases, offsets) = [x(values) for x in self._encoders], self._map_parts
            addresses = (table[map_bases] + table[offsets]).tolist()
            maps = b"".join(map(_tensor_map, map(encoders.__getitem__, shapes.tolist()), addresses))
            words[self._map_words[0]] = np.frombuffer(maps, np.uint64)[self._map_words[1]]
        return Packed(buffer, address + start, self.launches)

    def arguments_that_differ(self, first: Packed, second: Packed) -> list[int]:
        """The launches whose grid or arguments do."""
        differs = first.buffer.view(np.uint64) != second.buffer.view(np.uint64)
        differs[self._own_pointers] = False
        return np.flatnonzero(np.logical_or.reduceat(differs, self._starts)).tolist()

    @functools.cached_property
    def _own_pointers(self) -> Any:
        return self._bases[0][self._bases[1] == self._self]

    @functools.cached_property
    def _starts(self) -> Any:
        return np.array([launch.start // 8 for launch in self.launches])

    def _add(self, bound: BoundLaunch) -> None:
        launch, values = bound.launch, bound.values
        grid = [evaluate(formula, values) for formula in launch.grid]
        if 0 in grid:  # Its arguments may divide by zero.
            return
        self._check(functools.partial(_check_grid, self._context, launch), launch.entry, *grid)
        start, offsets = self._reserve(0, _BUFFER_ALIGNMENT), []
        for argument in launch.arguments:
            match argument:
                case Pointer(array, further):
                    base, offset = bound.pointers[array]
                    offsets.append(self._write_sum(base, offset + evaluate(further, values)))
                case Integer(formula, bits):
                    number = evaluate(formula, values)
                    self._check(functools.partial(_check_integer, formula, bits), bits, number)
                    offsets.append(self._write_integer(number, bits // 8))
                case TensorMap():
                    offsets.append(self._write_tensor_map(argument, bound))
        size, record = len(self._data) - start, self._reserve(0, 8)
        arguments = ArgumentBlock(start - record, size, [x - record for x in offsets])
        for kind, value in self._context.launch_record(launch, bound.function, grid, arguments):
            match kind:
                case Field.STREAM:
                    self._write_sum(self._stream, 0)
                case Field.POINTER:
                    self._write_sum(self._self, record + value)
                case _:
                    self._write_integer(value, kind.value)
        self.launches.append(PackedLaunch(launch, bound.function, start, record))

    def _check(self, check: Callable[..., None], key: Any, *numbers: Size) -> None:
        if not is_symbolic(numbers):
            check(*numbers)
        elif (key, *numbers) not in self._checks:
            parts = list(map(evaluator, numbers))
            self._checks[key, *numbers] = lambda values: check(*[part(values) for part in parts])

    def _reserve(self, size: int, alignment: int) -> int:
        self._data += bytes(-len(self._data) % alignment + size)
        return len(self._data) - size

    def _number(self, number: Size) -> int:
        return self._numbers.setdefault(number, self._zero + 1 + len(self._numbers))

    def _write_sum(self, base: int, offset: Size) -> int:
        self._writes["bases"].append(((at := self._reserve(8, 8)) // 8, base))
        if type(offset) is Symbolic:
            self._writes["offsets"].append((at // 8, self._number(offset)))
        else:
            self._data[at:] = (int(offset) & _WORD_MASK).to_bytes(8, "little")
        return at

    def _write_integer(self, number: Size, size: int) -> int:
        if type(number) is Symbolic and size == 8:
            return self._write_sum(self._number(number), 0)
        at = self._reserve(size, size)
        if type(number) is Symbolic:
            self._writes["halves"].append((at // 4, self._number(number)))
        else:
            self._data[at:] = (int(number) % (1 << 8 * size)).to_bytes(size, "little")
        return at

    def _write_tensor_map(self, recipe: TensorMap, bound: BoundLaunch) -> int:
        sizes, strides = (tuple(evaluate(x, bound.values) for x in part) for part in (recipe.sizes, recipe.strides))
        shape = TensorMapShape(
            as_dtype(recipe.dtype), sizes, strides, recipe.box, recipe.swizzle_bytes, recipe.traversals
        )
        base, offset = bound.pointers[recipe.array]
        offset += evaluate(recipe.offset, bound.values)
        parts = self._shapes.setdefault(shape, len(self._shapes)), base, self._number(offset)
        number = self._maps.setdefault(parts, len(self._maps))
        at, words = self._reserve(TENSOR_MAP_BYTES, _BUFFER_ALIGNMENT), TENSOR_MAP_BYTES // 8
        self._writes["maps"] += [(at // 8 + word, number * words + word) for word in range(words)]
        return at


def _check_grid(context: DeviceContext, launch: Launch, *grid: int) -> None:
    if any(not 0 < blocks <= limit for blocks, limit in zip(grid, _MAX_GRID, strict=True)):
        raise UnsupportedError(f"{launch.entry} needs a grid of {grid} blocks, and the limit is {_MAX_GRID}")
    context.check_grid(launch, grid)


def _check_integer(formula: Formula, bits: int, number: int) -> None:
    if not -(1 << bits - 1) <= number < 1 << bits:
        raise ArgumentError(f"{formula} is {number}, which does not fit the kernel's {bits}-bit argument")


def _encoder_evaluator(context: DeviceContext, shape: TensorMapShape) -> Callable[[Values], _Encoder]:
    if not is_symbolic(shape.sizes + shape.strides):
        encoder = _encoder(context, shape)
        return lambda values: encoder
    sizes, strides = list(map(evaluator, shape.sizes)), list(map(evaluator, shape.strides))

    def encoder_at(values: Values) -> _Encoder:
        numbers = tuple([x(values) for x in sizes]), tuple([x(values) for x in strides])
        return _encoder(
            context, TensorMapShape(shape.dtype, *numbers, shape.box, shape.swizzle_bytes, shape.traversals)
        )

    return encoder_at


@functools.lru_cache(maxsize=1024)
def _encoder(context: DeviceContext, shape: TensorMapShape) -> _Encoder:
    return context.tensor_map_encoder(shape)


@functools.lru_cache(maxsize=8192)
def _tensor_map(encode: _Encoder, address: int) -> bytes:
    """Weights stay in place while the other operands move, so most descriptors are encoded only once."""
    return encode(address)
