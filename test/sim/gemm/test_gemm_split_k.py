"""Blocks that share the k of a tile, and the launch that adds their parts."""

import numpy as np
import pytest

import rockwise as rw
from sim.gemm.checks import TARGETS, assert_is_product, check_product, operand, poisoned, small_kernel


@pytest.mark.parametrize("arch", TARGETS)
def test_parts_of_any_length(arch):
    kernel = small_kernel(arch, "f16", "mk,nk", split_k=4, persistent=True)
    # A step is 32 deep. The parts have 3, 3, 3 and 1 steps; then 2, 2, 1 and none; then they outnumber the steps.
    for k, batch in [(296, (2,)), (160, ()), (8, (3,))]:
        check_product(kernel, 70, 36, k, "f16", "mk,nk", batch=batch, sms=3)
    c = np.full((2, 2), np.nan, np.float32)
    for _ in range(2):  # Neither the old output nor the old parts leak in.
        assert (kernel(np.ones((2, 256), np.float16), np.ones((2, 256), np.float16).T, out=c) == 256).all()


@pytest.mark.parametrize(
    ("arch", "dtype", "out_dtype", "parts"),
    [
        ("sm_90a", "e4m3", "bf16", 11),
        ("sm_90a", "tf32", "f32", 3),
        ("sm_80", "i8", "i32", 2),
        ("sm_80", "bf16", "bf16", 16),
        ("gfx942", "f64", "f64", 5),
        ("gfx942", "f32", "f32", 9),
    ],
)
def test_dtypes_and_counts(arch, dtype, out_dtype, parts):
    kernel = small_kernel(arch, dtype, "mk,nk", out_dtype=out_dtype, split_k=parts)
    check_product(kernel, 9, 24, 64 * min(parts, 11) + 16, dtype, "mk,nk", out_dtype=out_dtype)


def test_the_bits_do_not_depend_on_the_order_of_the_blocks():
    kernel, results = small_kernel("sm_90a", "f16", "mk,nk", split_k=4, persistent=True), set()
    a, b = operand((70, 296), "f16"), operand((296, 36), "f16", transposed=True)
    for multiprocessors in (1, 3, 3):
        with rw.simulate(multiprocessors=multiprocessors):
            results.add(kernel(a, b, out=poisoned((70, 36), "f32")[0]).tobytes())
    assert len(results) == 1


def test_misaligned_and_empty_operands():
    kernel = small_kernel("gfx942", split_k=3)
    assert check_product(kernel, 35, 33, 131, batch=(2,), offset=1, padding=2).variant.startswith("any")
    check_product(kernel, 2, 3, 0)


def test_a_saved_kernel_keeps_its_workspaces(tmp_path, monkeypatch):
    monkeypatch.setattr("rockwise.kernels.gemm.variants.REPACKING_WORK", 1)
    config = {"block_m": 32, "block_n": 32, "block_k": 32, "threads": 64, "split_k": 2}
    kernel = rw.gemm_kernel(None, 33, 67, arch="sm_80", config=config).variants[0]
    kernel.save(tmp_path / "gemm.rock")
    a, b = operand((35, 67), "f16"), operand((67, 33), "f16")
    with rw.simulate() as simulation:
        c = rw.load(tmp_path / "gemm.rock")(a, b, out=poisoned((35, 33), "f16")[0])
    assert_is_product(c, a, b)
    assert len(simulation.launches) == 4 and c.tobytes() == kernel(a, b).tobytes()


def test_too_many_parts_are_refused():
    with pytest.raises(rw.ArgumentError, match="needs 257 parts of k, but the limit is 256"):
        small_kernel("sm_80", split_k=257)
