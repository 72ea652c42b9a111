"""Which thread moves which element when a block copies a tile."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from mlir import ir

from rockwise.ir.control import choose, thread_id
from rockwise.ir.dialect import RockOp, rock
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number, constant
from rockwise.ir.types import GLOBAL
from rockwise.ir.views import RegisterTile, View, transform
from rockwise.layout import expr
from rockwise.layout.analysis import invert
from rockwise.layout.distribution import Distribution
from rockwise.layout.tiles import blocked, spread


def masked_load(source: View, offset: Any, valid: Number, type_: ir.Type, padding: float, **options: Any) -> Number:
    """From the view's buffer, in any memory. The options are for global memory."""
    if source.space == GLOBAL:
        return Number(rock.global_load(source.buffer, offset, valid, result=type_, padding=padding, **options).result)
    return choose(
        valid, lambda: Number(rock.in_bounds_load(source.buffer, offset, result=type_).result), constant(padding, type_)
    )


def read_tile(view: ir.Value, tile: RegisterTile, **options: Any) -> None:
    rock.threadwise_read_into(transform(view, tile.distribution.stack), tile.registers, [thread_id()], **options)


def write_tile(tile: RegisterTile, view: ir.Value, **options: Any) -> None:
    rock.threadwise_write_all(tile.registers, transform(view, tile.distribution.owners.stack), [thread_id()], **options)


@dataclass(frozen=True)
class Staging:
    """How registers hold a tile between global memory and LDS. The two sides differ only within each thread."""

    global_side: Distribution
    lds_side: Distribution


def plan_staging(in_global: View, in_lds: View, threads: int) -> Staging:
    shape, axis, lds_axis = in_global.shape, in_global.fastest_axis(), in_lds.fastest_axis()
    share = max(math.prod(shape) // threads, 1)
    width = min(in_global.vector_width(axis), _power_of_two_within(share))
    if axis == lds_axis or len(shape) != 2 or width == 1:
        distribution = Distribution(spread(shape, threads, width, axis))
        return Staging(distribution, distribution)
    # Each thread transposes a small block, so that both sides get vectors. Lanes follow LDS, to spare its banks.
    vector, along = [width, width], [0, 0]
    vector[lds_axis] = min(in_lds.vector_width(lds_axis), _power_of_two_within(share // width))
    along[lds_axis] = math.gcd(shape[lds_axis] // vector[lds_axis], threads)
    along[axis] = min(threads // along[lds_axis], shape[axis] // width)
    orders = (lds_axis, axis), (axis, lds_axis)
    return Staging(*(Distribution(blocked(shape, threads, along, vector, orders[1], order)) for order in orders))


@dataclass(frozen=True)
class AsyncCopy:
    distribution: Distribution
    width: int


def plan_async_copy(load: RockOp, kernel: KernelFunction) -> AsyncCopy | None:
    """None if the arch cannot make this copy to LDS without registers."""
    source, dest, arch = View.of(load.source), View.of(load.dest), kernel.arch
    axis = source.fastest_axis()
    widest = min(source.vector_width(axis), dest.vector_width(axis)) * source.dtype.bytes
    sizes = [size for size in arch.async_copy_bytes + arch.direct_to_lds_bytes if source.dtype.bytes <= size <= widest]
    if not sizes or not pads_with_zero_bits(load):
        return None
    width = max(sizes) // source.dtype.bytes
    if arch.async_copy_bytes:
        return AsyncCopy(Distribution(spread(source.shape, kernel.threads, width, axis)), width)
    # A wave writes one run of LDS. So the threads walk LDS in order, and the swizzle moves to the source addresses.
    flat = next(level for level, layer in enumerate(dest.stack) if len(layer.lower) == 1)
    layout, elements = dest.stack[: flat + 1], math.prod(source.shape)
    is_static = not expr.variables(*(index for layer in layout for index in layer.indices()))
    inverse = invert(layout) if is_static and layout[-1].lower[0].size == elements else None
    if inverse is None or elements % (width * arch.wave_size) or kernel.threads % arch.wave_size:
        return None
    position = expr.variable("position", below=elements)
    if flat + 1 < len(dest.stack):
        rest = View(dest.buffer, dest.stack[flat + 1 :])
        if rest.locate([position]).coordinates[0] - rest.locate([0]).coordinates[0] != position:
            return None
    stack = spread([elements], kernel.threads, width, 0) + inverse
    if min(view.under(stack).vector_width(1) for view in (source, dest)) < width:
        return None
    return AsyncCopy(Distribution(stack), width)


def pads_with_zero_bits(load: RockOp) -> bool:
    return load.padding == 0 and math.copysign(1, load.padding) > 0


def _power_of_two_within(number: int) -> int:
    return 1 << max(number, 1).bit_length() - 1
