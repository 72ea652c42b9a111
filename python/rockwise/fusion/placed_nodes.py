"""Follows pointwise work through views, and turns it into the steps that an attention kernel computes on a tile."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from rockwise.base import dtypes
from rockwise.graph.graph import Node
from rockwise.graph.op import Kind
from rockwise.graph.primitives import OVERWRITE, VIEW
from rockwise.graph.vectorization import is_elementwise
from rockwise.layout.strided import StridedMap, compose
from rockwise.ops.attention.subgraphs import Extraction


class Placed(NamedTuple):
    """The map goes from the row-major position in the kernel's own axes to that in the node."""

    node: Node
    map: StridedMap

    def inputs(self) -> list[Placed]:
        """Of a pointwise node."""
        return [Placed(x, self.map) for x in self.node.inputs]

    def under_view(self) -> Placed | None:
        whole, *rest = compose((self.map,), self.node.attrs)
        return None if rest else Placed(self.node.inputs[0], whole)


def is_pointwise_in(source: Placed, result: Placed, between: Container[Node]) -> bool:
    """Whether each element of the result depends only on its own of the source. `between` is what follows from that."""
    pending, seen = [result], set[Placed]()
    while pending:
        if (x := pending.pop()) in seen or x.node not in between:
            continue
        seen.add(x)
        if x.node.op is VIEW and (below := x.under_view()):
            pending.append(below)
        elif is_elementwise(x.node) and x.node.dtype is not dtypes.f64:
            pending += x.inputs()
        elif x != source:
            return False
    return True


def add_steps(extraction: Extraction, result: Placed, between: Container[Node], read: Callable[[Placed], int]) -> int:
    """For a result that `is_pointwise_in` a source. `read` gives the steps of that, and of the other operands."""

    @functools.cache
    def step(x: Placed) -> int:
        node = x.node
        if node in between and node.op is VIEW:
            return step(x.under_view())
        if node in between and is_elementwise(node):
            return extraction.step(node.op, node.dtype, *map(step, x.inputs()), attrs=node.attrs)
        return read(x)

    return step(result)


def first_write_of_a_kernel(live: Sequence[Node]) -> float:
    """The number of the first update by a user's kernel. No read may move past it."""
    return next((x.number for x in live if x.op is OVERWRITE and x.inputs[1].kind is Kind.OPAQUE), math.inf)
