"""The remaining rock ops, as the target's own."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir
from mlir.dialects import memref

from rockwise.ir.control import thread_id
from rockwise.ir.dialect import RockOp
from rockwise.ir.indices import as_value
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number, build
from rockwise.ir.structure import at_start, fail, walk
from rockwise.ir.types import LDS, integer_type, memref_type, space_of
from rockwise.passes import amd_ops, nvidia_ops
from rockwise.passes.atomics import lower_atomic
from rockwise.passes.base import KernelPass, lower_ops, replace

_VENDORS = {"amd": amd_ops, "nvidia": nvidia_ops}


@dataclass(frozen=True)
class LowerToTarget(KernelPass):
    """Lowers barriers, copies, atomics and matrix instructions to amdgpu, rocdl or nvvm ops.

    LDS buffers become views of the block's dynamic shared memory. No rock op is left but `check_index`.
    """

    flag = "rock-lower-to-target"

    def run(self, kernel: KernelFunction) -> None:
        if "rock.arch" not in kernel.module.attributes and not any(x.name.startswith("rock.") for x in walk(kernel.op)):
            return
        vendor = _VENDORS[kernel.arch.vendor]
        lower_ops(kernel, {"alloc": _lower_alloc, "atomic": lower_atomic, **vendor.LOWERINGS})
        if wave_ids := walk(kernel.op, "gpu.subgroup_id") if kernel.block[1:] == (1, 1) else []:
            with at_start(kernel.op):
                wave = thread_id() // kernel.arch.wave_size
                if kernel.block[0] % kernel.arch.wave_size == 0:
                    wave = vendor.from_first_lane(wave.cast(integer_type(32))).cast(wave.type, unsigned=True)
            for op in wave_ids:
                replace(op, wave)
        for op in walk(kernel.op):
            if op.name.startswith("rock.") and op.name != "rock.check_index":
                fail(op, f"has no lowering to {kernel.arch} at this stage; the passes ahead of this one must run first")


def _lower_alloc(op: RockOp) -> Number:
    if space_of(op.result.type) != LDS or op.offset < 0:
        fail(op.operation, "has no place yet; run --rock-assign-lds and --rock-promote-registers first")
    shared: ir.Value = build("gpu.dynamic_shared_memory", memref_type([None], integer_type(8), LDS)).value
    return Number(memref.view(op.result.type, shared, as_value(op.offset), []))
