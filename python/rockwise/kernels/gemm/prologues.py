"""A matmul that computes one operand, tile by tile, from whatever pointwise work and views define it.

The threads compute a tile in registers, and hand it to the matrix cores through LDS. Several small blocks share a
multiprocessor, so that some load while others multiply.

Beside very few rows, each thread computes its own fragment, and loads the next step's sources meanwhile. The config's
`k_pack` permutes k so that a fragment is made of long runs.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from rockwise import lang as rl
from rockwise.abi.configs import GemmConfig
from rockwise.base.dtypes import DType
from rockwise.base.matmul_rules import layouts_of
from rockwise.base.symbolic import divides
from rockwise.graph.groups import Group
from rockwise.kernels.abstraction import abstract
from rockwise.kernels.dataflow import dataflow_of, value_of
from rockwise.kernels.evaluation import Evaluation
from rockwise.kernels.family import Arguments
from rockwise.kernels.gemm.body import Place, TileReader, lds_layout
from rockwise.kernels.gemm.calls import ANY_SIZES
from rockwise.kernels.gemm.config import tiling_of
from rockwise.kernels.gemm.contraction import (
    ContractionFamily,
    ContractionLoads,
    ContractionProblem,
    Plan,
)
from rockwise.kernels.gemm.epilogue import by_batch_row_and_column
from rockwise.kernels.gemm.interleaving import Interleaved, interleaved
from rockwise.kernels.gemm.key import GemmKey
from rockwise.kernels.gemm.streaming import fragment_configs, streaming_configs
from rockwise.kernels.gemm.variants import operands
from rockwise.kernels.scheduling import Schedule, common_vector, least_stride, power_of_two_from, run_along
from rockwise.kernels.spec import LOAD, KernelSpec
from rockwise.lang.module_builder import ModuleBuilder
from rockwise.layout.distribution import Distribution
from rockwise.layout.strided import StridedMap, compose
from rockwise.layout.tiles import CHUNK_BYTES, along_lines
from rockwise.runtime.simulation import Target
from rockwise.targets.archs import Arch

MOST_OTHER_LINES = 128  # In a tile of the operand that is loaded.


class _ComputedOperand(NamedTuple):
    position: int
    is_transposed: bool  # Whether it is computed faster along its rows. The work's arrangement then has those last.
    work: Interleaved
    dtype: DType
    precision: str | None

    @property
    def vector(self) -> int:
        """Of its loads."""
        return common_vector(self.work.arrangement, self.work.dataflow.reads, 2)

    @property
    def run(self) -> int:
        """How many neighbours have sources that fill about one vector. Arrays that they all share do not count."""
        dataflow, arrangement, vector = self.work.dataflow, self.work.arrangement, self.vector
        varying = [
            x for x in dataflow.reads if x.lookup or run_along(compose((arrangement,), *x.indexing), 2, vector) != 0
        ]
        words = max(CHUNK_BYTES // power_of_two_from(sum(x.element_bytes for x in varying)), 1)
        return min(vector, words) * len(self.work.results)


class PrologueFamily(ContractionFamily):
    name, ops = "gemm_with_prologue", ()

    def accepts(self, group: Group) -> bool:
        return group.prologue is not None and group.sizes is None

    def problem(self, group: Group, arguments: Arguments) -> ContractionProblem:
        assert group.anchor is not None and group.prologue is not None
        (position, inner, arrangement), epilogue = group.prologue, dataflow_of(group, arguments)
        dtype, precision = group.anchor.inputs[0].dtype, group.anchor.attrs
        batch, rows, columns = arrangement.axes
        if is_transposed := least_stride(rows) < least_stride(columns):
            arrangement = StridedMap((batch, columns, rows), arrangement.offset)
        work = interleaved(*value_of(inner, arguments), arrangement)
        computed = _ComputedOperand(position, is_transposed, work, dtype, precision)
        return ContractionProblem(computed, group.anchor.shape, epilogue)

    def key(self, problem: ContractionProblem) -> GemmKey:
        computed, (loaded,) = problem.attrs, problem.operands
        strides = [loaded.strides]
        strides.insert(computed.position, (1, 0) if computed.is_transposed else (0, 1))
        sizes = *problem.shape, loaded.shape[1 + computed.position]
        return GemmKey.of(sizes, computed.dtype, problem.result_dtype, *layouts_of(*strides), computed.precision)

    def configs(self, problem: ContractionProblem, target: Target) -> Iterator[GemmConfig]:
        key, computed = self.key(problem).with_size_classes(), problem.attrs
        streamed, arch, multiprocessors = "ab"[computed.position], target.arch, target.multiprocessors
        if computed.is_transposed == bool(computed.position):  # It is computed along k.
            yield from fragment_configs(key, streamed, arch, multiprocessors, computed.run)
        yield from streaming_configs(key, streamed, arch, multiprocessors, MOST_OTHER_LINES)

    def trial(self, problem: ContractionProblem) -> None:
        """Random data could be a prologue's divisor or its indices."""
        return None

    def plan(self, problem: ContractionProblem, config: GemmConfig) -> Plan:
        computed, key = problem.attrs, self.key(problem)
        schedule = Schedule(computed.work.arrangement, config, epilogue_vector=computed.vector, fixes_format=True)
        prologue = abstract(computed.work.dataflow, schedule, prefix="prologue_")
        loaded = list(operands(ANY_SIZES, computed.dtype, key.a_layout, key.b_layout))[1 - computed.position]
        fields = (
            computed.position,
            prologue.spec,
            computed.work.results,
            computed.is_transposed,
            divides(config.block_k, key.k),
        )
        loads = _Loads(computed.dtype, computed.precision, *fields)
        return Plan(loads, by_batch_row_and_column(*problem.shape), [(loaded, problem.operands[0])], prologue=prologue)


