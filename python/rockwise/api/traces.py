"""Traces a function for one call, and keeps what is made of each trace while it holds."""

from __future__ import annotations

import contextlib
import logging
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from rockwise.api.arguments import Arguments
from rockwise.api.results import Makers, Results
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.base.forks import ForkSafeLock
from rockwise.fusion.compiled_graph import CompiledGraph
from rockwise.graph import nodes
from rockwise.graph.derivatives import SplitDerivative
from rockwise.graph.graph import Graph
from rockwise.graph.index_checks import check_unread_indices
from rockwise.graph.scalars import HostArithmetic, Scalar, pinned_value
from rockwise.graph.tensor import Tensor
from rockwise.lang.locations import is_user_code, kernel_frame, naming_the_line, place_of
from rockwise.ops.kernel_calls import call_kernel
from rockwise.python_state import Root, Snapshot
from rockwise.runtime.memory import HOST, Layout
from rockwise.runtime.simulation import target_at
from rockwise.runtime.tracing import KernelTracer, tracing_kernels
from rockwise.tuning import store

_MOST_TRACES = 4096
_MOST_STATES = 4  # For one kind of call, such as a model's training and evaluation modes.
_RETRACES_TO_WARN_OF = 3  # A function that fills a cache of its own changes state only at first.
_TUNABLE: weakref.WeakSet[Traces] = weakref.WeakSet()  # Their programs depend on the tuning store.
_tunable_lock = ForkSafeLock()  # A weak set raises if it grows while it is read.
_log = logging.getLogger("rockwise")


class Recording(NamedTuple):
    """What a call that records gradients asks of its trace."""

    wanted: tuple[int, ...]  # The positions of the arrays that require them.
    new_graph: Callable[[type | None, str], Graph]


class Trace(NamedTuple):
    compiled: CompiledGraph
    results: Results
    arithmetic: HostArithmetic
    state: Snapshot | None  # None if no code of the user's can have run.
    derivative: SplitDerivative | None = None
    backward: Traces | None = None  # Those of the derivative, which is a function too.

    def run(self, arguments: Arguments, read: tuple[Any, ...], values: Sequence[Any]) -> list[Any]:
        """Gives the graph's outputs. `read` is what `read_arrays` gave, and `values` are those of the arithmetic."""
        (adapter, leader, stream, addresses, _), compiled = read, self.compiled
        numbers = [*addresses, *compiled.scalar_arguments(values)]
        outputs = compiled.program.run(list(arguments.arrays), numbers, stream, adapter, leader)
        adapter.launched([arguments.arrays[index] for index in compiled.updated] if compiled.updated else ())
        return [adapter.finish(leader, output) for output in outputs]


