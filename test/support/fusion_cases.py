"""Inputs that are known to break GPU kernels. Each takes `run`, which calls a function with NumPy arrays somewhere."""

import ml_dtypes
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import rockwise as rw


def f32(*values):
    return np.array(values, np.float32)


def more_rows_than_a_16_bit_grid_axis(run):
    x = np.random.default_rng(0).standard_normal((65536, 3), np.float32)
    assert_allclose(run(rw.softmax, x), np.exp(x.astype(float)) / np.exp(x.astype(float)).sum(1, keepdims=True), 1e-5)


def f16_overflow(run):
    assert run(rw.rms_norm, np.array([300, -300, 300, -300], np.float16)).tolist() == [1, -1, 1, -1]
    assert run(rw.sum, np.ones(4096, np.float16)) == 4096


def variance_with_a_large_mean(run):
    assert run(rw.var, f32(10000, 10001, 10002, 10003)) == 1.25
    assert_allclose(run(rw.var, np.tile(f32(10000, 10001, 10002, 10003), 25001)), 1.25, 1e-5)


def wrong_identity(run):
    assert run(rw.max, -np.arange(1, 66, dtype=np.float32)) == -1
    assert_allclose(run(rw.softmax, f32(-1000, -1001, -1002)), [0.665241, 0.244728, 0.090031], atol=1e-6)


def nan_and_ties(run):
    assert np.isnan(run(rw.max, f32(np.nan, 6, 8)))
    assert run(rw.argmax, f32(np.nan, 6, 8)) == 0
    assert run(rw.argmax, f32(3, 7, 7)) == 1
    x = np.full((3, 50001), -np.inf, np.float32)
    x[1, [20000, 20001, 40000]], x[2, [7, 30000, 50000]] = 7, (np.inf, np.nan, np.nan)
    peaks, places = run(rw.fuse(lambda x: (x.max(1), x.argmax(1))), x)
    assert_array_equal([peaks, places], [[-np.inf, 7, np.nan], [0, 20000, 30000]])


def minus_infinity_less_itself(run):
    assert run(rw.softmax, f32(-np.inf, 0, 0)).tolist() == [0, 0.5, 0.5]
    assert np.isnan(run(rw.softmax, f32(-np.inf, -np.inf))).all()
    for length in (40000, 300001):
        x = np.full(length, -np.inf, np.float32)
        x[-1] = 0
        assert_array_equal(run(rw.softmax, x), x == 0)


def empty_axes(run):
    x = np.empty((3, 0, 2), np.float32)
    assert run(lambda x: rw.sum(x, 1), x).tolist() == [[0, 0]] * 3
    with np.testing.assert_raises_regex(rw.ArgumentError, "empty"):
        run(lambda x: rw.max(x, 1), x)


def axes_of_size_1_from_a_reshape(run):
    function = rw.fuse(lambda x: x.reshape(1, 2, 2, 1, 3, 3).sum((0, 2, 3, 4)))
    assert run(function, np.arange(36, dtype=np.float32)).tolist() == [[45, 51, 57], [153, 159, 165]]


def stride_0_after_a_dense_array(run):
    function = rw.fuse(lambda x: x.sum(0))
    assert run(function, np.arange(6, dtype=np.float32).reshape(2, 3)).tolist() == [3, 5, 7]
    assert run(function, np.broadcast_to(f32(1), (2, 3))).tolist() == [2, 2, 2]


def an_update_races_with_its_readers(run):
    @rw.fuse
    def function(a, c):
        bumped = c + 1
        c.copy_(bumped)
        return a + a * bumped, c

    a = np.random.default_rng(0).integers(-99, 99, (100, 300)).astype(np.float32)
    result, c = run(function, a, np.ones((), np.float32))
    assert_array_equal(result, 3 * a)
    assert c == 2


def an_update_runs_once(run):
    assert run(rw.fuse(lambda x: x.copy_(x * 2)), f32(1, 2)).tolist() == [2, 4]


