"""Suites of single operations whose speed is that of memory: reductions, normalisations and transposes."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import rockwise as rw
from rockwise.base.dtypes import DType, as_dtype, f32
from rockwise.base.errors import ArgumentError, DeviceError
from rockwise.benchmark.computation import COMPILED, EAGER, Array, Computation, FunctionProblem
from rockwise.benchmark.precompile import precompile
from rockwise.benchmark.suite import SuiteKind
from rockwise.tuning.accuracy import Expected, expected_near
from rockwise.tuning.gpu import Gpu
from rockwise.tuning.suite_files import Column, dtype_among, one_of, sizes
from rockwise.tuning.timing import Buffers, Contender, Workload, measure

EPS = 1e-5
_CACHES_TO_COPY, _COPY_SECONDS = 16, 0.4
_MOST_BYTES_TO_COPY = 1 << 30  # Its check takes about ten times as much memory.
_Integers: TypeAlias = tuple[int, ...]


def _lines(shape: _Integers, dtype: DType, axes: _Integers) -> tuple[Array, Array]:
    """An array, and what is left when the axes are reduced away."""
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    if not kept:
        return Array(shape, dtype, None), Array((), dtype, None)
    return Array(shape, dtype, kept[0]), Array(tuple(shape[axis] for axis in kept), dtype)


def _exact(values: Any, x: Any) -> list[Expected]:
    return [Expected(values, 0.0)]


def _sum(shape: _Integers, dtype: DType, axes: _Integers) -> Computation:
    x, total = _lines(shape, dtype, axes)

    def bounds(values: Any, x: Any) -> list[Expected]:
        return [expected_near(values, dtype, (x * x).sum(axes) ** 0.5)]

    return Computation([x], [total], lambda x: rw.sum(x, axes), lambda torch, x: x.sum(axes), bounds)


def _amax(shape: _Integers, dtype: DType, axes: _Integers) -> Computation:
    x, peak = _lines(shape, dtype, axes)
    return Computation([x], [peak], lambda x: rw.max(x, axes), lambda torch, x: x.amax(axes), _exact)


def _var_mean(shape: _Integers, dtype: DType, axes: _Integers) -> Computation:
    x, statistic = _lines(shape, dtype, axes)

    def bounds(variance: Any, mean: Any, x: Any) -> list[Expected]:
        typical_mean = (x * x).sum(axes) ** 0.5 * (mean.numel() / x.numel())
        return [expected_near(variance, dtype), expected_near(mean, dtype, typical_mean)]

    return Computation(
        [x],
        [statistic, statistic],
        lambda x: rw.var_mean(x, axes, correction=0),
        lambda torch, x: torch.var_mean(x, axes, correction=0),
        bounds,
    )


def _softmax(shape: _Integers, dtype: DType, axes: _Integers) -> Computation:
    if len(axes) != 1:
        raise ArgumentError(f"softmax takes one axis, not {len(axes)}")
    x, axis = _lines(shape, dtype, axes)[0], axes[0]
    return Computation([x], [x], lambda x: rw.softmax(x, axis), lambda torch, x: x.softmax(axis))


def _norm_arrays(shape: _Integers, dtype: DType, axes: _Integers) -> tuple[Array, Array]:
    """The input, and a weight or a bias."""
    if axes != tuple(range(len(shape) - len(axes), len(shape))):
        raise ArgumentError(f"PyTorch normalises only the last axes, in order, unlike {axes} of {len(shape)}")
    return _lines(shape, dtype, axes)[0], Array(shape[axes[0] :], dtype, None)


def _layer_norm(shape: _Integers, dtype: DType, axes: _Integers) -> Computation:
    x, parameter = _norm_arrays(shape, dtype, axes)
    return Computation(
        [x, parameter, parameter],
        [x],
        lambda x, weight, bias: rw.layer_norm(x, weight, bias, axis=axes, eps=EPS),
        lambda torch, x, weight, bias: torch.nn.functional.layer_norm(x, weight.shape, weight, bias, EPS),
    )


def _rms_norm(shape: _Integers, dtype: DType, axes: _Integers) -> Computation:
    x, parameter = _norm_arrays(shape, dtype, axes)
    return Computation(
        [x, parameter],
        [x],
        lambda x, weight: rw.rms_norm(x, weight, axis=axes, eps=EPS),
        lambda torch, x, weight: torch.nn.functional.rms_norm(x, weight.shape, weight, EPS),
    )


def _permute(shape: _Integers, dtype: DType, axes: _Integers) -> Computation:
    if len(axes) != len(shape):
        raise ArgumentError(f"permute needs all {len(shape)} axes, not {len(axes)}")
    longest = shape.index(max(shape))
    return Computation(
        [Array(shape, dtype, longest)],
        [Array(tuple(shape[axis] for axis in axes), dtype, axes.index(longest))],
        lambda x: rw.ascontiguousarray(rw.permute_dims(x, axes)),
        lambda torch, x: x.permute(axes).clone(memory_format=torch.contiguous_format),
        _exact,
    )


_OPS: dict[str, Callable[[_Integers, DType, _Integers], Computation]] = {
    "sum": _sum,
    "amax": _amax,
    "var_mean": _var_mean,
    "softmax": _softmax,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "permute": _permute,
}


@dataclass(frozen=True)
class MemoryProblem(FunctionProblem):
    op: str
    shape: _Integers
    dtype: str
    axes: _Integers

    @property
    def description(self) -> str:
        return f"{self.op} {'x'.join(map(str, self.shape))} {self.dtype} {','.join(map(str, self.axes))}"

    def computation(self) -> Computation:
        rank = len(self.shape)
        axes = tuple(axis % rank for axis in self.axes if -rank <= axis < rank)
        if len(set(axes)) != len(self.axes):
            raise ArgumentError(f"the axes {self.axes} are not distinct axes of a shape with {rank}")
        return _OPS[self.op](self.shape, as_dtype(self.dtype), axes)


def copy_speed(gpu: Gpu) -> float:
    """In TB/s, read and written: the better of the driver's copy and a kernel's."""
    array = Array((min(_CACHES_TO_COPY * gpu.cache_bytes, _MOST_BYTES_TO_COPY) // f32.bytes,), f32)
    workload = Workload(
        lambda: Buffers((array.random(gpu),), (array.empty(gpu.torch, gpu.device),)), lambda x: _exact(x, x)
    )
    copies = [
        Contender("driver", lambda x, y: y.copy_(x)),
        Contender("kernel", lambda x, y: gpu.torch.mul(x, 1, out=y)),
    ]
    results = measure(gpu, workload, copies, _COPY_SECONDS)
    if not (times := [result.seconds for result in results if result.status == "ok"]):
        raise DeviceError(f"a plain copy fails on {gpu.name}: {results[0].reason}")
    return 2 * array.shape[0] * f32.bytes / min(times) / 1e12


def _axes(text: str) -> _Integers:
    if not re.fullmatch(r"-?\d+([ ,]+-?\d+)*", text):
        raise ValueError("is not axes with spaces between them, as in 0 2 3")
    return tuple(map(int, re.findall(r"-?\d+", text)))


MEMORY_SUITE = SuiteKind(
    name="memory",
    unit="TB/s",
    columns={
        "op": Column(one_of(*_OPS)),
        "shape": Column(sizes),
        "dtype": Column(dtype_among("f64", "f32", "f16", "bf16")),
        "axes": Column(_axes),
    },
    problem=MemoryProblem,
    peers=lambda gpu: [EAGER, COMPILED],
    prepare=precompile,
)
