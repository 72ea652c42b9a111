"""The math functions, in the simulator and through every code generator."""

import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rockwise as rw
from rockwise import lang as rl
from rockwise.simulator.ops import intrinsics
from support import math_sweep
from support.archs import MAIN_ARCHS
from support.math_sweep import FLOATS, FUNCTIONS, NUMPY, math_kernel, rows_kernel
from support.sweeps import sampled

ROOT = Path(__file__).resolve().parents[2]
ARCHS = ["sm_90a", "gfx942"]
# How far the vendors let each instruction stray from the correctly rounded result, in ulps.
DOCUMENTED_ERRORS = {"nvvm.ex2": 2, "nvvm.rsqrt": 2, "nvvm.rcp": 1, "amdgcn.exp2": 1, "amdgcn.rsq": 1, "amdgcn.rcp": 1}


def simulate(kernel, *arrays):
    kernel(*arrays)


def apply(compute, source, result, *rows, outputs=1, arch="sm_90a"):
    inputs = np.array(rows).astype(source)
    results = np.full((outputs, inputs.shape[1]), 77, result)
    rows_kernel(arch, source, result, (len(rows), outputs), compute)(inputs, results)
    return results


@pytest.fixture
def worst_hardware(monkeypatch):
    """The simulator's approximate instructions are exact. This moves each inexact result as far as a vendor allows."""
    generator = np.random.default_rng(0)

    def spoiled(function, ulps):
        def instruction(x):
            exact = function(x.astype(np.float64))
            nearest = exact.astype(np.float32)
            moved = (nearest.view(np.int32) + generator.choice(np.int32([-ulps, ulps]), x.shape)).view(np.float32)
            is_ordinary = (np.abs(nearest) > 2.0**-125) & np.isfinite(nearest) & np.isfinite(moved)
            return np.where((nearest != exact) & is_ordinary, moved, nearest)

        return instruction

    for name, ulps in DOCUMENTED_ERRORS.items():
        monkeypatch.setitem(intrinsics._APPROXIMATE, name, spoiled(intrinsics._APPROXIMATE[name], ulps))
    exp2 = spoiled(np.exp2, 2)  # For a subnormal result, NVIDIA squares the power of half the argument.
    monkeypatch.setitem(intrinsics._EXACT, "exp2", lambda x: np.where(x < -126, exp2(x / 2) ** 2, exp2(x)))


@pytest.mark.usefixtures("worst_hardware")
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("arch", ARCHS)
def test_errors_are_within_the_bounds(arch, dtype):
    math_sweep.check_functions(simulate, arch, dtype, 2**18 if dtype == "f32" else 2**16)


@pytest.mark.usefixtures("worst_hardware")
@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_powers_that_a_float_can_hold_are_exact(dtype):
    base, exponent = np.mgrid[-15:16, 0:7].reshape(2, -1)
    [power] = apply(lambda x, y: [rl.pow(x, y)], NUMPY[dtype], NUMPY[dtype], base, exponent)
    np.testing.assert_array_equal(power, base**exponent)


@pytest.mark.parametrize("arch", ARCHS)
def test_fast_forms(arch):
    math_sweep.check_fast_forms(simulate, arch)


@pytest.mark.usefixtures("worst_hardware")
@pytest.mark.parametrize("dtype", ["f64", "f32", "bf16"])
def test_ops_of_plain_kernels(dtype):
    math_sweep.check_plain_ops(simulate, "sm_90a", dtype)


@pytest.mark.parametrize("dtype", ["i8", "i32", "i64"])
def test_integer_functions(dtype):
    math_sweep.check_integers(simulate, "gfx942", dtype)


@pytest.mark.parametrize("arch", sampled(MAIN_ARCHS, "gfx90a", "gfx950", "gfx1100", "sm_80", "sm_90a"))
def test_every_arch_compiles_every_function(arch):
    for dtype in ("f32", "f64"):
        assert math_kernel(arch, dtype).binary.startswith(b"\x7fELF")


@pytest.mark.parametrize("arch", ARCHS)
def test_plain_kernels_compile(arch):
    assert math_sweep.plain_kernel(arch, "bf16").binary.startswith(b"\x7fELF")


def test_huge_angles_need_no_memory():
    assert math_kernel("sm_90a", "f64").resources.spill_bytes == 0


