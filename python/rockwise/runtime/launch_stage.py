"""Runs a list of kernels. A warm call does work for each argument, and almost none for each launch."""

from __future__ import annotations

import collections
import contextlib
import os
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rockwise.abi.description import WORKSPACE_ALIGNMENT, Launch, Workspace
from rockwise.abi.formulas import SharedValues, evaluate
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.base.symbolic import Size, Values, assuming, example, is_symbolic, maximum, symbol
from rockwise.runtime.arrays import ArrayAdapter
from rockwise.runtime.context import DeviceContext, Packed
from rockwise.runtime.device import open_device
from rockwise.runtime.kernel_call import KernelCall, KernelChoice, KernelStep
from rockwise.runtime.memory import HOST, Device
from rockwise.runtime.memory_plan import Arena, Lifetime, aligned
from rockwise.runtime.packing import BoundLaunch, Template
from rockwise.runtime.replay import FEWEST_LAUNCHES, Replayer
from rockwise.runtime.simulation import run_simulated, target_at
from rockwise.runtime.variant import Variant
from rockwise.targets.archs import Arch

_MOST_PACKED_BYTES = 32 << 20  # In the whole process.
_BYTES_OF_AN_ENTRY = 2048  # What Python's objects add to a buffer.
_MOST_SELECTIONS = 64


class _PackedCalls:
    """The recent calls of all stages. One table bounds the memory, however many programs there are."""

    def __init__(self) -> None:
        self.by_arguments: dict[Any, Any] = {}
        self._bytes = 0

    def add(self, key: Any, value: Any, size: int = 0) -> Any:
        self._bytes += size + _BYTES_OF_AN_ENTRY
        if self._bytes > _MOST_PACKED_BYTES:
            self.clear()
        self.by_arguments[key] = value
        return value

    def clear(self) -> None:
        self.by_arguments.clear()
        self._bytes = 0


_recent = _PackedCalls()
_find_recent = _recent.by_arguments.get
# A packed call goes straight to the driver. The child of a fork has to pack again, and is refused there.
os.register_at_fork(after_in_child=_recent.clear)


class Chosen(NamedTuple):
    call: KernelCall
    variant: Variant
    values: dict[str, Size]

    @property
    def modules(self) -> Sequence[Variant]:
        return self.variant.modules(simulated=self.call.binding.device == HOST)

    @property
    def launches(self) -> list[Launch]:
        return [launch for module in self.modules for launch in module.description.launches]

    @property
    def workspaces(self) -> list[Workspace]:
        return list(dict.fromkeys(workspace for module in self.modules for workspace in module.description.workspaces))


def choose(step: KernelStep, addresses: Mapping[int, Size], multiprocessors: int) -> Chosen | None:
    """For the current examples; None if the call writes nothing. An array with no address is one that we allocate."""
    return Chooser(addresses, multiprocessors)(step)


class Chooser:
    """`choose` for many steps, under one set of guards. The steps of equal layers share the work."""

    def __init__(self, addresses: Mapping[int, Size], multiprocessors: int) -> None:
        self._addresses, self._multiprocessors = addresses, multiprocessors
        self._calls: dict[KernelChoice, KernelCall | None] = {}
        self._results = collections.defaultdict[Any, dict[str, Size]](dict)

    def __call__(self, step: KernelStep) -> Chosen | None:
        if step.choice not in self._calls:
            call = step.choice.current()
            self._calls[step.choice] = None if call is None or call.binding.writes_nothing else call
        if (call := self._calls[step.choice]) is None:
            return None
        starts = [self._addresses.get(step.slots[x.array], WORKSPACE_ALIGNMENT) + x.offset for x in call.views]
        values = call.binding.values_at([*starts, *call.scalars], self._multiprocessors)
        variant = call.kernel._choose_variant(SharedValues(values, self._results[call]), call.binding.device)
        return Chosen(call, variant, SharedValues(values, self._results[call, variant]))  # It has its own workspaces.


