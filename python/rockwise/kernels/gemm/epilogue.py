"""The pointwise work that a GEMM does on its finished accumulator."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from rockwise.abi.configs import GemmConfig
from rockwise.abi.description import Operand
from rockwise.base.symbolic import Size
from rockwise.kernels.abstraction import Abstracted, abstract
from rockwise.kernels.dataflow import Dataflow
from rockwise.kernels.evaluation import Evaluation
from rockwise.kernels.gemm.body import Place
from rockwise.kernels.gemm.config import names_tcgen05
from rockwise.kernels.scheduling import Schedule, common_vector
from rockwise.kernels.spec import ACCUMULATOR, KernelSpec, Step
from rockwise.lang import Tile
from rockwise.lang.module_builder import ModuleBuilder
from rockwise.layout.strided import StridedMap, SubAxis
from rockwise.ops.pointwise_op import Pointwise

_FEW_REGISTERS = 64
_WIDEST_BESIDE_A_TILE = 192  # A wider tcgen05 accumulator spills beside an epilogue that needs many registers.


@dataclass(frozen=True)
class FusedEpilogue:
    spec: KernelSpec

    def __call__(self, builder: ModuleBuilder, accumulators: Sequence[Tile], place: Place) -> None:
        steps, layout = self.spec.steps, accumulators[0].layout
        known = {number: accumulators[step.attrs] for number, step in enumerate(steps) if step.op is ACCUMULATOR}
        # Half-finished results that wait for their turn to be stored would spill, beside so large an accumulator.
        is_crowded = builder.arch.has_async_gemms and len(accumulators) * layout.registers > _FEW_REGISTERS
        evaluation = Evaluation(self.spec, place.origin, layout, known, end=place.end)
        evaluation.store(self.spec.writes, finishes_first=is_crowded and _has_temporaries(steps))


def by_batch_row_and_column(batch: Size, m: Size, n: Size) -> StridedMap:
    """The arrangement of a result that has these three axes."""
    return StridedMap.of([[SubAxis(batch, m * n)], [SubAxis(m, n)], [SubAxis(n, 1)]])


def abstracted(
    dataflow: Dataflow, arrangement: StridedMap, config: GemmConfig, leading: Sequence[Operand]
) -> Abstracted:
    """The arrangement goes from the GEMM's batch, row and column to the row-major position in its node."""
    # A bias is large only beside a few rows, and must not give those a kernel of their own.
    whole = [access for access in dataflow.accesses if not access.is_vector] or dataflow.accesses
    schedule = Schedule(arrangement, config, epilogue_vector=common_vector(arrangement, whole, 2))
    return abstract(dataflow, schedule, leading)


def with_room_for(epilogue: Dataflow, config: GemmConfig) -> GemmConfig:
    """One that holds another whole tile while it computes something long needs many registers."""
    holds_a_tile = sum(not access.is_vector for access in epilogue.accesses) > 1
    if names_tcgen05(config) and holds_a_tile and _has_temporaries(epilogue.steps):
        return dataclasses.replace(config, block_n=min(config.block_n, _WIDEST_BESIDE_A_TILE))
    return config


def _has_temporaries(steps: Sequence[Step]) -> bool:
    return any(isinstance(step.op, Pointwise) and step.op.instructions > 1 for step in steps)
