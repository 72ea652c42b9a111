"""Moving tiles between global memory, LDS and registers."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

from rockwise.base import dtypes
from rockwise.base.dtypes import DType, as_dtype
from rockwise.base.errors import ArgumentError
from rockwise.ir import control
from rockwise.ir.description import signature_of
from rockwise.ir.dialect import rock
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number
from rockwise.ir.types import GLOBAL, LDS, index_type, memref_type, scalar_type
from rockwise.ir.views import alignment_of, allocate, transform
from rockwise.lang.index_tiles import given_dtype
from rockwise.lang.indexing import check_store_method, gather_from, held_indices, scatter_to
from rockwise.lang.locations import located
from rockwise.lang.promotion import arithmetic_type, convert, convert_scalar
from rockwise.lang.register_tiles import Tile, as_stored, checked_layout, checked_tile, default_distribution, full
from rockwise.lang.scalars import fitted
from rockwise.lang.views import TakenView, View, checked_axis, padding_of, span_of, static_shape, unpacked
from rockwise.layout import tiles
from rockwise.layout.distribution import Distribution
from rockwise.layout.maps import Stack, TransformMap, lower_shape, upper_shape


def default_layout(shape: Sequence[int], dtype: DType, contiguous_axis: int) -> Stack:
    """Swizzled where it can be, which suits TMA, wgmma and the banks alike."""
    line_bytes = shape[contiguous_axis] * dtype.bytes
    if len(shape) != 2 or line_bytes % tiles.CHUNK_BYTES:
        return tiles.row_major(shape)
    arch = KernelFunction.current().arch
    if arch.has_transposing_read and dtype.bits == 16 and line_bytes % 128 == 0:
        return tiles.for_transposing_reads(shape, contiguous_axis)
    bank_bytes, swizzle_bytes, flips = 4 * arch.banks, tiles.widest_swizzle(line_bytes), 0
    # Across the lines, 16 lanes read neighbours. The next 16 are 8 lines ahead on RDNA, and 4 for an MFMA of f32.
    if arch.vendor == "amd" and arch.wave_size == 32 and dtype.bits == 16:
        flips = 8
    elif bank_bytes == 2 * swizzle_bytes == 256 and dtype is dtypes.f32:
        flips = 4
    return tiles.swizzled(shape, contiguous_axis, dtype.bytes, swizzle_bytes, bank_bytes, flips=flips)


def _with_an_axis(view: Any) -> Any:
    """A 0-d array is moved as a tile of one element."""
    return view.broadcast_to([1]) if isinstance(view, View) and not view._sizes else view


def _tile_shape(view: Any, what: str) -> tuple[int, ...]:
    if not isinstance(view, View):
        raise ArgumentError(f"{what} takes a view, not {view!r}")
    if not (view._sizes and all(isinstance(size, int) for size in view._sizes)):
        raise ArgumentError(f"{what} takes a view of static shape, not {view!r}; cut one out with .tile")
    return view.shape


@located
def shared(shape: Sequence[int], dtype: Any, *, contiguous_axis: int = -1, layout: Stack | None = None) -> View:
    """A new tile in LDS. A `layout` is a stack of transform maps from the tile's coordinates to an offset."""
    shape, dtype = static_shape(shape, "a tile"), given_dtype(dtype)
    layout = layout or default_layout(shape, dtype, checked_axis(contiguous_axis, len(shape)))
    if upper_shape(_checked_layout(layout)) != shape or len(lower_shape(layout)) != 1:
        raise ArgumentError(
            f"the layout goes from {upper_shape(layout)} to {lower_shape(layout)}, not from {shape} to an offset"
        )
    tile = View(transform(allocate(lower_shape(layout)[0], scalar_type(dtype.storage), LDS), layout), dtype)
    tile._is_whole_buffer = True
    return tile


@located
def fill(tile: View, value: float | Number) -> None:
    """Sets every element of a view of static shape."""
    shape = _tile_shape(tile := _with_an_axis(tile), "fill")
    if not isinstance(value, Number | numbers.Real):
        raise ArgumentError(f"fill takes a number, not {value!r}")
    if tile._is_whole_buffer and tile._is_writable:
        buffer = tile._resolved.buffer
        rock.blockwise_fill(
            buffer, convert_scalar(fitted(value, tile.dtype), tile.dtype).cast(buffer.type.element_type)
        )
    else:
        store(full(shape, value, tile.dtype), tile)


