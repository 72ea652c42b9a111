"""All that one kind of call needs, worked out once: the arrays to allocate, and the kernels with their arguments."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

from rockwise.abi.description import Operand
from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import ArgumentError
from rockwise.fusion.abstraction import Call, abstract
from rockwise.fusion.early_gathers import move_gathers_earlier
from rockwise.fusion.scheduling import schedule
from rockwise.fusion.segmentation import Destination, Group, segment
from rockwise.fusion.steps import Buffer, Program
from rockwise.graph.graph import Graph, Node
from rockwise.graph.lookups import reading_memory
from rockwise.graph.nodes import under_views
from rockwise.graph.scalars import Scalar, current_value, value_among
from rockwise.kernels.fused import fused_kernel
from rockwise.runtime.arrays import ArrayAdapter
from rockwise.runtime.binding import check_addresses, check_writable, scalar_word
from rockwise.runtime.kernel import Kernel, plan_call
from rockwise.runtime.memory import Device, Layout, layout_of, row_major_strides
from rockwise.runtime.simulation import Target


class Recipe:
    """For calls with these layouts and alignments, and with the same values of any pinned scalars."""

    def __init__(
        self, graph: Graph, inputs: Sequence[Layout], aligned: Sequence[bool], place: Device, target: Target
    ) -> None:
        self.graph, self.target, self._inputs = graph, target, inputs
        move_gathers_earlier(graph)
        graph.replace_each("gather", reading_memory)
        segmentation = segment(graph)
        self.groups, self.cuts = segmentation.groups, segmentation.cuts
        buffers = [Buffer(Destination("input", x), layout, aligned[x]) for x, layout in enumerate(inputs)]
        buffers += [_new_buffer("output", x, node, node.dtype, place) for x, node in enumerate(graph.outputs)]
        stored = [visit.node for group in self.groups for visit, to in group.writes if to.kind == "temporary"]
        stored = [node for node in stored if node.operation != "scatter"]  # It writes to its input's buffer.
        buffers += [_new_buffer("temporary", node.number, node, node.storage_dtype, place) for node in stored]
        self._allocations = [(buffer.layout.shape, buffer.layout.dtype) for buffer in buffers[len(inputs) :]]
        self.temporary_bytes = sum(node.size * node.storage_dtype.bytes for node in stored)
        self._updated = [target.detail for target in graph.updates]
        for index in self._updated:
            check_writable(f"array argument {index}", inputs[index])
        by_place = {buffer.place: buffer for buffer in buffers}
        self.launches: list[Launch | CalleeLaunch] = []
        for group in self.groups:
            if group.callee:
                self.launches.append(CalleeLaunch(group, by_place, target))
                continue
            program = Program(group, by_place, self.cuts)
            self.launches.append(Launch(abstract(group, program, schedule(group, program, target)), buffers, target))
        self._check_aliases = functools.lru_cache(maxsize=256)(self._check_aliases)  # type: ignore[method-assign]

    @property
    def structure(self) -> tuple[Kernel, ...]:
        """Recipes with the same structure are one plan."""
        return tuple(launch.kernel for launch in self.launches)

    def run(
        self, library: ArrayAdapter, leader: Any, stream: int, addresses: tuple[int, ...], numbers: Sequence[Any]
    ) -> list[Any]:
        """Gives the outputs. `numbers` are the values of the trace's host arithmetic."""
        if self._updated:
            self._check_aliases(addresses)
        arrays = [library.empty(leader, shape, dtype) for shape, dtype in self._allocations]
        addresses += tuple([library.address_of_new(array, stream) for array in arrays])
        for launch in self.launches:
            launch.run(addresses, numbers, stream, library)
        return [library.finish(leader, array) for array in arrays[: len(self.graph.outputs)]]

    def _check_aliases(self, addresses: tuple[int, ...]) -> None:
        """Each kernel checks its own arrays, but one kernel might read through an alias what another has written."""
        labels = [f"array argument {index}" for index in range(len(addresses))]
        roles = ["output" if index in self._updated else "input" for index in range(len(addresses))]
        check_addresses(labels, roles, self._inputs, addresses)


def _new_buffer(kind: str, index: int, node: Node, dtype: Any, place: Device) -> Buffer:
    return Buffer(Destination(kind, index), layout_of(node.shape, row_major_strides(node.shape), dtype, place))


class Launch:
    """One kernel of a recipe."""

    def __init__(self, call: Call, buffers: list[Buffer], target: Target) -> None:
        self.kernel = fused_kernel(call.segment, target.arch)
        self.buffers = call.buffers
        self._plan = plan_call(self.kernel, [buffer.layout for buffer in call.buffers])
        places = [[each.place for each in buffers].index(buffer.place) for buffer in call.buffers]
        self._shifts = [buffer.shift for buffer in call.buffers] if any(x.shift for x in call.buffers) else None
        self._pick = operator.itemgetter(*places) if len(places) > 1 else lambda addresses: (addresses[places[0]],)
        self._varying = [(x, *pair) for x, pair in enumerate(call.scalars) if isinstance(pair[1], Scalar)]
        self.words = tuple(_word(operand, current_value(number)) for operand, number in call.scalars)

    def run(self, addresses: tuple[int, ...], numbers: Sequence[Any], stream: int, library: ArrayAdapter) -> None:
        words = self.words
        if self._varying:
            changed = list(words)
            for position, operand, scalar in self._varying:
                changed[position] = _word(operand, value_among(numbers, scalar))
            words = tuple(changed)
        own = self._pick(addresses)
        self._plan.run((tuple(map(operator.add, own, self._shifts)) if self._shifts else own) + words, stream, library)


class CalleeLaunch:
    """A whole kernel that a recipe calls."""

    def __init__(self, group: Group, buffers: dict[Destination, Buffer], target: Target) -> None:
        def holding(node: Node) -> Buffer:
            is_input = node.operation == "input"
            return buffers[Destination("input", node.detail) if is_input else Destination("temporary", node.number)]

        results = sorted((visit.node for visit, _ in group.writes), key=lambda node: node.detail.position)
        callee = results[0].detail.callee
        given = [holding(under_views(node)[0]).seen_as(node) for node in (*results[0].inputs, *results)]
        self.kernel, layouts, self._plan, words = callee.bind(tuple(buffer.layout for buffer in given), target)
        self.buffers = [dataclasses.replace(x, layout=layout) for x, layout in zip(given, layouts, strict=True)]
        self._places = [(list(buffers).index(buffer.place), buffer.shift) for buffer in given]
        self._scalars = (*words, *callee.words)
        self.words = tuple(map(current_value, self._scalars))

    def run(self, addresses: tuple[int, ...], numbers: Sequence[Any], stream: int, library: ArrayAdapter) -> None:
        words = [value_among(numbers, x) for x in self._scalars]
        self._plan.run((*(addresses[place] + shift for place, shift in self._places), *words), stream, library)


def _word(operand: Operand, number: Any) -> int:
    if as_dtype(operand.dtype).is_float:
        return scalar_word(operand, number)
    if not -(2**63) <= number < 2**63:
        raise ArgumentError(f"{number} does not fit a 64-bit integer")
    return int(number)
