"""What a kind of kernel tells the commands, and the flags and data that kinds share."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from rockwise.base.dtypes import DType
from rockwise.runtime.kernel import Kernel
from rockwise.targets.archs import Arch
from rockwise.tuning.accuracy import Expected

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


def size(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number of 0 or more")
    return int(text)


def shape_reader(needs_sizes: bool) -> Callable[[str], tuple[int | None, ...]]:
    def shape(text: str) -> tuple[int | None, ...]:
        sizes = [part.strip() for part in re.split("[xX,]", text)]
        if needs_sizes and "?" in sizes:
            raise argparse.ArgumentTypeError(f"'{text}' leaves a size open, but a run needs them all")
        return tuple(None if part == "?" else size(part) for part in sizes)

    return shape


def add_array_arguments(parser: argparse.ArgumentParser, needs_sizes: bool) -> None:
    shape = shape_reader(needs_sizes)
    meaning = "as 128x4096 or 128,4096" + ("" if needs_sizes else "; ? is a size given at run time")
    default = "64x1024" if needs_sizes else "?x?"
    parser.add_argument("--shape", type=shape, default=default, help=f"{meaning} (default: %(default)s)")
    parser.add_argument("--axes", type=_axes, nargs="+", default=[(-1,)], help="as 0,2 or 0 2 (default: the last)")
    parser.add_argument("-t", "--dtype", default="f32", help="the dtype of x (default: %(default)s)")


def axes_of(options: argparse.Namespace) -> tuple[int, ...]:
    return tuple(axis for group in options.axes for axis in group)


def _axes(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"-?[0-9]+([ ,]+-?[0-9]+)*", text):
        raise argparse.ArgumentTypeError(f"'{text}' is not axes, as in 1 or 0,2")
    return tuple(map(int, re.split("[ ,]+", text)))


def random_array(generator: np.random.Generator, shape: tuple[int, ...], dtype: DType) -> Array:
    if dtype.is_float:
        return generator.standard_normal(shape, np.float64 if dtype.bits == 64 else np.float32).astype(dtype.numpy)
    if dtype.numpy.kind == "b":
        return generator.random(shape) < 0.5
    limits = np.iinfo(dtype.numpy)
    return generator.integers(max(limits.min, -128), min(limits.max, 255), shape, dtype.numpy, endpoint=True)
