"""Work inside a GEMM beyond its epilogue: a computed operand, and a second product. Small integers keep it exact."""

import dataclasses
import re
from itertools import product

import numpy as np
import pytest

import rockwise as rw
from rockwise.kernels.gemm.pairs import PairFamily
from support.sweeps import sampled
from support.unpacking_cases import SPELLINGS, check_unpacking, interleaved_nibbles

RANDOM = np.random.default_rng(0)


def integers(*shape, dtype=np.float16, low=-2, high=3):
    return RANDOM.integers(low, high, shape).astype(dtype)


def check(function, *arrays, arch="sm_90a"):
    """`function` takes the module to compute with first. It gives the names of the kernels that ran."""
    wide = [x.astype(np.float64) if x.dtype.kind == "f" else x.copy() for x in arrays]
    expected = function(np, *wide)
    with rw.simulate(arch, multiprocessors=4) as simulation:
        results = rw.fuse(lambda *tensors: function(rw, *tensors))(*arrays)
    pairs = zip(*((x if isinstance(x, tuple) else (x,)) for x in (results, expected)), strict=True)
    for result, wanted in (*pairs, *zip(arrays, wide, strict=True)):
        np.testing.assert_array_equal(result, wanted.astype(result.dtype), strict=True)
    return [
        repr(kernel).split()[1].partition("(")[0] for kernel in dict.fromkeys(x.kernel for x in simulation.launches)
    ]


def gated(module, x, gate, up):
    return module.maximum(x @ gate.T, 0) * (x @ up.T)


@pytest.mark.parametrize("arch", sampled(rw.archs(), "sm_90a"))
def test_a_gated_pair_is_one_kernel(arch):
    names = check(gated, integers(70, 72), integers(136, 72), integers(136, 72), arch=arch)
    assert names == (["gemm", "gemm"] if arch in ("sm_100a", "sm_103a") else ["paired_gemm"])


def test_a_split_pair_stores_both_results(monkeypatch):
    choose = PairFamily.default_config
    monkeypatch.setattr(PairFamily, "default_config", lambda *x: dataclasses.replace(choose(*x), split_k=3))
    arrays = integers(2, 5, 200), integers(2, 200, 24), integers(2, 200, 24), integers(24)
    assert check(lambda _, x, k, v, bias: (y := x @ k + bias, y * (x @ v)), *arrays, arch="gfx942") == ["paired_gemm"]


def test_a_result_that_is_used_in_another_order_is_not_paired():
    assert "paired_gemm" not in check(lambda _, x, a, b: (x @ a).T + x @ b, *integers(3, 16, 16), arch="sm_80")


@pytest.mark.long
def test_a_product_that_needs_the_other_or_updates_their_operand():
    assert "paired_gemm" not in check(lambda _, x, a: x @ (x @ a), *integers(2, 16, 16, low=-1, high=2), arch="sm_80")

    def updating(_, x, a, b):
        x += (x @ a) * (x @ b)
        return x @ a

    check(updating, *integers(3, 16, 16, low=-1, high=2), arch="sm_80")


@pytest.mark.long
def test_a_pair_at_a_misaligned_address():
    x = integers(20 * 32 + 1)[1:].reshape(20, 32)
    assert check(gated, x, integers(40, 32), integers(40, 32)) == ["paired_gemm"]


def nibbles(module, x, packed, scales, bias):
    codes = module.stack([packed & 15, packed >> 4], -1).reshape(*scales.shape, -1).astype(x.dtype)
    return x @ ((codes - 8) * scales[:, :, None]).reshape(len(packed), -1).T + bias


@pytest.mark.parametrize("arch", sampled(rw.archs(), "sm_90a"))
def test_dequantisation_runs_inside_the_gemm(arch):
    arrays = integers(5, 576), integers(72, 288, dtype=np.uint8, low=0, high=256), integers(72, 18), integers(72)
    assert check(nibbles, *arrays, arch=arch) == ["gemm_with_prologue"]


