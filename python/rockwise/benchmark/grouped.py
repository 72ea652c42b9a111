"""Suites of the products of a mixture of experts, against `torch._grouped_mm`."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import rockwise as rw
from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import UnsupportedError, first_line
from rockwise.benchmark.computation import Array
from rockwise.benchmark.suite import SuiteKind
from rockwise.tuning.accuracy import expected_product
from rockwise.tuning.gpu import Gpu, full_precision_sums
from rockwise.tuning.suite_files import Column, dtype_among, positive_integer
from rockwise.tuning.timing import Buffers, Contender, Piece, Workload


@dataclass(frozen=True)
class GroupedProblem:
    """The weights lie as (groups, n, k)."""

    name: str
    group: str
    rows: int
    groups: int
    n: int
    k: int
    dtype: str

    @property
    def description(self) -> str:
        return f"{self.rows}x{self.n}x{self.k} in {self.groups} groups {self.dtype}"

    @property
    def work(self) -> float:
        return 2 * self.rows * self.n * self.k / 1e12

    def ends(self) -> list[int]:
        """Experts differ in how many rows they get, and some get none. It is the same in every run."""
        generator = np.random.default_rng(0)
        shares = generator.random(self.groups) ** 2
        return generator.multinomial(self.rows, shares / shares.sum()).cumsum().tolist()

    def workload(self, gpu: Gpu) -> Workload:
        dtype, ends = as_dtype(self.dtype), self.ends()

        def make_buffers() -> Buffers:
            a, b = (Array(shape, dtype).random(gpu) for shape in [(self.rows, self.k), (self.groups, self.n, self.k)])
            return Buffers((a, b.mT, gpu.torch.tensor(ends, dtype=gpu.torch.int32, device=gpu.device)), ())

        spans = enumerate(itertools.starmap(slice, itertools.pairwise([0, *ends])))
        pieces = [Piece([rows, group, ...], [rows]) for group, rows in spans if rows.start < rows.stop]
        return Workload(make_buffers, lambda a, b, _: [expected_product(a, b, dtype, dtype)], pieces)

    def contenders(self, gpu: Gpu, peers: Sequence[str], configs: Mapping[str, Mapping[str, Any]]) -> list[Contender]:
        def with_pytorch(*arrays: Any) -> Any:
            try:
                with full_precision_sums(gpu.torch, allow_tf32=False):
                    return gpu.torch._grouped_mm(*arrays)
            except (AttributeError, RuntimeError) as error:  # It takes only some versions, GPUs and sizes.
                raise UnsupportedError(first_line(error)) from None

        return [Contender(name, with_pytorch) for name in peers] + [Contender(x, rw.grouped_matmul) for x in configs]


GROUPED_SUITE = SuiteKind(
    name="grouped",
    unit="TFLOP/s",
    columns={
        **dict.fromkeys(("rows", "groups", "n", "k"), Column(positive_integer)),
        "dtype": Column(dtype_among("bf16")),  # For any other, PyTorch reads the ends on the host, which no graph can.
    },
    problem=GroupedProblem,
    peers=lambda gpu: ["PyTorch"],
)
