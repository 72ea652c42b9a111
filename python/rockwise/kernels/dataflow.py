"""Writes a group as a list of steps on buffers. It still has its sizes, which `abstraction` takes out."""

from __future__ import annotations

from typing import Any, NamedTuple

from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.base.errors import UnsupportedError
from rockwise.base.symbolic import Size
from rockwise.graph.graph import working_dtype
from rockwise.graph.groups import Group, Store
from rockwise.graph.indexed_nodes import IndexedNode
from rockwise.graph.lookups import Lookup
from rockwise.graph.nodes import under_views
from rockwise.graph.op import Kind, Op
from rockwise.graph.primitives import (
    BITCAST,
    CAST,
    CONVERT,
    COPY,
    GATHER,
    OVERWRITE,
    PAD,
    POSITION,
    SCALAR,
    SCATTER,
    VIEW,
)
from rockwise.kernels.family import Arguments, Buffer, operand_buffer
from rockwise.kernels.spec import ACCUMULATOR, IS_POSITION, LOAD, Step
from rockwise.layout.strided import Indexing, StridedMap, SubAxis, compose
from rockwise.ops.pointwise import WHERE


class MemoryAccess(NamedTuple):
    """From the flat iteration index to offsets in a buffer, or with no buffer to plain positions."""

    buffer: Buffer | None
    indexing: Indexing
    may_be_padding: bool = False  # Whether a pad lies on the way, even one of no width.
    lookup: Lookup | None = None  # For a gather or a scatter, whose `indexing` is that of the index 0.

    @property
    def element_bytes(self) -> int:
        return self.buffer.dtype.bytes if self.buffer else 0

    @property
    def is_vector(self) -> bool:
        """Whether the array has at most one axis, as a bias does."""
        return self.buffer is not None and len(self.buffer.shape) <= 1


class Written(NamedTuple):
    step: int
    access: MemoryAccess
    is_per_row: bool


class Dataflow(NamedTuple):
    """The attributes of a load or a gather are a `MemoryAccess`, and those of a scalar are its value or its bits."""

    sizes: tuple[Size, Size] | None
    length: Size
    steps: tuple[Step, ...]
    writes: tuple[Written, ...]
    operands: tuple[Buffer, ...]  # Those that its matmuls read from memory.

    @property
    def reads(self) -> list[MemoryAccess]:
        return [step.attrs for step in self.steps if step.op is LOAD or step.op is GATHER]

    @property
    def accesses(self) -> list[MemoryAccess]:
        """The writes first."""
        return [written.access for written in self.writes] + self.reads


def carrier_of(dtype: DType) -> DType:
    """The dtype in which a scalar is passed."""
    return dtype if dtype.is_float else dtypes.i64


def dataflow_of(group: Group, arguments: Arguments) -> Dataflow:
    operands = tuple(operand_buffer(arguments, node) for node in group.operands_in_memory)
    builder = _Builder(group, arguments)
    writes = tuple(builder.written(root, store) for root, store in group.writes)
    return Dataflow(group.sizes, group.length, tuple(builder.steps), writes, operands)


def value_of(group: Group, arguments: Arguments) -> tuple[Dataflow, int]:
    """For a prologue: the group without its one write, and the step that gives what it would have written."""
    ((root, _),), builder = group.writes, _Builder(group, arguments)
    result = builder.value(root, root.node.dtype)
    return Dataflow(group.sizes, group.length, tuple(builder.steps), (), ()), result


