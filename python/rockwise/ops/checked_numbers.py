"""Lengths, offsets and page numbers are data. They are checked as indices are, once for all ops that share them."""

from __future__ import annotations

from rockwise.base import dtypes
from rockwise.base.symbolic import Size
from rockwise.graph import lookups, nodes
from rockwise.graph.graph import Node
from rockwise.graph.primitives import Bounds, Gathering
from rockwise.graph.tensor import Tensor


def below(numbers: Node, limit: Size, checked: Node | None = None) -> Tensor:
    """The same numbers as i32. Each reads itself from a line of its copies, which is an error if it is out of range.

    It reads at `checked` instead, if that is given.
    """
    column, places = (nodes.reshape(x, [numbers.size, 1]) for x in (numbers, checked or numbers))
    copies = nodes.broadcast(column, [numbers.size, limit])
    same = lookups.gather(copies, places, Gathering(1, Bounds.RAISE_IF_NEGATIVE))
    return Tensor(nodes.convert(nodes.reshape(same, numbers.shape), dtypes.i32))
