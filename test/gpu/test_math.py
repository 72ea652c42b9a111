"""The math functions and conversions, with the hardware's own approximations."""

import pytest

import rockwise as rw
from support import math_sweep
from support.math_sweep import FLOATS, FP8

pytestmark = pytest.mark.gpu


def run_on_gpu(kernel, *arrays):
    """The last array is the output."""
    copies = [rw.to_device(array) for array in arrays]
    kernel(*copies)
    arrays[-1][...] = copies[-1].numpy()


@pytest.mark.parametrize("dtype", FLOATS)
def test_errors_are_within_the_bounds(arch, dtype):
    math_sweep.check_functions(run_on_gpu, arch, dtype, {"f32": 2**21, "f64": 2**18}.get(dtype, 2**16))


def test_fast_forms(arch):
    math_sweep.check_fast_forms(run_on_gpu, arch)


@pytest.mark.parametrize("dtype", FLOATS)
def test_ops_of_plain_kernels(arch, dtype):
    math_sweep.check_plain_ops(run_on_gpu, arch, dtype)


@pytest.mark.parametrize("dtype", ["i8", "i32", "i64"])
def test_integer_functions(arch, dtype):
    math_sweep.check_integers(run_on_gpu, arch, dtype)


@pytest.mark.parametrize("dtype", FLOATS)
def test_conversions_match_ml_dtypes(arch, dtype):
    math_sweep.check_conversions(run_on_gpu, arch, dtype)


@pytest.mark.parametrize("dtype", [*FP8, "bf16"])
def test_arithmetic_constants_and_selects(arch, dtype):
    math_sweep.check_narrow_arithmetic(run_on_gpu, arch, dtype)
