"""Each tensor function against NumPy or PyTorch. Many share one fusion, since it is compiling that takes the time."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import rockwise as rw

torch = pytest.importorskip("torch")
F = torch.nn.functional

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
INTEGERS = [np.uint8, np.int8, np.int32, np.int64]
SPECIAL = [0.0, -0.0, 1, -1, 0.5, -2.5, 1.5, 3, -7, 0.1, 40, -40, np.inf, -np.inf, np.nan]


def assert_same(actual, expected, label=""):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), label
    np.testing.assert_array_equal(*(x if x.dtype.kind in "biu" else x.astype(float) for x in (actual, expected)), label)


def assert_near(actual, expected, dtype, label="", floor=0.0):
    """`expected` is in float64."""
    assert (actual.dtype, actual.shape) == (dtype, np.shape(expected)), label
    facts = ml_dtypes.finfo(dtype)
    tolerance = float(facts.eps) * (1 if facts.bits < 32 else 16)
    expected = np.asarray(expected).astype(dtype).astype(float)
    np.testing.assert_allclose(actual.astype(float), expected, tolerance, floor + float(facts.tiny), err_msg=label)


def fused(cases, *arrays):
    """Each case is a function of an array library and the arrays. Gives what rockwise makes of each."""
    return rw.fuse(lambda *tensors: [case(rw, *tensors) for case in cases])(*arrays)


def check_like_numpy(sources, **arrays):
    cases = [eval(f"lambda xp, {', '.join(arrays)}: {source}") for source in sources]
    for source, case, actual in zip(sources, cases, fused(cases, *arrays.values()), strict=True):
        assert_same(actual, np.asarray(case(np, *arrays.values())), source)


def pairs_of(values, dtype):
    return (np.array(column).astype(dtype) for column in zip(*itertools.product(values, repeat=2), strict=True))


@pytest.mark.parametrize(
    ("dtype", "arch"),
    [(np.float32, "gfx942"), (np.float64, "sm_90a"), (np.float16, "sm_90a"), (BF16, "gfx942"), (E5M2, "sm_90a")],
)
def test_pointwise_floats(dtype, arch):
    a, b = pairs_of(SPECIAL, dtype)
    unary = "abs negative exp exp2 expm1 log log2 log1p sqrt rsqrt sin cos tanh erf sigmoid relu floor ceil round trunc"
    binary = "add subtract multiply divide maximum minimum pow"
    cases = {name: lambda xp, a, b, name=name: getattr(xp, name)(a) for name in unary.split()}
    cases |= {name: lambda xp, a, b, name=name: getattr(xp, name)(a, b) for name in binary.split()}
    cases |= {
        "clip": lambda xp, a, b: xp.clip(a, -1, 2) + xp.clip(a, max=b),
        "where": lambda xp, a, b: xp.where(a < b, a, 3),
        "numbers": lambda xp, a, b: (2 - a) * 3 * (1 / b),
        "powers": lambda xp, a, b: 2**a * b**2 * a**3,
    }
    wide = [torch.from_numpy(x.astype(float)) for x in (a, b)]
    with rw.simulate(arch):
        for name, actual in zip(cases, fused(cases.values(), a, b), strict=True):
            assert_near(actual, cases[name](torch, *wide).numpy(), dtype, name)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_activations(dtype):
    x = np.linspace(-30, 30, 241, dtype=dtype)
    results = rw.fuse(lambda x: [rw.silu(x), rw.gelu(x), rw.gelu(x, approximate=True)])(x)
    wide = torch.from_numpy(x.astype(float))
    for actual, expected in zip(results, [F.silu(wide), F.gelu(wide), F.gelu(wide, approximate="tanh")], strict=True):
        assert_near(actual, expected.numpy(), dtype, floor=8 * np.finfo(dtype).eps)


COMPARISONS = ["a < b", "a <= b", "a > b", "a >= b", "a == b", "a != b", "xp.logical_not(a)"]
COMPARISONS += [f"xp.logical_{name}(a, b)" for name in ("and", "or", "xor")]


@pytest.mark.parametrize(("dtype", "arch"), [(np.float32, "gfx942"), (np.float32, "sm_90a"), (np.float64, "sm_90a")])
def test_float_comparisons_and_flooring(dtype, arch):
    a, b = pairs_of([*SPECIAL, 1e6 + 1, 1e-3], dtype)
    sources = [*COMPARISONS, "xp.isnan(a)", "xp.isinf(a)", "a == 0.1", "a // b", "a % b", "a % 2", "a // 2", "-7 // b"]
    with rw.simulate(arch):
        check_like_numpy(sources, a=a, b=b)


@pytest.mark.parametrize(("dtype", "arch"), list(zip(INTEGERS, itertools.cycle(["gfx942", "sm_90a"]))))
def test_pointwise_integers(dtype, arch):
    limits = np.iinfo(dtype)
    a, b = pairs_of([0, 1, -1, 2, -2, 3, 7, -7, 8, 31, 32, 64, 100, limits.min, limits.max], dtype)
    sources = [f"a {operator} b" for operator in ("+", "-", "*", "//", "%", "&", "|", "^", "<<", ">>")]
    sources += ["-a", "~a", "abs(a)", "a ** (b & 3)", "a**2", "a // 3", "100 % b", "xp.floor(a)", "xp.round(a)"]
    sources += ["xp.maximum(a, b)", "xp.minimum(a, 5)", "xp.clip(a, -1000, 1000)", "xp.where(a, b, 9)"]
    with rw.simulate(arch):
        check_like_numpy([*sources, *COMPARISONS, "a < 1000", "a == -1", "a > 2.5"], a=a, b=b)


def test_pointwise_bools():
    a, b = pairs_of([False, True], np.bool_)
    sources = ["a + b", "a * b", "a & b", "a | b", "a ^ b", "~a", "abs(a)", "a & True", "a + 1", "a == True"]
    check_like_numpy([*sources, *COMPARISONS, "xp.maximum(a, b)", "xp.minimum(a, b)", "xp.where(a, b, ~b)"], a=a, b=b)


def test_numbers_wrap_only_where_the_result_would():
    x = np.array([0, 1, 200], np.uint8)
    assert rw.add(x, -1).tolist() == [255, 0, 199]
    assert rw.bitwise_and(x.view(np.int8), 0xF0).tolist() == [0, 0, -64]
    for function in (rw.remainder, rw.floor_divide, rw.maximum, rw.bitwise_right_shift):
        with pytest.raises(rw.ArgumentError, match="256 does not fit u8"):
            function(x, 256)
    rw.remainder(x, 3)
    with pytest.raises(rw.ArgumentError, match="256 does not fit u8"):
        rw.remainder(x, 256)
    with pytest.raises(rw.ArgumentError, match="nan does not fit i32"):
        rw.full(3, np.nan, "i32")


def test_promotion_is_pytorchs():
    names = ["bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
    tensors = [torch.ones(shape, dtype=getattr(torch, name)) for name in names for shape in ((2,), ())]

    def results(xp, operands):
        for a, b in itertools.product(operands, [*operands, True, 2, 2.5]):
            yield from (a + b, b * a, a / b, a == b, xp.where(a > 0, a, b))
        for a in operands:
            yield from (xp.sum(a), xp.prod(a), xp.max(a), xp.exp(a), xp.sigmoid(a), xp.argmax(a * 1))

    traced = rw.fuse(lambda operands: [result.dtype for result in results(rw, operands)])(tensors)
    assert traced == [result.dtype for result in results(torch, tensors)]


def test_casts():
    x = np.array([0, 1, 1.5, 2.5, 100.75, 127, 0.1, 1 + 2**-8 + 2**-20, 1 + 2**-11 + 2**-40])
    kinds = [np.bool_, *INTEGERS, np.float16, BF16, E4M3, E5M2, np.float32, np.float64]
    arrays = [x.astype(kind) for kind in kinds]
    results = rw.fuse(lambda arrays: [[array.astype(kind) for kind in kinds] for array in arrays])(arrays)
    for array, row in zip(arrays, results, strict=True):
        for kind, actual in zip(kinds, row, strict=True):
            if kind is not np.int8 or array.astype(float).max() < 128:
                assert_same(actual, array.astype(float).astype(kind), f"{array.dtype} to {kind}")


def test_python_types_name_dtypes(random):
    check_like_numpy(["x.astype(bool)", "x.astype(int)", "x.astype(float)", "(x > 0).astype(x.dtype)"], x=random(9) * 9)


@pytest.mark.parametrize(("dtype", "large"), [(np.float16, 2048), (BF16, 256)])
def test_only_a_written_cast_rounds(dtype, large):
    def function(x):
        return x + 1 - x, (x + 1).astype(x.dtype) - x, x + 1, (x + 1).sum(0) - (x + 1).sum(1) + (x + 1 - x).sum()

    kept, cast, stored, across_a_cut = rw.fuse(function)(np.full((3, 3), large, dtype))
    for actual, value in ((kept, 1), (cast, 0), (stored, large), (across_a_cut, 9)):
        assert_same(actual, np.full(actual.shape, value, dtype))


def test_bitcast(random):
    x = random(3, 4)
    kinds = [np.int32, np.uint8, np.int8, np.int64]
    results = rw.fuse(lambda x: [rw.bitcast(x, kind) for kind in kinds])(x)
    for kind, actual in zip(kinds, results, strict=True):
        assert_same(actual, x.view(kind))
    for back in rw.fuse(lambda arrays: [rw.bitcast(array, "f32") for array in arrays])(results):
        assert_same(back, x)
    assert_same(rw.bitcast(x.astype(BF16), "f16"), x.astype(BF16).view(np.float16))


def test_moving_narrow_floats_keeps_their_bits():
    """Even those of a NaN, since the array may hold packed data."""
    codes = np.arange(2**16).astype(np.int16).reshape(-1, 2)

    @rw.fuse
    def function(x, codes):
        return rw.flip(x, 0), rw.bitcast(x, f"i{x.dtype.bits}"), rw.bitcast(codes, x.dtype)

    for dtype in (np.float16, BF16, E5M2, ml_dtypes.float8_e8m0fnu):
        flipped, *same = (result.view(np.int16) for result in function(codes.view(dtype), codes))
        np.testing.assert_array_equal([flipped[::-1], *same], [codes] * 3)


def test_nothing_rounds_to_e8m0():
    with pytest.raises(rw.UnsupportedError, match="e8m0"):
        rw.astype(np.ones(2, np.float32), "e8m0")
    with pytest.raises(rw.UnsupportedError, match="e8m0"):
        rw.sum(np.ones(2, ml_dtypes.float8_e8m0fnu))


@pytest.mark.parametrize("dtype", [np.bool_, *INTEGERS])
def test_integer_reductions(dtype):
    x = np.random.default_rng(0).integers(-(2**62), 2**62, (5, 3, 7)).astype(dtype)
    x[0], x[1, :, :4] = 0, 0
    sources = [f"xp.{name}(x, -1)" for name in ("max", "min", "argmax", "argmin", "any", "all")]
    sources += ["x.sum(-1).astype('int64')", "x.prod(-1).astype('int64')", "xp.sum(x, 2, dtype=x.dtype)"]
    check_like_numpy(sources, x=x)


@pytest.mark.parametrize(
    ("dtype", "axis", "keepdims"),
    [(np.float32, (0, 2), True), (np.float64, None, False), (np.float16, 1, False), (BF16, -1, True), (E4M3, 0, False)],
)
def test_float_reductions(random, dtype, axis, keepdims):
    x, options = (1 + random(5, 6, 7, dtype=float) / 4).astype(dtype), {"axis": axis, "keepdims": keepdims}
    cases = {x: lambda xp, a, x=x: getattr(xp, x)(a, **options) for x in ("sum", "prod", "max", "min", "mean", "var")}
    cases |= {x: lambda xp, a, x=x: xp.var(a, **{x: 1}, **options) for x in ("correction", "ddof")}
    results = rw.fuse(
        lambda x: ([f(rw, x) for f in cases.values()], rw.var_mean(x, **options), rw.logsumexp(x, **options))
    )
    plain, (variance, mean), logsumexp = results(x)
    wide = x.astype(float)
    for name, actual in [*zip(cases, plain, strict=True), ("var", variance), ("mean", mean)]:
        assert_near(actual, cases[name](np, wide), dtype, name)
    assert_near(logsumexp, np.log(np.exp(wide).sum(**options)), dtype)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_reductions_of_no_axes_and_no_elements(random):
    names = ["sum", "prod", "max", "min", "any", "all", "mean", "var"]
    sources = [f"xp.{name}(one)" for name in [*names, "argmax"]] + [f"xp.{name}(x, ())" for name in names]
    sources += [f"xp.{name}(none, 1)" for name in names if name not in ("max", "min")]
    sources += ["xp.max(none, 0)", "xp.var(x[:1], 0, correction=1)", "xp.argmax(x, keepdims=True)"]
    check_like_numpy(sources, one=np.array(2.5, np.float32), x=random(2, 3), none=random(2, 0))


def test_statistics_of_integers_are_f32():
    x = np.array([[100, 120, 127], [-128, 0, 5]], np.int8)
    for actual, expected in zip(rw.var_mean(x, 1), (x.var(1), x.mean(1)), strict=True):
        assert_near(actual, expected, np.float32)


def test_logsumexp_at_the_extremes():
    x = np.array([[-np.inf, -np.inf], [np.inf, 0], [np.nan, 0], [np.inf, np.nan], [1e30, 1e30], [-1e3, -np.inf]], "f4")
    assert_near(rw.logsumexp(x, 1), np.logaddexp.reduce(x.astype(float), 1), np.float32)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, BF16])
def test_normalizations(random, dtype):
    arrays = [random(*shape, dtype=dtype) for shape in ((4, 5, 6), (6,), (6,), (5, 6))]

    def ours(x, w, b, plane):
        norms = rw.layer_norm(x, w, b), rw.layer_norm(x, bias=plane, axis=(1, 2), eps=0.5), rw.rms_norm(x, weight=w)
        return *norms, rw.softmax(x), rw.log_softmax(x, axis=1)

    x, w, b, plane = (torch.from_numpy(array.astype(float)) for array in arrays)
    norms = F.layer_norm(x, [6], w, b), F.layer_norm(x, [5, 6], None, plane, 0.5), F.rms_norm(x, [6], w, 1e-5)
    for actual, expected in zip(rw.fuse(ours)(*arrays), [*norms, x.softmax(-1), x.log_softmax(1)], strict=True):
        assert_near(actual, expected.numpy(), dtype, floor=1e-14 if dtype is np.float64 else 1e-6)


def test_shape_functions(random):
    sources = """
        xp.reshape(x, (4, -1)); x.reshape(24); x.reshape(6, 4).T; x.flatten(); x.mT; x.swapaxes(0, -1)
        xp.permute_dims(x, axes=(2, 0, 1)); x.transpose(1, 0, 2); x.transpose()
        xp.squeeze(x[:1, :, None]); xp.squeeze(x[:1], axis=0); xp.expand_dims(x, axis=(0, -1))
        xp.broadcast_to(x[0, 0], shape=(6, 4)); xp.repeat(x[0], repeats=2); x[0].repeat(2, axis=0); x.repeat(0, 1)
        xp.tile(x[0], reps=2); xp.tile(x[0, 0], (2, 1, 3)); xp.flip(x); xp.flip(x, axis=-2); xp.ascontiguousarray(x.T)
        xp.concat([x[0], x[1]], axis=None); xp.concat((x[1], x[0]), axis=-1); xp.stack(list(x), axis=-1)
        xp.pad(x[0, :2, :2], 1); xp.pad(x[0, :1, :1], (1, 2)); xp.pad(x[0], ((1, 0), (0, 2)))
        x[..., ::-1]; x[-1, None, 5:-9:-2]; x[1, 2, 3]; x[:, 9:]
    """
    check_like_numpy(sources.strip().replace("\n", ";").split(";"), x=random(2, 3, 4))


def test_creation():
    sources = """
        xp.arange(6); xp.arange(stop=6); xp.arange(9, -9, -3); xp.arange(start=2, stop=8, dtype=np.int8)
        xp.arange(2**40, 2**40 + 6); xp.arange(3, 1)
        xp.arange(0.5, 2, 0.25, np.float32); xp.arange(0, 3, step=0.5, dtype=np.float64)
        xp.eye(2, 3, dtype=bool); xp.eye(3, M=2, k=-1, dtype=np.float16); xp.eye(0, dtype=int)
        xp.full((2, 3), 7); xp.full(6, fill_value=True); xp.full((), 0.1, np.float64); xp.full([3, 2], x[:2])
        xp.full(6, 2.9, dtype=np.int32); xp.full(6, -np.inf, BF16); xp.asarray([[1, 2, 3], [4, 5, 2**60 + 1]])
        xp.asarray(x, dtype=np.float16); xp.asarray([x[1], x[0]]); xp.asarray([0.1, 2], np.float64)
    """
    check_like_numpy(sources.strip().replace("\n", ";").split(";"), x=np.arange(6, dtype=np.float32))


def test_eager_calls(random):
    x = random(3, 4)
    assert_same(rw.arange(0.0, 2, 0.5), np.arange(0, 2, 0.5, np.float32))
    assert_same(rw.eye(3, k=1), np.eye(3, k=1, dtype=np.float32))
    assert_same(rw.asarray([1, 2.5]), np.array([1, 2.5], np.float32))
    assert torch.equal(rw.full((2,), 1.5, dtype=torch.bfloat16, like=torch.empty(0)), torch.full((2,), 1.5).bfloat16())
    assert_same(rw.subtract(np.float32(2), x), 2 - x)
    assert_same(rw.clip(x, -0.5, 0.5), x.clip(-0.5, 0.5))
    assert_same(rw.pad(x, ((1, -1), (-2, 1)), value=9), np.pad(x[:-1, 2:], ((1, 0), (0, 1)), constant_values=9))
    assert_same(rw.concat([x, x[:1] > 0]), np.concat([x, x[:1] > 0]))
    for axis in (0, 1, -1):
        assert_same(rw.argmax(x, axis=axis), x.argmax(axis))
    assert_near(rw.pow(x, 3), x.astype(float) ** 3, np.float32)
    assert_near(rw.var(x, 1, np.float64, correction=1.5), x.astype(float).var(1, ddof=1.5), np.float64)
    assert not np.shares_memory(rw.reshape(x, (3, 4)), x)
