"""What each instruction-level op is on AMD."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import amdgpu, gpu, llvm, rocdl, scf, vector

from rockwise.ir.control import filling, thread_id
from rockwise.ir.dialect import RockOp
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number, constant
from rockwise.ir.tilings import instruction_of
from rockwise.ir.types import bytes_of, vector_type
from rockwise.passes.amd_buffers import copy_to_lds, lower_load, lower_store
from rockwise.passes.base import Lowering


def from_first_lane(word: Number) -> Number:
    return Number(rocdl.readfirstlane(word.type, word.value))


def _barrier(op: RockOp) -> None:
    """A wave runs in lockstep, so it needs no instruction: only a fence, to keep LLVM from reordering accesses."""
    if op.global_ or (op.scope != "wave" and KernelFunction.current().arch.barrier_waits_for_loads):
        gpu.barrier()
    elif op.scope != "wave":
        amdgpu.lds_barrier()
    else:
        llvm.fence(llvm.AtomicOrdering.acq_rel, syncscope="wavefront")


def _mma(op: RockOp) -> Number:
    instruction = instruction_of(op)
    shape = instruction.m, instruction.n, instruction.k
    a, b = Number(op.a), Number(op.b)
    if instruction.scale:
        a, b = (x.bitcast(ir.Type.parse(dtype.mlir)) for x, dtype in ((a, instruction.a_type), (b, instruction.b_type)))
        scales = [Number(scale).element(0).value for scale in (op.a_scale, op.b_scale)]
        return Number(amdgpu.ScaledMFMAOp(*shape, a.value, b.value, op.c, *scales, 0, 0).result)
    if instruction.family == "wmma":
        return Number(amdgpu.WMMAOp(*shape, a.value, b.value, op.c).result)
    a, b = (x.element(0) if x.length == 1 else x for x in (a, b))
    return Number(amdgpu.MFMAOp(*shape, a.value, b.value, op.c, reducePrecision=instruction.is_tf32).result)


def _async_copy(op: RockOp) -> None:
    """The hardware takes one LDS address for the wave, and adds each lane's share. Only a buffer load gives zeros."""
    type_ = vector_type(op.width, op.dest.type.element_type)
    base = Number(op.dest_offset) - thread_id() % KernelFunction.current().arch.wave_size * op.width
    if op.shift is not None:
        copy_to_lds(op, base)
        return
    branch = scf.IfOp(op.valid, has_else=True)
    with filling(branch.then_block, "scf.yield"):
        amdgpu.GatherToLDSOp(op.source, [op.source_offset], op.dest, [base.value], type_)
    with filling(branch.else_block, "scf.yield"):
        vector.store(constant(0, type_).value, op.dest, [op.dest_offset], alignment=bytes_of(type_))


def _wait_for_copies(op: RockOp) -> None:
    amdgpu.MemoryCounterWaitOp(load=0)


def _set_priority(op: RockOp) -> None:
    if op.level:
        amdgpu.MemoryCounterWaitOp(ds=0)
    rocdl.sched_barrier(0)
    rocdl.s_setprio(op.level)
    rocdl.sched_barrier(0)


LOWERINGS: dict[str, Lowering] = {
    "buffer_load": lower_load,
    "buffer_store": lower_store,
    "set_priority": _set_priority,
    "lds_barrier": _barrier,
    "mma": _mma,
    "matrix_load": lambda op: Number(amdgpu.TransposeLoadOp(op.result.type, op.source, [op.offset]).result),
    "async_copy": _async_copy,
    "async_commit": lambda op: None,  # One counter serves all copies, so there are no groups.
    "async_wait": _wait_for_copies,
}
