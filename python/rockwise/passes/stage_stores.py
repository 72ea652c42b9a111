"""Stores accumulators through LDS and TMA."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from mlir import ir

from rockwise.ir.control import elected, thread_id, unrolled, wave_id, when
from rockwise.ir.dialect import RockOp, rock
from rockwise.ir.effects import accesses, own_accesses
from rockwise.ir.facts import Agreement, agreement_on
from rockwise.ir.indices import as_index
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.structure import ancestors, at_end, before, body_of, defining_op, is_inside, walk
from rockwise.ir.types import GLOBAL, LDS, REGISTERS, bytes_of, space_of
from rockwise.ir.views import RegisterTile, View, allocate, is_register_tile, read_registers, transform, write_registers
from rockwise.layout import expr
from rockwise.layout.analysis import coordinates_of
from rockwise.layout.builders import TopDownBuilder
from rockwise.layout.distribution import Distribution
from rockwise.layout.maps import locate
from rockwise.layout.tiles import (
    ATOM_LINES,
    CHUNK_BYTES,
    SWIZZLE_WIDTHS,
    broadcast,
    row_major,
    selected,
    spread,
    swizzled,
)
from rockwise.layout.tiles import window as tile_window
from rockwise.layout.transforms import Embed
from rockwise.passes.assign_lds import free_lds_bytes
from rockwise.passes.base import KernelPass
from rockwise.passes.tma import MAX_BOX, Window, find_window
from rockwise.targets.archs import CACHE_LINE_BYTES, SECTOR_BYTES

_MANY_LINES = 4


@dataclass(frozen=True)
class StageStores(KernelPass):
    """Sends stores whose threads hold short runs, as matrix cores leave them, through spare LDS.

    Each wave works on its own: it writes a rectangle of its registers to a buffer, starts a TMA copy, and goes on.
    So no wave waits for another, and the copies overlap the next tile. Where TMA cannot address the array, the wave
    reads the rectangle back line by line, so that its lanes store neighbours.
    """

    flag = "rock-stage-stores"

    def run(self, kernel: KernelFunction) -> None:
        if not kernel.arch.has_tma or kernel.threads % kernel.arch.wave_size:
            return
        stores = [RockOp(op) for op in walk(kernel.op, "rock.blockwise_store_tile") if _is_slow(RockOp(op), kernel)]
        for position, store in enumerate(stores):
            budget, dest = free_lds_bytes(kernel) // (len(stores) - position), View.of(store.dest)
            window = _window_for(store, kernel)
            axis = window.inner_axis if window else dest.fastest_axis()
            distribution = RegisterTile.of(store.source).distribution
            if pieces := _plan_pieces(distribution, dest, axis, window is not None, budget, kernel):
                with before(store.operation):
                    _store_in_pieces(store, window, pieces, kernel)
                if window:
                    around = ancestors(store.operation)
                    role = next(op for op in around if "rock.roles" in op.attributes or op == kernel.op)
                    with at_end(role), when(elected()):
                        rock.async_wait(kind="store")  # LDS must outlive the copies.
                store.operation.erase()


def _is_slow(store: RockOp, kernel: KernelFunction) -> bool:
    if not is_register_tile(store.source) or space_of(store.dest.type) != GLOBAL or store.method != "set":
        return False
    return is_scattered(View.of(store.dest), RegisterTile.of(store.source).distribution, kernel)


def is_scattered(view: View, distribution: Distribution, kernel: KernelFunction) -> bool:
    """Whether a wave's access would touch runs of less than a sector or two."""
    width = view.under(distribution.stack).vector_width(1)
    if len(view.shape) != 2 or width * view.dtype.bytes >= CHUNK_BYTES or not distribution.owners.table.valid.all():
        return False
    lines = distribution.table.coordinates[1 - view.fastest_axis()][: kernel.arch.wave_size, 0]
    return len(set(lines.tolist())) >= _MANY_LINES and not _is_in_the_best_order(view, distribution, kernel)


