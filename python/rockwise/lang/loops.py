"""Grids, loops and branches that run in the kernel.

Each loop is a Python `for` whose body is traced once. A plain `for` over a `range` unrolls instead.
"""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, Generic, NoReturn, TypeVar

from rockwise.abi.formulas import MAX_FORMULA_LENGTH
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.ir import control
from rockwise.ir.attributes import set_attributes
from rockwise.ir.description import host_formula
from rockwise.ir.dialect import rock
from rockwise.ir.facts import facts_of
from rockwise.ir.indices import as_number
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number, select
from rockwise.ir.structure import ancestors, insertion_op
from rockwise.ir.types import index_type, integer_type
from rockwise.lang.locations import here, kernel_frame, located, place_of
from rockwise.lang.python_flow import check_driven_by_for, check_no_jump_out, variables_around
from rockwise.lang.views import as_size
from rockwise.layout.expr import ceil_div

MAX_SCOPES = 64
_T = TypeVar("_T")
_open_loops: ContextVar[list[_Loop[Any]]] = ContextVar("rockwise.open_loops")
_unused_branches: ContextVar[list[_Branch]] = ContextVar("rockwise.unused_branches")


class _Loop(Generic[_T]):
    """Runs the body of a `for` once, inside a scope."""

    def __init__(self, scope: AbstractContextManager[_T]) -> None:
        self._scope, self._stack, self._state = scope, contextlib.ExitStack(), "new"

    def __iter__(self) -> _Loop[_T]:
        return self

    def __next__(self) -> _T:
        if self._state == "new":
            check_driven_by_for(sys._getframe(1))
            _check_depth()
            frame = kernel_frame()
            self._state, self._variables, self.place = "open", variables_around(frame), place_of(frame)
            with contextlib.ExitStack() as entered:  # A location that an error left open would abort Python at exit.
                entered.enter_context(here())
                value = entered.enter_context(self._scope)
                self._stack = entered.pop_all()
            _open_loops.get().append(self)
            return value
        if self._state != "open" or _open_loops.get()[-1] is not self:
            raise ArgumentError(_LEFT_EARLY if self._state == "open" else "a kernel's loop can be run only once")
        self.close()
        for variables in self._variables:
            variables.check_next_trip()
            variables.check_afterwards("loop")
        raise StopIteration

    def close(self) -> None:
        self._state = "closed"
        _open_loops.get().pop()
        self._stack.close()


_LEFT_EARLY = "a kernel cannot leave a loop by break or return, because the loop's body is traced only once"


class _Branch:
    """Runs the body of a `with` once, inside a branch."""

    def __init__(self, condition: Number) -> None:
        self._condition, self.place = condition, place_of(kernel_frame())
        _unused_branches.get().append(self)

    def __enter__(self) -> None:
        if self in _unused_branches.get():
            _unused_branches.get().remove(self)
        check_no_jump_out(frame := kernel_frame())
        _check_depth()
        self._variables = variables_around(frame)
        with contextlib.ExitStack() as entered:
            for scope in (here(), control.when(self._condition), closing_loops()):
                entered.enter_context(scope)
            self._stack = entered.pop_all()

    def __exit__(self, *failure: Any) -> None:
        self._stack.__exit__(*failure)
        for variables in self._variables if failure[0] is None else ():
            variables.check_afterwards("branch")

    def __bool__(self) -> NoReturn:
        raise ArgumentError(_NEEDS_WITH)


_NEEDS_WITH = "a branch is written `with when(condition):`"


def _check_depth() -> None:
    if sum(op.name.startswith(("scf.", "rock.")) for op in ancestors(insertion_op())) >= MAX_SCOPES:
        raise UnsupportedError(f"loops and branches nest deeper than the limit of {MAX_SCOPES}")


@contextlib.contextmanager
def closing_loops() -> Iterator[None]:
    """MLIR's insertion points nest, so loops that an error or a `break` left open must be closed in order."""
    loops: list[_Loop[Any]] = []
    unused = _unused_branches.get(None)
    token, outermost = _open_loops.set(loops), _unused_branches.set([]) if unused is None else None
    try:
        yield
        if loops:
            raise ArgumentError((loops[-1].place if outermost else "") + _LEFT_EARLY)
        if outermost and (unused := _unused_branches.get()):
            raise ArgumentError(unused[0].place + _NEEDS_WITH)
    finally:
        while loops:
            loops[-1].close()
        _open_loops.reset(token)
        if outermost:
            _unused_branches.reset(outermost)


@located
def loop(start: Any, stop: Any = None, step: Any = 1) -> Iterator[Number]:
    """Like `range`, with run-time bounds and a positive step. A run-time step that is not positive makes no trips."""
    start, stop, step = map(as_size, (0, start, step) if stop is None else (start, stop, step))
    if isinstance(step, int) and step < 1:
        raise ArgumentError(f"a loop needs a positive step, not {step}")
    if isinstance(step, Number) and facts_of(step.value).low < 1:
        stop, step = select(step > 0, as_number(stop), start), step.maximum(1)
    return _Loop(control.loop(start, stop, step))


