"""A function of linalg gets the kernels that the same function gets in `@rw.fuse`."""

import re

import ml_dtypes
import numpy as np
import pytest

import rockwise as rw
from support.fusion_fixtures import untouchable
from support.linalg_layers import WAYS, layer

BF16 = ml_dtypes.bfloat16
_fused = rw.fuse(lambda a, b, bias: rw.relu(a @ b + bias))


def fused_layer(arch, size):
    arrays = [untouchable(*shape, dtype=BF16) for shape in [(size, size), (size, size), (size,)]]
    with rw.simulate(arch, multiprocessors=132):
        (kernel,) = _fused.explain(*arrays).kernels
    return kernel


def main_loop(kernel):
    """The instructions between the labels around the products."""
    (body,) = (part for part in re.split(r"^\$L\w+:", kernel.asm, flags=re.MULTILINE) if "wgmma.mma_async" in part)
    return re.findall(r"^\s*(?:@\S+ )?([a-z][\w.:]+)", body, re.MULTILINE)


@pytest.mark.parametrize("way", WAYS)
def test_a_matmul_with_a_bias_and_a_relu_is_one_kernel(way):
    kernel = rw.compile_mlir(layer(way, 4096, 4096, 4096), "sm_90a")
    assert kernel.ir().count("gpu.func") == 1
    assert kernel.config == fused_layer("sm_90a", 4096).config


def test_its_main_loop_is_that_of_the_fused_function():
    ours = main_loop(rw.compile_mlir(layer("the bias as the init", 4096, 4096, 4096), "sm_90a"))
    assert ours == main_loop(fused_layer("sm_90a", 4096))
    assert any(name.startswith("wgmma.mma_async") and name.endswith("bf16.bf16") for name in ours)


def test_narrow_floats_are_rounded_after_each_op():
    rng = np.random.default_rng(0)  # Whole numbers, so that the product itself is exact in f32.
    a, b = (rng.integers(-40, 40, shape).astype(BF16) for shape in [(9, 16), (16, 24)])
    bias = (rng.standard_normal(24) * 100).astype(BF16)
    exact = a.astype(np.float32) @ b.astype(np.float32)
    wanted = np.maximum(exact.astype(BF16) + bias, 0)
    assert (wanted != np.maximum(exact + bias, 0).astype(BF16)).any()
    np.testing.assert_array_equal(rw.compile_mlir(layer("named ops in bf16", 9, 24, 16), "gfx942")(a, b, bias), wanted)
