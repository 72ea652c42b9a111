"""Products with a few rows or columns, whose other operand is read in place. Small integers keep them exact."""

from itertools import product

import ml_dtypes
import numpy as np
import pytest

import rockwise as rw
from support.sweeps import sampled

LAYOUTS = ["mk,kn", "mk,nk", "km,kn", "km,nk"]
DOT = {"instruction": "dot", "stages": 1, "loads": "registers", "persistent": False, "cluster": 1, "threads": 64}


def operands(m, n, k, layout, dtype):
    random = np.random.default_rng([m, n, k])
    a, b = (random.integers(-2, 3, shape).astype(dtype) for shape in ((m, k), (k, n)))
    return np.asfortranarray(a) if layout[:2] == "km" else a, np.asfortranarray(b) if layout[3:] == "nk" else b


def variants_run(a, b, arch="sm_90a"):
    out = np.full((len(a), b.shape[1]), np.nan, np.float32)
    with rw.simulate(arch) as simulation:
        rw.matmul(a, b, out=out, out_dtype="f32")
    np.testing.assert_array_equal(out, a.astype(float) @ b.astype(float))
    return [launch.variant for launch in simulation.launches]


VECTORS = [(1, 71, 329), (301, 1, 133), (1, 301, 257), (267, 1, 1029), (1, 3, 6201), (1, 1, 99)]


@pytest.mark.parametrize(
    ("sizes", "layout", "dtype"),
    sampled(product(VECTORS, LAYOUTS[1:3], [ml_dtypes.bfloat16]), *VECTORS[:2])
    + sampled(product(VECTORS, LAYOUTS, [np.float32])),
)
def test_a_matrix_times_a_vector(sizes, layout, dtype):
    assert len(variants_run(*operands(*sizes, layout, dtype))) == 1 or sizes[2] > 1024


def test_an_infinity_stays_in_its_line():
    a, b = operands(5, 1, 201, "mk,kn", np.float32)
    a[3, 0], b[0] = np.inf, 1
    variants_run(a, b)


@pytest.mark.parametrize(
    "function",
    sampled(
        [
            lambda module, x, w: module.maximum(x @ w + w[0], 0),
            lambda module, x, w: module.sum((x @ w) ** 2, axis=1),
            lambda module, x, w: module.sum((w.T @ x.T) * w[:1].T, axis=0),
        ]
    ),
)
def test_epilogues_of_a_vector(function):
    x, w = operands(1, 43, 77, "mk,nk", np.float32)
    with rw.simulate("sm_90a"):
        np.testing.assert_array_equal(rw.fuse(lambda *both: function(rw, *both))(x, w), function(np, x, w))


@pytest.mark.parametrize("arch", sampled(["gfx942", "gfx1201", "sm_75"], "gfx942"))
def test_dot_products_of_several_rows_and_batches(arch):
    a, b = (np.stack([x, -x[::-1]]) for x in operands(5, 19, 75, "mk,kn", np.float16))
    config = DOT | {"block_m": 2, "block_n": 8, "block_k": 32, "k_pack": 2, "split_k": 2}
    kernel = rw.gemm_kernel(dtype="f16", arch=arch, batch=None, config=config)
    with rw.simulate(arch):
        np.testing.assert_array_equal(kernel(a, b, out=np.full((2, 5, 19), np.nan, np.float16)), a @ b)


@pytest.mark.parametrize(
    ("dtype", "fields", "message"),
    [
        ("i8", {"k_pack": 2}, "takes floats"),
        ("f16", {"k_pack": 0}, "must divide the block"),
        ("f16", {"k_pack": 2, "block_n": 6}, "equal parts of 6 lines"),
    ],
)
def test_dot_products_that_do_not_fit(dtype, fields, message):
    with pytest.raises(rw.ArgumentError, match=message):
        rw.gemm_kernel(dtype=dtype, config=DOT | {"block_m": 1, "block_n": 8, "block_k": 32} | fields)


@pytest.mark.parametrize(
    ("sizes", "layout"),
    sampled(product([(70, 2102, 250), (2102, 10, 250), (33, 2101, 251), (2101, 3, 251)], LAYOUTS)),
)
def test_a_large_misaligned_operand_is_not_repacked(sizes, layout):
    assert not any("repacked" in variant for variant in variants_run(*operands(*sizes, layout, np.float16)))


@pytest.mark.long
def test_an_odd_width_does_not_slow_the_loads_of_an_aligned_operand():
    assert set(variants_run(*operands(4200, 33, 256, "mk,kn", np.float16))) == {"repacked b, aligned a, 32-bit"}


@pytest.mark.parametrize("offset", [0, 1])
def test_lines_of_whole_words(offset):
    """They are copied asynchronously, unless the array starts within a word."""
    a, b = operands(9, 70, 150, "mk,nk", np.float16)
    shifted = np.concatenate([np.zeros(offset, a.dtype), a.ravel()])[offset:].reshape(a.shape)
    config = {"block_m": 64, "block_n": 64, "threads": 128, "stages": 3, "loads": "async", "cluster": 1}
    kernel = rw.gemm_kernel(dtype="f16", b_layout="nk", config=config)
    with rw.simulate("sm_90a") as simulation:
        np.testing.assert_array_equal(kernel(shifted, b, out=np.full((9, 70), np.nan, np.float16)), a @ b)
    assert ("to 4 bytes" in simulation.launches[-1].variant) != bool(offset)
