"""From a user's function to its kernel for given constants, dtypes, arch and Python state."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from rockwise.abi.description import Formula, Operand
from rockwise.abi.formulas import names_in
from rockwise.base.dtypes import DType, as_dtype
from rockwise.base.errors import ArgumentError
from rockwise.base.forks import ForkSafeLock
from rockwise.base.symbolic import Size
from rockwise.ir.effects import accesses
from rockwise.ir.kernel_function import KernelFunction
from rockwise.lang.assumptions import Assumptions, assumptions_for_any_call, assumptions_of_call
from rockwise.lang.module_builder import ModuleBuilder, variant
from rockwise.lang.parameters import Parameters
from rockwise.lang.views import View
from rockwise.python_state import Root, Snapshot
from rockwise.runtime.kernel import Kernel
from rockwise.runtime.memory import Device
from rockwise.runtime.variant import Variant, choose_variant
from rockwise.targets.archs import Arch

LAUNCH_OPTIONS = ("threads", "cluster", "occupancy")
_MOST_STATES, _MOST_KEPT = 8, 1024
_PLAIN = (bool, int, float, str, type(None), DType)


class Definition:
    """Its *values* are those of the constants, of the dtypes' names and of the launch options, by name."""

    def __init__(
        self, function: Callable[..., None], parameters: Parameters, options: Mapping[str, int], requires: str | None
    ) -> None:
        self.function, self.parameters, self.options, self.requires = function, parameters, options, requires
        self.name = _identifier(getattr(function, "__name__", "kernel"))
        self.names = list(dict.fromkeys([*parameters.constants, *parameters.dtypes, *LAUNCH_OPTIONS]))
        self.defaults = self.checked(options) | self.checked(parameters.defaults)
        self._kernels: dict[Hashable, KernelsByState] = {}
        known = {*parameters.sizes, *parameters.constants, *(x.name for x in parameters.operands if x.role == "scalar")}
        if unknown := sorted(names_in(requires or "1") - known):
            raise ArgumentError(
                f"{parameters.place}: requires reads '{unknown[0]}', which is no size or scalar of {self.name}"
            )

    def checked(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._checked(name, value) for name, value in values.items()}

    def _checked(self, name: str, value: Any) -> Any:
        if name not in self.names:
            raise ArgumentError(f"{self.name} has no constant '{name}'; it takes {', '.join(self.names)} by keyword")
        if name in self.parameters.dtypes:
            return as_dtype(value)
        value = value.item() if isinstance(value, np.generic) else value
        if name in LAUNCH_OPTIONS and (type(value) is not int or not 1 <= value <= 1024):
            raise ArgumentError(f"{name} must be an integer from 1 to 1024, not {value!r}")
        try:
            hash(key_of(value))
        except TypeError:
            pass
        else:
            if not hasattr(type(value), "__dlpack__"):
                return value
        raise ArgumentError(
            f"the constant {name} must be hashable and no array, like a number, a string or a tuple, not {value!r:.80}"
        )

    def lacking(self, values: Mapping[str, Any]) -> list[str]:
        return [name for name in self.names if name not in values and name not in self.defaults]

    def kernels(self, values: Mapping[str, Any]) -> KernelsByState:
        """Equal values share their kernels, however they were given."""
        values = self.completed(values)
        roots = [Root(self.function, "the kernel"), *(Root(x, y, y) for y, x in values.items() if not is_plain(x))]
        made = KernelsByState(roots, functools.partial(self.make, values))
        return kept(self._kernels, key_of(tuple(sorted(values.items()))), made)

    def completed(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {**self.defaults, **values}

    def make(self, values: Mapping[str, Any], arch: Arch, state: Snapshot, roots: tuple[Any, ...]) -> Kernel:
        return self.traced_kernel(values, arch, state, roots, None)

    def traced_kernel(
        self, values: Mapping[str, Any], arch: Arch, state: Snapshot, roots: tuple[Any, ...], config: Any
    ) -> TracedKernel:
        signature = self.parameters.signature(values)
        requirements = (
            () if self.requires is None else (self.parameters.substituted(self.requires, values, folds=False),)
        )
        body = functools.partial(self._trace, values, state, roots)
        return TracedKernel(self.name, arch, signature, requirements, body, config)

    def _trace(
        self, values: Mapping[str, Any], state: Snapshot, roots: tuple[Any, ...], builder: ModuleBuilder
    ) -> None:
        name, place, signature = self.name, self.parameters.place, builder.assumptions.signature
        blocks = min(values["cluster"], builder.arch.max_cluster)
        entry = f"{name}_" if name in builder.arch.reserved_names else name
        with builder.launch(entry, threads=values["threads"], cluster=blocks, occupancy=values["occupancy"]):
            given = {
                x.name: builder.scalar(x.name) if x.role == "scalar" else builder.operand(x.name) for x in signature
            }
            arguments = self.parameters.bound({x: values[x] for x in self.parameters.constants} | given)
            with state.tracing(roots):
                result = self.function(*arguments.args, **arguments.kwargs)
            if result is not None:
                raise ArgumentError(f"{place}: {name} returns a value, but a kernel stores its results to its outputs")
            written = {access.buffer for access in accesses(KernelFunction.current().op) if access.is_write}
        for operand, view in zip(signature, given.values(), strict=True):
            if operand.role == "output" and isinstance(view, View) and view._resolved.buffer not in written:
                raise ArgumentError(f"{place}: {name} never stores to its output '{operand.name}'")


class TracedKernel(Kernel):
    """A call gets the variant for the alignment of each of its arrays. Its fixed list of variants is for files."""

    def __init__(
        self,
        name: str,
        arch: Arch,
        signature: tuple[Operand, ...],
        requirements: tuple[Formula, ...],
        body: Callable[[ModuleBuilder], None],
        config: Any,
    ) -> None:
        self._name, self._arch, self._body, self._config = name, arch, body, config
        self._requirements, self._by_assumptions = requirements, dict[Assumptions, Variant]()
        super().__init__(name, arch, signature, list(map(self._variant_under, assumptions_for_any_call(signature))))

    def _choose_variant(self, values: Mapping[str, Size], device: Device) -> Variant:
        return choose_variant(list(map(self._variant_under, assumptions_of_call(self._signature, values))), values)

    def _variant_under(self, case: Assumptions) -> Variant:
        if (known := self._by_assumptions.get(case)) is not None:
            return known
        assumptions = dataclasses.replace(case, requirements=self._requirements)
        made = variant(self._name, self._arch, assumptions, self._config, self._body, is_the_users=True)
        return self._by_assumptions.setdefault(case, made)


class KernelsByState:
    """A variant is traced when it is first needed. All those of one `Kernel` must see the same Python state."""

    def __init__(self, roots: list[Root], make: Callable[[Arch, Snapshot, tuple[Any, ...]], Kernel]) -> None:
        self._labelled, self._roots, self._make = roots, tuple(x.value for x in roots), make
        self._known: dict[Arch, list[tuple[Snapshot, Kernel]]] = {}
        self._lock = ForkSafeLock()

    def __call__(self, arch: Arch) -> Kernel:
        if (kernel := self._find(arch)) is not None:  # A warm call takes no lock.
            return kernel
        state = Snapshot(self._labelled)
        made = state, self._make(arch, state, self._roots)
        with self._lock:
            if (kernel := self._find(arch)) is None:
                self._known[arch] = [made, *self._known.get(arch, ())][:_MOST_STATES]
        return made[1] if kernel is None else kernel

    def _find(self, arch: Arch) -> Kernel | None:
        for state, kernel in self._known.get(arch, ()):
            if state.holds(self._roots):
                return kernel
        return None


def is_plain(value: Any) -> bool:
    """Whether it reads no Python state, and has the same `repr` in every process."""
    return all(map(is_plain, value)) if type(value) is tuple else type(value) in _PLAIN


def key_of(value: Any) -> Any:
    """1 == 1.0 == True and 0.0 == -0.0, and yet they give different kernels."""
    if (kind := type(value)) is int or kind is str:
        return value
    return kind, tuple(map(key_of, value)) if isinstance(value, tuple) else repr(value) if kind is float else value


def kept(cache: dict[Hashable, Any], key: Hashable, value: Any) -> Any:
    """What the cache has under the key, which is the value if it had nothing. A full cache starts anew."""
    if len(cache) >= _MOST_KEPT and key not in cache:
        cache.clear()
    return cache.setdefault(key, value)


def _identifier(name: str) -> str:
    """A name that is safe in PTX, in C and in a path."""
    safe = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
    return safe if safe.strip("_") else "kernel"  # PTX has no name "_".
