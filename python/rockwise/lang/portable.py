"""A kernel that has no arch of its own."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable
from typing import Any

from rockwise.kernel import Kernel
from rockwise.runtime.arrays import read_arrays
from rockwise.runtime.interning import Interned
from rockwise.runtime.memory import HOST
from rockwise.simulation import target_at
from rockwise.targets.archs import Arch, find_arch


class PortableKernel(Kernel):
    """Each call compiles for its arrays' GPU, or for the arch of `rw.simulate`. So do `ir`, `asm` and the rest."""

    def __init__(self, name: str, make: Callable[[Arch], Kernel]) -> None:
        self._name, self._make = name, functools.cache(Interned(make))  # A warm call takes no lock.

    def for_arch(self, arch: str) -> Kernel:
        return self._make(find_arch(arch))

    def __call__(self, *arguments: Any, out: Any = None) -> Any:
        given = (*arguments, *(out if isinstance(out, tuple) else (out,)))
        first = next((x for x in given if x is not None and not isinstance(x, numbers.Number)), None)
        place = HOST if first is None else read_arrays([first], ["the first array"])[-1][0].place
        return self._make(target_at(place).arch)(*arguments, out=out)

    @property
    def variants(self) -> tuple[Kernel, ...]:
        return self._make(target_at(HOST).arch).variants

    def __getattr__(self, name: str) -> Any:
        """The state that the methods of `Kernel` read."""
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._make(target_at(HOST).arch), name)