def _is_in_the_best_order(view: View, distribution: Distribution, kernel: KernelFunction) -> bool:
    """Whether a wave lies along one axis, and either that has a stride of 1 or no run is known to fill a sector.

    A view need not list the stride of 1 last, beside run-time ones.
    """
    (*upper, bottom), tile = view.stack, coordinates_of(view.stack)
    lanes = [axis[: kernel.arch.wave_size, 0] for axis in distribution.table.coordinates]
    moving = [index for index, places in zip(tile, lanes, strict=True) if (places != places[0]).any()]
    if len(moving) != 1 or not isinstance(base := bottom.transforms[0], Embed):
        return False
    places = dict(zip((dim.name for dim in bottom.upper), locate(tuple(upper), tile).coordinates, strict=True))
    contiguous = [places[name] for name, stride in zip(base.upper, base.parameters, strict=True) if stride == 1]
    has_short_runs = all(expr.bounds(x)[1] * view.dtype.bytes < SECTOR_BYTES for x in contiguous)
    return has_short_runs or set(expr.variables(*moving)) <= set(expr.variables(*contiguous))


def _window_for(store: RockOp, kernel: KernelFunction) -> Window | None:
    dest = View.of(store.dest)
    if (window := find_window(dest, kernel)) is None:
        return None
    if any(expr.bounds(start)[0] < 0 for start in window.origin):  # Only a load may start outside the array.
        return None
    # TMA stores land in any order, and late. So nothing else may touch the array, and no loop may store twice.
    origin = [unknown.name for unknown in expr.variables(*window.origin)]
    loops = [op for op in ancestors(store.operation) if op.name in ("scf.for", "affine.for", "rock.pipelined_loop")]
    moves = all(any(_depends_on(value, body_of(loop).arguments[0], loop) for value in origin) for loop in loops)
    is_alone = [x.op for x in accesses(kernel.op) if x.buffer == dest.buffer] == [store.operation]
    return window if moves and is_alone and all(agreement_on(value) >= Agreement.BLOCK for value in origin) else None


def _depends_on(value: ir.Value, counter: ir.Value, loop: ir.Operation) -> bool:
    """Not through memory, which may name one place for several trips."""
    seen, pending = set(), [value]
    while pending:
        if (value := pending.pop()) not in seen and is_inside(value, loop):
            seen.add(value)
            pending += [] if (op := defining_op(value)) is None else op.operands
    return counter in seen and not any(own_accesses(op) for op in filter(None, map(defining_op, seen)))


@dataclass(frozen=True)
class _Pieces:
    """A wave's registers, in `count` runs that each make a rectangle of `shape`, and take turns in `buffers`."""

    order: list[int]  # Of the registers.
    distribution: Distribution  # In that order.
    count: int
    shape: tuple[int, int]
    inner_axis: int
    buffers: int


