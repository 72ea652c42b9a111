"""Reductions and softmax as kernels for a given arch, with sizes that may be left to run time."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rockwise.abi.description import Operand
from rockwise.base import dtypes
from rockwise.base.dtypes import DType, as_dtype
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.graph.op import Op
from rockwise.graph.primitives import CAST, MEMBER
from rockwise.kernels.fused import kernel_of_variants
from rockwise.kernels.reduction.body import reduction
from rockwise.kernels.reduction.choice import row_config
from rockwise.kernels.spec import LOAD, SIZE, Access, KernelSize, KernelSpec, Step, SymbolicSize, Write
from rockwise.lang.assumptions import MAX_32_BIT_INDEX, Assumptions, usual_assumptions
from rockwise.layout.strided import StridedMap, SubAxis
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.ops import reductions
from rockwise.ops.pointwise import DIVIDE, MULTIPLY, SOFTMAX_WEIGHT, SUBTRACT
from rockwise.runtime.kernel import Kernel
from rockwise.targets.archs import Arch, find_arch

OPS = ("sum", "prod", "max", "min", "mean", "argmax", "argmin")
_SPELLINGS = {"product": "prod", "amax": "max", "amin": "min"}
_HAVE_IDENTITIES = ("sum", "prod", "mean", "softmax")  # These have a result over no elements.
_LARGE = 1 << 20  # What an unknown size is scheduled as. No block holds such a row, so any length then works.
_MULTIPROCESSORS = 128


def reduce_kernel(
    shape: Sequence[int | None],
    axes: int | Sequence[int] | None = None,
    op: str = "sum",
    dtype: Any = "f32",
    arch: str | Arch = "sm_90a",
    *,
    out_dtype: Any = None,
) -> Kernel:
    """A kernel that reduces these axes away, or all of them. A size of None is taken at run time.

    `op` is "sum", "prod", "max", "min", "mean", "argmax" or "argmin". The dtypes are those of the tensor functions.
    """
    problem = _Problem.of(shape, axes, as_dtype(dtype), canonical_op(op))
    return problem.kernel(find_arch(arch), problem.result_dtype if out_dtype is None else as_dtype(out_dtype))


def softmax_kernel(shape: Sequence[int | None], axes: int | Sequence[int], dtype: Any, arch: str | Arch) -> Kernel:
    problem = _Problem.of(shape, axes, as_dtype(dtype), "softmax")
    return problem.kernel(find_arch(arch), problem.result_dtype)


def canonical_op(op: Any) -> str:
    if not isinstance(op, str) or (name := _SPELLINGS.get(op, op)) not in OPS:
        raise ArgumentError(f"unknown reduction {op!r}; the reductions are {' '.join(OPS)}")
    return name


def result_dtype(op: str, dtype: DType) -> DType:
    if op in ("mean", "softmax"):
        return dtype if dtype.is_float else dtypes.f32
    is_count = op.startswith("arg") or (op in ("sum", "prod") and not dtype.is_float)
    return dtypes.i64 if is_count else dtype


@dataclass(frozen=True)
class _Problem:
    sizes: tuple[str, ...]
    groups: tuple[list[int], list[int]]  # The axes that make the rows, and those that make the columns.
    dtype: DType
    op: str

    @staticmethod
    def of(shape: Any, axes: Any, dtype: DType, op: str) -> _Problem:
        is_shape = isinstance(shape, Sequence) and shape and len(shape) <= 8
        if not (is_shape and all(x is None or (isinstance(x, numbers.Integral) and int(x) >= 0) for x in shape)):
            raise ArgumentError(f"the shape must have 1 to 8 sizes, each a number or None, unlike {shape!r}")
        rank = len(shape)
        named = range(rank) if axes is None else axes if isinstance(axes, Sequence) else [axes]
        reduced = sorted({int(x) % rank for x in named if isinstance(x, numbers.Integral) and -rank <= int(x) < rank})
        if not reduced or len(reduced) != len(named):
            raise ArgumentError(f"the axes {axes!r} are not distinct axes of a shape with {rank}")
        if op not in _HAVE_IDENTITIES and any(shape[axis] == 0 for axis in reduced):
            raise ArgumentError(f"{op} has no result over the empty axes {reduced} of {tuple(shape)}")
        if dtype is dtypes.e2m1:
            raise UnsupportedError("e2m1 arrays are taken only by scaled_matmul")
        sizes = tuple(f"d{axis}" if size is None else str(size) for axis, size in enumerate(shape))
        return _Problem(sizes, ([axis for axis in range(rank) if axis not in reduced], reduced), dtype, op)

    @property
    def result_dtype(self) -> DType:
        return result_dtype(self.op, self.dtype)

    def kernel(self, arch: Arch, out_dtype: DType) -> Kernel:
        if out_dtype in (dtypes.e8m0, dtypes.e2m1):
            raise UnsupportedError(f"{self.op} cannot round its result to {out_dtype}; ask for another out_dtype")
        kept = self.sizes if self.op == "softmax" else tuple(self.sizes[axis] for axis in self.groups[0])
        signature = Operand("x", self.dtype.name, self.sizes), Operand("y", out_dtype.name, kept, "output")
        needs = () if self.op in _HAVE_IDENTITIES else (f"{self._product(self.groups[1])} > 0",)
        variants = []
        for case in usual_assumptions(signature):
            if "x" in case.aligned or not case.aligned:
                variants.append((case.name, self._spec(case, arch, (*needs, *case.guards()))))
        return kernel_of_variants(self.op, arch, reduction, variants)

    def _product(self, axes: list[int]) -> str:
        return " * ".join(self.sizes[axis] for axis in axes) or "1"

    def _spec(self, case: Assumptions, arch: Arch, guards: tuple[str, ...]) -> KernelSpec:
        last = len(self.sizes) - 1
        fast_axis, vector = int(last in self.groups[1]), CHUNK_BYTES // self.dtype.bytes if "x" in case.aligned else 1
        rows, columns = (
            math.prod(max(int(x), 1) if x.isdigit() else _LARGE for x in map(self.sizes.__getitem__, group))
            for group in self.groups
        )
        scheduler: Any = "normalization" if self.op == "softmax" else "reduction"
        config, _ = row_config(scheduler, (rows, columns), fast_axis, vector, self.dtype.bytes, arch, _MULTIPROCESSORS)
        lengths = [self._size(self._product(group), vector if last in group else 1) for group in self.groups]
        bands, trips = (
            f"ceil_div({self._product(group)}, {size})" for group, size in zip(self.groups, config.tile, strict=True)
        )
        splits = SymbolicSize(f"max(min(ceil_div(16 * multiprocessors, max({bands}, 1)), {trips} // 2), 1)", least=1)
        steps = self._steps(self._access(case, case.signature[0], self.groups), lengths)
        kept = self.groups if self.op == "softmax" else (list(range(len(self.groups[0]))), [])
        writes = (Write(len(steps) - 1, self._access(case, case.signature[1], kept)),)
        return KernelSpec(case.signature, steps, writes, tuple(lengths), config, case.index_bits, splits, guards)

    def _size(self, formula: str, divisor: int) -> KernelSize:
        if formula.isdigit() and 0 < int(formula) <= MAX_32_BIT_INDEX:
            return int(formula)
        return SymbolicSize(formula, divisor)

    def _access(self, case: Assumptions, operand: Operand, groups: tuple[list[int], list[int]]) -> Access:
        is_aligned, last = operand.name in case.aligned, len(operand.shape) - 1
        multiple = CHUNK_BYTES // as_dtype(operand.dtype).bytes if is_aligned else 1

        def sub_axis(axis: int) -> SubAxis:
            size = self._size(operand.shape[axis], multiple if axis == last else 1)
            stride = SymbolicSize(f"{operand.name}.stride{axis}", multiple, 0 if is_aligned else None)
            return SubAxis(size, 1 if is_aligned and axis == last else stride)

        axes = tuple(tuple(map(sub_axis, group)) for group in groups)
        return Access(operand.name, (StridedMap((axes[0] or (SubAxis(1, 0),), axes[1])),), is_aligned)

    def _steps(self, x: Access, lengths: list[KernelSize]) -> tuple[Step, ...]:
        wide = self.result_dtype if self.op in ("sum", "prod", "mean", "softmax") else self.dtype
        wide = wide if wide.bits >= 32 else dtypes.f32 if wide.is_float else dtypes.i32
        steps = [Step(LOAD, self.dtype, (), x), Step(CAST, wide, (0,))]

        def add(op: Op, *inputs: int, attrs: Any = None, dtype: DType = wide) -> int:
            steps.append(Step(op, dtype, inputs, attrs))
            return len(steps) - 1

        reducer = getattr(reductions, "SUM" if self.op == "mean" else self.op.upper())
        if reducer.has_indices:
            columns = Access(None, (StridedMap(((), (SubAxis(lengths[1], 1),))),))
            add(MEMBER, add(reducer, 1, add(LOAD, attrs=columns, dtype=dtypes.i64)), attrs=1, dtype=dtypes.i64)
        elif self.op == "softmax":
            pair = add(reducer, 1)
            weights = add(SOFTMAX_WEIGHT, add(SUBTRACT, 1, add(MEMBER, pair, attrs=0)))
            add(MULTIPLY, weights, add(DIVIDE, add(SIZE, attrs=1), add(MEMBER, pair, attrs=1)))
        else:
            result = add(MEMBER, add(reducer, 1), attrs=0)
            if self.op == "mean":
                add(DIVIDE, result, add(SIZE, attrs=lengths[1]))
        return tuple(steps)
