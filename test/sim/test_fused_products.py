"""Matrix products inside fusions, against NumPy in float64. Small integers make every sum exact."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import rockwise as rw
from rockwise.api import fuse
from rockwise.kernels.gemm import family
from rockwise.kernels.gemm.key import GemmKey
from rockwise.runtime.program import Program
from rockwise.runtime.simulation import Target
from rockwise.targets.archs import find_arch
from rockwise.tuning import store

RANDOM = np.random.default_rng(0)


def integers(*shape, dtype=np.float16):
    """A view into NaN, one row in from the start."""
    memory = np.full((shape[0] + 2, *shape[1:]), np.nan if np.dtype(dtype).kind != "i" else 99, dtype)
    memory[1:-1] = RANDOM.integers(-2, 3, shape)
    return memory[1:-1]


def check(function, *arrays, arch="sm_90a", kernels=None):
    """`function` takes the module to compute with first."""
    expected = function(np, *(array.astype(np.float64) for array in arrays))
    fused = rw.fuse(lambda *tensors: function(rw, *tensors))
    with rw.simulate(arch) as simulation:
        results = fused(*arrays)
    for result, wanted in zip(*((x if isinstance(x, tuple) else (x,)) for x in (results, expected)), strict=True):
        np.testing.assert_array_equal(result, np.asarray(wanted).astype(result.dtype), strict=True)
    launched = list(dict.fromkeys(launch.kernel for launch in simulation.launches))
    assert kernels in (None, len(launched))
    return launched


def with_config(monkeypatch, **fields):
    choose = family.default_config
    monkeypatch.setattr(family, "default_config", lambda *x: dataclasses.replace(choose(*x), **fields))


@pytest.mark.parametrize(("arch", "n"), [("sm_90a", 136), ("sm_90a", 77), ("gfx942", 136), ("sm_80", 77)])
def test_an_epilogue_with_two_outputs_is_one_kernel(arch, n):
    def layer(module, x, w, bias, residual, scale):
        sums = x @ w.T + bias
        return module.maximum(sums, 0) * scale + residual, sums.astype(np.float32)

    arrays = integers(3, 50, 72), integers(n, 72), integers(n), integers(3, 50, n), integers(50, 1)
    check(layer, *arrays, arch=arch, kernels=1)


@pytest.mark.parametrize(("k", "cluster"), [(72, 1), (328, 2)])
def test_hopper_loads_a_residual_by_tma(monkeypatch, k, cluster):
    """Blocks take several tiles, and the stages as given leave no room. The longer k passes through the whole ring."""
    tile = {"block_m": 128, "block_n": 128, "block_k": 64, "threads": 256, "swap_operands": False}
    with_config(monkeypatch, **tile, stages=6, split_k=1, cluster=cluster, cluster_along="m")
    arrays = integers(600, k), integers(136, k), integers(600, 136)
    (kernel,) = check(lambda _, x, w, residual: x @ w.T - residual, *arrays)
    assert kernel.config.stages < 6 and "ld.global" not in kernel.asm


@pytest.mark.parametrize("split_k", [1, 4])
def test_the_epilogue_runs_once_after_a_split(monkeypatch, split_k):
    with_config(monkeypatch, split_k=split_k, block_k=16, stages=2)
    layer = rw.fuse(lambda x, w, bias: rw.relu(rw.linear(x, w, bias)))
    ones = np.ones((2, 256), np.float32)
    for _ in range(2):
        np.testing.assert_array_equal(layer(ones, ones, np.full(2, -100, np.float32)), np.full((2, 2), 156.0))
    assert layer.explain(ones, ones, ones[0, :2]).kernels[0].config.split_k == split_k


@pytest.mark.parametrize(
    ("a", "b"),
    [((24,), (24,)), ((24,), (3, 24, 5)), ((3, 5, 24), (24,)), ((2, 1, 5, 24), (3, 24, 8)), ((5, 0), (0, 3))],
)
def test_numpy_rules_for_shapes(a, b):
    check(lambda _, x, y: x @ y + 1, integers(*a), integers(*b), arch="gfx942")


def test_views_of_operands_cost_no_kernel():
    check(lambda _, x, y: x[3:, 8:40].T @ y[::-1][1:30, ::2], integers(32, 48), integers(32, 48), kernels=1)


def test_products_among_other_work():
    def block(module, x, w1, w2):
        gate, up = (x + 1) @ w1, (x + 1) @ w2
        mixed = module.minimum(module.maximum(gate, -3), 3) + module.minimum(module.maximum(up, -3), 3)
        return (mixed @ w2.T).T, gate.max(axis=1), up[:, ::2]

    check(block, integers(20, 16), integers(16, 24), integers(16, 24), arch="gfx942")


def test_a_product_is_never_computed_twice():
    function = rw.fuse(lambda a, b: ((c := a @ b) + 1, c + a.sum(axis=1)[::-1, None] - b.sum()))
    plan = function.explain(integers(16, 16), integers(16, 16))
    assert [kernel.config.scheduler for kernel in plan.kernels].count("matmul") == 1


@pytest.mark.parametrize("updated", [0, 2])
def test_updates_in_place(updated):
    """The product reads all of a factor, so that can only be written afterwards."""
    arrays = [integers(72, 72) for _ in range(3)]
    expected = arrays[0].astype(np.float64) @ arrays[1] + arrays[2]
    rw.fuse(lambda *x: x[updated].copy_(x[0] @ x[1] + x[2]))(*arrays)
    np.testing.assert_array_equal(arrays[updated], expected)


@pytest.mark.parametrize(("dtype", "result"), [(np.int8, np.int32), (ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16)])
def test_eight_bit_operands(dtype, result):
    x, w = integers(40, 64, dtype=dtype), integers(48, 64, dtype=dtype)
    found = rw.linear(x, w, bias := integers(48, dtype=result))
    np.testing.assert_array_equal(found, (x.astype(float) @ w.astype(float).T + bias).astype(result), strict=True)


def test_sums_keep_their_digits_until_the_output():
    a, b = np.array([[2048, 1]], np.float16), np.ones((2, 1), np.float16)
    assert rw.fuse(lambda a, b: a @ b - 2048)(a, b).item() == 1


def test_errors_name_the_line():
    with pytest.raises(rw.ArgumentError, match=r"test_fused_products.py:\d+: cannot multiply .* k = 4"):
        rw.fuse(lambda a, b: a @ b)(integers(3, 4), integers(5, 6))
    with pytest.raises(rw.ArgumentError, match="cannot broadcast"):
        rw.linear(integers(3, 4), integers(5, 4), integers(4))


def test_a_float_bias_on_integers_keeps_its_fraction():
    x = np.full((1, 3), 9, np.int8)
    np.testing.assert_array_equal(rw.linear(x, x, np.array([0.5], np.float32)), np.float32([[243.5]]), strict=True)


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (3072, 768)])
def test_every_row_count_shares_twelve_kernels(monkeypatch, n, k):
    monkeypatch.setattr(Program, "run", lambda *_: [None])
    layer = rw.fuse(lambda x, w, bias, residual: rw.gelu(rw.linear(x, w, bias)) + residual)
    x, w, residual = (np.empty(shape, np.float16) for shape in ((4096, k), (n, k), (4096, n)))
    with rw.simulate(multiprocessors=132):
        for m in (*range(1, 10), *range(16, 256, 16), *range(256, 4097, 64)):
            layer(x[:m], w, residual[0], residual[:m])
    assert layer.cache_info().misses <= 12


def test_one_row_takes_the_kernel_of_a_few():
    def layer(_, x, w, bias):
        return x @ w.T + bias

    kernels = [check(layer, integers(m, 16), integers(24, 16), integers(24), arch="gfx942") for m in (1, 3)]
    assert kernels[0] == kernels[1]


def test_a_tuned_config_serves_the_next_call(monkeypatch, tmp_path):
    monkeypatch.setattr(store, "_named", tmp_path / "tuning.json")
    monkeypatch.setattr(fuse, "target_at", lambda _: Target(find_arch("sm_90a"), 4, "Paper GPU"))
    layer, arrays = rw.fuse(lambda x, w: rw.relu(rw.linear(x, w))), (integers(24, 128), integers(40, 128))
    config = dataclasses.replace(layer.explain(*arrays).kernels[0].config, group=7)
    store.add(store.Entry("Paper GPU", "sm_90a", GemmKey(1, 24, 40, 128, "f16", "f16", "mk", "nk", None), config, 1.0))
    assert layer.explain(*arrays).kernels[0].config == config


@pytest.mark.parametrize("dtype", ["e8m0", "e2m1"])
def test_results_that_nothing_rounds_to_are_refused(dtype):
    with pytest.raises(rw.UnsupportedError, match=dtype):
        rw.matmul(integers(3, 4), integers(4, 6), out_dtype=dtype)
