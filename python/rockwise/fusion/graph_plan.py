"""Plans a graph for one class of calls, with formulas for all that a `Program` would work out at each call."""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rockwise.abi.description import WORKSPACE_ALIGNMENT, Formula, Operand
from rockwise.abi.formulas import evaluate, substituted
from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.base.symbolic import (
    AheadOfTime,
    Size,
    Symbolic,
    as_difference,
    assuming,
    example,
    planning,
    symbol,
)
from rockwise.compiler.linking import Part, Place
from rockwise.fusion.compiled_graph import CompiledGraph
from rockwise.fusion.host_numbers import HostNumbers, formula_of, needed_in_f64
from rockwise.fusion.parameters import ArrayParameter, ScalarParameter
from rockwise.fusion.requirements import Requirement, multiple_of
from rockwise.graph import nodes
from rockwise.graph.graph import Graph
from rockwise.graph.index_checks import check_unread_indices
from rockwise.graph.scalars import HostArithmetic, pinned_value
from rockwise.graph.tensor import Tensor
from rockwise.kernels.pointwise.copy import copy_kernel
from rockwise.lang.locations import naming_the_line
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.ops.kernel_calls import call_kernel
from rockwise.passes.tma import span_guard
from rockwise.runtime.binding import float_bits
from rockwise.runtime.kernel_call import KernelCall, KernelStep
from rockwise.runtime.memory import HOST, Layout, row_major_strides
from rockwise.runtime.program import InputArray
from rockwise.runtime.simulation import Target
from rockwise.runtime.tracing import KernelTracer, tracing_kernels
from rockwise.runtime.variant import Variant, choose_variant

_SIGNS: dict[Any, tuple[str, str]] = {operator.eq: ("==", "!="), operator.ge: (">=", "<"), operator.gt: (">", "<=")}


@dataclass(frozen=True)
class Function:
    """What to make a kernel of."""

    parameters: Sequence[ArrayParameter | ScalarParameter]
    build: Callable[..., Sequence[Tensor]]
    target: Target
    examples: Mapping[str, int]  # The sizes for which the parameters give their strides.
    result_names: Sequence[str] | None
    array_type: type | None
    requirements: Sequence[Requirement] = ()

    @property
    def arrays(self) -> list[ArrayParameter]:
        return [x for x in self.parameters if isinstance(x, ArrayParameter)]

    @property
    def scalars(self) -> list[ScalarParameter]:
        return [x for x in self.parameters if isinstance(x, ScalarParameter)]


class Coverage(enum.Enum):
    CLASS = "the sizes that get the same configs as the example"
    USUAL = "the sizes that allow the same instructions and the same width of indices"
    ANY = "all sizes"


class Case(NamedTuple):
    """The calls that one variant is meant for."""

    name: str
    examples: Mapping[str, int]  # A size of 0 or 1 is fixed.
    coverage: Coverage
    is_repacked: bool  # Whether the operands are copied to dense workspaces and back, so that they may lie anyhow.
    multiples: Mapping[str, int] = {}


