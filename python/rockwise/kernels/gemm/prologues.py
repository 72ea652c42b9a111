"""A matmul that computes one operand, tile by tile, from whatever pointwise work and views define it.

The threads compute a tile in registers, and hand it to the matrix cores through LDS. Several small blocks share a
multiprocessor, so that some load while others multiply.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rockwise import lang as rl
from rockwise.abi.configs import GemmConfig
from rockwise.base.dtypes import DType
from rockwise.base.matmul_rules import layouts_of
from rockwise.base.symbolic import divides
from rockwise.graph.groups import Group
from rockwise.kernels.abstraction import abstract
from rockwise.kernels.dataflow import Dataflow, dataflow_of, value_of
from rockwise.kernels.evaluation import Evaluation
from rockwise.kernels.family import Arguments
from rockwise.kernels.gemm.body import Place, TileReader, lds_layout
from rockwise.kernels.gemm.calls import ANY_SIZES
from rockwise.kernels.gemm.contraction import (
    ContractionFamily,
    ContractionLoads,
    ContractionProblem,
    Plan,
)
from rockwise.kernels.gemm.epilogue import by_batch_row_and_column
from rockwise.kernels.gemm.key import GemmKey
from rockwise.kernels.gemm.streaming import streaming_configs
from rockwise.kernels.gemm.variants import operands
from rockwise.kernels.scheduling import Schedule, least_stride
from rockwise.kernels.spec import KernelSpec
from rockwise.lang.module_builder import ModuleBuilder
from rockwise.layout.distribution import Distribution
from rockwise.layout.strided import StridedMap
from rockwise.layout.tiles import CHUNK_BYTES, along_lines
from rockwise.runtime.simulation import Target

MOST_OTHER_LINES = 128  # In a tile of the operand that is loaded.


class _ComputedOperand(NamedTuple):
    position: int
    dataflow: Dataflow
    result: int  # The step that gives it.
    arrangement: StridedMap  # From its batch, row and column.
    dtype: DType
    precision: str | None

    @property
    def is_transposed(self) -> bool:
        """Whether it is computed faster along its rows."""
        rows, columns = map(least_stride, self.arrangement.axes[1:])
        return rows < columns


class PrologueFamily(ContractionFamily):
    name, ops = "gemm_with_prologue", ()

    def accepts(self, group: Group) -> bool:
        return group.prologue is not None and group.sizes is None

    def problem(self, group: Group, arguments: Arguments) -> ContractionProblem:
        assert group.anchor is not None and group.prologue is not None
        (position, inner, arrangement), epilogue = group.prologue, dataflow_of(group, arguments)
        dtype, precision = group.anchor.inputs[0].dtype, group.anchor.attrs
        computed = _ComputedOperand(position, *value_of(inner, arguments), arrangement, dtype, precision)
        return ContractionProblem(computed, group.anchor.shape, epilogue)

    def key(self, problem: ContractionProblem) -> GemmKey:
        computed, (loaded,) = problem.attrs, problem.operands
        strides = [loaded.strides]
        strides.insert(computed.position, (1, 0) if computed.is_transposed else (0, 1))
        sizes = *problem.shape, loaded.shape[1 + computed.position]
        return GemmKey.of(sizes, computed.dtype, problem.result_dtype, *layouts_of(*strides), computed.precision)

    def configs(self, problem: ContractionProblem, target: Target) -> Iterator[GemmConfig]:
        key, streamed = self.key(problem).with_size_classes(), "ab"[problem.attrs.position]
        return streaming_configs(key, streamed, target.arch, target.multiprocessors, MOST_OTHER_LINES)

    def trial(self, problem: ContractionProblem) -> None:
        """Random data could be a prologue's divisor or its indices."""
        return None

    def plan(self, problem: ContractionProblem, config: GemmConfig) -> Plan:
        computed, key = problem.attrs, self.key(problem)
        batch, *axes = computed.arrangement.axes
        arrangement = StridedMap((batch, *axes[:: -1 if computed.is_transposed else 1]), computed.arrangement.offset)
        schedule = Schedule(arrangement, config, epilogue_vector=_vector(computed.dtype), fixes_inner_sizes=True)
        prologue = abstract(computed.dataflow, schedule, prefix="prologue_")
        loaded = list(operands(ANY_SIZES, computed.dtype, key.a_layout, key.b_layout))[1 - computed.position]
        fields = (
            computed.position,
            prologue.spec,
            computed.result,
            computed.is_transposed,
            divides(config.block_k, key.k),
        )
        loads = _Loads(computed.dtype, computed.precision, *fields)
        return Plan(loads, by_batch_row_and_column(*problem.shape), [(loaded, problem.operands[0])], prologue=prologue)


def _vector(dtype: DType) -> int:
    return CHUNK_BYTES // max(dtype.bytes, 2)


@dataclass(frozen=True)
class _Loads(ContractionLoads):
    position: int
    spec: KernelSpec
    result: int
    is_transposed: bool
    has_whole_steps: bool

    def reader(self, builder: ModuleBuilder, config: GemmConfig) -> TileReader:
        return _Reader(self, builder.operand("ba"[self.position]), builder.size("k"), config)


@dataclass(frozen=True)
class _Reader(TileReader):
    loads: _Loads
    loaded: rl.View
    k: Any
    config: GemmConfig

    def place(self, origin: tuple[Any, ...]) -> Place:
        return Place(origin, rl.ceil_div(self.k, self.config.block_k))

    def load(self, accumulator: rl.Accumulator, place: Place, step: Any) -> Sequence[rl.View]:
        config, (batch, row, column), start = self.config, place.origin, step * self.config.block_k
        origins, position = [(batch, row, start), (batch, start, column)], self.loads.position
        shapes = [(config.block_m, config.block_k), (config.block_k, config.block_n)]
        tile = self.loaded.tile(origins[1 - position], shapes[1 - position])
        layout = lds_layout(config, accumulator, tile, "ba"[position])
        tiles = list(rl.prefetch(tile, depth=config.stages, layouts=[layout], mechanism=config.loads))
        tiles.insert(position, self._computed(accumulator, origins[position], shapes[position], start))
        return tiles

    def _computed(
        self, accumulator: rl.Accumulator, origin: Sequence[Any], shape: Sequence[int], start: Any
    ) -> rl.View:
        loads, way = self.loads, -1 if self.loads.is_transposed else 1
        layout = Distribution(along_lines(shape[::way], self.config.threads, 1, _vector(loads.dtype)))
        evaluation = Evaluation(loads.spec, (origin[0], *origin[1:][::way]), layout)
        values = evaluation.everywhere(evaluation.compute([loads.result])[0]).astype(loads.dtype)
        values = values.T if loads.is_transposed else values
        if not loads.has_whole_steps:  # What it computes from padding may be NaN.
            values = rl.where(rl.coordinates(values, 1 - loads.position) < self.k - start, values, 0)
        like = rl.shared(shape, loads.dtype, contiguous_axis=int(not loads.is_transposed))
        tile = rl.shared(shape, loads.dtype, layout=lds_layout(self.config, accumulator, like, "ab"[loads.position]))
        rl.store(values, tile)
        return tile
