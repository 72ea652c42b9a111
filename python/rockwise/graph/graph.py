"""The graph of one call. Its shapes are concrete: it is what the schedulers make of them that does not depend on sizes.

There are few kinds of node, and the public functions are built from them:

    input      argument number `detail`
    scalar     a Python number, `detail`, that the host evaluates at each call
    position   each element's row-major position
    view       its input under `detail`, a `StridedMap`
    pad        the same, but where that is padding, its second input
    stored     its input, which a kernel of its own computes; `detail` says why
    cast       rounds its input to its dtype; `convert` does not round
    reduce     a tuple for each row of its inputs, by the reducer `detail`; `member` picks from it
    product    the batched matrix product of two `factors`, with the precision `detail`
    call       a result of a whole kernel, whose inputs are like `factors`
    gather     elements of its first input, whose coordinate along the axis of `detail` is its second
    scatter    updates its first input's memory, at its second with its third; `after` reads that memory afterwards
    random     the distribution `detail`, from positions, a seed and an offset
    and the pointwise operations of `kernels.operations`
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.base.errors import UnsupportedError
from rockwise.layout.strided import StridedMap

MAX_NODES = 20_000
MAX_RANK = 32


@dataclass(frozen=True, eq=False)
class Node:
    number: int
    operation: str
    inputs: tuple[Node, ...]
    shape: tuple[int, ...]
    dtype: DType
    detail: Any
    is_rounded: bool  # Whether its values fit its dtype. Those that are computed in a narrow float keep f32's digits.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def storage_dtype(self) -> DType:
        """What holds it between two kernels, so that a cut changes no result."""
        return self.dtype if self.is_rounded else working_dtype(self.dtype)

    def __repr__(self) -> str:
        return f"%{self.number}"

    def __str__(self) -> str:
        detail = [] if self.detail is None else [_describe(self.detail)]
        arguments = ", ".join([*map(repr, self.inputs), *detail])
        return f"{self!r} = {self.operation}({arguments}) : {self.dtype}{list(self.shape)}"


def working_dtype(dtype: DType) -> DType:
    return dtypes.f32 if dtype.is_float and dtype.bits < 32 else dtype


def _describe(detail: Any) -> str:
    if not isinstance(detail, StridedMap):
        return str(detail)
    digits = [
        f"{x.size}:{x.stride}" + (f" valid {x.valid[0]}..{x.valid[1]}" if x.valid else "") for x in detail.sub_axes
    ]
    return f"[{', '.join(digits)}]" + (f" + {detail.offset}" if detail.offset else "")


class Graph:
    """Equal nodes are made once, so common subexpressions are shared from the start."""

    def __init__(self, array_type: type | None = None, device_type: str = "cpu") -> None:
        # For a function of the user's: the class of its arrays, whose habits traced tensors then follow.
        self.array_type, self.device_type = array_type, device_type
        self.update_count = 0
        self._nodes: dict[Hashable, Node] = {}
        self.input_strides: dict[Node, tuple[int, ...]] = {}
        self.joins: dict[
            Node, list[tuple[Node, StridedMap]]
        ] = {}  # The parts of each concatenation, and where they lie.
        self.outputs: list[Node] = []
        self.checked_indices: dict[Node, Node] = {}  # Of each gather and scatter that must check them, as given.
        self.updates: dict[Node, Node] = {}  # The new value of each input that is written in place.

    def add(
        self, operation: str, inputs: Sequence[Node], shape: Sequence[int], dtype: DType, detail: Any = None
    ) -> Node:
        key = operation, tuple(inputs), tuple(shape), dtype, detail
        if key not in self._nodes:
            if len(self._nodes) >= MAX_NODES or len(shape) > MAX_RANK:
                raise UnsupportedError(f"a fusion may have up to {MAX_NODES} nodes, of up to {MAX_RANK} axes each")
            moves = operation in ("view", "pad", "stored", "gather") and all(each.is_rounded for each in inputs)
            is_rounded = moves or operation in ("input", "cast", "bitcast", "call") or working_dtype(dtype) is dtype
            self._nodes[key] = Node(len(self._nodes), *key, is_rounded)
        return self._nodes[key]

    def add_input(self, index: int, shape: Sequence[int], dtype: DType, strides: tuple[int, ...]) -> Node:
        self.input_strides[node := self.add("input", [], shape, dtype, index)] = strides
        return node

    @contextlib.contextmanager
    def being_traced(self) -> Iterator[None]:
        """Tensor functions add their nodes to this graph meanwhile."""
        token = current_graph.set(self)
        try:
            yield
        finally:
            current_graph.reset(token)

    def replace_each(self, operation: str, replacement: Callable[[Node], Node]) -> None:
        """Inputs come first, so `replacement` sees a node on what has replaced its own. It may add nodes."""
        new: dict[Node, Node] = {}
        with self.being_traced():
            for node in self.live_nodes():
                inputs = tuple(new[each] for each in node.inputs)
                same = (
                    node
                    if inputs == node.inputs
                    else self.add(node.operation, inputs, node.shape, node.dtype, node.detail)
                )
                new[node] = replacement(same) if node.operation == operation else same
        self.outputs = [new[node] for node in self.outputs]
        self.joins = {new[x]: [(new[part], at) for part, at in parts] for x, parts in self.joins.items() if x in new}
        self.updates = {target: new[value] for target, value in self.updates.items()}

    def live_nodes(self) -> list[Node]:
        return reachable([*self.outputs, *self.updates, *self.updates.values()])

    def __str__(self) -> str:
        updates = [f"{target!r} <- {value!r}" for target, value in self.updates.items()]
        return "\n".join([*map(str, self.live_nodes()), *updates, f"return {', '.join(map(repr, self.outputs))}"])

    def to_dot(self) -> str:
        """For Graphviz."""
        lines = ["digraph fusion {", "  node [shape=box];"]
        for node in self.live_nodes():
            is_result = node in self.outputs or node in self.updates.values()
            label = f"{node!r} {node.operation}\\n{node.dtype}{list(node.shape)}"
            lines.append(f'  n{node.number} [label="{label}"{", peripheries=2" * is_result}];')
            lines += [f"  n{source.number} -> n{node.number};" for source in node.inputs]
        return "\n".join([*lines, "}"])


current_graph: ContextVar[Graph | None] = ContextVar("rockwise.graph", default=None)  # The one being traced.


def reachable(roots: Iterable[Node], leaves: Container[Node] = ()) -> list[Node]:
    """Inputs before their users, and nothing below the `leaves`."""
    found, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += () if node in leaves else node.inputs
    return sorted(found, key=lambda node: node.number)
