"""Sweeps of the math functions and the narrow-float conversions, for the simulator and for a GPU.

Each check takes `run(kernel, *arrays)`, which must leave the outputs in the NumPy arrays that it is given.
"""

import functools
import itertools

import ml_dtypes
import numpy as np

import rockwise as rw
from rockwise import lang as rl

NUMPY = {
    "f64": np.float64,
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "e8m0": ml_dtypes.float8_e8m0fnu,
}
FLOATS, FP8 = list(NUMPY)[:4], list(NUMPY)[4:8]
THREADS = 128
PI = 4 * np.arctan(np.longdouble(1))


def _gaussian(x):
    """The square of the leading part is exact, so its rounding is not magnified."""
    leading = x.astype(np.float32).astype(x.dtype)
    return np.exp(-leading * leading) * np.exp((leading - x) * (leading + x)) / np.sqrt(PI).astype(x.dtype)


def _erf_and_erfc(x):
    near, far = np.clip(x, -1.5, 1.5), np.clip(np.abs(x), 1.5, 40)
    series = functools.reduce(lambda total, k: 1 + total * 2 * near * near / (2 * k + 1), range(32, 0, -1), 1)
    fraction = functools.reduce(lambda total, k: far + k / 2 / total, range(130, 0, -1), far)
    erf, tail = 2 * near * series * _gaussian(near), _gaussian(far) / fraction
    is_near = np.abs(x) < 1.5
    return np.where(is_near, erf, np.copysign(1 - tail, x)), np.where(is_near, 1 - erf, np.where(x < 0, 2 - tail, tail))


# Each function's reference, and its bounds in ulps for f32 and f64, as docs/math.md states them. 0.5 is correctly
# rounded. A 16-bit result may be off by 0.51.
FUNCTIONS = {
    "exp": (np.exp, 5, 1.5),
    "exp2": (np.exp2, 4, 1.5),
    "expm1": (np.expm1, 2.5, 2.5),
    "log": (np.log, 1.5, 1.5),
    "log2": (np.log2, 2.5, 2.5),
    "log1p": (np.log1p, 2, 2),
    "sqrt": (np.sqrt, 0.5, 0.5),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 2.5, 1.5),
    "sin": (np.sin, 2, 2),
    "cos": (np.cos, 2, 2),
    "tanh": (np.tanh, 4, 3.5),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 8, 3.5),
    "erf": (lambda x: _erf_and_erfc(x)[0], 3, 3),
    "erfc": (lambda x: _erf_and_erfc(x)[1], 8, 5),
    "abs": (np.abs, 0, 0),
    "floor": (np.floor, 0, 0),
    "ceil": (np.ceil, 0, 0),
    "round": (np.rint, 0, 0),
    "trunc": (np.trunc, 0, 0),
    "isnan": (np.isnan, 0, 0),
    "isinf": (np.isinf, 0, 0),
    "pow": (np.power, 1, 1),
    "copysign": (np.copysign, 0, 0),
}
BINARY = ("pow", "copysign")


def rows_kernel(arch, source, result, rows, compute, per_thread=2):
    """`compute` takes the rows of the input as tiles, and gives a tile for each row of the output."""
    size, (inputs, outputs) = THREADS * per_thread, rows

    def rows_kernel(x, out):
        start = rl.grid(rl.ceil_div(x.shape[1], size)) * size
        tiles = compute(*(rl.load(x.tile((row, start), (size,))) for row in range(inputs)))
        for row, tile in enumerate(tiles):
            rl.store(tile, out.tile((row, start), (size,)))

    rows_kernel.__annotations__ = {"x": rl.Input(source, inputs, "n"), "out": rl.Output(result, outputs, "n")}
    return rw.kernel(rows_kernel, threads=THREADS, arch=arch)


@functools.cache
def math_kernel(arch, dtype):
    def compute(x, base, exponent):
        return [getattr(rl, name)(*((base, exponent) if name in BINARY else (x,))) for name in FUNCTIONS]

    return rows_kernel(arch, dtype, dtype, (3, len(FUNCTIONS)), compute)


def from_codes(codes, dtype):
    return np.asarray(codes).astype(f"u{np.dtype(NUMPY[dtype]).itemsize}").view(NUMPY[dtype])


def codes_of(values):
    return values.view(f"u{values.itemsize}")


