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
from rockwise.targets.archs import Arch

_FEW_REGISTERS = 64
_ROOM = 192  # Registers for an accumulator and the tiles beside it. The rest hold addresses and temporaries.
_NARROWER = ((192, 256), (160, 256), (96, 128), (64, 128), (32, 128))  # For tcgen05: columns, and their threads.


@dataclass(frozen=True)
class FusedEpilogue:
    spec: KernelSpec

    def __call__(self, builder: ModuleBuilder, accumulators: Sequence[Tile], place: Place) -> None:
        steps, layout = self.spec.steps, accumulators[0].layout
        known = {number: accumulators[step.attrs] for number, step in enumerate(steps) if step.op is ACCUMULATOR}
        # Half-finished results that wait for their turn to be stored would spill, beside so large an accumulator.
        is_crowded = builder.arch.has_async_gemms and len(accumulators) * layout.registers > _FEW_REGISTERS
        evaluation = Evaluation(self.spec, place.origin, layout, known, end=place.end, uses_descriptors=True)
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


def with_room_for(epilogue: Dataflow, config: GemmConfig, arch: Arch) -> GemmConfig:
    """On Blackwell, narrows a tile until its threads can also hold the other whole tiles that they read or write."""
    if not arch.has_tma or arch.has_wgmma or config.swap_operands or config.split_k > 1:
        return config
    is_long, result = _has_temporaries(epilogue.steps), epilogue.writes[0].access
    tiles = [x.buffer for x in epilogue.accesses if x is not result and x.buffer is not None and not x.is_vector]
    # Long work widens what it reads ahead of time.
    for_each_sum = 1 + sum(max(tile.dtype.bytes / 4, is_long) for tile in tiles)
    if is_long and result.buffer is not None and result.buffer.dtype.bits >= 32:
        for_each_sum = max(for_each_sum, 2)  # A finished result frees no register.
    widths = _NARROWER if names_tcgen05(config) else [(config.block_n // 2, config.threads)]
    narrower = [dataclasses.replace(config, block_n=n, threads=x) for n, x in widths if 32 <= n < config.block_n]
    for choice in (config, *narrower):
        if for_each_sum * choice.block_m * choice.block_n <= _ROOM * choice.threads:
            break
    return choice


def _has_temporaries(steps: Sequence[Step]) -> bool:
    return any(isinstance(step.op, Pointwise) and step.op.instructions > 1 for step in steps)
