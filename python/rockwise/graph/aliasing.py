"""Updates in place, and the views that share them. The graph itself has only values.

A view remembers how it was taken. An update of a view becomes a new value of the whole array, and a view is taken again
when its array has a new value.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from rockwise.base.errors import UnsupportedError
from rockwise.graph import nodes
from rockwise.graph.graph import Graph, Node, reachable
from rockwise.graph.operands import strides_of_view
from rockwise.graph.primitives import CAST, GATHER, INPUT, VIEW, PartialUpdate
from rockwise.runtime.memory import row_major_strides

_UPDATE = "update"
_AMBIGUOUS = (
    "an array and its reshaped form are both used after an update of one, and whether they share memory depends on "
    "the library and on the order of the axes in memory; write y = y + z, or reshape after the update"
)


class View(NamedTuple):
    """How an array is taken from another."""

    source: Storage
    nodes: Sequence[Node]  # The view node, unless it changes nothing.
    put_back: Callable[[Node, Node], Node] | None  # The source's value, with new values for the view. None: a copy.
    may_copy: bool = False  # A reshape copies where no strides can describe it.
    is_ambiguous: bool = False  # Whether that cannot be told.


class Storage:
    """The current value of a traced array."""

    def __init__(self, graph: Graph, node: Node, view: View | None = None, *, is_input: bool = False) -> None:
        self.graph, self.input = graph, node if is_input else None
        self._node, self._first, self._view = node, node, view
        self._taken_from = view.source.read() if view else None
        self._is_unknown, self._update_count = False, graph.update_count

    @property
    def is_updated(self) -> bool:
        return self.input is not None and self._node is not self.input

    def read(self) -> Node:
        if self._update_count != self.graph.update_count:
            for storage in self._chain():
                storage._take_again()
        if self._is_unknown:
            raise UnsupportedError(_AMBIGUOUS)
        return self._node

    def write(self, value: Node) -> None:
        self.read()
        storage = self
        self.graph.update_count += 1
        while view := storage._shared_view():
            if view.put_back is None or view.is_ambiguous:
                if view.is_ambiguous:
                    view.source._chain()[0]._forget()
                storage._view = None
                break
            value, storage = view.put_back(view.source._node, value), view.source
        if storage.input is not None:
            is_partial = isinstance(value.op, PartialUpdate) and value.inputs[0] is storage._node
            value = self.graph.updates[storage.input] = value if is_partial else as_update(value)
        storage._node = value

    def _forget(self) -> None:
        if self.input is not None:
            raise UnsupportedError(_AMBIGUOUS)
        self._is_unknown = True

    def _chain(self) -> list[Storage]:
        """From the whole array down to this view of it."""
        chain = [self]
        while view := chain[-1]._view:
            chain.append(view.source)
        return chain[::-1]

    def _take_again(self) -> None:
        self._update_count = self.graph.update_count
        is_stale = self._view and (self._view.source._node is not self._taken_from or self._view.source._is_unknown)
        if is_stale and (view := self._shared_view()):
            self._is_unknown = view.is_ambiguous or view.source._is_unknown
            self._taken_from, self._node = view.source._node, nodes.with_views(view.source._node, view.nodes)

    def _shared_view(self) -> View | None:
        """None if the memory is its own. That is worked out only here, since few functions update anything."""
        for storage in self._chain() if self._view else ():
            if storage._view and storage._view.may_copy:
                storage._view = storage._decide(storage._view._replace(may_copy=False))
        return self._view

    def _decide(self, view: View) -> View | None:
        whole, *parts = self._chain()

        def has_strides(strides: Sequence[int]) -> bool:
            shape = whole._first.shape
            for node in (node for part in parts if part._view for node in part._view.nodes):
                if (found := strides_of_view(node.shape, [node.attrs], shape, strides)) is None:
                    return False
                shape, strides = node.shape, found[0]
            return True

        if not self._first.size:
            return None
        if whole.input is not None:
            return view if has_strides(whole.input.attrs.strides) else None
        if has_strides(row_major_strides(tuple(2 * size + 1 for size in whole._first.shape))):  # No axes can merge.
            return view
        if not _is_surely_row_major(whole._first):
            return view._replace(is_ambiguous=True)
        return view if has_strides(row_major_strides(whole._first.shape)) else None


def as_update(value: Node) -> Node:
    """A node of its own, so that it can be stored apart from what it copies."""
    return nodes.add(CAST, [value], value.shape, value.dtype, _UPDATE)


def _is_surely_row_major(node: Node) -> bool:
    """In NumPy and in PyTorch, a result takes the order of its axes in memory from its operands."""
    for each in reachable([node]):
        if each.op is GATHER:  # NumPy puts the axes of a subscript first in memory.
            return False
        if each.op in (INPUT, VIEW):
            is_input = each.op is INPUT
            axes = zip(each.shape, each.attrs.strides, strict=True) if is_input else each.attrs.sub_axes
            steps = [abs(stride) for size, stride, *_ in axes if size > 1 and stride]
            if steps != sorted(steps, reverse=True):
                return False
    return True


def put_back_reshaped(whole: Node, part: Node) -> Node:
    return nodes.reshape(part, whole.shape)


def put_back_permuted(axes: Sequence[int], whole: Node, part: Node) -> Node:
    return nodes.permute(part, sorted(range(len(axes)), key=axes.__getitem__))
