"""The matmul of block-scaled operands."""

from __future__ import annotations

from typing import Any

from rockwise.base import dtypes
from rockwise.base.interning import Interned
from rockwise.kernels.family import OpaqueFamily, OpaqueProblem
from rockwise.kernels.gemm.scaled import ScaledOperand, scaled_gemm_kernel
from rockwise.ops.scaled_matmul import LABELS, SCALED_MATMUL
from rockwise.runtime.kernel import Kernel
from rockwise.runtime.kernel_call import KernelCall
from rockwise.runtime.simulation import Target
from rockwise.targets.archs import Arch

_ONE_WAVE = 64  # Up to this many rows and columns, a wave takes a tile on its own.


class ScaledGemmFamily(OpaqueFamily):
    name, ops = "scaled_matmul", (SCALED_MATMUL,)

    def call(self, problem: OpaqueProblem, config: Any, target: Target) -> KernelCall:
        a, a_scale, b, b_scale, c = problem.buffers
        b, b_scale = (x._replace(shape=x.shape[::-1], strides=x.strides[::-1]) for x in (b, b_scale))
        operands, data = [], []
        for buffer, is_packed in zip((a, b), problem.options, strict=True):
            is_k_contiguous = buffer.layout.strides[1] == 1 or buffer.layout.strides[0] != 1
            operands.append(ScaledOperand(dtypes.e2m1 if is_packed else buffer.dtype, is_packed, is_k_contiguous))
            data.append(buffer._replace(dtype=dtypes.u8 if operands[-1].needs_packing else operands[-1].dtype))
        kernel = _kernel(target.arch, *operands, max(c.shape) <= _ONE_WAVE)
        return KernelCall(kernel, [x.view for x in (data[0], a_scale, data[1], b_scale, c)], labels=LABELS)


@Interned
def _kernel(arch: Arch, a: ScaledOperand, b: ScaledOperand, is_small: bool) -> Kernel:
    return scaled_gemm_kernel(arch, a, b, is_small=is_small)
