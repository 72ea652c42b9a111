"""`@rw.autotune`: a user's kernel with a list of configs, of which each call runs the fastest.

The config is chosen with the variant, so a warm call costs what that of any other kernel does.
"""

from __future__ import annotations

import functools
import types
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from rockwise.api.candidates import CallValues, Candidates, UserFamily
from rockwise.base.errors import ArgumentError, DeviceError
from rockwise.base.forks import ForkSafeLock
from rockwise.lang.definition import Definition, is_plain, key_of
from rockwise.lang.portable import PortableKernel
from rockwise.python_state import Snapshot
from rockwise.runtime.device import open_device
from rockwise.runtime.kernel import Kernel, ReadCall
from rockwise.runtime.memory import Device
from rockwise.runtime.simulation import target_at
from rockwise.runtime.tracing import current_tracer
from rockwise.runtime.variant import Variant
from rockwise.targets.archs import Arch
from rockwise.tuning import store
from rockwise.tuning.keys import KernelKey
from rockwise.tuning.search import TuningResult
from rockwise.tuning.tuner import DEFAULT_SECONDS, Task, tune_on_copies

_FIRST_CALL_SECONDS = 0.5
_KERNELS: weakref.WeakSet[Kernel] = weakref.WeakSet()  # Their programs depend on the tuning store.
_kernels_lock, _tuning_lock = ForkSafeLock(), ForkSafeLock()


def autotune(
    configs: Iterable[Mapping[str, Any]], key: str | Iterable[str] | None = None
) -> Callable[[Kernel], AutotunedKernel]:
    """Goes above `@rw.kernel`. Each config sets some of its constants, `threads`, `cluster` and `occupancy`.

    On a GPU, the first call with each value of the sizes and `int` parameters in `key` times the configs on copies of
    its arrays, and stores the fastest. By default the key has all sizes. Elsewhere the first config that fits serves.
    """
    if isinstance(configs, Mapping) or not isinstance(configs, Iterable) or not (configs := list(configs)):
        raise ArgumentError(f"rw.autotune needs configs, a list of one or more dicts, not {configs!r:.80}")
    names = None if key is None else [key] if isinstance(key, str) else list(key)

    def decorate(kernel: Kernel) -> AutotunedKernel:
        if type(kernel) is not PortableKernel or kernel._position is not None:
            raise ArgumentError(f"@rw.autotune goes right above @rw.kernel, and cannot take {kernel!r:.80}")
        return AutotunedKernel(_TunedDefinition(kernel._definition, configs, names), kernel._own_arch, kernel._values)

    return decorate


class AutotunedKernel(PortableKernel):
    """`asm`, `variants`, `save` and the rest describe the first config that fits."""

    def tune(
        self,
        /,
        *arguments: Any,
        out: Any = None,
        seconds: float = DEFAULT_SECONDS,
        progress: bool = True,
        **constants: Any,
    ) -> list[TuningResult]:
        """Finds and stores the fastest config for this call, even if the store has one. It changes no array."""
        kernel = self._kernel_for(arguments, out, constants)
        if not isinstance(kernel, _TuningKernel):
            raise ArgumentError("a single variant has no configs to tune")
        call = kernel._read_call(arguments, out)
        if not call.layouts or target_at(device := call.layouts[0].device).device is None:
            raise DeviceError("tuning needs a GPU, and these arrays are on the host")
        if open_device(device).is_capturing(call.stream):
            raise DeviceError("nothing can be tuned while the stream is being captured")
        kernel.stored._variant_for(call)  # It raises if no config fits.
        key = kernel.candidates.key(kernel._values_of(call), device)
        return [] if key is None else [kernel.tune(call, key, seconds, progress)]

    def __repr__(self) -> str:
        return self._declaration()


class _TunedDefinition(Definition):
    """A value that is given for a name which the configs set leaves only the configs that agree with it."""

    def __init__(self, plain: Definition, configs: Iterable[Any], key: Sequence[str] | None) -> None:
        super().__init__(plain.function, plain.parameters, plain.options, plain.requires)
        parameters, checked = self.parameters, map(self._checked_config, configs)
        self._configs = list({key_of(tuple(sorted(config.items()))): config for config in checked}.values())
        self._tuned = {name for config in self._configs for name in config}
        for config in self._configs:
            if missing := sorted(self._tuned - config.keys() - self.defaults.keys()):
                raise ArgumentError(f"{parameters.place}: the config {config} lacks {missing[0]}, which has no default")
        numbers = sorted(parameters.sizes) + [
            x.name for x in parameters.operands if x.role == "scalar" and x.dtype == "i64"
        ]
        if unknown := [name for name in key or () if name not in (*numbers, *self.names) or name in self._tuned]:
            raise ArgumentError(
                f"{parameters.place}: the key names {unknown[0]!r}, but the sizes and int parameters of {self.name} "
                f"are {', '.join(numbers) or 'none'}"
            )
        self._key = sorted(parameters.sizes) if key is None else [name for name in key if name in numbers]

    def _checked_config(self, config: Any) -> dict[str, Any]:
        try:
            if not isinstance(config, Mapping):
                raise ArgumentError("a config is a dict")
            for name, value in (checked := self.checked(config)).items():
                if name in self.parameters.in_signature:
                    raise ArgumentError(
                        f"{name} is in an array's annotation, and all configs must take the same arrays"
                    )
                if not is_plain(value):
                    raise ArgumentError(f"{name} must be a number, a string, None or a tuple, for the store to keep it")
        except ArgumentError as error:
            raise ArgumentError(f"{self.parameters.place}: in the config {config!r:.200}, {error}") from None
        return checked

    def lacking(self, values: Mapping[str, Any]) -> list[str]:
        return [name for name in super().lacking(values) if name not in self._tuned]

    def completed(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in self.defaults.items() if name not in self._tuned} | dict(values)

    def make(self, values: Mapping[str, Any], arch: Arch, state: Snapshot, roots: tuple[Any, ...]) -> Kernel:
        given, kernels = {name: value for name, value in values.items() if name in self._tuned}, []
        for config in self._configs:
            whole = {**self.defaults, **values, **config}
            if all(key_of((self.defaults | config)[name]) == key_of(value) for name, value in given.items()):
                kernels.append(self.traced_kernel(whole, arch, state, roots, types.MappingProxyType(config)))
        if not kernels:
            raise ArgumentError(f"no config of {self.name} has {given}; they are {self._configs}")
        return _TuningKernel(Candidates(kernels, self._key))


