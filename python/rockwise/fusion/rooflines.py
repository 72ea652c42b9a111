"""The least that a planned kernel has to move and to multiply, and so the least time that it can take."""

from __future__ import annotations

import collections
import math
from typing import NamedTuple

from rockwise.base.symbolic import example
from rockwise.fusion.compiled_graph import PlannedKernel
from rockwise.graph.graph import Node
from rockwise.graph.groups import Group
from rockwise.graph.nodes import under_views
from rockwise.graph.op import Kind
from rockwise.graph.primitives import GATHER


class Peak(NamedTuple):
    bytes_per_second: float
    operations_per_second: float  # Of the matrix cores, on 16-bit operands.


class Work(NamedTuple):
    bytes: int
    operations: int  # A multiply-add is two.
    operand_bytes: int  # Of an element that the matrix cores take. Their rate falls with it.

    @staticmethod
    def of(kernel: PlannedKernel) -> Work:
        """For the current examples."""
        group, operations = kernel.group, example(kernel.family.operations(kernel.problem))
        element = group.anchor.inputs[0].dtype.bytes if group.anchor and group.anchor.inputs else 2
        return Work(_bytes_read(group) + _bytes_written(group), operations, element)

    def least_seconds(self, peak: Peak) -> float:
        multiplying = self.operations * self.operand_bytes / 2 / peak.operations_per_second
        return max(self.bytes / peak.bytes_per_second, multiplying)


def _bytes_read(group: Group) -> int:
    """Each array counts once, or less if the kernel reads only a part of it."""
    elements: collections.Counter[Node] = collections.Counter()
    for operand in group.operands_in_memory:
        elements[under_views(operand)[0]] += example(operand.size)
    for each, operands in group.operands.items():
        if each.node.op is GATHER and operands is not None:
            elements[under_views(each.node.inputs[0])[0]] += example(each.node.size)
        elif operands is None and each.indexing:
            elements[each.node] += example(group.length)
    own = sum(min(count, example(node.size)) * node.storage_dtype.bytes for node, count in elements.items())
    return own + (_bytes_read(group.prologue.group) if group.prologue else 0)


def _bytes_written(group: Group) -> int:
    if group.anchor is not None and group.anchor.kind is Kind.OPAQUE:
        return sum(example(math.prod(x.shape)) * x.dtype.bytes for x in group.anchor.attrs.results)
    return sum(example(root.node.size) * store.array.storage_dtype.bytes for root, store in group.writes)
