"""From a segment to a kernel."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from rockwise.kernel import Kernel
from rockwise.kernels.pointwise import pointwise
from rockwise.kernels.reduction import reduction
from rockwise.kernels.segment import Segment
from rockwise.lang.assumptions import Assumptions
from rockwise.lang.program import variant
from rockwise.targets.archs import Arch

_BODIES = {"pointwise": pointwise, "transpose": pointwise, "reduction": reduction, "normalization": reduction}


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


@functools.lru_cache(maxsize=4096)
def fused_kernel(segment: Segment, arch: Arch) -> Kernel:
    """Functions that need the same kernel share it."""
    return kernel_of_variants(segment.config.scheduler, arch, [(f"{segment.index_bits}-bit", segment)])
