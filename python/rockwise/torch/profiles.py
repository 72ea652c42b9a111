"""`rockwise.torch.profile`: the time of each kernel of compiled graphs, beside the least that its work allows."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from rockwise.base.symbolic import Values, assuming, example
from rockwise.fusion.compiled_graph import CompiledGraph, PlannedKernel
from rockwise.fusion.rooflines import Peak, Work
from rockwise.graph.op import Kind
from rockwise.graph.primitives import MEMBER
from rockwise.runtime.memory import HOST
from rockwise.targets.cards import card_of

_NAME_WIDTH = 48


class Call(NamedTuple):
    compiled: CompiledGraph
    sizes: Values
    numbers: Sequence[int]


recordings: list[list[Call]] = []  # One for each open profile. It is global, since a backward pass has its own thread.


@dataclass
class ProfiledKernel:
    """All the calls of one kernel on equal sizes. Bytes, operations and times are those of all of them together."""

    name: str
    ops: tuple[str, ...] = ()  # A kernel of PyTorch's has none, and its work is not known.
    shape: tuple[int, ...] = ()
    calls: int = 0
    bytes: int = 0
    operations: int = 0
    least_microseconds: float = 0
    microseconds: float | None = None  # None in the simulator.

    @property
    def share_of_peak(self) -> float | None:
        """Of the memory's speed or of the matrix cores', whichever bounds it."""
        return self.least_microseconds / self.microseconds if self.microseconds and self.least_microseconds else None


@dataclass
class Profile:
    """It is filled when its block ends, with the longest kernels first."""

    kernels: list[ProfiledKernel] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"{'us':>9} {'least us':>9} {'of peak':>8} {'calls':>6}  {'kernel':{_NAME_WIDTH}}  shape and ops"]
        for x in self.kernels:
            time = "-" if x.microseconds is None else f"{x.microseconds:.1f}"
            share = "-" if x.share_of_peak is None else f"{x.share_of_peak:.0%}"
            work = f"{' x '.join(map(str, x.shape))}: {' '.join(x.ops)}" if x.shape else "PyTorch's"
            figures = f"{time:>9} {x.least_microseconds:9.1f} {share:>8} {x.calls:6}"
            lines.append(f"{figures}  {x.name[:_NAME_WIDTH]:{_NAME_WIDTH}}  {work}")
        return "\n".join(lines)


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Records the graphs that run inside the block. Run them once before, so that it times no compile."""
    result, calls, has_gpu = Profile(), list[Call](), torch.cuda.is_initialized()
    timer: Any = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) if has_gpu else None
    recordings.append(calls)
    try:
        with timer or contextlib.nullcontext():
            yield result
            if has_gpu:
                torch.cuda.synchronize()
    finally:
        recordings[:] = [each for each in recordings if each is not calls]
    events = [x for x in (timer.events() if has_gpu else ()) if x.device_type == torch.autograd.DeviceType.CUDA]
    result.kernels = joined(calls, durations((x.time_range.start, x.time_range.end, x.name) for x in events))


def durations(events: Iterable[tuple[float, float, str]]) -> dict[str, list[float]]:
    """By name, in order. A kernel that starts early is not charged for its wait on the one before."""
    found, busy_until = collections.defaultdict[str, list[float]](list), 0.0
    for start, end, name in sorted(events):
        found[name].append(max(end - max(start, busy_until), 0))
        busy_until = max(busy_until, end)
    return found


def joined(calls: Iterable[Call], times: Mapping[str, Sequence[float]]) -> list[ProfiledKernel]:
    """Launches of one name take its times in order. Those that are left over are PyTorch's."""
    left = {name: collections.deque(each) for name, each in times.items()}
    rows: dict[Any, ProfiledKernel] = {}
    for call in calls:
        peak = _peak_of(call.compiled)
        for kernel, entries in _launched(call):
            with assuming(call.sizes):
                work, key = Work.of(kernel), (max(entries, key=len), _ops_of(kernel), _shape_of(kernel))
            row = rows.setdefault(key, ProfiledKernel(*key))
            row.calls, row.bytes, row.operations = (
                row.calls + 1,
                row.bytes + work.bytes,
                row.operations + work.operations,
            )
            row.least_microseconds += work.least_seconds(peak) * 1e6
            if found := [left[entry].popleft() for entry in entries if left.get(entry)]:
                row.microseconds = (row.microseconds or 0) + sum(found)
    others = [ProfiledKernel(name, calls=len(each), microseconds=sum(each)) for name, each in left.items() if each]
    return sorted([*rows.values(), *others], key=lambda x: -(x.microseconds or x.least_microseconds))


def _launched(call: Call) -> Iterator[tuple[PlannedKernel, list[str]]]:
    """With the names of its launches."""
    program, kernels = call.compiled.program, collections.deque(call.compiled.kernels)
    for step, chosen in zip(program.steps, program.compile(call.numbers), strict=True):
        if kernels and getattr(step, "choice", None) is kernels[0].choice:
            kernel = kernels.popleft()
            if chosen is not None:
                yield kernel, [launch.entry for launch in chosen.launches]


def _ops_of(kernel: PlannedKernel) -> tuple[str, ...]:
    group = kernel.group
    inside = [*(group.prologue.group.operands.items() if group.prologue else ()), *group.operands.items()]
    computed = [*group.matmuls, *(each.node for each, operands in inside if operands is not None)]
    shown = (x for x in computed if x.kind not in (Kind.SOURCE, Kind.VIEW) and x.op is not MEMBER)
    return tuple(dict.fromkeys(x.op.name for x in sorted(shown, key=lambda node: node.number)))


def _shape_of(kernel: PlannedKernel) -> tuple[int, ...]:
    """Of a product's result, of a call's first operand, or else of what the kernel iterates over."""
    group, anchor = kernel.group, kernel.group.anchor
    if anchor is None:
        return tuple(map(example, group.sizes or (group.length,)))
    return tuple(map(example, anchor.shape or next((x.shape for x in anchor.inputs if x.shape), (1,))))


def _peak_of(compiled: CompiledGraph) -> Peak:
    """In the simulator it is that of a typical card. Cards of one arch differ most in their memory."""
    card, device = card_of(compiled.target.arch), compiled.program.device
    per_multiprocessor = card.flops_per_cycle * card.megahertz * 1e6
    if device == HOST:
        return Peak(card.memory_gigabytes_per_second * 1e9, per_multiprocessor * card.multiprocessors)
    properties = torch.cuda.get_device_properties(device.ordinal)
    memory = 2e3 * properties.memory_clock_rate * properties.memory_bus_width / 8  # The clock is in kHz.
    return Peak(memory, per_multiprocessor * compiled.target.multiprocessors)
