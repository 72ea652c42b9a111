"""Problems that are a function of arrays, written once for Rockwise and once for PyTorch."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import rockwise as rw
from rockwise.base.dtypes import DType
from rockwise.runtime.arrays import torch_dtype
from rockwise.tuning.accuracy import Expected, expected_near
from rockwise.tuning.gpu import Gpu, full_precision_sums
from rockwise.tuning.timing import Buffers, Contender, Piece, Workload, as_tuple

EAGER, COMPILED = "eager", "torch.compile"
PIECE_ELEMENTS = 1 << 26  # Half a gigabyte in float64, of which a check holds about ten.


class Array(NamedTuple):
    """An input or an output."""

    shape: tuple[int, ...]
    dtype: DType
    cut: int | None = 0  # The axis along which it is checked in pieces; None if each piece needs all of it.
    deviation: float = 1.0  # Of a random input.
    classes: int = 0  # If not 0, a random input holds labels below this.

    def empty(self, torch: Any, device: Any) -> Any:
        return torch.empty(self.shape, dtype=torch_dtype(self.dtype), device=device)

    def random(self, gpu: Gpu) -> Any:
        array = self.empty(gpu.torch, gpu.device)
        if self.dtype.is_float:
            return array.normal_(0, self.deviation)
        if self.classes:
            return array.random_(self.classes)
        array.bernoulli_(0.9)[..., 0] = True  # A mask, which leaves something of every row.
        return array

    def index_of(self, part: slice) -> Any:
        return ... if self.cut is None else (slice(None),) * self.cut + (part,)


@dataclass(frozen=True)
class Computation:
    inputs: Sequence[Array]
    outputs: Sequence[Array]
    ours: Callable[..., Any]
    theirs: Callable[..., Any]  # Takes the module `torch` first. On float64 inputs it is also the reference.
    # From the reference's results and then the inputs, where the usual bounds are too tight or too loose.
    bounds: Callable[..., Sequence[Expected]] | None = None

    def expect(self, torch: Any, *inputs: Any) -> Sequence[Expected]:
        results = as_tuple(self.theirs(torch, *inputs))
        if self.bounds:
            return self.bounds(*results, *inputs)
        return [expected_near(values, output.dtype) for values, output in zip(results, self.outputs, strict=True)]

    def pieces(self) -> list[Piece]:
        first = self.inputs[0]
        length = 1 if first.cut is None else first.shape[first.cut]
        elements = max(math.prod(array.shape) for array in (*self.inputs, *self.outputs))
        step = max(length * PIECE_ELEMENTS // elements, 1)
        parts = [slice(start, start + step) for start in range(0, length, step)]
        return [
            Piece([x.index_of(part) for x in self.inputs], [x.index_of(part) for x in self.outputs]) for part in parts
        ]

    def for_torch(self, torch: Any) -> Callable[..., Any]:
        return lambda *inputs: self.theirs(torch, *inputs)


@dataclass(frozen=True)
class FunctionProblem(abc.ABC):
    """A subclass has the columns of its suite, and says what they stand for."""

    name: str
    group: str

    def __post_init__(self) -> None:
        self.computation()  # Cells that do not fit together fail while the file is read.

    @abc.abstractmethod
    def computation(self) -> Computation: ...

    @property
    @abc.abstractmethod
    def description(self) -> str: ...

    @property
    def work(self) -> float:
        computation = self.computation()
        return sum(math.prod(x.shape) * x.dtype.bytes for x in (*computation.inputs, *computation.outputs)) / 1e12

    def workload(self, gpu: Gpu) -> Workload:
        computation = self.computation()
        return Workload(
            lambda: Buffers(tuple(array.random(gpu) for array in computation.inputs), ()),
            functools.partial(computation.expect, gpu.torch),
            computation.pieces(),
        )

    def contenders(self, gpu: Gpu, peers: Sequence[str], configs: Mapping[str, Mapping[str, Any]]) -> list[Contender]:
        computation = self.computation()
        functions = {EAGER: computation.for_torch(gpu.torch), COMPILED: compiled_afresh(gpu.torch, computation)}
        ours = [Contender(name, rw.fuse(computation.ours)) for name in configs]
        return [*(Contender(name, functions[name]) for name in peers), *ours]


def compiled_afresh(torch: Any, computation: Computation, backend: Any = "inductor") -> Callable[..., Any]:
    """Forgets earlier rows, since after a few shapes PyTorch gives up on a function and runs it eagerly."""
    torch.compiler.reset()
    compiled = torch.compile(computation.for_torch(torch), backend=backend, dynamic=False, fullgraph=True)

    def call(*inputs: Any) -> Any:
        with full_precision_sums(torch, allow_tf32=False):
            return compiled(*inputs)

    return call
