"""Compiles candidates side by side into the disk cache, where the process that times them finds them.

The workers run this module. Those of `multiprocessing` would import the caller's script again, and a pool of them is
lost when one candidate makes LLVM abort.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from rockwise.abi.configs import GemmConfig
from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import UnsupportedError, first_line
from rockwise.kernels.gemm.calls import kernel_for
from rockwise.kernels.gemm.key import GemmKey
from rockwise.runtime.binding import bind
from rockwise.runtime.variant import choose_variant
from rockwise.targets.archs import Arch
from rockwise.tuning.problems import dense_layouts

_MOST_WORKERS = 16


class Compilers:
    """Worker processes, which start when first needed and stay until `close`."""

    def __init__(self) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._workers = [_Worker() for _ in range(min(cores, _MOST_WORKERS))]
        self._threads, self._idle = ThreadPoolExecutor(len(self._workers)), queue.LifoQueue[_Worker]()
        for worker in self._workers:
            self._idle.put(worker)

    def compile(
        self, problem: GemmKey, arch: Arch, configs: Sequence[GemmConfig]
    ) -> Iterator[tuple[GemmConfig, str | None]]:
        """Each config as it is done, with the reason if it failed."""
        jobs = {self._threads.submit(self._ask, (problem, arch, config)): config for config in configs}
        for job in as_completed(jobs):
            yield jobs[job], job.result()

    def _ask(self, job: tuple[GemmKey, Arch, GemmConfig]) -> str | None:
        worker = self._idle.get()
        try:
            return worker.ask(job)
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.stop()


class _Worker:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, job: object) -> str | None:
        if self._process is None:
            # It imports the same Rockwise as this process, and leaves Ctrl-C to it.
            start = f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; from {__name__} import serve; serve()"
            self._process = subprocess.Popen(
                [sys.executable, "-c", start], stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
        assert self._process.stdin is not None and self._process.stdout is not None
        try:
            pickle.dump(job, self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            return f"the compiler's process ended with status {self.stop()}"

    def stop(self) -> int | None:
        process, self._process = self._process, None
        if process is None:
            return None
        process.communicate()  # The end of its input tells it to leave.
        return process.returncode


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # Nothing that a library prints may get among the answers.
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            job = pickle.load(sys.stdin.buffer)
            try:
                compile_candidate(*job)
                reason = None
            except Exception as error:  # One broken compile should not cost the rest of a long run.
                reason = first_line(f"{type(error).__name__}: {error}")
            answers.write(pickle.dumps(reason))


def compile_candidate(problem: GemmKey, arch: Arch, config: GemmConfig) -> None:
    """Only the variant that freshly allocated, dense arrays will run."""
    kernel, sizes = kernel_for(problem, arch, config), (problem.batch, problem.m, problem.n, problem.k)
    orders = problem.a_layout, problem.b_layout, "mn"
    layouts = dense_layouts(sizes, as_dtype(problem.dtype), as_dtype(problem.out_dtype), orders)
    variant = choose_variant(kernel._variants, bind(kernel._signature, layouts).values_at((256, 256, 256), 1))
    _ = variant.description, variant.asm
    with contextlib.suppress(UnsupportedError):  # With no ptxas, the driver assembles the PTX.
        _ = variant.binary
