"""Convolution suites, in all three directions, against the algorithm that the vendor's library finds fastest."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import rockwise as rw
from rockwise.api.conv_geometry import ConvGeometry
from rockwise.api.conv_rows import CONV_FORMAT, ConvRow
from rockwise.base.errors import UnsupportedError
from rockwise.benchmark import computation
from rockwise.benchmark.suite import SuiteKind
from rockwise.runtime.arrays import torch_dtype
from rockwise.tuning.accuracy import Expected, expected_convolution, representable_in_tf32
from rockwise.tuning.gpu import Gpu
from rockwise.tuning.timing import Buffers, Contender, Piece, Workload


@dataclass(frozen=True)
class ConvProblem(ConvRow):
    """Each side takes x, the weights and the result's gradient, as a model's backward pass does, and reads two."""

    @property
    def description(self) -> str:
        return str(self.geometry())

    @property
    def work(self) -> float:
        shapes = self.geometry().shapes
        return 2 * math.prod(shapes["grad"]) * math.prod(shapes["weight"][1:]) / 1e12

    def workload(self, gpu: Gpu) -> Workload:
        geometry = self.geometry()

        def random(shape: Sequence[int]) -> Any:
            order, dtype = geometry.order, torch_dtype(geometry.dtype)
            array = gpu.torch.empty([shape[axis] for axis in order], dtype=dtype, device=gpu.device)
            array = array.normal_() if geometry.dtype.is_float else array.random_(-128, 128)
            array = representable_in_tf32(array, gpu.torch) if geometry.convolution.precision else array
            return array.permute(*map(order.index, range(len(order))))

        expect = functools.partial(_expected, gpu.torch, geometry)
        return Workload(lambda: Buffers(tuple(map(random, geometry.shapes.values())), ()), expect, self._pieces())

    def _pieces(self) -> list[Piece]:
        """A few images at a time. The gradient of the weights needs them all."""
        largest = max(map(math.prod, self.geometry().shapes.values()))
        step = self.n if self.direction == "weight" else max(self.n * computation.PIECE_ELEMENTS // largest, 1)
        parts = [slice(start, start + step) for start in range(0, self.n, step)]
        return [Piece([part, ..., part], [... if self.direction == "weight" else part]) for part in parts]

    def contenders(self, gpu: Gpu, peers: Sequence[str], configs: Mapping[str, Mapping[str, Any]]) -> list[Contender]:
        geometry = self.geometry()
        theirs = [Contender(name, _with_the_library(gpu.torch, geometry)) for name in peers]
        return theirs + [Contender(name, rw.fuse(geometry.computed)) for name in configs]


def _with_the_library(torch: Any, geometry: ConvGeometry) -> Callable[..., Any]:
    def call(*arrays: Any) -> Any:
        if not geometry.dtype.is_float:
            raise UnsupportedError("PyTorch has no convolution of integers on a GPU")
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=bool(geometry.convolution.precision)):
            return _with_pytorch(torch, geometry, *arrays)

    return call


def _with_pytorch(torch: Any, geometry: ConvGeometry, x: Any, weight: Any, grad: Any) -> Any:
    _, strides, padding, dilations = zip(*geometry.convolution.axes, strict=True)
    options = strides, padding, dilations, False, [0] * len(strides), geometry.convolution.groups
    if geometry.direction == "forward":
        return torch.convolution(x, weight, None, *options)
    are_wanted = [geometry.direction == each for each in ("data", "weight", "bias")]
    return torch.ops.aten.convolution_backward(grad, x, weight, None, *options, are_wanted)[are_wanted.index(True)]


def _expected(torch: Any, geometry: ConvGeometry, x: Any, weight: Any, grad: Any) -> list[Expected]:
    arrays = {"x": x, "weight": weight, "grad": grad}

    def product(*operands: Any) -> Any:
        with torch.backends.cudnn.flags(enabled=False):  # So the reference shares no code with the peer.
            return _with_pytorch(torch, geometry, **arrays | dict(zip(geometry.operands, operands, strict=True)))

    first, second = (arrays[name] for name in geometry.operands)
    return [expected_convolution(product, first, second, geometry.dtype, geometry.result_dtype)]


CONV_SUITE = SuiteKind(
    name=CONV_FORMAT.name,
    unit="TFLOP/s",
    columns=CONV_FORMAT.columns,
    problem=ConvProblem,
    peers=lambda gpu: ["MIOpen" if gpu.amd_arch else "cuDNN"],
)
