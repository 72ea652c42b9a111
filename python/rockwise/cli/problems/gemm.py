"""`gemm`, for `rockwise gen` and `rockwise run`."""

from __future__ import annotations

import argparse

import numpy as np

from rockwise.abi.configs import GemmConfig
from rockwise.base.dtypes import as_dtype
from rockwise.base.matmul_rules import dtype_and_precision, result_dtype
from rockwise.cli.fields import parse_fields
from rockwise.cli.problems.kind import Array, Example, ProblemKind, random_array, size
from rockwise.runtime.kernel import Kernel
from rockwise.targets.archs import Arch
from rockwise.tuning.accuracy import expected_product, representable_in_tf32


def _add_arguments(parser: argparse.ArgumentParser, needs_sizes: bool) -> None:
    default, meaning = (256, "256") if needs_sizes else (None, "any, given at run time")
    for flag, what in ("-m", "rows of a"), ("-n", "columns of b"), ("-k", "columns of a, and rows of b"):
        parser.add_argument(flag, type=size, default=default, help=f"{what} (default: {meaning})")
    parser.add_argument("--batch", type=size, default=1, help="the number of products (default: 1)")
    parser.add_argument("-t", "--dtype", default="f16", help="the dtype of a and b, or tf32 (default: f16)")
    parser.add_argument("--out-dtype", metavar="DTYPE", help="the dtype of c (default: as for matmul)")
    for flag, choices in ("--a-layout", ("mk", "km")), ("--b-layout", ("kn", "nk")):
        meaning = f"the contiguous axis comes last (default: {choices[0]})"
        parser.add_argument(flag, type=str.lower, choices=choices, default=choices[0], help=meaning)
    parser.add_argument("--precision", type=str.lower, choices=("tf32", "fast"), help="trade accuracy for speed")
    parser.add_argument(
        "--config", action="append", default=[], metavar="KEY=VALUE,...", help="fields that replace the default choice"
    )


def _kernel(options: argparse.Namespace, arch: Arch) -> Kernel:
    dtype, precision = dtype_and_precision(options.dtype, options.precision)
    from rockwise.api.gemm_kernel import gemm_kernel

    config = parse_fields(GemmConfig, ",".join(options.config), "--config") or None
    return gemm_kernel(
        options.m,
        options.n,
        options.k,
        dtype,
        arch,
        batch=options.batch,
        a_layout=options.a_layout,
        b_layout=options.b_layout,
        out_dtype=options.out_dtype,
        precision=precision,
        config=config,
    )


def _example(options: argparse.Namespace, generator: np.random.Generator) -> Example:
    dtype, precision = dtype_and_precision(options.dtype, options.precision)
    out_dtype = as_dtype(options.out_dtype or result_dtype(dtype))
    batch = () if options.batch == 1 else (options.batch,)

    def operand(axes: str, layout: str) -> Array:
        stored = random_array(generator, (*batch, *(getattr(options, axis) for axis in layout)), dtype)
        if precision == "tf32":
            stored = representable_in_tf32(stored, np)
        return stored if layout == axes else stored.swapaxes(-1, -2)

    a, b = operand("mk", options.a_layout), operand("kn", options.b_layout)
    sizes = " x ".join(map(str, (*batch, options.m, options.n, options.k)))
    return Example(
        f"gemm {sizes}, {dtype} to {out_dtype}",
        (a, b),
        np.empty((*batch, options.m, options.n), out_dtype.numpy),
        lambda: expected_product(a.astype(np.float64), b.astype(np.float64), dtype, out_dtype, precision),
    )


GEMM = ProblemKind("gemm", "the matrix product c = a @ b", _add_arguments, _kernel, _example)
