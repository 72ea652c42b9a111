"""`tune`, for the arguments of `matmul`, for a file of problems, and for the program of a fused function."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

from rockwise.api.matmul import key_of_call
from rockwise.api.problem_files import read_problems
from rockwise.api.problems import NamedProblem
from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import ArgumentError, DeviceError, UnsupportedError
from rockwise.fusion.compiled_graph import CompiledGraph
from rockwise.graph import nodes
from rockwise.graph.graph import Graph
from rockwise.graph.tensor import Tensor
from rockwise.kernels.family import Buffer
from rockwise.kernels.gemm.family import GemmFamily, GemmProblem
from rockwise.kernels.gemm.key import GemmKey
from rockwise.runtime.arrays import read_arrays
from rockwise.runtime.memory import HOST, Device
from rockwise.runtime.program import InputArray
from rockwise.runtime.simulation import target_at
from rockwise.tuning.gemm_rows import dense_layouts
from rockwise.tuning.keys import key_of
from rockwise.tuning.search import TuningResult
from rockwise.tuning.timing import as_tuple
from rockwise.tuning.tuner import DEFAULT_CANDIDATES, DEFAULT_SECONDS, Task, tasks_of, tune_each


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
        return list(tune_problems(read_problems(a), None, candidates, seconds, progress))
    *_, layouts = read_arrays((a, b) if out is None else (a, b, out), ("a", "b", "out"))
    key = key_of_call(layouts, None if out_dtype is None else as_dtype(out_dtype), precision)
    ordinal = _ordinal_of(layouts[0].device)
    return list(tune_problems([NamedProblem("matmul", "", key)], ordinal, candidates, seconds, progress))


def tune_problems(
    problems: Sequence[NamedProblem], ordinal: int | None, count: int, seconds: float, shows_progress: bool
) -> Iterator[TuningResult]:
    """On dense arrays. A kernel that several of them run is tuned once."""

    def tasks_at(place: Device) -> list[Task]:
        distinct: dict[Any, Task] = {}
        for task in (task for problem in problems for task in _tasks_of_problem(problem, place)):
            distinct.setdefault(key_of(task.family, task.problem), task)
        return list(distinct.values())

    return tune_each(tasks_at, ordinal, count, seconds, shows_progress)


def tune_program(
    compiled: CompiledGraph, numbers: Sequence[int], count: int, seconds: float, shows_progress: bool
) -> list[TuningResult]:
    """`numbers` are those of a call of the program."""
    ordinal = _ordinal_of(compiled.program.device)
    values = {name: numbers[slot] for name, slot in compiled.program.symbols.items() if slot < len(numbers)}
    tasks = tasks_of(compiled.kernels, values, compiled.target)
    return list(tune_each(lambda place: tasks, ordinal, count, seconds, shows_progress))


def _ordinal_of(place: Device) -> int:
    if place == HOST:
        raise DeviceError("tuning needs a GPU, and these arrays are on the host")
    return place.ordinal


def _tasks_of_problem(problem: NamedProblem, place: Device) -> list[Task]:
    """Any call but a GEMM is planned as a fused function is, so it gets the copies that its layouts need."""
    name, _, call = problem
    if isinstance(call, GemmKey):
        return [_gemm_task(name, call, place)]
    graph, layouts, target = Graph(None, "cuda"), call.arguments(place), target_at(place)
    inputs = [InputArray(f"array {number}", layout) for number, layout in enumerate(layouts)]
    try:
        with graph.being_traced():
            arguments = (nodes.argument(number, x.shape, x.dtype, x.strides) for number, x in enumerate(layouts))
            graph.outputs += [x.node for x in as_tuple(call.computed(*(Tensor(x, is_input=True) for x in arguments)))]
        tasks = tasks_of(CompiledGraph(graph, inputs, [True] * len(inputs), place, target).kernels, {}, target)
    except (ArgumentError, UnsupportedError) as error:
        raise type(error)(f"{name}: {error}") from None
    if not tasks:
        logging.getLogger("rockwise").warning("%s: %s: no kernel of it has a choice of configs", name, call)
    return [task._replace(name=name if len(tasks) == 1 else f"{name}, {task.name}") for task in tasks]


def _gemm_task(name: str, key: GemmKey, place: Device) -> Task:
    orders = key.a_layout, key.b_layout, "mn"
    layouts = dense_layouts((key.batch, key.m, key.n, key.k), as_dtype(key.dtype), as_dtype(key.out_dtype), orders)
    a, b, c = (Buffer(number, x.shape, x.strides, x.dtype, place, True) for number, x in enumerate(layouts))
    # An operand with lines of one element would count as transposed if it were dense, and so as another problem.
    if key.k == 1 and key.a_layout == "mk":
        a = a._replace(strides=tuple(2 * x for x in a.strides))
    if key.n == 1 and key.b_layout == "kn":
        b = b._replace(strides=tuple(2 * x for x in b.strides))
    return Task(name, GemmFamily(), GemmProblem(a, b, key.precision, c, None), {})
