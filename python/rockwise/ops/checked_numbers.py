"""Lengths, offsets and page numbers are data. They are checked as indices are, once for all ops that share them."""

from __future__ import annotations

from rockwise.base import dtypes
from rockwise.base.symbolic import Size
from rockwise.graph import index_checks, nodes
from rockwise.graph.graph import Node
from rockwise.graph.primitives import Bounds
from rockwise.graph.tensor import Tensor


def below(numbers: Node, limit: Size, checked: Node | None = None) -> Tensor:
    """The same numbers as i32. It is an error if one is out of range, or one of `checked`, if that is given."""
    same = index_checks.checked(numbers, limit, Bounds.RAISE_IF_NEGATIVE, checked)
    return Tensor(nodes.convert(same, dtypes.i32))
