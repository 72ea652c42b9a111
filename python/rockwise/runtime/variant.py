"""One compiled form of a kernel, the choice among several, and compiling many at once."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rockwise.abi.build import Build
from rockwise.abi.description import Formula, LaunchDescription, Resources
from rockwise.abi.formulas import evaluate, names_in
from rockwise.base.errors import ArgumentError, CompileError, Diagnostic, UnsupportedError
from rockwise.base.forks import ForkSafeLock
from rockwise.base.progress import LateProgress
from rockwise.base.symbolic import example
from rockwise.runtime.context import DeviceContext
from rockwise.targets.archs import Arch

if TYPE_CHECKING:
    from rockwise.base.workers import Failure
    from rockwise.compiler.pool import Need
    from rockwise.compiler.source import Source

_TOO_FEW_TO_START_WORKERS = 2
_TOO_FEW_TO_WAIT_FOR_WORKERS = 8  # This process compiles while they start. Among more, a slow one would hold up all.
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
    source: Source | None = None  # Of a variant that is traced, which a worker can compile.
    parts: Sequence[Variant] = ()  # The same launches in several modules, which workers can compile side by side.
    _met: set[Need] = field(default_factory=set, init=False, repr=False)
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

    def modules(self, *, simulated: bool) -> Sequence[Variant]:
        """What a call compiles and launches. The simulator runs a variant whole."""
        return self.parts if self.parts and not simulated else [self]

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


def compile_together(variants: Iterable[Variant], *, simulated: bool = False) -> None:
    """Makes all that a launch of each variant needs, side by side where that is faster."""
    modules = [module for variant in variants for module in variant.modules(simulated=simulated)]
    compile_for(for_simulator if simulated else for_gpu, modules)


def for_simulator(build: Build) -> None:
    _ = build.description, build.ir("target", locations=True)


def for_gpu(build: Build) -> None:
    _ = build.description, build.asm
    with contextlib.suppress(UnsupportedError):  # With no ptxas the driver assembles. With no linker, loading says so.
        _ = build.binary


def compile_for(need: Need, variants: Iterable[Variant]) -> None:
    """`need` is a function of a module of ours, which asks a build for some of its products."""
    unmet = [x for x in dict.fromkeys(variants) if need not in x._met and x.file is None]
    missing = [x for x in unmet if x.source is not None]
    if len(missing) > 1 and (missing := [x for x in missing if not _is_compiled(x, need)]):
        with contextlib.closing(LateProgress("Compiling kernels", len(missing))) as progress:
            _compile_missing(missing, need, progress)
    for variant in unmet:  # Whatever raised an exception in a worker raises it here, with its traceback.
        _meet(variant, need)


def compile_apart(variants: Sequence[Variant], on_result: Callable[[int, Failure | None], None]) -> None:
    """As `compile_together` for traced variants, but always in workers, and a failure is reported and not raised."""
    from rockwise.base import workers
    from rockwise.compiler import pool

    missing = []
    for number, variant in enumerate(variants):
        if _is_compiled(variant, for_gpu):
            on_result(number, None)
        else:
            missing.append(number)
    sources = [_source_of(variants[number]) for number in missing]
    with workers.needed_because("these kernels have to compile"):
        pool.compile_in_workers(sources, for_gpu, lambda position, failure: on_result(missing[position], failure))


def _meet(variant: Variant, need: Need) -> None:
    variant._ask(need)
    variant._met.add(need)


def _source_of(variant: Variant) -> Source:
    """Traces it, if no other process can."""
    assert variant.source is not None
    if variant.source.key is None:
        variant._ask(lambda build: None)
    return variant.source


def _is_compiled(variant: Variant, need: Need) -> bool:
    from rockwise.compiler import pool  # It loads MLIR, as whatever made a traced variant has done already.

    return pool.is_compiled(_source_of(variant), need)


def _compile_missing(missing: list[Variant], need: Need, progress: LateProgress) -> None:
    from rockwise.base import workers
    from rockwise.compiler import pool

    def is_faster_here() -> bool:
        is_small = len(missing) <= _TOO_FEW_TO_WAIT_FOR_WORKERS
        return len(missing) == 1 or workers.worker_count() == 1 or (is_small and not workers.are_ready())

    def on_result(number: int, failure: Failure | None) -> None:
        progress.advance()
        if failure is not None and failure.raised is None:
            crashes.append(Diagnostic(f"the variant '{missing[number].name}' cannot be compiled: {failure}"))

    if len(missing) > _TOO_FEW_TO_START_WORKERS:
        pool.start_workers()
    while missing and is_faster_here():
        _meet(missing.pop(0), need)
        progress.advance()
    crashes: list[Diagnostic] = []
    if missing:
        with contextlib.suppress(workers.NoWorkerError):  # Then this process compiles them after all.
            pool.compile_in_workers(list(map(_source_of, missing)), need, on_result, lambda: progress.advance(0))
    if crashes:
        raise CompileError(*crashes)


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
        f"{name} = {example(values[name]):{'#x' if name.endswith('.address') else ''}}"
        for name in sorted(names_in(guard) & values.keys())
    ]
    return f"{guard}, but {', '.join(shown)}" if shown else guard
