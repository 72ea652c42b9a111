"""Loads and stores whose first coordinate comes from a tile of indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rockwise.base import dtypes
from rockwise.base.errors import ArgumentError
from rockwise.ir.dialect import rock
from rockwise.ir.indices import as_index
from rockwise.lang.locations import located
from rockwise.lang.promotion import convert_scalar
from rockwise.lang.register_tiles import Tile, as_stored, checked_layout, checked_tile, default_distribution
from rockwise.lang.views import View, as_size, index_dtype, padding_of, static_shape
from rockwise.layout import tiles
from rockwise.layout.builders import TopDownBuilder
from rockwise.layout.distribution import Distribution

_LONGEST_RUN = 16  # No vector has more elements.


@located
def gather(
    view: View,
    indices: Tile,
    origin: Sequence[Any] = (),
    shape: Sequence[int] = (),
    *,
    padding: float = 0,
    strict: bool | str = False,
    layout: Distribution | None = None,
    runs: Sequence[int] = (),
) -> Tile:
    """Each element comes from `view[index].tile(origin, shape)`, where `indices` and that tile broadcast together.

    A negative index counts from the end. One out of range reads as `padding`; if `strict`, the simulator raises.
    `runs` promises, for each axis, that the indices are equal within aligned runs of that length.
    """
    slabs = slabs_of(view, checked_tile(indices, "gather"), origin, shape)
    if layout is None:
        layout, first = indices.layout, slabs[0]._resolved
        if layout.shape != first.shape:
            layout = default_distribution(first.shape, first.fastest_axis(), first.vector_width(first.fastest_axis()))
    if checked_layout(layout).shape != slabs._sizes[1:]:
        raise ArgumentError(f"cannot gather a tile of shape {slabs._sizes[1:]} in a layout of shape {layout.shape}")
    return gather_from(slabs, indices, layout, runs, padding=padding, **_checks(strict))


@located
def scatter(
    tile: Tile,
    view: View,
    indices: Tile,
    origin: Sequence[Any] = (),
    *,
    method: str = "set",
    strict: bool | str = False,
    runs: Sequence[int] = (),
) -> None:
    """The reverse of `gather`, with the methods of `store`. An element whose index is out of range is dropped.

    The window at `origin` is as long as the tile's last axes.
    """
    tile, indices = checked_tile(tile, "scatter"), checked_tile(indices, "scatter")
    count = len(origin) if isinstance(origin, Sequence) else 0
    slabs = slabs_of(_in_global_memory(view), indices, origin, tile.shape[len(tile.shape) - count :], tile.shape)
    if slabs._sizes[1:] != tile.shape:
        raise ArgumentError(f"the indices {indices!r} do not broadcast to {tile!r}")
    if not view._is_writable:
        raise ArgumentError(f"cannot scatter to {view!r}: it is an input")
    if method not in ("set", "add", "max"):
        raise ArgumentError(f"a scatter's method is 'set', 'add' or 'max', not {method!r}")
    check_store_method(method, view)
    scatter_to(tile, slabs, indices, runs, method=method, **_checks(strict))


def check_store_method(method: str, view: View) -> None:
    if method != "set" and (view._is_shared or view.dtype.bits < 32 or view.dtype.is_unsigned):
        raise ArgumentError(
            f"the method '{method}' takes global memory of f64, f32, i32 or i64, not {view!r}; atomic takes more"
        )


def _checks(strict: bool | str) -> dict[str, bool]:
    if strict not in (False, True, "assert", "assert non-negative"):
        raise ArgumentError(f"strict is a bool, 'assert' or 'assert non-negative', not {strict!r}")
    return {"strict": bool(strict), "asserts": isinstance(strict, str), "non_negative": strict == "assert non-negative"}


def _in_global_memory(view: View) -> View:
    if isinstance(view, View) and view._is_shared:
        raise ArgumentError(f"indices select along the first axis of a view of global memory, unlike {view!r}")
    return view


def gather_from(
    slabs: View, indices: Tile, layout: Distribution, runs: Sequence[int] = (), *, padding: float = 0, **checks: bool
) -> Tile:
    """`slabs` has a tile for each index. `runs` promises, for each axis, aligned runs of equal indices.

    `checks` are the op's attributes for indices out of range.
    """
    tile = Tile._empty(layout, dtypes.i8 if slabs.dtype is dtypes.bool_ else slabs.dtype)
    convert_scalar(padding, slabs.dtype)  # Raises if the dtype has no such value.
    held, run = held_indices(indices, layout, runs)
    rock.blockwise_gather(slabs._value, held._value, tile._value, run=run, padding=padding_of(padding), **checks)
    return tile if tile.dtype is slabs.dtype else tile.astype(slabs.dtype)


def scatter_to(
    tile: Tile, slabs: View, indices: Tile, runs: Sequence[int] = (), *, method: str, **checks: bool
) -> None:
    tile = as_stored(tile, slabs.dtype)
    held, run = held_indices(indices, tile._distribution, runs)
    rock.blockwise_scatter(tile._value, held._value, slabs._value, run=run, method=method, **checks)


def held_indices(indices: Tile, layout: Distribution, runs: Sequence[int] = ()) -> tuple[Tile, int]:
    """An index for each register of the layout, and how many neighbouring registers are sure to share one."""
    wide = index_dtype(indices.dtype)
    sizes = (1,) * (len(layout.shape) - len(indices.shape)) + indices.shape
    axes = zip(layout.table.coordinates, sizes, runs or [1] * len(sizes), strict=True)
    groups = np.stack([coordinates // run * (size > 1) for coordinates, size, run in axes])
    run = np.gcd(_LONGEST_RUN, layout.registers).item()
    while not (groups == groups[..., ::run].repeat(run, -1)).all():
        run //= 2
    return (indices if indices.dtype is wide else indices.astype(wide))._following(layout), run


def slabs_of(view: View, indices: Tile, origin: Sequence[Any], shape: Sequence[int], least: Sequence[int] = ()) -> View:
    """With the view's first axis, and then the shape that the indices and the window broadcast to."""
    if not isinstance(view, View) or not view._sizes:
        raise ArgumentError(f"indices select along the first axis of a view, unlike {view!r}")
    length, *rest = view._sizes
    if not all(isinstance(each, Sequence) and len(each) == len(rest) for each in (origin, shape)):
        raise ArgumentError(f"each index into {view!r} leaves {len(rest)} axes, so no tile {shape!r} at {origin!r}")
    shape = static_shape(shape, "a tile") if shape else ()
    try:
        result = np.broadcast_shapes(indices.shape, shape, tuple(least))
    except ValueError:
        raise ArgumentError(f"the indices {indices!r} do not broadcast with a tile of shape {shape}") from None
    window: Any = [length, *shape]
    view = view.under(tiles.window(view._sizes, [0, *(as_index(as_size(start)) for start in origin)], window))
    sizes = tiles.named([length, *result])
    first, *others = sizes
    added, kept = others[: len(result) - len(shape)], others[len(result) - len(shape) :]
    leading = TopDownBuilder(**sizes).ignore(*added).build(first, *kept)
    return view.under(leading + tiles.broadcast(window, [length, *result[len(added) :]]))
