"""Writes a group as a list of steps on buffers, with its sizes still concrete."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.base.errors import UnsupportedError
from rockwise.fusion.segmentation import Destination, Group
from rockwise.graph.graph import Node, working_dtype
from rockwise.graph.indexed_nodes import IndexedNode
from rockwise.graph.lookups import Lookup
from rockwise.graph.nodes import under_views
from rockwise.graph.operands import as_factor
from rockwise.kernels.segment import Step
from rockwise.layout.strided import Indexing, StridedMap, SubAxis, compose
from rockwise.runtime.memory import Layout


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array of a call: an argument, an output or a temporary."""

    place: Destination
    layout: Layout
    is_aligned: bool = True
    shift: int = 0  # For a view of that array, the bytes from its address to the view's.

    @property
    def level(self) -> StridedMap:
        return StridedMap.flat(map(SubAxis, self.layout.shape, self.layout.strides))

    def seen_as(self, node: Node) -> Buffer:
        """For a strided view of the node that this buffer holds."""
        factor = as_factor(node, self.layout.strides)
        assert factor is not None
        layout = self.layout.view(node.shape, factor.strides)
        return Buffer(self.place, layout, self.is_aligned, shift=factor.offset * node.dtype.bytes)


class MemoryAccess(NamedTuple):
    """From the flat iteration index to offsets in a buffer, or with no buffer to plain positions."""

    buffer: Buffer | None
    indexing: Indexing
    may_be_padding: bool = False  # Whether a pad lies on the way, even one of no width.
    lookup: Lookup | None = None  # For a gather or a scatter, whose `indexing` is that of the index 0.

    @property
    def element_bytes(self) -> int:
        return self.buffer.layout.dtype.bytes if self.buffer else 0

    @property
    def is_vector(self) -> bool:
        """Whether the array has at most one axis, as a bias does."""
        return self.buffer is not None and len(self.buffer.layout.shape) <= 1


class Program:
    """The `detail` of a load or a gather is a `MemoryAccess`, and that of a scalar is its `Literal`."""

    def __init__(self, group: Group, buffers: dict[Destination, Buffer], cuts: dict[Node, str]) -> None:
        self._buffers, self._cuts, self._product = buffers, cuts, group.product
        self.factors = [self._factor(node) for node in group.product.inputs] if group.product else []
        self.steps: list[Step] = []
        self._numbers: dict[Step, int] = {}
        self._padded = _below_pads(group)
        values: dict[IndexedNode, int] = {}
        for visit, operands in group.visits.items():
            if operands is not None:
                values[visit] = self._inner(visit, [values[x] for x in operands if x.indexing])
            elif visit.indexing:
                values[visit] = self._leaf(visit)
        self.writes = []
        for visit, destination in group.writes:
            if visit.node.operation == "scatter":
                self.writes.append((values[visit], self._indexed_reach(visit)))
                continue
            windows = [destination.window] if destination.window else []
            whole = visit._replace(indexing=compose(visit.indexing, *windows))
            value = self._unwidened(values[visit], buffers[destination].layout.dtype)
            self.writes.append((value, self._reach(whole, buffers[destination])))

    @property
    def reaches(self) -> list[MemoryAccess]:
        """The writes first."""
        reads = [step.detail for step in self.steps if step.operation in ("load", "gather")]
        return [reach for _, reach in self.writes] + reads

    def _add(self, operation: str, dtype: DType, *inputs: int, detail: Any = None) -> int:
        if (step := Step(operation, dtype, inputs, detail)) not in self._numbers:
            self._numbers[step] = len(self.steps)
            self.steps.append(step)
        return self._numbers[step]

    def _as(self, step: int, source: DType, dtype: DType) -> int:
        if source is dtype or self.steps[step := self._unwidened(step, dtype)].dtype is dtype:
            return step
        return self._add("cast", dtype, step)

    def _unwidened(self, number: int, dtype: DType) -> int:
        """For a value that is about to become `dtype`. A trip through f32 and back would change the bits of a NaN."""
        step = self.steps[number]
        if (
            step.operation == "cast"
            and step.dtype is working_dtype(dtype)
            and self.steps[step.inputs[0]].dtype is dtype
        ):
            return step.inputs[0]
        if dtype is dtypes.e8m0 and step.dtype is not dtype:
            raise UnsupportedError("nothing can be rounded to e8m0; use astype to widen it, or bitcast it to u8")
        return number

    def _reach(self, visit: IndexedNode, buffer: Buffer, may_be_padding: bool = False) -> MemoryAccess:
        return MemoryAccess(buffer, compose(visit.indexing, buffer.level), may_be_padding)

    def _indexed_reach(self, visit: IndexedNode) -> MemoryAccess:
        buffer = self._buffers[self._place_of(under_views(visit.node.inputs[0])[0])]
        lookup = Lookup.of(visit.node, visit.indexing, buffer.level)
        return MemoryAccess(buffer, compose(lookup.starts, *lookup.below), visit in self._padded, lookup)

    def _place_of(self, node: Node) -> Destination:
        return Destination("temporary", node.number) if node in self._cuts else Destination("input", node.detail)

    def _factor(self, node: Node) -> Buffer:
        return self._buffers[self._place_of(under_views(node)[0])].seen_as(node)

    def _leaf(self, visit: IndexedNode) -> int:
        node, is_padded = visit.node, visit in self._padded
        if node is self._product:
            return self._add("product", node.dtype, detail=node.detail)
        if node in self._cuts or node.operation == "input":
            place = self._place_of(node)
            dtype = self._buffers[place].layout.dtype
            loaded = self._add("load", dtype, detail=self._reach(visit, self._buffers[place], is_padded))
            return self._as(loaded, dtype, working_dtype(node.dtype))
        if node.operation == "scalar":
            return self._add("scalar", working_dtype(node.dtype), detail=node.detail)
        return self._add("load", node.dtype, detail=MemoryAccess(None, visit.indexing, is_padded))

    def _inner(self, visit: IndexedNode, inputs: list[int]) -> int:
        node, dtype = visit.node, working_dtype(visit.node.dtype)
        source = working_dtype(node.inputs[0].dtype)
        match node.operation:
            case "view" | "stored" | "after":
                return inputs[0]
            case "gather":
                stored = under_views(node.inputs[0])[0].storage_dtype
                return self._as(self._add("gather", stored, *inputs, detail=self._indexed_reach(visit)), stored, dtype)
            case "scatter":
                return self._add("scatter", dtype, *inputs, detail=node.detail.method)
            case "pad":
                position_type = dtypes.i32 if node.inputs[0].size < 2**31 else dtypes.i64
                positions = self._add(
                    "load", position_type, detail=MemoryAccess(None, visit.operands()[0].indexing, True)
                )
                return self._add("where", dtype, self._add("is_position", dtypes.bool_, positions), *inputs)
            case "convert":
                return self._as(inputs[0], source, dtype)
            case "cast":
                return self._as(self._as(inputs[0], source, node.dtype), node.dtype, dtype)
            case "bitcast":
                exact = self._as(inputs[0], source, node.inputs[0].dtype)
                return self._as(self._add("bitcast", node.dtype, exact), node.dtype, dtype)
        return self._add(node.operation, dtype, *inputs, detail=node.detail)


def _below_pads(group: Group) -> set[IndexedNode]:
    found: set[IndexedNode] = set()
    for visit, operands in reversed(group.visits.items()):
        if operands and visit in found:
            found.update(operands)
        elif operands and visit.node.operation == "pad":
            found.add(operands[0])
    return found
