"""Turns a launch description into driver calls, doing each piece of work only as often as its inputs change.

A `DevicePlan` serves every call with the same layouts on one device. It evaluates once the formulas that read no
address. The packed arguments are kept by address, so a repeated call is one look-up and the launch itself.
"""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from rockwise.abi.description import WORKSPACE_ALIGNMENT, Argument, Formula, Integer, Launch, Pointer, TensorMap
from rockwise.abi.formulas import evaluate, names_in
from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.runtime.arrays import ArrayAdapter
from rockwise.runtime.binding import Binding
from rockwise.runtime.context import DeviceContext, PackedArguments, TensorMapShape
from rockwise.runtime.device import open_device
from rockwise.runtime.memory import Device
from rockwise.runtime.variant import Variant, choose_variant
from rockwise.targets.archs import Arch

_Values: TypeAlias = Mapping[str, int]
_Call: TypeAlias = Callable[[int], None]  # Enqueues work on the stream that it is given.
_MAX_GRID = (2**31 - 1, 65535, 65535)


class Plan(Protocol):
    """A kernel that is bound to the layouts of its arrays."""

    def run(self, addresses: tuple[int, ...], stream: int, library: ArrayAdapter | None = None) -> None: ...


class EmptyPlan:
    """The plan of a call whose outputs have no elements."""

    def run(self, addresses: tuple[int, ...], stream: int, library: ArrayAdapter | None = None) -> None:
        return


class DevicePlan:
    def __init__(self, binding: Binding, arch: Arch, variants: Sequence[Variant]) -> None:
        self._binding, self._arch, self._variants = binding, arch, variants
        self._device = open_device(binding.device)
        self._steps: dict[Variant, list[_Step]] = {}
        if not self._device.can_run(arch):
            raise UnsupportedError(
                f"the kernel is compiled for {arch}, which {binding.device} ({self._device.name}) cannot run; "
                f"compile it for {self._device.arch}, or pass host arrays to simulate it"
            )

    def run(self, addresses: tuple[int, ...], stream: int, library: ArrayAdapter | None = None) -> None:
        call = _prepared_call(self, addresses)
        if type(call) is _CallWithWorkspaces:
            call(stream, library)
        else:
            call(stream)

    def prepare(self, addresses: tuple[int, ...]) -> _Call:
        self._binding.check_addresses(addresses)
        values = self._binding.values_at(addresses, self._device.multiprocessors)
        variant = choose_variant(self._variants, values)
        description = variant.description
        if variant not in self._steps:
            functions = variant.functions_on(self._device, self._arch)
            known = {name: value for name, value in values.items() if name not in self._binding.scalars}
            self._steps[variant] = [_Step.of(x, functions[x.entry], self._device, known) for x in description.launches]
        if not description.workspaces:
            return _prepare_steps(self._steps[variant], values)
        workspaces = [(x.name, max(evaluate(x.bytes, values), 1), x.zeroed) for x in description.workspaces]
        return _CallWithWorkspaces(self._binding.device, workspaces, self._steps[variant], values)


_prepared_call = functools.lru_cache(maxsize=8192)(DevicePlan.prepare)


