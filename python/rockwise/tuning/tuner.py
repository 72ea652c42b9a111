"""From problems of any family to entries in the store."""

from __future__ import annotations

import contextlib
import itertools
import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rockwise.abi.configs import GemmConfig
from rockwise.base.errors import ArgumentError, DeviceError, Error, UnsupportedError, first_line
from rockwise.base.progress import progress_bar
from rockwise.base.symbolic import Values, assuming
from rockwise.kernels.family import Buffer, Family, Trial
from rockwise.kernels.gemm.key import GemmKey
from rockwise.runtime.kernel_call import KernelCall
from rockwise.runtime.memory import Device
from rockwise.runtime.simulation import Target, target_at
from rockwise.runtime.variant import Variant, compile_apart
from rockwise.tuning import store
from rockwise.tuning.checks import bytes_to_check
from rockwise.tuning.gpu import Gpu, open_gpu
from rockwise.tuning.keys import KernelKey, is_plain_gemm, key_of, parts_of
from rockwise.tuning.lookup import own_config, tuned_config
from rockwise.tuning.scratch import extents_of, variant_of, with_scalars
from rockwise.tuning.search import TuningResult, search
from rockwise.tuning.timing import count_of_sets

DEFAULT_CANDIDATES, DEFAULT_SECONDS = 32, 3.0
_QUICK_CANDIDATES, _QUICK_SECONDS = 8, 0.25
_HOPELESS = 1.5  # Quick tuning leaves out a config whose estimated time is so many times the default's.
_COMPILED_TOGETHER = 64  # Enough candidates to keep the workers busy.


class Task(NamedTuple):
    name: str
    family: Family
    problem: Any
    values: Values  # Of the program's run-time scalars.


@dataclass
class _Plan:
    task: Task
    key: GemmKey | KernelKey
    trial: Trial
    configs: list[Any]
    calls: list[KernelCall | str] = field(default_factory=list)  # A string says why a config did not compile.


def tasks_of(kernels: Sequence[Any], values: Values, target: Target) -> list[Task]:
    """For the `PlannedKernel`s of a program: each distinct problem that has fixed sizes and a choice of configs."""
    tasks: dict[Any, Task] = {}
    first = {(x.family, x.problem): number for number, x in reversed(list(enumerate(kernels)))}
    for (family, problem), number in sorted(first.items(), key=lambda item: item[1]):
        if (key := key_of(family, problem)) is None or key in tasks or family.trial(problem) is None:
            continue
        is_empty = any(isinstance(x, Buffer) and x.layout.is_empty for x in parts_of(problem))
        if not is_empty and len(list(itertools.islice(family.configs(problem, target), 2))) > 1:
            tasks[key] = Task(f"kernel {number}", family, problem, values)
    return list(tasks.values())


def tune_each(
    tasks_at: Callable[[Device], Sequence[Task]], ordinal: int | None, count: int, seconds: float, shows_progress: bool
) -> Iterator[TuningResult]:
    """`tasks_at` gets the GPU. A result is stored before it is given, so an interrupted run keeps what it has found."""
    if not isinstance(count, numbers.Integral) or isinstance(count, bool) or count < 1:
        raise ArgumentError(f"candidates must be a positive integer, not {count!r}")
    _check_seconds(seconds)
    store.check_writable()
    with _borrowed_gpu(ordinal) as gpu:
        # A dtype that this GPU lacks shows before any time is spent.
        plans = [_planned(task, target_at(gpu.place), count) for task in tasks_at(gpu.place)]
        for number in range(len(plans)):
            yield _tuned(gpu, plans, number, seconds, shows_progress)


def tune_missing(kernels: Sequence[Any], values: Values, place: Device) -> None:
    """Quickly tunes those problems of a program that the store lacks. The program can run without, so where there is
    no room for scratch arrays or for the store, this only warns."""
    target = target_at(place)
    tasks = [x for x in tasks_of(kernels, values, target) if own_config(x.family, x.problem, target) is None]
    if not tasks:
        return
    try:
        store.check_writable()
    except ArgumentError as error:
        warnings.warn(f"nothing is tuned: {error}", stacklevel=2)
        return
    with _borrowed_gpu(place.ordinal) as gpu:
        room, plans, too_large = gpu.free_bytes() // 2, list[_Plan](), list[_Plan]()
        for task in tasks:
            plan = _planned(task, target, _QUICK_CANDIDATES, _HOPELESS)
            (plans if _bytes_to_tune(gpu, task.problem) <= room else too_large).append(plan)
        for number, plan in enumerate(plans):
            try:
                _tuned(gpu, plans, number, _QUICK_SECONDS, shows_progress=True)
            except gpu.torch.OutOfMemoryError:
                too_large.append(plan)
    if too_large:
        names = "; ".join(str(plan.key) for plan in too_large)
        warnings.warn(
            f"{place} has too little free memory to tune these, which keep their configs: {names}", stacklevel=2
        )


