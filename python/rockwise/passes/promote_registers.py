"""Turns register buffers into SSA values."""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from mlir import ir
from mlir.dialects import memref, scf

from rockwise.ir.facts import constant_of
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number, build, concatenate
from rockwise.ir.structure import ancestors, at_start, before, blocks_of, children, fail, users, walk
from rockwise.ir.types import REGISTERS, length_of, space_of, vector_type
from rockwise.passes.base import KernelPass, replace


@dataclass(frozen=True)
class PromoteRegisters(KernelPass):
    """Replaces register buffers by values, which loops carry and branches yield.

    A buffer is carried in the pieces in which it is stored, so an accumulator goes from one matrix instruction to
    the next with no move between. One that is indexed at run time stays in private memory.
    """

    flag = "rock-promote-registers"

    def run(self, kernel: KernelFunction) -> None:
        allocs = [op for op in walk(kernel.op, "rock.alloc") if space_of(op.results[0].type) == REGISTERS]
        promoted = [alloc for alloc in allocs if _can_promote(alloc)]
        if promoted:
            _Promoter(promoted).visit(kernel.body, {})
        for alloc in allocs:
            buffer = alloc.results[0]
            with at_start(kernel.op):
                in_memory = Number(memref.alloca(buffer.type, [], [])) if users(buffer) else None
            replace(alloc, in_memory)


class _Element(NamedTuple):
    vector: ir.Value
    position: int


class _Piece(NamedTuple):
    buffer: ir.Value
    start: int
    length: int

    @property
    def type(self) -> ir.Type:
        return vector_type(self.length, self.buffer.type.element_type)


_State: TypeAlias = dict[ir.Value, list[_Element | None]]  # What each buffer holds; None where nothing was stored.


def _piece_of(access: ir.Operation) -> _Piece | None:
    """None unless it is a vector load or store at a constant offset."""
    if access.name not in ("vector.load", "vector.store"):
        return None
    *stored, buffer, offset = access.operands
    type_, start = (stored or access.results)[0].type, constant_of(offset)
    if not isinstance(start, int) or type_.rank != 1:
        return None
    if not 0 <= start <= length_of(buffer.type) - length_of(type_):
        fail(access, f"touches {length_of(type_)} registers from {start}, in a buffer of {length_of(buffer.type)}")
    return _Piece(buffer, start, length_of(type_))


def _ops_between(access: ir.Operation, alloc: ir.Operation) -> list[ir.Operation]:
    holder = alloc.parent.operation
    return list(itertools.takewhile(lambda op: op != holder, itertools.islice(ancestors(access), 1, None)))


def _can_promote(alloc: ir.Operation) -> bool:
    return all(
        _piece_of(user) and all(op.name in ("scf.for", "scf.if") for op in _ops_between(user, alloc))
        for user in users(alloc.results[0])
    )


class _Promoter:
    def __init__(self, allocs: list[ir.Operation]) -> None:
        self.buffers = {alloc.results[0] for alloc in allocs}
        self.stored_in: dict[ir.Operation, list[_Piece]] = defaultdict(list)  # For each loop and branch.
        for alloc in allocs:
            for user in users(alloc.results[0]):
                if user.name == "vector.store" and (piece := _piece_of(user)):
                    for op in _ops_between(user, alloc):
                        self.stored_in[op].append(piece)

    def visit(self, block: ir.Block, state: _State) -> None:
        for op in children(block):
            name = op.name
            if name == "rock.alloc" and op.results[0] in self.buffers:
                state[op.results[0]] = [None] * length_of(op.results[0].type)
            elif name == "vector.load" and op.operands[0] in state and (piece := _piece_of(op)):
                if None in state[piece.buffer][piece.start : piece.start + piece.length]:
                    fail(op, "reads registers that nothing has written")
                with before(op):
                    value = _gather(state, piece)
                replace(op, value)
            elif name == "vector.store" and op.operands[1] in state and (piece := _piece_of(op)):
                _assign(state, piece, op.operands[0])
                op.erase()
            elif op in self.stored_in:
                self._thread_through(op, _disjoint(self.stored_in.pop(op)), state)
            else:
                for inner in blocks_of(op):
                    self.visit(inner, state)

    def _thread_through(self, op: ir.Operation, pieces: list[_Piece], state: _State) -> None:
        """Rebuilds a loop or a branch with a further result for each piece."""
        is_loop, old_count = op.name == "scf.for", len(op.results)
        with before(op):
            initial = [_gather(state, piece).value for piece in pieces] if is_loop else []
            types = [result.type for result in op.results] + [piece.type for piece in pieces]
            attributes = {item.name: item.attr for item in (op.attributes[i] for i in range(len(op.attributes)))}
            new = ir.Operation.create(op.name, types, [*op.operands, *initial], attributes, regions=len(op.regions))
            new = new.operation
            for old_region, region in zip(op.regions, new.regions, strict=True):
                if len(old_region.blocks):
                    old_region.blocks[0].append_to(region)
                else:
                    with ir.InsertionPoint(region.blocks.append()):
                        scf.yield_([])
        for block in blocks_of(new):
            inner = dict(state)
            for piece in pieces if is_loop else ():
                _assign(inner, piece, block.add_argument(piece.type, op.location))
            self.visit(block, inner)
            terminator = children(block)[-1]
            with before(terminator):
                scf.yield_([*terminator.operands, *(_gather(inner, piece).value for piece in pieces)])
            terminator.erase()
        for old, result in zip(op.results, new.results, strict=False):
            old.replace_all_uses_with(result)
        for piece, result in zip(pieces, list(new.results)[old_count:], strict=True):
            _assign(state, piece, result)
        op.erase()


def _disjoint(stored: list[_Piece]) -> list[_Piece]:
    """What was stored, cut wherever a store begins or ends."""
    pieces = []
    for buffer in dict.fromkeys(piece.buffer for piece in stored):
        spans = {(x.start, x.start + x.length) for x in stored if x.buffer == buffer}
        for start, end in itertools.pairwise(sorted({edge for span in spans for edge in span})):
            if any(low <= start < high for low, high in spans):
                pieces.append(_Piece(buffer, start, end - start))
    return pieces


def _assign(state: _State, piece: _Piece, vector: ir.Value) -> None:
    held = list(state[piece.buffer])  # A copy, since branches share the lists that they do not change.
    held[piece.start : piece.start + piece.length] = [_Element(vector, i) for i in range(piece.length)]
    state[piece.buffer] = held


def _gather(state: _State, piece: _Piece) -> Number:
    held, parts = state[piece.buffer][piece.start : piece.start + piece.length], []
    for vector, group in itertools.groupby(held, lambda element: element is not None and element.vector):
        run = list(group)
        if vector is False:  # Not None, since comparing a value with None raises.
            parts.append(build("ub.poison", piece._replace(length=len(run)).type))
        else:
            parts.append(Number(vector).pick([element.position for element in run if element]))
    return concatenate(parts)
