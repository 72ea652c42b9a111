"""Turns a function that was traced on single numbers into one on whole arrays of them, as `vmap` does."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from rockwise.base.errors import UnsupportedError
from rockwise.base.symbolic import Size
from rockwise.graph import nodes
from rockwise.graph.differentiation import Composite
from rockwise.graph.graph import Node, reachable, traced_graph
from rockwise.graph.lookups import with_length
from rockwise.graph.op import Kind
from rockwise.graph.primitives import CAST, CONVERT, COPY, GATHER, MEMBER, VIEW
from rockwise.layout.strided import StridedMap, SubAxis
from rockwise.runtime.memory import row_major_strides


def is_elementwise(node: Node) -> bool:
    """Whether a kernel can compute it from its inputs' tiles alone."""
    is_special = node.op in (COPY, MEMBER) or isinstance(node.op, Composite) or node.op.run_length > 1
    return node.kind is Kind.POINTWISE and not is_special


class Vectorization:
    """Each node that depends on the stand-ins gets new leading axes, of length 1 where it does not vary.

    `coordinates` stand for the position along each of those axes, and `values` for the elements of other nodes.
    """

    def __init__(self, shape: Sequence[Size], coordinates: Sequence[Node], values: Mapping[Node, Node]) -> None:
        self._shape, self._coordinates, self._rank = shape, list(coordinates), len(shape)
        self._new = dict(values)
        self.made: set[Node] = set()
        for axis, each in enumerate(coordinates):
            self._new[each] = self._noted(
                nodes.convert(nodes.position(with_length([1] * self._rank, axis, shape[axis])), each.dtype)
            )
        graph = traced_graph()
        self._dependents, self._follow_values = set(self._new), set(values)
        for node in graph.all_nodes()[min(x.number for x in self._new) :]:
            for found in (self._dependents, self._follow_values):
                found.update([] if found.isdisjoint(node.inputs) else [node])
        for node in self._dependents:  # Their vectorized forms check the indices.
            graph.checked_indices.pop(node, None)

    def __call__(self, result: Node) -> Node:
        leaves = {x for node in self._dependents for x in node.inputs} - self._dependents
        for node in reachable([result], {*leaves, *self._new}) if result in self._dependents else ():
            if node in self._dependents and node not in self._new:
                self._new[node] = self._vectorized(node)
        return self._with_axes(result)

    def _with_axes(self, node: Node) -> Node:
        return self._new.get(node) or nodes.reshape(node, (*[1] * self._rank, *node.shape))

    def _noted(self, node: Node) -> Node:
        self.made.add(node)
        return node

    def _vectorized(self, node: Node) -> Node:
        inputs = list(map(self._with_axes, node.inputs))
        if isinstance(node.op, Composite):
            return inputs[0]
        leading = [next((x.shape[axis] for x in inputs if x.shape[axis] != 1), 1) for axis in range(self._rank)]
        shape = *leading, *node.shape
        if node.op is VIEW:
            sub_axes = SubAxis(math.prod(leading), node.inputs[0].size), *node.attrs.sub_axes
            return nodes.add(VIEW, inputs, shape, node.dtype, StridedMap.flat(sub_axes, node.attrs.offset))
        attrs = node.attrs
        if node.op is GATHER and node.inputs[0] not in self._follow_values:
            if view := self._as_view(node, inputs[0], shape):
                return view
            attrs = attrs._replace(axis=attrs.axis + self._rank)
        elif not is_elementwise(node):
            raise UnsupportedError(
                f"a score or mask function must be pointwise, and may index the arrays that it captures; {node.op} "
                "of its arguments is neither"
            )
        spread = [nodes.broadcast(x, (*leading, *x.shape[self._rank :])) for x in inputs]
        return self._noted(nodes.add(node.op, spread, shape, node.dtype, attrs))

    def _as_view(self, gather: Node, source: Node, shape: Sequence[Size]) -> Node | None:
        """An index that is a coordinate only walks along the array."""
        index, along = gather.inputs[1], gather.attrs.axis + self._rank
        while index.op is VIEW or (index.op in (CAST, CONVERT) and _is_wide_integer(index)):
            index = index.inputs[0]
        if index not in self._coordinates or shape[along] != 1:
            return None
        if self._shape[axis := self._coordinates.index(index)] > source.shape[along]:
            return None
        strides = [
            stride * (size != 1) for size, stride in zip(source.shape, row_major_strides(source.shape), strict=True)
        ]
        strides[axis] += strides[along]
        return nodes.strided(source, shape, strides)


def _is_wide_integer(node: Node) -> bool:
    return not node.dtype.is_float and node.dtype.bits >= node.inputs[0].dtype.bits