class Traces:
    """Those of one function. `kind` is all that a program depends on, but for pinned numbers and Python state.

    Threads share it without a lock, which a fork could leave held: at worst two of them trace the same call.
    """

    def __init__(self, function: Callable[..., Any], *, reads_state: bool = True) -> None:
        self.function, self.calls, self._reads_state = function, 0, reads_state
        self.plans: set[Any] = set()
        self._traces: dict[Any, list[Trace]] = {}
        self._pinned: dict[Any, list[int]] = {}  # For each structure of arguments, the numbers that a trace has used.
        self._retraces = 0

    def find(self, arguments: Arguments, kind: Hashable) -> tuple[Trace, Sequence[Any]] | None:
        """The trace, and the values of its host arithmetic for this call."""
        for trace in self._traces.get(self._key(arguments, kind), ()):
            if trace.state is not None and not trace.state.holds(self._roots(arguments)):
                continue
            if (numbers := trace.arithmetic.evaluate(arguments.numbers)) is not None:
                self.calls += 1
                return trace, numbers
        return None

    def _key(self, arguments: Arguments, kind: Hashable) -> Hashable:
        known = self._pinned.get(arguments.structure, ()) if self._pinned else ()
        return arguments.structure, kind, *[(x, repr(arguments.numbers[x])) for x in known]

    def add(
        self,
        arguments: Arguments,
        kind: Hashable,
        layouts: Sequence[Layout],
        array_type: type,
        compile_graph: Callable[[Graph], CompiledGraph],
        recording: Recording | None = None,
    ) -> tuple[Trace, Sequence[Any]]:
        state, new_graph = self.snapshot(arguments), recording.new_graph if recording else Graph
        graph = new_graph(array_type if state else None, "cpu" if layouts[0].device == HOST else "cuda")
        arithmetic = HostArithmetic(arguments.numbers)
        try:
            results = self._trace(graph, arguments, layouts, arithmetic, state)
        finally:
            arithmetic.has_ended = True
        if recording:
            with _naming_the_caller():
                derivative = SplitDerivative(graph, recording.wanted, len(arguments.arrays))
            backward = Traces(derivative, reads_state=False)
            trace = Trace(compile_graph(derivative.forward), results, arithmetic, state, derivative, backward)
        else:
            trace = Trace(compile_graph(graph), results, arithmetic, state)
        if known := sorted(arithmetic.pinned.union(self._pinned.get(arguments.structure, ()))):
            self._pinned[arguments.structure] = known
        if max(len(self._traces), len(self._pinned)) >= _MOST_TRACES:
            self._traces = dict(list(self._traces.items())[_MOST_TRACES // 4 :])
            kept = {arguments.structure, *(key[0] for key in list(self._traces))}
            self._pinned = {key: value for key, value in list(self._pinned.items()) if key in kept}
        if state and state.unchecked:
            self._retraces += 1
            if self._retraces == _RETRACES_TO_WARN_OF:
                message = "%sthis fused function is traced at each call, since it may read or change %s"
                _log.warning(message, _place_of_function(self.function), state.unchecked)
        else:
            key = self._key(arguments, kind)
            self._traces[key] = [trace, *self._traces.get(key, ())][:_MOST_STATES]
        self.plans.add(tuple(call.kernel for call in trace.compiled.calls()))
        self.calls += 1
        if trace.compiled.target.device is not None:
            with _tunable_lock:
                _TUNABLE.add(self)
            store.on_change(_forget_tuned_traces)
        return trace, arithmetic.traced_values

    def forget(self) -> None:
        self._traces = {}

    def _roots(self, arguments: Arguments) -> tuple[Any, ...]:
        return self.function, *arguments.constants, *arguments.classes

    def snapshot(self, arguments: Arguments) -> Snapshot | None:
        if not self._reads_state:
            return None
        is_method = getattr(getattr(self.function, "__code__", None), "co_varnames", ())[:1] == ("self",)
        roots = [Root(self.function, "the function")]
        for place, constant in enumerate(arguments.constants):
            is_self = is_method and not place
            roots.append(Root(constant, "self" if is_self else f"a {type(constant).__name__}", "self" * is_self))
        state = Snapshot(roots + [Root(kind, kind.__name__) for kind in arguments.classes])
        return state if state.has_user_code else None

    def _trace(
        self,
        graph: Graph,
        arguments: Arguments,
        layouts: Sequence[Layout],
        arithmetic: HostArithmetic,
        state: Snapshot | None,
    ) -> Results:
        tracer = KernelTracer(target_at(layouts[0].device).arch, call_kernel, pinned_value)
        with graph.being_traced(), _naming_the_caller(), naming_the_line(), tracing_kernels(tracer):
            inputs = [
                Tensor(nodes.argument(index, x.shape, x.dtype, x.strides), is_input=True)
                for index, x in enumerate(layouts[: len(arguments.arrays)])
            ]
            _, results = self.call_on(graph, arguments, inputs, arithmetic.arguments, state)
            check_unread_indices(graph)
            return results

    def call_on(
        self,
        graph: Graph,
        arguments: Arguments,
        inputs: Sequence[Tensor],
        numbers: Sequence[Any],
        state: Snapshot | None,
    ) -> tuple[Any, Results]:
        """What the function returns for these stand-ins, while the graph is being traced."""
        if state and "type" in state.names.globals and state.names.globals & {"int", "float"}:
            numbers = list(map(pinned_value, numbers))  # No stand-in can answer `type(p) is float`.
        positional, named, containers = arguments.rebuilt(inputs, numbers)
        makers = Makers(graph, inputs, containers, arguments, state.labels if state else {})
        watching: Any = state.tracing(self._roots(arguments)) if state else contextlib.nullcontext([])
        with watching as changed:
            returned = self.function(*positional, **named)
        if changed and (after := self.snapshot(arguments)) and (name := after.name_of_first(Tensor, Scalar)):
            raise UnsupportedError(
                f"this fused function stores a traced value in {name}, where it cannot become an array or a "
                "number; return it, or keep it in a dict or a list that is an argument"
            )
        return returned, makers.results(returned)


def _place_of_function(function: Any) -> str:
    code = getattr(function, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}: " if code else ""


def _forget_tuned_traces() -> None:
    with _tunable_lock:
        for traces in _TUNABLE:
            traces.forget()


@contextlib.contextmanager
def _naming_the_caller() -> Iterator[None]:
    """An eager call traces none of the user's code, so the line to name is the one that made the call."""
    try:
        yield
    except (ArgumentError, UnsupportedError, TypeError) as error:
        if any(is_user_code(frame) for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise
        kind = UnsupportedError if isinstance(error, UnsupportedError) else ArgumentError
        raise kind(f"{place_of(kernel_frame())}{error}").with_traceback(error.__traceback__) from None
