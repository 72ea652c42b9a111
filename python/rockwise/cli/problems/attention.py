"""`attention`, for `rockwise gen` and `rockwise run`."""

from __future__ import annotations

import argparse

import ml_dtypes
import numpy as np

from rockwise.base.dtypes import as_dtype
from rockwise.cli.problems.kind import Example, ProblemKind, random_array, size
from rockwise.runtime.kernel import Kernel
from rockwise.targets.archs import Arch
from rockwise.tuning.accuracy import Expected, expected_near

_SIZES_OF_A_RUN = {"batch": 1, "heads": 2, "queries": 128, "keys": 128}


def _add_arguments(parser: argparse.ArgumentParser, needs_sizes: bool) -> None:
    for name, default in _SIZES_OF_A_RUN.items():
        meaning = f"default: {default if needs_sizes else 'any, given at run time'}"
        parser.add_argument(f"--{name}", type=size, default=default if needs_sizes else None, help=meaning)
    parser.add_argument("--kv-heads", type=size, default=None, help="the heads of k and v (default: those of q)")
    parser.add_argument("--head-size", type=size, default=128, help="default: %(default)s")
    parser.add_argument("-t", "--dtype", default="f16", help="the dtype of q, k and v (default: %(default)s)")
    corners, meaning = ("top-left", "bottom-right"), "hide later keys, with these corners aligned (top-left if bare)"
    parser.add_argument("--causal", nargs="?", choices=corners, const=corners[0], default=False, help=meaning)


def _kernel(options: argparse.Namespace, arch: Arch) -> Kernel:
    from rockwise.api.attention_kernel import attention_kernel

    sizes = options.batch, options.heads, options.queries, options.keys, options.head_size
    grouping = {} if options.kv_heads is None else {"kv_heads": options.kv_heads}
    return attention_kernel(*sizes, options.dtype, arch, causal=options.causal, **grouping)


def _example(options: argparse.Namespace, generator: np.random.Generator) -> Example:
    dtype, queries, keys = as_dtype(options.dtype), options.queries, options.keys
    kv_heads = options.heads if options.kv_heads is None else options.kv_heads
    q, k, v = (
        random_array(generator, (options.batch, heads, length, options.head_size), dtype)
        for heads, length in ((options.heads, queries), (kv_heads, keys), (kv_heads, keys))
    )

    def expected() -> Expected:
        wide_k, wide_v = (np.repeat(x.astype(np.float64), options.heads // max(kv_heads, 1), axis=1) for x in (k, v))
        diagonal = {False: keys, "top-left": 0, "bottom-right": keys - queries}[options.causal]
        scores = q.astype(np.float64) @ wide_k.swapaxes(2, 3) * options.head_size**-0.5
        weights = np.exp(scores) * np.tri(queries, keys, diagonal)
        weights /= np.maximum(weights.sum(3, keepdims=True), np.finfo(np.float64).tiny)
        near, terms = expected_near(weights @ wide_v, dtype), weights @ abs(wide_v)
        # Each weight is rounded to the dtype for the second matmul.
        return Expected(near.values, near.tolerance + float(ml_dtypes.finfo(dtype.numpy).eps) * terms)

    title = f"attention of {' x '.join(map(str, q.shape))} over {kv_heads} x {keys} keys, {dtype}"
    return Example(title, (q, k, v), np.empty_like(q), expected)


ATTENTION = ProblemKind("attention", "softmax(q @ k.T / sqrt(head size)) @ v", _add_arguments, _kernel, _example)
