"""Reductions of a GEMM's result, along its rows or its columns.

Each wave reduces its own piece of a tile's lines, and stores the partial results. So it needs no LDS, and waits for no
other wave. A small launch then combines those in a fixed order, and does the work that follows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, cast

from rockwise import lang as rl
from rockwise.base.dtypes import DType
from rockwise.graph.op import Kind
from rockwise.graph.primitives import Reduction
from rockwise.kernels.evaluation import Evaluation, size_value
from rockwise.kernels.spec import KernelSpec, Step
from rockwise.lang.module_builder import ModuleBuilder
from rockwise.lang.workspaces import workspace_array
from rockwise.layout.distribution import Distribution
from rockwise.layout.tiles import blocked
from rockwise.ops.reducers import Line, Partial, Reducer, weight_for

# By the reduced axis, the lines and the pieces of each that a block combines at once. A wave holds few of a tile's
# rows, and many of its columns.
COMBINED_TILES = {1: (8, 512), 2: (64, 32)}
_THREADS = 256


def reduced_axis(steps: Sequence[Step]) -> int | None:
    """Of (batch, row, column), if an epilogue has reductions."""
    return next((step.attrs for step in steps if step.op.kind is Kind.REDUCTION), None)


class EpilogueReductions:
    """`layout` is that of the epilogue's tile. Tiles here have a row for each line, whichever way those run."""

    def __init__(self, builder: ModuleBuilder, spec: KernelSpec, axis: int, layout: Distribution) -> None:
        self._builder, self._spec, self._axis = builder, spec, axis
        self._order = (1, 0) if axis == 1 else (0, 1)  # It takes the GEMM's rows and columns to ours, and back.
        self._layout = layout.permuted(self._order)
        self._piece = _piece_of_a_wave(self._layout, builder.arch.wave_size)
        self._steps = {number: step for number, step in enumerate(spec.steps) if step.op.kind is Kind.REDUCTION}
        self.per_element = tuple(write for write in spec.writes if write.access.indexing[0].axes[axis])

    def store_partials(self, tile: Evaluation) -> None:
        (batch, line, start), (_, _, length) = self._ordered(tile.origin), self._sizes()
        lines, pieces = self._layout.shape[0], self._layout.shape[1] // self._piece
        origin = batch, line, start // self._piece
        is_inside = rl.coordinates(self._layout.reduced(0), 1) < length - start
        valid = is_inside.to_layout(self._layout).reshape(lines, pieces, self._piece)
        for number, step in self._steps.items():
            inputs = [tile.everywhere(x).permute(*self._order).reshape(*valid.shape) for x in tile.compute(step.inputs)]
            partials = _reducer(step).reduce(inputs, Line(valid, weight=weight_for(length)))
            for partial, view in zip(partials, self._workspaces(number), strict=True):
                rl.store(partial.reshape(lines, pieces), view.tile(origin, (lines, pieces)))

    def combine(self) -> None:
        with self._builder.launch(self._spec.named("gemm_totals"), threads=_THREADS, overlaps=True):
            (batches, lines, _), shape = self._sizes(), COMBINED_TILES[self._axis]
            layout = Distribution(blocked(shape, _THREADS, (shape[0], _THREADS // shape[0]), (1, 1), (1, 0)))
            batch, band = rl.grid(batches, rl.ceil_div(lines, shape[0]))
            line = band * shape[0]
            known = {number: self._results(number, batch, line, layout) for number in self._steps}
            tile = Evaluation(self._spec, self._ordered((batch, line, 0)), layout.permuted(self._order), known)
            tile.store([write for write in self._spec.writes if write not in self.per_element])

    def _results(self, number: int, batch: Any, line: Any, layout: Distribution) -> Partial:
        reducer, views, identities = _reducer(self._steps[number]), self._workspaces(number), self._identities(number)
        neutral, partials = [x for x, _ in identities], tuple(rl.full(layout, *each) for each in identities)
        for first in rl.loop(0, views[0].shape[2], layout.shape[1]):
            windows = (view.tile((batch, line, first), layout.shape) for view in views)
            loaded = tuple(rl.load(x, layout=layout, padding=y) for x, y in zip(windows, neutral, strict=True))
            for partial, value in zip(partials, reducer.combine(partials, loaded), strict=True):
                partial.assign(value)
        totals = rl.reduce(partials, 1, reducer.combine, neutral)
        return tuple(result.permute(*self._order) for result in reducer.results(totals))

    def _workspaces(self, number: int) -> list[rl.View]:
        """For each member of a reduction's tuple, by batch, line and piece."""
        batches, lines, length = self._sizes()
        shape = batches, rl.ceil_div(length, self._piece), lines
        return [
            workspace_array(self._builder, f"partials{number}_{member}", dtype, shape).T
            for member, (_, dtype) in enumerate(self._identities(number))
        ]

    def _identities(self, number: int) -> list[tuple[float, DType]]:
        step = self._steps[number]
        return _reducer(step).identities([self._spec.steps[each].dtype for each in step.inputs])

    def _sizes(self) -> tuple[Any, ...]:
        """The batches, the lines of each, and their length."""
        return self._ordered([size_value(size) for size in self._spec.sizes])

    def _ordered(self, coordinates: Sequence[Any]) -> tuple[Any, ...]:
        return coordinates[0], *(coordinates[1 + axis] for axis in self._order)


def _reducer(step: Step) -> Reducer:
    return cast(Reduction, step.op).reducer


def _piece_of_a_wave(layout: Distribution, wave_size: int) -> int:
    """How many neighbours along a row of the tile one wave holds."""
    held, width = set(layout.table.coordinates[1][:wave_size].flat), layout.shape[1]
    return math.gcd(next(column for column in range(1, width + 1) if column not in held), width)
