"""Scatters that combine all the elements which meet in one place, and `index_put`. Indices are as in `indexing`."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from rockwise.base import dtypes
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.base.symbolic import Size
from rockwise.graph import lookups, nodes
from rockwise.graph.differentiation import Composite
from rockwise.graph.graph import Node, working_dtype
from rockwise.graph.lookups import with_length
from rockwise.graph.primitives import Bounds, Scattering
from rockwise.graph.scalars import as_integer, pinned_value
from rockwise.graph.tensor import Tensor
from rockwise.ops import creation, indexing, pointwise, reductions, shapes
from rockwise.ops.base import checked_axis, node_of, tensor_function

_REDUCTIONS = ("sum", "prod", "mean", "amax", "amin")


@tensor_function
def bincount(x: Any, /, weights: Any = None, *, length: Any, mode: Any = "raise") -> Any:
    """How often each number below `length` occurs in a vector, or the sum of its weights. None may be negative."""
    index, length = Tensor(indexing.index_node(x, "the elements of bincount")), as_integer(length, "the length")
    if index.ndim != 1 or length < 0:
        raise ArgumentError(f"bincount takes a vector and a length of 0 or more, not {index.shape} and {length}")
    if (bounds := indexing.bounds_of(mode)) is Bounds.FILL:
        index = pointwise.where(index < 0, length, index.astype(dtypes.i64))
    values = nodes.full(index.shape, 1, dtypes.i64) if weights is None else node_of(weights)
    if values.shape != index.shape:
        raise ArgumentError(f"the weights have the shape {values.shape}, unlike the vector's {index.shape}")
    dtype = values.dtype if weights is None or values.dtype is dtypes.f32 else dtypes.f64
    bounds = bounds if bounds is Bounds.FILL else Bounds.RAISE_IF_NEGATIVE
    return indexing.scatter_add(nodes.full([length], 0, dtype), 0, index, values, mode=bounds)


@tensor_function
def index_add(x: Any, /, axis: Any, index: Any, source: Any, *, alpha: Any = None, mode: Any = "raise") -> Any:
    """A copy of `x`, with the slices of `alpha * source` added at the places that a vector of indices names."""
    target, index, values = node_of(x), indexing.index_node(index), Tensor(node_of(source))
    axis = checked_axis(axis, len(target.shape))
    if len(index.shape) > 1:
        raise ArgumentError(f"index_add takes a vector of indices, not the shape {index.shape}")
    if values.shape != (wanted := with_length(target.shape, axis, index.size)):
        raise ArgumentError(
            f"{index.size} indices into {target.shape} need values of shape {wanted}, not {values.shape}"
        )
    values = values if alpha is None else values * creation.asarray(alpha, working_dtype(target.dtype))
    return indexing.scatter_add(target, axis, lookups.along(index, axis, wanted), values, mode=mode)


class Subscripts:
    """Integer tensors that index several axes together, as one index into those axes merged.

    As in NumPy, the indices' axes take the place of the indexed ones if those are neighbours, and else come first.
    """

    def __init__(self, shape: Sequence[Size], indices: Sequence[Any]) -> None:
        given = {axis: Tensor(indexing.index_node(x)) for axis, x in enumerate(indices) if x is not None}
        if not given or len(indices) > len(shape):
            raise ArgumentError(f"the shape {tuple(shape)} takes 1 to {len(shape)} indices, not {len(indices)}")
        axes, others = list(given), [axis for axis in range(len(shape)) if axis not in given]
        self.axis = axes[0] if axes[-1] - axes[0] < len(axes) else 0
        self._shape, self._order = shape, [*others[: self.axis], *axes, *others[self.axis :]]
        self.before, self.after = ([shape[x] for x in part] for part in (others[: self.axis], others[self.axis :]))
        self._length = math.prod(shape[axis] for axis in axes)
        self.index = given[axes[0]] if len(axes) == 1 else self._flat(given)

    def _flat(self, given: dict[int, Tensor]) -> Tensor:
        nodes.common_shape([x.node for x in given.values()])  # Raises if they do not broadcast.
        flat, flags = creation.asarray(0), []
        for axis, index in given.items():
            wide, length = index.astype(dtypes.i64), self._shape[axis]
            flat = flat * length + pointwise.where(wide < 0, wide + length, wide)
            flags.append((wide >= -length) & (wide < length))
        return pointwise.where(functools.reduce(operator.and_, flags), flat, self._length)

    def merged(self, x: Node) -> Node:
        return nodes.reshape(nodes.permute(x, self._order), (*self.before, self._length, *self.after))

    def restored(self, merged: Node) -> Node:
        permuted = nodes.reshape(merged, [self._shape[axis] for axis in self._order])
        return nodes.permute(permuted, [*map(self._order.index, sorted(self._order))])


@tensor_function
def index_put(x: Any, /, indices: Any, values: Any, accumulate: bool = False, *, mode: Any = "raise") -> Any:
    """A copy of `x` after `x[indices] = values`, in which None skips an axis. Of equal indices the last wins, unless
    `accumulate` adds them all."""
    target = node_of(x)
    if not isinstance(indices, tuple | list):
        raise ArgumentError("index_put takes a tuple with the indices for each axis; write (index,) for one")
    given, accumulate = creation.asarray(values, target.dtype).node, pinned_value(accumulate)
    if any(isinstance(each, Tensor) and each.dtype is dtypes.bool_ for each in indices):
        return _put_by_mask(Tensor(target), indices, Tensor(given), accumulate)
    subscripts = Subscripts(target.shape, indices)
    index, before, after = subscripts.index.flatten(), subscripts.before, subscripts.after
    shape = (*before, *subscripts.index.shape, *after)
    extra = max(len(given.shape) - len(shape), 0)  # Leading axes of length 1 are dropped.
    given = nodes.reshape(given, given.shape[extra:]) if math.prod(given.shape[:extra]) == 1 else given
    rows = nodes.reshape(nodes.broadcast(given, shape), (*before, index.size, *after))
    merged, axis = subscripts.merged(target), subscripts.axis
    if accumulate:
        return indexing.added_at(target, merged, axis, lookups.along(index.node, axis, rows.shape), rows, mode)
    return subscripts.restored(indexing.index_copy(merged, axis, index, rows, mode=mode).node)


def _put_by_mask(x: Tensor, indices: Sequence[Any], value: Tensor, accumulate: bool) -> Tensor:
    (axis, mask), *others = ((axis, each) for axis, each in enumerate(indices) if each is not None)
    if others or value.size != 1:
        raise UnsupportedError("index_put takes a mask only as its one index, and with one value")
    if mask.shape != x.shape[axis : axis + mask.ndim]:
        raise ArgumentError(f"the mask of shape {mask.shape} does not match the shape {x.shape} from axis {axis}")
    mask, value = mask.reshape(*mask.shape, *[1] * (x.ndim - axis - mask.ndim)), value.reshape(())
    return pointwise.where(mask, x + value if accumulate else value, x)


@tensor_function
def scatter_reduce(
    x: Any, /, axis: Any, index: Any, source: Any, reduce: str, *, include_self: bool = True, mode: Any = "raise"
) -> Any:
    """As `scatter`, but the elements that meet are reduced, with that of `x` if `include_self`."""
    if reduce not in _REDUCTIONS:
        raise ArgumentError(f"reduce must be one of {', '.join(_REDUCTIONS)}, not {reduce!r}")
    whole, axis, index, values = indexing.scatter_operands(x, axis, index, source)
    if indexing.reaches_nothing(whole, index, axis, mode):
        return whole
    includes_self, bounds = bool(pinned_value(include_self)), indexing.bounds_of(mode)
    whole, is_extreme = nodes.cast(whole, whole.dtype), reduce in ("amax", "amin")
    old = Tensor(indexing.corner_of(whole, index, axis))
    new = Tensor((nodes.cast if is_extreme else nodes.convert)(values, whole.dtype))
    if reduce == "sum" and includes_self:
        return indexing.scatter_add(whole, axis, index, new, mode=bounds)
    if reduce != "prod" and indexing.are_sparse(index, whole, axis):
        how = {"method": reduce, "includes_self": includes_self}
        result = Tensor(indexing.added_at(whole, old.node, axis, index, new.node, bounds, **how))
        return _SORTED(result, [whole, new.node, index], axis, reduce, includes_self)
    # The scatter of the values checks the indices, so the counts take no work unless they are used.
    counts = _counts(old, axis, Tensor(lookups.without_repeats(index, axis)), 1)
    if reduce in ("sum", "mean"):
        start = old if includes_self else creation.full(old.shape, 0, old.dtype)
        # The sum of a mean may not fit a narrow float.
        start = start if reduce == "sum" else nodes.convert(start.node, working_dtype(old.dtype))
        result = indexing.scatter_add(start, axis, index, new, mode=bounds)
        if reduce == "mean":
            divisor = counts + 1 if includes_self else pointwise.maximum(counts, 1)
            result = result / divisor if old.dtype.is_float else result // divisor
    elif reduce == "prod":
        result = _products(old.shape[axis], axis, Tensor(index), new, bounds) * (old if includes_self else 1)
    else:
        result = _extremes(old.shape[axis], axis, index, new, bounds, is_max=reduce == "amax")
        result = (
            (pointwise.maximum if reduce == "amax" else pointwise.minimum)(result, old) if includes_self else result
        )
    result = Tensor(nodes.cast(result.node, old.dtype))
    result = result if includes_self else pointwise.where(counts > 0, result, old)
    if is_extreme:
        result = _EXTREME(result, [old.node, new.node, index], axis, includes_self)
    return indexing.over_corner(whole, result.node)


def _counts(like: Tensor, axis: int, index: Tensor, flags: Any) -> Tensor:
    dtype = nodes.position([index.shape[axis]]).dtype
    zeros = nodes.full(with_length(index.shape, axis, like.shape[axis]), 0, dtype)
    return indexing.scatter_add(zeros, axis, index, flags, mode="fill")


def _products(length: Size, axis: int, index: Tensor, values: Tensor, bounds: Bounds) -> Tensor:
    """No atomic multiplies, so each place goes through all the indices of its line."""
    places = Tensor(nodes.position(with_length([1] * index.ndim, axis, length))) + 1
    asked = indexing.take_along_axis(places, index, axis, mode=bounds)  # This wraps and checks them.
    is_here = shapes.expand_dims(asked, axis) == shapes.expand_dims(places, axis + 1)
    return reductions.prod(pointwise.where(is_here, shapes.expand_dims(values, axis), 1), axis + 1)


def _extremes(length: Size, axis: int, index: Node, values: Tensor, bounds: Bounds, *, is_max: bool) -> Tensor:
    """By the atomic max of integers that are ordered as the values are. A NaN gets the greatest, so it propagates.

    A place that no index names gets the value that loses to all others.
    """
    dtype, wide = values.dtype, dtypes.i64 if values.dtype.bits == 64 else dtypes.i32
    limits = np.iinfo(wide.numpy)

    def ordered(bits: Tensor) -> Tensor:
        """It is its own inverse."""
        return pointwise.where(bits < 0, bits ^ int(limits.max), bits)

    def greatest(keys: Tensor, least: int) -> Tensor:
        keys = keys if is_max else ~keys
        keys = pointwise.where(values != values, int(limits.max), keys) if dtype.is_float else keys
        found = Tensor(indexing.atomic_scatter(length, least, index, keys.node, Scattering(axis, "max", bounds)))
        return found if is_max else ~found

    if not dtype.is_float:
        low, high = (0, 1) if dtype is dtypes.bool_ else (np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)
        return greatest(values.astype(wide), int(low) if is_max else ~int(high)).astype(dtype)
    real = working_dtype(dtype)
    infinity = int(np.array(math.inf, real.numpy).view(wide.numpy))
    found = greatest(ordered(pointwise.bitcast(values.astype(real), wide)), ~infinity)
    return Tensor(nodes.convert(pointwise.bitcast(ordered(found), real).node, dtype))


def _of_extreme(
    grad: Tensor, result: Tensor, old: Tensor, new: Tensor, index: Tensor, axis: int, includes_self: bool
) -> Any:
    """Ties share it evenly. As in PyTorch, an old value that ties is counted even where it took no part."""
    wins = new == indexing.gather(result, axis, index, mode="fill")
    share = grad / (_counts(old, axis, index, wins) + (old == result))
    of_old = share * (old == result)
    of_old = of_old if includes_self else pointwise.where(_counts(old, axis, index, 1) > 0, 0, of_old)
    return of_old, indexing.gather(share, axis, index, mode="fill") * wins, None


def _of_sorted(
    grad: Tensor, result: Tensor, whole: Tensor, new: Tensor, index: Tensor, axis: int, reduce: str, includes_self: bool
) -> Any:
    """An accumulation gives the whole array, of which the indices may reach only a corner."""
    share, result, old = (Tensor(indexing.corner_of(x.node, index.node, axis)) for x in (grad, result, whole))
    if reduce in ("amax", "amin"):
        of_old, of_new, _ = _of_extreme(share, result, old, new, index, axis, includes_self)
    else:
        counts = _counts(old, axis, Tensor(lookups.without_repeats(index.node, axis)), 1)
        share = share / pointwise.maximum(counts + int(includes_self), 1) if reduce == "mean" else share
        of_old = share if includes_self else pointwise.where(counts > 0, 0, share)
        of_new = indexing.gather(share, axis, index, mode="fill")
    return Tensor(indexing.over_corner(grad.node, nodes.convert(of_old.node, grad.dtype))), of_new, None


_EXTREME, _SORTED = Composite("scatter_extreme", _of_extreme), Composite("scatter_reduce", _of_sorted)
