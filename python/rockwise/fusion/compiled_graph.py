"""Gives each stored node its memory and each group its kernel, and links them into a `Program`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

from rockwise.base.dtypes import DType
from rockwise.base.errors import ArgumentError
from rockwise.base.symbolic import Size, Symbolic, applied, assuming, is_integer, symbol
from rockwise.fusion.attention_epilogues import with_attention_epilogues
from rockwise.fusion.partitioner import partition
from rockwise.fusion.rewrites import prepared
from rockwise.fusion.written_attention import with_attention_kernels
from rockwise.graph.graph import Graph, Node, working_dtype
from rockwise.graph.groups import Group
from rockwise.graph.nodes import Literal
from rockwise.graph.op import Kind
from rockwise.graph.opaque import HOST_CALL, RESULT
from rockwise.graph.operands import strides_in_memory
from rockwise.graph.primitives import INPUT, OVERWRITE, SCALAR
from rockwise.graph.scalars import Scalar, value_among
from rockwise.kernels.dataflow import carrier_of
from rockwise.kernels.families import family_of
from rockwise.kernels.family import Buffer, Family
from rockwise.runtime.binding import check_writable, float_bits
from rockwise.runtime.kernel_call import HostStep, KernelCall, KernelChoice, KernelStep
from rockwise.runtime.memory import Device, Layout, row_major_strides
from rockwise.runtime.program import InputArray, Program
from rockwise.runtime.simulation import Target
from rockwise.tuning.lookup import tuned_config

ConfigChooser: TypeAlias = Callable[[Family, Any, Target], Any]
_NO_KERNEL = KernelChoice(lambda: None)  # For a step that only makes an array with no elements.


class PlannedKernel(NamedTuple):
    group: Group
    family: Family
    problem: Any
    choice: KernelChoice


def tuned_or_default(family: Family, problem: Any, target: Target) -> Any:
    return tuned_config(family, problem, target) or family.default_config(problem, target)


class CompiledGraph:
    """The program's first slots are the graph's inputs, then its symbolic `sizes`, and then `scalar_arguments`.

    `inputs` has None for an input that no kernel can read. `settings` are further fields of the `Program`.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[InputArray | None],
        aligned: Sequence[bool],
        device: Device,
        target: Target,
        *,
        sizes: Sequence[str] = (),
        choose_config: ConfigChooser = tuned_or_default,
        **settings: Any,
    ) -> None:
        self.graph = graph = prepared(with_attention_epilogues(with_attention_kernels(graph), target.arch))
        self.partition, self.target, self.kernels = (
            partition(graph, target.specific or target.arch),
            target,
            list[PlannedKernel](),
        )
        self.updated = tuple(node.attrs.position for node in graph.updates)
        self._aligned, self._device, self._choose_config = aligned, device, choose_config
        self._symbols = {name: len(inputs) + number for number, name in enumerate(sizes)}
        self._scalars = {key: f"scalar{number}" for number, key in enumerate(_run_time_scalars(graph))}
        self._symbols |= {name: len(inputs) + len(sizes) + x for x, name in enumerate(self._scalars.values())}
        self._slot_count = len(inputs) + len(self._symbols)
        self._slots: dict[Hashable, int] = {}
        self._allocated: dict[int, Layout] = {}
        self._received: dict[int, Size] = {}
        self._choices: dict[Any, KernelChoice] = {}
        self._written: set[int] = set()
        for copy, result in self.partition.renamed.items():
            self._slots[result.inputs[0], result.attrs] = self.slot_of(copy)
        self._steps: list[KernelStep | HostStep] = []
        for group in self.partition.groups:
            self._add_step(group)
        results = [self._slot_with_memory(node) for node in graph.outputs]
        arrays = {slot: x._replace(role="output") if slot in self.updated else x for slot, x in enumerate(inputs) if x}
        for array in map(arrays.__getitem__, self.updated):
            check_writable(array.label, array.layout)
        self.program = Program(
            device,
            self._steps,
            self._slot_count,
            arrays,
            self._allocated,
            self._received,
            results,
            self._symbols,
            sizes,
            **settings,
        )

    def calls(self) -> list[KernelCall]:
        """Of each kernel, for a graph with fixed sizes."""
        with assuming({}):
            return [call for kernel in self.kernels if (call := kernel.choice.current())]

    def scalar_arguments(self, values: Sequence[Any]) -> list[int]:
        """From the values that `HostArithmetic.evaluate` gave for a call."""
        return [_scalar_argument(dtype, value_among(values, literal.number)) for literal, dtype in self._scalars]

    def scalar(self, literal: Literal, dtype: DType) -> Size:
        if type(literal.number) is Scalar:
            return symbol(self._scalars[literal, dtype])
        if type(literal.number) is Symbolic and not dtype.is_float and is_integer(literal.number):
            return literal.number
        return applied(_scalar_argument, dtype, literal.number)

    def slot_of(self, node: Node) -> int:
        while node.op is OVERWRITE:
            node = node.inputs[0]
        if node.op is INPUT:
            return node.attrs.position
        if node.op is RESULT:
            return self.slot_of_result(node.inputs[0], node.attrs)
        return self._slot(node, Layout(node.shape, strides_in_memory(node), node.storage_dtype, self._device))

    def slot_of_result(self, call: Node, position: int) -> int:
        shape, dtype, _ = call.attrs.results[position]
        is_ours = call.op is not HOST_CALL
        return self._slot(
            (call, position), Layout(shape, row_major_strides(shape), dtype, self._device) if is_ours else None
        )

    def buffer(self, array: int, slot: int, shape: tuple[Size, ...], strides: tuple[Size, ...], dtype: DType) -> Buffer:
        layout = Layout((), (), dtype, self._device).view(shape, strides)
        if slot >= len(self._aligned) and slot not in self._allocated:
            self._received[slot] = layout.byte_range[1]
        return Buffer(
            array, shape, layout.strides, dtype, self._device, slot >= len(self._aligned) or self._aligned[slot]
        )

    def _slot(self, key: Hashable, layout: Layout | None) -> int:
        if key not in self._slots:
            self._slots[key], self._slot_count = self._slot_count, self._slot_count + 1
            self._allocated |= {self._slots[key]: layout} if layout else {}
        return self._slots[key]

    def _slot_with_memory(self, node: Node) -> int:
        """No kernel writes an array with no elements, so a step of its own makes it."""
        if (slot := self.slot_of(node)) in self._allocated and slot not in self._written:
            self._written.add(slot)
            self._steps.append(KernelStep(_NO_KERNEL, (slot,)))
        return slot

    def _add_step(self, group: Group) -> None:
        if (call := group.anchor) is not None and call.op is HOST_CALL:
            slots, options = tuple(map(self._slot_with_memory, call.inputs)), call.attrs.options
            results = tuple(self.slot_of_result(call, x) for x in range(len(call.attrs.results)))
            self._symbols |= dict(zip(options.symbols[::-1], results[::-1], strict=False))
            self._steps.append(HostStep(options.function, slots, results))
            return
        family, arguments = family_of(group), _GroupArguments(self)
        assert family is not None
        problem = family.problem(group, arguments)
        if (choice := self._choices.get((family, problem))) is None:
            choose = functools.partial(_choose_call, family, problem, self.target, self._choose_config)
            choice = self._choices[family, problem] = KernelChoice(choose)
        self._written.update(arguments.slots)
        self._steps.append(KernelStep(choice, tuple(arguments.slots), self._symbols_read_by(group, arguments)))
        self.kernels.append(PlannedKernel(group, family, problem, choice))

    def _symbols_read_by(self, group: Group, arguments: _GroupArguments) -> tuple[str, ...]:
        computed = [*group.operands, *(group.prologue.group.operands if group.prologue else ())]
        calls = [x.node.inputs[0] for x in computed if x.node.op is SCALAR and x.node.inputs]
        return (*arguments.symbols, *(name for call in calls for name in call.attrs.options.symbols))


