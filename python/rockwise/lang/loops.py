"""Grids, loops and branches that run in the kernel.

Each loop is a Python `for` whose body is traced once. A plain `for` over a `range` unrolls instead.
"""

from __future__ import annotations

import contextlib
import dis
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from types import FrameType
from typing import Any, Generic, TypeVar

from rockwise.errors import ArgumentError
from rockwise.ir import control
from rockwise.ir.attributes import set_attributes
from rockwise.ir.description import host_formula
from rockwise.ir.dialect import rock
from rockwise.ir.indices import as_number
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number
from rockwise.ir.structure import insertion_op
from rockwise.ir.types import index_type, integer_type
from rockwise.lang.locations import here, kernel_frame, located
from rockwise.lang.views import as_size
from rockwise.layout.expr import ceil_div

_T = TypeVar("_T")
_open_loops: ContextVar[list[_Loop[Any]]] = ContextVar("rockwise.open_loops")


class _Loop(Generic[_T]):
    """Runs the body of a `for` once, inside a scope."""

    def __init__(self, scope: AbstractContextManager[_T]) -> None:
        self._scope, self._stack, self._state = scope, contextlib.ExitStack(), "new"

    def __iter__(self) -> _Loop[_T]:
        return self

    def __next__(self) -> _T:
        frame = kernel_frame()
        if self._state == "new":
            self._state, self._before = "open", dict(frame.f_locals)
            self._stack.enter_context(here())
            value = self._stack.enter_context(self._scope)
            _open_loops.get().append(self)
            return value
        if self._state != "open" or _open_loops.get()[-1] is not self:
            raise ArgumentError(_LEFT_EARLY if self._state == "open" else "a kernel's loop can be run only once")
        self.close()
        for name in _carried_names(frame):
            if name in self._before and frame.f_locals.get(name) is not self._before[name]:
                raise ArgumentError(
                    f"this loop reads '{name}' and then binds it anew, which its next trip would not see; "
                    f"update a tile in place, by `{name} += ...` or `{name}.assign(...)`"
                )
        raise StopIteration

    def close(self) -> None:
        self._state = "closed"
        _open_loops.get().pop()
        self._stack.close()


_LEFT_EARLY = "a kernel cannot leave a loop by break or return, because the loop's body is traced only once"


def _carried_names(frame: FrameType) -> set[str]:
    """The variables that the `for` loop at which `frame` stands reads before it writes them."""
    code = list(dis.get_instructions(frame.f_code))
    head = next(each for each in reversed(code) if each.offset <= frame.f_lasti)
    first_use: dict[str, bool] = {}
    for each in code if head.opname == "FOR_ITER" else ():
        if head.offset < each.offset < head.argval and ("_FAST" in each.opname or "_DEREF" in each.opname):
            names = each.argval if isinstance(each.argval, tuple) else (each.argval,)
            verbs = [word for word in each.opname.split("_") if word in ("LOAD", "STORE", "DELETE")]
            for name, verb in zip(names, verbs, strict=False):
                first_use.setdefault(name, verb == "LOAD")
    return {name for name, is_read in first_use.items() if is_read}


@contextlib.contextmanager
def closing_loops() -> Iterator[None]:
    """MLIR's insertion points nest, so loops that an error or a `break` left open must be closed in order."""
    loops: list[_Loop[Any]] = []
    token = _open_loops.set(loops)
    try:
        yield
        if loops:
            raise ArgumentError(_LEFT_EARLY)
    finally:
        while loops:
            loops[-1].close()
        _open_loops.reset(token)


@located
def loop(start: Any, stop: Any = None, step: Any = 1) -> Iterator[Number]:
    """Like `range`, with run-time bounds and a positive step."""
    start, stop = (0, start) if stop is None else (start, stop)
    if isinstance(step, int) and step < 1:
        raise ArgumentError(f"a loop needs a positive step, not {step}")
    return _Loop(control.loop(*map(as_size, (start, stop, step))))


@located
def pipelined(count: Any) -> Iterator[Number]:
    """Steps from 0 up to `count`. What the body loads by `prefetch` is fetched ahead of its step."""

    @contextlib.contextmanager
    def scope() -> Iterator[Number]:
        op = rock.pipelined_loop(as_size(count)).operation
        with control.filling(control.new_block(op, [index_type()]), "gpu.yield") as (step,):
            yield step

    return _Loop(scope())


@contextlib.contextmanager
def when(condition: Number) -> Iterator[None]:
    """`with when(row < m):` runs its body only where a run-time condition holds."""
    if not (isinstance(condition, Number) and condition.type == integer_type(1)):
        raise ArgumentError(
            f"when takes a run-time comparison of scalars, not {condition!r}; use `if` for a Python one"
        )
    frame = kernel_frame()
    before = dict(frame.f_locals)
    with here(), control.when(condition), closing_loops():
        yield
    for name, value in before.items():
        if isinstance(value, int | float) and frame.f_locals.get(name) != value:
            raise ArgumentError(
                f"'{name}' is a Python number, so it cannot change only where a run-time condition holds"
            )


@located
def grid(*counts: Any) -> Any:
    """Launches a block, or a cluster, for each point of a grid, and gives its coordinates. The last runs fastest."""
    counts, cluster = tuple(map(as_size, counts)), KernelFunction.current().cluster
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
        first = control.block_id() // cluster
        if kernel.arch.has_tma if persistent is None else persistent:
            multiprocessors = Number(kernel.argument(index_type(), value="multiprocessors", min=1))
            _set_grid((multiprocessors * kernel.occupancy // cluster).maximum(1).minimum(count) * cluster)
            with control.loop(first, count, control.grid_size() // cluster) as number:
                yield origin_of(number)
        else:
            _set_grid(count * cluster)
            yield origin_of(first)

    return _Loop(scope())


def _set_grid(blocks: Any) -> None:
    kernel = KernelFunction.current()
    if "rock.grid" in kernel.op.attributes or insertion_op() != kernel.op:
        raise ArgumentError("a kernel sets its grid once, outside any loop or branch")
    if (formula := host_formula(as_number(blocks).value)) is None:
        raise ArgumentError("a grid may depend only on the sizes of arrays, by +, *, // and min or max")
    set_attributes(kernel.op, {"rock.grid": (formula, "1", "1")})


def _digits(number: Number, sizes: Sequence[Any]) -> list[Number]:
    digits = []
    for size in reversed(sizes[1:]):
        digits.append(number.remainder_unsigned(size))
        number = number.divide_unsigned(size)
    return [as_number(0) if isinstance(sizes[0], int) and sizes[0] == 1 else number, *reversed(digits)]
