"""What a fused function takes and returns, when it is traced, and how it fails."""

import collections
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rockwise as rw


def counting(function, **options):
    """The fused function, and a list that grows with each trace."""
    traces = []
    return rw.fuse(lambda x, a: traces.append(None) or function(x, a), **options), traces


def test_scalars_neither_compile_nor_trace(random):
    (function, traces), x = counting(lambda x, a: (x * (a / 2 + 1) - abs(-a), a * 2)), random(5)
    for a in (0.5, -3.0, 1e10, np.float32(4)):
        result, doubled = function(x, a)
        assert_allclose(result, x * (a / 2 + 1) - abs(a), 1e-6, 1e-6)
        assert doubled == a * 2
    assert (len(traces), function.cache_info()) == (1, (3, 1))


def test_scalars_that_python_reads_trace_again_but_compile_nothing(random):
    (function, traces), x = counting(lambda x, n: x[:n] * math.sqrt(n)), random(20)
    for n in (4, 9, 4, 16):
        assert_array_equal(function(x, n), x[:n] * math.sqrt(n))
    assert (len(traces), function.cache_info().misses) == (3, 1)


def test_scalars_invert_and_round_as_python_does(random):
    def function(x, n, a):
        return x * ~n + round(a) + round(a, 1) + math.trunc(a)

    fused, x = rw.fuse(function), random(5)
    for n, a in ((3, 2.5), (-8, -1.54)):
        np.testing.assert_allclose(fused(x, n, a), function(x, n, a), rtol=1e-6, atol=1e-6)


def test_a_scalars_kind_decides_the_result():
    function, x = rw.fuse(lambda x, a: x * 2**a), np.arange(3, dtype=np.int32)
    for a, dtype in ((2, np.int32), (-1, np.float32), (2.0, np.float32), (True, np.int32)):
        assert_array_equal(function(x, a), (x * 2**a).astype(dtype), strict=True)


def test_static_arguments(random):
    (function, traces), x = counting(lambda x, a: x * a if a > 1 else -x, static=("a",)), random(5)
    assert_array_equal([function(x, 2), function(x, 1), function(x, 2), function(x, a=3)], [2 * x, -x, 2 * x, 3 * x])
    assert len(traces) == 3
    with pytest.raises(rw.ArgumentError, match="static names 'b'"):
        rw.fuse(lambda a: a, static=("b",))


def test_nested_arguments_results_and_fusions(random):
    pair = collections.namedtuple("pair", "first second")
    inner = rw.fuse(lambda x, *, by: x * by)

    @rw.fuse
    def outer(both, *rest, options, unused=None):
        return {"sum": inner(both.first, by=options["by"]) + both.second[0], "rest": pair(rest[0], [options["name"]])}

    a, b = random(5), random(5)
    with rw.simulate() as sim:
        result = outer(pair(a, [b]), a, options={"name": "n", "by": 2})
    assert_array_equal(result["sum"], 2 * a + b)
    assert_array_equal(result["rest"].first, a)
    assert result["rest"].second == ["n"] and len(sim.launches) == 1


def test_a_method(random):
    class Layer:
        scale = 2

        @rw.fuse
        def forward(self, x):
            return x * self.scale

    x = random(5)
    assert_array_equal(Layer().forward(x), 2 * x)
    assert len(Layer().forward.explain(x).kernels) == 1
    assert Layer().forward.cache_info().misses == 1


def test_numpy_scalars_as_operands(random):
    def function(x):
        two = np.float32(2)
        return two * x, two / x, two - x, two < x, x >= two, np.int32(1) << (x > 0).astype(np.int32)

    x = random(5) * 3
    for actual, expected in zip(rw.fuse(function)(x), function(x), strict=True):
        assert_array_equal(actual, expected, strict=True)


def test_threads(random):
    function = rw.fuse(lambda x, a: (x * a).max(0))

    def call(number):
        x = arrays[number]
        with rw.simulate(("gfx942", "sm_90a")[number % 2]):
            return function(x, number)

    arrays = [random(3 + number % 5, 4) for number in range(16)]
    with ThreadPoolExecutor(4) as pool:
        for number, result in enumerate(pool.map(call, range(16))):
            assert_array_equal(result, (arrays[number] * number).max(0))
    assert function.cache_info() == (14, 2)


def test_dtypes_compare_with_any_spelling_and_results_are_the_callers_kind():
    torch = pytest.importorskip("torch")

    @rw.fuse
    def function(x):
        for same, other in [(np.float32, np.float16), (np.dtype("f4"), np.dtype("i4")), (torch.float32, torch.int8)]:
            assert x.dtype == same == x.dtype and x.dtype != other != x.dtype
        assert x.dtype in ("f16", "float32") and np.finfo(x.dtype).bits == 32
        return x.astype(torch.bfloat16).astype(x.dtype)

    x = torch.tensor([1.001, 2.0])
    assert torch.equal(function(x), torch.tensor([1.0, 2.0]))
    assert type(function(x.numpy())) is np.ndarray