def tune_on_copies(task: Task, key: KernelKey, place: Device, seconds: float, shows_progress: bool) -> TuningResult:
    """Tries all the configs of a family whose trial copies the arrays of a call."""
    _check_seconds(seconds)
    store.check_writable()
    trial, configs = task.family.trial(task.problem), list(task.family.configs(task.problem, target_at(place)))
    assert trial is not None
    with _borrowed_gpu(place.ordinal) as gpu:
        if (needed := _bytes_to_tune(gpu, task.problem)) > gpu.free_bytes() // 2:
            raise DeviceError(f"copies of the arrays take {needed >> 20} MiB, over half the free memory of {place}")
        return _tuned(gpu, [_Plan(task, key, trial, configs)], 0, seconds, shows_progress)


def _check_seconds(seconds: float) -> None:
    if not isinstance(seconds, numbers.Real) or not 0 < seconds < math.inf:
        raise ArgumentError(f"seconds must be above 0, not {seconds!r}")


@contextlib.contextmanager
def _borrowed_gpu(ordinal: int | None) -> Iterator[Gpu]:
    """Filling the scratch arrays must not change what the caller's seeded program draws next."""
    with open_gpu(ordinal) as gpu, gpu.torch.random.fork_rng(devices=[gpu.device.index]):
        try:
            yield gpu
        finally:
            gpu.release_memory()


def _bytes_to_tune(gpu: Gpu, problem: Any) -> int:
    set_bytes = sum(x.bytes for x in extents_of(problem).values())
    return count_of_sets(gpu, set_bytes) * set_bytes + bytes_to_check(problem, set_bytes)


def _planned(task: Task, target: Target, count: int, most_cost: float | None = None) -> _Plan:
    """An earlier winner defends its place."""
    name, family, problem, _ = task
    try:
        configs = list(itertools.islice(family.configs(problem, target), count))
    except UnsupportedError as error:
        raise UnsupportedError(f"{name}: {error}") from None
    if most_cost and (usual := family.cost(problem, configs[0], target)):
        configs = [x for x in configs if (family.cost(problem, x, target) or 0) <= most_cost * usual]
    earlier, key, trial = tuned_config(family, problem, target), key_of(family, problem), family.trial(problem)
    assert key is not None and trial is not None
    # The entry of a GEMM with an epilogue can name only a config that its family offers.
    if (
        earlier is not None
        and earlier not in configs
        and (is_plain_gemm(problem) or earlier in family.configs(problem, target))
    ):
        configs.append(earlier)
    return _Plan(task, key, trial, configs)


def _tuned(gpu: Gpu, plans: Sequence[_Plan], number: int, seconds: float, shows_progress: bool) -> TuningResult:
    plan, target = plans[number], target_at(gpu.place)
    name, family, *_ = plan.task
    with progress_bar(shows_progress) as bar:
        title, batch = f"{name} ({number + 1} of {len(plans)})", [] if plan.calls else _first_few(plans[number:])
        line = bar.add_task(f"{title}: compiling", total=sum(len(x.configs) for x in batch))
        _compile(batch, target, lambda: bar.advance(line))
        done = len(plan.configs)
        bar.update(line, description=f"{title}: checking and timing", total=done, completed=done, refresh=True)
        shown = [x if isinstance(x, GemmConfig) else family.fields(x) for x in plan.configs]
        result = TuningResult(name, plan.key, search(gpu, plan.trial, shown, plan.calls, seconds))
    if (winner := result.winner) is not None and winner.microseconds is not None:
        assert target.device is not None
        config, time = plan.configs[result.candidates.index(winner)], round(winner.microseconds, 3)
        if isinstance(plan.key, GemmKey):
            store.add(store.Entry(target.device, target.arch.name, plan.key, config, time))
        else:
            fields = None if winner is result.default else family.fields(config)
            store.add(store.KernelEntry(target.device, target.arch.name, plan.key, fields, time))
    return result


def _first_few(plans: Sequence[_Plan]) -> list[_Plan]:
    before = itertools.accumulate((len(x.configs) for x in plans), initial=0)
    return [plan for plan, count in zip(plans, before, strict=False) if count < _COMPILED_TOGETHER]


def _compile(plans: Iterable[_Plan], target: Target, on_done: Callable[[], object]) -> None:
    """Gives the plans their calls. One broken compile should not cost the rest of a long run."""
    variants, places = list[Variant](), list[tuple[_Plan, int]]()

    def finish(job: int, failure: object) -> None:
        if failure is not None:
            plan, number = places[job]
            plan.calls[number] = first_line(failure)
        on_done()

    for plan in plans:
        problem, extents = plan.trial.problem, extents_of(plan.trial.problem)
        for number, config in enumerate(plan.configs):
            try:
                with assuming({}):
                    call = with_scalars(plan.task.family.call(problem, config, target), plan.task.values)
                variants.append(variant_of(call, extents, target.multiprocessors))
            except Error as error:
                plan.calls.append(first_line(f"{type(error).__name__}: {error}"))
                on_done()
            else:
                plan.calls.append(call)
                places.append((plan, number))
    if variants:
        compile_apart(variants, finish)
