"""Atomic updates of global memory and of LDS."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rockwise.base.errors import ArgumentError
from rockwise.ir.dialect import rock
from rockwise.lang.indexing import held_indices, slabs_of
from rockwise.lang.locations import located
from rockwise.lang.register_tiles import Tile, checked_tile, default_distribution, full
from rockwise.lang.views import TakenView, View, static_shape

_ON_ANY_TYPE = ("add", "min", "max", "exchange", "compare_and_swap")
_METHODS = (*_ON_ANY_TYPE, "and", "or", "xor")
_SPELLINGS = {"compare-and-swap": "compare_and_swap", "cas": "compare_and_swap", "xchg": "exchange"}


@located
def atomic(
    tile: Any, view: View, indices: Tile | None = None, *, method: str, expected: Any = None, origin: Sequence[Any] = ()
) -> Tile:
    """Updates each element of the view with the tile's, and gives the old values. A number stands for a tile of it.

    With `indices`, it updates `view[index]`, as `scatter` does. What lies outside the array is dropped, and gives 0.
    "compare_and_swap" stores an element only where it finds the bits of `expected`.
    """
    method = _checked_method(method, view, expected)
    if isinstance(view, TakenView) and indices is None:
        slabs, indices = view._by_index, view._indices
    elif indices is None:
        slabs = view if view._sizes else view.broadcast_to([1])
    else:
        rest, shape = len(view._sizes) - 1, tile.shape if isinstance(tile, Tile) else ()
        window = shape[len(shape) - rest :] if len(shape) >= rest else view.shape[1:]
        slabs = slabs_of(view, checked_tile(indices, "atomic"), origin or (0,) * rest, window, shape)
    shape = static_shape(slabs.shape[indices is not None :], "an atomic")
    layouts = (x.layout for x in (tile, indices) if isinstance(x, Tile) and x.shape == shape)
    layout = next(layouts, None) or default_distribution(shape)
    values, compared = (None if x is None else full(layout, x, view.dtype)._value for x in (tile, expected))
    held = None if indices is None else held_indices(indices, layout)[0]._value
    method = f"u{method}" if view.dtype.is_unsigned and method in ("min", "max") else method
    old = Tile._empty(layout, view.dtype)
    rock.blockwise_atomic(values, slabs._value, old._value, held, compared, method=method)
    return old


def _checked_method(method: str, view: View, expected: Any) -> str:
    if not isinstance(view, View) or view.dtype.bits < 16:
        raise ArgumentError(f"atomic updates a view of elements of 16, 32 or 64 bits, not {view!r}")
    if not view._is_writable:
        raise ArgumentError(f"cannot update {view!r}: it is an input, or a prefetched tile")
    known = _ON_ANY_TYPE if view.dtype.is_float else _METHODS
    if (name := _SPELLINGS.get(method, method)) not in known:
        raise ArgumentError(f"the methods of an atomic on {view.dtype} are {', '.join(known)}, not {method!r}")
    if (expected is None) == (name == "compare_and_swap"):
        raise ArgumentError("the method 'compare_and_swap' needs expected=, and no other method takes it")
    return name