class _GroupArguments:
    """Numbers a group's arrays in the order in which its family asks for them."""

    def __init__(self, compiled: CompiledGraph) -> None:
        self._compiled, self.slots, self.symbols = compiled, dict[int, int](), list[str]()

    def buffer(self, node: Node) -> Buffer:
        return self._buffer(self._compiled.slot_of(node), node.shape, strides_in_memory(node), node.storage_dtype)

    def result(self, call: Node, position: int) -> Buffer:
        shape, dtype, _ = call.attrs.results[position]
        return self._buffer(self._compiled.slot_of_result(call, position), shape, row_major_strides(shape), dtype)

    def scalar(self, literal: Literal, dtype: DType) -> Size:
        value = self._compiled.scalar(literal, dtype)
        self.symbols += [repr(value)] * (type(literal.number) is Scalar)
        return value

    def _buffer(self, slot: int, shape: tuple[Size, ...], strides: tuple[Size, ...], dtype: DType) -> Buffer:
        return self._compiled.buffer(self.slots.setdefault(slot, len(self.slots)), slot, shape, strides, dtype)


def _choose_call(family: Family, problem: Any, target: Target, choose_config: ConfigChooser) -> KernelCall:
    return family.call(problem, choose_config(family, problem, target), target)


def _run_time_scalars(graph: Graph) -> dict[tuple[Literal, DType], None]:
    found: list[tuple[Literal, DType]] = []
    for node in graph.live_nodes():
        if node.op is SCALAR:
            found.append((node.attrs, carrier_of(working_dtype(node.dtype))))
        elif node.kind is Kind.OPAQUE and node.op is not RESULT:
            found += node.attrs.scalars
    return dict.fromkeys(pair for pair in found if type(pair[0].number) is Scalar)


def _scalar_argument(dtype: DType, number: Any) -> int:
    if dtype.is_float:
        return float_bits(dtype, number)
    if not -(2**63) <= number < 2**63:
        raise ArgumentError(f"{number} does not fit a 64-bit integer")
    return int(number)
