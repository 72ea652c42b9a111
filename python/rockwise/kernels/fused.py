"""From a segment to a kernel."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from rockwise.abi.configs import GemmConfig
from rockwise.base.dtypes import as_dtype
from rockwise.base.interning import Interned
from rockwise.kernels.evaluation import Evaluation
from rockwise.kernels.gemm import variants as gemm
from rockwise.kernels.gemm.body import Gemm
from rockwise.kernels.operations import OPERATIONS
from rockwise.kernels.pointwise.body import pointwise
from rockwise.kernels.reduction.body import reduction
from rockwise.kernels.segment import Segment
from rockwise.lang import Tile
from rockwise.lang.assumptions import Assumptions
from rockwise.lang.module_builder import ModuleBuilder, variant
from rockwise.runtime.kernel import Kernel
from rockwise.targets.archs import Arch

_BODIES = {"pointwise": pointwise, "transpose": pointwise, "reduction": reduction, "normalization": reduction}
_WITH_TEMPORARIES = OPERATIONS.keys() - {"add", "sub", "mul", "neg", "relu", "maximum", "minimum"}
_FEW_REGISTERS = 64


class _Given(Assumptions):
    """A segment states its own facts, so the only guards are its own."""

    def guards(self) -> tuple[str, ...]:
        return self.requirements


def kernel_of_variants(name: str, arch: Arch, segments: Sequence[tuple[str, Segment]]) -> Kernel:
    variants = []
    for label, segment in segments:
        given = _Given(segment.signature, frozenset(), segment.index_bits, segment.guards)
        body = functools.partial(_BODIES[segment.config.scheduler], segment=segment)
        variants.append(variant(name, arch, given, segment.config, body, label))
    return Kernel(name, arch, segments[0][1].signature, variants)


@functools.partial(Interned, most=4096)
def fused_kernel(segment: Segment, arch: Arch) -> Kernel:
    """Functions that need the same kernel share it."""
    if isinstance(segment.config, GemmConfig):
        return _gemm_with_epilogue(segment, arch)
    return kernel_of_variants(segment.config.scheduler, arch, [(f"{segment.index_bits}-bit", segment)])


def _gemm_with_epilogue(segment: Segment, arch: Arch) -> Kernel:
    product = next(number for number, step in enumerate(segment.steps) if step.operation == "product")

    def epilogue(program: ModuleBuilder, sums: Tile, origin: Sequence[Any]) -> None:
        # Half-finished results that wait for their turn to be stored would spill, beside so many sums.
        is_crowded = arch.has_wgmma and sums._distribution.registers > _FEW_REGISTERS
        finishes_first = is_crowded and any(step.operation in _WITH_TEMPORARIES for step in segment.steps)
        Evaluation(segment, origin, sums._distribution, {product: sums}).store(
            segment.writes, finishes_first=finishes_first
        )

    body = Gemm(segment.config, as_dtype(segment.signature[0].dtype), segment.steps[product].detail, epilogue)
    variants = gemm.variants(body, arch, segment.signature, least_bits=segment.index_bits)
    return Kernel("gemm", arch, segment.signature, variants)
