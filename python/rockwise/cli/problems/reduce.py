"""`reduce`, for `rockwise gen` and `rockwise run`."""

from __future__ import annotations

import argparse
import math

import numpy as np

from rockwise.base.dtypes import DType, as_dtype
from rockwise.cli.problems.kind import Array, Example, ProblemKind, add_array_arguments, axes_of, random_array
from rockwise.runtime.kernel import Kernel
from rockwise.targets.archs import Arch
from rockwise.tuning.accuracy import Expected, expected_near


def _add_arguments(parser: argparse.ArgumentParser, needs_sizes: bool) -> None:
    add_array_arguments(parser, needs_sizes)
    meaning = "sum, prod, max, min, mean, argmax or argmin (default: %(default)s)"
    parser.add_argument("--op", type=str.lower, default="sum", help=meaning)


def _kernel(options: argparse.Namespace, arch: Arch) -> Kernel:
    from rockwise.api.reduce_kernel import reduce_kernel

    return reduce_kernel(options.shape, axes_of(options), options.op, options.dtype, arch)


def _example(options: argparse.Namespace, generator: np.random.Generator) -> Example:
    from rockwise.api.reduce_kernel import canonical_op, result_dtype

    op, dtype, shape = canonical_op(options.op), as_dtype(options.dtype), options.shape
    reduced = sorted(axis % len(shape) for axis in axes_of(options))
    kept = tuple(size for axis, size in enumerate(shape) if axis not in reduced)
    length, out_dtype = math.prod(shape[axis] for axis in reduced), result_dtype(op, dtype)
    x = _in_range(op, dtype, shape, max(length, 1), generator)

    def expected() -> Expected:
        lines = np.moveaxis(x.astype(np.float64), reduced, range(len(kept), len(shape))).reshape(*kept, length)
        values = getattr(np, op)(lines, axis=-1)
        if op not in ("sum", "mean", "prod"):
            return Expected(values, 0.0)
        scale = 0.0 if op == "prod" else np.linalg.norm(lines, axis=-1) / (length if op == "mean" else 1)
        return expected_near(values, out_dtype, scale)

    title = f"{op} of {' x '.join(map(str, shape))} over axes {','.join(map(str, reduced))}, {dtype} to {out_dtype}"
    return Example(title, (x,), np.empty(kept, out_dtype.numpy), expected)


def _in_range(op: str, dtype: DType, shape: tuple[int, ...], length: int, generator: np.random.Generator) -> Array:
    """Random data whose result neither overflows nor vanishes."""
    if op == "sum" and dtype.is_float and dtype.bits == 8:
        return (generator.standard_normal(shape) * length**-0.5).astype(dtype.numpy)
    if op != "prod":
        return random_array(generator, shape, dtype)
    signs = generator.choice([-1, 1], shape) if dtype.numpy.kind not in "ub" else 1
    if dtype.is_float:
        return (signs * np.exp(generator.standard_normal(shape) * length**-0.5)).astype(dtype.numpy)
    return (signs * np.where(generator.random(shape) < 2 / length, 3, 1)).astype(dtype.numpy)


REDUCE = ProblemKind("reduce", "a reduction over any axes", _add_arguments, _kernel, _example)
