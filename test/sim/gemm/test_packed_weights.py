"""Weights of 4 and 8 bits, which the GEMM dequantises."""

import pickle
import re

import numpy as np
import pytest

import rockwise as rw
from rockwise.kernels.gemm.packed_family import PackedGemmFamily
from support.archs import RELATIVES
from support.fusion_fixtures import poison  # noqa: F401
from support.quantised import FLOATS, as_awq, as_gptq, assert_is_linear, dequantised, quantised
from support.sweeps import sampled

ARCHS = [arch for arch in rw.archs() if arch not in RELATIVES]
LONG = pytest.mark.long
linear = rw.fuse(lambda x, weight: rw.linear(x, weight))


def normal(shape, dtype):
    return np.random.default_rng(1).standard_normal(shape).astype(FLOATS[dtype])


def check(arch, sizes, group, bits=4, dtype="f16", scales=None, zeros="whole", **options):
    m, n, k = sizes
    x, parts = normal((m, k), dtype), quantised(n, k, group, bits, scales or dtype, zeros)
    with rw.simulate(arch, **options) as simulation:
        y = rw.linear(x, rw.pack_weight(*parts, bits=bits))
    assert_is_linear(y, x, dequantised(*parts, bits, x.dtype))
    return simulation.launches


def model_kernel(arch, m, dtype, bits=4, group=128, scales=None, zeros=np.uint8):
    """For a layer of a real size. Its arrays are never touched."""
    n, k = 14336, 4096
    by_group = [np.empty((k // group, n), x) for x in (FLOATS[scales or dtype], zeros)]
    weight = rw.PackedWeight(np.empty((k // 128, n // 8, 32 * bits), np.int32), *by_group, None, n, k, group, bits)
    with rw.simulate(arch, multiprocessors=132):
        (kernel,) = linear.explain(np.empty((m, k), FLOATS[dtype]), weight).kernels
    return kernel


@pytest.mark.parametrize(
    ("arch", "dtype", "bits"),
    [
        pytest.param(*case, marks=() if case in [("sm_90a", "bf16", 4), ("gfx942", "f16", 8)] else LONG)
        for case in ((arch, dtype, bits) for arch in ARCHS for dtype in FLOATS for bits in (4, 8))
    ],
)
def test_each_arch_and_dtype(arch, dtype, bits):
    (launch,) = check(arch, (5, 139, 320), 64, bits, dtype)
    assert launch.kernel.resources.spill_bytes == 0
    if launch.kernel.config.swap_operands and not (bits == 8 and "gfx" in arch):  # There a lane skips every other word.
        assert launch.bank_conflicts == 0


@pytest.mark.parametrize("arch", sampled(["sm_80", "sm_90a", "gfx942", "gfx1100"], "sm_80"))
@pytest.mark.parametrize(
    ("group", "k"),
    sampled([(1, 130), (2, 6), (7, 203), (16, 144), (17, 306), (32, 288), (96, 480), (192, 576), (256, 768)], 96, 7),
)
def test_any_group_size(arch, group, k):
    check(arch, (3, 21, k), group)


@pytest.mark.parametrize("arch", sampled(["sm_89", "sm_90a", "gfx950", "gfx1201"], "sm_89"))
@pytest.mark.parametrize(
    ("dtype", "scales", "zeros", "bits"),
    sampled(
        [
            ("f32", "f16", None, 8),
            ("bf16", "f16", "fractions", 4),
            ("f16", "f32", None, 4),
            ("f16", "f16", "fractions", 8),
            ("f16", "f16", None, 8),
        ],
        "f32",
    ),
)
def test_other_scales_and_zero_points(arch, dtype, scales, zeros, bits):
    check(arch, (2, 17, 300), 300, bits, dtype, scales, zeros)


@LONG
@pytest.mark.parametrize("arch", ["sm_75", "sm_86", "sm_90a", "sm_120", "gfx942", "gfx950", "gfx1100"])
@pytest.mark.parametrize(("m", "n", "dtype"), [(1, 1, "f16"), (30, 300, "f16"), (150, 1000, "bf16"), (70, 70, "f32")])
def test_any_number_of_rows(arch, m, n, dtype):
    check(arch, (m, n, 256), 128, dtype=dtype)


@LONG
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "gfx942"])
def test_the_configs_that_the_tuner_tries(arch, monkeypatch):
    found, default = [], PackedGemmFamily.default_config

    def noting(self, problem, target):
        monkeypatch.setattr(PackedGemmFamily, "default_config", default)
        found.extend(self.configs(problem, target))
        return found[0]

    x, parts = normal((20, 1024), "f16"), quantised(150, 1024, 64)
    monkeypatch.setattr(PackedGemmFamily, "default_config", noting)
    with rw.simulate(arch):
        rw.fuse(lambda x, w: rw.linear(x, w)).explain(x, rw.pack_weight(*parts))
        assert len(found) > 10
        for config in found[1::3]:
            monkeypatch.setattr(PackedGemmFamily, "default_config", lambda *_, config=config: config)
            y = rw.fuse(lambda x, w: rw.linear(x, w))(x, rw.pack_weight(*parts))
            assert_is_linear(y, x, dequantised(*parts, 4, x.dtype))


def test_an_epilogue_after_a_split():
    x, bias, parts = normal((2, 3, 1152), "f16"), normal(50, "f16"), quantised(50, 1152, 128)
    with rw.simulate("sm_90a") as simulation:
        y = rw.fuse(lambda x, w, bias: -rw.linear(x, w, bias))(x, rw.pack_weight(*parts), bias)
    assert_is_linear(-y, x, dequantised(*parts, 4, x.dtype), bias)
    assert [launch.kernel.config.split_k for launch in simulation.launches] == [2, 2]


@pytest.mark.parametrize("arch", sampled(["gfx942", "sm_90a", "sm_80", "sm_75", "gfx1100"], "gfx942"))
def test_any_strides(arch):
    x, parts = normal((5, 257), "f16"), quantised(20, 256, 128)
    weight = rw.pack_weight(*parts)
    with rw.simulate(arch):
        for view in (x[::-1, 1:], np.asfortranarray(x[:, 1:])):
            assert_is_linear(rw.linear(view, weight), view, dequantised(*parts, 4, x.dtype))


def from_gptq_v1(*arrays):
    return rw.pack_weight.from_gptq(*arrays, checkpoint_format="gptq")


def test_the_zero_points_at_both_ends():
    codes, scales, zeros = np.uint8([range(8, 16), range(8)] * 4), np.full((8, 1), 0.5, np.float16), np.c_[[0, 15] * 4]
    weights = [rw.pack_weight(codes, scales, zeros), from_gptq_v1(*as_gptq(codes, scales, zeros, 4))]
    with rw.simulate("gfx942"):
        for weight in [*weights, rw.pack_weight.from_awq(*as_awq(codes, scales, zeros))]:
            assert rw.linear(np.ones(8, np.float16), weight).tolist() == [46, -46] * 4


def test_the_padding_of_a_row_does_not_overflow():
    weight = rw.pack_weight(np.full((1, 8), 14), np.float16([[30000]]), np.c_[[15]])
    with rw.simulate("gfx942"):
        assert rw.linear(np.full(8, 0.125, np.float16), weight).tolist() == [-30000]


def assert_same(weight, other):
    assert all(np.array_equal(x, y) and type(x) is type(y) for x, y in zip(weight, other, strict=True))


@pytest.mark.parametrize("bits", [4, 8])
def test_checkpoints(bits):
    parts = quantised(24, 192, 32, bits)
    weight = rw.pack_weight(*parts, bits=bits)
    assert_same(from_gptq_v1(*as_gptq(*parts, bits)), weight)
    assert_same(from_gptq_v1(*as_gptq(*parts, bits), np.arange(192) // 32), weight)
    assert_same(rw.pack_weight.from_gptq(*as_gptq(*parts, bits, less=0), checkpoint_format="gptq_v2"), weight)
    if bits == 4:
        assert_same(rw.pack_weight.from_awq(*as_awq(*parts)), weight)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bits", [4, 8])
def test_the_default_format_is_the_classic_one(bits):
    codes, scales, zeros = parts = quantised(24, 192, 32, bits)
    assert_same(rw.pack_weight.from_gptq(*as_gptq(*parts, bits)), rw.pack_weight(*parts, bits=bits))
    symmetric = codes, scales, np.full_like(zeros, 1 << bits - 1)
    assert_same(rw.pack_weight.from_gptq(*as_gptq(*symmetric, bits)), rw.pack_weight(*symmetric, bits=bits))
    with pytest.raises(rw.ArgumentError, match="symmetric layer of the format 'gptq_v2'"):
        rw.pack_weight.from_gptq(*as_gptq(*symmetric, bits, less=0))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("group", [32, 128])
def test_trained_weights_show_an_asymmetric_layer_of_the_other_format(group):
    random = np.random.default_rng(0)
    weights = random.standard_normal((32, 512 // group, group))
    scales = np.ptp(weights, axis=-1) / 15
    zeros = np.round(-weights.min(-1) / scales).astype(np.int64)
    codes = np.clip(np.round(weights / scales[..., None]) + zeros[..., None], 0, 15).reshape(32, 512).astype(np.uint8)
    parts, order = (codes, scales.astype(np.float16), zeros), random.permutation(512)
    assert_same(rw.pack_weight.from_gptq(*as_gptq(*parts, 4)), rw.pack_weight(*parts))
    for arrays in (as_gptq(*parts, 4, less=0), (*as_gptq(codes[:, order], *parts[1:], 4, less=0), order // group)):
        with pytest.raises(rw.ArgumentError, match="asymmetric layer of the format 'gptq_v2'"):
            rw.pack_weight.from_gptq(*arrays)
    # These codes average the stored zero points too, but only by chance.
    parts = random.integers(0, 16, codes.shape), parts[1], 8 + np.arange(zeros.size).reshape(zeros.shape) % 2
    assert_same(rw.pack_weight.from_gptq(*as_gptq(*parts, 4)), rw.pack_weight(*parts))


def test_groups_that_are_scattered():
    x, (codes, scales, zeros) = normal((3, 192), "f16"), quantised(24, 192, 32)
    groups = np.random.default_rng(0).permutation(192).astype(np.int32) // 32
    with rw.simulate("gfx942"):
        y = rw.linear(x, from_gptq_v1(*as_gptq(codes, scales, zeros, 4), groups))
    assert_is_linear(y, x, dequantised(codes, scales[:, groups], zeros[:, groups], 4, x.dtype))


@pytest.mark.parametrize("bits", [4, 8])
def test_the_layout_that_users_have_saved(bits):
    codes, scales, zeros = quantised(10, 256, 128, bits)
    weight = rw.pack_weight(codes, scales, zeros, bits=bits)
    words = weight.words.reshape(2, 2, bits // 4, 8, 4, 4)
    for row, column in np.ndindex(codes.shape):
        step, part, word, pair, lane, half = np.unravel_index(column, (2, bits // 4, 4, 16 // bits, 4, 2))
        field = int(words[step, row // 8, part, row % 8, lane, word]) >> int(16 * half + bits * pair)
        assert field % 2**bits == codes[row, column]
    assert np.array_equal(weight.scales[:, :10], scales.T) and np.array_equal(weight.zeros[:, :10], zeros.T)
    assert b"rockwise." not in pickle.dumps(weight)  # It names no module that may move.
    assert_same(pickle.loads(pickle.dumps(weight)), weight)
    assert_same(weight.to("cpu"), weight)


def test_empty_sizes():
    for m, n, k in [(0, 8, 32), (2, 0, 32), (2, 3, 0)]:
        y = rw.linear(normal((m, k), "f16"), rw.pack_weight(*quantised(n, k, 32)))
        assert np.array_equal(y, np.zeros((m, n)))


def test_few_rows_are_streamed_and_unpacked_in_pairs():
    kernel = model_kernel("sm_90a", 1, "bf16")
    counts = {x: len(re.findall(rf"\t{x}", kernel.asm)) for x in ("ld.shared.v4", r"(add|mul)\S*bf16x2", "cp.async.c")}
    # A thread has 64 weights of each step, in two rows. TMA loads all of it.
    assert list(counts.values()) == [2, 64, 0] and "cp.async.bulk.tensor" in kernel.asm
    assert kernel.config.stages == 8 and kernel.resources.spill_bytes == 0


@LONG
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("m", [16, 64, 4096])
def test_no_default_kernel_spills(arch, m):
    for options in [("f16",), ("bf16", 8), ("bf16", 4, 32, "f16"), ("f32",)]:
        assert model_kernel(arch, m, *options).resources.spill_bytes == 0, options


def test_bad_arguments():
    codes, scales, zeros = quantised(8, 64, 32)
    weight, x, pack = rw.pack_weight(codes, scales, zeros), normal((2, 64), "f16"), rw.pack_weight
    qweight, by_group, qzeros = gptq = as_gptq(codes, scales, zeros, 4)
    for call, message in [
        (lambda: pack(codes, scales.T), r"scales has shape \(2, 8\), but codes of shape \(8, 64\) need \(8, k / g"),
        (lambda: pack(codes[:, :63], scales), r"\(8, 63\) and scales of shape \(8, 2\) .* k = 63 does not divide"),
        (lambda: pack(codes, scales, zeros[:, :1]), r"zeros has shape \(8, 1\), but .* \(8, 2\)"),
        (lambda: pack(codes + 1, scales), r"codes of shape \(8, 64\) go from 1 to 16, but 4 bits hold 0 to 15"),
        (lambda: pack(codes.astype(np.int8) - 8, scales, bits=8), "go from -8 to 7, but 8 bits hold 0 to 255"),
        (lambda: pack(codes / 1, scales), "codes must be integers"),
        (lambda: pack(codes, scales.astype(float)), "scales has dtype f64"),
        (lambda: pack(codes, scales, bits=3), "bits must be 4 or 8, not 3"),
        (lambda: pack(codes, 0.5), "cannot use scales: it is a float"),
        (lambda: rw.fuse(pack)(codes, scales), "a fused function cannot pack a weight"),
        (lambda: pack.from_awq(*gptq), r"shapes \(8, 8\), \(2, 8\) and \(2, 1\), but AWQ's are"),
        (lambda: pack.from_gptq(*as_awq(codes, scales, zeros)), r"shapes \(64, 1\), .* but GPTQ's are"),
        (lambda: pack.from_gptq(qweight.astype(np.int64), by_group, qzeros), "qweight has dtype int64"),
        (lambda: pack.from_gptq(*gptq, np.arange(64) // 30), "equally many of the k = 64 columns in each of the 2"),
        (lambda: pack.from_gptq(*gptq, np.arange(8)), r"g_idx is int64 of shape \(8,\)"),
        (lambda: rw.linear(x[:, :32], weight), r"x has shape \(2, 32\), but the packed weight has shape \(8, 64\)"),
        (lambda: rw.linear(x.astype(float), weight), "x has dtype f64"),
        (lambda: rw.linear(x, weight._replace(bits=8)), r"needs words of i32 of shape \(1, 2, 256\)"),
        (lambda: rw.linear(x, weight._replace(scales=scales)), r"needs scales .* \(2, 16\), not f16 of shape \(8, 2\)"),
        (lambda: weight.to("tpu"), "a device is 'cpu'"),
    ]:
        with pytest.raises(rw.ArgumentError, match=message):
            call()
