"""Runs cases in a child process. A fault on a GPU aborts its process or ruins its context, so a new child goes on."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import signal
from collections.abc import Generator, Sequence
from multiprocessing.connection import Connection
from typing import Any, Literal, NamedTuple

import numpy as np

import rockwise as rw
from rockwise.base import workers
from rockwise.base.errors import first_line
from rockwise.base.progress import LateProgress
from rockwise.cli.check.calls import Call
from rockwise.cli.check.cases import Case
from rockwise.runtime.device import first_gpu, open_device
from rockwise.runtime.simulation import Target
from rockwise.runtime.variant import compile_together
from rockwise.tuning.accuracy import combined, compare, poisoned
from rockwise.tuning.timing import as_tuple


class Outcome(NamedTuple):
    status: Literal["ok", "WRONG", "ERROR", "CRASH", "TIMEOUT"]
    detail: str


def compile_ahead(cases: Sequence[Case], target: Target) -> None:
    """Fills the disk cache, side by side. What fails here is compiled again when its case runs, and reported then."""
    if workers.worker_count() > 1:
        jobs = [functools.partial(compile_case, case, target) for case in cases]
        progress = LateProgress("Compiling kernels", len(jobs))
        with contextlib.closing(progress), contextlib.suppress(workers.NoWorkerError):
            workers.run_all(jobs, ["rockwise", __name__], lambda *_: progress.advance(), lambda: progress.advance(0))


def compile_case(case: Case, target: Target) -> None:
    os.environ["ROCKWISE_COMPILE_WORKERS"] = "1"  # This is a worker already.
    fused, inputs, outputs = _writing(case.call())
    with rw.simulate(target.arch, multiprocessors=target.multiprocessors):  # type: ignore[arg-type]
        variants = fused.explain(inputs, outputs)._variants()
    compile_together(variants, simulated=target.device is None)


def outcomes(cases: Sequence[Case], target: Target, seconds: float) -> Generator[Outcome, None, None]:
    """One for each case, in order. `seconds` is the most that one may take."""
    context, done = multiprocessing.get_context("spawn"), 0  # No driver survives a fork.
    while done < len(cases):
        ours, theirs = context.Pipe(duplex=False)
        child = context.Process(target=_serve, args=(cases[done:], target, theirs), daemon=True)
        with ours:
            with theirs:
                child.start()
            try:
                is_sound = True
                while is_sound and done < len(cases):
                    outcome = _next_outcome(child, ours, seconds)
                    done, is_sound = done + 1, outcome.status == "ok"
                    yield outcome
            finally:
                child.kill()
                child.join(seconds)


def _next_outcome(child: Any, pipe: Connection, seconds: float) -> Outcome:
    if not pipe.poll(seconds):
        return Outcome("TIMEOUT", f"it had not ended after {seconds:g} seconds")
    try:
        return pipe.recv()
    except EOFError:
        child.join(seconds)
        status = child.exitcode or 0
        ending = signal.strsignal(-status) if status < 0 else f"status {status}"
        return Outcome("CRASH", f"its process ended ({ending})")


def _serve(cases: Sequence[Case], target: Target, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends this process.
    os.dup2(2, 1)  # What a driver prints is no part of the report.
    if target.device is not None and target.arch.stand_in:
        open_device(first_gpu()).arch = target.arch  # type: ignore[misc]  # For this process alone.
    for case in cases:
        pipe.send(outcome := run_case(case, target))
        if outcome.status != "ok":
            return


def run_case(case: Case, target: Target) -> Outcome:
    """On the first GPU, or in the simulator if the target names no device."""
    try:
        fused, inputs, outputs = _writing(call := case.call())
        if target.device is None:
            with rw.simulate(target.arch.name, multiprocessors=target.multiprocessors):
                fused(inputs, outputs)
        else:
            on_device = [rw.to_device(x) for x in outputs]
            fused([rw.to_device(x) for x in inputs], on_device)
            outputs = [x.numpy() for x in on_device]
        expected = call.expect(*(x.astype(np.float64) for x in inputs))
        comparison = combined([compare(x.astype(np.float64), y) for x, y in zip(outputs, expected, strict=True)])
    except Exception as error:
        return Outcome("ERROR", f"{type(error).__name__}: {first_line(error)}")
    if comparison.passed:
        return Outcome("ok", f"relative error {comparison.relative_error:.1e}")
    return Outcome("WRONG", str(comparison))


def _writing(call: Call) -> tuple[Any, list[Any], list[Any]]:
    """The call as a fused function that writes to poisoned arrays, and its two arguments."""
    function = call.function

    def write(inputs: list[Any], outputs: list[Any]) -> None:
        for output, result in zip(outputs, as_tuple(function(*inputs)), strict=True):
            output[...] = result

    return rw.fuse(write), list(call.inputs), [poisoned(shape, dtype) for shape, dtype in call.results]
