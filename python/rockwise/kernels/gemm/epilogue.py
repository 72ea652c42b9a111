"""The work that a GEMM does on its finished accumulator."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rockwise.abi.configs import GemmConfig
from rockwise.abi.description import Operand
from rockwise.base.dtypes import as_dtype
from rockwise.base.symbolic import Size, is_zero
from rockwise.kernels.abstraction import Abstracted, abstract
from rockwise.kernels.dataflow import Dataflow, MemoryAccess
from rockwise.kernels.evaluation import Evaluation
from rockwise.kernels.family import Filling, Trial
from rockwise.kernels.fused import dataflow_trial
from rockwise.kernels.gemm.body import LastLaunch, Place
from rockwise.kernels.gemm.config import names_tcgen05, ring_room, stage_bytes
from rockwise.kernels.gemm.epilogue_reductions import EpilogueReductions, reduced_axis
from rockwise.kernels.gemm.key import GemmKey
from rockwise.kernels.scheduling import Schedule, common_vector, run_along
from rockwise.kernels.spec import ACCUMULATOR, KernelSpec, Step
from rockwise.lang import Tile
from rockwise.lang.module_builder import ModuleBuilder
from rockwise.layout.expr import ceil_div
from rockwise.layout.strided import StridedMap, SubAxis, compose
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.ops.pointwise_op import Pointwise
from rockwise.targets.archs import Arch

_FEW_REGISTERS = 64
_FEWEST_STAGES, _FEW_STEPS = 4, 32  # A loop of few steps loses less by one stage fewer than its epilogue gains.
_ROOM = 192  # Registers for an accumulator and the tiles beside it. The rest hold addresses and temporaries.
_NARROWER = ((192, 256), (160, 256), (96, 128), (64, 128), (32, 128))  # For tcgen05: columns, and their threads.


@dataclass(frozen=True)
class FusedEpilogue:
    spec: KernelSpec

    def __call__(self, builder: ModuleBuilder, accumulators: Sequence[Tile], place: Place) -> LastLaunch:
        steps, layout = self.spec.steps, accumulators[0].layout
        known = {number: accumulators[step.attrs] for number, step in enumerate(steps) if step.op is ACCUMULATOR}
        # Half-finished results that wait for their turn to be stored would spill, beside so large an accumulator.
        is_crowded = builder.arch.has_async_gemms and len(accumulators) * layout.registers > _FEW_REGISTERS
        evaluation = Evaluation(
            self.spec, place.origin, layout, known, ends=(place.end, place.column_end), uses_descriptors=True
        )
        writes, last_launch = self.spec.writes, None
        if axis := reduced_axis(steps):
            reductions = EpilogueReductions(builder, self.spec, axis, layout)
            reductions.store_partials(evaluation)
            writes, last_launch = reductions.per_element, reductions.combine
        evaluation.store(writes, finishes_first=is_crowded and _has_temporaries(steps))
        return last_launch


def by_batch_row_and_column(batch: Size, m: Size, n: Size) -> StridedMap:
    """The arrangement of a result that has these three axes."""
    return StridedMap.of([[SubAxis(batch, m * n)], [SubAxis(m, n)], [SubAxis(n, 1)]])


def abstracted(
    dataflow: Dataflow,
    arrangement: StridedMap,
    config: GemmConfig,
    leading: Sequence[Operand],
    prefix: str = "",
    *,
    fixes_columns: bool = False,
) -> Abstracted:
    """The arrangement goes from the GEMM's batch, row and column to the dataflow's flat iteration index."""
    # A bias is large only beside a few rows, and must not give those a kernel of their own.
    whole = [access for access in dataflow.accesses if not access.is_vector] or dataflow.accesses
    vector, axis = common_vector(arrangement, whole, 2), reduced_axis(dataflow.steps) or 2
    schedule = Schedule(arrangement, config, epilogue_vector=vector, reduced_axis=axis, fixes_columns=fixes_columns)
    return abstract(dataflow, schedule, leading, prefix)


def epilogue_trial(problem: Any, k: int) -> Trial | None:
    """For a product's problem that has an `epilogue`."""
    if (trial := dataflow_trial(problem.epilogue)) is None:
        return None
    # Then the accumulator is about as large as a layer's, and no activation saturates.
    weights = {problem.epilogue.operands[1].array: Filling(deviation=2.0 ** -(k.bit_length() // 2))}
    return Trial(problem._replace(epilogue=trial.problem), {**trial.fillings, **weights})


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


def with_slots_for(
    epilogue: Dataflow, arrangement: StridedMap, config: GemmConfig, key: GemmKey, arch: Arch
) -> GemmConfig:
    """On Hopper, gives up stages so that TMA can load the epilogue's tiles, such as a residual, into spare LDS."""
    tiles = [access for access in epilogue.reads if _is_plain_tile(access, arrangement)]
    if not (tiles and arch.has_wgmma and config.split_k == 1 and config.loads in ("best", "tma")):
        return config
    slot = config.block_m * config.block_n * sum(access.element_bytes for access in tiles)
    stage = stage_bytes(config, as_dtype(key.dtype))
    room = ring_room(arch, config.threads, staged_pieces=1, occupancy=config.occupancy)
    steps = ceil_div(key.k, config.block_k)
    # If the ring holds all of a tile's steps, the producer is a tile ahead, and can fill a second slot.
    choices = (2, max(steps, _FEWEST_STAGES)), (1, _FEWEST_STAGES - (steps <= _FEW_STEPS))
    for slots, fewest in choices:
        if (stages := (room - slots * slot) // stage) >= fewest:
            return dataclasses.replace(config, stages=min(config.stages, stages))
    return config


def _is_plain_tile(access: MemoryAccess, arrangement: StridedMap) -> bool:
    """Whether it is a strided matrix whose rows are whole vectors."""
    if access.buffer is None or access.lookup or not access.buffer.is_aligned:
        return False
    indexing = compose((arrangement,), *access.indexing)
    is_matrix = len(indexing) == 1 and not indexing[0].is_masked and all(len(x) == 1 for x in indexing[0].axes[1:])
    has_rows = is_matrix and not is_zero(indexing[0].axes[1][0].stride)
    return has_rows and run_along(indexing, 2, CHUNK_BYTES // access.element_bytes) == 1


def _has_temporaries(steps: Sequence[Step]) -> bool:
    return any(isinstance(step.op, Pointwise) and step.op.instructions > 1 for step in steps)
