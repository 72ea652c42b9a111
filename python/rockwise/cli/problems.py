"""The kinds of kernel that `rockwise gen` and `rockwise run` know. A new kind is one more record in `KINDS`."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from rockwise.benchmark.accuracy import Expected, expected_product, representable_in_tf32
from rockwise.cli.fields import parse_fields
from rockwise.dtypes import DType, as_dtype
from rockwise.errors import ArgumentError
from rockwise.kernel import Kernel
from rockwise.targets.archs import Arch

Array: TypeAlias = np.ndarray[Any, Any]


@dataclass(frozen=True)
class Example:
    """Random inputs for a kernel, and what it should make of them."""

    title: str
    inputs: tuple[Array, ...]
    output: Array  # Not yet filled.
    expected: Callable[[], Expected]  # Put off, so that work that the simulator refuses is refused at once.


@dataclass(frozen=True)
class ProblemKind:
    name: str
    summary: str
    add_arguments: Callable[[argparse.ArgumentParser, bool], None]  # The flag says whether sizes must have values.
    kernel: Callable[[argparse.Namespace, Arch], Kernel]
    example: Callable[[argparse.Namespace, np.random.Generator], Example]


def add_kind_parsers(parser: argparse.ArgumentParser, *, needs_sizes: bool) -> list[argparse.ArgumentParser]:
    """Gives a command one subcommand for each kind, which sets `kind` in the options."""
    subparsers = parser.add_subparsers(title="kernels", metavar="KERNEL", required=True)
    parsers = []
    for kind in KINDS:
        parsers.append(subparsers.add_parser(kind.name, help=kind.summary, description=kind.summary))
        parsers[-1].set_defaults(kind=kind)
        kind.add_arguments(parsers[-1], needs_sizes)
    return parsers


def size(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number of 0 or more")
    return int(text)


def gemm_config_fields(text: str) -> dict[str, Any]:
    from rockwise.kernels.gemm_config import GemmConfig

    return parse_fields(GemmConfig, text, "--config")


def _random(generator: np.random.Generator, shape: tuple[int, ...], dtype: DType) -> Array:
    if dtype.is_float:
        return generator.standard_normal(shape, np.float64 if dtype.bits == 64 else np.float32).astype(dtype.numpy)
    limits = np.iinfo(dtype.numpy)
    return generator.integers(max(limits.min, -128), min(limits.max, 255), shape, dtype.numpy, endpoint=True)


def _add_gemm_arguments(parser: argparse.ArgumentParser, needs_sizes: bool) -> None:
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


def _dtype_and_precision(options: argparse.Namespace) -> tuple[DType, str | None]:
    if options.dtype.lower() != "tf32":
        return as_dtype(options.dtype), options.precision
    if options.precision not in (None, "tf32"):
        raise ArgumentError(f"-t tf32 means -t f32 --precision tf32, so it cannot have --precision {options.precision}")
    return as_dtype("f32"), "tf32"


def _gemm_kernel(options: argparse.Namespace, arch: Arch) -> Kernel:
    dtype, precision = _dtype_and_precision(options)
    config = gemm_config_fields(",".join(options.config)) or None
    from rockwise.kernels.gemm import gemm_kernel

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


def _gemm_example(options: argparse.Namespace, generator: np.random.Generator) -> Example:
    from rockwise.kernels.gemm_config import result_dtype

    dtype, precision = _dtype_and_precision(options)
    out_dtype = as_dtype(options.out_dtype or result_dtype(dtype))
    batch = () if options.batch == 1 else (options.batch,)

    def operand(axes: str, layout: str) -> Array:
        stored = _random(generator, (*batch, *(getattr(options, axis) for axis in layout)), dtype)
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


KINDS = (ProblemKind("gemm", "the matrix product c = a @ b", _add_gemm_arguments, _gemm_kernel, _gemm_example),)
