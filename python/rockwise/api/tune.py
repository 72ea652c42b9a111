"""`tune`, for the arguments of `matmul` or for a file of problems."""

from __future__ import annotations

import os
from typing import Any

from rockwise.api.matmul import key_of_call
from rockwise.api.problem_files import read_problems
from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import ArgumentError, DeviceError
from rockwise.runtime.arrays import read_arrays
from rockwise.runtime.memory import HOST
from rockwise.tuning.search import TuningResult
from rockwise.tuning.tuner import DEFAULT_CANDIDATES, DEFAULT_SECONDS, NamedProblem, tune_each


def tune(
    a: Any,
    b: Any = None,
    *,
    out: Any = None,
    out_dtype: Any = None,
    precision: str | None = None,
    candidates: int = DEFAULT_CANDIDATES,
    seconds: float = DEFAULT_SECONDS,
    progress: bool = True,
) -> list[TuningResult]:
    """Finds and stores the fastest config for `matmul` with these arguments, or for each problem in the file `a`.

    Only the arrays' shapes, strides, dtypes and device are used. `seconds` is the time spent timing each problem.
    """
    if isinstance(a, str | os.PathLike):
        if any(x is not None for x in (b, out, out_dtype, precision)):
            raise ArgumentError("a file describes its own problems, so b, out, out_dtype and precision do not apply")
        return list(tune_each(read_problems(a), None, candidates, seconds, progress))
    *_, layouts = read_arrays((a, b) if out is None else (a, b, out), ("a", "b", "out"))
    key = key_of_call(layouts, None if out_dtype is None else as_dtype(out_dtype), precision)
    if layouts[0].device == HOST:
        raise DeviceError("tuning needs a GPU, and these arrays are on the host")
    return list(tune_each([NamedProblem("matmul", "", key)], layouts[0].device.ordinal, candidates, seconds, progress))
