"""Recognises how a body updates an accumulator, and builds that reduction."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence

from mlir import ir

from rockwise.base import dtypes
from rockwise.base.errors import UnsupportedError
from rockwise.base.symbolic import is_always_one
from rockwise.graph.tensor import Tensor
from rockwise.ir.structure import defining_op
from rockwise.linalg.arithmetic import apply, ordered, rounded
from rockwise.linalg.bodies import Loops
from rockwise.linalg.casts import truncated, with_unsigned_order
from rockwise.linalg.constants import is_all_zeros
from rockwise.linalg.contractions import contracted
from rockwise.linalg.convolutions import access_of, convolved
from rockwise.linalg.scope import Scope
from rockwise.linalg.selections import selected
from rockwise.ops import pointwise, reductions
from rockwise.ops.mlir_arithmetic import BITWISE_REDUCTIONS

_Reduce = Callable[[Tensor, Sequence[int]], Tensor]


def _sum(x: Tensor, axes: Sequence[int]) -> Tensor:
    if x.dtype is dtypes.bool_:
        return _bitwise("xor", x, axes)
    return reductions.sum(x, axes, None if x.dtype.is_float else x.dtype, keepdims=True)


def _product(x: Tensor, axes: Sequence[int]) -> Tensor:
    return reductions.prod(x, axes, x.dtype, keepdims=True)


def _bitwise(name: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    (result,) = reductions.Lines(x, axes).reduce(BITWISE_REDUCTIONS[name], dtypes.promote(x.dtype, dtypes.i32))
    return truncated(result, x.dtype)


def _plain(extreme: Callable[..., Tensor]) -> _Reduce:
    return lambda x, axes: extreme(x, axes, keepdims=True)


def _of_integers(extreme: Callable[..., Tensor], *, is_signed: bool) -> _Reduce:
    def reduce(x: Tensor, axes: Sequence[int]) -> Tensor:
        result = extreme(ordered(x, is_signed=is_signed), axes, keepdims=True)
        if x.dtype is dtypes.bool_:
            return truncated(result, x.dtype)
        return result if is_signed else with_unsigned_order(result)

    return reduce


def _ignoring_nan(extreme: Callable[..., Tensor], identity: float) -> _Reduce:
    def reduce(x: Tensor, axes: Sequence[int]) -> Tensor:
        is_nan = pointwise.isnan(x)
        result = extreme(pointwise.where(is_nan, identity, x), axes, keepdims=True)
        return pointwise.where(reductions.all(is_nan, axes, keepdims=True), math.nan, result)

    return reduce


_SUMS = ("arith.addf", "arith.addi", "arith.subf", "arith.subi")
_REDUCTIONS: dict[str, _Reduce] = {
    **dict.fromkeys(_SUMS, _sum),
    **dict.fromkeys(("arith.mulf", "arith.muli"), _product),
    **{f"arith.{name}i": functools.partial(_bitwise, name) for name in BITWISE_REDUCTIONS},
    "arith.maximumf": _plain(reductions.max),
    "arith.minimumf": _plain(reductions.min),
    "arith.maxnumf": _ignoring_nan(reductions.max, -math.inf),
    "arith.minnumf": _ignoring_nan(reductions.min, math.inf),
    "arith.maxsi": _of_integers(reductions.max, is_signed=True),
    "arith.minsi": _of_integers(reductions.min, is_signed=True),
    "arith.maxui": _of_integers(reductions.max, is_signed=False),
    "arith.minui": _of_integers(reductions.min, is_signed=False),
}


def reduced(
    scope: Scope,
    accumulator: ir.Value,
    updates: Mapping[ir.Value, ir.Value],
    carried: Collection[ir.Value],
    loops: Loops,
) -> Tensor:
    """The accumulator's last value, with length 1 along the reduced loops.

    `updates` has the next value of each accumulator along those loops. `carried` has all that depends on any.
    """
    init, update = scope.tensors[accumulator], updates[accumulator]
    sizes, axes = loops.sizes, loops.reduced
    if update == accumulator or any(sizes[axis] == 0 for axis in axes):
        return init
    if all(is_always_one(sizes[axis]) for axis in axes) and all(x in updates or defining_op(x) for x in carried):
        return scope.tensors[update]  # The body runs once.
    op = defining_op(update) if update in carried else None
    if op is not None and op.name == "arith.select":
        if (result := selected(scope, accumulator, updates, carried, loops)) is not None:
            return result
    elif op is not None and [x for x in op.operands if x in carried] == [accumulator]:
        others, place = [x for x in op.operands if x not in carried], list(op.operands).index(accumulator)
        if op.name == "math.fma" and place == 2:
            a, b = (scope.tensors[x] for x in others)
            return _sum_of_products(scope, "arith.addf", init, others, a * b, loops)
        if op.name in _REDUCTIONS and not (place and op.name.startswith("arith.sub")):
            term, source = scope.tensors[others[0]], defining_op(others[0])
            if op.name in _SUMS and source is not None and source.name in ("arith.mulf", "arith.muli"):
                return _sum_of_products(scope, op.name, init, list(source.operands), term, loops)
            return apply(op.name, init, _REDUCTIONS[op.name](loops.spread(term), axes))
    raise UnsupportedError(
        "a reduction must combine its accumulator, once, with a value that depends on no accumulator: by a sum, a "
        "product, a max, a min, and, or or xor, or by selecting the greater or the lesser"
    )


def _sum_of_products(
    scope: Scope,
    name: str,
    init: Tensor,
    factors: Sequence[ir.Value],
    product: Tensor,
    loops: Loops,
) -> Tensor:
    if (total := convolved(scope, factors, loops)) is None:
        # A matmul would unfold windows in memory, which is worth it only if it then uses each element many times.
        has_windows = any(
            access is not None and access.has_windows for access in (access_of(scope, x) for x in factors)
        )
        total = contracted([scope.tensors[x] for x in factors], loops, scope.arch, takes_vectors=not has_windows)
    if total is None:
        return apply(name, init, _sum(loops.spread(product), loops.reduced))
    return rounded(total) if name.startswith("arith.add") and is_all_zeros(init) else apply(name, init, total)
