"""The kernel that scans along its columns, tile after tile, with a carry for each row.

When there are too few rows to fill the GPU, each row is cut into parts. A first launch finds the total of each part,
and the second starts each part from the totals before it. The order of all operations is fixed.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import cast

from rockwise import lang as rl
from rockwise.abi.configs import FusionConfig
from rockwise.base import dtypes
from rockwise.graph.op import Kind
from rockwise.kernels.evaluation import Evaluation, size_value
from rockwise.kernels.scan.prefixes import Prefixes
from rockwise.kernels.spec import KernelSpec
from rockwise.lang import View
from rockwise.lang.module_builder import ModuleBuilder
from rockwise.lang.workspaces import workspace_array
from rockwise.ops.reducers import Partial
from rockwise.ops.scans import Scan


def scan(program: ModuleBuilder, spec: KernelSpec) -> None:
    config: FusionConfig = spec.config
    launch = functools.partial(
        program.launch, threads=config.threads, occupancy=config.occupancy, overlaps=True, scalar_selects=True
    )
    if config.is_split:
        with launch("scan_totals"):
            _Part(program, spec).publish_total()
    with launch(spec.named("scan")):
        _Part(program, spec).store()


class _Part:
    """One block's rows, and its part of their tiles. Parts and tiles are counted in the direction of the scan."""

    def __init__(self, program: ModuleBuilder, spec: KernelSpec) -> None:
        self.program, self.spec, self.config = program, spec, spec.config
        self.number, self.step = next(pair for pair in enumerate(spec.steps) if pair[1].op.kind is Kind.SCAN)
        self.scanner, self.is_backward = cast(Scan, self.step.op).scanner, self.step.attrs
        self.identities = self.scanner.identities([spec.steps[each].dtype for each in self.step.inputs])
        self.prefixes = Prefixes(self.config, program.arch.wave_size, self.scanner, self.identities)
        self.layout, (self.height, self.width) = self.prefixes.layout, self.config.tile
        self.rows, self.columns = map(size_value, spec.sizes)
        bands, self.splits = rl.ceil_div(self.rows, self.height), size_value(spec.splits)
        if not self.config.is_split:
            band, self.part = rl.grid(bands), 0
        elif self.config.fast_axis == 0:  # Blocks that run together should be neighbours in memory.
            self.part, band = rl.grid(self.splits, bands)
        else:
            band, self.part = rl.grid(bands, self.splits)
        self.row = band * self.height

    def publish_total(self) -> None:
        for tile in self._each_tile():
            self.prefixes.advance(self._elements(tile), self.is_backward)
        for total, view in zip(self.prefixes.carry, self._workspaces(), strict=True):
            rl.store(total.reinterpret(self.layout.reduced(1)), view.tile((self.row, self.part), (self.height, 1)))

    def store(self) -> None:
        if self.config.is_split:
            self._start_from_totals()
        for tile in self._each_tile():
            prefixes = self.prefixes.advance(self._elements(tile), self.is_backward)
            tile.values[self.number] = self.scanner.results(prefixes)
            tile.store(self.spec.writes)

    def _start_from_totals(self) -> None:
        """The tiles end at this part, so their padding comes first, where it is the identity."""
        views, trips = self._workspaces(), rl.ceil_div(self.part, self.width)
        for trip in rl.loop(trips):
            place = (self.row, self.part - (trips - trip) * self.width), self.layout.shape
            pairs = zip(views, self.identities, strict=True)
            totals = tuple(rl.load(x.tile(*place), layout=self.layout, padding=y) for x, (y, _) in pairs)
            self.prefixes.advance(totals, is_backward=False)

    def _each_tile(self) -> Iterator[Evaluation]:
        if not self.config.is_looped:
            yield Evaluation(self.spec, (self.row, 0), self.layout)
            return
        tiles = rl.ceil_div(self.columns, self.width)
        share = rl.ceil_div(tiles, self.splits)
        for trip in rl.loop(self.part * share, rl.minimum((self.part + 1) * share, tiles)):
            column = (tiles - 1 - trip if self.is_backward else trip) * self.width
            yield Evaluation(self.spec, (self.row, column), self.layout)

    def _elements(self, tile: Evaluation) -> Partial:
        """Going forward, what lies past the end of a row reaches no result, so it needs no mask."""
        elements = self.scanner.elements(tuple(map(tile.everywhere, tile.compute(self.step.inputs))))
        if self.is_backward:
            left = rl.minimum(self.columns - tile.origin[1], self.width)
            is_valid = rl.coordinates(self.layout, 1, dtypes.i32) < left
            elements = tuple(rl.where(is_valid, x, y) for x, (y, _) in zip(elements, self.identities, strict=True))
        return elements

    def _workspaces(self) -> list[View]:
        shape = (self.rows, self.splits) if self.config.fast_axis else (self.splits, self.rows)
        views = [workspace_array(self.program, f"totals{x}", y, shape) for x, (_, y) in enumerate(self.identities)]
        return views if self.config.fast_axis else [view.T for view in views]
