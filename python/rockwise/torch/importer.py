"""Imports a whole ATen graph. A run of nodes that stay with PyTorch becomes one call to the host."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from rockwise.base import dtypes
from rockwise.base.dtypes import as_dtype
from rockwise.base.symbolic import is_zero
from rockwise.graph import nodes
from rockwise.graph.aliasing import as_update
from rockwise.graph.graph import Graph, Node
from rockwise.graph.index_checks import check_unread_indices
from rockwise.graph.op import Kind
from rockwise.graph.opaque import OBJECT, HostFunction, ResultType, call_host
from rockwise.graph.primitives import SCALAR, VIEW, Conversion, PartialUpdate
from rockwise.graph.tensor import Tensor
from rockwise.layout.strided import StridedMap
from rockwise.ops.pointwise_op import Pointwise
from rockwise.torch.examples import is_dense, memory_order, value_of
from rockwise.torch.host_calls import HostGraph, number_from_bits
from rockwise.torch.sizes import Sizes
from rockwise.torch.support import Support, views_under


class AtenGraph:
    """What holds for any sizes: which nodes kernels read, and which of their results PyTorch needs.

    `inputs` are its placeholders and its constant tensors. The first `array_count` are the arrays that kernels read.
    """

    def __init__(self, module: Any, sizes: Sizes, support: Support) -> None:
        self.module, self.sizes, self.support = module, sizes, support
        every, lowered = list(module.graph.nodes), support.lowered
        self.computed = [x for x in every if x in lowered and x not in support.views]
        ours = {*lowered, *support.updates}
        calls = [x for x in every if x.op not in ("placeholder", "get_attr") and x not in ours]
        self.on_host = dict.fromkeys(x for x in calls if not sizes.knows(value_of(x)))
        self.read_by_kernels = set(self._sources([*self.computed, *support.updates]))
        self.read_by_host = set(self._sources(self.on_host))
        given = [
            x for x in every if x.op == "placeholder" or (x.op == "get_attr" and isinstance(value_of(x), torch.Tensor))
        ]
        self.inputs = sorted(given, key=lambda node: not self.is_array(node))
        self.array_count = sum(map(self.is_array, given))

    def _sources(self, readers: Iterable[Any]) -> Iterator[Any]:
        """What they read, through any views."""
        pending, seen = [x for node in readers for x in node.all_input_nodes], set()
        while pending:
            if (node := pending.pop()) not in seen and not self.sizes.knows(value_of(node)):
                seen.add(node)
                if node in self.support.views:
                    pending += node.all_input_nodes
                else:
                    yield node

    def is_array(self, node: Any) -> bool:
        """Whether kernels read it from memory."""
        return node in self.read_by_kernels and getattr(value_of(node), "device", None) == self.support.device

    def is_scalar(self, node: Any) -> bool:
        """Whether kernels take it as an argument, since it is one number on the host."""
        return node in self.read_by_kernels and isinstance(value_of(node), torch.Tensor) and not self.is_array(node)

    def array_type(self, node: Any) -> ResultType:
        value = value_of(node)
        return ResultType(self.sizes.all_of(value.shape), as_dtype(value.dtype), self.sizes.all_of(value.stride()))

    def imported(self) -> Graph:
        """For the current examples. Its first output is the tuple of the ATen graph's outputs."""
        with (graph := Graph(max_nodes=math.inf)).being_traced():
            _Importer(self, graph).run()
            check_unread_indices(graph)
        return graph


