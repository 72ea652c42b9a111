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
from support import attention_cases, c_tools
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


@rw.fuse
def _block(x, up, down, total, scale):
    y = rw.softmax(rw.relu(x[:, 128:] @ up.T) @ down * scale)
    total += y.sum(0)
    return y


def test_a_fused_function_from_a_file_and_from_c(arch, tmp_path):
    generator = np.random.default_rng(0)
    up, down = (generator.integers(-1, 2, shape).astype(np.float16) for shape in [(256, 128), (256, 192)])
    examples = np.empty((300, 256), np.float16), up, down, np.empty(192, np.float32), 1.0
    _block.kernel(*examples, arch=arch, dynamic={"x": {0: "rows"}}).save(tmp_path / "block.rock")
    assert main(["gen", "file", str(tmp_path / "block.rock"), "--emit", "c", "-o", str(tmp_path / "block")]) == 0
    (tmp_path / "user.c").write_text("""
        #include "block.c"
        int call(int64_t rows, uint16_t *x, uint16_t *up, uint16_t *down, float *total, uint16_t *out) {
            block_arguments given = {.rows = rows, .x = x, .up = up, .down = down, .total = total, .out = out};
            CUcontext context;
            if (cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return 1;
            given.scale = 0.01f;
            return block_launch(&given, NULL);
        }
    """)
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    c_tools.compile_c("-shared", "-fPIC", tmp_path / "user.c", "-o", tmp_path / "user.so")
    call, kernel = ctypes.CDLL(str(tmp_path / "user.so")).call, rw.load(tmp_path / "block.rock")

    def from_c(*arrays, out):
        addresses = (ctypes.c_void_p(read_array(array, 0)[0]) for array in (*arrays[:4], out))
        assert call(ctypes.c_int64(out.shape[0]), *addresses) == 0

    for launch in from_c, kernel, *(x for x in kernel.variants if "rows = 0" not in repr(x)):
        for rows in (300, 1, 5001) if launch in (from_c, kernel) else (300,):
            x = generator.integers(-1, 2, (rows, 256)).astype(np.float16)
            total, out = rw.to_device(np.ones(192, np.float32)), rw.to_device(np.full((rows, 192), np.nan, np.float16))
            launch(*map(rw.to_device, (x, up, down)), total, 0.01, out=out)
            weights = np.exp(np.maximum(x[:, 128:].astype(np.float64) @ up.T, 0) @ down * 0.01)
            weights /= weights.sum(1, keepdims=True)
            np.testing.assert_allclose(out.numpy(), weights, rtol=2e-3, atol=1e-7)
            np.testing.assert_allclose(total.numpy(), 1 + weights.sum(0), rtol=2e-3)


def test_each_variant_of_an_attention_kernel(arch):
    kernel, generator = rw.attention_kernel(kv_heads=2, arch=arch, causal=True), np.random.default_rng(0)
    q, k, v = (generator.standard_normal((2, heads, 333, 128)).astype(np.float16) for heads in (4, 2, 2))
    expected = attention_cases.reference(q, k, v, q, causal=True)[0]
    for variant in (x for x in kernel.variants if "keys = 0" not in repr(x)):
        out = variant(*map(rw.to_device, (q, k, v)), out=rw.to_device(q * np.nan))
        np.testing.assert_allclose(out.numpy(), expected, atol=5e-3)
