"""`rw.compile_mlir` says where and why. test/lit/rock-opt/from-linalg-errors.mlir has each reason."""

import numpy as np
import pytest

import rockwise as rw

DOUBLE = """func.func @double(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = arith.addf %x, %x : tensor<4xf32>
  return %y : tensor<4xf32>
}"""
LOOKUP = """func.func @f(%x: tensor<4xf32>, %i: tensor<4xindex>) -> tensor<4xf32> {
  %y = linalg.map ins(%i : tensor<4xindex>) outs(%x : tensor<4xf32>) (%j: index, %unused: f32) {
    %element = tensor.extract %x[%j] : tensor<4xf32>
    linalg.yield %element : f32
  }
  return %y : tensor<4xf32>
}"""


def test_an_error_has_the_file_line_and_column():
    with pytest.raises(rw.CompileError, match=r"^model\.mlir:3:16: error: 'tensor\.extract' op cannot be") as caught:
        rw.compile_mlir("\ufeff" + LOOKUP.replace("\n", "\r\n"), "sm_80", filename="model.mlir")
    assert (caught.value.file, caught.value.line, caught.value.column) == ("model.mlir", 3, 16)


def test_the_arch_is_given_or_recorded():
    recorded = f'module attributes {{rock.arch = "gfx942"}} {{ {DOUBLE} }}'
    np.testing.assert_array_equal(rw.compile_mlir(recorded)(np.arange(4, dtype=np.float32)), [0, 2, 4, 6])
    with pytest.raises(rw.ArgumentError, match="the IR is for gfx942"):
        rw.compile_mlir(recorded, "sm_80")
    with pytest.raises(rw.ArgumentError, match="records no arch"):
        rw.compile_mlir(DOUBLE)


def test_the_text_is_tried_in_a_worker_and_has_the_usual_limits():
    with pytest.raises(rw.CompileError, match="MLIR crashes as it reads this IR"):
        rw.compile_mlir(DOUBLE.replace("%x, %x", "%x, %x {a = array<index: 1>}"), "sm_80")
    with pytest.raises(rw.CompileError, match="more axes than the limit"):
        rw.compile_mlir(DOUBLE.replace("4x", "1x" * 40), "sm_80")
