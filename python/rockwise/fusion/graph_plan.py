"""Plans a graph for one class of calls, with formulas for all that a `Program` would work out at each call."""

from __future__ import annotations

import enum
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rockwise.abi.description import WORKSPACE_ALIGNMENT, Formula, Operand
from rockwise.abi.formulas import evaluate, substituted
from rockwise.base.dtypes import DType, as_dtype
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.base.symbolic import AheadOfTime, Size, Symbolic, as_difference, assuming, example, planning, symbol
from rockwise.compiler.linking import Part, Place
from rockwise.fusion.compiled_graph import CompiledGraph
from rockwise.fusion.host_numbers import HostNumbers, formula_of
from rockwise.fusion.parameters import ArrayParameter
from rockwise.fusion.requirements import multiple_of
from rockwise.fusion.traced_function import Function, TracedFunction
from rockwise.graph.nodes import Literal
from rockwise.kernels.pointwise.copy import copy_kernel
from rockwise.lang.assumptions import MAX_32_BIT_INDEX
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.passes.tma import span_guard
from rockwise.runtime.binding import float_bits
from rockwise.runtime.kernel_call import KernelCall, KernelStep
from rockwise.runtime.memory import HOST, Layout, row_major_strides
from rockwise.runtime.program import InputArray
from rockwise.runtime.variant import Variant, choose_variant

_SIGNS: dict[Any, tuple[str, str]] = {operator.eq: ("==", "!="), operator.ge: (">=", "<"), operator.gt: (">", "<=")}


class Coverage(enum.Enum):
    CLASS = "the sizes that get the same configs as the example"
    USUAL = "the sizes that allow the same instructions and the same width of indices"
    ANY = "all sizes"


class Case(NamedTuple):
    """The calls that one variant is meant for."""

    name: str
    examples: Mapping[str, int]  # A size of 0 or 1 is fixed.
    coverage: Coverage
    multiples: Mapping[str, int] = {}
    # Such a variant uses its `direct` operands where they lie. It copies the others to dense workspaces, and back.
    takes_any_strides: bool = False
    direct: frozenset[str] = frozenset()
    may_be_zero: frozenset[str] = frozenset()  # Other sizes that are not fixed are at least 1.