class LaunchStage:
    """A call's arguments are the addresses of the arrays in `slots`, and then the values of the `symbols`.

    `temporaries` has the bytes of the arrays that live only within the stage. `check` sees each new set of arguments.
    """

    def __init__(
        self,
        steps: Sequence[KernelStep],
        slots: Sequence[int],
        symbols: Sequence[str],
        temporaries: Mapping[int, Size],
        device: Device,
        check: Callable[[Values], None],
        uses_graphs: bool,
    ) -> None:
        self.steps, self.slots, self.temporaries, self.device = steps, slots, temporaries, device
        self.uses_graphs, self._check = uses_graphs, check
        self._names = [*map(address_name, slots), *symbols]
        self._selections: list[tuple[Callable[[Values], bool], _Selection]] = []
        self._token = object()  # As a key, the stage itself would keep its program and that one's constants alive.
        if device == HOST:
            self.launch = self._simulate  # type: ignore[method-assign]

    def launch(self, arguments: tuple[int, ...], stream: int, adapter: ArrayAdapter | None, like: Any = None) -> None:
        (_find_recent((self._token, stream, arguments)) or self._prepare(arguments, stream))(adapter)

    def _prepare(self, arguments: tuple[int, ...], stream: int) -> Callable[[ArrayAdapter | None], None]:
        self._check(values := dict(zip(self._names, arguments, strict=True)))
        with naming_division_by_zero():
            return self.selection_for(values).prepare(arguments, values, stream, (self._token, stream, arguments))

    def selection_for(self, values: Values) -> _Selection:
        for serves, selection in self._selections:
            if serves(values):
                return selection
        with assuming(values) as guards:
            selection = _Selection(self, open_device(self.device))
        self._selections = [*self._selections[-_MOST_SELECTIONS:], (guards.checker(), selection)]
        return selection

    def lifetimes(self) -> Iterator[tuple[int, int, int]]:
        """Each temporary's slot, with its first and its last step."""
        first: dict[int, int] = {}
        last = {slot: number for number, step in enumerate(self.steps) for slot in step.slots}
        for number, step in enumerate(self.steps):
            for slot in step.slots:
                first.setdefault(slot, number)
        return ((slot, first[slot], last[slot]) for slot in self.temporaries)

    def _simulate(
        self, arguments: tuple[int, ...], stream: int, adapter: ArrayAdapter | None, like: Any = None
    ) -> None:
        self._check(values := dict(zip(self._names, arguments, strict=True)))
        with assuming(values), naming_division_by_zero():
            sizes = [example(size) for size in self.temporaries.values()]
            lifetimes = [Lifetime(size, *ends) for size, (_, *ends) in zip(sizes, self.lifetimes(), strict=True)]
            offsets, size = Arena(lifetimes).offsets(sizes)
            arena = np.full(size + WORKSPACE_ALIGNMENT, 0xFF, np.uint8)  # NaN, should a kernel read it too early.
            addresses = dict(zip(self.slots, arguments, strict=False))
            addresses |= {
                slot: aligned(arena.ctypes.data) + x for slot, x in zip(self.temporaries, offsets, strict=True)
            }
            for step in self.steps:
                if chosen := choose(step, addresses, target_at(HOST).multiprocessors):
                    run_simulated(*chosen)


def address_name(slot: int) -> str:
    return f"address{slot}"