def test_one_array_passed_twice(random):
    x = random(4, 4)
    assert_array_equal(rw.subtract(x, x.T), x - x.T)
    update, before = rw.fuse(lambda a, b: a.copy_(a + b)), x.copy()
    for alias in (x, x.T):
        with pytest.raises(rw.ArgumentError, match="overlaps"):
            update(x, alias)
    assert_array_equal(x, before)
    half = x[:, :2]
    assert update(half, x[:, 2:]) is half
    assert_array_equal(half, before[:, :2] + before[:, 2:])


def test_updates_act_as_numpys(random):
    def function(a, b, c):
        old = a * 1
        a[...] = b
        b[:] = old
        c += c.T.astype(np.float64)
        c[:] *= 2
        total = alias = a + b
        total += c.astype(np.float64)
        return alias

    arrays = [random(40, 40) for _ in range(3)]
    copies = [array.copy() for array in arrays]
    assert_array_equal(rw.fuse(function)(*arrays), function(*copies), strict=True)
    assert_array_equal(arrays, copies)


def test_arrays_that_cannot_be_updated():
    function, frozen = rw.fuse(lambda x: x.copy_(1)), np.zeros(3)
    frozen.flags.writeable = False
    with pytest.raises(rw.ArgumentError, match="read-only"):
        function(frozen)
    with pytest.raises(rw.ArgumentError, match="share memory"):
        function(np.lib.stride_tricks.as_strided(np.zeros(1), (3,), (0,)))


CAPTURED = np.ones(3, np.float32)
ARGUMENT, UNSUPPORTED = rw.ArgumentError, rw.UnsupportedError
EAGER_MISTAKES = [
    (lambda x: rw.sum(x, axis=2), ARGUMENT, "axis 2 is out of range"),
    (lambda x: rw.sum(x, (1, -1)), ARGUMENT, "twice"),
    (lambda x: rw.sum(x, 0.5), ARGUMENT, "must be an integer"),
    (lambda x: rw.sum(x, dim=0), ARGUMENT, "dim"),
    (lambda x: rw.add(x, x.T), ARGUMENT, r"\(2, 3\) and \(3, 2\) do not broadcast"),
    (lambda x: rw.add(x, "one"), ARGUMENT, "expected an array or a number"),
    (lambda x: rw.astype(x, "f24"), ARGUMENT, "unknown dtype"),
    (lambda x: rw.bitwise_and(x, 1), ARGUMENT, "integers or bools"),
    (lambda x: rw.concat([x, x.T]), ARGUMENT, "cannot join"),
    (lambda x: rw.pad(x, -2), ARGUMENT, "crop more"),
    (lambda x: rw.reshape(x, (-1, -1)), ARGUMENT, "cannot reshape"),
    (lambda x: rw.reshape(x[:1, :1], (-2, -2)), ARGUMENT, "cannot reshape"),
    (lambda x: rw.layer_norm(x, x[:, 0]), ARGUMENT, "the weight has shape"),
    (lambda x: rw.arange(0, 5, 0), ARGUMENT, "step"),
    (lambda x: rw.repeat(x, [1, 2], 0), UNSUPPORTED, "one count"),
]
TRACED_MISTAKES = [
    (lambda x: x if x.sum() > 0 else -x, ARGUMENT, "cannot branch"),
    (lambda x: float(x[0, 0]), ARGUMENT, "no values"),
    (lambda x: x.cumsum(), UNSUPPORTED, "cumsum"),
    (lambda x: np.sort(x), UNSUPPORTED, "np.sort"),
    (lambda x: np.exp(x), UNSUPPORTED, "np.exp"),
    (lambda x: x + CAPTURED, UNSUPPORTED, "make it an argument"),
    (lambda x: x[2], ARGUMENT, "index 2 is out of range"),
    (lambda x: x[x > 0], UNSUPPORTED, "index"),
    (lambda x: x.transpose(0, 1), ARGUMENT, "swaps in PyTorch"),
    (lambda x: x.__setitem__(x > 0, 1), UNSUPPORTED, "one tensor, of integers"),
    (lambda x: x.sum() in {0, 1}, ARGUMENT, "cannot be a key"),
    (lambda x: getattr(x, "strides", None), UNSUPPORTED, "no 'strides'"),
    (lambda x: x.astype("i32").__iadd__(0.5), ARGUMENT, "does not fit"),
    (lambda x: x.sum(0).__iadd__(x), ARGUMENT, "does not fit"),
]


@pytest.mark.parametrize(
    ("function", "kind", "message", "wrap"),
    [(*x, rw.fuse) for x in EAGER_MISTAKES + TRACED_MISTAKES] + [(*x, lambda f: f) for x in EAGER_MISTAKES],
)
def test_errors_name_the_users_line(random, function, kind, message, wrap):
    with pytest.raises(kind, match=message) as caught:
        wrap(function)(random(2, 3))
    assert str(caught.value).startswith(f"{__file__}:{function.__code__.co_firstlineno}: ")
    assert str(caught.value).count(__file__) == 1


def test_a_branch_on_a_run_time_scalar_names_the_remedy(random):
    with pytest.raises(rw.ArgumentError, match=r"test_fusion_calls.py:\d+: .*static="):
        rw.fuse(lambda x, a: x if a > 0 else -x)(random(3), 1)


def test_a_tensor_cannot_outlive_its_call(random):
    leaked = []
    rw.fuse(leaked.append)(random(3))
    with pytest.raises(rw.ArgumentError, match="has ended"):
        rw.exp(leaked[0])