class _Builder:
    def __init__(self, group: Group, arguments: Arguments) -> None:
        self._group, self._arguments, self._padded = group, arguments, _below_pads(group)
        self.steps: dict[Step, int] = {}
        self._in_order: list[Step] = []
        self._values: dict[IndexedNode, int] = {}
        for each, operands in group.operands.items():
            if operands is not None:
                self._values[each] = self._compute(each, [self._values[x] for x in operands if x.indexing])
            elif each.indexing:
                self._values[each] = self._load(each)

    def value(self, root: IndexedNode, dtype: DType) -> int:
        return self._unwidened(self._values[root], dtype)

    def written(self, root: IndexedNode, store: Store) -> Written:
        sizes, step = self._group.sizes, self._values[root]
        is_per_row = sizes is not None and self._group.scan is None and root.node.size == sizes[0]
        if root.node.op is SCATTER:
            return Written(step, self._indexed_access(root), is_per_row)
        buffer, windows = self._arguments.buffer(store.array), [store.window] if store.window else []
        access = MemoryAccess(buffer, compose(root.indexing, *windows, buffer.to_offsets))
        return Written(self._unwidened(step, buffer.dtype), access, is_per_row)

    def _add(self, op: Op, dtype: DType, *inputs: int, attrs: Any = None) -> int:
        number = self.steps.setdefault(step := Step(op, dtype, inputs, attrs), len(self.steps))
        self._in_order += [step] * (number == len(self._in_order))
        return number

    def _as(self, step: int, source: DType, dtype: DType) -> int:
        if source is dtype or self._in_order[step := self._unwidened(step, dtype)].dtype is dtype:
            return step
        return self._add(CAST, dtype, step)

    def _unwidened(self, number: int, dtype: DType) -> int:
        """For a value that is about to become `dtype`. A trip through f32 and back would change the bits of a NaN."""
        step = self._in_order[number]
        if step.op is CAST and step.dtype is working_dtype(dtype) and self._in_order[step.inputs[0]].dtype is dtype:
            return step.inputs[0]
        if dtype is dtypes.e8m0 and step.dtype is not dtype:
            raise UnsupportedError("nothing can be rounded to e8m0; use astype to widen it, or bitcast it to u8")
        return number

    def _indexed_access(self, each: IndexedNode) -> MemoryAccess:
        buffer = self._arguments.buffer(under_views(each.node.inputs[0])[0])
        lookup = Lookup.of(each.node, each.indexing, buffer.to_offsets)
        return MemoryAccess(buffer, compose(lookup.starts, *lookup.below), each in self._padded, lookup)

    def _load(self, each: IndexedNode) -> int:
        buffer = self._arguments.buffer(each.node)
        access = MemoryAccess(buffer, compose(each.indexing, buffer.to_offsets), each in self._padded)
        return self._as(self._add(LOAD, buffer.dtype, attrs=access), buffer.dtype, working_dtype(each.node.dtype))

    def _compute(self, each: IndexedNode, inputs: list[int]) -> int:
        node, op, dtype = each.node, each.node.op, working_dtype(each.node.dtype)
        if node in self._group.matmuls:
            return self._add(ACCUMULATOR, dtype, attrs=self._group.matmuls.index(node))
        if op is SCALAR:
            return self._add(SCALAR, dtype, attrs=self._arguments.scalar(node.attrs, carrier_of(dtype)))
        if op is POSITION:
            return self._add(LOAD, dtype, attrs=MemoryAccess(None, each.indexing, each in self._padded))
        if op in (VIEW, COPY, OVERWRITE):
            return inputs[0]
        if op is GATHER:
            stored = under_views(node.inputs[0])[0].storage_dtype
            return self._as(self._add(GATHER, stored, *inputs, attrs=self._indexed_access(each)), stored, dtype)
        if op is SCATTER:
            return self._add(SCATTER, dtype, inputs[0], self._unwidened(inputs[1], node.dtype), attrs=node.attrs.method)
        if op is PAD:
            # With all positions at 0, only the masks are left to compute, once for each vector.
            zeros = compose(each.operands()[0].indexing, StridedMap.flat([SubAxis(node.inputs[0].size, 0)]))
            positions = self._add(LOAD, dtypes.i32, attrs=MemoryAccess(None, zeros, True))
            return self._add(WHERE, dtype, self._add(IS_POSITION, dtypes.bool_, positions), *inputs)
        source = working_dtype(node.inputs[0].dtype)
        if op is CONVERT:
            return self._as(inputs[0], source, dtype)
        if op is CAST:
            return self._as(self._as(inputs[0], source, node.dtype), node.dtype, dtype)
        if op is BITCAST:
            exact = self._as(inputs[0], source, node.inputs[0].dtype)
            return self._as(self._add(BITCAST, node.dtype, exact), node.dtype, dtype)
        attrs = self._group.reduced_axis if op.kind is Kind.REDUCTION else node.attrs
        return self._add(op, dtype, *inputs, attrs=attrs)


def _below_pads(group: Group) -> set[IndexedNode]:
    found: set[IndexedNode] = set()
    for each, operands in reversed(group.operands.items()):
        if operands and each in found:
            found.update(operands)
        elif operands and each.node.op is PAD:
            found.add(operands[0])
    return found
