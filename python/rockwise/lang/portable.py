"""The kernel of a user's function, which follows the Python state that the function reads."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable
from typing import Any

from rockwise.base.errors import UnsupportedError
from rockwise.base.forks import ForkSafeLock
from rockwise.python_state import Root, Snapshot, importable_name
from rockwise.runtime.arrays import read_arrays
from rockwise.runtime.interception import known_to_pytorch
from rockwise.runtime.kernel import Kernel
from rockwise.runtime.memory import HOST
from rockwise.runtime.simulation import target_at
from rockwise.runtime.tracing import current_tracer
from rockwise.targets.archs import Arch, find_arch

_MOST_STATES = 8


class KernelsByState:
    """A variant is traced when it is first needed. All those of one `Kernel` must see the same Python state."""

    def __init__(self, function: Callable[..., None], make: Callable[[Arch, Snapshot], Kernel]) -> None:
        self._roots, self._make, self._lock = (function,), make, ForkSafeLock()
        self._known: dict[Arch, list[tuple[Snapshot, Kernel]]] = {}

    def __call__(self, arch: Arch) -> Kernel:
        if (kernel := self._find(arch)) is not None:  # A warm call takes no lock.
            return kernel
        state = Snapshot([Root(self._roots[0], "the kernel")])
        made = state, self._make(arch, state)
        with self._lock:
            if (kernel := self._find(arch)) is None:
                self._known[arch] = [made, *self._known.get(arch, ())][:_MOST_STATES]
        return made[1] if kernel is None else kernel

    def _find(self, arch: Arch) -> Kernel | None:
        for state, kernel in self._known.get(arch, ()):
            if state.holds(self._roots):
                return kernel
        return None


class PortableKernel(Kernel):
    """Without an arch of its own, each call compiles for its arrays' GPU, or for the arch of `rw.simulate`.

    So do `ir`, `asm` and the rest.
    """

    def __init__(self, function: Callable[..., None], make: Callable[[Arch], Kernel], arch: Arch | None) -> None:
        functools.update_wrapper(self, function, updated=())
        self._make, self._own_arch = make, arch
        self._with_arch = functools.cache(functools.partial(PortableKernel, function, make))

    def for_arch(self, arch: str) -> Kernel:
        return self._with_arch(find_arch(arch))

    @known_to_pytorch
    def __call__(self, *arguments: Any, out: Any = None) -> Any:
        arch = self._own_arch or _arch_for((*arguments, *(out if isinstance(out, tuple) else (out,))))
        return self._make(arch)(*arguments, out=out)

    def _current(self) -> Kernel:
        return self._make(self._own_arch or target_at(HOST).arch)

    @property
    def variants(self) -> tuple[Kernel, ...]:
        arch, function = self._own_arch or target_at(HOST).arch, self.__wrapped__
        makers = [functools.partial(_variant, self._make, place) for place in range(len(self._current().variants))]
        return tuple(PortableKernel(function, make, arch) for make in makers)

    def __getattr__(self, name: str) -> Any:
        """The state that the methods of `Kernel` read."""
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._current(), name)

    def __reduce__(self) -> Any:
        if (name := importable_name(self)) is None and self._own_arch is None:
            raise UnsupportedError(f"{self.__wrapped__} is no global of its module, so pickle kernel.for_arch(...)")
        return name or super().__reduce__()


def _variant(make: Callable[[Arch], Kernel], place: int, arch: Arch) -> Kernel:
    return make(arch).variants[place]


def _arch_for(arguments: tuple[Any, ...]) -> Arch:
    if (tracer := current_tracer.get()) is not None:
        return tracer.arch
    first = next((x for x in arguments if x is not None and not isinstance(x, numbers.Number)), None)
    return target_at(HOST if first is None else read_arrays([first], ["the first array"])[-1][0].device).arch
