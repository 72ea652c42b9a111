"""Finding one's way around a module, and reporting on a place in it."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator
from typing import NoReturn

from mlir import ir

from rockwise.base.errors import CompileError, Diagnostic


def children(block: ir.Block) -> list[ir.Operation]:
    return [op.operation for op in block]


def blocks_of(op: ir.Operation) -> list[ir.Block]:
    if not (count := len(regions := op.regions)):  # Each iterator of the bindings ends in a slow C++ exception.
        return []
    return [block for position in range(count) for block in regions[position]]


def body_of(op: ir.Operation) -> ir.Block:
    return op.regions[0].blocks[0]


def walk(root: ir.Operation, *names: str, inner_first: bool = False) -> list[ir.Operation]:
    """`root` and the ops in it, by default outer before inner; only those with one of `names`, if any are given."""
    found: list[ir.Operation] = []
    failures: list[BaseException] = []

    # The bindings would turn an exception into a RuntimeError. A function could get a KeyboardInterrupt ahead of its
    # `try`, but a generator resumes inside it.
    def visit() -> Generator[ir.WalkResult, ir.Operation, None]:
        advance, wanted = ir.WalkResult.ADVANCE, frozenset(names)
        try:
            while True:
                op = yield advance
                if not wanted or op.name in wanted:
                    found.append(op)
        except GeneratorExit:
            raise
        except BaseException as error:
            failures.append(error)
            yield ir.WalkResult.INTERRUPT

    next(visitor := visit())
    if not failures:
        root.operation.walk(visitor.send, ir.WalkOrder.POST_ORDER if inner_first else ir.WalkOrder.PRE_ORDER)
    visitor.close()
    if failures:
        raise failures.pop()
    return found


def parent_of(op: ir.Operation) -> ir.Operation | None:
    parent = op.parent
    return None if parent is None else parent.operation


def ancestors(op: ir.Operation) -> Iterator[ir.Operation]:
    """The op itself, then the ops around it."""
    current: ir.Operation | None = op.operation
    while current is not None:
        yield current
        current = parent_of(current)


def enclosing(op: ir.Operation, *names: str) -> ir.Operation | None:
    return next((each for each in ancestors(op) if each.name in names), None)


def defining_op(value: ir.Value) -> ir.Operation | None:
    """None for a block argument."""
    owner = value.owner
    return None if isinstance(owner, ir.Block) else owner.operation


def owner_of(value: ir.Value) -> ir.Operation:
    """The op that has `value` as a result, or as an argument of one of its blocks."""
    owner = value.owner
    return (owner.owner if isinstance(owner, ir.Block) else owner).operation


def is_inside(value: ir.Value, op: ir.Operation) -> bool:
    return any(each == op for each in ancestors(owner_of(value)))


def users(value: ir.Value) -> list[ir.Operation]:
    return [use.owner.operation for use in value.uses]


def ops_leading_to(*values: ir.Value) -> set[ir.Operation]:
    """Those that make these values, their operands, and so on. A loop makes its counter."""
    found, pending = set[ir.Operation](), list(values)
    while pending:
        if (op := owner_of(pending.pop())) not in found:
            found.add(op)
            pending += op.operands
    return found


def is_used(value: ir.Value) -> bool:
    return next(iter(value.uses), None) is not None


def insertion_op() -> ir.Operation:
    """The op whose block is being built."""
    return ir.InsertionPoint.current.block.owner.operation


@contextlib.contextmanager
def before(op: ir.Operation) -> Iterator[None]:
    """New ops go ahead of `op`, and take its source location."""
    with ir.InsertionPoint(op), op.location:
        yield


@contextlib.contextmanager
def after(op: ir.Operation) -> Iterator[None]:
    with ir.InsertionPoint.after(op), op.location:
        yield


@contextlib.contextmanager
def at_start(op: ir.Operation) -> Iterator[None]:
    with ir.InsertionPoint.at_block_begin(body_of(op)), op.location:
        yield


@contextlib.contextmanager
def at_end(op: ir.Operation) -> Iterator[None]:
    with ir.InsertionPoint.at_block_terminator(body_of(op)), op.location:
        yield


def inline_block(block: ir.Block) -> None:
    """Moves all but the terminator to the insertion point."""
    point = ir.InsertionPoint.current
    for op in children(block)[:-1]:
        point.insert(op.detach_from_parent())


def rename_symbol(op: ir.Operation, name: str, within: ir.Operation) -> None:
    ir.SymbolTable.replace_all_symbol_uses(ir.StringAttr(op.attributes["sym_name"]).value, name, within)
    op.attributes["sym_name"] = ir.StringAttr.get(name)


def diagnostic(location: ir.Location, message: str) -> Diagnostic:
    while not location.is_a_file():
        if location.is_a_name():
            location = location.child_loc
        elif location.is_a_callsite():
            location = location.callee
        elif location.is_a_fused() and location.locations:
            location = location.locations[0]
        else:
            return Diagnostic(message)
    return Diagnostic(message, location.filename, location.start_line, location.start_col)


def fail(op: ir.Operation, message: str) -> NoReturn:
    raise CompileError(diagnostic(op.location, f"'{op.name}' op {message}"))