@located
def load(
    view: View,
    *,
    like: Tile | None = None,
    layout: Stack | Distribution | None = None,
    padding: float = 0,
    stream: bool = False,
) -> Tile:
    """Reads a tile into registers. What lies outside the array reads as `padding`.

    The threads hold it as they hold `like`, to which it must broadcast; or by a `layout`, which is a tile's or a stack
    from (thread, register) to the tile; or else in whatever way suits its use. `stream` hints that it is read once.
    """
    shape = _tile_shape(view := _with_an_axis(view), "load")
    if like is not None:
        if len(shape) != len(checked_tile(like, "like").shape):
            view = view.broadcast_to([1] * (len(like.shape) - len(shape)) + list(shape))
        pairs = zip(view.shape, like.shape, strict=False)
        distribution = like.layout.broadcast_from([1 if size == 1 else wanted for size, wanted in pairs])
    elif isinstance(layout, Distribution):
        distribution = checked_layout(layout)
    elif layout is not None:
        distribution = Distribution(_checked_layout(layout))
        if len(upper := upper_shape(layout)) != 2 or upper[0] != KernelFunction.current().threads:
            raise ArgumentError(f"a layout starts from the block's threads and their registers, not from {upper}")
    else:
        distribution = _fastest_distribution(view)
    if distribution.shape != view.shape:
        raise ArgumentError(f"cannot load a tile of shape {shape} in a layout of shape {distribution.shape}")
    convert_scalar(padding, view.dtype)  # Raises if the dtype has no such value.
    # Other threads may read other elements only if no store can depend on who has read what.
    can_repeat = like is None and layout is None and (view._is_shared or _is_of_an_input(view))

    def read(wanted: Distribution) -> Tile:
        if isinstance(view, TakenView):
            return gather_from(view._by_index, view._indices, wanted, padding=padding)
        tile = Tile._empty(wanted, dtypes.i8 if view.dtype is dtypes.bool_ else view.dtype)
        rock.blockwise_load_tile(view._value, tile._value, **_options(padding, stream))
        return tile if tile.dtype is view.dtype else tile.astype(view.dtype)

    tile = read(distribution)
    return tile._computed_by(read) if can_repeat and view.dtype is not dtypes.bool_ else tile


def _fastest_distribution(view: View) -> Distribution:
    axis = view.contiguous_axis
    return default_distribution(view.shape, axis, view._resolved.vector_width(axis))


def _is_of_an_input(view: View) -> bool:
    kernel, buffer = KernelFunction.current(), view._resolved.buffer
    if buffer not in (parameters := list(kernel.parameters)):
        return False
    array = kernel.meaning(parameters.index(buffer)).get("array")
    return any(operand.name == array and operand.role == "input" for operand in signature_of(kernel.module))


@located
def load_scalar(view: View, *index: Any, padding: float = 0) -> Number:
    """One element, as a scalar that is the same in every thread. An integer becomes an index.

    A negative Python integer counts from the end. Any other index out of range reads as `padding`.
    """
    if not isinstance(view, View) or view.dtype is dtypes.e2m1:
        raise ArgumentError(f"load_scalar takes a view of whole elements, not {view!r}")
    index = unpacked(index) or (0,) * all(size == 1 for size in view._sizes) * len(view._sizes)
    if len(index) != len(view._sizes) or any(isinstance(each, slice) for each in index):
        raise ArgumentError(f"load_scalar needs an index for each axis of {view!r}, not {index!r}")
    convert_scalar(padding, view.dtype)  # Raises if the dtype has no such value.
    element = (
        view._window([span_of(*each)[0] for each in zip(index, view._sizes, strict=True)], [1])
        if index
        else _with_an_axis(view)
    )
    stored = scalar_type(view.dtype.storage)
    value = Number(rock.load_scalar(element._value, result=stored, padding=padding_of(padding)).result)
    if view.dtype is dtypes.bool_:
        return value != 0
    if view.dtype.is_float:
        return convert(value, view.dtype, arithmetic_type(view.dtype))
    return value.cast(index_type(), unsigned=view.dtype.is_unsigned)


@located
def positions(dtype: Any = None) -> View:
    """An endless 1-D array whose element i is i. It takes no memory.

    Loading a tile from a view of it, with a padding of -1, tells where that view's elements lie and which are valid.
    """
    dtype = as_dtype(dtype or f"i{KernelFunction.current().index_bits}")
    return View(rock.iota_buffer(result=memref_type([None], scalar_type(dtype), GLOBAL)).result, dtype).read_only()


