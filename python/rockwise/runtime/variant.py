"""One compiled form of a kernel, and the choice among several."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rockwise.abi.build import Build
from rockwise.abi.description import Formula, LaunchDescription, Resources
from rockwise.abi.formulas import evaluate, names_in
from rockwise.base.errors import ArgumentError
from rockwise.base.forks import ForkSafeLock
from rockwise.runtime.context import DeviceContext
from rockwise.targets.archs import Arch

_LOADED: dict[tuple[DeviceContext, LaunchDescription, bytes], dict[str, Any]] = {}


@dataclass(frozen=True, eq=False)
class Variant:
    """Code that is right for the calls where all its guards hold.

    It is a `Build` itself. The real one is made on first need, and is used by one thread at a time.
    """

    name: str
    guards: Iterable[Formula]  # Some may be known only once the variant has been traced.
    config: object | None
    make_build: Callable[[], Build]
    file: str | None = None  # The kernel file that it was loaded from, whose IR may be any text.
    _lock: ForkSafeLock = field(default_factory=ForkSafeLock, init=False, repr=False)
    _made: list[Build] = field(default_factory=list, init=False, repr=False)
    _functions: dict[DeviceContext, dict[str, Any]] = field(default_factory=dict, init=False, repr=False)

    def _ask(self, question: Callable[[Build], Any]) -> Any:
        with self._lock:
            if not self._made:
                self._made.append(self.make_build())
            return question(self._made[0])

    def ir(self, stage: str, *, locations: bool = False) -> str:
        return self._ask(lambda build: build.ir(stage, locations=locations))

    @property
    def description(self) -> LaunchDescription:
        return self._ask(lambda build: build.description)

    @property
    def asm(self) -> str:
        return self._ask(lambda build: build.asm)

    @property
    def binary(self) -> bytes:
        return self._ask(lambda build: build.binary)

    @property
    def resources(self) -> Resources:
        return self._ask(lambda build: build.resources)

    def functions_on(self, device: DeviceContext, arch: Arch) -> dict[str, Any]:
        """The entry points, loaded once for each device."""
        with self._lock:
            if device not in self._functions:
                # A kernel that is traced again often gives the same code, and a module is never unloaded.
                key = device, self.description, hashlib.sha256(self.asm.encode()).digest()
                if key not in _LOADED:
                    _LOADED[key] = device.load(self, arch)
                self._functions[device] = _LOADED[key]
            return self._functions[device]


def choose_variant(variants: Sequence[Variant], values: Mapping[str, int]) -> Variant:
    """The first variant whose guards all hold."""
    refusals = []
    for variant in variants:
        failed = next((guard for guard in variant.guards if not evaluate(guard, values)), None)
        if failed is None:
            return variant
        refusals.append((variant, failed))
    if len({guard for _, guard in refusals}) == 1:
        raise ArgumentError(f"the kernel needs {_with_values(refusals[0][1], values)}")
    reasons = "; ".join(f"'{variant.name}' needs {_with_values(guard, values)}" for variant, guard in refusals)
    raise ArgumentError(f"no variant of the kernel takes these arrays: {reasons}")


def _with_values(guard: Formula, values: Mapping[str, int]) -> str:
    shown = [
        f"{name} = {values[name]:#x}" if name.endswith(".address") else f"{name} = {values[name]}"
        for name in sorted(names_in(guard) & values.keys())
    ]
    return f"{guard}, but {', '.join(shown)}" if shown else guard
