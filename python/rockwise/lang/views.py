"""Views of global memory and of LDS."""

from __future__ import annotations

import copy
import math
import numbers
from collections.abc import Sequence
from typing import Any, NoReturn, cast

import numpy as np
from mlir import ir

from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.ir import views
from rockwise.ir.indices import as_index, as_number, emit
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number
from rockwise.ir.rules.views import MAX_RANK
from rockwise.ir.structure import ops_leading_to
from rockwise.ir.types import LDS, index_type, integer_type
from rockwise.lang.locations import located
from rockwise.layout import tiles
from rockwise.layout.builders import TopDownBuilder
from rockwise.layout.expr import Index, variables
from rockwise.layout.maps import Stack, lower_shape


def as_size(value: Any) -> int | Number:
    """A Python integer, or a run-time one as an index."""
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, Number) and not (value.is_float or value.is_vector):
        return value.cast(index_type())
    raise ArgumentError(f"expected an integer as an index or size, not {value!r}")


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


def span_of(index: Any, size: Index) -> tuple[Index, Index]:
    """Where an index or a slice starts, and its length."""
    if not isinstance(index, slice):
        start = as_size(index)
        return start + size if isinstance(start, int) and start < 0 else as_index(start), 1
    if index.step is not None and not (isinstance(index.step, int) and index.step == 1):
        raise ArgumentError("the slice of a view has no step; reshape it, or use transform maps")
    if index.start is None and index.stop is None:
        return 0, size
    ends = [x if x is None else as_size(x) for x in (index.start, index.stop)]
    if isinstance(size, int) and not any(isinstance(x, Number) for x in ends):
        if not (positions := range(size)[slice(*ends)]):
            raise ArgumentError(f"{index} leaves nothing of an axis of length {size}")
        return positions.start, len(positions)
    length = as_number(size)

    def clamped(end: int | Number) -> Number:
        return (length + end if isinstance(end, int) and end < 0 else as_number(end)).maximum(0).minimum(length)

    first, last = clamped(0 if ends[0] is None else ends[0]), length if ends[1] is None else clamped(ends[1])
    return as_index(first), as_index((last - first).maximum(0).minimum(length))


def _kept_near(start: Index, length: Index, size: Index) -> Index:
    """A loaded i64 may be so large that a tile's coordinates would overflow. Just outside the array serves as well."""
    if isinstance(start, int) or KernelFunction.current().index_bits == 32:
        return start
    ops = ops_leading_to(*(cast(ir.Value, unknown.name) for unknown in variables(start)))
    if not any(op.name == "rock.load_scalar" and op.results[0].type == integer_type(64) for op in ops):
        return start
    return as_index(emit(start).maximum(emit(-length)).minimum(emit(size)))


def index_dtype(dtype: DType) -> DType:
    """What holds indices of this dtype for a gather, a scatter or an atomic."""
    if dtype.is_float or dtype in (dtypes.bool_, dtypes.u64):
        raise ArgumentError(f"indices must be integers that fit i64, not {dtype}")
    return dtypes.promote(dtype, dtypes.i32)


