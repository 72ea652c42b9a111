"""Reads target IR into light records, so that nothing else here needs the MLIR bindings."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
from mlir import ir, passmanager

from rockwise.base import dtypes
from rockwise.base.errors import CompileError, Diagnostic, UnsupportedError
from rockwise.ir.context import plain_context
from rockwise.ir.text_limits import check_text
from rockwise.ir.trial import try_parsing


@dataclass(frozen=True, eq=False)
class Type:
    """A scalar, vector or uniform struct; or a memref, whose unknown sizes are -1; or a pointer."""

    text: str
    dtype: np.dtype[Any]
    bits: int  # Of one element.
    shape: tuple[int, ...] = ()
    is_address: bool = False

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(eq=False, slots=True)
class Value:
    """An SSA value. It is also the key of its register."""

    type: Type
    producer: ParsedOp | None = None  # For a block argument, the op that owns the block.
    users: list[ParsedOp] = field(default_factory=list)


@dataclass(frozen=True)
class Block:
    arguments: list[Value]
    ops: list[ParsedOp]


class ParsedOp:
    def __init__(self, module: Any, handle: Any, operands: list[Value]) -> None:
        self._module, self._handle = module, handle  # The handle dangles once its module is collected.
        self.name: str = handle.name
        self.operands = operands
        self.results: list[Value] = []
        self.blocks: list[Block] = []  # One for each region that is not empty.

    @property
    def type(self) -> Type:
        return self.results[0].type

    @functools.cached_property
    def line(self) -> str:
        """Where the op came from: the innermost place, then its callers."""
        places = dict.fromkeys(re.findall(r'"([^"]*)":(\d+)', str(self._handle.location)))
        named = [f"line {line} of the IR" if file == "-" else f"{file}:{line}" for file, line in places]
        return " from ".join(named) or "an unknown line"

    def __str__(self) -> str:
        return f"{self.name} at {self.line}"

    def unsupported(self, what: str) -> UnsupportedError:
        return UnsupportedError(f"the simulator cannot run {self}: {what}")

    def attribute(self, name: str, default: Any = None) -> Any:
        """A number, string, list or array; True for a unit attribute; and the text of anything else."""
        attributes = self._handle.attributes
        return _plain(attributes[name]) if name in attributes else default

    def keyword(self, name: str, default: str = "") -> str:
        """The case of an enum attribute, such as `row` in `#nvvm.mma_layout<row>`."""
        return re.findall(r"[\w.]+", self.attribute(name, f"<{default or 'none'}>"))[-1]

    def segments(self) -> list[slice]:
        """Where each group of operands lies, for an op with several optional or variadic groups."""
        ends = np.cumsum(self.attribute("operandSegmentSizes")).tolist()
        return [slice(begin, end) for begin, end in zip([0, *ends], ends, strict=False)]

    def walk(self) -> Iterator[ParsedOp]:
        yield self
        for block in self.blocks:
            for op in block.ops:
                yield from op.walk()


def _plain(attribute: Any) -> Any:
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.StringAttr):
        return attribute.value
    if isinstance(attribute, ir.UnitAttr):
        return True
    if isinstance(attribute, ir.DenseI32ArrayAttr | ir.DenseI64ArrayAttr):
        return list(attribute)
    if isinstance(attribute, ir.ArrayAttr):
        return [_plain(item) for item in attribute]
    if isinstance(attribute, ir.DenseElementsAttr):
        return [_plain(attribute.get_splat_value())] if attribute.is_splat else _elements(attribute)
    return str(attribute)


def _elements(attribute: Any) -> Any:
    # The bindings cannot index narrow floats, but all that they print parses back as a scalar.
    element = attribute.type.element_type
    text = re.fullmatch(r"dense<(.*)> : .*", str(attribute))[1]  # type: ignore[index]
    if text.startswith('"0x'):
        return np.frombuffer(bytes.fromhex(text[3:-1]), np.uint8)
    words = re.findall(r"[^\[\], ]+", text)
    spelt = [word if word in ("true", "false") else f"{word} : {element}" for word in words]
    return _plain(ir.Attribute.parse(f"[{', '.join(spelt)}]", attribute.context))


@functools.lru_cache(maxsize=4096)
def parse_type(text: str, index_bits: int = 64) -> Type:
    if text.startswith("!llvm.ptr"):
        return Type(text, np.dtype(np.int64), 64, is_address=True)
    if shaped := re.fullmatch(r"(vector|memref)<((?:(?:\d+|\?)x)*)(\w+)(, (?:#gpu.address_space<\w+>|\d+))?>", text):
        element = parse_type(shaped[3], index_bits)
        shape = tuple(-1 if size == "?" else int(size) for size in shaped[2].split("x")[:-1])
        return Type(text, element.dtype, element.bits, shape, is_address=shaped[1] == "memref")
    if (struct := re.fullmatch(r"!llvm.struct<\((.*)\)>", text)) and len(set(fields := struct[1].split(", "))) == 1:
        element = parse_type(fields[0], index_bits)
        return Type(text, element.dtype, element.bits, (len(fields), *element.shape))
    if pair := re.fullmatch(
        r"!llvm.struct<\((i\d+), i1\)>", text
    ):  # Of a compare-and-swap. It keeps only the old value.
        element = parse_type(pair[1], index_bits)
        return Type(text, element.dtype, element.bits, (1,))
    if text == "index":
        return Type(text, np.dtype(f"int{index_bits}"), index_bits)
    if text == "i1":
        return Type(text, np.dtype(np.bool_), 1)
    if text == "i4":
        return Type(text, np.dtype(ml_dtypes.int4), 4)
    if dtype := dtypes.from_mlir(text):
        return Type(text, dtype.numpy, dtype.bits)
    raise UnsupportedError(f"the simulator has no values of type {text}")


def read_kernels(text: str, file: str | None = None) -> dict[str, ParsedOp]:
    """Each `gpu.func` by name, with its affine ops lowered to arith and scf. Text from a `file` may be anything."""
    pipeline = "builtin.module(lower-affine)" if "affine." in text else ""
    if file is not None:
        check_text(text, file)
        try_parsing(text, file, knows_rock=False, pipeline=pipeline)
    with plain_context() as context:
        context.allow_unregistered_dialects = True  # So that an op left over from an earlier stage is named.
        try:
            module = ir.Module.parse(text)
            if pipeline:
                passmanager.PassManager.parse(pipeline).run(module.operation)
        except ir.MLIRError as error:
            raise CompileError(Diagnostic(str(error), file)) from None
        reader = _Reader(module)
        functions = [reader.read(handle) for handle in _functions(module.operation)]
    return {function.attribute("sym_name"): function for function in functions}


def _functions(module: Any) -> Iterator[Any]:
    for view in module.regions[0].blocks[0].operations:
        if view.operation.name == "gpu.func":
            yield view.operation
        elif view.operation.name in ("gpu.module", "builtin.module"):
            yield from _functions(view.operation)


class _Reader:
    def __init__(self, module: Any) -> None:
        self._module = module
        self._index_bits = ParsedOp(module, module.operation, []).attribute("rock.index_bits", 64)
        self._values: dict[Any, Value] = {}
        self._types: dict[Any, Type] = {}

    def read(self, handle: Any) -> ParsedOp:
        op = ParsedOp(self._module, handle, [self._values[operand] for operand in handle.operands])
        for operand in op.operands:
            operand.users.append(op)
        for region in handle.regions:
            if len(region.blocks) > 1:
                raise op.unsupported("a region has several blocks; use scf for control flow")
            for block in region.blocks:
                arguments = [self._define(argument, op) for argument in block.arguments]
                op.blocks.append(Block(arguments, [self.read(inner.operation) for inner in block.operations]))
        op.results = [self._define(result, op) for result in handle.results]
        return op

    def _define(self, handle: Any, producer: ParsedOp) -> Value:
        if (known := self._types.get(handle.type)) is None:
            try:
                known = self._types[handle.type] = parse_type(str(handle.type), self._index_bits)
            except UnsupportedError:
                raise producer.unsupported(f"it has no values of type {handle.type}") from None
        value = self._values[handle] = Value(known, producer)
        return value