@dataclass(frozen=True)
class _Loads(ContractionLoads):
    position: int
    spec: KernelSpec
    results: tuple[int, ...]  # They take turns along the axis on which it is computed.
    is_transposed: bool
    has_whole_steps: bool

    def reader(self, builder: ModuleBuilder, config: GemmConfig) -> TileReader:
        return _Reader(self, builder.operand("ba"[self.position]), builder.size("k"), config, builder.arch)

    def when_misaligned(self, config: GemmConfig, arch: Arch, index_bits: int) -> GemmConfig:
        """Only the small operand is loaded beside fragments, and they fix the depth of a step."""
        return config if config.k_pack else super().when_misaligned(config, arch, index_bits)


@dataclass(frozen=True)
class _Reader(TileReader):
    loads: _Loads
    loaded: rl.View
    k: Any
    config: GemmConfig
    arch: Arch

    def place(self, origin: tuple[Any, ...]) -> Place:
        return Place(origin, rl.ceil_div(self.k, self.config.block_k), source={})

    def started(self, accumulator: rl.Accumulator, place: Place, first: Any) -> Place:
        return place._replace(source=self._sources(place, first)) if self.config.k_pack else place

    def load(self, accumulator: rl.Accumulator, place: Place, step: Any) -> Sequence[Any]:
        config, position = self.config, self.loads.position
        tile = self.loaded.tile(*self._window(1 - position, place, step))
        layout = lds_layout(config, accumulator, tile, "ba"[position])
        tiles: list[Any] = list(rl.prefetch(tile, depth=config.stages, layouts=[layout], mechanism=config.loads))
        values = self._computed(place, step)
        tiles.insert(position, values if config.k_pack else self._in_lds(values, accumulator))
        return tiles

    def _window(self, position: int, place: Place, step: Any) -> tuple[tuple[Any, ...], tuple[int, int]]:
        """The origin and the shape of an operand's tile."""
        config, (batch, row, column), start = self.config, place.origin, step * self.config.block_k
        if position == 0:
            return (batch, row, start), (config.block_m, config.block_k)
        return (batch, start, column), (config.block_k, config.block_n)

    def _layout(self, shape: Sequence[int]) -> Distribution:
        """Of the computed tile, whose last axis is here the one along which it is computed."""
        config, loads = self.config, self.loads
        if not config.k_pack:
            run, count = CHUNK_BYTES // max(loads.dtype.bytes, 2), len(loads.results)
            words = along_lines((shape[0], shape[1] // count), config.threads, 1, max(run // count, 1))
            return Distribution(words).joined(1, count, interleaves=True)
        tiling = tiling_of(config, self.arch, loads.dtype, loads.precision)
        assert tiling is not None
        fragments = replace(tiling, packed=config.k_pack // tiling.instruction.a.run).a(config.block_k)
        return fragments.in_row_major_order()

    def _evaluation(self, place: Place, step: Any, known: dict[int, rl.Tile]) -> Evaluation:
        loads, way = self.loads, -1 if self.loads.is_transposed else 1
        (batch, *origin), shape = self._window(loads.position, place, step)
        (line, start), (lines, length), count = origin[::way], shape[::way], len(loads.results)
        words = self._layout((lines, length)).reshaped((lines, length // count, count)).reduced(2)
        return Evaluation(loads.spec, (batch, line, start // count), words.reshaped(words.shape[:2]), known)

    def _sources(self, place: Place, step: Any) -> dict[int, rl.Tile]:
        numbers = [number for number, x in enumerate(self.loads.spec.steps) if x.op is LOAD and x.attrs.array]
        return dict(zip(numbers, self._evaluation(place, step, {}).compute(numbers), strict=True))

    def _computed(self, place: Place, step: Any) -> rl.Tile:
        loads, sources = self.loads, {number: held.like(held) for number, held in place.source.items()}
        for number, following in self._sources(place, step + 1).items() if sources else ():
            place.source[number].assign(following)
        evaluation = self._evaluation(place, step, sources)
        parts = [evaluation.everywhere(x)[:, :, None] for x in evaluation.compute(loads.results)]
        values = rl.concat(parts, axis=2).reshape(parts[0].shape[0], -1)
        values = values.to_layout(self._layout(values.shape)).astype(loads.dtype)
        values = values.T if loads.is_transposed else values
        if loads.has_whole_steps:
            return values
        # What it computes from padding may be NaN.
        return rl.where(rl.coordinates(values, 1 - loads.position) < self.k - step * self.config.block_k, values, 0)

    def _in_lds(self, values: rl.Tile, accumulator: rl.Accumulator) -> rl.View:
        loads = self.loads
        like = rl.shared(values.shape, loads.dtype, contiguous_axis=int(not loads.is_transposed))
        layout = lds_layout(self.config, accumulator, like, "ab"[loads.position])
        rl.store(values, tile := rl.shared(values.shape, loads.dtype, layout=layout))
        return tile