def padding_of(padding: float) -> float:
    if not isinstance(padding, numbers.Real):
        raise ArgumentError(f"padding is a Python number, not {padding!r}; use where for a run-time one")
    if isinstance(padding, numbers.Integral) and padding:
        return int(padding) - 2**64 * (2**63 <= int(padding) < 2**64)
    return float(padding)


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
    def contiguous_axis(self) -> int:
        """The axis along which neighbours are closest in memory."""
        return self._resolved.fastest_axis()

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
        return self._window([as_index(as_size(start)) for start in origin], shape)

    @located
    def __getitem__(self, index: Any) -> View:
        """Fixes or slices the leading axes. An index out of range gives a view of nothing, which reads as padding.

        A negative Python integer counts from the end. The ends of a slice are clamped to the axis.
        """
        indices = index if isinstance(index, tuple) else (index,)
        if any(each is None or each is Ellipsis for each in indices):
            raise ArgumentError("a view takes only integers and slices as indices; use reshape for a new axis")
        fixed = [axis for axis, each in enumerate(indices) if not isinstance(each, slice)]
        if len(indices) > len(self._sizes) or len(fixed) == len(self._sizes):
            raise ArgumentError(f"indexing must leave one of the axes of {self!r}; use load_scalar for an element")
        order = [*fixed, *(axis for axis in range(len(self._sizes)) if axis not in fixed)]
        spans = [span_of(indices[axis] if axis < len(indices) else slice(None), self._sizes[axis]) for axis in order]
        view = self if order == sorted(order) else self.permute(*order)
        return view._window([start for start, _ in spans], [length for _, length in spans[len(fixed) :]])

    def _window(self, origin: Sequence[Index], shape: Sequence[Any]) -> View:
        lengths = [1] * (len(origin) - len(shape)) + list(shape)
        return self.under(tiles.window(self._sizes, list(map(_kept_near, origin, lengths, self._sizes)), shape))

    @located
    def take(self, indices: Any, axis: int = 0) -> View:
        """The view that has, along `axis`, the positions that a tile of indices names.

        A negative index counts from the end. One that is out of range lies outside the array.
        """
        if not hasattr(indices, "layout") or sum(size > 1 for size in indices.shape) > 1:
            raise ArgumentError(
                f"take needs a tile of indices along one axis, not {indices!r}; for a scalar, write view[i]"
            )
        if self._is_shared:
            raise ArgumentError(f"take needs a view of global memory, unlike {self!r}")
        axis, count = checked_axis(axis, len(self._sizes)), math.prod(indices.shape)
        sizes = tiles.named(self._sizes)
        name = list(sizes)[axis]
        builder = TopDownBuilder(**sizes | {name: count, "index": sizes[name]}).ignore(name)
        slabs = self.under(builder.build(*("index" if each == name else each for each in sizes)))
        shape = [count if each == name else 1 for each in sizes]
        # A copy, so that a later update of the tile does not change the view.
        return TakenView(slabs, indices.astype(index_dtype(indices.dtype)).reshape(*shape))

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
        if lower_shape(stack) != self._sizes and self._value != self._resolved.buffer:
            raise ArgumentError(f"the maps end in the shape {lower_shape(stack)}, but the view has {self._sizes}")
        view = View(views.transform(self._value, stack), self.dtype)
        view._is_writable, view._is_broadcast = self._is_writable, self._is_broadcast
        return view

    def read_only(self) -> View:
        view = copy.copy(self)
        view._is_writable = False
        return view

    def _own_sizes(self, shape: Sequence[Any]) -> list[Index]:
        return [x if isinstance(x := as_size(size), int) else x.as_index() for size in shape]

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


class TakenView(View):
    """What `take` gives. `slabs` has this view's axes, and then one that `indices` select along."""

    def __init__(self, slabs: View, indices: Any) -> None:
        self._slabs, self._indices, self.dtype = slabs, indices, slabs.dtype
        self._is_writable, self._is_broadcast, self._is_whole_buffer = slabs._is_writable, slabs._is_broadcast, False
        *sizes, length = slabs._sizes
        first = TopDownBuilder(**tiles.named(sizes)).const_dim("index", 0, length).build(*tiles.named(sizes), "index")
        self._resolved = slabs._resolved.under(first)

    @property
    def _value(self) -> NoReturn:
        raise ArgumentError(
            "a view from take can be tiled, indexed and permuted, and then loaded, stored or prefetched; "
            "make any other view before take"
        )

    @property
    def _by_index(self) -> View:
        """With the axis that is selected along first, as the dialect's ops have it."""
        return self._slabs.permute(-1, *range(len(self._sizes)))

    def _window(self, origin: Sequence[Index], shape: Sequence[Any]) -> View:
        indices, lengths = self._indices, [1] * (len(origin) - len(shape)) + list(shape)
        for axis, (start, length, count) in enumerate(zip(origin, lengths, self._indices.shape, strict=True)):
            if count > 1 and not (isinstance(start, int) and isinstance(length, int) and 0 <= start <= count - length):
                raise ArgumentError(
                    f"along its {count} indices, a view from take has only static tiles that lie inside"
                )
            indices = indices[(slice(None),) * axis + (slice(start, start + length),)] if count > 1 else indices
        slabs = self._slabs._window([*origin, 0], [*shape, self._slabs._sizes[-1]])
        return TakenView(slabs, indices.reshape(*indices.shape[len(origin) - len(shape) :]))

    @located
    def permute(self, *axes: int) -> View:
        order = checked_permutation(axes, len(self._sizes))
        return TakenView(self._slabs.permute(*order, -1), self._indices.permute(*order))

    def read_only(self) -> View:
        return TakenView(self._slabs.read_only(), self._indices)