def with_neighbours(values, reach=2):
    codes = codes_of(values)[:, None] + np.arange(-reach, reach + 1).astype(f"u{values.itemsize}")
    return codes.ravel().view(values.dtype)


def special_values(dtype):
    info = ml_dtypes.finfo(NUMPY[dtype])
    edges = [info.smallest_subnormal, info.smallest_normal, info.max, 2.0**info.nmant + 1, 2.0 ** (info.nmant + 1)]
    positive = np.array([0, 0.5, 1, 1.5, 2, 2.5, 3, 10, np.inf, np.nan, *map(float, edges)])
    return np.concatenate([positive, -positive]).astype(NUMPY[dtype])


def random_codes(generator, dtype, count):
    return from_codes(generator.integers(0, 2**64, count, np.uint64), dtype)


def _arguments(generator, dtype, count):
    info = ml_dtypes.finfo(NUMPY[dtype])
    if info.bits == 16:
        return from_codes(np.arange(count), dtype)
    ends = np.array([info.maxexp, info.minexp, info.minexp - info.nmant - 1])
    seams = [0.5625, 0.625, 0.5**0.5, 2**0.5, np.log(2) / 2, 2.0**17, 2.0**30, *ends, *ends * np.log(2)]
    closest_to_a_right_angle = 16367173 * 2.0**72 if info.bits == 32 else 6381956970095103 * 2.0**797
    right_angles = (np.floor(2 ** generator.uniform(0, 34, 400)) * PI / 2).astype(np.float64)
    hard = np.array([*seams, closest_to_a_right_angle, *right_angles]).astype(info.dtype)
    share = count // 10
    parts = [
        with_neighbours(np.concatenate([special_values(dtype), hard, -hard])),
        *(generator.uniform(-reach, reach, share) for reach in (1, 2, 6, 28, (info.nmant - info.minexp) * 1.01)),
        generator.choice([-1, 1], share) * 2 ** generator.uniform(-info.nmant - 4, 36, share),
        generator.uniform(-2, 2, share // 8) * info.smallest_normal,
        random_codes(generator, dtype, count),
    ]
    return np.concatenate([part.astype(info.dtype) for part in parts])[:count]


def _bases_and_exponents(generator, dtype, count):
    """Most exponents are drawn so that the power lies anywhere in the type's range, or just past it."""
    info, share = ml_dtypes.finfo(NUMPY[dtype]), count // 4
    near_one = 1 + generator.uniform(-1, 1, share) * 2 ** generator.uniform(-info.nmant, 0, share)
    bases = [near_one, generator.uniform(0.5, 2, share), np.abs(random_codes(generator, dtype, share))]
    bases = np.concatenate(bases, dtype=np.float64).astype(info.dtype).astype(np.float64)
    exponents = generator.uniform(info.minexp - info.nmant - 4, info.maxexp + 4, len(bases)) / np.log2(bases)
    pairs = [
        np.array(list(itertools.product(special_values(dtype), repeat=2))).T,
        np.stack([bases, exponents]),
        np.stack([generator.uniform(-9, 9, share // 2), generator.integers(-30, 30, share // 2)]),
        random_codes(generator, dtype, (2, count)),
    ]
    return np.concatenate([pair.astype(info.dtype) for pair in pairs], axis=1)[:, :count]


def widened(values):
    """In a type that can judge them. NaNs come out quiet, which NumPy's `power` needs to give its special cases."""
    wide = values.astype(np.longdouble if values.dtype == np.float64 else np.float64)
    return np.where(np.isnan(wide), np.copysign(np.nan, wide), wide)


def ulp_errors(actual, exact):
    """An infinity counts as the first number past the range. A wrong NaN or sign of zero is an infinite error."""
    info, actual = ml_dtypes.finfo(actual.dtype), widened(actual)
    one = actual.dtype.type(1)
    limit = np.ldexp(one, info.maxexp)
    got, wanted = np.clip(actual, -limit, limit), np.clip(exact.astype(actual.dtype), -limit, limit)
    exponent = np.frexp(np.clip(np.abs(wanted), float(info.smallest_normal), float(info.max)))[1]
    errors = np.abs(got - wanted) / np.ldexp(one, exponent - 1 - info.nmant)
    is_wrong = np.isnan(errors) | (np.signbit(got) != np.signbit(wanted)) | (np.isinf(exact) & (actual != exact))
    return np.where(np.isnan(actual) & np.isnan(wanted), 0, np.where(is_wrong, np.inf, errors))


@functools.cache
def _sweep(dtype, count):
    generator = np.random.default_rng(0)
    inputs = np.vstack([_arguments(generator, dtype, count), _bases_and_exponents(generator, dtype, count)])
    x, *pair = widened(inputs)
    return inputs, [entry[0](*(pair if name in BINARY else [x])) for name, entry in FUNCTIONS.items()]


@np.errstate(all="ignore")
def worst_errors(run, arch, dtype, count):
    """For each function: its largest error, and the arguments that gave it."""
    inputs, references = _sweep(dtype, count)
    results = np.full((len(FUNCTIONS), count), -77, NUMPY[dtype])
    run(math_kernel(arch, dtype), inputs, results)
    worst = {}
    for name, actual, exact in zip(FUNCTIONS, results, references, strict=True):
        errors = ulp_errors(actual, exact)
        arguments = inputs[1:] if name in BINARY else inputs[:1]
        worst[name] = float(errors.max()), [float(x) for x in arguments[:, errors.argmax()]]
    return worst


def check_functions(run, arch, dtype, count):
    """A count of 65,536 tries every 16-bit float."""
    failures = {}
    for name, (error, arguments) in worst_errors(run, arch, dtype, count).items():
        _, single, double = FUNCTIONS[name]
        if error > {"f32": single, "f64": double}.get(dtype, min(single, 0.51)):
            failures[name] = f"{error:.2f} ulps at {arguments}"
    assert not failures


@functools.cache
def conversion_kernel(arch, dtype):
    """Rounds the first row to each fp8 type, and widens the second row's bytes as each, and as e8m0."""

    def compute(x, codes):
        narrowed = [rl.bitcast(x.astype(name), "u8") for name in FP8]
        return narrowed + [rl.bitcast(codes.astype("u8"), name).astype(dtype) for name in [*FP8, "e8m0"]]

    return rows_kernel(arch, dtype, dtype, (2, 2 * len(FP8) + 1), compute)


def _rounded_once(values, dtype):
    """ml_dtypes takes an f64 through f32. Rounding to odd on that step leaves the second rounding exact."""
    single = values.astype(np.float32)
    if values.dtype == np.float64:
        is_inexact, overshoots = np.isfinite(single) & (single != values), np.abs(single) > np.abs(values)
        single = np.where(is_inexact, (codes_of(single) - overshoots) | 1, codes_of(single)).view(np.float32)
    return single.astype(NUMPY[dtype])


def assert_same_floats(actual, expected, what=""):
    """To the bit, but any NaN stands for any other."""
    both_nan = np.isnan(actual) & np.isnan(expected)
    np.testing.assert_array_equal(codes_of(actual)[~both_nan], codes_of(expected)[~both_nan], what)


@np.errstate(all="ignore")
def check_conversions(run, arch, dtype):
    """Every 16-bit float; of the wider ones, those around each fp8 number and each tie, and random ones."""
    values = from_codes(np.arange(2**16), dtype)
    if dtype in ("f32", "f64"):
        grid = from_codes(np.arange(2**16), "bf16").astype(NUMPY[dtype])[::8]  # With one bit more than e4m3.
        values = np.concatenate([with_neighbours(grid, 1), random_codes(np.random.default_rng(0), dtype, 4096)])
    codes = np.arange(len(values)) % 256
    results = np.full((2 * len(FP8) + 1, len(values)), -77, NUMPY[dtype])
    run(conversion_kernel(arch, dtype), np.stack([values, codes.astype(values.dtype)]), results)
    for name, actual in zip(FP8, results, strict=False):
        # Hardware may drop a NaN's sign when it widens a 16-bit float.
        ignored = np.isnan(values) * (0x80 if values.itemsize == 2 else 0)
        expected = codes_of(_rounded_once(values, name))
        np.testing.assert_array_equal(actual.astype(np.int64) | ignored, expected | ignored, f"to {name}")
    for name, actual in zip([*FP8, "e8m0"], results[len(FP8) :], strict=True):
        assert_same_floats(actual, from_codes(codes, name).astype(np.float32).astype(values.dtype), f"from {name}")