def test_bit_counts_and_ops_with_other_signatures():
    kernel = rw.compile_mlir(
        """gpu.module @kernels {
          gpu.func @others(%in: memref<8xf32>, %floats: memref<24xf32>, %counts: memref<32xi32>) kernel
              attributes {known_block_size = array<i32: 1, 1, 1>, known_grid_size = array<i32: 1, 1, 1>} {
            %c0 = arith.constant 0 : index     %c8 = arith.constant 8 : index
            %c16 = arith.constant 16 : index   %c24 = arith.constant 24 : index
            %x = vector.load %in[%c0] : memref<8xf32>, vector<8xf32>
            %sin, %cos = math.sincos %x : vector<8xf32>
            %low = arith.constant dense<-1.0> : vector<8xf32>
            %high = arith.constant dense<2.0> : vector<8xf32>
            %clamped = math.clampf %x to [%low, %high] : vector<8xf32>
            vector.store %sin, %floats[%c0] : memref<24xf32>, vector<8xf32>
            vector.store %cos, %floats[%c8] : memref<24xf32>, vector<8xf32>
            vector.store %clamped, %floats[%c16] : memref<24xf32>, vector<8xf32>
            %bits = arith.bitcast %x : vector<8xf32> to vector<8xi32>
            %ones = math.ctpop %bits : vector<8xi32>
            %leading = math.ctlz %bits : vector<8xi32>
            %trailing = math.cttz %bits : vector<8xi32>
            %is_finite = math.isfinite %x : vector<8xf32>
            %finite = arith.extui %is_finite : vector<8xi1> to vector<8xi32>
            vector.store %ones, %counts[%c0] : memref<32xi32>, vector<8xi32>
            vector.store %leading, %counts[%c8] : memref<32xi32>, vector<8xi32>
            vector.store %trailing, %counts[%c16] : memref<32xi32>, vector<8xi32>
            vector.store %finite, %counts[%c24] : memref<32xi32>, vector<8xi32>
            gpu.return
        } }""",
        "sm_90a",
    )
    x = np.float32([0, 0.3, -4, 7e20, 1e-40, 1.5, np.inf, np.nan])
    floats, counts = np.full(24, -77, np.float32), np.full(32, -77, np.int32)
    kernel(x, floats, counts)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(floats.reshape(3, 8), [np.sin(x), np.cos(x), np.clip(x, -1, 2)], rtol=4e-7)
    words = [f"{word:032b}" for word in x.view(np.uint32)]
    expected = [(word.count("1"), 32 - len(word.lstrip("0")), 32 - len(word.rstrip("0"))) for word in words]
    np.testing.assert_array_equal(counts.reshape(4, 8), [*np.transpose(expected), np.isfinite(x)])
    assert kernel.binary.startswith(b"\x7fELF")


def arithmetic_in(compute, arch):
    """The names of the float instructions, and of any branches, for one element."""
    assembly = rows_kernel(arch, "f32", "f32", (1, 1), lambda x: [compute(x)], per_thread=1).asm
    return re.findall(r"^\s+(?:@\S+ )?((?!ld|st|mov)[\w.]+[._]f32\w*|bra\b|s_cbranch)", assembly, re.MULTILINE)


@pytest.mark.parametrize(
    ("function", "nvidia", "amd"),
    [
        (rl.fast_exp2, "ex2.approx.ftz.f32", "v_exp_f32_e32"),
        (rl.fast_log2, "lg2.approx.ftz.f32", "v_log_f32_e32"),
        (rl.fast_rsqrt, "rsqrt.approx.ftz.f32", "v_rsq_f32_e32"),
        (rl.fast_reciprocal, "rcp.approx.ftz.f32", "v_rcp_f32_e32"),
        (lambda x: rl.maximum(x, 2), "max.NaN.f32", None),
    ],
)
def test_single_instructions(function, nvidia, amd):
    for arch, instruction in zip(ARCHS, (nvidia, amd), strict=True):
        if instruction:
            assert [name for name in arithmetic_in(function, arch) if "f32" in name] == [instruction]


