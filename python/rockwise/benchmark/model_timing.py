"""Times whole models under `torch.compile`. Each back end gets a process of its own, with empty caches."""

from __future__ import annotations

import contextlib
import dataclasses
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

from rockwise.base.errors import first_line
from rockwise.benchmark.models import ModelJob, ModelProblem
from rockwise.tuning.gpu import Gpu

ROCKWISE, INDUCTOR, AUTOTUNED = "Rockwise", "Inductor", "max-autotune"
_OPTIONS = {ROCKWISE: {"backend": "rockwise"}, INDUCTOR: {}, AUTOTUNED: {"mode": "max-autotune-no-cudagraphs"}}
_CACHES = "ROCKWISE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"
_ROUNDS, _STEPS_IN_A_ROUND = 5, 5


@dataclasses.dataclass
class ModelTimes:
    failure: str | None = None  # Then some of the figures are missing.
    first_call_seconds: float | None = None
    error: float | None = None  # Relative to eager mode's result.
    called_seconds: float | None = None
    replayed_seconds: float | None = None  # Varying lengths fit no graph.
    eager_seconds: float | None = None
    peak_bytes: int | None = None


def time_models(problems: Sequence[ModelProblem], contenders: Sequence[str]) -> Iterator[dict[str, ModelTimes]]:
    """All compile at once, and are then timed one at a time."""
    with contextlib.ExitStack() as stack:
        rows = [{name: stack.enter_context(_process(problem, name)) for name in contenders} for problem in problems]
        compiles = [{name: process.submit(_compile) for name, process in row.items()} for row in rows]
        results = [{name: _result(future) for name, future in row.items()} for row in compiles]
        for row, compiled in zip(rows, results, strict=True):
            yield {name: x if x.failure else _result(row[name].submit(_time)) for name, x in compiled.items()}


@contextlib.contextmanager
def _process(problem: ModelProblem, contender: str) -> Iterator[ProcessPoolExecutor]:
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches,
        ProcessPoolExecutor(1, context, _start, (problem, contender, caches)) as process,
    ):
        yield process


def _result(future: Future[ModelTimes]) -> ModelTimes:
    """One model that fails should not cost the rest of a long run."""
    error = future.exception()
    return ModelTimes(f"{type(error).__name__}: {first_line(error)}") if error else future.result()


class _Contender:
    def __init__(self, problem: ModelProblem, name: str) -> None:
        self._problem, self._name, self._times = problem, name, ModelTimes()

    def compile(self) -> ModelTimes:
        import torch

        if self._name == ROCKWISE:
            import rockwise.torch  # noqa: F401
        self._job = job = ModelJob(self._problem, torch, "cuda")
        expected = job.step_of(job.model)().float()
        options: dict[str, Any] = {**_OPTIONS[self._name], "dynamic": self._problem.job == "varying" or None}
        self._step = job.step_of(torch.compile(job.model, **options))
        start = time.perf_counter()
        found = self._step().float()
        self._times.first_call_seconds = time.perf_counter() - start
        self._times.error = ((found - expected).norm() / expected.norm()).item()
        self._step()  # It may compile again, now that the model has gradients or a longer cache.
        torch.cuda.empty_cache()
        return self._times

    def time(self) -> ModelTimes:
        import torch

        times = self._times
        torch.cuda.reset_peak_memory_stats()
        times.called_seconds, times.peak_bytes = _seconds(torch, self._step), torch.cuda.max_memory_allocated()
        if self._name == INDUCTOR:
            times.eager_seconds = _seconds(torch, self._job.step_of(self._job.model))
        if self._problem.job != "varying":
            with torch.cuda.stream(stream := torch.cuda.Stream()):
                self._step()  # A library sets itself up for each new stream, which it cannot do in a capture.
                times.replayed_seconds = _seconds(torch, Gpu(torch, stream).capture(self._step))
        return times


def _seconds(torch: Any, step: Callable[[], Any]) -> float:
    """The median of the rounds, after one that warms up."""

    def time_round() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_STEPS_IN_A_ROUND):
            step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / _STEPS_IN_A_ROUND

    return statistics.median([time_round() for _ in range(1 + _ROUNDS)][1:])


_contender: _Contender  # That of this process.


def _start(problem: ModelProblem, name: str, caches: str) -> None:
    global _contender
    os.environ |= dict.fromkeys(_CACHES, caches)
    _contender = _Contender(problem, name)


def _compile() -> ModelTimes:
    return _contender.compile()


def _time() -> ModelTimes:
    return _contender.time()
