"""A `Kernel` that a fused function calls."""

from __future__ import annotations

from typing import Any

from rockwise.kernels.family import OpaqueFamily, OpaqueProblem
from rockwise.ops.kernel_calls import KERNEL_CALL
from rockwise.runtime.kernel_call import KernelCall
from rockwise.runtime.simulation import Target


class GivenKernelFamily(OpaqueFamily):
    name, ops = "kernel", (KERNEL_CALL,)

    def call(self, problem: OpaqueProblem, config: Any, target: Target) -> KernelCall:
        kernel, given = problem.options
        names = [operand.name for operand in kernel._signature if operand.role != "scalar"]
        buffers = dict(zip([*given, *(name for name in names if name not in given)], problem.buffers, strict=True))
        return KernelCall(kernel, [buffers[name].view for name in names], problem.scalars)
