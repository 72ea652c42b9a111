"""Whether a candidate's results are right. A check runs it on the first scratch set, and says what is wrong."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import ml_dtypes

from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.kernels.gemm.family import GemmProblem
from rockwise.runtime.kernel_call import KernelCall
from rockwise.tuning.accuracy import expected_product, representable_in_tf32
from rockwise.tuning.keys import is_plain_gemm, parts_of
from rockwise.tuning.scratch import AT_ONCE, Scratch
from rockwise.tuning.timing import Piece, Reference

Run: TypeAlias = Callable[[], None]
_PIECE = 1 << 24  # The most elements of a matrix that are held in float64.


def bytes_to_check(problem: Any, set_bytes: int) -> int:
    """About the most that a check holds, beside the scratch arrays: a copy of the results, and temporaries."""
    return set_bytes + 64 * min(set_bytes, _PIECE if is_plain_gemm(problem) else AT_ONCE)


class AgainstFloat64:
    """For a plain GEMM."""

    def __init__(self, scratch: Scratch, problem: GemmProblem) -> None:
        assert problem.c is not None
        (a, b, precision, *_), c, torch = problem, problem.c, scratch.gpu.torch
        scratch.fill(lambda x: representable_in_tf32(x, torch) if precision == "tf32" else x)

        def expect(left: Any, right: Any) -> Any:
            return [expected_product(left, right, a.dtype, c.dtype, precision)]

        operands, pieces = [scratch.read(a), scratch.read(b)], list(_pieces(*c.shape, a.shape[2]))
        self._scratch, self._c, self._reference = scratch, c, Reference(scratch.gpu, expect, operands, pieces)

    def fault(self, run: Run) -> str | None:
        self._scratch.gpu.poison(self._scratch.view(self._c))
        run()
        comparison = self._reference.compare([self._scratch.read(self._c)])
        return None if comparison.passed else str(comparison)


def _pieces(*sizes: int) -> Iterator[Piece]:
    batch, m, n, k = sizes
    rows = min(m, max(_PIECE // k, 1), _PIECE // min(n, math.isqrt(_PIECE)))
    columns = min(n, max(_PIECE // max(k, rows), 1))
    batches = max(_PIECE // max(rows * k, k * columns, rows * columns), 1)
    steps = zip((batch, m, n), (batches, rows, columns), strict=True)
    for some, row, column in itertools.product(*([slice(x, x + step) for x in range(0, y, step)] for y, step in steps)):
        yield Piece([(some, row), (some, slice(None), column)], [(some, row, column)])


class AgainstDefault:
    """Compares all the memory of the arrays that the kernel writes, so a stray write shows too.

    The data has few digits, so most sums are exact in any order, and a comparison with one seldom tips.
    """

    def __init__(
        self, scratch: Scratch, problem: Any, default: KernelCall, run_default: Run, *, reads_outputs: bool = False
    ) -> None:
        roles = list(zip(default.views, (x.role for x in default.binding.signature), strict=True))
        self._scratch, self._share = scratch, _share_of_error(problem)
        self._read = {view.array for view, role in roles if reads_outputs or role != "output"}
        self._written = {view.array for view, role in roles if role != "input"}
        # Roots and logarithms would leave little to compare, so such a kernel gets positive numbers.
        for shaped in (lambda x: (8 * x).round() / 8, lambda x: (4 * x.abs()).ceil().clamp(1, 8) / 8):
            scratch.fill(shaped)
            self._run(run_default, poisons=False)
            if all(x.isfinite().all() for array in self._written for x in self._parts(scratch.arrays[array][0])):
                break
        self._run(run_default)
        self._expected = {array: scratch.arrays[array][0].clone() for array in self._written}
        self._typical = {array: self._typical_size(x) for array, x in self._expected.items()}
        self.has_numbers = not any(map(math.isnan, self._typical.values()))  # If not, anything might pass.

    def fault(self, run: Run) -> str | None:
        self._run(run)
        wrong = sum(map(self._count_wrong, self._written))
        return f"{wrong} elements differ from the default config's by more than rounding" if wrong else None

    def _run(self, run: Run, *, poisons: bool = True) -> None:
        """An array that is updated in place starts from the values that the second set still has."""
        for array in self._written:
            rows = self._scratch.arrays[array]
            if poisons and array not in self._read:
                self._scratch.gpu.poison(rows[0])
            else:
                rows[0].copy_(rows[1])
        run()

    def _parts(self, row: Any) -> Iterator[Any]:
        return (self._scratch.gpu.widen(x) if x.is_floating_point() else x for x in row.split(AT_ONCE))

    def _typical_size(self, row: Any) -> float:
        """The mean size of the finite elements. Masked ones may be as large as their dtype allows, and do not count."""
        if not row.is_floating_point():
            return 0.0
        total, count, huge = 0.0, 0, self._scratch.gpu.torch.finfo(row.dtype).max / 2
        for part in self._parts(row):
            is_usual = part.abs() < min(huge, 1e8)
            total, count = total + float(part.abs().where(is_usual, 0).sum()), count + int(is_usual.sum())
        return total / count if count else 0.0 if any(x.isfinite().any() for x in self._parts(row)) else math.nan

    def _count_wrong(self, array: int) -> int:
        extent, wrong = self._scratch.extents[array], 0
        results, references = self._parts(self._scratch.arrays[array][0]), self._parts(self._expected[array])
        for result, expected in zip(results, references, strict=True):
            is_right = result == expected
            if extent.is_float:
                limits, size = ml_dtypes.finfo(extent.dtype.numpy), expected.abs()
                tolerance = (float(limits.eps) + self._share) * size + self._share * self._typical[array]
                is_near = (result - expected).abs() <= tolerance + float(limits.smallest_subnormal)
                is_right |= (is_near & expected.isfinite()) | (result.isnan() & expected.isnan())
            wrong += int((~is_right).sum())
        return wrong


def _share_of_error(problem: Any) -> float:
    """Another order of the sums may tip a rounding to the narrowest float on the way, whatever the result's dtype."""
    floats = {x for x in parts_of(problem) if isinstance(x, DType) and x.is_float}
    if any(x.bits <= 8 or x is dtypes.bf16 for x in floats):
        return 2.0**-5
    return 2.0**-8 if dtypes.f16 in floats else 2.0**-13 if dtypes.f32 in floats else 2.0**-42