class Plan:
    """The kernels of one variant, and the guards under which they are right.

    `signature` is that of the kernel. The first plan has none, and works it out.
    """

    def __init__(self, function: Function, case: Case, signature: tuple[Operand, ...] | None = None) -> None:
        self._function, self.case = function, case
        self.parts, self.temporaries, self._guards = list[Part](), dict[str, Formula](), list[Formula]()
        self.variants: list[Variant] = []  # Those of the graph's own kernels, without the copies.
        self.wanted_aligned: set[str] = set()  # The operands of kernels that have a slow variant for other arrays.
        self._examples: dict[str, Any] = {x.name: x.example for x in function.scalars}
        self._direct = case.direct | {x.name for x in function.arrays if x.has_any_strides}
        self._bits: dict[str, int] = {}
        self._sizes = {name: self._size(name, value) for name, value in case.examples.items()}
        first, self._guards = [*(x.formula for x in function.requirements), *self._guards], []
        coverage = case.coverage is Coverage.CLASS, case.coverage is not Coverage.ANY
        with planning(AheadOfTime(_defines_results, _is_the_users, *coverage)), assuming(self._examples) as guards:
            traced, inputs = self._trace(is_first=signature is None)
            self.depends_on_examples = bool(guards.answers)
            self.signature = signature or traced.signature()
            self._arrays = [x for x in self.signature if x.role != "scalar"]
            self._require_signature(traced)
            self._plan(traced, inputs)
        # In this order a formula divides only by what an earlier guard has found to be positive.
        asked = [_guard(compare, x, answer) for (compare, x), answer in guards.answers.items()]
        folded = (substituted(x, {}) for x in (*first, *asked, *self._guards))
        self.guards = tuple(dict.fromkeys(x for x in folded if x != "1"))

    def _size(self, name: str, value: int) -> Size:
        if value <= 1:
            self._guards.append(f"{name} == {value}")
            return value
        multiple = math.lcm(self.case.multiples.get(name, 1), multiple_of(self._function.requirements, name))
        least = int(name not in self.case.may_be_zero)
        self._guards += [f"{name} > 0"] * least + [f"{name} % {multiple} == 0"] * (multiple > 1)
        self._examples[part := name if multiple == 1 else f"{name} // {multiple}"] = -(-value // multiple)
        return multiple * symbol(part, least)

    def _stride(self, formula: Formula, value: Size, least: int | None = 0) -> Size:
        self._examples[formula] = example(value)
        self._guards += [f"{formula} >= {least}"] * (least is not None and not self.case.takes_any_strides)
        return symbol(formula, least, is_stride=True)

    def _trace(self, is_first: bool) -> tuple[TracedFunction, list[Layout]]:
        layouts = []
        for array in self._function.arrays:
            shape = tuple(self._sizes[size] if isinstance(size, str) else size for size in array.shape)
            layouts.append(
                _layout(shape, array.fast_strides(shape, self._function.examples, self._stride), array.dtype)
            )
        try:
            return TracedFunction(self._function, layouts, self._sizes), layouts
        except Exception as error:
            if is_first:
                raise
            raise ArgumentError("the function refuses these sizes") from error

    def _require_signature(self, traced: TracedFunction) -> None:
        """Other sizes may take the function another way, and the signature has to hold there too."""
        outputs = [x for x in self._arrays if x.role == "output"]
        updated = [x.name for x in self._arrays if x.role == "inout"]
        types = [(x.dtype.name, len(x.shape)) for x in traced.results]
        if not traced.updated <= set(updated) or [(x.dtype, len(x.shape)) for x in outputs] != types:
            raise UnsupportedError("for these sizes the function has other results")
        for operand, result in zip(outputs, traced.results, strict=True):
            for declared, size in zip(operand.shape, result.shape, strict=True):
                if not self._is_proved(f"{declared} == size.traced", {**self._sizes, "size.traced": size}):
                    self._guards.append(f"{declared} == {formula_of(size)}")

    def _is_copied(self, operand: Operand) -> bool:
        return self.case.takes_any_strides and operand.name not in self._direct

    def _plan(self, traced: TracedFunction, inputs: Sequence[Layout]) -> None:
        function, count = self._function, len(inputs)
        layouts = [*map(self._argument_layout, function.arrays, self._arrays, inputs)]
        given = []  # The results that are written with other strides than their nodes would have.
        for place, (operand, node) in enumerate(zip(self._arrays[count:], traced.results, strict=True), count):
            layout = dense = _layout(node.shape, row_major_strides(node.shape), node.dtype)
            if self.case.takes_any_strides:
                layout = dense if self._is_copied(operand) else self._with_any_strides(operand, dense)
            elif function.results_have_any_pitch:
                like = ArrayParameter(operand.name, node.dtype, tuple(map(example, node.shape)), has_any_pitch=True)
                layout = dense.view(node.shape, like.fast_strides(node.shape, {}, self._stride))
            layouts.append(layout)
            given += [place] * (layout is not dense)
        floats = {x.name: as_dtype(x.dtype) for x in self.signature if x.role == "scalar" and x.dtype != "i64"}
        self._bits = {name: float_bits(dtype, self._examples[name]) for name, dtype in floats.items()}
        numbers = HostNumbers(traced.numbers, floats)
        arrays = [InputArray(x.name, layout) for x, layout in zip(self._arrays, layouts, strict=True)]
        aligned = [x.name not in self._direct for x in self._arrays]
        compiled = _Compiled(numbers, traced.on(layouts, given), arrays, aligned, HOST, function.target)
        made = iter(compiled.program.results)  # Any that are left over only check indices.
        slots = [place if place < count or place in given else next(made) for place in range(len(layouts))]
        self._add_parts(compiled, dict(zip(slots, zip(self._arrays, layouts, strict=True), strict=True)))

    def _argument_layout(self, array: ArrayParameter, operand: Operand, traced: Layout) -> Layout:
        if not (self.case.takes_any_strides or array.has_any_strides):
            return traced
        dense = _layout(traced.shape, array.dense_strides(traced.shape, self._function.examples), array.dtype)
        return dense if self._is_copied(operand) else self._with_any_strides(operand, dense)

    def _with_any_strides(self, operand: Operand, dense: Layout) -> Layout:
        strides = (self._stride(f"{operand.name}.stride{axis}", x, None) for axis, x in enumerate(dense.strides))
        return _layout(dense.shape, tuple(strides), dense.dtype)

    def _add_parts(self, compiled: CompiledGraph, operands: Mapping[int, tuple[Operand, Layout]]) -> None:
        program = compiled.program
        layouts = {**program.allocated, **{slot: layout for slot, (_, layout) in operands.items()}}
        names = {slot: operand.name for slot, (operand, _) in operands.items() if not self._is_copied(operand)}
        for slot in layouts.keys() - names.keys():
            names[slot] = f"temporary {slot}"
            self.temporaries[names[slot]] = formula_of(layouts[slot].byte_range[1])
        used = {slot for step in program.steps for slot in step.slots}
        touched = {slot: pair for slot, pair in operands.items() if slot in used and not pair[1].is_empty}
        for slot, (operand, layout) in touched.items():
            if not (self.case.takes_any_strides or operand.name in self._direct):
                self._guards += _guards_of_layout(operand, layout)
            elif self._is_copied(operand) and operand.role != "output":
                self._add_copy(operand, names[slot], layout, "source")
        # A call lets the same array be passed for two operands that are both read and written.
        updated = [operand.name for operand, _ in touched.values() if operand.role == "inout"]
        self._guards += [f"{x}.address != {y}.address" for x, y in itertools.combinations(updated, 2)]
        for step in program.steps:
            assert isinstance(step, KernelStep)
            if (call := step.choice.current()) and not call.binding.writes_nothing:
                self._add_call(call, [names[step.slots[view.array]] for view in call.views])
                if len(call.kernel._variants) > 1:
                    self.wanted_aligned |= {operands[slot][0].name for slot in step.slots if slot in operands}
        for slot, (operand, layout) in operands.items():
            if self._is_copied(operand) and (operand.role == "output" or slot in compiled.updated):
                self._add_copy(operand, names[slot], layout, "target")

    def _add_copy(self, operand: Operand, temporary: str, dense: Layout, side: str) -> None:
        """`side` is the one that the operand takes."""
        other = "source" if side == "target" else "target"
        formulas = {}
        for axis, (size, stride) in enumerate(zip(dense.shape, dense.strides, strict=True)):
            formulas[f"size{axis}"], formulas[f"{other}.stride{axis}"] = formula_of(size), formula_of(stride)
            formulas[f"{side}.stride{axis}"] = f"{operand.name}.stride{axis}"
        (variant,) = copy_kernel(len(dense.shape), dense.dtype, self._function.target.arch)._variants
        self.parts.append(Part(_code_of(variant), {side: Place(operand.name), other: Place(temporary)}, formulas))

    def _add_call(self, call: KernelCall, arrays: Sequence[str]) -> None:
        starts = [self._address(array) + view.offset for array, view in zip(arrays, call.views, strict=True)]
        values = call.binding.values_at([*starts, *call.scalars], symbol("multiprocessors", least=1))
        formulas = {name: formula_of(value) for name, value in values.items()}
        variant = self._choose(call, values)
        self._guards += [substituted(x, formulas) for x in variant.guards if not self._is_proved(x, values)]
        views = zip(call.binding.signature, arrays, call.views, strict=True)
        places = {operand.name: Place(array, formula_of(view.offset)) for operand, array, view in views}
        self.parts.append(Part(_code_of(variant), places, formulas, variant.file is None))
        self.variants.append(variant)
        if len(call.kernel._variants) > 1:  # If any part has 64-bit indices, TMA serves only operands with this guard.
            self._guards += [span_guard(x) for x in self._arrays if x.name in arrays and x.name not in self._direct]

    def _address(self, array: str) -> Size:
        if array in self.temporaries:
            return WORKSPACE_ALIGNMENT
        step = 1 if array in self._direct else CHUNK_BYTES
        self._examples[name := f"{array}.address // {step}"] = WORKSPACE_ALIGNMENT // step
        return step * symbol(name, least=1)

    def _choose(self, call: KernelCall, values: Mapping[str, Size]) -> Variant:
        variants: Sequence[Variant] = call.kernel._variants
        with assuming(self._launch_examples):
            numbers = {name: example(value) for name, value in values.items()}
        if self.case.coverage is Coverage.ANY and self.case.takes_any_strides:
            sure = [x for x in variants if all(self._is_proved(guard, values) for guard in x.guards)]
            variants = sure or variants[::-1]
        elif self.case.coverage is Coverage.ANY:
            varying = [name for name, value in values.items() if name.endswith(".span") and type(value) is Symbolic]
            numbers |= dict.fromkeys(varying, 2 * MAX_32_BIT_INDEX)
        with assuming({}):
            return choose_variant(variants, numbers)

    @property
    def _launch_examples(self) -> dict[str, Any]:
        return self._examples | self._bits | {"multiprocessors": self._function.target.multiprocessors}

    def _is_proved(self, guard: Formula, values: Mapping[str, Size]) -> bool:
        with planning(None), assuming(self._launch_examples) as guards:
            return bool(evaluate(guard, values)) and not guards.answers


class _Compiled(CompiledGraph):
    def __init__(self, numbers: HostNumbers, graph: Any, *others: Any) -> None:
        self._numbers = numbers
        super().__init__(numbers.rewritten(graph), *others)

    def scalar(self, literal: Literal, dtype: DType) -> Size:
        if type(literal.number) is Symbolic:
            return self._numbers.word(literal.number, dtype)
        return super().scalar(literal, dtype)


def _code_of(variant: Variant) -> Variant | Callable[[], str]:
    return (variant.source and variant.source.portable_trace) or variant


def _is_the_users(module: str) -> bool:
    return not module.startswith("rockwise.")


def _defines_results(module: str) -> bool:
    return module.startswith(("rockwise.ops.", "rockwise.linalg."))


def _layout(shape: tuple[Size, ...], strides: tuple[Size, ...], dtype: DType) -> Layout:
    if _is_always_empty(shape):
        return Layout(shape, (0,) * len(shape), dtype, HOST)
    return Layout((), (), dtype, HOST).view(shape, strides)


def _is_always_empty(shape: tuple[Size, ...]) -> bool:
    """Unlike `0 in shape`, it leaves no guard on the other sizes."""
    return any(type(size) is int and not size for size in shape)


def _guards_of_layout(operand: Operand, layout: Layout) -> Iterator[Formula]:
    yield f"{operand.name}.address % {CHUNK_BYTES} == 0"
    for axis, (size, stride) in enumerate(zip(operand.shape, layout.strides, strict=True)):
        unless_one = "" if size.isdigit() else f"{size} == 1 or "  # Then a call gives 0 for the stride.
        yield f"{unless_one}{operand.name}.stride{axis} == {formula_of(stride)}"


def _guard(compare: Callable[[Any, int], bool], number: Size, answer: bool) -> Formula:
    """`compare(number, 0) == answer`, with the terms that are subtracted moved to the right."""
    left, right = map(formula_of, as_difference(number))
    return f"({left}) {_SIGNS[compare][not answer]} ({right})"
