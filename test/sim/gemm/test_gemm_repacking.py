"""Operands that are first copied to aligned memory, and outputs that TMA cannot address."""

import numpy as np
import pytest

import rockwise as rw
from sim.gemm.checks import assert_is_product, check_product, kernel_for, operand, poisoned, small_kernel, variant_named


@pytest.fixture(autouse=True)
def _repack_small_operands(monkeypatch):
    monkeypatch.setattr("rockwise.kernels.gemm.variants.REPACKING_WORK", 20_000)
    monkeypatch.setattr("sim.gemm.checks.kernel_for", kernel_for.__wrapped__)  # Other tests must not get these.


@pytest.mark.parametrize(
    ("arch", "dtype", "layout"), [("sm_90a", "f16", "km,nk"), ("sm_80", "i8", "km,kn"), ("gfx942", "bf16", "mk,kn")]
)
def test_misaligned_views(arch, dtype, layout):
    kernel = small_kernel(arch, dtype, layout)
    for sizes, batch in [((67, 35, 259), (2,)), ((1, 263, 77), ())]:
        launch = check_product(kernel, *sizes, dtype, layout, batch=batch, offset=3, padding=2)
        assert launch.variant.startswith("repacked a b")


@pytest.mark.parametrize(("dtype", "layout", "copied"), [("e4m3", "mk,kn", "b"), ("tf32", "km,kn", "a b")])
def test_operands_that_wgmma_cannot_transpose(dtype, layout, copied):
    launch = check_product(small_kernel("sm_90a", dtype, layout), 80, 48, 80, dtype, layout, batch=(2,), padding=16)
    assert launch.variant == f"repacked {copied}, aligned, 32-bit"


@pytest.mark.parametrize(("sizes", "copied"), [((35, 40, 72), "a, aligned b c"), ((40, 35, 72), "b, aligned a")])
def test_an_operand_that_is_aligned_is_not_copied(sizes, copied):
    launch = check_product(small_kernel("sm_90a", "f16", "km,kn"), *sizes, "f16", "km,kn")
    assert launch.variant == f"repacked {copied}, 32-bit"


def test_a_small_or_broadcast_operand_is_not_copied():
    kernel = small_kernel("gfx942")
    assert check_product(kernel, 9, 9, 9).variant.startswith("any strides")
    a, b = np.broadcast_to(operand((35, 67), "f16"), (3, 35, 67)), operand((3, 67, 33), "f16")
    with rw.simulate() as simulation:
        assert_is_product(kernel(a, b, out=poisoned((3, 35, 33), "f32")[0]), a, b)
    assert len(simulation.launches) == 1


def test_stores_to_a_misaligned_output_go_through_lds():
    kernel = small_kernel("sm_90a", "f16", "mk,nk", out_dtype="f16", persistent=True, block_n=64)
    a, b = operand((2, 70, 40), "f16"), operand((2, 40, 67), "f16", transposed=True)
    for placement in ({"offset": 1}, {"padding": 2}, {"transposed": True}):
        c, memory = poisoned((2, 70, 67), "f16", **placement)
        with rw.simulate(multiprocessors=2) as simulation:
            assert_is_product(kernel(a, b, out=c), a, b)
        assert np.isfinite(memory).sum() == c.size and simulation.launches[0].variant == "aligned a b, 32-bit"
    variant = variant_named(kernel, "aligned a b, 32-bit")
    assert "stmatrix" in variant.ir("target") and "rock.tma_store" not in variant.ir("loops")
