"""Views of global memory and of LDS."""

from __future__ import annotations

import copy
import math
import numbers
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from mlir import ir

from rockwise.base.dtypes import DType
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.ir import views
from rockwise.ir.indices import as_index, emit
from rockwise.ir.number import Number
from rockwise.ir.rules.views import MAX_RANK
from rockwise.ir.structure import defining_op
from rockwise.ir.types import LDS, index_type
from rockwise.lang.locations import located
from rockwise.layout import tiles
from rockwise.layout.builders import TopDownBuilder
from rockwise.layout.expr import Index
from rockwise.layout.maps import Stack


def as_size(value: Any) -> int | Number:
    """A Python integer, or a run-time one as an index."""
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, Number) and not (value.is_float or value.is_vector):
        return value.cast(index_type())
    raise ArgumentError(f"expected an integer as an index or size, not {value!r}")


def _as_product(size: int | Number) -> Index:
    """With its factors in sight, so that `m * n` is known to be the product of `m` and `n`."""
    op = defining_op(size.value) if isinstance(size, Number) else None
    if op is None or op.name != "arith.muli":
        return as_index(size)
    return math.prod(_as_product(Number(factor)) for factor in op.operands)


def unpacked(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """As in NumPy, `reshape(2, 3)` may be written `reshape((2, 3))`."""
    return tuple(arguments[0]) if len(arguments) == 1 and isinstance(arguments[0], tuple | list) else arguments


def with_size_inferred(shape: Sequence[Any], elements: Any) -> list[Any]:
    """A size of -1 stands for what the others leave."""
    others = [size for size in shape if not (isinstance(size, int) and size == -1)]
    if len(others) != len(shape) - 1 or not all(isinstance(size, int) and size > 0 for size in others):
        return list(shape)
    return [elements // math.prod(others) if size == -1 else size for size in shape]


def static_shape(shape: Sequence[Any], what: str) -> tuple[int, ...]:
    if not (isinstance(shape, Sequence) and shape and all(isinstance(x, int | np.integer) and x > 0 for x in shape)):
        raise ArgumentError(f"{what} needs a shape of positive Python integers, not {shape!r}")
    return tuple(map(int, shape))


def checked_axis(axis: int, rank: int) -> int:
    if not (isinstance(axis, int | np.integer) and -rank <= axis < rank):
        raise ArgumentError(f"axis {axis!r} is out of range for {rank} axes")
    return int(axis) % rank


def checked_permutation(axes: Sequence[int], rank: int) -> list[int]:
    order = [checked_axis(axis, rank) for axis in unpacked(tuple(axes))]
    if sorted(order) != list(range(rank)):
        raise ArgumentError(f"{tuple(axes)} is no permutation of {rank} axes")
    return order


class View:
    """An array in global memory or in LDS, seen through transform maps. Making a view moves no data."""

    __array_ufunc__ = None

    def __init__(self, value: ir.Value, dtype: DType) -> None:
        self._value, self._resolved, self._is_writable = value, views.View.of(value), True
        self._is_whole_buffer = self._is_broadcast = False
        self.dtype = dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        """Each size is a Python integer or a run-time one."""
        return tuple(size if isinstance(size, int) else emit(size) for size in self._sizes)

    @property
    def _sizes(self) -> tuple[Index, ...]:
        return self._resolved.shape

    @property
    def _is_shared(self) -> bool:
        return self._resolved.space == LDS

    @located
    def tile(self, origin: Sequence[Any], shape: Sequence[int]) -> View:
        """The tile of the last axes that starts at `origin`, which has a coordinate for every axis.

        It may hang over the edge: a load pads what lies outside, and a store drops it.
        """
        shape, rank = static_shape(shape, "a tile"), len(self._sizes)
        if not isinstance(origin, Sequence) or len(origin) != rank or len(shape) > rank:
            raise ArgumentError(f"a view of {rank} axes has no tile of shape {shape} at {origin!r}")
        return self.under(tiles.window(self._sizes, [as_index(as_size(start)) for start in origin], shape))

    @located
    def __getitem__(self, index: Any) -> View:
        """Fixes the leading axes. An index that is out of range gives a view of nothing, which reads as padding.

        A negative Python integer counts from the end.
        """
        indices = index if isinstance(index, tuple) else (index,)
        if any(isinstance(each, slice) or each is None or each is Ellipsis for each in indices):
            raise ArgumentError("a view takes only integers as indices; use tile, permute or reshape for the rest")
        if len(indices) >= len(self._sizes):
            raise ArgumentError(f"indexing must leave one of the axes of {self!r}; use tile for an element")
        starts = zip(map(as_size, indices), self._sizes, strict=False)
        fixed = [x + size if isinstance(x, int) and x < 0 else as_index(x) for x, size in starts]
        rest: Sequence[Any] = self._sizes[len(fixed) :]
        return self.under(tiles.window(self._sizes, fixed + [0] * len(rest), rest))

    @property
    def T(self) -> View:
        """With the last two axes swapped."""
        *leading, row, column = range(max(len(self._sizes), 2))
        return self.permute(*leading, column, row)

    @located
    def permute(self, *axes: int) -> View:
        return self.under(tiles.permuted(self._sizes, checked_permutation(axes, len(self._sizes))))

    @located
    def reshape(self, *shape: Any) -> View:
        """In row-major order. Run-time sizes must be those of this view, or products of them."""
        sizes = with_size_inferred(self._own_sizes(unpacked(shape)), math.prod(self._sizes))
        if math.prod(sizes) != math.prod(self._sizes) or any(isinstance(x, int) and x < 0 for x in sizes):
            raise ArgumentError(f"cannot reshape {self!r} to {unpacked(shape)}")
        return self.under(tiles.reshaped(self._sizes, sizes))

    @located
    def broadcast_to(self, shape: Sequence[Any]) -> View:
        """By NumPy's rules."""
        sizes = self._own_sizes(shape)
        added = len(sizes) - len(self._sizes)
        if added < 0 or any(old not in (1, new) for old, new in zip(self._sizes, sizes[added:], strict=True)):
            raise ArgumentError(f"cannot broadcast {self!r} to {tuple(shape)}")
        names = tiles.axis_names(len(sizes))
        leading = TopDownBuilder(**tiles.named(sizes)).ignore(*names[:added]).build(*names[added:])
        view = self.under(leading + tiles.broadcast(self._sizes, sizes[added:]))
        view._is_broadcast |= math.prod(sizes) != math.prod(self._sizes)
        return view

    @located
    def under(self, stack: Stack) -> View:
        """The view whose coordinates a stack of transform maps takes to this one's."""
        if (rank := max((len(layer.upper) for layer in stack), default=0)) > MAX_RANK:
            raise UnsupportedError(f"this needs a view of {rank} axes; the limit is {MAX_RANK}")
        view = View(views.transform(self._value, stack), self.dtype)
        view._is_writable, view._is_broadcast = self._is_writable, self._is_broadcast
        return view

    def read_only(self) -> View:
        view = copy.copy(self)
        view._is_writable = False
        return view

    def _own_sizes(self, shape: Sequence[Any]) -> list[Index]:
        return [_as_product(as_size(size)) for size in shape]

    def _has_no_values(self, *_: Any) -> NoReturn:
        raise ArgumentError(f"{self!r} is a view; load a tile of it to compute, and store a tile to change it")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _has_no_values
    __lt__ = __le__ = __gt__ = __ge__ = __neg__ = __setitem__ = _has_no_values
    __iter__ = _has_no_values  # Python would otherwise index for ever.

    def __eq__(self, other: object) -> bool:
        return self is other if other is None or isinstance(other, View) else self._has_no_values()

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        sizes = ", ".join(str(size) if isinstance(size, int) else "?" for size in self._sizes)
        return f"<{self.dtype}[{sizes}] in {'LDS' if self._is_shared else 'global memory'}>"