@located
def store(tile: Tile | View, view: View, *, method: str = "set", stream: bool = False) -> None:
    """Writes a register tile, converted to the view's dtype, or copies a tile in LDS to global memory.

    What lies outside the array is dropped. The methods "add" and "max" update global memory atomically.
    """
    shape = _tile_shape(view := _with_an_axis(view), "store")
    if not view._is_writable:
        raise ArgumentError(f"cannot store to {view!r}: it is an input, or a prefetched tile")
    if not isinstance(tile, Tile | View) or tile.shape != shape:
        raise ArgumentError(f"cannot store {tile!r} to {view!r}")
    if isinstance(tile, View) and not (tile._is_shared and not view._is_shared and tile.dtype is view.dtype):
        raise ArgumentError(f"cannot store {tile!r} straight to {view!r}; load it first")
    if method not in ("set", "add", "max"):
        raise ArgumentError(f"a store's method is 'set', 'add' or 'max', not {method!r}")
    if method == "set" and view._is_broadcast and math.prod(shape) > 1:
        raise ArgumentError("a plain store to a broadcast view would race; reduce the tile, or use an atomic method")
    check_store_method(method, view)
    if isinstance(view, TakenView):
        scatter_to(load(tile) if isinstance(tile, View) else tile, view._by_index, view._indices, method=method)
        return
    if isinstance(tile, Tile):
        tile = as_stored(tile, view.dtype)
    rock.blockwise_store_tile(tile._value, view._value, method=method, cache="stream" if stream else "default")


@located
def load_shared(view: View, *, layout: Stack | None = None, padding: float = 0) -> View:
    """Copies a tile of global memory to a new tile in LDS."""
    tile = _shared_like(view, layout)
    convert_scalar(padding, view.dtype)  # Raises if the dtype has no such value.
    _copy_to_lds(view, tile, padding)()
    return tile


def _copy_to_lds(view: View, dest: View, padding: float = 0) -> Callable[[], object]:
    """Prepares the operands, and gives the function that adds the op: a channel may hold nothing else."""
    if not isinstance(view, TakenView):
        return functools.partial(rock.blockwise_load_tile, view._value, dest._value, **_options(padding))
    axis = view.contiguous_axis
    width = math.gcd(view._resolved.vector_width(axis), dest._resolved.vector_width(axis))
    indices, run = held_indices(view._indices, default_distribution(view.shape, axis, width))
    operands = view._by_index._value, indices._value, dest._value
    return functools.partial(rock.blockwise_gather, *operands, run=run, padding=padding_of(padding))


@located
def prefetch(
    *views: View,
    depth: int = 2,
    layouts: Sequence[Stack | None] | None = None,
    mechanism: str = "best",
    ring: str = "",
) -> tuple[View, ...]:
    """Like `load_shared` for each view, but the copies may run ahead, into up to `depth` sets of buffers.

    That takes a `pipelined` loop around it, or TMA. `mechanism` limits the means to "tma", "async" or "registers".
    Calls that name the same `ring` share their buffers.
    """
    if not views or len(layouts or views) != len(views):
        raise ArgumentError("prefetch takes one or more views, and a layout for each if it takes any")
    dests = [_shared_like(view, layout) for view, layout in zip(views, layouts or [None] * len(views), strict=True)]
    # The loads of a channel share one mechanism, so gathers and misaligned arrays must not hold back the others.
    kinds = [(isinstance(x, TakenView), alignment_of(x._resolved.buffer) < tiles.CHUNK_BYTES) for x in views]
    for kind in dict.fromkeys(kinds):
        copies = [_copy_to_lds(view, dest) for view, dest, x in zip(views, dests, kinds, strict=True) if x == kind]
        channel = rock.channel(depth=depth, mechanism=mechanism, ring="" if any(map(any, kinds)) else ring).operation
        with control.filling(control.new_block(channel), "gpu.yield"):
            for copy in copies:
                copy()
    return tuple(dest.read_only() for dest in dests)


@located
def barrier() -> None:
    """Orders the block's accesses to global memory. Those to LDS need none: the compiler places their barriers."""
    rock.lds_barrier(global_=True)


def _checked_layout(layout: Any) -> Stack:
    if not (isinstance(layout, tuple) and layout and all(isinstance(layer, TransformMap) for layer in layout)):
        raise ArgumentError(f"a layout is a stack of transform maps, as a builder gives, not {layout!r}")
    return layout


def _shared_like(view: View, layout: Stack | None) -> View:
    shape = _tile_shape(view, "a copy to LDS")
    if view._is_shared:
        raise ArgumentError(f"{view!r} is there already; to copy it, load it and store the tile")
    return shared(shape, view.dtype, contiguous_axis=view.contiguous_axis, layout=layout)


def _options(padding: float, stream: bool = False) -> dict[str, Any]:
    return {"padding": padding_of(padding), "cache": "stream" if stream else "default"}
