"""`@rw.fuse`.

A call first looks for a program, by its arrays' layouts. If it finds none, the function is traced with that call's
shapes, which is quick. The program's kernels take all sizes as arguments, so they are usually ones that exist.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rockwise.api.arguments import MAX_ARRAYS, Arguments
from rockwise.api.explanation import Explanation
from rockwise.api.fused_kernel import fused_kernel
from rockwise.api.traces import Recording, Trace, Traces
from rockwise.api.tune import tune_program
from rockwise.base.errors import ArgumentError
from rockwise.fusion.compiled_graph import CompiledGraph
from rockwise.graph.graph import Graph, current_graph
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.python_state import importable_name
from rockwise.runtime.arrays import NoPlainTensorError, read_arrays
from rockwise.runtime.binding import check_same_place
from rockwise.runtime.interception import known_to_pytorch, pytorch_support
from rockwise.runtime.kernel import Kernel
from rockwise.runtime.program import InputArray
from rockwise.runtime.simulation import DEFAULT_ARCH, target_at
from rockwise.targets.archs import Arch, find_arch
from rockwise.tuning.search import TuningResult
from rockwise.tuning.tuner import DEFAULT_CANDIDATES, DEFAULT_SECONDS

_ARRAY_NAMES = [f"array argument {index}" for index in range(MAX_ARRAYS)]
_ON_THE_HOST = np.empty(0)  # Leads a call that has no array of its own.


class CacheInfo(NamedTuple):
    """A miss is a call that needed a plan that the function did not have."""

    hits: int
    misses: int


def fuse(function: Callable[..., Any] | None = None, /, *, static: Iterable[str] = ()) -> Any:
    """Compiles a function of arrays into as few kernels as it can.

    Python ints and floats that are passed to it are run-time values, unless their names are in `static`. It is
    traced again when any Python state that it may have read has changed.
    """
    if function is None:
        return functools.partial(fuse, static=static)
    return Fused(function, (static,) if isinstance(static, str) else tuple(static))


class Fused:
    def __init__(self, function: Callable[..., Any], static: tuple[str, ...]) -> None:
        if not callable(function):
            raise ArgumentError(f"rw.fuse takes a function, not {function!r}")
        functools.update_wrapper(self, function, updated=())
        self._traces, self._static, self._static_names = Traces(function), _static_keys(function, static), static

    @known_to_pytorch
    def __call__(self, *positional: Any, **named: Any) -> Any:
        return call_fused(self._traces, positional, named, self._static)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __reduce__(self) -> Any:
        """By its name if it has taken the function's, as a decorator does. Its traces stay behind."""
        return importable_name(self) or (Fused, (self._traces.function, self._static_names))

    def explain(self, *positional: Any, **named: Any) -> Explanation:
        """Compiles what this call would need, and runs nothing."""
        (*_, addresses, _), trace, values = look_up(self._traces, Arguments(positional, named, self._static))
        return Explanation(trace.compiled, [*addresses, *trace.compiled.scalar_arguments(values)])

    def tune(
        self,
        *positional: Any,
        candidates: int = DEFAULT_CANDIDATES,
        seconds: float = DEFAULT_SECONDS,
        progress: bool = True,
        **named: Any,
    ) -> list[TuningResult]:
        """Finds and stores the fastest config for each kernel of this call. It reads and writes none of the arrays."""
        (*_, addresses, _), trace, values = look_up(self._traces, Arguments(positional, named, self._static))
        numbers = [*addresses, *trace.compiled.scalar_arguments(values)]
        return tune_program(trace.compiled, numbers, candidates, seconds, progress)

    def kernel(self, *positional: Any, arch: str | Arch = DEFAULT_ARCH, dynamic: Any = None, **named: Any) -> Kernel:
        """One kernel for this arch, which takes arrays and numbers like these. It needs no GPU, and reads no array.

        `dynamic` says which sizes may vary: none, with True all that are not 0 or 1, or as in `{"x": {0: "rows"}}`.
        """
        return fused_kernel(self._traces, positional, named, self._static, find_arch(arch), dynamic)

    def cache_info(self) -> CacheInfo:
        misses = len(self._traces.plans)
        return CacheInfo(self._traces.calls - misses, misses)


def call_fused(
    traces: Traces,
    positional: tuple[Any, ...],
    named: dict[str, Any],
    static: frozenset[int | str] = frozenset(),
    labels: Sequence[str] = _ARRAY_NAMES,
) -> Any:
    if current_graph.get() is not None:  # It is part of a larger fusion.
        return traces.function(*positional, **named)
    arguments = Arguments(positional, named, static)
    try:
        read, trace, values = look_up(traces, arguments, labels)
    except NoPlainTensorError:
        support = pytorch_support()
        is_recorded = support.autograd.can_record(arguments.arrays)
        if not (is_recorded or support.dtensors.can_run_on_shards(arguments.arrays)):
            raise
    else:
        return trace.results.make(arguments, trace.run(arguments, read, values), values)
    if is_recorded:
        return support.autograd.record(traces, arguments, labels)
    trace, outputs, values = support.dtensors.outputs_on_shards(traces, arguments)
    return trace.results.make(arguments, outputs, values)


def look_up(
    traces: Traces,
    arguments: Arguments,
    labels: Sequence[str] = _ARRAY_NAMES,
    recording: Recording | None = None,
    **settings: Any,
) -> tuple[tuple[Any, ...], Trace, Sequence[Any]]:
    """What `read_arrays` gives, the trace, and the values of its arithmetic. `settings` go to `CompiledGraph`."""
    adapter, leader, _, addresses, layouts = read = read_arrays(arguments.arrays or [_ON_THE_HOST], labels)
    target, aligned = target_at(device := layouts[0].device), tuple([x % CHUNK_BYTES == 0 for x in addresses])
    context = adapter.context(leader)
    if (found := traces.find(arguments, kind := (layouts, aligned, target, context, recording))) is None:
        check_same_place(labels, layouts)
        inputs = list(map(InputArray, labels, layouts))

        def compile_graph(graph: Graph) -> CompiledGraph:
            return CompiledGraph(graph, inputs, aligned, device, target, **settings)

        found = traces.add(arguments, kind, layouts, context[0], compile_graph, recording)
    return read, *found


class _Method(functools.partial[Any]):
    """A fused function that is bound to an instance."""

    func: Fused

    def explain(self, *positional: Any, **named: Any) -> Explanation:
        return self.func.explain(*self.args, *positional, **named)

    def tune(self, *positional: Any, **named: Any) -> list[TuningResult]:
        return self.func.tune(*self.args, *positional, **named)

    def kernel(self, *positional: Any, **named: Any) -> Kernel:
        return self.func.kernel(*self.args, *positional, **named)

    def cache_info(self) -> CacheInfo:
        return self.func.cache_info()


def _static_keys(function: Callable[..., Any], names: tuple[str, ...]) -> frozenset[int | str]:
    """Each static argument by its name, and by its position."""
    parameters = inspect.signature(function).parameters if names else {}
    if unknown := [name for name in names if name not in parameters]:
        raise ArgumentError(f"static names '{unknown[0]}', but the function's parameters are {', '.join(parameters)}")
    positional = [
        x for x, each in parameters.items() if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
    return frozenset([*names, *(positional.index(name) for name in names if name in positional)])