def fp8_flavours(run):
    codes = np.arange(256, dtype=np.uint8)
    flavours = [getattr(ml_dtypes, f"float8_{name}") for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")]
    results = run(rw.fuse(lambda *arrays: [x.astype("f32") for x in arrays]), *map(codes.view, flavours))
    for flavour, result in zip(flavours, results, strict=True):
        assert_array_equal(result, codes.view(flavour).astype(np.float32))
    assert_array_equal(
        [x[[0x38, 0x7E, 0x7F, 0x80]] for x in results[:2]], [[1, 448, np.nan, 0], [0.5, 224, 240, np.nan]]
    )
    assert np.signbit(results[0][0x80])


def pairs_of_16_bit_floats(run):
    """A rounded product may not be fused with a sum. Comparisons meet NaN in either half of a pair."""

    def function(module, a, b):
        tests = a < b, a >= b, a != b, ~(a <= b), (a == b) | (a != a), (a > b) & (b > -b)
        bounded = module.maximum((a + b).astype(a.dtype), 0), module.minimum(a, b), module.where(a > 0, b, 0)
        return (a * b).astype(a.dtype) + a, -a - b, *bounded, *(module.where(test, a, b) for test in tests)

    random = np.random.default_rng(0)
    values = [0.0, -0.0, np.inf, -np.inf, np.nan, 6e-8, 1e-40, 6e4, *random.standard_normal(24)]
    for dtype in (np.float16, ml_dtypes.bfloat16):
        a, b = random.choice(values, (2, 160, 128)).astype(dtype)
        results = run(rw.fuse(lambda a, b: function(rw, a, b)), a, b)
        with np.errstate(all="ignore"):
            for result, expected in zip(results, function(np, a, b), strict=True):
                assert_array_equal(result.astype(np.float32), expected.astype(np.float32))


def rows_that_start_between_vectors(run):
    @rw.fuse
    def function(x, weight):
        return x.sum(1), x.argmax(1), x - x.max(1, keepdims=True) + weight

    for shape in [(21, 801), (3, 70003)]:
        x = np.random.default_rng(0).integers(-2, 3, shape).astype(np.float16)
        x[::2, 0], x[1::2, -1] = 3, 3
        expected = x.sum(1, "f4"), x.argmax(1), x - 3 + x[0] * 2
        for result, exact in zip(run(function, x, x[0] * 2), expected, strict=True):
            assert_array_equal(result, exact)


def long_rows_with_one_value_for_each(run):
    function = rw.fuse(lambda x, labels, scale: rw.where(rw.arange(x.shape[1]) == labels, scale, x * scale))
    random = np.random.default_rng(0)
    x, scale = (random.integers(-9, 9, shape).astype(np.float16) for shape in [(9, 120003), (9, 1)])
    labels = np.c_[[0, 1, 7, 8, 4095, 4096, 119999, 120001, 120002]]
    assert_array_equal(run(function, x, labels, scale), np.where(np.arange(120003) == labels, scale, x * scale))


def elements_beside_their_sums(run):
    """As a bias's gradient is. One pass gives both, in place too."""

    @rw.fuse
    def function(x, mask, axis):
        x *= mask
        return x, x.sum(0 if axis == "columns" else 1)

    random = np.random.default_rng(0)
    for shape, axis in [((1100, 72), "columns"), ((3, 40001), "rows")]:
        x, mask = (random.integers(-3, 4, shape).astype(np.float32) for _ in range(2))
        product, sums = run(lambda *arrays, axis=axis: function(*arrays, axis), x.copy(), mask)
        assert_array_equal(product, x * mask)
        assert_array_equal(sums, (x * mask).sum(0 if axis == "columns" else 1))


def every_byte_shifted_and_widened(run):
    function = rw.fuse(lambda x, amount: ((x >> amount).astype("f32"), x.astype("bf16") * 3, x.astype("f16")))
    for dtype in (np.uint8, np.int8):
        x = np.random.default_rng(0).permutation(1 << 15).astype(dtype)
        for amount in (0, 3, 7, 9, 100):
            shifted, tripled, halves = run(lambda x, amount=amount: function(x, amount), x)
            assert_array_equal(shifted, x.astype(np.int64) >> min(amount, 63))
        assert_array_equal(tripled, (3.0 * x).astype(ml_dtypes.bfloat16))
        assert_array_equal(halves, x)


CASES = [
    elements_beside_their_sums,
    every_byte_shifted_and_widened,
    long_rows_with_one_value_for_each,
    pairs_of_16_bit_floats,
    rows_that_start_between_vectors,
    more_rows_than_a_16_bit_grid_axis,
    f16_overflow,
    variance_with_a_large_mean,
    wrong_identity,
    nan_and_ties,
    minus_infinity_less_itself,
    empty_axes,
    axes_of_size_1_from_a_reshape,
    stride_0_after_a_dense_array,
    an_update_races_with_its_readers,
    an_update_runs_once,
    fp8_flavours,
]