@pytest.mark.parametrize(("name", "most"), [("erf", 20), ("sigmoid", 14), ("tanh", 16), ("exp", 7), ("rsqrt", 6)])
def test_activations_are_short_and_neither_divide_nor_branch(name, most):
    instructions, around = arithmetic_in(getattr(rl, name), "sm_90a"), arithmetic_in(lambda x: x, "sm_90a")
    assert len(instructions) - len(around) <= most
    assert instructions.count("bra") == around.count("bra")
    assert not any(instruction.startswith(("div", "rcp.rn", "sqrt.rn")) for instruction in instructions)


@pytest.mark.parametrize("arch", ARCHS)
def test_scalars_in_a_combine_region(arch):
    def log_add_exp(left, right):
        (a,), (b,) = left, right
        return (rl.maximum(a, b) + rl.log1p(rl.exp(-rl.abs(a - b))),)

    @rw.kernel(arch=arch, threads=128)
    def log_sum_exp(x: rl.Input("f32", 4, 256), out: rl.Output("f32", 4, 1)):
        (total,) = rl.reduce([rl.load(x)], 1, log_add_exp, [-1e30])
        rl.store(total, out)

    x, out = np.random.default_rng(0).normal(0, 9, (4, 256)).astype(np.float32), np.full((4, 1), np.nan, np.float32)
    log_sum_exp(x, out)
    np.testing.assert_allclose(out, np.logaddexp.reduce(x.astype(np.float64), axis=1, keepdims=True), rtol=1e-6)


def test_scalar_arguments_and_python_numbers():
    @rw.kernel(arch="sm_90a", threads=32)
    def scalars(angle: float, count: int, out: rl.Output("f32", 5, 32)):
        values = rl.sin(angle), rl.rsqrt(count), rl.pow(count, 5), rl.pow(2, angle / 1e9), rl.fma(angle, 0, rl.sqrt(2))
        for row, value in enumerate(values):
            rl.store(rl.full((32,), value, "f32"), out[row])

    out = np.full((5, 32), np.nan, np.float32)
    scalars(3e9, 7, out)
    np.testing.assert_allclose(out[:, 9], [math.sin(3e9), 7**-0.5, 7**5, 8, 2**0.5], rtol=3e-7)


def test_integers_become_f32_only_where_floats_are_needed():
    def compute(x):
        assert [tile.dtype.name for tile in (rl.sqrt(x), rl.pow(x, 0.5), rl.pow(x, 2), rl.floor(x), rl.isnan(x))] == [
            *("f32", "f32", "i32", "i32", "bool")
        ]
        return rl.sqrt(x), rl.pow(x, 0.5)

    x = np.arange(256)
    np.testing.assert_allclose(apply(compute, np.int32, np.float32, x, outputs=2), [np.sqrt(x)] * 2, rtol=1e-7)


def test_fma_does_not_round_its_product():
    x = np.random.default_rng(0).normal(size=256).astype(np.float32)
    [error] = apply(lambda x: [rl.fma(x, x, -(x * x))], np.float32, np.float32, x)
    np.testing.assert_array_equal(error, x.astype(np.float64) ** 2 - x * x)


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (lambda x: rl.bitcast(x, "bool"), "cannot bitcast f32 to bool"),
        (lambda x: rl.bitcast(1.0, "i32"), "bitcast takes a tile"),
        (lambda x: rl.exp("x"), "expected a tile or a number"),
        (lambda x: rl.pow(x, None), "expected a tile or a number"),
    ],
)
def test_bad_operands_name_the_line(compute, message):
    with pytest.raises(rw.ArgumentError, match=rf"test_math.py:\d+: {message}"):
        rows_kernel("sm_90a", "f32", "f32", (1, 1), lambda x: [compute(x)]).ir()


def test_the_manual_states_the_tested_bounds():
    rows = re.findall(r"^\| (`.*?) \| ([\d.]+) \| ([\d.]+) \|", (ROOT / "docs/math.md").read_text(), re.MULTILINE)
    stated = {name: (float(a), float(b)) for names, a, b in rows for name in re.findall(r"`([\w.]+)`", names)}
    assert stated == {name: entry[-2:] for name, entry in (FUNCTIONS | math_sweep.PLAIN_OPS).items()}


def test_the_coefficients_are_those_of_the_generator():
    subprocess.run([sys.executable, ROOT / "tools/fit_math_polynomials.py", "--check"], check=True)
