"""Matmuls of one left operand, each with its own width and epilogue, in one launch."""

import numpy as np
import pytest

import rockwise as rw
from support.epilogue_cases import assert_matches, heads, integers, projections, with_fields
from support.random_graphs import poisoned_outputs
from support.sweeps import sampled

ONE_KERNEL = ["gemms_side_by_side"]


def names_of(fused, arrays):
    return [repr(kernel).split()[1].partition("(")[0] for kernel in fused.explain(*arrays).kernels]


def check(function, arrays, arch):
    """Gives the names of the kernels."""
    fused = rw.fuse(lambda *tensors: function(rw, *tensors))
    with rw.simulate(arch, multiprocessors=2), poisoned_outputs():
        assert_matches(function, arrays, fused)
        return names_of(fused, arrays)


@pytest.mark.parametrize("arch", sampled(rw.archs(), "sm_90a"))
def test_unequal_widths_are_one_kernel(arch):
    """A persistent block goes from one product to the next."""
    names = check(projections, heads(70, (136, 40, 24), 200), arch)
    assert names == (3 * ["gemm"] if arch in ("sm_100a", "sm_103a") else ONE_KERNEL)


@pytest.mark.parametrize("arch", sampled(["gfx942", "sm_90a"], "gfx942"))
def test_a_split_of_k_in_a_batch(arch, monkeypatch):
    with_fields(monkeypatch, split_k=3)
    arrays = integers(2, 5, 200), integers(2, 200, 136), integers(2, 200, 24), integers(136)
    assert check(lambda _, x, k, v, bias: (x @ k + bias, x @ v), arrays, arch) == ONE_KERNEL


@pytest.mark.long
def test_a_cluster_shares_each_right_operand(monkeypatch):
    tile = {"block_m": 64, "block_n": 64, "block_k": 64, "threads": 128, "stages": 3, "swap_operands": False}
    with_fields(monkeypatch, **tile, cluster=2, cluster_along="m")
    assert check(projections, heads(150, (136, 40, 24), 200), "sm_90a") == ONE_KERNEL


@pytest.mark.long
@pytest.mark.parametrize("arch", ["sm_90a", "gfx942"])
def test_a_misaligned_address(arch):
    _, *others = heads(20, (72, 8, 8), 32)
    assert check(projections, (integers(20 * 32 + 1)[1:].reshape(20, 32), *others), arch) == ONE_KERNEL


@pytest.mark.long
def test_an_update_waits_for_the_products_that_read_the_old_values():
    def function(_, x, a, b, c):
        first = x @ a
        a += x @ b
        second = x @ c
        x += x @ a
        return first, second

    check(function, tuple(integers(4, 16, 16).clip(-1, 1)), "sm_80")


@pytest.mark.long
def test_a_saved_kernel_takes_any_rows(tmp_path):
    fused = rw.fuse(lambda *x: projections(rw, *x))
    kernel = fused.kernel(*heads(5, (72, 24, 24), 16), arch="sm_90a", dynamic={0: 0})
    assert ONE_KERNEL[0] in kernel.ir()
    kernel.save(tmp_path / "fused.rock")
    for m in (1, 150):
        assert_matches(projections, heads(m, (72, 24, 24), 16), rw.load(tmp_path / "fused.rock"))


def test_a_product_is_left_for_the_pair_that_needs_it():
    fused = rw.fuse(lambda x, q, gate, up: (x @ q, rw.relu(x @ gate) * (x @ up)))
    with rw.simulate("sm_90a"):
        assert names_of(fused, integers(4, 16, 16)) == ["gemm", "paired_gemm"]


@pytest.mark.parametrize(("m", "kernels"), [(1, 1), (16384, 3)])
def test_the_cost_decides(m, kernels):
    arrays = [np.empty(shape, np.float16) for shape in [(m, 4096), (4096, 4096), (1024, 4096), (1024, 4096), (1024,)]]
    with rw.simulate("sm_90a"):
        assert len(names_of(rw.fuse(lambda *x: projections(rw, *x)), arrays)) == kernels
