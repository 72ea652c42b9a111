"""The graph of one call. A size is an integer, or under `torch.compile` perhaps a `Symbolic`."""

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
from rockwise.base.symbolic import Size
from rockwise.graph.op import Kind, Op
from rockwise.layout.strided import StridedMap

MAX_NODES = 20_000
MAX_RANK = 32


@dataclass(eq=False, slots=True)
class Node:
    number: int  # Its place in the program. Inputs come before their users.
    op: Op
    inputs: tuple[Node, ...]
    shape: tuple[Size, ...]
    dtype: DType
    attrs: Any
    is_rounded: bool  # Whether its values fit its dtype. Those that are computed in a narrow float are kept in f32.
    strides: tuple[Size, ...] | None = None  # Its dense order in memory, if it has or gets any. None is row-major.

    @property
    def kind(self) -> Kind:
        return self.op.kind

    @property
    def size(self) -> Size:
        return math.prod(self.shape)

    @property
    def storage_dtype(self) -> DType:
        """What holds it between two kernels, so that storing it changes no result."""
        return self.dtype if self.is_rounded else working_dtype(self.dtype)

    def __repr__(self) -> str:
        return f"%{self.number}"

    def __str__(self) -> str:
        arguments = ", ".join([*map(repr, self.inputs), *([] if self.attrs is None else [str(self.attrs)])])
        return f"{self!r} = {self.op}({arguments}) : {self.dtype}{list(self.shape)}"


def working_dtype(dtype: DType) -> DType:
    return dtypes.f32 if dtype.is_float and dtype.bits < 32 else dtype


class Graph:
    """Equal nodes are made once, so common subexpressions are shared from the start."""

    def __init__(
        self,
        array_type: type | None = None,
        device_type: str = "cpu",
        max_nodes: float | None = None,
        *,
        is_differentiated: bool = False,
    ) -> None:
        # For a function of the user's: the class of its arrays, whose habits traced tensors then follow.
        self.array_type, self.device_type = array_type, device_type
        self.is_differentiated = is_differentiated  # Functions then keep what their gradients need.
        self.unrecorded: set[Node] = set()  # Those that were made while the caller's library recorded no gradients.
        self.update_count, self._max_nodes = 0, max_nodes or MAX_NODES
        self._nodes: dict[Hashable, Node] = {}
        self.joins: dict[Node, list[tuple[Node, StridedMap]]] = {}  # The parts of each concatenation, and their places.
        self.outputs: list[Node] = []
        self.effects: list[Node] = []  # They run even if nothing uses them.
        self.checked_indices: dict[Node, Node] = {}  # Of each gather and scatter that must check them, as given.
        self.updates: dict[Node, Node] = {}  # The new value of each input that is written in place.

    def add(self, op: Op, inputs: Sequence[Node], shape: Sequence[Size], dtype: DType, attrs: Any = None) -> Node:
        key = op, tuple(inputs), tuple(shape), dtype, attrs
        if (node := self._nodes.get(key)) is None:
            if len(self._nodes) >= self._max_nodes or len(shape) > MAX_RANK:
                raise UnsupportedError(f"a fusion may have up to {MAX_NODES} nodes, of up to {MAX_RANK} axes each")
            if not (op.only_moves or op.kind in (Kind.SOURCE, Kind.OPAQUE)) and any(
                each.dtype in dtypes.WIDE_UNSIGNED for each in inputs
            ):
                raise UnsupportedError(f"{op} does not compute on u16, u32 or u64; convert them with astype or bitcast")
            is_rounded = working_dtype(dtype) is dtype or op.is_rounded(inputs)
            node = self._nodes[key] = Node(len(self._nodes), *key, is_rounded)
        return node

    @contextlib.contextmanager
    def being_traced(self) -> Iterator[None]:
        """Tensor functions add their nodes to this graph meanwhile."""
        token = current_graph.set(self)
        try:
            yield
        finally:
            current_graph.reset(token)

    def rewritten(self, replace: Callable[[Node, Node, dict[Node, Node]], Node]) -> Graph:
        """A new graph, in the same order. It is the current one while `replace` runs.

        `replace` takes each live node, its copy on what has replaced its inputs, and the replacements so far.
        """
        graph, new = Graph(self.array_type, self.device_type, math.inf), dict[Node, Node]()
        with graph.being_traced():
            for node in self.live_nodes():
                copy = graph.add(node.op, [new[each] for each in node.inputs], node.shape, node.dtype, node.attrs)
                if copy.number == len(graph._nodes) - 1:  # An equal node that has users keeps its own.
                    copy.strides = node.strides
                if node in self.joins and all(part in new for part, _ in self.joins[node]):
                    graph.joins[copy] = [(new[part], window) for part, window in self.joins[node]]
                new[node] = replace(node, copy, new)
        graph.outputs, graph.effects = ([new[node] for node in nodes] for nodes in (self.outputs, self.effects))
        graph.updates = {new[target]: new[value] for target, value in self.updates.items()}
        return graph

    def all_nodes(self) -> list[Node]:
        return list(self._nodes.values())

    def live_nodes(self) -> list[Node]:
        return reachable([*self.outputs, *self.effects, *self.updates, *self.updates.values()])

    def __str__(self) -> str:
        updates = [f"{target!r} <- {value!r}" for target, value in self.updates.items()]
        return "\n".join([*map(str, self.live_nodes()), *updates, f"return {', '.join(map(repr, self.outputs))}"])

    def to_dot(self) -> str:
        """For Graphviz."""
        lines = ["digraph fusion {", "  node [shape=box];"]
        for node in self.live_nodes():
            is_result = node in self.outputs or node in self.updates.values()
            label = f"{node!r} {node.op}\\n{node.dtype}{list(node.shape)}"
            lines.append(f'  n{node.number} [label="{label}"{", peripheries=2" * is_result}];')
            lines += [f"  n{source.number} -> n{node.number};" for source in node.inputs]
        return "\n".join([*lines, "}"])


current_graph: ContextVar[Graph | None] = ContextVar("rockwise.graph", default=None)  # The one being traced.


def traced_graph() -> Graph:
    graph = current_graph.get()
    assert graph is not None
    return graph


def reachable(roots: Iterable[Node], leaves: Container[Node] = ()) -> list[Node]:
    """Inputs before their users, and nothing below the `leaves`."""
    found, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += () if node in leaves else node.inputs
    return sorted(found, key=lambda node: node.number)


def users_of(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """In the order of the program. The nodes must hold all their inputs."""
    users: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        for each in dict.fromkeys(node.inputs):
            users[each].append(node)
    return users
