"""Compiles the rows of a suite side by side, into the disk caches of PyTorch and of Rockwise.

The workers launch nothing. PyTorch tunes a kernel at its first launch and keeps the result, which on a GPU that
other workers were using would be a poor one.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import rockwise as rw
from rockwise.base.errors import first_line
from rockwise.benchmark.computation import FunctionProblem, compiled_afresh
from rockwise.benchmark.gpu import Gpu

_MOST_WORKERS = 16  # Each has a context and one row's inputs on the GPU.


def precompile(gpu: Gpu, problems: Sequence[FunctionProblem]) -> None:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    workers = min(len(problems), cores, _MOST_WORKERS)
    if workers < 2:
        return
    print(f"compiling {len(problems)} rows in {workers} processes", file=sys.stderr, flush=True)
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))  # CUDA does not survive a fork.
    try:
        jobs = [pool.submit(compile_row, problem, str(gpu.device)) for problem in problems]
        _load_inductor()
        for problem, job in zip(problems, jobs, strict=True):
            if (error := job.exception()) is not None:  # The row compiles again when its turn comes.
                reason = first_line(error)
                print(f"{problem.name} was not compiled ahead: {type(error).__name__}: {reason}", file=sys.stderr)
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
    with contextlib.suppress(rw.UnsupportedError):  # The table will say so; or there is only no ptxas.
        for kernel in rw.fuse(computation.ours).explain(*inputs).kernels:
            kernel.binary  # noqa: B018 - assembles it


def _load_inductor() -> Callable[..., Any]:
    """It takes seconds to import. Left to itself, it would also start a process on every core."""
    from torch._inductor import config

    config.compile_threads = 1
    from torch._inductor.compile_fx import compile_fx

    return compile_fx