def _orders(distribution: Distribution, inner_axis: int, element_bytes: int, wave_size: int) -> Iterator[list[int]]:
    """Matrix cores leave their registers in rectangles. Plain multiply-adds leave them in rows, which must be cut."""
    yield list(range(distribution.registers))
    places = [axis[:wave_size] for axis in distribution.table.coordinates]
    sides = [int((held - held[0] == np.arange(len(held))).sum()) for held in map(np.unique, places)]
    if sides[inner_axis] * element_bytes >= CACHE_LINE_BYTES:
        sides[inner_axis] = CACHE_LINE_BYTES // element_bytes
        yield np.lexsort([axis[0] // side for axis, side in zip(places, sides, strict=True)][::-1]).tolist()


def _plan_pieces(
    given: Distribution, dest: View, inner_axis: int, has_window: bool, budget: int, kernel: KernelFunction
) -> _Pieces | None:
    wave_size, element_bytes = kernel.arch.wave_size, dest.dtype.bytes
    counts = [x for x in range(1, given.registers + 1) if given.registers % x == 0]
    for order, count in itertools.product(_orders(given, inner_axis, element_bytes, wave_size), counts):
        if (distribution := given if order == sorted(order) else given.picked(order)) is None:
            continue
        length = distribution.registers // count
        pieces = [c.reshape(-1, wave_size, count, length) for c in distribution.table.coordinates]
        relative = [c - c[:, :1, :, :1] for c in pieces]
        rows, columns = shape = tuple(int(c.max()) + 1 for c in relative)
        is_rectangle = rows * columns == wave_size * length and all(
            np.array_equal(inside, c % size) for inside, c, size in zip(relative, pieces, shape, strict=True)
        )
        lines = shape[1 - inner_axis]
        is_box = shape[inner_axis] * element_bytes in SWIZZLE_WIDTHS and (lines % ATOM_LINES == 0 or not has_window)
        room = budget // (kernel.threads * length * element_bytes)
        if is_rectangle and is_box and lines <= MAX_BOX and room:
            buffers = max(x for x in range(1, min(room, count) + 1) if count % x == 0)
            return _Pieces(order, distribution, count, (rows, columns), inner_axis, buffers)
    return None


def _store_in_pieces(store: RockOp, window: Window | None, pieces: _Pieces, kernel: KernelFunction) -> None:
    tile, wave_size, element = RegisterTile.of(store.source), kernel.arch.wave_size, store.source.type.element_type
    distribution, length, registers = pieces.distribution, len(pieces.order) // pieces.count, tile.registers
    if distribution != tile.distribution:
        ordered = read_registers(registers).pick(pieces.order)
        write_registers(ordered, registers := allocate(ordered.length, element, REGISTERS))
    width, lines = pieces.shape[pieces.inner_axis], pieces.shape[1 - pieces.inner_axis]
    line_bytes, buffers = width * bytes_of(element), pieces.buffers if window else 1
    slots = [kernel.threads // wave_size, buffers, width * lines]
    buffer = allocate(math.prod(slots), element, LDS, synchronized=True)
    layout = swizzled(pieces.shape, pieces.inner_axis, bytes_of(element), line_bytes)
    by_piece = TopDownBuilder(thread=kernel.threads, piece=pieces.count, element=length)
    into_rectangle = by_piece.unmerge("register", "piece", "element").build("thread", "register")
    into_rectangle += distribution.stack + broadcast(pieces.shape, distribution.shape)
    with unrolled(pieces.count) as counter:
        wave, piece = as_index(wave_id()), as_index(counter)
        slot = selected(slots, [wave, piece % buffers]) + row_major(slots)
        corner = locate(distribution.stack, [wave * wave_size, piece * length]).coordinates
        if window:
            with when(elected()):
                rock.async_wait(kind="store", pending=buffers - 1)
        rock.lds_barrier(scope="wave")
        mine = transform(registers, selected([pieces.count, length], [piece]) + row_major([pieces.count, length]))
        rock.threadwise_write_all(mine, transform(buffer, into_rectangle + layout + slot), [thread_id(), piece])
        if window:
            rock.async_fence()
        rock.lds_barrier(scope="wave")
        if window:
            with when(elected()):
                tensor_map, (offset,) = (
                    window.tensor_map(kernel, width, lines, line_bytes),
                    locate(slot, [0]).coordinates,
                )
                rock.tma_store(tensor_map, buffer, offset, window.coordinates(kernel, corner))
                rock.async_commit(kind="store")
        else:
            dest = transform(store.dest, tile_window(distribution.shape, corner, pieces.shape))
            _copy_by_lines(transform(buffer, layout + slot), dest, pieces, wave_size, store.cache)


def _copy_by_lines(source: ir.Value, dest: ir.Value, pieces: _Pieces, wave_size: int, cache: str) -> None:
    length = math.prod(pieces.shape) // wave_size
    width = math.gcd(View.of(dest).vector_width(pieces.inner_axis), length)
    by_lane, lane = spread(pieces.shape, wave_size, width, pieces.inner_axis), thread_id() % wave_size
    registers = allocate(length, source.type.element_type, REGISTERS)
    rock.threadwise_read_into(transform(source, by_lane), registers, [lane])
    rock.threadwise_write_all(registers, transform(dest, by_lane), [lane], cache=cache)
