"""What the pointwise, reduction, scan and sort families share: from a dataflow and a schedule to a kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from rockwise.base.interning import Interned
from rockwise.graph.groups import Group
from rockwise.graph.primitives import GATHER, Bounds
from rockwise.kernels.abstraction import abstract
from rockwise.kernels.dataflow import Dataflow, dataflow_of
from rockwise.kernels.family import Arguments, Family, Filling, Trial
from rockwise.kernels.scheduling import Schedule
from rockwise.kernels.spec import KernelSpec
from rockwise.lang.assumptions import Assumptions
from rockwise.lang.module_builder import variant
from rockwise.runtime.kernel import Kernel
from rockwise.runtime.kernel_call import KernelCall
from rockwise.runtime.simulation import Target
from rockwise.targets.archs import Arch

_Body: TypeAlias = Callable[..., None]  # It takes a `ModuleBuilder` and a spec.


class FusedFamily(Family):
    body: _Body

    def problem(self, group: Group, arguments: Arguments) -> Dataflow:
        return dataflow_of(group, arguments)

    def call(self, problem: Dataflow, config: Schedule, target: Target) -> KernelCall:
        spec, views, scalars = abstract(problem, config)
        return KernelCall(fused_kernel(self.body, spec, target.arch), views, scalars)

    def fields(self, config: Schedule) -> dict[str, Any]:
        return super().fields(config.config) | {"splits": config.splits}

    def trial(self, problem: Dataflow) -> Trial | None:
        return dataflow_trial(problem)


def dataflow_trial(dataflow: Dataflow) -> Trial | None:
    """A scatter has none: where random indices meet, its result depends on the order of the threads.

    A kernel may compute its indices from any data, and one that is out of range would end the GPU's context. So the
    trial's gathers read 0 there.
    """
    if any(written.access.lookup for written in dataflow.writes):
        return None
    steps, lengths = list(dataflow.steps), []
    for number, step in enumerate(steps):
        if step.op is GATHER:
            lookup = step.attrs.lookup._replace(bounds=Bounds.FILL)
            steps[number] = step._replace(attrs=step.attrs._replace(lookup=lookup))
            lengths.append(lookup.along.size)
    indices = Filling(integers=range(min(lengths, default=0) or 1))
    fillings = {x.buffer.array: indices for x in dataflow.reads if x.buffer and lengths}
    return Trial(dataflow._replace(steps=tuple(steps)), fillings)


class _Given(Assumptions):
    """A spec states its own facts, which hold for the call that it was made for."""

    def guards(self) -> tuple[str, ...]:
        return ()


@functools.partial(Interned, most=4096)
def fused_kernel(body: _Body, spec: KernelSpec, arch: Arch) -> Kernel:
    """Functions that need the same kernel share it."""
    name, given = spec.config.scheduler, _Given(spec.signature, frozenset(), spec.index_bits)
    only = variant(name, arch, given, spec.config, functools.partial(body, spec=spec), f"{spec.index_bits}-bit")
    return Kernel(name, arch, spec.signature, [only])
