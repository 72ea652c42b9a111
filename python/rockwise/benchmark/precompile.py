"""Compiles the rows of a suite side by side: Rockwise's kernels in its pool, and PyTorch's in processes of their own.

Those launch nothing. PyTorch tunes a kernel at its first launch and keeps the result, which on a GPU that other
processes were using would be a poor one.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import rockwise as rw
from rockwise.base.errors import first_line
from rockwise.base.workers import worker_count
from rockwise.benchmark.computation import FunctionProblem, compiled_afresh
from rockwise.runtime.variant import Variant, compile_apart
from rockwise.tuning.gpu import Gpu

_MOST_WORKERS = 16  # Each has a context and one row's inputs on the GPU.


def precompile(gpu: Gpu, problems: Sequence[FunctionProblem]) -> None:
    workers = min(len(problems), worker_count(), _MOST_WORKERS)
    if workers < 2:
        return
    print(f"compiling {len(problems)} rows in {workers} processes", file=sys.stderr, flush=True)
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))  # CUDA does not survive a fork.
    try:
        jobs = [pool.submit(compile_row, problem, str(gpu.device)) for problem in problems]
        _compile_ours(gpu, problems)
        _load_inductor()
        for problem, job in zip(problems, jobs, strict=True):
            if (error := job.exception()) is not None:
                _report(problem.name, f"{type(error).__name__}: {error}")
    finally:
        pool.shutdown(cancel_futures=True)  # After a Ctrl-C, no further row starts.


def compile_row(problem: FunctionProblem, device: str) -> None:
    import torch

    computation, inductor = problem.computation(), _load_inductor()
    inputs = [array.empty(torch, device) for array in computation.inputs]

    def compile_only(graph: Any, examples: Sequence[Any]) -> Callable[..., Any]:
        inductor(graph, examples)
        return lambda *_: [None] * len(computation.outputs)

    with torch.no_grad():
        compiled_afresh(torch, computation, compile_only)(*inputs)


def _compile_ours(gpu: Gpu, problems: Sequence[FunctionProblem]) -> None:
    names, variants = list[str](), list[Variant]()

    def report(number: int, failure: object) -> None:
        if failure is not None:
            _report(names[number], failure)

    for problem in problems:
        computation = problem.computation()
        with contextlib.suppress(rw.Error, gpu.torch.cuda.OutOfMemoryError):  # The table will say so.
            inputs = (array.empty(gpu.torch, gpu.device) for array in computation.inputs)
            for kernel in rw.fuse(computation.ours).explain(*inputs).kernels:
                names.append(problem.name)
                variants.append(kernel._variants[0])
    compile_apart(variants, report)


def _report(name: str, reason: object) -> None:
    """The row compiles again when its turn comes."""
    print(f"{name} was not compiled ahead: {first_line(reason)}", file=sys.stderr)


def _load_inductor() -> Callable[..., Any]:
    """It takes seconds to import. Left to itself, it would also start a process on every core."""
    from torch._inductor import config

    config.compile_threads = 1
    from torch._inductor.compile_fx import compile_fx

    return compile_fx
