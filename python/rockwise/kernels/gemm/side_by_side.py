"""Matmuls of one left operand in one launch, each with its own width and epilogue. No right operand is copied.

The tiles are laid over the products' columns side by side, and each branches to the main loop of its own product.
Those loops share one ring, so a producer runs on from any tile into the next.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rockwise import lang as rl
from rockwise.abi.configs import GemmConfig
from rockwise.abi.description import Operand
from rockwise.base.dtypes import as_dtype
from rockwise.base.interning import Interned
from rockwise.base.symbolic import Size, ceil_div, example
from rockwise.graph.groups import Group
from rockwise.kernels.dataflow import dataflow_of
from rockwise.kernels.family import Arguments, Family, Trial
from rockwise.kernels.gemm.body import SUMMED_TILE, Place, TiledGemm, TileReader, lds_layout, summed_tile
from rockwise.kernels.gemm.calls import ANY_SIZES
from rockwise.kernels.gemm.candidates import candidates_for, microseconds_of
from rockwise.kernels.gemm.choice import has_model
from rockwise.kernels.gemm.contraction import ContractionLoads, cases
from rockwise.kernels.gemm.epilogue import FusedEpilogue, abstracted, by_batch_row_and_column, epilogue_trial
from rockwise.kernels.gemm.family import GemmProblem
from rockwise.kernels.gemm.key import GemmKey
from rockwise.kernels.gemm.variants import operands, with_room_for_parts
from rockwise.kernels.spec import KernelSpec
from rockwise.lang.module_builder import ModuleBuilder, variant
from rockwise.runtime.kernel import Kernel
from rockwise.runtime.kernel_call import KernelCall
from rockwise.runtime.simulation import Target
from rockwise.targets.archs import Arch

_MOST_RANKED = 32
_Problem = tuple[GemmProblem, ...]


class SideBySideFamily(Family):
    name = "gemms_side_by_side"

    def accepts(self, group: Group) -> bool:
        return bool(group.side_by_side)

    def problem(self, group: Group, arguments: Arguments) -> _Problem:
        epilogues = (dataflow_of(each, arguments) for each in group.side_by_side)
        return tuple(GemmProblem(x.operands[0], x.operands[1], None, None, x) for x in epilogues)

    def configs(self, problem: _Problem, target: Target) -> Iterator[GemmConfig]:
        """Those of one GEMM that is as wide as all. The blocks of a cluster must take the same branch."""
        usual = candidates_for(_key(problem).with_size_classes(), target.arch, target.multiprocessors)
        return (config for config in usual if config.cluster == 1 or config.cluster_along == "m")

    def default_config(self, problem: _Problem, target: Target) -> GemmConfig:
        """Each product starts a new tile. Where that takes further ones, the model chooses again."""
        key, widths = _key(problem).with_size_classes(), [example(each.b.shape[2]) for each in problem]

        def covered(config: GemmConfig) -> int:
            return sum(ceil_div(width, config.block_n) for width in widths) * config.block_n

        first = next(others := self.configs(problem, target))
        if covered(first) < sum(widths) + first.block_n or not has_model(target.arch, as_dtype(key.dtype), None):
            return first
        configs = [first, *itertools.islice(others, _MOST_RANKED)]
        padded: Any = np.array([covered(config) for config in configs])
        return configs[np.argmin(microseconds_of(configs, replace(key, n=padded), target.arch, target.multiprocessors))]

    def operations(self, problem: _Problem) -> Size:
        return _key(problem).operations

    def trial(self, problem: _Problem) -> Trial | None:
        trials = [trial for each in problem if (trial := epilogue_trial(each, each.a.shape[2]))]
        fillings = {array: filling for trial in trials for array, filling in trial.fillings.items()}
        return Trial(tuple(trial.problem for trial in trials), fillings) if len(trials) == len(problem) else None

    def call(self, problem: _Problem, config: GemmConfig, target: Target) -> KernelCall:
        key, first = _key(problem), problem[0].a
        a, b = operands(ANY_SIZES, first.dtype, key.a_layout, key.b_layout)
        specs, views, scalars = [], [first.view], []
        for number, each in enumerate(problem):
            assert each.epilogue is not None
            own = replace(b, name=f"b{number}", shape=(*b.shape[:2], f"n{number}"))
            arrangement = by_batch_row_and_column(first.shape[0], first.shape[1], each.b.shape[2])
            found = abstracted(each.epilogue._replace(operands=(each.b,)), arrangement, config, [own], f"{own.name}_")
            specs.append(found.spec)
            views += found.views
            scalars += found.scalars
        return KernelCall(_kernel(a, tuple(specs), target.arch), views, scalars)


def _key(problem: _Problem) -> GemmKey:
    return replace(problem[0].key(), n=sum(each.b.shape[2] for each in problem))


@functools.partial(Interned, most=4096)
def _kernel(a: Operand, specs: tuple[KernelSpec, ...], arch: Arch) -> Kernel:
    declared = [a, *(operand for spec in specs for operand in spec.signature)]
    signature, name = tuple(sorted(declared, key=lambda x: x.role == "scalar")), SideBySideFamily.name
    all_loads, found = [_Loads(as_dtype(a.dtype), None, spec.signature[0].name) for spec in specs], []
    named = replace(specs[0], steps=tuple(step for spec in specs for step in spec.steps)).named(name)
    for assumptions, config in cases(signature, max(x.index_bits for x in specs), specs[0].config, all_loads[0], arch):
        gemms = []
        for loads, spec in zip(all_loads, specs, strict=True):
            assumptions = with_room_for_parts(assumptions, config, (*a.shape[:2], spec.signature[0].shape[2]))
            workspace = f"{loads.right}_parts"
            gemms.append(TiledGemm(config, loads, loads.update(), FusedEpilogue(spec), named, workspace=workspace))
        found.append(variant(name, arch, assumptions, config, _SideBySide(tuple(gemms))))
    return Kernel(name, arch, signature, found)


@dataclass(frozen=True)
class _SideBySide:
    gemms: tuple[TiledGemm, ...]  # With one config.

    def __call__(self, builder: ModuleBuilder) -> None:
        first, config = self.gemms[0], self.gemms[0].config
        with first.main_launch(builder):
            shape, starts = self._covered(builder, config.block_n)
            for origin, part in first.tiles(shape):
                for gemm, own in self._branches(origin, starts):
                    gemm.multiply(builder, gemm.loads.reader(builder, config), own, part)
        if config.split_k > 1:
            with first.summing_launch(builder):
                shape, starts = self._covered(builder, SUMMED_TILE[1])
                for gemm, own in self._branches(summed_tile(shape), starts):
                    gemm.add_parts(builder, own)

    def _covered(self, builder: ModuleBuilder, width: int) -> tuple[Sequence[Any], list[Any]]:
        """The shape that tiles of this width are laid over, and the columns at which the products start and end."""
        shapes = [gemm.loads.result_shape(builder) for gemm in self.gemms]
        starts = [0, *itertools.accumulate(rl.ceil_div(n, width) * width for *_, n in shapes)]
        return (*shapes[0][:-1], starts[-1]), starts

    def _branches(self, origin: tuple[Any, ...], starts: Sequence[Any]) -> Iterator[tuple[TiledGemm, tuple[Any, ...]]]:
        """Branches to the product that a tile belongs to, and gives the tile's origin in that."""
        *leading, column = origin
        for gemm, (start, end) in zip(self.gemms, itertools.pairwise(starts), strict=True):
            with rl.when((column >= start) & (column < end)):
                yield gemm, (*leading, rl.maximum(column - start, 0))  # TMA stores only where that is known.


