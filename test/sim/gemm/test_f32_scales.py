"""fp8 products with f32 scales: for the whole matrix, for rows and columns, and for blocks."""

from itertools import product

import ml_dtypes
import numpy as np
import pytest

import rockwise as rw
from rockwise.kernels.gemm.blocks_family import BlockGemmFamily
from sim.gemm.checks import TYPES
from support.fusion_fixtures import poison  # noqa: F401
from support.sweeps import sampled

ARCHS = ["sm_90a", "sm_89", "sm_100a", "sm_120", "gfx942", "gfx950", "gfx1201"]
ALL = 10**6
TENSOR, LINE, ROW_BLOCK, SQUARE = (ALL, ALL), (1, ALL), (1, 128), (128, 128)
to_bf16 = rw.fuse(lambda *operands: rw.scaled_matmul(*operands, out_dtype="bf16"))


def operand(lines, k, block, dtype, seed):
    """The data and its scales with k last, and the matrix that they stand for."""
    random = np.random.default_rng([lines, k, seed])
    data = random.integers(-4, 5, (lines, k)).astype(dtype)
    scales = random.uniform(0.1, 3, (-(-lines // block[0]), -(-k // block[1]))).astype(np.float32)
    return data, scales, data.astype(float) * scales[np.ix_(np.arange(lines) // block[0], np.arange(k) // block[1])]


def problem(arch, m, n, k, a_block, b_block, types=("e4m3", "e4m3")):
    a_type, b_type = (TYPES[x + "fnuz" * (arch == "gfx942")] for x in types)
    (a, a_scale, left), (b, b_scale, right) = operand(m, k, a_block, a_type, 0), operand(n, k, b_block, b_type, 1)
    return (a, a_scale, b.T, b_scale.T), left @ right.T, 2.0**-21 * (abs(left) @ abs(right.T))


def check(arch, *arguments, function=rw.scaled_matmul):
    """Small integers have exact sums in each block, on Hopper too."""
    operands, exact, bound = problem(arch, *arguments)
    with rw.simulate(arch) as simulation:
        c = function(*operands)
    assert c.dtype == np.float32 and (abs(c - exact) <= bound).all()
    return simulation.launches


@pytest.mark.parametrize("arch", sampled(ARCHS, "sm_90a"))
@pytest.mark.parametrize(
    ("a_block", "b_block"),
    sampled([(ROW_BLOCK, SQUARE)], ROW_BLOCK)
    + sampled([(ROW_BLOCK, ROW_BLOCK), (SQUARE, ROW_BLOCK), (LINE, SQUARE), ((ALL, 128), (128, ALL))]),
)
def test_blocks(arch, a_block, b_block):
    assert len(check(arch, 133, 260, 304, a_block, b_block)) == 1


@pytest.mark.parametrize(
    ("a_block", "b_block", "k"),
    sampled([(ROW_BLOCK, SQUARE, 304), (LINE, SQUARE, 304), ((ALL, 128), LINE, 304), (SQUARE, SQUARE, 301)], ROW_BLOCK),
)
def test_a_wide_tile_in_halves(a_block, b_block, k, monkeypatch):
    """The last tile's second half lies beyond the result."""
    wide = rw.GemmConfig(block_m=128, block_n=256, block_k=128, threads=256, stages=4, persistent=True)
    monkeypatch.setattr(BlockGemmFamily, "default_config", lambda *_: wide)
    check("sm_90a", 70, 296, k, a_block, b_block, function=rw.fuse(lambda *x: rw.scaled_matmul(*x)))


@pytest.mark.parametrize(
    ("arch", "m", "b_block"), sampled([*product(ARCHS, [132], [SQUARE]), ("sm_89", 7, ROW_BLOCK)], "sm_90a")
)
def test_scales_that_lie_along_the_lines(arch, m, b_block):
    """They travel with the operands, if they are whole vectors."""
    (a, a_scale, b, b_scale), exact, bound = problem(arch, m, 136, 304, ROW_BLOCK, b_block)
    with rw.simulate(arch):
        c = rw.scaled_matmul(a, np.asfortranarray(a_scale), b, np.ascontiguousarray(b_scale))
    assert (abs(c - exact) <= bound).all()


@pytest.mark.parametrize(("a_block", "b_block"), sampled([(LINE, LINE), (TENSOR, TENSOR), ((128, ALL), LINE)], LINE))
def test_scales_that_are_steady_along_k_are_an_epilogue(a_block, b_block):
    (launch,) = check("gfx950", 130, 24, 160, a_block, b_block)
    assert "block_matmul" not in repr(launch.kernel)


@pytest.mark.parametrize("arch", sampled(ARCHS, "gfx942"))
@pytest.mark.parametrize("block", [LINE, pytest.param(ROW_BLOCK, marks=pytest.mark.long)])
def test_two_flavours(arch, block):
    check(arch, 9, 40, 160, block, block, ("e4m3", "e5m2"))


@pytest.mark.long
@pytest.mark.parametrize("arch", ["sm_90a", "sm_89", "gfx950"])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (3, 5, 131), (2, 130, 4096), (300, 7, 256)])
def test_any_sizes(arch, sizes):
    check(arch, *sizes, ROW_BLOCK, SQUARE, ("e5m2", "e4m3"))


@pytest.mark.long
@pytest.mark.parametrize("arch", ["sm_90a", "sm_89", "gfx942"])
def test_the_configs_that_the_tuner_tries(arch, monkeypatch):
    found, default = [], BlockGemmFamily.default_config

    def noting(self, problem, target):
        monkeypatch.setattr(BlockGemmFamily, "default_config", default)
        found.extend(self.configs(problem, target))
        return found[0]

    monkeypatch.setattr(BlockGemmFamily, "default_config", noting)
    check(arch, *(sizes := (140, 264, 640)), ROW_BLOCK, SQUARE)
    for config in found[1 :: len(found) // 8]:
        monkeypatch.setattr(BlockGemmFamily, "default_config", lambda *_, config=config: config)
        check(arch, *sizes, ROW_BLOCK, SQUARE, function=rw.fuse(lambda *x: rw.scaled_matmul(*x)))


def test_an_epilogue_and_any_strides():
    (a, a_scale, b, b_scale), exact, bound = problem("gfx950", 9, 24, 256, ROW_BLOCK, SQUARE)
    fused = rw.fuse(lambda *operands: rw.relu(rw.scaled_matmul(*operands, out_dtype="bf16")))
    with rw.simulate("gfx950") as simulation:
        c = fused(a, np.asfortranarray(a_scale), b, b_scale)
    assert c.dtype == ml_dtypes.bfloat16 and len(simulation.launches) == 1
    assert (abs(c.astype(float) - np.maximum(exact, 0)) <= bound + 2.0**-8 * abs(exact)).all()


@pytest.mark.long
def test_operands_that_are_not_contiguous_along_k():
    (a, a_scale, b, b_scale), exact, bound = problem("sm_90a", 32, 48, 256, ROW_BLOCK, SQUARE)
    c = rw.scaled_matmul(np.asfortranarray(a), a_scale, np.ascontiguousarray(b), b_scale)
    assert (abs(c - exact) <= bound).all()


@pytest.mark.long
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("m", [16, 4096])
def test_no_default_kernel_spills(arch, m):
    a, b = (np.empty((x, 7168), TYPES["e4m3" + "fnuz" * (arch == "gfx942")]) for x in (m, 4096))
    for lines in (32, 4096):
        with rw.simulate(arch, multiprocessors=132):
            (kernel,) = to_bf16.explain(a, np.empty((m, 56), "f"), b.T, np.empty((56, lines), "f")).kernels
        assert kernel.resources.spill_bytes == 0, lines


def test_empty_sizes():
    for m, n, k in [(0, 8, 256), (2, 3, 0)]:
        operands, exact, _ = problem("sm_90a", m, n, k, ROW_BLOCK, SQUARE)
        assert np.array_equal(rw.scaled_matmul(*operands), exact)


def test_bad_arguments():
    (a, a_scale, b, b_scale), *_ = problem("sm_90a", 4, 300, 256, ROW_BLOCK, SQUARE)
    for operands, message in [
        ((a, a_scale.T, b, b_scale), r"a_scale has shape \(2, 4\), but a of shape \(4, 256\) needs \(4 or 1, 2 or 1\)"),
        ((a, a_scale, b, b_scale.T), r"shape \(3, 2\), but b of shape \(256, 300\) needs \(2 or 1, 300 or 3 or 1\)"),
        ((a, a_scale[:, 0], b, b_scale), r"a_scale has shape \(4,\)"),
        ((a, a_scale, b, b_scale.astype(np.float16)), "but scales are e8m0 .* or both f32"),
        ((a.astype(ml_dtypes.float4_e2m1fn), a_scale, b, b_scale), "a is e2m1, whose scales must be e8m0"),
    ]:
        with pytest.raises(rw.ArgumentError, match=message):
            rw.scaled_matmul(*operands)
    with pytest.raises(rw.ArgumentError, match="out_dtype is i32"):
        rw.scaled_matmul(a, a_scale, b, b_scale, out_dtype="i32")
    with rw.simulate("gfx942"), pytest.raises(rw.UnsupportedError, match="gfx942 cannot multiply e4m3"):
        rw.scaled_matmul(a, a_scale, b, b_scale)
