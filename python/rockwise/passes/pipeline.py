"""The one ordered table of passes, and running them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from mlir import ir
from mlir.passmanager import PassManager

from rockwise.abi.build import STAGES
from rockwise.base.errors import ArgumentError
from rockwise.base.signals import holding_signals
from rockwise.ir.attributes import get_attribute, set_attributes
from rockwise.ir.rules.growth import check_growth
from rockwise.ir.source import compile_error
from rockwise.ir.verify import blaming
from rockwise.passes.alternate_warpgroups import AlternateWarpgroups
from rockwise.passes.assign_lds import AssignLds
from rockwise.passes.base import Pass
from rockwise.passes.blockwise_to_threadwise import BlockwiseToThreadwise
from rockwise.passes.expand_math import ExpandMath
from rockwise.passes.expand_narrow_floats import ExpandNarrowFloats
from rockwise.passes.expand_upstream_ops import ExpandUpstreamOps
from rockwise.passes.insert_barriers import InsertBarriers
from rockwise.passes.lower_threadwise import LowerThreadwise
from rockwise.passes.lower_tile_copies import LowerTileCopies
from rockwise.passes.lower_to_llvm import LowerToLlvm
from rockwise.passes.lower_to_loops import LowerToLoops
from rockwise.passes.lower_to_target import LowerToTarget
from rockwise.passes.overlap_launches import OverlapLaunches
from rockwise.passes.pack_arithmetic import PackArithmetic
from rockwise.passes.pack_bytes import PackBytes
from rockwise.passes.pair_blocks import PairBlocks
from rockwise.passes.pipeline_loops import PipelineLoops
from rockwise.passes.prepare_divisions import PrepareDivisions
from rockwise.passes.promote_registers import PromoteRegisters
from rockwise.passes.remove_dead_ops import RemoveDeadOps
from rockwise.passes.sink_gemm_waits import SinkGemmWaits
from rockwise.passes.specialize_warps import SpecializeWarps
from rockwise.passes.stage_loads import StageLoads
from rockwise.passes.stage_stores import StageStores
from rockwise.passes.use_matrix_copies import UseMatrixCopies

PassSpec: TypeAlias = "Pass | str | Stage"  # A string is a pipeline of upstream passes.

_SIMPLIFY = "canonicalize,cse"
_UNROLL = "gpu.module(gpu.func(affine-loop-unroll{unroll-factor=-1 unroll-full-threshold=16384})),lower-affine"

# What leads to each stage from the one before.
PIPELINE: dict[str, list[PassSpec]] = {
    "blockwise": [],
    "threadwise": [
        PairBlocks(),
        PipelineLoops(),
        StageLoads(),
        SinkGemmWaits(),
        SpecializeWarps(),
        AlternateWarpgroups(),
        BlockwiseToThreadwise(),
        StageStores(),
        LowerTileCopies(),
        OverlapLaunches(),
        AssignLds(),
        InsertBarriers(),
        _SIMPLIFY,
        RemoveDeadOps(),
    ],
    "loops": [UseMatrixCopies(), LowerThreadwise(), LowerToLoops(), _SIMPLIFY, PrepareDivisions(), _SIMPLIFY],
    "target": [
        ExpandUpstreamOps(),
        _UNROLL,
        _SIMPLIFY,
        PromoteRegisters(),
        _SIMPLIFY,
        PackArithmetic(),
        PackBytes(),
        ExpandMath(),
        ExpandNarrowFloats(),
        LowerToTarget(),
        _SIMPLIFY,
    ],
    "llvm": [LowerToLlvm()],
}

PASSES: dict[str, type[Pass]] = {x.flag: type(x) for steps in PIPELINE.values() for x in steps if isinstance(x, Pass)}


@dataclass(frozen=True)
class Stage:
    """All the steps to a stage. The module records the last one that it reached, and they skip a module that is there.

    So IR that was edited by hand at some stage goes on as it stands: no barrier comes back, for one.
    """

    name: str


def steps_to(stage: str) -> list[PassSpec]:
    if stage not in STAGES:
        raise ArgumentError(f"unknown stage {stage!r}; the stages are {' '.join(STAGES)}")
    return [Stage(name) for name in STAGES[1 : STAGES.index(stage) + 1]]


def stage_of(module: ir.Module) -> str:
    return get_attribute(module.operation, "rock.stage", STAGES[0])


def run_passes(
    module: ir.Module, steps: Sequence[PassSpec], after_each: Callable[[Any, ir.Module], None] | None = None
) -> None:
    for step in steps:
        if not isinstance(step, Stage):
            with holding_signals():
                _run(module, step)
            if after_each is not None:
                after_each(step, module)
        elif STAGES.index(stage_of(module)) < STAGES.index(step.name):
            run_passes(module, PIPELINE[step.name], after_each)
            with module.context, blaming(module.operation):
                if step.name == "loops":  # Each op now shows its real size, and none is unrolled yet.
                    check_growth(module.operation)
                set_attributes(module.operation, {"rock.stage": step.name})


def _run(module: ir.Module, step: Pass | str) -> None:
    failures: list[BaseException] = []

    def run_python_pass(op: ir.OpView, handle: Any) -> None:
        try:
            assert isinstance(step, Pass)
            with module.context, op.location:
                step.run_on_module(op.operation)
        except BaseException as error:  # It must not unwind through MLIR's C++.
            failures.append(error)
            handle.signal_pass_failure()

    with module.context, module.operation.location:
        if isinstance(step, Pass) and step.runs_passes:
            return step.run_on_module(module.operation)
        if isinstance(step, str):
            manager = PassManager.parse(f"builtin.module({step})")
        else:
            manager = PassManager("builtin.module")
            manager.add(run_python_pass, name=type(step).__name__, argument=step.flag)
        try:
            manager.run(module.operation)
        except ir.MLIRError as error:
            raise (failures[0] if failures else compile_error(error)) from None