class _Selection:
    """A variant for each kernel of a stage, with the arena and the template that follow from those."""

    def __init__(self, stage: LaunchStage, context: DeviceContext) -> None:
        self._context, self._device, self._slots = context, stage.device, stage.slots
        bases = {slot: number for number, slot in enumerate([*stage.slots, *stage.temporaries])}
        addresses = {slot: symbol(address_name(slot), least=0) for slot in stage.slots}
        sizes = list(stage.temporaries.values())
        lifetimes = [Lifetime(example(size), *ends) for size, (_, *ends) in zip(sizes, stage.lifetimes(), strict=True)]
        launches, self._is_zeroed = list[BoundLaunch](), False
        for number, chosen in enumerate(map(Chooser(addresses, context.multiprocessors), stage.steps)):
            if chosen is None:
                continue
            (call, _, values), slots = chosen, stage.steps[number].slots
            views = zip(call.binding.signature, call.views, strict=True)
            pointers = {operand.name: (bases[slots[view.array]], view.offset) for operand, view in views}
            for workspace in chosen.workspaces:
                pointers[name := workspace.name] = len(stage.slots) + len(sizes), 0
                self._is_zeroed |= workspace.zeroed  # Then the whole arena is, before the first launch.
                sizes.append(size := maximum(evaluate(workspace.bytes, values), 1))
                lifetimes.append(Lifetime(example(size), 0 if workspace.zeroed else number, number))
                values |= {f"{name}.stride0": int(size > 1), f"{name}.span": size}
            values |= {f"{name}.address": symbol(f"base{base}") + offset for name, (base, offset) in pointers.items()}
            check_runs_on(stage.device, call.kernel._arch)
            for module in chosen.modules:
                functions = module.functions_on(context, call.kernel._arch)
                launches += [BoundLaunch(x, functions[x.entry], values, pointers) for x in module.description.launches]
        self._has_arena, self._place = bool(sizes), Arena(lifetimes).placer(sizes)
        self._fixed_offsets = None if is_symbolic(sizes) else self._place({})
        self._base_names = [f"base{base}" for base in range(len(stage.slots) + len(sizes))]
        self._template = Template(context, launches, len(self._base_names))
        is_replayed = stage.uses_graphs and len(self._template.launches) >= FEWEST_LAUNCHES
        self._replayer = Replayer(context, self._template) if is_replayed else None

    def prepare(
        self, arguments: tuple[int, ...], values: Values, stream: int, key: Any
    ) -> Callable[[ArrayAdapter | None], None]:
        addresses = arguments[: len(self._slots)]
        if not self._has_arena:
            return self._packed_call(addresses, values, stream, key)
        offsets, size = self._fixed_offsets or self._place(values)
        context, token = self._context, object()

        def run(adapter: ArrayAdapter | None) -> None:
            # The caller's allocator knows streams and graphs. The driver's own adds nodes to a captured graph.
            scratch = adapter and adapter.scratch(self._device, size)
            arena = scratch[0] if scratch else context.allocate_on_stream(size, stream)
            try:
                if self._is_zeroed:
                    context.zero_on_stream(arena, size, stream)
                call = _find_recent(own_key := (token, arena))
                (call or self._packed_call([*addresses, *[arena + x for x in offsets]], values, stream, own_key))(None)
            finally:
                if not scratch:
                    context.free_on_stream(arena, stream)

        return _recent.add(key, run)

    def _packed_call(self, bases: Sequence[int], values: Values, stream: int, key: Any) -> Callable[[Any], None]:
        with naming_division_by_zero():
            packed = self._template.pack(bases, stream, {**values, **dict(zip(self._base_names, bases, strict=True))})
        if self._replayer is None:
            call = self._context.launcher(packed, stream)
        else:
            call = _ReplayedCall(self._context, self._replayer, packed, stream)
        return _recent.add(key, call, packed.buffer.nbytes)


class _ReplayedCall:
    def __init__(self, context: DeviceContext, replayer: Replayer, packed: Packed, stream: int) -> None:
        self._context, self._replayer, self._packed, self._stream = context, replayer, packed, stream
        self._loop: Callable[[Any], None] | None = None
        self._has_run = False

    def __call__(self, adapter: Any) -> None:
        if not self._replayer.replay(self._packed.address, self._packed, self._stream, self._has_run):
            self._loop = self._loop or self._context.launcher(self._packed, self._stream)
            self._loop(adapter)
        self._has_run = True


@contextlib.contextmanager
def naming_division_by_zero() -> Iterator[None]:
    try:
        yield
    except ZeroDivisionError as error:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
        if any(name.startswith("rockwise.lang.") for name in modules):  # A kernel's own Python raised it.
            raise
        raise ArgumentError("with these scalar arguments, one of the kernel's formulas divides by zero") from None


def check_runs_on(device: Device, arch: Arch) -> None:
    if device != HOST and not (context := open_device(device)).can_run(arch):
        raise UnsupportedError(
            f"the kernel is compiled for {arch}, which {device} ({context.name}) cannot run; "
            f"compile it for {context.arch}, or pass host arrays to simulate it"
        )