class Plan:
    """The kernels of one variant, and the guards under which they are right.

    `signature` is that of the kernel. The first plan has none, and works it out.
    """

    def __init__(self, function: Function, case: Case, signature: tuple[Operand, ...] | None = None) -> None:
        self._function, self.case = function, case
        self.parts, self.temporaries, self._guards = list[Part](), dict[str, Formula](), list[Formula]()
        self.variants: list[Variant] = []  # Those of the graph's own kernels, without the copies.
        self.had_choices = False  # Whether one of those kernels has other variants.
        self._examples: dict[str, Any] = {x.name: x.example for x in function.scalars}
        self._bits: dict[str, int] = {}
        self._sizes = {name: self._size(name, value) for name, value in case.examples.items()}
        first, self._guards = [*(x.formula for x in function.requirements), *self._guards], []
        ahead = AheadOfTime(
            _defines_results, _is_the_users, case.coverage is Coverage.CLASS, case.coverage is not Coverage.ANY
        )
        with planning(ahead), assuming(self._examples) as guards:
            layouts = list(map(self._layout, function.arrays))
            try:
                graph, results, values = self._trace(layouts)
            except Exception as error:
                if signature is None:
                    raise
                raise ArgumentError("the function refuses these sizes") from error
            self.signature = signature or self._signature(graph, results, values)
            self._require_results(graph, results)
            floats = {
                x.name: dtypes.as_dtype(x.dtype) for x in self.signature if x.role == "scalar" and x.dtype != "i64"
            }
            self._bits = {name: float_bits(dtype, self._examples[name]) for name, dtype in floats.items()}
            self._add_parts(_Compiled(graph, layouts, function.target, HostNumbers(values, floats)), layouts, results)
        # In this order a formula divides only by what an earlier guard has found to be positive.
        asked = [_guard(compare, x, answer) for (compare, x), answer in guards.answers.items()]
        folded = (substituted(x, {}) for x in (*first, *asked, *self._guards))
        self.guards = tuple(dict.fromkeys(x for x in folded if x != "1"))

    def _size(self, name: str, value: int) -> Size:
        if value <= 1:
            self._guards.append(f"{name} == {value}")
            return value
        multiple = math.lcm(self.case.multiples.get(name, 1), multiple_of(self._function.requirements, name))
        self._guards += [f"{name} >= 1", *[f"{name} % {multiple} == 0"] * (multiple > 1)]
        self._examples[part := name if multiple == 1 else f"{name} // {multiple}"] = -(-value // multiple)
        return multiple * symbol(part, least=1)

    def _layout(self, array: ArrayParameter) -> Layout:
        shape = tuple(self._sizes[size] if isinstance(size, str) else size for size in array.shape)
        if self.case.is_repacked:
            strides = array.dense_strides(shape, self._function.examples)
        else:
            strides, values = array.fast_strides(shape, self._function.examples)
            self._examples |= values
        return Layout((), (), array.dtype, HOST).view(shape, strides)

    def _trace(self, layouts: Sequence[Layout]) -> tuple[Graph, list[Layout], list[Any]]:
        """With the layouts of the results, and an expression for each number that the host computed."""
        function, scalars = self._function, self._function.scalars
        graph, arithmetic = Graph(function.array_type, "cuda"), HostArithmetic([x.example for x in scalars])
        tracer = KernelTracer(function.target.arch, call_kernel, pinned_value)
        try:
            with graph.being_traced(), naming_the_line(), tracing_kernels(tracer):
                arguments = (nodes.argument(place, x.shape, x.dtype, x.strides) for place, x in enumerate(layouts))
                tensors, numbers = (Tensor(x, is_input=True) for x in list(arguments)), iter(arithmetic.arguments)
                given = [next(tensors if isinstance(x, ArrayParameter) else numbers) for x in function.parameters]
                graph.outputs += (results := [tensor.node for tensor in function.build(*given)])
                check_unread_indices(graph)
        finally:
            arithmetic.has_ended = True
        if arithmetic.pinned:
            name = scalars[min(arithmetic.pinned)].name
            raise UnsupportedError(
                f"the function needs the value of {name} while it is traced, so a kernel cannot take it at run time; "
                "name it in rw.fuse(..., static=...)"
            )
        symbols = [symbol(x.name, is_float=isinstance(x.example, float)) for x in scalars]
        made = [Layout((), (), x.dtype, HOST).view(x.shape, row_major_strides(x.shape)) for x in results]
        return graph, made, arithmetic.expressions(symbols)

    def _signature(self, graph: Graph, results: Sequence[Layout], values: Sequence[Any]) -> tuple[Operand, ...]:
        function, wide, operands = self._function, needed_in_f64(graph, values), []
        updated = {function.arrays[node.attrs.position].name for node in graph.updates}
        for x in function.parameters:
            if isinstance(x, ArrayParameter):
                role: Any = "inout" if x.name in updated else "input"
                operands.append(Operand(x.name, x.dtype.name, tuple(map(str, x.shape)), role))
            else:
                dtype = "i64" if isinstance(x.example, int) else "f64" if x.name in wide else "f32"
                operands.append(Operand(x.name, dtype, (), "scalar"))
        names = function.result_names or (["out"] if len(results) == 1 else [f"out{x}" for x in range(len(results))])
        for name, result in zip(names, results, strict=True):
            while name in {*self._sizes, *(x.name for x in operands)}:
                name += "_"
            operands.append(Operand(name, result.dtype.name, tuple(map(formula_of, result.shape)), "output"))
        return tuple(operands)

    def _require_results(self, graph: Graph, results: Sequence[Layout]) -> None:
        """Other sizes may take the function another way, and the signature has to hold there too."""
        arrays = [x for x in self.signature if x.role != "scalar"]
        outputs = [x for x in arrays if x.role == "output"]
        is_declared = all(arrays[node.attrs.position].role == "inout" for node in graph.updates)
        if not is_declared or [(x.dtype, len(x.shape)) for x in outputs] != [
            (x.dtype.name, len(x.shape)) for x in results
        ]:
            raise UnsupportedError("for these sizes the function has other results")
        for operand, result in zip(outputs, results, strict=True):
            for declared, size in zip(operand.shape, result.shape, strict=True):
                if not self._is_proved(f"{declared} == size.actual", {**self._sizes, "size.actual": size}):
                    self._guards.append(f"{declared} == {formula_of(size)}")

    def _add_parts(self, compiled: CompiledGraph, inputs: list[Layout], results: list[Layout]) -> None:
        program, arrays = compiled.program, [x for x in self.signature if x.role != "scalar"]
        slots = [*range(len(inputs)), *program.results[: len(results)]]  # Any further results only check indices.
        operands = dict(zip(slots, zip(arrays, inputs + results, strict=True), strict=True))
        layouts = {**program.allocated, **{slot: layout for slot, (_, layout) in operands.items()}}
        names = {} if self.case.is_repacked else {slot: operand.name for slot, (operand, _) in operands.items()}
        for slot in layouts.keys() - names.keys():
            names[slot] = f"temporary {slot}"
            self.temporaries[names[slot]] = formula_of(layouts[slot].byte_range[1])
        used = {slot for step in program.steps for slot in step.slots}
        for slot, (operand, layout) in operands.items():
            if not self.case.is_repacked:
                self._guards += _guards_of_layout(operand, layout) if slot in used else []
            elif slot in used and operand.role != "output" and not layout.is_empty:
                self._add_copy(operand, names[slot], layout, "source")
        for step in program.steps:
            assert isinstance(step, KernelStep)
            if (call := step.choice.current()) and not call.binding.writes_nothing:
                self._add_call(call, [names[step.slots[view.array]] for view in call.views])
        for slot, (operand, layout) in operands.items():
            if self.case.is_repacked and (operand.role == "output" or slot in compiled.updated):
                self._add_copy(operand, names[slot], layout, "target")

    def _add_copy(self, operand: Operand, temporary: str, dense: Layout, side: str) -> None:
        """`side` is the one that the operand takes."""
        other = "source" if side == "target" else "target"
        formulas = {}
        for axis, (size, stride) in enumerate(zip(dense.shape, dense.strides, strict=True)):
            formulas[f"size{axis}"], formulas[f"{other}.stride{axis}"] = formula_of(size), formula_of(stride)
            formulas[f"{side}.stride{axis}"] = f"{operand.name}.stride{axis}"
        (variant,) = copy_kernel(len(dense.shape), dense.dtype, self._function.target.arch)._variants
        self.parts.append(Part(variant, {side: Place(operand.name), other: Place(temporary)}, formulas))

    def _add_call(self, call: KernelCall, arrays: Sequence[str]) -> None:
        starts = []
        for array, view in zip(arrays, call.views, strict=True):
            self._examples[chunk := f"{array}.address // {CHUNK_BYTES}"] = WORKSPACE_ALIGNMENT // CHUNK_BYTES
            start = WORKSPACE_ALIGNMENT if array in self.temporaries else CHUNK_BYTES * symbol(chunk, least=1)
            starts.append(start + view.offset)
        values = call.binding.values_at([*starts, *call.scalars], symbol("multiprocessors", least=1))
        formulas = {name: formula_of(value) for name, value in values.items()}
        variant = self._choose(call, values)
        self._guards += [substituted(x, formulas) for x in variant.guards if not self._is_proved(x, values)]
        views = zip(call.binding.signature, arrays, call.views, strict=True)
        places = {operand.name: Place(array, formula_of(view.offset)) for operand, array, view in views}
        self.parts.append(Part(variant, places, formulas, variant.file is None))
        self.variants.append(variant)
        self.had_choices |= len(call.kernel._variants) > 1
        if not self.case.is_repacked and "64-bit" in variant.name:  # TMA asks for these in a kernel of 64 bits.
            self._guards += [span_guard(x) for x in self.signature if x.shape]

    def _choose(self, call: KernelCall, values: Mapping[str, Size]) -> Variant:
        variants = call.kernel._variants
        if self.case.coverage is Coverage.ANY:
            sure = next((x for x in variants if all(self._is_proved(guard, values) for guard in x.guards)), None)
            variants = (sure,) if sure else variants[::-1]
        with assuming(self._launch_examples):
            return choose_variant(variants, {name: example(value) for name, value in values.items()})

    @property
    def _launch_examples(self) -> dict[str, Any]:
        return self._examples | self._bits | {"multiprocessors": self._function.target.multiprocessors}

    def _is_proved(self, guard: Formula, values: Mapping[str, Size]) -> bool:
        with assuming(self._launch_examples) as guards:
            return bool(evaluate(guard, values)) and not guards.answers


class _Compiled(CompiledGraph):
    def __init__(self, graph: Graph, layouts: Sequence[Layout], target: Target, numbers: HostNumbers) -> None:
        self._numbers = numbers
        inputs = [InputArray(f"array argument {place}", layout) for place, layout in enumerate(layouts)]
        super().__init__(numbers.rewritten(graph), inputs, [True] * len(inputs), HOST, target)

    def scalar(self, literal: nodes.Literal, dtype: DType) -> Size:
        if type(literal.number) is Symbolic:
            return self._numbers.word(literal.number, dtype)
        return super().scalar(literal, dtype)


def _is_the_users(module: str) -> bool:
    return not module.startswith("rockwise.")


def _defines_results(module: str) -> bool:
    return module.startswith(("rockwise.ops.", "rockwise.linalg."))


def _guards_of_layout(operand: Operand, layout: Layout) -> Iterable[Formula]:
    if not layout.is_empty:
        yield f"{operand.name}.address % {CHUNK_BYTES} == 0"
        for axis, (size, stride) in enumerate(zip(operand.shape, layout.strides, strict=True)):
            unless_one = "" if size.isdigit() else f"{size} == 1 or "  # Then a call gives 0 for the stride.
            yield f"{unless_one}{operand.name}.stride{axis} == {formula_of(stride)}"


def _guard(compare: Callable[[Any, int], bool], number: Size, answer: bool) -> Formula:
    """`compare(number, 0) == answer`, with the terms that are subtracted moved to the right."""
    left, right = map(formula_of, as_difference(number))
    return f"({left}) {_SIGNS[compare][not answer]} ({right})"
