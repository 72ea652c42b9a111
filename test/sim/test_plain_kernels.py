"""Hand-written upstream MLIR, through `compile_mlir`, in the simulator and down to a binary."""

import re

import numpy as np
import pytest

import rockwise as rw

FLAT, SQUARE = "memref<64xf32>", "memref<8x8xf32>"
LDS = "memref<65xf32, #gpu.address_space<workgroup>>"
ROW = "memref<8xf32, strided<[1], offset: ?>>"
FUNCTIONS = f"""
      func.func @negate(%v: f32) -> f32 {{
        %negated = arith.negf %v : f32
        return %negated : f32
      }}
      func.func @negated_at(%a: {SQUARE}, %y: index, %x: index) -> f32 {{
        %v = memref.load %a[%y, %x] : {SQUARE}
        %negated = func.call @negate(%v) : (f32) -> f32
        return %negated : f32
      }}
"""
X = np.random.default_rng(0).standard_normal((8, 8)).astype(np.float32)


def plain(body, arch, block="8, 8, 1", grid="1, 1, 1", attributions=""):
    text = f"""gpu.module @kernels {{
      {FUNCTIONS if "func.call" in body else ""}
      gpu.func @kernel(%a: {SQUARE}, %b: {SQUARE}) {attributions} kernel
          attributes {{known_block_size = array<i32: {block}>, known_grid_size = array<i32: {grid}>}} {{
        %x = gpu.global_id x
        %y = gpu.global_id y
        {body}
        gpu.return
      }}
    }}"""
    kernel, result = rw.compile_mlir(text, arch), np.full((8, 8), np.nan, np.float32)
    kernel(X.copy(), result)
    return kernel, result


STYLES = {
    "calls": (f"%v = func.call @negated_at(%a, %x, %y) : ({SQUARE}, index, index) -> f32", -X.T),
    "subview": (
        f"""%row = memref.subview %a[%x, 0] [1, 8] [1, 1] : {SQUARE} to {ROW}
        %v = memref.load %row[%y] : {ROW}""",
        X.T,
    ),
    "reshape and index": (
        f"""%flat = memref.collapse_shape %a [[0, 1]] : {SQUARE} into {FLAT}
        %c8 = index.constant 8
        %c63 = index.constant 63
        %start = index.mul %y, %c8
        %at = index.add %start, %x
        %back = index.sub %c63, %at
        %is_less = index.cmp ult(%back, %at)
        %least = arith.select %is_less, %back, %at : index
        %v = memref.load %flat[%least] : {FLAT}""",
        X.ravel()[np.minimum(np.arange(64), 63 - np.arange(64))].reshape(8, 8),
    ),
    "transfer": (
        f"""%c0 = arith.constant 0 : index
        %zero = arith.constant 0.0 : f32
        %row = vector.transfer_read %a[%y, %c0], %zero {{in_bounds = [true]}} : {SQUARE}, vector<8xf32>
        %v = vector.extract %row[5] : f32 from vector<8xf32>""",
        X[:, [5] * 8],
    ),
}


@pytest.mark.parametrize("arch", ["sm_80", "gfx942"])
@pytest.mark.parametrize("style", STYLES)
def test_styles(style, arch):
    body, expected = STYLES[style]
    kernel, result = plain(f"{body}\nmemref.store %v, %b[%y, %x] : {SQUARE}", arch, "4, 2, 1", "2, 4, 1")
    np.testing.assert_array_equal(result, expected)
    assert kernel.binary.startswith(b"\x7fELF")


def shift(barrier):
    """Each lane of one wave takes the value of the next."""
    return f"""%c1 = arith.constant 1 : index
        %zero = arith.constant 0.0 : f32
        %lane = affine.apply affine_map<(x, y) -> (x + 8 * y)>(%x, %y)
        %next = arith.addi %lane, %c1 : index
        memref.store %zero, %s[%next] : {LDS}
        gpu.barrier
        %v = memref.load %a[%y, %x] : {SQUARE}
        memref.store %v, %s[%lane] : {LDS}
        {barrier}
        %w = memref.load %s[%next] : {LDS}
        memref.store %w, %b[%y, %x] : {SQUARE}"""


def test_lanes_of_one_amd_wave_can_race():
    """LLVM puts this read ahead of the write."""
    with pytest.raises(rw.SimulationError) as error:
        plain(shift(""), "gfx942", attributions=f"workgroup(%s: {LDS})")
    assert error.value.kind == "race"


def test_a_wave_barrier_keeps_amd_code_in_order():
    barrier = '"rock.lds_barrier"() {scope = "wave"} : () -> ()'
    kernel, result = plain(shift(barrier), "gfx942", attributions=f"workgroup(%s: {LDS})")
    np.testing.assert_array_equal(result.ravel(), [*X.ravel()[1:], 0])
    assert re.findall(r"ds_(read|write)", kernel.asm) == ["write", "write", "read"]


@pytest.mark.parametrize(
    "wrapping", ["func.func @f({}) {{ {}\nreturn }}", "gpu.module @m {{ gpu.func @f({}) kernel {{ {}\ngpu.return }} }}"]
)
def test_ops_that_no_pass_lowers_are_refused(wrapping):
    copy = "linalg.copy ins(%a : memref<4xf32>) outs(%b : memref<4xf32>)"
    with pytest.raises(rw.CompileError, match=r"'linalg\.copy' op cannot be lowered"):
        rw.compile_mlir(wrapping.format("%a: memref<4xf32>, %b: memref<4xf32>", copy), "sm_80")
