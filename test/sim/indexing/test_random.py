import math

import ml_dtypes
import numpy as np
import pytest

import rockwise as rw
from support import philox

SEED, OFFSET = 0xFEDCBA9876543210, 2**40 + 3


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1100", "sm_80", "sm_90a"])
@pytest.mark.parametrize("shape", [(3, 5), (300, 64)])
def test_uniform_has_the_same_bits_everywhere(arch, shape):
    with rw.simulate(arch):
        values = rw.uniform(shape, seed=SEED, offset=OFFSET)
    assert values.dtype == np.float32 and (values == philox.uniform(shape, SEED, OFFSET)).all()


def test_the_first_block_is_the_published_one():
    assert (rw.uniform(4, seed=0) * 2**24).tolist() == [word >> 8 for word in philox.KNOWN_ANSWERS[0][6:]]


@pytest.mark.parametrize(
    "use",
    [
        lambda xp, u, x: xp.maximum(u.T, x.T),
        lambda xp, u, x: u[:, 1:-3],
        lambda xp, u, x: xp.pad(u, ((1, 0), (4, 4))),
        lambda xp, u, x: xp.maximum(u, x).max(0),
        lambda xp, u, x: u - xp.maximum(u, x).max(1, keepdims=True),
    ],
)
def test_values_do_not_depend_on_the_schedule(random, use):
    x, u = random(160, 128) / 4, philox.uniform((160, 128), 7).astype(np.float32)
    assert (rw.fuse(lambda x: use(rw, rw.uniform(x.shape, seed=7), x))(x) == use(np, u, x)).all()


def test_four_neighbours_share_a_block():
    (kernel,) = rw.fuse(lambda: rw.uniform((300, 64), seed=1)).explain().kernels
    assert (
        kernel.config.vector == (1, 4) and 10 < kernel.asm.count("mul.wide.u32") + kernel.asm.count("mul.lo.s64") <= 21
    )


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2fnuz])
def test_a_narrow_uniform_never_reaches_one(dtype):
    rounded = philox.uniform((16000,), 1).astype(dtype)
    below_one = (np.ones(1, dtype).view(f"u{rounded.itemsize}") - 1).view(dtype)
    assert (rounded == 1).any()
    assert (rw.uniform(16000, seed=1, dtype=dtype) == np.minimum(rounded, below_one)).all()


def test_f64_takes_53_bits_of_two_words():
    high, low = philox.bits(np.arange(200), 5, 6).astype(np.int64).reshape(100, 2).T
    assert (rw.uniform(100, seed=5, offset=6, dtype="f64") == (high << 21 | low >> 11) / 2**53).all()


@pytest.mark.parametrize(("count", "dtype", "tolerance"), [(40000, "f32", 2e-4), (1001, "f64", 1e-12)])
def test_normal(count, dtype, tolerance):
    values = rw.normal(count, seed=SEED, offset=1, dtype=dtype)
    radial, angular = philox.bits(np.arange(count + count % 2), SEED, 1).reshape(-1, 2).T
    points = np.sqrt(-2 * np.log(((radial >> 1) + 0.5) / 2**31)) * np.exp(2j * np.pi * (angular / 2**32))
    np.testing.assert_allclose(values, points.view(np.float64)[:count], atol=tolerance)
    cumulative = [(1 + math.erf(x / math.sqrt(2))) / 2 for x in np.sort(values)]
    assert np.abs(cumulative - np.linspace(0, 1, count)).max() < 1.95 / math.sqrt(count)  # Kolmogorov's, at 0.1%.


def test_dropout_and_new_values_that_compile_nothing(random):
    drop, x = rw.fuse(lambda x, p, seed, offset: rw.dropout(x, p, seed=seed, offset=offset)), random(200, 96)
    x[0] = np.inf
    for p, seed, offset in [(0.25, 1, 1), (0.9, -1, 2**64 - 1), (0.0, SEED, 0), (1.0, 3, 4)]:
        keeps = philox.uniform(x.shape, seed, offset) >= np.float32(p)
        np.testing.assert_allclose(drop(x, p, seed, offset), np.where(keeps, x / np.float64(1 - p), 0), 1e-6)
    assert drop.cache_info() == (3, 1)
    with pytest.raises(rw.ArgumentError, match=r"from 0 to 1, unlike 1\.5"):
        drop(x, 1.5, 0, 0)
    with pytest.raises(rw.ArgumentError, match="seed must be an integer of 64 bits"):
        drop(x, 0.5, 2**64, 0)


def test_an_offset_in_an_array_can_advance_in_place():
    @rw.fuse
    def draw(seed, offset):
        values = rw.uniform(300, seed=seed, offset=offset)
        offset += 1
        return values

    seed, offset = np.array([-5], np.int32), np.array(2**32 - 1)
    for turn in range(2):
        assert (draw(seed, offset) == philox.uniform((300,), -5, 2**32 - 1 + turn)).all()


def test_no_elements_and_no_axes():
    assert rw.normal((0, 3), seed=1).shape == (0, 3) and rw.uniform((), seed=1) == philox.uniform((), 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rw.uniform(3, seed=0.5), "seed must be an integer"),
        (lambda: rw.uniform(3, seed=0, offset=np.arange(2)), r"offset must be one integer, not i64\[2\]"),
        (lambda: rw.normal(3, seed=0, dtype="i32"), "not i32"),
        (lambda: rw.normal(-3, seed=0), "negative size"),
        (lambda: rw.dropout(np.arange(3), 0.5, seed=0), "takes floats"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(rw.ArgumentError, match=message):
        call()
