"""Block-scaled products: by the scaled MFMA on gfx950, and through bf16 elsewhere."""

import ml_dtypes
import numpy as np
import pytest

import rockwise as rw
from sim.gemm.checks import TYPES
from support.sweeps import sampled

DATA = {**TYPES, "e2m1": ml_dtypes.float4_e2m1fn}
BOTH_WAYS = ["gfx950", "sm_90a"]


def e8m0(biased):
    return np.asarray(biased, np.uint8).view(ml_dtypes.float8_e8m0fnu)


def operands(m, n, k, a_type, b_type):
    """b is stored with k contiguous, as weights are."""
    random = np.random.default_rng([m, n, k])
    a, w = (2 * random.standard_normal(shape) for shape in [(m, k), (n, k)])
    a_scale, w_scale = (e8m0(random.integers(124, 131, (lines, k // 32))) for lines in (m, n))
    return a.astype(DATA[a_type]), a_scale, w.astype(DATA[b_type]).T, w_scale.T


def multiply(arch, *arrays):
    with rw.simulate(arch) as simulation:
        return rw.scaled_matmul(*arrays), simulation.launches


def assert_is_scaled_product(c, a, a_scale, b, b_scale):
    a = a.astype(np.float64) * a_scale.astype(np.float64).repeat(32, axis=1)
    b = b.astype(np.float64) * b_scale.astype(np.float64).repeat(32, axis=0)
    exact = a @ b
    assert c.dtype == np.float32 and np.array_equal(np.isnan(c), np.isnan(exact))
    assert not (abs(c - exact) > 2.0**-21 * (abs(a) @ abs(b))).any()


@pytest.mark.parametrize(
    ("arch", "a_type", "b_type", "sizes"),
    [
        ("gfx950", "e2m1", "e2m1", (150, 132, 288)),
        ("gfx950", "e4m3", "e2m1", (37, 44, 160)),
        ("gfx950", "e2m1", "e5m2", (37, 45, 32)),
        ("gfx950", "e4m3", "e5m2", (37, 44, 416)),
        ("gfx942", "e4m3fnuz", "e2m1", (37, 44, 160)),
        ("gfx1100", "e2m1", "e4m3", (37, 44, 96)),
        ("sm_80", "e5m2", "e5m2fnuz", (37, 44, 96)),
        ("sm_90a", "e2m1", "e4m3", (150, 70, 160)),
    ],
)
def test_types_and_ragged_sizes(arch, a_type, b_type, sizes):
    arrays = operands(*sizes, a_type, b_type)
    c, launches = multiply(arch, *arrays)
    assert_is_scaled_product(c, *arrays)
    assert len(launches) == 1 + [a_type, b_type].count("e2m1")  # A launch packs each e2m1 operand.
    kernel = launches[-1].kernel
    assert ("v_mfma_scale_f32" in kernel.asm) == (arch == "gfx950")
    assert kernel.binary.startswith(b"\x7fELF") and kernel.resources.spill_bytes == 0


@pytest.mark.parametrize("arch", BOTH_WAYS)
def test_the_whole_range_of_scales(arch):
    """Scaled operands, and the scales' product, may lie outside f32."""
    biased = np.arange(255)
    a, b = np.zeros((255, 64), DATA["e5m2"]), np.zeros((64, 255), DATA["e5m2"])
    a_scale, b_scale = e8m0(biased[:, None].repeat(2, 1)), e8m0(biased[None].repeat(2, 0))
    for value in (57344, 2.0**-16, 0):
        a[:, 5], b[5] = value, -value
        exact = -(value**2) * 2.0 ** (biased[:, None] + biased - 254.0)
        with np.errstate(over="ignore"):
            assert np.array_equal(multiply(arch, a, a_scale, b, b_scale)[0], exact.astype(np.float32))


@pytest.mark.parametrize("arch", BOTH_WAYS)
def test_a_nan_scale_spoils_its_own_line_alone(arch):
    a, a_scale, b, b_scale = operands(37, 44, 160, "e4m3", "e5m2")
    around_a, around_b = e8m0(np.full((64, 16), 255)), e8m0(np.full((16, 64), 255))
    around_a[:37, :5], around_b[:5, :44] = a_scale, b_scale
    around_a[3, 4] = around_b[0, 43] = e8m0(255)
    arrays = a, around_a[:37, :5], b, around_b[:5, :44]
    c, _ = multiply(arch, *arrays)
    assert_is_scaled_product(c, *arrays)
    assert np.isnan(c).sum() == 37 + 44 - 1


@pytest.mark.parametrize("arch", BOTH_WAYS)
def test_any_strides(arch):
    a, a_scale, b, b_scale = operands(21, 19, 96, "e4m3", "e2m1")
    arrays = np.asfortranarray(a), a_scale[::-1], np.ascontiguousarray(b)[::-1], np.broadcast_to(b_scale[:1], (3, 19))
    assert_is_scaled_product(multiply(arch, *arrays)[0], *arrays)


@pytest.mark.parametrize("arch", BOTH_WAYS)
def test_packed_tensors(arch):
    torch = pytest.importorskip("torch")
    a, a_scale, b, b_scale = operands(37, 44, 160, "e2m1", "e2m1")

    def packed(lines):
        nibbles = lines.view(np.uint8)
        return torch.from_numpy(nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(torch.float4_e2m1fn_x2)

    scales = [torch.from_numpy(x.view(np.uint8)).view(torch.float8_e8m0fnu) for x in (a_scale, b_scale)]
    c, launches = multiply(arch, packed(a), scales[0], packed(b.T).T, scales[1])
    assert isinstance(c, torch.Tensor) and len(launches) == 1
    assert_is_scaled_product(c.numpy(), a, a_scale, b, b_scale)


@pytest.mark.parametrize("arch", sampled(BOTH_WAYS, "gfx950"))
def test_an_epilogue_in_the_same_kernel(arch):
    arrays = operands(21, 19, 96, "e4m3", "e5m2")
    with rw.simulate(arch) as simulation:
        c, rounded = rw.fuse(lambda *x: (-rw.scaled_matmul(*x), rw.scaled_matmul(*x, out_dtype="f16")))(*arrays)
    assert_is_scaled_product(-c, *arrays)
    assert len(simulation.launches) == 1 and np.array_equal(rounded, -c.astype(np.float16))


def test_empty_sizes():
    assert multiply("gfx950", *operands(0, 8, 32, "e4m3", "e2m1"))[0].shape == (0, 8)
    assert np.array_equal(multiply("gfx950", *operands(2, 3, 0, "e4m3", "e2m1"))[0], np.zeros((2, 3)))


def test_bad_arguments():
    a, a_scale, b, b_scale = operands(4, 8, 64, "e4m3", "e2m1")
    for arrays, message in [
        ((a.astype(np.float16), a_scale, b, b_scale), "a has dtype f16, but scaled_matmul takes e2m1 e4m3"),
        ((a, a_scale.view(np.uint8), b, b_scale), "a_scale has dtype u8, but scales are e8m0"),
        ((a, a_scale, b, b_scale.T), r"b_scale has shape \(8, 2\), but .* needs \(2, 8\)"),
        ((a, a_scale, b[:32], b_scale), "a has k = 64, but b has k = 32"),
        ((a[:, :48], a_scale, b[:48], b_scale), "k = 48 is no multiple of 32"),
        ((a[0], a_scale, b, b_scale), r"a has shape \(64,\), but scaled_matmul takes matrices"),
        ((a, 1.0, b, b_scale), "cannot use a_scale: it is a float"),
    ]:
        with pytest.raises(rw.ArgumentError, match=message):
            rw.scaled_matmul(*arrays)
