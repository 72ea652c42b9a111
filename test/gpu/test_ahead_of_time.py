"""Saved kernels with no compiler, and generated C with no Python."""

import ctypes
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import rockwise as rw
from rockwise.cli.main import main
from rockwise.runtime.arrays import read_array
from support import c_tools
from support.c_tools import GEMM_V1, ROOT, run

pytestmark = pytest.mark.gpu
on_hopper = pytest.mark.parametrize("arch", ["sm_90a"], indirect=True)
WITHOUT_COMPILER = """
import sys
sys.modules.update(mlir=None, llvmlite=None)
import numpy as np
import rockwise as rw

kernel, generator = rw.load(sys.argv[1]), np.random.default_rng(0)
for m, n, k in (136, 200, 1032), (37, 41, 75):
    a, w = (generator.integers(-4, 5, shape).astype(np.float16) for shape in [(m, k), (n, k)])
    c = kernel(rw.to_device(a), rw.to_device(w.T), out=rw.to_device(np.full((m, n), np.nan, np.float32)))
    print(np.array_equal(c.numpy(), a.astype(np.float64) @ w.T.astype(np.float64)))
"""


def test_a_saved_kernel_runs_without_the_compiler(arch, tmp_path):
    rw.gemm_kernel(dtype="f16", arch=arch, b_layout="nk", out_dtype="f32").save(tmp_path / "gemm.rock")
    assert run(sys.executable, "-c", WITHOUT_COMPILER, tmp_path / "gemm.rock") == "True\nTrue\n"


@on_hopper
def test_a_file_of_version_1_runs_without_the_compiler(arch):
    assert run(sys.executable, "-c", WITHOUT_COMPILER, GEMM_V1) == "True\nTrue\n"


@on_hopper
def test_the_example(arch, tmp_path):
    c_tools.configure(ROOT / "examples" / "c", tmp_path)
    c_tools.build(tmp_path)
    assert run(tmp_path / "classifier", PATH="", PYTHONPATH="") == "PASS: 0 of 4928 probabilities are wrong\n"


@on_hopper
def test_products_from_c(arch, tmp_path):
    c_tools.configure(Path(__file__).with_name("c_project"), tmp_path, "-DCMAKE_BUILD_TYPE=Release")
    c_tools.build(tmp_path)
    assert "rw_pass_tensor_map(call, " in next(tmp_path.rglob("whole.c")).read_text()
    for kernel in ("whole", "split", "older"):
        output = run(tmp_path / f"run_{kernel}")
        workspaces = re.findall(r"^(.*): 0 wrong, workspace (\d+)$", output, re.MULTILINE)
        assert len(workspaces) == 12, output
        assert (dict(workspaces)["aligned"] == "0") == (kernel == "whole") and dict(workspaces)["repacked"] != "0"


@on_hopper
def test_a_users_kernel_with_a_scalar(arch, tmp_path):
    runpy.run_path(str(ROOT / "examples" / "softmax.py"))["softmax"].for_arch(arch).save(tmp_path / "mine.rock")
    assert main(["gen", "file", str(tmp_path / "mine.rock"), "--emit", "c", "-o", str(tmp_path / "mine")]) == 0
    (tmp_path / "user.c").write_text("""
        #include "mine.c"
        int call(int64_t n, const float *x, float *y) {
            mine_arguments arguments = {.m = 37, .n = n, .x = x, .y = y, .scale = -0.5f};
            CUcontext context;
            if (cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return 1;
            return mine_launch(&arguments, NULL);
        }
    """)
    x = np.random.default_rng(0).standard_normal((37, 1000)).astype(np.float32)
    arrays = rw.to_device(x), rw.to_device(x * np.nan)
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    c_tools.compile_c("-shared", "-fPIC", tmp_path / "user.c", "-o", tmp_path / "user.so")
    call = ctypes.CDLL(str(tmp_path / "user.so")).call
    assert call(ctypes.c_int64(1025), ctypes.c_void_p(1 << 20), ctypes.c_void_p(1 << 30)) == -5  # It has `requires`.
    assert call(ctypes.c_int64(1000), *(ctypes.c_void_p(read_array(array, 0)[0]) for array in arrays)) == 0
    weights = np.exp(-0.5 * x.astype(np.float64))
    np.testing.assert_allclose(arrays[1].numpy(), weights / weights.sum(axis=1, keepdims=True), rtol=1e-5)
