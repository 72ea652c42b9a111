"""Runs kernels on host arrays, in the simulator."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from rockwise.base.errors import ArgumentError, needing_compiler
from rockwise.base.symbolic import Size, current_guards, example
from rockwise.runtime.binding import check_addresses
from rockwise.runtime.device import open_device
from rockwise.runtime.kernel_call import KernelCall, KernelCode
from rockwise.runtime.memory import HOST, Device, as_numpy
from rockwise.runtime.variant import Variant
from rockwise.targets.archs import Arch, find_arch, specific_archs


@dataclass(frozen=True)
class SimulatedLaunch:
    kernel: KernelCode
    variant: str  # The name of the variant that ran.
    bank_conflicts: int


@dataclass(frozen=True)
class Simulation:
    """What `simulate` gives: the launches made inside its block, in order."""

    launches: list[SimulatedLaunch] = field(default_factory=list)


@dataclass(frozen=True)
class Settings:
    arch: Arch
    multiprocessors: int
    work_limit: int | None
    records: tuple[Simulation, ...]  # One for each enclosing `simulate` block.


DEFAULT_ARCH, _DEFAULT_MULTIPROCESSORS = "sm_90a", 4
_OUTSIDE_ANY_BLOCK = Settings(find_arch(DEFAULT_ARCH), _DEFAULT_MULTIPROCESSORS, None, ())
_settings = ContextVar("rockwise.simulate", default=_OUTSIDE_ANY_BLOCK)


def current_settings() -> Settings:
    return _settings.get()


class Target(NamedTuple):
    arch: Arch
    multiprocessors: int
    device: str | None  # The GPU's name, under which the tuning store keeps its results.
    specific: Arch | None = None  # The GPU's own arch, where `arch` stands in for it. The tuner may try that too.


def target_at(device: Device) -> Target:
    """What to compile for, to run on arrays on this device."""
    if device == HOST:
        settings = _settings.get()
        return Target(settings.arch, settings.multiprocessors, None)
    context = open_device(device)
    specific = next((arch for arch in specific_archs(context.arch.name) if context.can_run(arch)), None)
    return Target(context.arch, context.multiprocessors, context.name, specific)


@contextlib.contextmanager
def simulate(
    arch: str = DEFAULT_ARCH, *, multiprocessors: int = _DEFAULT_MULTIPROCESSORS, work_limit: int | None = None
) -> Iterator[Simulation]:
    """Sets how calls on host arrays are simulated in this thread or task, and records their launches.

    `arch` is for tensor functions; a `Kernel` keeps its own. `multiprocessors` is small by default, so that
    persistent loops wrap. `work_limit` replaces the limit above which a launch is refused as too slow.
    """
    _check_positive("multiprocessors", multiprocessors)
    if work_limit is not None:
        _check_positive("work_limit", work_limit)
    simulation = Simulation()
    token = _settings.set(
        Settings(find_arch(arch), multiprocessors, work_limit, (*_settings.get().records, simulation))
    )
    try:
        yield simulation
    finally:
        _settings.reset(token)


def _check_positive(name: str, value: object) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise ArgumentError(f"{name} must be a positive integer, not {value!r}")


def run_simulated(call: KernelCall, variant: Variant, values: Mapping[str, Size]) -> None:
    """Any symbols take the values of the current examples."""
    settings, binding = current_settings(), call.binding
    values = {name: example(value) for name, value in values.items()}
    layouts = [layout.at(current_guards().examples) for layout in binding.layouts]
    addresses = [values[f"{operand.name}.address"] for operand in binding.signature]
    check_addresses(binding.labels, [operand.role for operand in binding.signature], layouts, addresses)
    arrays = dict(zip((x.name for x in binding.signature), map(as_numpy, layouts, addresses), strict=True))
    with needing_compiler("a call on host arrays runs in the simulator, which"):
        from rockwise import simulator

    target_ir, arch = variant.ir("target", locations=True), call.kernel._arch
    reports = simulator.run(
        target_ir, variant.description, arch, arrays, values, work_limit=settings.work_limit, file=variant.file
    )
    for simulation in settings.records:
        simulation.launches.extend(SimulatedLaunch(call.kernel, variant.name, x.bank_conflicts) for x in reports)
