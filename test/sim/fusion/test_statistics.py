"""Means, variances and norms of rows whose mean dwarfs their spread, against float64 and exact values."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rockwise as rw

SCHEDULES = {
    "general": ((12, 77), 1, lambda config: config.tile == (4, 32)),
    "in a wave": ((200, 1000), 1, lambda config: not config.is_looped and config.threads_along[1] <= 64),
    "in a block": ((12, 6000), 1, lambda config: not config.is_looped and config.threads_along[1] > 64),
    "peeled": ((12, 6001), 1, lambda config: config.held_trips == 1 and config.cluster == 1),
    "cluster": ((12, 20000), 1, lambda config: config.cluster > 1),
    "split": ((12, 140_004), 1, lambda config: config.is_split),
    "columns": ((132, 300), 0, lambda config: config.fast_axis == 0 and config.is_looped),
}


@rw.fuse
def statistics(x, axis):
    return *rw.var_mean(x, axis), rw.layer_norm(x, axis=axis)


def run(rows, schedule):
    """The variances, the means and the normalised rows."""
    _, axis, is_expected = SCHEDULES[schedule]
    with rw.simulate("sm_90a") as sim:
        variance, mean, normal = statistics(rows if axis else rows.T.copy(), axis)
    assert any(is_expected(launch.kernel.config) for launch in sim.launches)
    return variance, mean, normal if axis else normal.T


def values_of_all_sizes(count, dtype):
    limits, random = ml_dtypes.finfo(dtype), np.random.default_rng(0)
    exponents = np.linspace(limits.minexp - 3, limits.maxexp - 1, count).astype(int)
    values = np.ldexp(random.uniform(1, 1.9, count) * random.choice([-1, 1], count), exponents).astype(dtype)
    values[-2:] = limits.max, limits.min
    return values


@pytest.mark.parametrize(
    ("schedule", "dtype"),
    [
        *((name, np.float32) for name in SCHEDULES),
        ("in a wave", np.float64),
        ("in a block", np.float16),
        ("cluster", ml_dtypes.bfloat16),
    ],
)
def test_equal_values_have_their_own_mean_and_no_variance(schedule, dtype):
    count, length = SCHEDULES[schedule][0]
    values = values_of_all_sizes(count, dtype)
    variance, mean, normal = run(np.repeat(values[:, None], length, 1), schedule)
    assert_array_equal(mean, values)
    assert not variance.any()
    assert not normal.any()


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_large_means_and_values_that_are_not_finite(schedule):
    shape = SCHEDULES[schedule][0]
    rows = np.random.default_rng(0).normal(size=shape)
    rows[:5] = rows[:5] * [[1], [1], [1e13], [1e-9], [1e31]] + [[1e3], [-1e4], [1e17], [1e-5], [3e38]]
    rows[5, 1], rows[6, -1], rows[7, 40], rows[8, :2] = np.inf, -np.inf, np.nan, (np.inf, -np.inf)
    rows[9] = np.where(np.arange(shape[1]) < shape[1] // 4, -3e38, 3e38)  # Their differences overflow.
    rows = rows.astype(np.float32)
    variance, mean, normal = run(rows, schedule)
    with np.errstate(all="ignore"):
        wide = rows.astype(np.float64)
        means, variances = wide.mean(1), wide.var(1)
        assert_allclose(
            variance, variances.astype(np.float32), rtol=1e-3
        )  # PyTorch's f32 layer norm is off by 6e-4 here.
        expected = (wide - means[:, None]) / np.sqrt(variances[:, None] + 1e-5)
    assert_allclose(mean[:10], means[:10], rtol=3e-7)
    assert_allclose(mean[10:], means[10:], rtol=0, atol=1e-7)
    assert_allclose(normal[:4], expected[:4], rtol=0, atol=3e-3)  # The mean's own rounding step is 1e-3 of the spread.
    assert np.isnan(normal[5:9]).all()


@pytest.mark.parametrize("dtype", [np.float16, pytest.param(ml_dtypes.bfloat16, marks=pytest.mark.long)])
def test_one_value_of_16_bits_that_is_a_rounding_step_off(dtype):
    rows = np.full(SCHEDULES["in a block"][0], 30_000, dtype)
    rows[1::2] *= dtype(-0.7)
    rows[:, 17] = np.nextafter(rows[:, 17], dtype(0))
    rows[10, 3], rows[11, 5] = np.inf, np.nan
    with rw.simulate("sm_90a"):
        variance = rw.fuse(lambda x: rw.var(x.astype("f32"), 1))(rows)
    assert_allclose(variance[:10], rows[:10].astype(np.float64).var(1), rtol=2e-3)
    assert np.isnan(variance[10:]).all()


def test_a_spread_of_one_rounding_step():
    rows = (2.0**24 + 2 * np.random.default_rng(0).integers(0, 2, SCHEDULES["in a wave"][0])).astype(np.float32)
    assert_allclose(run(rows, "in a wave")[0], rows.astype(np.float64).var(1), rtol=1e-6)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_variance_that_fits_though_the_sum_of_squares_does_not(schedule):
    shape = SCHEDULES[schedule][0]
    rows = np.random.default_rng(0).normal(size=shape)
    rows[:3] *= [[1e19], [1e18], [1e-15]]
    rows[3] = np.resize([1.8e19, -1.8e19], shape[1])
    rows[4, :2] = np.array([1e19, -1e19]) * shape[1] ** 0.5  # Even their squares overflow.
    rows[5, -1] = 1e19 * shape[1] ** 0.5
    rows[6] = rows[6] * 1e19 + 1e22
    rows = rows.astype(np.float32)
    assert_allclose(run(rows, schedule)[0], rows.astype(np.float64).var(1), rtol=2e-5)


def test_a_correction_keeps_a_large_variance_finite():
    x = np.float32([1e19, -1e19] * 8)
    assert_allclose([rw.var(x), rw.var(x, correction=1)], [1e38, 1e38 * 16 / 15], rtol=1e-6)


def test_a_variance_that_just_overflows_is_infinite():
    with rw.simulate("sm_90a"):
        assert (rw.var(np.tile(np.float32([2e19, -2e19]), (2, 32)), 1) == np.inf).all()
