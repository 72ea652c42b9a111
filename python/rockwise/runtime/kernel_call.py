"""What a program is made of: calls of kernels and of the host, on arrays in numbered slots."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rockwise.abi.description import Operand
from rockwise.base.symbolic import Guards, Size, assuming, current_guards
from rockwise.runtime.binding import Binding, bind
from rockwise.runtime.memory import Device, Layout
from rockwise.runtime.variant import Variant, choose_variant
from rockwise.targets.archs import Arch


class KernelCode:
    """Guarded variants with one signature. A call runs the first that fits its arrays."""

    def __init__(self, name: str, arch: Arch, signature: tuple[Operand, ...], variants: Sequence[Variant]) -> None:
        self._name, self._arch, self._signature, self._variants = name, arch, tuple(signature), tuple(variants)

    def _choose_variant(self, values: Mapping[str, Size], device: Device) -> Variant:
        """For a call in which the names of formulas have these values."""
        return choose_variant(self._variants, values)


class ArrayView(NamedTuple):
    """How a kernel sees one of the arrays of its step."""

    array: int
    layout: Layout
    offset: Size = 0  # In bytes.


@dataclass(frozen=True, eq=False)
class KernelCall:
    """Its arrays and its scalar arguments are in the order of the signature. A float is passed as its bits."""

    kernel: KernelCode
    views: Sequence[ArrayView]
    scalars: Sequence[Size] = ()
    labels: Sequence[str] | None = None  # What errors call the arrays.

    @functools.cached_property
    def binding(self) -> Binding:
        return bind(self.kernel._signature, [view.layout for view in self.views], self.labels)


class KernelChoice:
    """The call for the sizes at hand. Fixed sizes have one, and symbolic ones have one for each class of sizes."""

    def __init__(self, choose: Callable[[], KernelCall | None]) -> None:
        self._choose, self._known = choose, list[tuple[Guards, KernelCall | None]]()

    def current(self) -> KernelCall | None:
        """It adds the guards of the choice to the current ones."""
        outer = current_guards()
        if (found := next((x for x in self._known if x[0].hold(outer.examples)), None)) is None:
            with assuming(outer.examples) as guards:
                call = self._choose()
                _ = call and call.binding  # Its comparisons belong to these guards.
            self._known.append(found := (guards, call))
        outer.answers.update(found[0].answers)
        return found[1]


class KernelStep(NamedTuple):
    choice: KernelChoice  # Equal layers share it.
    slots: tuple[int, ...]  # Of its arrays.
    symbols: tuple[str, ...] = ()  # The scalars that it reads, apart from symbolic sizes.


class HostStep(NamedTuple):
    """`function` takes the objects in some slots, and gives those for others."""

    function: Callable[..., Sequence[Any]]
    slots: tuple[int, ...]
    results: tuple[int, ...]
