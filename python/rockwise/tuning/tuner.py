"""From problems to entries in the store."""

from __future__ import annotations

import contextlib
import functools
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rockwise.abi.configs import GemmConfig
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.base.progress import progress_bar
from rockwise.kernels.gemm.candidates import candidates_for
from rockwise.kernels.gemm.key import GemmKey
from rockwise.runtime.context import DeviceContext
from rockwise.runtime.device import open_device
from rockwise.runtime.memory import Device
from rockwise.tuning import store
from rockwise.tuning.compiling import compile_candidates
from rockwise.tuning.gpu import Gpu, open_gpu
from rockwise.tuning.search import TuningResult, search

DEFAULT_CANDIDATES, DEFAULT_SECONDS = 32, 3.0


class NamedProblem(NamedTuple):
    name: str
    group: str
    key: GemmKey


def tune_each(
    problems: Sequence[NamedProblem], ordinal: int | None, count: int, seconds: float, shows_progress: bool
) -> Iterator[TuningResult]:
    """Each result is stored before it is given, so an interrupted run keeps what it has found."""
    if not isinstance(count, numbers.Integral) or isinstance(count, bool) or count < 1:
        raise ArgumentError(f"candidates must be a positive integer, not {count!r}")
    if not isinstance(seconds, numbers.Real) or not 0 < seconds < math.inf:
        raise ArgumentError(f"seconds must be above 0, not {seconds!r}")
    store.check_writable()
    with open_gpu(ordinal) as gpu, _own_random_numbers(gpu):
        device = _device_of(gpu)
        # A dtype that this GPU lacks shows before any time is spent.
        plans = [(problem, _configs_for(problem, device, count)) for problem in problems]
        for number, ((name, _, key), configs) in enumerate(plans, 1):
            with progress_bar(shows_progress) as bar:
                title = f"{name} ({number} of {len(plans)})"
                task = bar.add_task(f"{title}: compiling", total=len(configs))
                errors = compile_candidates(key, device.arch, configs, functools.partial(bar.advance, task))
                bar.update(task, description=f"{title}: checking and timing", refresh=True)
                result = TuningResult(name, key, search(gpu, device.arch, key, configs, errors, seconds))
            if (winner := result.winner) is not None and winner.microseconds is not None:
                store.add(store.Entry(device.name, device.arch.name, key, winner.config, round(winner.microseconds, 3)))
            yield result


def _configs_for(problem: NamedProblem, device: DeviceContext, count: int) -> list[GemmConfig]:
    """An earlier winner defends its place."""
    try:
        configs = candidates_for(problem.key, device.arch, device.multiprocessors, count)
    except UnsupportedError as error:
        raise UnsupportedError(f"{problem.name}: {error}") from None
    earlier = store.tuned_config(problem.key, device.arch, device.name)
    return configs if earlier is None or earlier in configs else [*configs, earlier]


def _device_of(gpu: Gpu) -> DeviceContext:
    return open_device(Device("hip" if gpu.torch.version.hip else "cuda", gpu.device.index))


def _own_random_numbers(gpu: Gpu) -> contextlib.AbstractContextManager[None]:
    """Filling the scratch arrays must not change what the caller's seeded program draws next."""
    return gpu.torch.random.fork_rng(devices=[gpu.device.index])
