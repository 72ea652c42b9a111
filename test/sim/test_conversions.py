"""Narrow floats, in the simulator and through every code generator."""

import ml_dtypes
import numpy as np
import pytest

import rockwise as rw
from rockwise import lang as rl
from support import math_sweep
from support.archs import MAIN_ARCHS
from support.math_sweep import FLOATS, FP8, NUMPY, assert_same_floats, from_codes, rows_kernel
from support.sweeps import sampled

BYTES = np.arange(256, dtype=np.uint8)
NIBBLES = np.stack([BYTES & 15, BYTES >> 4]).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
WIDEN_E2M1 = """
gpu.module @kernels {
  gpu.func @widen(%packed: memref<256xi8>, %out: memref<512xf32>) kernel
      attributes {known_block_size = array<i32: 64, 1, 1>, known_grid_size = array<i32: 1, 1, 1>} {
    %thread = gpu.thread_id x
    %from = affine.apply affine_map<(t) -> (4 * t)>(%thread)
    %to = arith.addi %from, %from : index
    %bytes = vector.load %packed[%from] : memref<256xi8>, vector<4xi8>
    %narrow = vector.bitcast %bytes : vector<4xi8> to vector<8xf4E2M1FN>
    %wide = arith.extf %narrow : vector<8xf4E2M1FN> to vector<8xf32>
    vector.store %wide, %out[%to] : memref<512xf32>, vector<8xf32>
    gpu.return
  }
}"""


def simulate(kernel, *arrays):
    kernel(*arrays)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("arch", ["sm_90a", "gfx942"])
def test_conversions_match_ml_dtypes(arch, dtype):
    math_sweep.check_conversions(simulate, arch, dtype)


@pytest.mark.parametrize(
    ("dtype", "expected"), [("e4m3", [1, 448, np.nan, -0.0]), ("e4m3fnuz", [0.5, 224, 240, np.nan])]
)
def test_flavours_read_the_same_bytes_differently(dtype, expected):
    out = np.full((1, 4), -77, np.float32)
    rows_kernel("gfx942", dtype, "f32", (1, 1), lambda x: [x])(from_codes([[0x38, 0x7E, 0x7F, 0x80]], dtype), out)
    assert_same_floats(out, np.float32([expected]))


def test_an_f64_is_rounded_once():
    """Through f32 it would become a tie, and go down to 1."""
    out = np.full((1, 1), np.nan, NUMPY["e4m3"])
    rows_kernel("sm_90a", "f64", "e4m3", (1, 1), lambda x: [x])(np.array([[1.0625 + 2.0**-40]]), out)
    assert out.item() == 1.125


@pytest.mark.parametrize("dtype", [*FP8, "bf16"])
def test_arithmetic_constants_and_selects(dtype):
    math_sweep.check_narrow_arithmetic(simulate, "gfx942", dtype)


def test_unpacking_e2m1():
    out = np.full((2, 256), np.nan, np.float32)

    def even_and_odd(packed):
        values = rl.unpack(packed, "e2m1", dtype="f32")
        return values[..., ::2], values[..., 1::2]

    rows_kernel("sm_90a", "u8", "f32", (1, 2), even_and_odd)(BYTES[None], out)
    assert_same_floats(out, NIBBLES)


def test_widening_a_vector_of_e2m1():
    out = np.full(512, np.nan, np.float32)
    rw.compile_mlir(WIDEN_E2M1, "gfx950")(BYTES.view(np.int8), out)
    assert_same_floats(out, NIBBLES.T.ravel())


def test_nothing_rounds_to_e8m0():
    with pytest.raises(rw.CompileError, match=r"test_conversions.py:\d+.*cannot round to f8E8M0FNU"):
        rows_kernel("sm_90a", "f32", "e8m0", (1, 1), lambda x: [rl.exp2(x).astype("e8m0")]).ir("target")


@pytest.mark.parametrize("arch", sampled(MAIN_ARCHS, "gfx90a", "gfx950", "gfx1100", "sm_80", "sm_90a"))
def test_every_arch_compiles_them(arch):
    kernels = [math_sweep.conversion_kernel(arch, "bf16"), rw.compile_mlir(WIDEN_E2M1, arch)]
    kernels += [math_sweep.narrow_arithmetic_kernel(arch, dtype) for dtype in ("e4m3fnuz", "bf16")]
    assert all(kernel.binary.startswith(b"\x7fELF") for kernel in kernels)
