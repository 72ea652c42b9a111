"""Traces the function of a kernel with symbolic sizes and scalars, and works out the kernel's signature."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rockwise.abi.description import Operand
from rockwise.base.errors import UnsupportedError
from rockwise.base.symbolic import Size, symbol
from rockwise.fusion.host_numbers import formula_of, needed_in_f64
from rockwise.fusion.parameters import ArrayParameter, ScalarParameter
from rockwise.fusion.requirements import Requirement
from rockwise.graph import nodes
from rockwise.graph.graph import Graph, Node
from rockwise.graph.index_checks import check_unread_indices
from rockwise.graph.primitives import INPUT
from rockwise.graph.scalars import HostArithmetic, pinned_value
from rockwise.graph.tensor import Tensor
from rockwise.lang.locations import naming_the_line
from rockwise.ops.kernel_calls import call_kernel
from rockwise.runtime.memory import Layout
from rockwise.runtime.simulation import Target
from rockwise.runtime.tracing import KernelTracer, tracing_kernels


@dataclass(frozen=True)
class Function:
    """What to make a kernel of."""

    parameters: Sequence[ArrayParameter | ScalarParameter]
    build: Callable[..., Sequence[Tensor]]
    target: Target
    examples: Mapping[str, int]  # The sizes for which the parameters give their strides.
    result_names: Sequence[str] | None
    results_have_any_pitch: bool
    array_type: type | None
    requirements: Sequence[Requirement]
    result_sizes: Sequence[str]

    @property
    def arrays(self) -> list[ArrayParameter]:
        return [x for x in self.parameters if isinstance(x, ArrayParameter)]

    @property
    def scalars(self) -> list[ScalarParameter]:
        return [x for x in self.parameters if isinstance(x, ScalarParameter)]


class TracedFunction:
    """`numbers` has an expression for each number that the host computed."""

    def __init__(self, function: Function, layouts: Sequence[Layout], sizes: Mapping[str, Size]) -> None:
        self._function, scalars = function, function.scalars
        self._graph, arithmetic = Graph(function.array_type, "cuda"), HostArithmetic([x.example for x in scalars])
        tracer = KernelTracer(function.target.arch, call_kernel, pinned_value)
        try:
            with self._graph.being_traced(), naming_the_line(), tracing_kernels(tracer):
                tensors = iter([Tensor(_argument(*each), is_input=True) for each in enumerate(layouts)])
                numbers = iter(arithmetic.arguments)
                given = [next(tensors if isinstance(x, ArrayParameter) else numbers) for x in function.parameters]
                given += [sizes[name] for name in function.result_sizes]
                self.results = [tensor.node for tensor in function.build(*given)]
                self._graph.outputs += self.results
                check_unread_indices(self._graph)
        finally:
            arithmetic.has_ended = True
        if arithmetic.pinned:
            raise UnsupportedError(
                f"the function needs the value of {scalars[min(arithmetic.pinned)].name} while it is traced, so a "
                "kernel cannot take it at run time; name it in rw.fuse(..., static=...)"
            )
        self.numbers = arithmetic.expressions([symbol(x.name, is_float=type(x.example) is float) for x in scalars])
        self.updated = {function.arrays[node.attrs.position].name for node in self._graph.updates}

    def signature(self) -> tuple[Operand, ...]:
        function, wide, operands = self._function, needed_in_f64(self._graph, self.numbers), []
        for x in function.parameters:
            if isinstance(x, ArrayParameter):
                role: Any = "inout" if x.name in self.updated else "input"
                operands.append(Operand(x.name, x.dtype.name, tuple(map(str, x.shape)), role))
            else:
                dtype = "i64" if isinstance(x.example, int) else "f64" if x.name in wide else "f32"
                operands.append(Operand(x.name, dtype, (), "scalar"))
        count = len(self.results)
        names = function.result_names or (["out"] if count == 1 else [f"out{x}" for x in range(count)])
        for name, result in zip(names, self.results, strict=True):
            while name in {*function.examples, *(x.name for x in operands)}:
                name += "_"
            operands.append(Operand(name, result.dtype.name, tuple(map(formula_of, result.shape)), "output"))
        return tuple(operands)

    def on(self, layouts: Sequence[Layout], given: Collection[int]) -> Graph:
        """The graph for these layouts of the arguments and then of the results. Those `given` become arguments too.

        Whether a reshape is a view depends on strides. So the function is traced with the same ones for each variant.
        """

        def replace(node: Node, copy: Node, _: object) -> Node:
            copy.strides = None  # A kernel's results are row-major.
            return _argument(node.attrs.position, layouts[node.attrs.position]) if node.op is INPUT else copy

        graph, first = self._graph.rewritten(replace), len(self._function.arrays)
        outputs = dict(enumerate(graph.outputs, first))
        with graph.being_traced():
            for place in given:
                Tensor(_argument(place, layouts[place]), is_input=True).copy_(Tensor(outputs.pop(place)))
        graph.outputs = list(outputs.values())
        return graph


def _argument(place: int, layout: Layout) -> Node:
    return nodes.argument(place, layout.shape, layout.dtype, layout.strides)