@dataclass(frozen=True)
class _Loads(ContractionLoads):
    right: str

    def result_shape(self, builder: ModuleBuilder) -> Sequence[Any]:
        shapes = {operand.name: operand.shape for operand in builder.assumptions.signature}
        return [builder.size(size) for size in (*shapes["a"][:2], shapes[self.right][2])]

    def reader(self, builder: ModuleBuilder, config: GemmConfig) -> TileReader:
        return _Reader(builder.operand("a"), builder.operand(self.right), config)


@dataclass(frozen=True)
class _Reader(TileReader):
    a: rl.View
    b: rl.View
    config: GemmConfig

    def place(self, origin: tuple[Any, ...]) -> Place:
        return Place(origin, rl.ceil_div(self.a.shape[2], self.config.block_k))

    def load(self, accumulator: Any, place: Place, step: Any) -> Sequence[rl.View]:
        config, (batch, row, column), start = self.config, place.origin, step * self.config.block_k
        a = self.a.tile((batch, row, start), (config.block_m, config.block_k))
        b = self.b.tile((batch, start, column), (config.block_k, config.block_n))
        layouts = lds_layout(config, accumulator, a, "a"), lds_layout(config, accumulator, b, "b")
        return rl.prefetch(a, b, depth=config.stages, layouts=layouts, mechanism=config.loads, ring="operands")