UNPACKING_PLACES = [("sm_90a", 19, np.float16), ("sm_90a", 40, np.float16), ("sm_80", 1, np.float32)]
UNPACKING_PLACES += [
    ("sm_86", 1, np.float16),
    ("sm_75", 3, np.float16),
    ("gfx942", 3, np.float16),
    ("gfx1201", 3, np.float16),
]


@pytest.mark.parametrize(("place", "function"), sampled(product(UNPACKING_PLACES, SPELLINGS), UNPACKING_PLACES[0]))
def test_each_spelling_of_unpacking(place, function):
    arch, rows, dtype = place
    with rw.simulate(arch, multiprocessors=4) as simulation:
        check_unpacking(lambda fused, *arrays: fused(*arrays), function, rows, dtype)
    assert all("gemm_with_prologue" in repr(x.kernel) for x in simulation.launches)


@pytest.mark.parametrize("arch", ["sm_86", "sm_120"])
def test_one_row_fits_a_small_lds(arch):
    with rw.simulate(arch):
        check_unpacking(lambda fused, *arrays: fused(*arrays), interleaved_nibbles, 1, np.float16)


def test_a_word_is_loaded_once_for_all_its_weights():
    arrays = np.empty((4, 320), np.float16), np.empty((70, 160), np.uint8), np.empty((70, 5), np.float16)
    with rw.simulate("sm_90a"):
        (kernel,) = rw.fuse(lambda *x: interleaved_nibbles(rw, *x)).explain(*arrays).kernels
    assert not re.search(r"ld\.global\S*\.[bu]8\b|cvt\.rn\.\w+\.u(8|16)\b", kernel.asm)


@pytest.mark.parametrize(("arch", "dtype"), sampled([("gfx942", np.float16), ("sm_90a", np.float32)], "gfx942"))
def test_padding_does_not_reach_the_sums(arch, dtype):
    """Past the end of k the prologue divides by 0."""
    divisors = (2 ** integers(37, 21, dtype=np.int8, low=0, high=3)).astype(np.int8)
    names = check(lambda _, x, d: x @ (4 / d.astype(x.dtype)), integers(3, 37, dtype=dtype), divisors, arch=arch)
    assert names == ["gemm_with_prologue"]


@pytest.mark.long
def test_a_batched_left_operand_of_gathered_rows():
    def layer(module, table, rows, w):
        return module.take(table, rows, 0).astype(w.dtype) @ w

    table, w = integers(30, 40, dtype=np.int8), integers(2, 40, 9)
    assert check(layer, table, integers(2, 90, dtype=np.int32, low=-30, high=30), w) == ["gemm_with_prologue"]
    with pytest.raises(rw.SimulationError, match="index 30"):
        rw.fuse(lambda *x: layer(rw, *x))(table, np.full((2, 90), 30, np.int32), w)


@pytest.mark.long
def test_a_prologue_reads_its_arrays_before_they_are_updated():
    def function(_, x, w):
        weights = w.astype(x.dtype) + 1
        w += 1
        return x @ weights

    check(function, integers(4, 32), integers(32, 16, dtype=np.int8), arch="sm_80")


def test_weights_that_many_rows_share_are_stored():
    function = rw.fuse(lambda x, w: x @ w.astype(x.dtype))
    weights = np.empty((4096, 4096), np.int8)
    assert [len(function.explain(np.empty((m, 4096), np.float16), weights).kernels) for m in (16, 4096)] == [1, 2]


@pytest.mark.long
@pytest.mark.parametrize("arch", ["sm_90a", "gfx942"])
def test_few_rows_stream_misaligned_weights_with_no_copy(arch):
    x, w = integers(16, 520), integers(520, 4099)
    with rw.simulate(arch) as simulation:
        np.testing.assert_array_equal(rw.matmul(x, w), x.astype(np.float32) @ w.astype(np.float32))
    assert not any("repacked" in launch.variant for launch in simulation.launches)
