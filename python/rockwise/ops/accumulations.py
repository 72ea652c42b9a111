"""Scatters that combine all the elements which meet in one place, and `index_put`. Indices are as in `indexing`."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from rockwise.base import dtypes
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.base.symbolic import Size
from rockwise.graph import lookups, nodes
from rockwise.graph.differentiation import Composite
from rockwise.graph.graph import Node, working_dtype
from rockwise.graph.lookups import with_length
from rockwise.graph.primitives import Bounds
from rockwise.graph.scalars import as_integer, pinned_value
from rockwise.graph.tensor import Tensor
from rockwise.ops import creation, indexing, pointwise, updates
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
    spread = lookups.along(index.node, axis, rows.shape)
    if accumulate:
        return indexing.added_at(target, merged, axis, spread, rows, mode)
    values = nodes.cast(rows, target.dtype)
    # An update of a view would give back a whole array, which could not stay in the argument's memory.
    is_viewed = merged is not target and updates.is_an_argument(target)
    if is_viewed and indexing.is_written_in_place(spread, target, axis, values):
        return indexing.written_at(target, merged, axis, spread, values, mode)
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
    whole = nodes.cast(whole, whole.dtype)
    new = (nodes.cast if reduce in ("amax", "amin") else nodes.convert)(values, whole.dtype)
    if reduce == "sum" and includes_self:
        return indexing.scatter_add(whole, axis, index, new, mode=bounds)
    old, how = indexing.corner_of(whole, index, axis), {"method": reduce, "includes_self": includes_self}
    result = Tensor(indexing.added_at(whole, old, axis, index, new, bounds, **how))
    return _REDUCTION(result, [whole, new, index], axis, reduce, includes_self)


def _counts(like: Tensor, axis: int, index: Tensor, flags: Any) -> Tensor:
    dtype = nodes.position([index.shape[axis]]).dtype
    zeros = nodes.full(with_length(index.shape, axis, like.shape[axis]), 0, dtype)
    return indexing.scatter_add(zeros, axis, index, flags, mode="fill")


def _of_product(grad: Tensor, old: Tensor, new: Tensor, index: Tensor, axis: int) -> Any:
    """Each factor gets the product of the others. A zero cannot be divided out, so zeros are counted apart."""
    own, factors = (x.astype(working_dtype(x.dtype)) for x in (old, new))
    zeros = _counts(old, axis, index, factors == 0)
    divisors = pointwise.where(factors == 0, 1, factors)
    ones = creation.full(own.shape, 1, own.dtype)
    of_own = grad * scatter_reduce(ones, axis, index, divisors, "prod", mode="fill")
    others = indexing.gather(of_own * own, axis, index, mode="fill") / divisors
    of_new = pointwise.where(indexing.gather(zeros, axis, index, mode="fill") > (factors == 0), 0, others)
    return pointwise.where(zeros > 0, 0, of_own), of_new


def _of_extreme(grad: Tensor, result: Tensor, old: Tensor, new: Tensor, index: Tensor, axis: int) -> Any:
    """Ties share it evenly. As in PyTorch, an old value that ties is counted even where it took no part."""
    wins = new == indexing.gather(result, axis, index, mode="fill")
    share = grad / (_counts(old, axis, index, wins) + (old == result))
    return share * (old == result), indexing.gather(share, axis, index, mode="fill") * wins


def _of_reduction(
    grad: Tensor, result: Tensor, whole: Tensor, new: Tensor, index: Tensor, axis: int, reduce: str, includes_self: bool
) -> Any:
    """An accumulation gives the whole array, of which the indices may reach only a corner."""
    share, result, old = (Tensor(indexing.corner_of(x.node, index.node, axis)) for x in (grad, result, whole))
    counts = _counts(old, axis, Tensor(lookups.without_repeats(index.node, axis)), 1)
    if reduce in ("amax", "amin"):
        of_old, of_new = _of_extreme(share, result, old, new, index, axis)
    elif reduce == "prod":
        own = old if includes_self else creation.full(old.shape, 1, old.dtype)
        of_old, of_new = _of_product(share, own, new, index, axis)
    else:
        of_old = share / pointwise.maximum(counts + int(includes_self), 1) if reduce == "mean" else share
        of_new = indexing.gather(of_old, axis, index, mode="fill")
    of_old = of_old if includes_self else pointwise.where(counts > 0, 0, of_old)
    return Tensor(indexing.over_corner(grad.node, nodes.convert(of_old.node, grad.dtype))), of_new, None


_REDUCTION = Composite("scatter_reduce", _of_reduction)