class _StoredKernel(Kernel):
    """It runs the config that the store has, or else the first that fits."""

    def __init__(self, candidates: Candidates) -> None:
        first, self.candidates = candidates.kernels[0], candidates
        super().__init__(first._name, first._arch, first._signature, ())
        del self._variants  # Only a compile shows which they are.
        with _kernels_lock:
            _KERNELS.add(self)
        store.on_change(_forget_programs)

    @functools.cached_property
    def _variants(self) -> tuple[Variant, ...]:  # type: ignore[override]
        return self.candidates.for_any_call()

    def _choose_variant(self, values: CallValues, device: Device) -> Variant:
        entries = _entries_for(device)
        entry = entries.get(key) if entries and (key := self.candidates.key(values, device)) else None
        return self.candidates.first_that_fits(values, device, entry and entry.config)

    def __repr__(self) -> str:
        return f"<Kernel {self._name} for {self._arch}, with {len(self.candidates.kernels)} configs>"


class _NotTunedError(Exception):
    """Leaves the choice of a variant, which sees no arrays, for the call that has them."""


class _TuningKernel(_StoredKernel):
    """It tunes a call for which the store has nothing."""

    def __init__(self, candidates: Candidates) -> None:
        super().__init__(candidates)
        self.stored, self._tried = _StoredKernel(candidates), set[tuple[Any, ...]]()

    def __call__(self, *arguments: Any, out: Any = None) -> Any:
        if current_tracer.get() is not None:  # Traced tensors have no data to tune on.
            return self.stored(*arguments, out=out)
        try:
            return super().__call__(*arguments, out=out)
        except _NotTunedError:
            pass
        call = self._read_call(arguments, out)
        if not open_device(call.layouts[0].device).is_capturing(call.stream):
            self._tune_first_call(call)
        return self.stored(*arguments, out=out)

    def variant_for(self, *arguments: Any, out: Any = None) -> Kernel:
        return self.stored.variant_for(*arguments, out=out)

    def _choose_variant(self, values: CallValues, device: Device) -> Variant:
        if self._key_to_tune(values, device):
            raise _NotTunedError
        return super()._choose_variant(values, device)

    def _key_to_tune(self, values: CallValues, device: Device) -> KernelKey | None:
        if target_at(device).device is None or (key := self.candidates.key(values, device)) is None:
            return None
        return None if key in _entries_for(device) or (key, device, store.location()) in self._tried else key

    def _tune_first_call(self, call: ReadCall) -> None:
        """The call can run without, so whatever stands in the way is only warned of, and only once."""
        device = call.layouts[0].device
        self.stored._variant_for(call)  # It raises if no config fits.
        with _tuning_lock:
            if (key := self._key_to_tune(self._values_of(call), device)) is None:  # Another thread was first.
                return
            try:
                result = self.tune(call, key, _FIRST_CALL_SECONDS, shows_progress=True)
            except (ArgumentError, DeviceError) as error:
                faults = [f"is not tuned, and runs the first config that fits: {error}"]
            else:
                faults = [
                    f"does not use the config {x.config}, which is {x.rejection}"
                    for x in result.candidates
                    if (x.rejection or "").startswith("wrong")
                ]
                faults += [] if result.winner else [f"is not tuned, since its first config {result.default.rejection}"]
            self._tried.add((key, device, store.location()))
        for fault in faults:
            warnings.warn(f"{key.arrays} {fault}", stacklevel=5)

    def tune(self, call: ReadCall, key: KernelKey, seconds: float, shows_progress: bool) -> TuningResult:
        family, device = UserFamily(self.candidates, call, self._values_of(call)), call.layouts[0].device
        with _tuning_lock:
            open_device(device).mark(call.stream)()  # The copies are made on another stream.
            return tune_on_copies(
                Task(self._name, family, family.own_problem(), {}), key, device, seconds, shows_progress
            )


def _entries_for(device: Device) -> Mapping[KernelKey, store.KernelEntry]:
    target = target_at(device)
    return {} if target.device is None else store.kernel_entries(UserFamily.name, target.arch, target.device)


def _forget_programs() -> None:
    with _kernels_lock:
        for kernel in _KERNELS:
            kernel._program.cache_clear()
