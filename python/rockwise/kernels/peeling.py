"""Rows that start or end between two vectors, as those of an odd length do.

The few elements at both ends are peeled off and make one tile. What lies between them is the body, in whole vectors.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rockwise import lang as rl
from rockwise.kernels.evaluation import size_value
from rockwise.kernels.spec import Access
from rockwise.lang import View
from rockwise.layout.builders import TopDownBuilder

_AXES = "row", "column", "index"


class PeeledRow:
    """`body` and `ends` take an access, its flat array and its view, and give the view of just those columns."""

    def __init__(self, row: Any, columns: Any, vector: int, in_phase: Access) -> None:
        self._row, self._vector = row, vector
        self._head = vector - 1 - (self._start(in_phase) + (vector - 1)) % vector
        self.length = rl.maximum(columns - self._head, 0) // vector * vector  # Of the body.

    def body(self, access: Access, array: View, view: View) -> View:
        if not access.is_in_phase:
            sizes = dict(zip(_AXES, view.shape, strict=False))
            builder = TopDownBuilder(**sizes | {"column": self.length})
            return view.under(builder.slice("column", self._head, of=sizes["column"]).build(*sizes))
        first = rl.ceil_div(self._start(access), self._vector)  # Counted in vectors, it is seen to be aligned.
        builder = TopDownBuilder(row=view.shape[0], column=self.length).const_dim("first", first, first + 1).below()
        return array.under(builder.embed("position", None, row=0, first=self._vector, column=1).build())

    def ends(self, access: Access, array: View, view: View) -> View:
        """The vector ahead of the body and the one after it, with padding for what is not of this row."""
        vector, sizes = self._vector, dict(zip(_AXES, view.shape, strict=False))
        builder = TopDownBuilder(**sizes | {"column": 2 * vector}).merge("column", end=2, place=vector)
        builder.const_dim("head", self._head, vector).below()
        builder.embed("column", sizes["column"] + 2 * vector, end=self.length + vector, head=1, place=1).below()
        return view.under(builder.pad("column", vector, vector).build(*sizes))

    def _start(self, access: Access) -> Any:
        (mapping,) = access.indexing
        return size_value(mapping.offset) + sum(self._row * size_value(x.stride) for x in mapping.axes[0])


def first_in_phase(accesses: Sequence[Any]) -> Access | None:
    return next((x for x in accesses if isinstance(x, Access) and x.is_in_phase), None)
