"""Finds Python that would mean something else in a loop or branch whose body is traced exactly once."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import inspect
import itertools
import linecache
import numbers
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from rockwise.base.errors import ArgumentError
from rockwise.lang.locations import is_user_code
from rockwise.python_state import Root, Snapshot, mentions_in

_UPDATE_IN_PLACE = "make a tile before it, and update that in place, by `+=` or `assign`"
_NO_FALL_THROUGH = ("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_", "RAISE_", "RERAISE")


class Variables:
    """What a frame's variables are bound to as a loop or branch begins."""

    def __init__(self, frame: FrameType) -> None:
        self._frame, self._before = frame, dict(frame.f_locals)
        globals_ = {x: frame.f_globals[x] for x in mentions_in(frame.f_code).globals & frame.f_globals.keys()}
        self._globals = globals_ if is_user_code(frame) else {}
        self._start, self._stack = frame.f_lasti, contextlib.ExitStack()
        if is_user_code(frame):
            roots = self._globals | self._before
            self._state = Snapshot([Root(value, name, name) for name, value in roots.items()], code=frame.f_code)
            self._changed = self._stack.enter_context(self._state.watching(list(roots.values())))

    def check_next_trip(self) -> None:
        """For a frame that is back at the head of its `for`."""
        code, position = _code_at(self._frame)
        head = code[position]
        body = [x for x in code[position + 1 :] if head.opname == "FOR_ITER" and x.offset < head.argval]
        carried = [name for name in self._rebound() if next((v for x in body if (v := _verb(x, name))), "") == "LOAD"]
        if carried:
            raise ArgumentError(
                f"this loop binds '{carried[0]}' anew, which its next trip would not see; {_UPDATE_IN_PLACE}"
            )

    def check_afterwards(self, scope: str) -> None:
        """For a frame that is leaving the loop or branch."""
        if not is_user_code(self._frame):
            return
        code, position = _code_at(self._frame)
        start = code[position].argval if code[position].opname == "FOR_ITER" else code[position].offset
        changed = [name for name in self._rebound() if _is_read_from(code, start, name)]
        if changed:
            raise ArgumentError(
                f"this {scope} binds '{changed[0]}' anew, which later code would see even where the {scope} does "
                f"not run; choose with where, or {_UPDATE_IN_PLACE}"
            )
        rebound = (name for name, old in self._globals.items() if not _is_same(self._frame.f_globals.get(name), old))
        self._stack.close()
        advances = any(x.argval == "next" for x in code if self._start < x.offset < start)
        if name := next(itertools.chain(self._changed, rebound, self._state.iterators * advances), None):
            raise ArgumentError(
                f"this {scope} binds '{name}' anew or changes it. That happens once, when the kernel is compiled, "
                f"however often the {scope} runs; compute it from the loop's counter, or {_UPDATE_IN_PLACE}"
            )

    def _rebound(self) -> list[str]:
        now = self._frame.f_locals
        return [name for name, old in self._before.items() if not _is_same(now.get(name, old), old)]


def variables_around(frame: FrameType) -> list[Variables]:
    """A generator that opens a loop or branch hands the body to its caller."""
    found = [Variables(frame)]
    while frame.f_back and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
        while frame.f_back and frame.f_code.co_filename == contextlib.__file__:
            frame = frame.f_back
        found += [Variables(frame)] if is_user_code(frame) else []
    return found


def check_driven_by_for(frame: FrameType) -> None:
    """`list(loop(n))` would close the loop before its body is traced."""
    code, position = _code_at(frame)
    if is_user_code(frame) and code[position].opname not in ("FOR_ITER", "SEND"):
        raise ArgumentError("a kernel's loop must be run by a `for` statement, and one loop by each")


def _is_same(new: Any, old: Any) -> bool:
    return new is old or (isinstance(old, numbers.Real) and type(new) is type(old) and new == old)


@functools.lru_cache(maxsize=64)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _code_at(frame: FrameType) -> tuple[list[dis.Instruction], int]:
    code = _instructions(frame.f_code)
    position = max(number for number, each in enumerate(code) if each.offset <= frame.f_lasti)
    while code[position].opname == "EXTENDED_ARG":
        position += 1
    return code, position


def _verb(instruction: dis.Instruction, name: str) -> str | None:
    """What an instruction first does to a variable: LOAD, STORE or DELETE. Some instructions name two."""
    words = instruction.opname.split("_")
    if not {"FAST", "DEREF", "CLOSURE"} & set(words) or "CLEAR" in words:
        return None
    names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
    verbs = [word for word in words if word in ("LOAD", "STORE", "DELETE")]
    return next((verb for each, verb in zip(names, verbs, strict=False) if each == name), None)


def _is_read_from(code: list[dis.Instruction], offset: int, name: str) -> bool:
    """Whether some path from `offset` reads the variable before it writes it."""
    position_of = {each.offset: position for position, each in enumerate(code)}
    pending, seen = [position_of[offset]], set[int]()
    while pending:
        if (position := pending.pop()) in seen or position == len(code):
            continue
        seen.add(position)
        if (verb := _verb(instruction := code[position], name)) == "LOAD":
            return True
        if verb is None:
            pending += [position_of[instruction.argval]] if instruction.opcode in dis.hasjrel else []
            pending += [] if instruction.opname.startswith(_NO_FALL_THROUGH) else [position + 1]
    return False


def check_no_jump_out(frame: FrameType) -> None:
    """For a frame that is entering a `with`. Its `__exit__` cannot tell a `return` from the end of the body."""
    if is_user_code(frame):
        source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
        if jump := _jumps_out_of_withs(source).get(frame.f_lineno):
            raise ArgumentError(
                f"`{type(jump).__name__.lower()}` on line {jump.lineno} would skip the code after this branch "
                "whatever the condition; put that code under the opposite condition"
            )


@functools.lru_cache(maxsize=16)
def _jumps_out_of_withs(source: str) -> dict[int, ast.stmt]:
    """By each line of the head of the `with`."""
    try:
        withs = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.With)]
    except SyntaxError:  # The file has changed since it was imported.
        return {}
    heads = ((node, range(node.lineno, max(node.body[0].lineno, node.lineno + 1))) for node in withs)
    return {line: jump for node, lines in heads for jump in _jumps(node, in_loop=False) for line in lines}


def _jumps(node: ast.AST, in_loop: bool) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return) or (isinstance(child, ast.Break | ast.Continue) and not in_loop):
            yield child
        elif not isinstance(child, ast.FunctionDef | ast.expr):
            yield from _jumps(child, in_loop or isinstance(child, ast.For | ast.While))