@located
def pipelined(count: Any) -> Iterator[Number]:
    """Steps from 0 up to `count`. What the body loads by `prefetch` is fetched ahead of its step."""

    @contextlib.contextmanager
    def scope() -> Iterator[Number]:
        op = rock.pipelined_loop(as_size(count)).operation
        with control.filling(control.new_block(op, [index_type()]), "gpu.yield") as (step,):
            yield step

    return _Loop(scope())


@located
def when(condition: Number) -> AbstractContextManager[None]:
    """`with when(row < m):` runs its body only where a run-time condition holds."""
    if not (isinstance(condition, Number) and condition.type == integer_type(1)):
        raise ArgumentError(
            f"when takes a run-time comparison of scalars, not {condition!r}; use `if` for a Python one, "
            "and where for a tile"
        )
    return _Branch(condition)


@located
def grid(*counts: Any) -> Any:
    """Launches a block, or a cluster, for each point of a grid, and gives its coordinates. The last runs fastest."""
    counts, cluster = tuple(map(as_size, counts)), KernelFunction.current().cluster
    if not counts or any(isinstance(count, int) and count < 0 for count in counts):
        raise ArgumentError(f"a grid takes one or more counts, none of them negative, not {counts}")
    if len(counts) > 1:  # Two negative counts must not make a positive product.
        counts = tuple(x if isinstance(x, int) or x.is_natural else x.maximum(0) for x in counts)
    _set_grid(math.prod(counts) * cluster)
    coordinates = _digits(control.block_id() // cluster, counts)
    return coordinates[0] if len(counts) == 1 else tuple(coordinates)


@located
def cluster_rank() -> Number:
    """This block's number within its cluster."""
    return control.block_id() % KernelFunction.current().cluster


@located
def tiles(
    shape: Sequence[Any], tile: Sequence[int], *, persistent: bool | None = None, group: int = 8
) -> Iterator[tuple[Number, ...]]:
    """Launches blocks to cover `shape` with 2-D tiles, and loops over the origins of this block's tiles.

    Leading axes of `shape` are batches. The blocks of a cluster take tiles below each other. Tiles go column by
    column through bands of `group` clusters' rows, so that blocks that run together share operands in the L2 cache.
    A `persistent` kernel launches only as many blocks as run at once; that is the default where there is TMA.
    """
    if len(tile) != 2 or len(shape) < 2 or not all(isinstance(size, int) and size > 0 for size in (*tile, group)):
        raise ArgumentError(
            f"tiles takes a tile of two positive sizes and a shape of two or more, not {tile} and {shape}"
        )
    kernel = KernelFunction.current()
    *batches, m, n = map(as_size, shape)
    cluster, (height, width) = kernel.cluster, tile
    rows, columns = ceil_div(m, height * cluster), ceil_div(n, width)
    count = math.prod(batches) * rows * columns

    def origin_of(number: Number) -> tuple[Number, ...]:
        *batch, place = _digits(number, [*batches, rows * columns])
        first_row, in_band = place // (group * columns) * group, place % (group * columns)
        band = (rows - first_row).minimum(group).maximum(1)
        row = (first_row + in_band % band) * cluster + control.block_id() % cluster
        return *batch, row * height, in_band // band * width

    @contextlib.contextmanager
    def scope() -> Iterator[tuple[Number, ...]]:
        first = _by_die(control.block_id() // cluster)
        if kernel.arch.has_tma if persistent is None else persistent:
            multiprocessors = Number(kernel.argument(index_type(), value="multiprocessors", min=1))
            _set_grid((multiprocessors * kernel.occupancy // cluster).maximum(1).minimum(count) * cluster)
            with control.loop(first, count, control.grid_size() // cluster) as number:
                yield origin_of(number)
        else:
            _set_grid(count * cluster)
            yield origin_of(first)

    return _Loop(scope())


def _by_die(block: Number) -> Number:
    """Renumbers the blocks so that each die, which gets every nth block, has a run of neighbouring tiles."""
    if (dies := KernelFunction.current().arch.dies) == 1:
        return block
    blocks, die = control.grid_size(), block % dies
    return die * (blocks // dies) + die.minimum(blocks % dies) + block // dies


def _set_grid(blocks: Any) -> None:
    kernel = KernelFunction.current()
    if "rock.grid" in kernel.op.attributes or insertion_op() != kernel.op:
        raise ArgumentError("a kernel sets its grid once, outside any loop or branch")
    if (formula := host_formula(as_number(blocks).value)) is None:
        raise ArgumentError(
            "a grid may depend only on sizes and int parameters, by +, *, // and min or max, "
            f"in a formula of up to {MAX_FORMULA_LENGTH} characters"
        )
    set_attributes(kernel.op, {"rock.grid": (formula, "1", "1")})


def _digits(number: Number, sizes: Sequence[Any]) -> list[Number]:
    digits = []
    for size in reversed(sizes[1:]):
        digits.append(number.remainder_unsigned(size))
        number = number.divide_unsigned(size)
    return [as_number(0) if isinstance(sizes[0], int) and sizes[0] == 1 else number, *reversed(digits)]
