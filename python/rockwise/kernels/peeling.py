"""Rows that start or end between two vectors, as those of an odd length do.

The few elements at both ends are peeled off and make one tile. What lies between them is the body, in whole vectors.
An array whose own rows start on vectors, as weights do, is shifted against that body.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from rockwise import lang as rl
from rockwise.abi.configs import FusionConfig
from rockwise.kernels.dataflow import Dataflow
from rockwise.kernels.evaluation import Columns, size_value
from rockwise.kernels.scheduling import Phase, large_arrays, phase_of, sizes_of
from rockwise.kernels.spec import Access, KernelSpec
from rockwise.lang import View
from rockwise.lang.assumptions import MAX_32_BIT_INDEX
from rockwise.layout.builders import TopDownBuilder
from rockwise.layout.strided import StridedMap
from rockwise.layout.tiles import CHUNK_BYTES

_MOST_COLUMNS_OF_ENDS = 2048  # Two tiles of the largest block.
_AXES = "row", "column", "index"
_LEAST_TO_PEEL = 768  # Columns. A shorter row is too little work for a block.


class PeeledRow:
    """The body leaves out the last whole vector. So a shifted array has one more, and all bodies have one length."""

    def __init__(self, row: Any, columns: Any, vector: int, in_phase: Access) -> None:
        self._row, self._vector = row, vector
        self._head = vector - 1 - (self._start(in_phase) + (vector - 1)) % vector
        self.length = rl.maximum(columns // vector - 1, 0) * vector  # Of the body.
        self.body = Columns(functools.partial(self._from_head, self.length), self._head)
        self.endless_body = Columns(functools.partial(self._from_head, MAX_32_BIT_INDEX), self._head)  # With no masks.
        self.ends = Columns(self._ends)

    def _from_head(self, length: Any, access: Access, array: View, view: View) -> View:
        if not (access.is_in_phase or access.is_shifted):
            sizes = dict(zip(_AXES, view.shape, strict=False))
            builder = TopDownBuilder(**sizes | {"column": length})
            return view.under(builder.slice("column", self._head, of=sizes["column"]).build(*sizes))
        first = rl.ceil_div(self._start(access), self._vector)  # Counted in vectors, it is seen to be aligned.
        builder = TopDownBuilder(row=view.shape[0], column=length + self._vector * access.is_shifted)
        builder.const_dim("first", first, first + 1).below()
        return array.under(builder.embed("position", None, row=0, first=self._vector, column=1).build())

    def _ends(self, access: Access, array: View, view: View) -> View:
        """Two vectors ahead of the body and two after it, with padding for what is not of this row."""
        end, sizes = 2 * self._vector, dict(zip(_AXES, view.shape, strict=False))
        # The columns beyond these are split off first, since their count times the length could overflow.
        spare = _MOST_COLUMNS_OF_ENDS // (2 * end)
        builder = TopDownBuilder(**sizes | {"column": _MOST_COLUMNS_OF_ENDS})
        builder.merge("column", beyond=spare, end=2, place=end).below().pad("beyond", 0, spare - 1).below()
        builder.ignore("beyond").const_dim("head", self._head, self._vector).below()
        builder.embed("column", sizes["column"] + 2 * end, end=self.length + end, head=1, place=1).below()
        return view.under(builder.pad("column", end, end).build(*sizes))

    def _start(self, access: Access) -> Any:
        (mapping,) = access.indexing
        return size_value(mapping.offset) + sum(self._row * size_value(x.stride) for x in mapping.axes[0])


def peeled_row(spec: KernelSpec, row: Any) -> PeeledRow | None:
    """None if the kernel does not peel."""
    accesses = [*(step.attrs for step in spec.steps), *(write.access for write in spec.writes)]
    found = next((x for x in accesses if isinstance(x, Access) and x.is_in_phase), None)
    return PeeledRow(row, size_value(spec.sizes[1]), spec.config.vector[1], found) if found else None


def config_for_ends(config: FusionConfig) -> FusionConfig:
    """They are no more than the threads, so each thread takes one element."""
    return dataclasses.replace(config, tile=(1, config.threads), vector=(1, 1))


def peeling(problem: Dataflow, arrangement: StridedMap) -> tuple[int, Phase] | None:
    """The vector and the phase for long rows of an odd length, if all large arrays have the same."""
    large, columns = large_arrays(problem.accesses), sizes_of(arrangement)[1]
    if type(columns) is not int or columns < _LEAST_TO_PEEL or not large:
        return None
    vector = min(CHUNK_BYTES // min(access.element_bytes for access in large), 8)
    phase, *others = {phase_of(arrangement, access, vector) for access in large}
    # Peeling moves the vectors, which would part the runs that share random numbers or an index.
    has_runs = any(step.op.run_length > 1 for step in problem.steps)
    return None if phase is None or others or has_runs or columns % vector == 0 else (vector, phase)
