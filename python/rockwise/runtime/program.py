"""`Program`: what every call runs, whether it came from `torch.compile`, `@rw.fuse`, a direct call or a `Kernel`."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rockwise.abi.description import WORKSPACE_ALIGNMENT
from rockwise.abi.formulas import evaluate
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.base.symbolic import Size, Values, assuming, example
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.runtime.arrays import ArrayAdapter, NewArray
from rockwise.runtime.binding import check_addresses
from rockwise.runtime.kernel_call import HostStep, KernelStep
from rockwise.runtime.launch_stage import (
    Chosen,
    LaunchStage,
    address_name,
    check_runs_on,
    choose,
    naming_division_by_zero,
)
from rockwise.runtime.memory import HOST, Device, Layout
from rockwise.runtime.memory_plan import Arena, Lifetime, stage_ends
from rockwise.runtime.simulation import target_at
from rockwise.runtime.variant import compile_together

# What a sample of sizes may raise that no call can bring, such as one that makes a divisor 0 or a root imaginary.
IMPOSSIBLE_SIZES = ArgumentError, UnsupportedError, ArithmeticError, TypeError, ValueError


class InputArray(NamedTuple):
    label: str  # What errors call it.
    layout: Layout
    role: str = "input"  # As an operand's.


@dataclass(eq=False)
class Program:
    """Steps on numbered slots. A slot holds an array and its address, a scalar, or an object of the host's.

    The caller fills the first slots. The steps are grouped into stages at the first call, when workspaces are known.
    """

    device: Device
    steps: Sequence[KernelStep | HostStep]
    slot_count: int
    inputs: Mapping[int, InputArray]
    allocated: Mapping[int, Layout] = field(default_factory=dict)  # The arrays that kernels write first.
    received: Mapping[int, Size] = field(default_factory=dict)  # The bytes of the arrays that host steps give.
    results: Sequence[int] = ()
    symbols: Mapping[str, int] = field(default_factory=dict)  # The slot of each scalar.
    sizes: Sequence[str] = ()  # Those of the symbols that are symbolic sizes.
    other_sizes: Callable[[Values], Sequence[Values]] = lambda values: ()  # That later calls may bring.
    donated: Collection[int] = ()  # Inputs that nothing else holds, such as saved activations.
    uses_graphs: bool | None = None  # By default with CUDA only: HIP graphs have never been tried on a GPU.
    _stages: list[_Kernels | _HostCall] | None = field(default=None, init=False)

    def run(self, objects: list[Any], numbers: list[int], stream: int, adapter: ArrayAdapter, like: Any) -> list[Any]:
        """Gives the results, which are made where `like` is. An object leaves the list after its last use."""
        stages = self._stages or self._plan(numbers)
        objects += [None] * (self.slot_count - len(objects))
        numbers += [0] * (self.slot_count - len(numbers))
        for stage in stages:
            stage.run(objects, numbers, stream, adapter, like)
            for slot in stage.last_uses:
                objects[slot] = None
        return [objects[slot] for slot in self.results]

    def launch(self, numbers: tuple[int, ...], stream: int, adapter: ArrayAdapter | None, like: Any) -> None:
        """`run`, for a program that has no results and no host steps. Later calls go straight to its only stage."""
        self.run([], list(numbers), stream, adapter, like)  # type: ignore[arg-type]
        match self._stages:
            case [_Kernels(stage=stage, arguments=arguments)] if arguments == list(range(len(numbers))):
                self.launch = stage.launch  # type: ignore[method-assign, assignment]

    def compile(self, numbers: Sequence[int]) -> list[Chosen | None]:
        """Compiles what this call needs, and what other sizes would. It gives the choice for each step of this call."""
        values = self._values(numbers)
        chosen = self._choose(numbers, values)
        everything = [x for x in chosen if x]
        for other in self.other_sizes(values):
            with contextlib.suppress(*IMPOSSIBLE_SIZES):
                everything += filter(None, self._choose(numbers, {**values, **other}))
        for arch in {x.call.kernel._arch for x in everything}:
            check_runs_on(self.device, arch)
        compile_together([x.variant for x in everything], simulated=self.device == HOST)
        return chosen

    def workspace_bytes(self, numbers: Sequence[int]) -> int:
        """The most that the program holds at once, beside its inputs and its results."""
        lifetimes = self._lifetimes(numbers, self.compile(numbers))
        own = [x for slot, x in lifetimes.items() if x.bytes and x.first >= 0 and slot not in self.results]
        offsets, _ = Arena(own).offsets([x.bytes for x in own])
        return max((offset + x.bytes for offset, x in zip(offsets, own, strict=True)), default=0)

    def _values(self, numbers: Sequence[int]) -> dict[str, int]:
        """A scalar that a host step has yet to give counts as 0."""
        return {name: numbers[slot] if slot < len(numbers) else 0 for name, slot in self.symbols.items()}

    def _choose(self, numbers: Sequence[int], values: Values) -> list[Chosen | None]:
        multiprocessors, known = target_at(self.device).multiprocessors, dict[Any, Chosen | None]()
        addresses = {slot: numbers[slot] for slot in self.inputs}

        def chosen(step: KernelStep) -> Chosen | None:
            key = step.choice, tuple(addresses.get(slot, 0) % WORKSPACE_ALIGNMENT for slot in step.slots)
            return known[key] if key in known else known.setdefault(key, choose(step, addresses, multiprocessors))

        with assuming(values):
            return [chosen(step) if isinstance(step, KernelStep) else None for step in self.steps]

    def _lifetimes(self, numbers: Sequence[int], chosen: Sequence[Chosen | None]) -> dict[Any, Lifetime]:
        """By slot, and for a workspace by its step and its name."""
        lifetimes: dict[Any, Lifetime] = {}
        sizes = {slot: x.byte_range[1] for slot, x in self.allocated.items()} | dict(self.received)
        sizes |= {slot: x.layout.byte_range[1] for slot, x in self.inputs.items() if slot in self.donated}
        with assuming(self._values(numbers)):
            for number, (step, choice) in enumerate(zip(self.steps, chosen, strict=True)):
                for slot in (*step.slots, *getattr(step, "results", ())):
                    first = -1 if slot < len(numbers) else lifetimes[slot].first if slot in lifetimes else number
                    lifetimes[slot] = Lifetime(example(sizes.get(slot, 0)), first, number)
                if choice:
                    for workspace in choice.workspaces:
                        size = example(evaluate(workspace.bytes, choice.values))
                        lifetimes[number, workspace.name] = Lifetime(size, number, number)
        return lifetimes | {x: lifetimes[x]._replace(last=len(self.steps)) for x in self.results if x in lifetimes}

    def _plan(self, numbers: Sequence[int]) -> list[_Kernels | _HostCall]:
        values = self._values(numbers) | {address_name(x): numbers[x] for x in self.inputs}
        if self.steps:  # Before a compile, which may take long.
            self._check(values)
        chosen = self.compile(numbers)  # It may trace a user's kernel, whose own exceptions stay as they are.
        with naming_division_by_zero():
            lifetimes = self._lifetimes(numbers, chosen)
        ends = stage_ends(list(lifetimes.values()), [isinstance(step, KernelStep) for step in self.steps])
        stages = list(map(functools.partial(self._stage, lifetimes), [0, *ends], ends))
        if self.device != HOST:
            self._prepare_other_sizes(stages, values)
        self._stages = stages
        return stages

    def _stage(self, lifetimes: Mapping[Any, Lifetime], start: int, end: int) -> _Kernels | _HostCall:
        steps: Sequence[Any] = self.steps[start:end]
        used = sorted({slot for step in steps for slot in (*step.slots, *getattr(step, "results", ()))})
        last_uses = [slot for slot in used if lifetimes[slot].last < end]
        if isinstance(step := steps[0], HostStep):
            scalars = [slot for slot in step.results if slot in self.symbols.values()]
            return _HostCall(step, [slot for slot in step.results if slot in self.received], scalars, last_uses)
        new = [slot for slot in used if slot in self.allocated and lifetimes[slot].first >= start]
        temporaries = {slot: self.allocated[slot].byte_range[1] for slot in new if slot in last_uses}
        slots = [slot for slot in used if slot not in temporaries]
        if not any(isinstance(x, KernelStep) for x in self.steps[:start]):
            slots = sorted({*slots, *self._checked_inputs})  # The first stage checks them for all.
        symbols = list(dict.fromkeys([*self.sizes, *(name for step in steps for name in step.symbols)]))
        uses_graphs = self.device.kind == "cuda" if self.uses_graphs is None else self.uses_graphs
        stage = LaunchStage(steps, slots, symbols, temporaries, self.device, self._check, uses_graphs)
        allocated = {slot: self.allocated[slot] for slot in new if slot not in temporaries}
        sizes = {name: self.symbols[name] for name in self.sizes}
        return _Kernels(stage, [*slots, *(self.symbols[name] for name in symbols)], allocated, sizes, last_uses)

    @functools.cached_property
    def _checked_inputs(self) -> Collection[int]:
        """One kernel might read through an alias what another has written."""
        return self.inputs.keys() if any(x.role != "input" for x in self.inputs.values()) else ()

    @functools.cached_property
    def _inputs_by_name(self) -> dict[str, InputArray]:
        return {address_name(slot): x for slot, x in self.inputs.items()}

    def _check(self, values: Values) -> None:
        addresses = [values[name] for name in self._inputs_by_name if name in values]
        if not self._checked_inputs and all(addresses) and not math.gcd(*addresses) % CHUNK_BYTES:
            return  # They suit any dtype, and may overlap.
        given = [(x, values[name]) for name, x in self._inputs_by_name.items() if name in values]
        layouts = [x.layout.at(values) for x, _ in given]
        check_addresses([x.label for x, _ in given], [x.role for x, _ in given], layouts, [x for _, x in given])

    def _prepare_other_sizes(self, stages: Sequence[_Kernels | _HostCall], values: Values) -> None:
        """Loads their kernels and writes their templates, so that no later call has to."""
        for other in self.other_sizes(values):
            for stage in (x.stage for x in stages if isinstance(x, _Kernels)):
                addresses = dict.fromkeys(map(address_name, stage.slots), WORKSPACE_ALIGNMENT)
                with contextlib.suppress(*IMPOSSIBLE_SIZES):
                    stage.selection_for({**addresses, **values, **other})


class _Kernels:
    def __init__(
        self,
        stage: LaunchStage,
        arguments: list[int],
        allocated: Mapping[int, Layout],
        sizes: Mapping[str, int],
        last_uses: Sequence[int],
    ) -> None:
        self.stage, self.arguments, self.last_uses = stage, arguments, last_uses
        self._pick = operator.itemgetter(*arguments) if len(arguments) > 1 else lambda x: tuple(x[y] for y in arguments)
        self._sizes, self._new_slots = sizes, list(allocated)
        self._varies = any(x.is_symbolic for x in allocated.values())
        self._allocations = functools.lru_cache(maxsize=256)(functools.partial(_allocations, allocated, tuple(sizes)))

    def run(self, objects: list[Any], numbers: list[int], stream: int, adapter: ArrayAdapter, like: Any) -> None:
        sizes = [numbers[slot] for slot in self._sizes.values()] if self._varies else ()
        if self._new_slots:
            address_of = adapter.address_of_new
            for slot, array in zip(self._new_slots, adapter.empties(like, self._allocations(*sizes)), strict=True):
                objects[slot], numbers[slot] = array, address_of(array, stream)
        self.stage.launch(self._pick(numbers), stream, adapter)


def _allocations(layouts: Mapping[int, Layout], names: Sequence[str], *sizes: int) -> list[NewArray]:
    values = dict(zip(names, sizes, strict=False))
    fixed = [x.at(values) for x in layouts.values()]
    return [(tuple(map(int, x.shape)), x.dtype, tuple(map(int, x.strides))) for x in fixed]


class _HostCall(NamedTuple):
    step: HostStep
    arrays: Sequence[int]  # Those of its results whose addresses kernels need.
    scalars: Sequence[int]
    last_uses: Sequence[int]

    def run(self, objects: list[Any], numbers: list[int], stream: int, adapter: ArrayAdapter, like: Any) -> None:
        function, slots, results = self.step
        for slot, result in zip(results, function(*[objects[slot] for slot in slots]), strict=True):
            objects[slot] = result
        for slot in self.arrays:
            numbers[slot] = adapter.address_of_new(objects[slot], stream)
        for slot in self.scalars:
            numbers[slot] = objects[slot]
