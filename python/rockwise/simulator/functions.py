"""Compiles a kernel to straight-line segments of closures, joined by branches.

Segments are numbered in source order, so that running the lowest one first brings divergent threads together again.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rockwise.simulator.ops import DEFINITIONS
from rockwise.simulator.ops.vectors import EXTRACTIONS, INSERTIONS, insertion
from rockwise.simulator.ops.wgmma import accumulator_types, settle
from rockwise.simulator.source import Block, ParsedOp, Value, parse_type, read_kernels
from rockwise.simulator.strand import Action, Registers, Segment, Strand, Wait
from rockwise.simulator.undefined import Marks
from rockwise.simulator.values import InFlight, to_bytes, unsigned

_FREE_EVERY = 8  # Dead registers are dropped in batches, which keeps the arrays in the cache at little cost.


class CompiledFunction:
    def __init__(self, op: ParsedOp) -> None:
        self.op = op
        self.arguments = op.blocks[0].arguments
        self.written = _written_arguments(op)
        self.segments = _Compiler(op).segments


@functools.lru_cache(maxsize=32)
def load_functions(text: str, file: str | None = None) -> dict[str, CompiledFunction]:
    return {name: CompiledFunction(op) for name, op in read_kernels(text, file).items()}


def _written_arguments(function: ParsedOp) -> set[Value]:
    """The arguments that an op may write through."""
    reached: set[Value] = set()
    work = [
        op.operands[index]
        for op in function.walk()
        if op.name in DEFINITIONS and (index := DEFINITIONS[op.name].writes) is not None
    ]
    while work:
        value = work.pop()
        if value not in reached and value.producer is not None:
            reached.add(value)
            if value.producer is not function:
                yielded = [x for block in value.producer.blocks for x in block.ops[-1].operands]
                work += [x for x in value.producer.operands + yielded if x.type.is_address]
    return reached & set(function.blocks[0].arguments)


class _Compiler:
    def __init__(self, function: ParsedOp) -> None:
        self.segments = [Segment(0)]
        self._accumulators = accumulator_types(function)
        self._fresh: set[Value] = set()  # Vectors that an insertion has made in the current segment.
        self._nest: list[ParsedOp] = []  # The branches and loops around the current op.
        self._marks = Marks()
        self._block(function.blocks[0])

    def _begin(self, falls_through: bool = True) -> Segment:
        segment = Segment(len(self.segments))
        if falls_through:
            self.segments[-1].following = segment
        self.segments.append(segment)
        self._fresh.clear()
        return segment

    def _emit(self, action: Action) -> None:
        self.segments[-1].actions.append(action)

    def _check_use(self, op: ParsedOp) -> None:
        self.segments[-1].actions += self._marks.checks(op)

    def _block(self, block: Block, targets: Sequence[Value] = ()) -> None:
        """Compiles the ops, and moves what the block yields to `targets`."""
        last_user = {result: op for op in block.ops for result in op.results}
        for op in block.ops:
            last_user.update((x, op) for inner in op.walk() for x in inner.operands if x in last_user)
        dying = defaultdict(list)
        for value, op in last_user.items():
            dying[op].append(value)
        dead: list[Value] = []
        for op in block.ops[:-1]:
            self._op(op, dying[op])
            dead += dying[op]
            if len(dead) >= _FREE_EVERY:
                self._emit(_free(dead))
                dead = []
        if targets:
            self._check_use(block.ops[-1])
            self._emit(_move(targets, block.ops[-1].operands))
        if dead := dead + dying[block.ops[-1]]:
            self._emit(_free(dead))

    def _op(self, op: ParsedOp, dying: list[Value]) -> None:
        if control := {"scf.if": self._if, "scf.for": self._for, "scf.while": self._while}.get(op.name):
            self._check_use(op)
            self._nest.append(op)
            control(op)
            self._nest.pop()
            return
        if (definition := DEFINITIONS.get(op.name)) is None:
            raise op.unsupported("it does not know this op")
        if not definition.takes_in_flight(op):
            for operand in op.operands:
                if operand.type.text in self._accumulators:
                    self._emit(_settle(op, operand))
        if not definition.is_pure:
            self._check_use(op)
        converges = definition.converges(op)
        if converges and self.segments[-1].converges not in (converges, "warpgroup"):
            segment = self._begin()
            segment.converges, segment.op = converges, op
        built = insertion(op, self._may_overwrite(op, dying)) if op.name in INSERTIONS else definition.build(op)
        for phase in built if isinstance(built, tuple) else (built,):
            if isinstance(phase, Wait):
                segment = self._begin()
                segment.wait, segment.op = phase, op
            elif phase is not None:
                self._emit(
                    self._marks.around(op, _pure_action(op, phase)) if definition.is_pure else _action(op, phase)
                )
        width = max((math.prod(x.type.shape) for x in op.results or op.operands if not x.type.is_address), default=1)
        self.segments[-1].fixed_work += definition.work
        self.segments[-1].lane_work += definition.lane_work * (1 if op.name in INSERTIONS else width)

    def _may_overwrite(self, op: ParsedOp, dying: list[Value]) -> bool:
        """Whether an insertion may reuse its vector, so that a chain of them copies a large one only once."""
        vector = op.operands[INSERTIONS[op.name]]
        is_private = vector in self._fresh and all(x is op or x.name in EXTRACTIONS for x in vector.users)
        self._fresh.add(op.results[0])
        return is_private and vector in dying

    def _if(self, op: ParsedOp) -> None:
        branch = self.segments[-1]
        branch.condition = op.operands[0]
        self._begin()
        self._block(op.blocks[0], op.results)
        end_of_then = self.segments[-1]
        branch.otherwise = self._begin(falls_through=False)
        if len(op.blocks) > 1:
            self._block(op.blocks[1], op.results)
            self._begin()
        end_of_then.following = self.segments[-1]

    def _for(self, op: ParsedOp) -> None:
        lower, upper, step, *initial = op.operands
        counter, *carried = op.blocks[0].arguments
        goes_on, entry = Value(parse_type("i1")), self.segments[-1]
        as_compared = unsigned if op.attribute("unsignedCmp") else lambda value: value
        self._emit(_move([counter, *carried], [lower, *initial]))
        header = self._begin()
        header.condition = goes_on
        self._begin()
        self._block(op.blocks[0], carried)
        synchronises = any(segment.wait for segment in self.segments[header.number :])
        enclosing = list(itertools.takewhile(lambda outer: outer.name == "scf.for", reversed(self._nest[:-1])))

        def enter(strand: Strand, registers: Registers) -> None:
            first, limit = as_compared(registers[lower]), as_compared(registers[upper])
            registers[goes_on] = first < limit
            if (stuck := as_compared(registers[step]) <= 0).any():
                strand.op = op
                strand.check(
                    "deadlock", stuck & registers[goes_on], "is in an endless loop: its step is {}", registers[step]
                )
            strand.enter_loop(op, np.ceil((limit - first.astype(float)) / registers[step]), synchronises)

        def repeat(strand: Strand, registers: Registers) -> None:
            registers[counter] = value = registers[counter] + registers[step]
            registers[goes_on] = as_compared(value) < as_compared(registers[upper])
            strand.repeat_loop(op, enclosing)

        entry.actions.append(enter)
        self._emit(repeat)
        self.segments[-1].fixed_work += 4
        self.segments[-1].following = header
        header.otherwise = self._begin(falls_through=False)
        self._emit(_move(op.results, carried))
        self._emit(_free([counter, *carried, goes_on]))

    def _while(self, op: ParsedOp) -> None:
        before, after = op.blocks
        goes_on = Value(parse_type("i1"))
        self._emit(_move(before.arguments, op.operands))
        self._emit(lambda strand, registers: strand.enter_while(op))
        header = self._begin()
        self._block(before, [goes_on, *after.arguments])
        branch = self.segments[-1]
        branch.condition = goes_on
        self._begin()
        previous = [Value(argument.type) for argument in before.arguments]
        self._emit(_move(previous, before.arguments))
        self._block(after, before.arguments)
        changes_memory = any(x.name in DEFINITIONS and DEFINITIONS[x.name].writes is not None for x in op.walk())
        if not changes_memory and not any(segment.wait for segment in self.segments[header.number :]):
            self._emit(_check_progress(op, previous, before.arguments))
        self._emit(lambda strand, registers: strand.repeat_while(op))
        self._emit(_free(previous))
        self.segments[-1].fixed_work += 4
        self.segments[-1].following = header
        branch.otherwise = self._begin(falls_through=False)
        self._emit(_move(op.results, after.arguments))
        self._emit(_free([*before.arguments, *after.arguments, goes_on]))


def _move(targets: Sequence[Value], sources: Sequence[Value]) -> Action:
    return lambda strand, registers: registers.update(zip(targets, [registers[x] for x in sources], strict=True))


def _free(values: Sequence[Value]) -> Action:
    def action(strand: Strand, registers: Registers) -> None:
        for value in values:
            registers.pop(value, None)

    return action


def _check_progress(loop: ParsedOp, before: Sequence[Value], after: Sequence[Value]) -> Action:
    """A loop that neither writes nor waits is endless once a trip leaves its values as they were."""

    def action(strand: Strand, registers: Registers) -> None:
        for old, new in ((registers[x], registers[y]) for x, y in zip(before, after, strict=True)):
            if old is not new and (
                not isinstance(old, np.ndarray)
                or ((to_bytes(old) != to_bytes(new)).any(axis=2) & strand.lanes.mask).any()
            ):
                return
        strand.op = loop
        strand.check("deadlock", strand.lanes.mask, "is in an endless loop")

    return action


def _settle(op: ParsedOp, operand: Value) -> Action:
    def action(strand: Strand, registers: Registers) -> None:
        if isinstance(registers[operand], InFlight):
            strand.op = op
            registers[operand] = settle(strand, registers[operand])

    return action


def _pure_action(op: ParsedOp, function: Callable[..., Any]) -> Action:
    """Most actions are these, so the common shapes avoid building argument lists."""
    match op.operands, op.results:
        case [only], [result]:

            def action(strand: Strand, registers: Registers) -> None:
                registers[result] = function(registers[only])

        case [left, right], [result]:

            def action(strand: Strand, registers: Registers) -> None:
                registers[result] = function(registers[left], registers[right])

        case _:
            return _action(op, lambda strand, *operands: function(*operands))
    return action


def _action(op: ParsedOp, function: Callable[..., Any]) -> Action:
    operands, results = op.operands, op.results

    def action(strand: Strand, registers: Registers) -> None:
        strand.op = op
        outcome = function(strand, *[registers[x] for x in operands])
        if len(results) == 1:
            registers[results[0]] = outcome
        elif results:
            registers.update(zip(results, outcome, strict=True))

    return action