class _Importer:
    def __init__(self, aten: AtenGraph, graph: Graph) -> None:
        self._aten, self._support, self._graph = aten, aten.support, graph
        self._traced: dict[Any, Any] = {}  # The tensor, or the list of them, for kernels.
        self._objects: dict[Any, Node] = {}  # What the host reads.
        self._new: set[Any] = set()  # Those of the objects that kernels write to new memory.
        first = len(aten.inputs)
        self._sizes = [nodes.argument(first + x, (), dtypes.u8, None) for x in range(len(aten.sizes.names))]

    def run(self) -> None:
        aten, pending = self._aten, list[Any]()
        for position, node in enumerate(aten.inputs):
            self._objects[node] = nodes.argument(position, *(aten.array_type(node) if aten.is_array(node) else OBJECT))
            self._traced |= {node: Tensor(self._objects[node])} if aten.is_array(node) else {}
        self._call_host([], list(filter(aten.is_scalar, aten.inputs)))
        computed = set(aten.computed)
        for node in aten.module.graph.nodes:
            if node in computed or node in self._support.updates:
                self._call_host(pending, pending)
                pending = []
                (self._compute if node in computed else self._update)(node)
            elif node in aten.on_host:
                pending.append(node)
        self._return(pending)

    def _value(self, node: Any) -> Any:
        if node not in self._traced:
            if node not in self._support.views:
                return self._aten.sizes.of(value_of(node))
            for view in (*views_under(node, self._support.views, self._traced), node):
                self._traced[view] = self._trace(view)
        return self._traced[node]

    def _trace(self, node: Any) -> Any:
        """Where a guard makes a size 0 or 1, a lowering may give either form. The node's users expect PyTorch's."""
        value = self._support.lowered[node].trace(self._value)
        if not isinstance(value, Tensor):
            return value
        shape = self._aten.sizes.all_of(value_of(node).shape)
        if repr(shape) == repr(value.shape):
            return value
        assert all(is_zero(a - b) for a, b in zip(shape, value.shape, strict=True)), (node, shape, value.shape)
        return Tensor(nodes.add(VIEW, [value.node], shape, value.node.dtype, StridedMap.identity(math.prod(shape))))

    def _compute(self, node: Any) -> None:
        value = self._traced[node] = self._trace(node)
        if node in self._aten.read_by_host:
            self._objects[node] = nodes.copy(value.node, "PyTorch needs it", is_unique=True)
            self._objects[node].strides = self._aten.array_type(node).strides
            if not isinstance(value.node.op, PartialUpdate):  # That may end in its argument's own memory.
                self._traced[node] = Tensor(self._objects[node])
                self._new.add(node)
        if (
            isinstance(value, Tensor)
            and isinstance(value.node.op, Conversion | Pointwise)
            and _is_permuted(value_of(node))
        ):
            value.node.strides = self._aten.array_type(node).strides  # Such as channels last, should it be stored.

    def _update(self, copy: Any) -> None:
        target, value = self._objects[copy.args[0]], self._value(copy.args[1]).node
        before = value
        while isinstance(before.op, PartialUpdate):
            before = before.inputs[0]
        self._graph.updates[target] = value if before is target or value.kind is Kind.POINTWISE else as_update(value)
        self._objects[copy] = nodes.argument(target.attrs.position, *OBJECT)  # Only the graph's output names it.

    def _call_host(self, calls: Sequence[Any], candidates: Sequence[Any]) -> None:
        """Kernels or later calls may want the values of the candidates."""
        if not candidates:
            return
        aten, host, inside = self._aten, self._host_graph(calls), set(calls)
        objects = [x for x in calls if any(y in aten.on_host and y not in inside for y in aten.support.readers(x))]
        arrays, scalars = (list(filter(is_wanted, candidates)) for is_wanted in (aten.is_array, aten.is_scalar))
        results = [*map(host.value, objects), *map(host.for_kernels, arrays), *map(host.as_scalar, scalars)]
        types = [*[OBJECT] * len(objects), *map(aten.array_type, arrays), *[OBJECT] * len(scalars)]
        function = HostFunction(str(candidates[0].target), host.function(results), tuple(x.name for x in scalars))
        made = iter(call_host(function, self._inputs_of(host), types))
        self._objects |= dict(zip(objects, made, strict=False))
        self._traced |= dict(zip(arrays, map(Tensor, made), strict=False))
        for node, result in zip(scalars, made, strict=True):
            dtype = as_dtype(value_of(node).dtype)
            number = nodes.Literal.of(number_from_bits(node.name, dtype))
            self._traced[node] = Tensor(nodes.cast(nodes.add(SCALAR, result.inputs, (), dtype, number), dtype))

    def _return(self, calls: Sequence[Any]) -> None:
        *others, output = calls
        host = self._host_graph(others)
        function = HostFunction(
            "outputs", host.function([torch.fx.map_arg(output.args[0], host.value)]), gives_outputs=True
        )
        self._graph.outputs = call_host(function, self._inputs_of(host), [OBJECT])

    def _host_graph(self, calls: Sequence[Any]) -> HostGraph:
        host = HostGraph(self._aten.module, self._aten.sizes, self._support.views, self._new.__contains__)
        for node in calls:
            host.add(node)
        return host

    def _inputs_of(self, host: HostGraph) -> list[Node]:
        return [*map(self._objects.__getitem__, host.inputs), *self._sizes]


def _is_permuted(tensor: Any) -> bool:
    return memory_order(tensor) is not None and is_dense(tensor)
