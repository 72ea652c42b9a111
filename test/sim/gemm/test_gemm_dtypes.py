"""Every arch and every dtype."""

import re

import numpy as np
import pytest

import rockwise as rw
from sim.gemm.checks import TYPES, check_product, kernel_for, operand, small_kernel
from support.archs import MAIN_ARCHS

FMA = None
_CDNA = {"f64": "f64_16x16x4_?f64", "f32": "32x32x2_?f32", "f16": "32x32x8_?f16", "bf16": "32x32x8_?bf16"}
_RDNA = {"f64": FMA, "f32": FMA, "f16": "16x16x16_f16", "bf16": "16x16x16_bf16", "i8": "16x16x16_iu8"}
_AMPERE = {
    "f64": "m8n8k4.*f64",
    "f32": FMA,
    "tf32": "k8.*tf32",
    "f16": r"k16.*\.f16",
    "bf16": "k16.*bf16",
    "i8": "k32.*s8",
}
_ADA = _AMPERE | {"e4m3": "k32.*e4m3", "e5m2": "k32.*e5m2"}
# The end of the matrix instruction that each pair must use. A pair that is missing must be refused.
INSTRUCTIONS = {
    "gfx908": _CDNA | {"f64": FMA, "bf16": "32x32x4bf16", "i8": "32x32x8i8"},
    "gfx90a": _CDNA | {"i8": "32x32x8i8"},
    "gfx942": _CDNA | {"tf32": "xf32", "i8": "32x32x16_i8", "e4m3fnuz": "fp8_fp8", "e5m2fnuz": "bf8_bf8"},
    "gfx950": _CDNA
    | {"f16": "x16_f16", "bf16": "x16_bf16", "i8": "x32_i8", "e4m3": "x64_f8f6f4", "e5m2": "x64_f8f6f4"},
    "gfx1100": _RDNA,
    "gfx1201": _RDNA | {"e4m3": "fp8_fp8", "e5m2": "bf8_bf8"},
    **dict.fromkeys(["sm_80", "sm_86", "sm_87"], _AMPERE),
    **dict.fromkeys(["sm_89", "sm_100", "sm_100a", "sm_103a", "sm_120", "sm_121"], _ADA),
    "sm_90a": _ADA | {"f64": "m16n8k8.*f64"},
    "sm_75": {"f64": FMA, "f32": FMA, "bf16": FMA, "f16": r"m16n8k8.*\.f16", "i8": "m8n8k16.*s8"},
}


def pair(arch, dtype):
    """These archs have the instructions of sm_80 or sm_89, so two dtypes stand for the others in the default run."""
    repeats = arch in ("sm_86", "sm_87", "sm_100", "sm_120") and dtype in INSTRUCTIONS[arch].keys() - {"f16", "e4m3"}
    return pytest.param(arch, dtype, marks=pytest.mark.long if repeats else ())


@pytest.mark.parametrize(("arch", "dtype"), [pair(x, y) for x in MAIN_ARCHS for y in TYPES if y != "i32"])
def test_each_pair(arch, dtype):
    if dtype not in INSTRUCTIONS[arch]:
        with pytest.raises(rw.UnsupportedError, match=f"{arch} cannot multiply {dtype} matrices; it can do f64 f32"):
            rw.gemm_kernel(dtype=dtype, arch=arch)
        return
    kernel = small_kernel(arch, dtype, "mk,nk")
    assert check_product(kernel, 75, 44, 112, dtype, "mk,nk").variant == "aligned, 32-bit"
    assert kernel.binary.startswith(b"\x7fELF")
    used = set(re.findall(r"\b(?:v_mfma|v_wmma|mma\.sync|wgmma\.mma_async)\S*", kernel.asm))
    if (wanted := INSTRUCTIONS[arch][dtype]) is FMA:
        assert not used
    else:
        assert len(used) == 1 and re.search(wanted, name := used.pop())
        assert name.startswith("wgmma") == (arch == "sm_90a" and dtype != "f64")


@pytest.mark.parametrize(
    ("arch", "dtype"), [("sm_90a", "e4m3"), ("sm_90a", "tf32"), ("sm_80", "i8"), ("gfx942", "f64"), ("gfx1201", "e5m2")]
)
def test_operands_that_the_loads_must_transpose(arch, dtype):
    kernel = small_kernel(arch, dtype, "km,kn")
    check_product(kernel, 80, 48, 77, dtype, "km,kn")
    check_product(kernel, 67, 35, 77, dtype, "km,kn", offset=1)


@pytest.mark.parametrize(
    ("arch", "dtype", "out_dtype"),
    [("sm_90a", "e4m3", "bf16"), ("sm_90a", "bf16", "e4m3"), ("gfx942", "i8", "f32"), ("sm_80", "f64", "f32")],
)
def test_out_dtype(arch, dtype, out_dtype):
    kernel = small_kernel(arch, dtype, "mk,nk", out_dtype=out_dtype)
    check_product(kernel, 75, 48, 48, dtype, "mk,nk", out_dtype=out_dtype)
    assert kernel.binary.startswith(b"\x7fELF")


def test_an_fp8_product_is_bf16():
    assert rw.matmul(operand((2, 4), "e5m2"), operand((4, 3), "e5m2")).dtype == TYPES["bf16"]


@pytest.mark.parametrize("precision", [None, "fast"])
def test_hopper_promotes_fp8_sums_every_128_of_k(precision):
    config = {"block_m": 64, "block_n": 32, "block_k": 256, "threads": 128, "cluster": 1, "stages": 2}
    kernel = kernel_for("sm_90a", "e4m3", "mk,nk", precision=precision, **config)
    check_product(kernel, 70, 36, 528, "e4m3", "mk,nk")
    scales = re.findall(r"D\[<f32>, <(\w+)>\]", kernel.ir("target"))  # "zero" starts the sums afresh.
    assert scales == (["one"] * 8 if precision else ["zero", "one", "one", "one"] * 2)
    assert ("add.rn.f32" in kernel.asm) == (precision is None)


def test_special_values_stay_in_their_lines():
    a, b = operand((40, 48), "f16"), operand((48, 24), "f16")
    a[3, 47], b[0, 23] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        exact = a.astype(np.float64) @ b.astype(np.float64)
    np.testing.assert_allclose(small_kernel("gfx942")(a, b), exact, atol=1e-4)


def test_the_dtype_tf32_takes_no_other_precision():
    with pytest.raises(rw.ArgumentError, match="cannot have 'fast' too"):
        rw.gemm_kernel(64, 64, 64, "tf32", "sm_80", precision="fast")
