"""The approximate f32 instructions. They take subnormal inputs as 0, and flush subnormal results to 0.

The vendors document these errors: 2 ulps for NVIDIA's exp2 and rsqrt, 2^-22 for its log2 (absolute between 1/2 and
2), and 1 ulp for its reciprocal and for all of AMD's.
"""

from __future__ import annotations

from rockwise.backend.math.floats import intrinsic, width
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number


def _instruction(x: Number, **intrinsics: str) -> Number:
    return intrinsic(intrinsics[KernelFunction.current().arch.vendor], x)


def exp2(x: Number) -> Number:
    return _instruction(x, nvidia="nvvm.ex2.approx.ftz.f32", amd="amdgcn.exp2.f32")


def log2(x: Number) -> Number:
    return _instruction(x, nvidia="nvvm.lg2.approx.ftz.f", amd="amdgcn.log.f32")


def rsqrt(x: Number) -> Number:
    return _instruction(x, nvidia="nvvm.rsqrt.approx.ftz.f", amd="amdgcn.rsq.f32")


def reciprocal(x: Number) -> Number:
    """An f64 is divided."""
    return 1 / x if width(x) == 64 else _instruction(x, nvidia="nvvm.rcp.approx.ftz.f", amd="amdgcn.rcp.f32")
