"""Shapes that change from call to call, and the plans that serve them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rockwise as rw
from support.random_graphs import numpy_pad, planning_for

HIT, ANY = True, False


def check_call(function, arguments, expected, must_hit):
    misses = function.cache_info().misses
    assert_allclose(function(*arguments), expected, atol=1e-4, strict=True)
    assert not must_hit or function.cache_info().misses == misses, [getattr(x, "shape", x) for x in arguments]


def test_hits_of_a_reshape_to_another_shape(random):
    function = rw.fuse(lambda x, y: rw.reshape(x, y.shape) + y)
    calls = [((3, 4), (3, 4), ANY), ((3, 4), (4, 3), ANY), ((2, 6), (4, 3), HIT), ((2, 8), (4, 4), HIT)]
    for source, target, must_hit in [*calls, ((3, 8), (4, 6), HIT)]:
        x, y = random(*source), random(*target)
        check_call(function, (x, y), x.reshape(target) + y, must_hit)


def test_hits_of_a_reshape_and_a_sum(random):
    function = rw.fuse(lambda x, bias, sizes: rw.sum(rw.reshape(x + bias, sizes), -1))
    for source, target, must_hit in [
        ((8, 12, 7, 9), (8, 12, 7, 9), ANY),
        ((8, 12, 7, 5), (8, 12, 7, 5), HIT),
        ((8, 12, 7, 9), (8, 3, 4, 63), ANY),
        ((8, 12, 7, 9), (8, 3, 28, 9), ANY),
        ((8, 12, 7, 5), (8, 3, 28, 5), HIT),
        ((8, 15, 7, 9), (8, 3, 35, 9), HIT),
        ((8, 15, 7, 9), (8, 3, -1, 9), HIT),
        ((8, 0, 7, 9), (7, 8, 0, 9), ANY),
        ((8, 0, 7, 9), (7, 8, 0, 0), ANY),
        ((8, 0, 7, 9), (47, 0, 13, 0), ANY),
    ]:
        x, bias = random(*source), random(*source)
        check_call(function, (x, bias, target), (x + bias).reshape(target).sum(-1), must_hit)


def test_hits_of_a_pad_and_a_sum(random):
    function = rw.fuse(lambda x, left, right: rw.sum(rw.pad(x, ((0, 0), (left, right))), -1))
    calls = [(5, 0, 0, ANY), (5, 2, 1, HIT), (5, -1, 1, HIT), (5, -5, 2, HIT), (5, 2, -5, HIT), (1, 1, 1, HIT)]
    calls += [(0, 1, 1, ANY), (5, -3, -2, ANY), (5, 0, -4, ANY), (0, 0, 0, ANY), (0, -1, 1, ANY)]
    for width, left, right, must_hit in calls:
        x = random(3, width)
        check_call(function, (x, left, right), numpy_pad(x, ((0, 0), (left, right)), 0).sum(-1), must_hit)


@pytest.mark.parametrize(
    ("function", "good", "bad", "message"),
    [
        (lambda xp, x: xp.reshape(x, (5, 4)), (2, 10), (4, 3), r"cannot reshape \(4, 3\).*\(5, 4\)"),
        (lambda xp, x: xp.squeeze(x, 0), (1, 20), (4, 3), "cannot squeeze axis 0"),
        (lambda xp, x: xp.broadcast_to(x, (5, 4)), (1, 4), (2, 4), "only an axis of length 1 expands"),
    ],
)
def test_a_bad_shape_leaves_the_function_usable(random, function, good, bad, message):
    fused, x = rw.fuse(lambda x: function(rw, x)), random(*good)
    for _ in range(2):
        with pytest.raises(rw.ArgumentError, match=message):
            fused(random(*bad))
        assert_array_equal(fused(x), function(np, x), strict=True)


def test_an_empty_result_launches_nothing(random):
    def function(x):
        return x.reshape(4096, 32, 3, 128).transpose(1, 2, 0, 3)[:, :1].reshape(32, 4096, 128)[..., :0]

    with rw.simulate() as sim:
        assert rw.fuse(function)(np.empty((4096, 12288), np.float16)).shape == (32, 4096, 0)
        assert rw.softmax(random(0, 5)).shape == (0, 5)
    assert not sim.launches


@pytest.mark.parametrize("mode", ["general", "odd"])
def test_chains_of_views(mode):
    def function(xp, x, v):
        return [
            x.reshape(3, 1, 4).reshape(12, 1),
            x.reshape(1, 2, 1, 3, 2).reshape(3, 4),
            xp.pad(x.reshape(12, 1), 1),
            xp.broadcast_to(v[:2][:1], (3, 4)),
            xp.concat([v, v[:0], x[0]]),
            x.sum(1).reshape(4) + 1,
            x.T.reshape(-1)[1:9].reshape(2, 4).T.reshape(-1)[::3],
        ]

    arrays = np.arange(12, dtype=np.float32).reshape(4, 3), np.arange(20, 25, dtype=np.float32)
    with planning_for(mode):
        results = rw.fuse(lambda *arrays: function(rw, *arrays))(*arrays)
    for actual, expected in zip(results, function(np, *arrays), strict=True):
        assert_array_equal(actual, expected, strict=True)


@pytest.mark.long
def test_a_long_concatenation_takes_a_few_small_kernels(random):
    parts = [random(2, number % 4, dtype=np.float16) for number in range(150)]
    with rw.simulate() as sim:
        assert_array_equal(rw.concat(parts, 1), np.concat(parts, 1), strict=True)
    assert len({launch.kernel for launch in sim.launches}) < 8
    assert max(launch.kernel.asm.count(".param .") for launch in sim.launches) * 8 <= 4096


def test_a_long_chain_of_reductions(random):
    def function(x):
        first = x
        for step in range(9):
            x = x.T - x.max(step % 3 // 2) / 2 + first
        return x

    x = random(7, 7)
    assert_allclose(rw.fuse(function)(x), function(x.astype(float)), atol=1e-5)


def test_group_norm(random):
    @rw.fuse
    def group_norm(x, groups):
        grouped = x.reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])
        variance, mean = rw.var_mean(grouped, (2, 3, 4), keepdims=True)
        return ((grouped - mean) * rw.rsqrt(variance + 1e-5)).reshape(x.shape)

    x = random(1, 128, 28, 28)
    grouped = x.astype(float).reshape(4, -1)
    expected = (grouped - grouped.mean(1, keepdims=True)) / np.sqrt(grouped.var(1, keepdims=True) + 1e-5)
    assert_allclose(group_norm(x, 4), expected.reshape(x.shape), atol=1e-5)
    plan = group_norm.explain(np.empty((256, 128, 28, 28), np.float32), 4)
    assert (len(plan.kernels), plan.workspace_bytes) == (1, 0)


@pytest.mark.parametrize(
    ("kind", "shape"), [("batch", (4, 3, 5, 5)), ("batch", (8, 6, 20, 20)), ("instance", (4, 3, 5, 5))]
)
def test_norms_that_update_running_statistics(random, kind, shape):
    torch = pytest.importorskip("torch")

    @rw.fuse
    def norm(x, running_mean, running_variance, momentum):
        variance, mean = rw.var_mean(x, (0, 2, 3) if kind == "batch" else (2, 3), keepdims=True)
        count = x.size // mean.size
        running_mean += momentum * (mean.mean(0).flatten() - running_mean)
        running_variance += momentum * (variance.mean(0).flatten() * count / (count - 1) - running_variance)
        return (x - mean) * rw.rsqrt(variance + 1e-5)

    x, statistics = random(*shape) + 3, random(shape[1], 2) ** 2
    wide_x, *wide = (torch.from_numpy(each.astype(float)) for each in (x, *statistics.T))
    for _ in range(2):
        expected = getattr(torch.nn.functional, f"{kind}_norm")(wide_x, *wide, None, None, True, 0.25)
        assert_allclose(norm(x, *statistics.T, 0.25), expected, atol=1e-5)
        assert_allclose(statistics.T, torch.stack(wide), 1e-5)
