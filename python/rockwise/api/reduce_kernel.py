"""Reductions and softmax as kernels for a given arch, with sizes that may be left to run time."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

from rockwise.base import dtypes
from rockwise.base.dtypes import DType, as_dtype
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.fusion.graph_kernel import graph_kernel
from rockwise.fusion.parameters import ArrayParameter
from rockwise.graph import nodes
from rockwise.graph.tensor import FUNCTIONS, Tensor
from rockwise.runtime.kernel import Kernel
from rockwise.targets.archs import Arch, find_arch

OPS = ("sum", "prod", "max", "min", "mean", "argmax", "argmin")
_SPELLINGS = {"product": "prod", "amax": "max", "amin": "min"}
_HAVE_IDENTITIES = ("sum", "prod", "mean", "softmax")  # These have a result over no elements.


def reduce_kernel(
    shape: Sequence[int | None],
    axes: int | Sequence[int] | None = None,
    op: str = "sum",
    dtype: Any = "f32",
    arch: str | Arch = "sm_90a",
    *,
    out_dtype: Any = None,
) -> Kernel:
    """A kernel that reduces these axes away, or all of them. A size of None is taken at run time.

    `op` is "sum", "prod", "max", "min", "mean", "argmax" or "argmin". The dtypes are those of the tensor functions.
    """
    return _kernel(canonical_op(op), shape, axes, as_dtype(dtype), find_arch(arch), out_dtype)


def softmax_kernel(shape: Sequence[int | None], axes: int | Sequence[int], dtype: Any, arch: str | Arch) -> Kernel:
    return _kernel("softmax", shape, axes, as_dtype(dtype), find_arch(arch), None)


def canonical_op(op: Any) -> str:
    if not isinstance(op, str) or (name := _SPELLINGS.get(op, op)) not in OPS:
        raise ArgumentError(f"unknown reduction {op!r}; the reductions are {' '.join(OPS)}")
    return name


def result_dtype(op: str, dtype: DType) -> DType:
    if op in ("mean", "softmax"):
        return dtype if dtype.is_float else dtypes.f32
    is_count = op.startswith("arg") or (op in ("sum", "prod") and not dtype.is_float)
    return dtypes.i64 if is_count else dtype


def _kernel(op: str, shape: Any, axes: Any, dtype: DType, arch: Arch, out_dtype: Any) -> Kernel:
    is_shape = isinstance(shape, Sequence) and shape and len(shape) <= 8
    if not (is_shape and all(x is None or (isinstance(x, numbers.Integral) and int(x) >= 0) for x in shape)):
        raise ArgumentError(f"the shape must have 1 to 8 sizes, each a number or None, unlike {shape!r}")
    rank, result = len(shape), result_dtype(op, dtype) if out_dtype is None else as_dtype(out_dtype)
    named = range(rank) if axes is None else axes if isinstance(axes, Sequence) else [axes]
    reduced = sorted({int(x) % rank for x in named if isinstance(x, numbers.Integral) and -rank <= int(x) < rank})
    if not reduced or len(reduced) != len(named):
        raise ArgumentError(f"the axes {axes!r} are not distinct axes of a shape with {rank}")
    if op not in _HAVE_IDENTITIES and any(shape[axis] == 0 for axis in reduced):
        raise ArgumentError(f"{op} has no result over the empty axes {reduced} of {tuple(shape)}")
    if dtype is dtypes.e2m1:
        raise UnsupportedError("e2m1 arrays are taken only by scaled_matmul")
    if result in (dtypes.e8m0, dtypes.e2m1):
        raise UnsupportedError(f"{op} cannot round its result to {result}; ask for another out_dtype")

    def build(x: Tensor) -> list[Tensor]:
        if not op.startswith("arg"):
            return [FUNCTIONS[op](x, reduced).astype(result)]
        kept = [size for axis, size in enumerate(x.shape) if axis not in reduced]  # These functions take one axis.
        return [FUNCTIONS[op](Tensor(nodes.as_rows(x.node, reduced)), 1).reshape(kept).astype(result)]

    sizes = tuple(f"d{axis}" if size is None else int(size) for axis, size in enumerate(shape))
    x = ArrayParameter("x", dtype, sizes, has_any_pitch=True)
    return graph_kernel(op, [x], build, arch, result_names=["y"], results_have_any_pitch=True)
