"""GEMMs whose rows or whose k are cut into groups. The ends of the groups are data, and the host never reads them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rockwise import lang as rl
from rockwise.abi.configs import GemmConfig
from rockwise.abi.description import Operand
from rockwise.base import dtypes
from rockwise.base.matmul_rules import layouts_of
from rockwise.base.symbolic import Size, ceil_div, size_class
from rockwise.kernels.gemm.body import Place, TileReader, prefetched
from rockwise.kernels.gemm.choice import has_model
from rockwise.kernels.gemm.contraction import ContractionFamily, ContractionLoads, ContractionProblem, Plan
from rockwise.kernels.gemm.epilogue import by_batch_row_and_column, with_room_for
from rockwise.kernels.gemm.key import GemmKey
from rockwise.kernels.gemm.rankings import cheapest_first, loaded_by_threads, modelled_configs
from rockwise.lang.module_builder import ModuleBuilder
from rockwise.lang.workspaces import workspace_array
from rockwise.ops.grouped_matmul import GROUPED_ROWS, GROUPED_TERMS
from rockwise.runtime.simulation import Target

_LENGTHS = (64, 1024, 4096, 16384, 65536)  # The classes of a symbolic length of all groups together.
_UNEVEN = 2  # Many groups are this much longer than the mean, and each further tile reads their weights again.
_TABLE_THREADS = 128


class _GroupedFamily(ContractionFamily):
    def default_config(self, problem: ContractionProblem, target: Target) -> GemmConfig:
        return with_room_for(problem.epilogue, super().default_config(problem, target), target.arch)

    def operations(self, problem: ContractionProblem) -> Size:
        return 2 * math.prod(problem.operands[0].shape) * problem.shape[-1]

    def trial(self, problem: ContractionProblem) -> None:
        """Random ends would say nothing of the real groups."""
        return None


class GroupedRowsFamily(_GroupedFamily):
    name, ops = "grouped_matmul", (GROUPED_ROWS,)

    def key(self, problem: ContractionProblem) -> GemmKey:
        (a, weights, _), rows = problem.operands, size_class(problem.shape[0], _LENGTHS)
        (groups, n, k), layouts = weights.shape, layouts_of(a.strides, weights.strides[:0:-1])
        used = min(size_class(groups, _LENGTHS[:1]), rows)
        sizes = max(used // _UNEVEN, 1), min(_UNEVEN * ceil_div(rows, used), rows), n, k
        return GemmKey.of(sizes, a.dtype, problem.result_dtype, *layouts, None)

    def configs(self, problem: ContractionProblem, target: Target) -> Iterable[GemmConfig]:
        """Tiles below each other may belong to different groups, so no cluster lies along m."""
        key = self.key(problem).with_size_classes()
        if not has_model(target.arch, problem.operands[0].dtype, None):
            return cheapest_first(loaded_by_threads(key, target))
        return (x for x in modelled_configs(key, target) if x.cluster == 1 or x.cluster_along == "n")

    def plan(self, problem: ContractionProblem, config: GemmConfig) -> Plan:
        (a, weights, ends), key = problem.operands, self.key(problem)
        operands = [
            (Operand("a", a.dtype.name, ("m", "k"), contiguous_axis=int(key.a_layout == "mk")), a),
            (Operand("b", a.dtype.name, ("groups", "n", "k"), contiguous_axis=1 + (key.b_layout == "nk")), weights),
            (Operand("ends", "i32", ("groups",)), ends),
        ]
        return Plan(_RowLoads(a.dtype, None), by_batch_row_and_column(1, *problem.shape), operands)


@dataclass(frozen=True)
class _RowLoads(ContractionLoads):
    """A small launch lists the rows of tiles: the group of each, its first row, and the end of its group.

    The rows past the last end are one more group, with no steps. The host knows only a bound for the count of tiles,
    so the list ends in some that are empty.
    """

    def prepare(self, builder: ModuleBuilder, config: GemmConfig) -> None:
        with builder.launch("list_tiles", threads=_TABLE_THREADS, overlaps=True):
            table, ends, m = self._table(builder, config), builder.operand("ends"), builder.size("m")
            first = rl.grid(rl.ceil_div(table.shape[1], _TABLE_THREADS)) * _TABLE_THREADS
            own_group, own_row, own_end = (rl.full((_TABLE_THREADS,), 0, dtypes.i32) for _ in range(3))
            entry = rl.coordinates(own_row, 0, dtypes.i32) + first  # It is counted from the start of each group.
            for group in rl.loop(ends.shape[0] + 1):
                start = rl.load_scalar(ends, group - 1)
                end = rl.where(group < ends.shape[0], rl.load_scalar(ends, group), m)
                for own, value in ((own_group, group), (own_row, entry * config.block_m + start), (own_end, end)):
                    own.assign(rl.where(entry >= 0, value, own))
                entry -= rl.ceil_div(end - start, config.block_m)
            for line, own in enumerate((own_group, own_row, own_end)):
                rl.store(own, table.tile((line, first), own.shape))

    def reader(self, builder: ModuleBuilder, config: GemmConfig) -> TileReader:
        return _RowReader(builder.operand("a"), builder.operand("b"), self._table(builder, config), config)

    def _table(self, builder: ModuleBuilder, config: GemmConfig) -> rl.View:
        entries = builder.size("m") // config.block_m + builder.size("groups") + 1
        return workspace_array(builder, "tiles", dtypes.i32, (3, entries))


@dataclass(frozen=True)
class _RowReader(TileReader):
    a: rl.View
    b: rl.View
    table: rl.View
    config: GemmConfig

    def covered(self, shape: Sequence[Any]) -> Sequence[Any]:
        return 1, self.table.shape[1] * self.config.block_m, shape[2]

    def place(self, origin: tuple[Any, ...]) -> Place:
        (groups, _, k), entry = self.b.shape, origin[1] // self.config.block_m
        group, row, end = (rl.load_scalar(self.table, line, entry) for line in range(3))
        return Place(
            (0, row, origin[2]), rl.where(group < groups, rl.ceil_div(k, self.config.block_k), 0), end, source=group
        )

    def load(self, accumulator: rl.Accumulator, place: Place, step: Any) -> Sequence[rl.View]:
        """A tile of `a` may reach into the next group, which keeps it a box for TMA. Those rows are not stored."""
        config, (_, row, column), start = self.config, place.origin, step * self.config.block_k
        a = self.a.tile((row, start), (config.block_m, config.block_k))
        b = self.b.tile((place.source, column, start), (config.block_n, config.block_k))
        return prefetched(config, accumulator, a, b.T)


class GroupedTermsFamily(_GroupedFamily):
    name, ops = "grouped_terms_matmul", (GROUPED_TERMS,)

    def key(self, problem: ContractionProblem) -> GemmKey:
        a, (groups, m, n) = problem.operands[0], problem.shape
        k = ceil_div(size_class(a.shape[0], _LENGTHS), size_class(groups, _LENGTHS[:1]))
        return GemmKey.of((groups, m, n, k), a.dtype, problem.result_dtype, "km", "kn", None)

    def configs(self, problem: ContractionProblem, target: Target) -> Iterable[GemmConfig]:
        """TMA cannot end a tile at the end of a group."""
        return cheapest_first(loaded_by_threads(self.key(problem).with_size_classes(), target))

    def plan(self, problem: ContractionProblem, config: GemmConfig) -> Plan:
        a, b, ends = problem.operands
        operands = [
            (Operand("a", a.dtype.name, ("k", "m"), contiguous_axis=1), a),
            (Operand("b", a.dtype.name, ("k", "n"), contiguous_axis=1), b),
            (Operand("ends", "i32", ("groups",)), ends),
        ]
        return Plan(_TermLoads(a.dtype, None), by_batch_row_and_column(*problem.shape), operands)


@dataclass(frozen=True)
class _TermLoads(ContractionLoads):
    def reader(self, builder: ModuleBuilder, config: GemmConfig) -> TileReader:
        return _TermReader(builder.operand("a"), builder.operand("b"), builder.operand("ends"), config)


@dataclass(frozen=True)
class _TermReader(TileReader):
    a: rl.View
    b: rl.View
    ends: rl.View
    config: GemmConfig

    def place(self, origin: tuple[Any, ...]) -> Place:
        start, end = rl.load_scalar(self.ends, origin[0] - 1), rl.load_scalar(self.ends, origin[0])
        a, b = self.a[start:end], self.b[start:end]
        return Place(origin, rl.ceil_div(a.shape[0], self.config.block_k), source=(a, b))

    def load(self, accumulator: rl.Accumulator, place: Place, step: Any) -> Sequence[rl.View]:
        config, (a, b), (_, row, column), start = self.config, place.source, place.origin, step * self.config.block_k
        a = a.tile((start, row), (config.block_k, config.block_m))
        return prefetched(config, accumulator, a.T, b.tile((start, column), (config.block_k, config.block_n)))
