"""`softmax`, for `rockwise gen` and `rockwise run`."""

from __future__ import annotations

import argparse

import numpy as np

from rockwise.base.dtypes import as_dtype
from rockwise.cli.problems.kind import Example, ProblemKind, add_array_arguments, axes_of, random_array
from rockwise.runtime.kernel import Kernel
from rockwise.targets.archs import Arch
from rockwise.tuning.accuracy import Expected, expected_near


def _kernel(options: argparse.Namespace, arch: Arch) -> Kernel:
    from rockwise.api.reduce_kernel import softmax_kernel

    return softmax_kernel(options.shape, axes_of(options), options.dtype, arch)


def _example(options: argparse.Namespace, generator: np.random.Generator) -> Example:
    from rockwise.api.reduce_kernel import result_dtype

    dtype, along = as_dtype(options.dtype), tuple(sorted(axis % len(options.shape) for axis in axes_of(options)))
    x, out_dtype = random_array(generator, options.shape, dtype), result_dtype("softmax", dtype)

    def expected() -> Expected:
        wide = x.astype(np.float64)
        weights = np.exp(wide - wide.max(along, keepdims=True, initial=-np.inf))
        return expected_near(weights / weights.sum(along, keepdims=True), out_dtype)

    title = f"softmax of {' x '.join(map(str, x.shape))} over axes {','.join(map(str, along))}, {dtype} to {out_dtype}"
    return Example(title, (x,), np.empty(x.shape, out_dtype.numpy), expected)


SOFTMAX = ProblemKind("softmax", "exp(x) over its sum along some axes", add_array_arguments, _kernel, _example)