class _CallWithWorkspaces:
    """Takes fresh workspaces on each call, so that calls on different streams never share one.

    They come from the caller's library if it has an allocator that knows streams and graphs. The driver's own adds
    nodes to a captured graph, which keep its kernels from overlapping.
    """

    def __init__(
        self, place: Device, workspaces: list[tuple[str, int, bool]], steps: list[_Step], values: _Values
    ) -> None:
        self._place, self._workspaces, self._steps, self._values = place, workspaces, steps, values
        sizes = (-(-size // WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT for _, size, _ in workspaces)
        *self._offsets, self._size = itertools.accumulate(sizes, initial=0)
        self._is_zeroed = any(zeroed for _, _, zeroed in workspaces)

    def __call__(self, stream: int, library: ArrayAdapter | None = None) -> None:
        if library is not None and not self._is_zeroed and (scratch := library.scratch(self._place, self._size)):
            _prepared_with_workspaces(self, scratch[0])(stream)
            return
        device = open_device(self._place)
        address = device.allocate_on_stream(self._size, stream)
        try:
            if self._is_zeroed:
                device.zero_on_stream(address, self._size, stream)
            _prepared_with_workspaces(self, address)(stream)
        finally:
            device.free_on_stream(address, stream)

    def prepare(self, start: int) -> _Call:
        values = dict(self._values)
        for (name, size, _), offset in zip(self._workspaces, self._offsets, strict=True):
            values.update({f"{name}.address": start + offset, f"{name}.stride0": int(size > 1), f"{name}.span": size})
        return _prepare_steps(self._steps, values)


_prepared_with_workspaces = functools.lru_cache(maxsize=8192)(_CallWithWorkspaces.prepare)
# A prepared launch goes straight to the driver. The child of a fork has to prepare again, and is refused there.
os.register_at_fork(after_in_child=_prepared_call.cache_clear)
os.register_at_fork(after_in_child=_prepared_with_workspaces.cache_clear)


def _prepare_steps(steps: Sequence[_Step], values: _Values) -> _Call:
    launches = [launch for step in steps if (launch := step.prepare(values)) is not None]
    if len(launches) == 1:
        return launches[0]

    def launch_all(stream: int) -> None:
        for launch in launches:
            launch(stream)

    return launch_all


@dataclass(frozen=True)
class _Step:
    """One launch, as far as it is known without the addresses."""

    launch: Launch
    function: Any
    device: DeviceContext
    grid: Callable[[_Values], tuple[int, ...]]
    arguments: list[Callable[[_Values], bytes]]

    @classmethod
    def of(cls, launch: Launch, function: Any, device: DeviceContext, values: _Values) -> _Step:
        arguments = [_packer(argument, device, values) for argument in launch.arguments]
        return cls(launch, function, device, _folded(launch.grid, values), arguments)

    def prepare(self, values: _Values) -> _Call | None:
        grid = self.grid(values)
        if 0 in grid:
            return None
        if any(not 0 < blocks <= limit for blocks, limit in zip(grid, _MAX_GRID, strict=True)):
            raise UnsupportedError(f"{self.launch.entry} needs a grid of {grid} blocks, and the limit is {_MAX_GRID}")
        arguments = PackedArguments([pack(values) for pack in self.arguments])
        return self.device.prepare(self.function, self.launch, grid, arguments)


def _folded(formulas: Sequence[Formula], known: _Values) -> Callable[[_Values], tuple[int, ...]]:
    """A function that evaluates the formulas. If they cannot change within a plan, it does so only once."""

    def evaluate_all(values: _Values) -> tuple[int, ...]:
        return tuple(int(evaluate(formula, values)) for formula in formulas)

    if any(name.endswith(".address") or name not in known for formula in formulas for name in names_in(formula)):
        return evaluate_all
    # Not at once: a launch that is skipped for its empty grid may have an argument that divides by zero.
    once = functools.cache(lambda: evaluate_all(known))
    return lambda values: once()


def _packer(argument: Argument, device: DeviceContext, known: _Values) -> Callable[[_Values], bytes]:
    """A function that gives the bytes of an argument."""
    match argument:
        case Pointer(array):
            address = f"{array}.address"
            return lambda values: values[address].to_bytes(8, "little")
        case Integer(formula, bits):
            number = _folded([formula], known)
            return lambda values: _integer_bytes(formula, number(values)[0], bits)
        case TensorMap(array, dtype_name, sizes, strides, box, swizzle_bytes):
            address, dtype = f"{array}.address", as_dtype(dtype_name)
            sizes_of, strides_of = _folded(sizes, known), _folded(strides, known)
            return lambda values: _tensor_map_bytes(
                device, TensorMapShape(dtype, sizes_of(values), strides_of(values), box, swizzle_bytes), values[address]
            )


def _integer_bytes(formula: Formula, number: int, bits: int) -> bytes:
    if not -(1 << bits - 1) <= number < 1 << bits:
        raise ArgumentError(f"{formula} is {number}, which does not fit the kernel's {bits}-bit argument")
    return (number % (1 << bits)).to_bytes(bits // 8, "little")


@functools.lru_cache(maxsize=8192)
def _tensor_map_bytes(device: DeviceContext, shape: TensorMapShape, address: int) -> bytes:
    """Cached apart from the call, because weights stay in place while the other operands move."""
    return device.encode_tensor_map(shape, address)
