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
    "exp2": (np.exp2, 4.5, 1.5),
    "expm1": (np.expm1, 2.5, 2.5),
    "log": (np.log, 1.5, 1.5),
    "log2": (np.log2, 2.5, 2.5),
    "log1p": (np.log1p, 2.5, 2),
    "sqrt": (np.sqrt, 0.5, 0.5),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 4.5, 1.5),
    "sin": (np.sin, 2, 2),
    "cos": (np.cos, 2, 2),
    "tanh": (np.tanh, 4, 3.5),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 10, 3.5),
    "erf": (lambda x: _erf_and_erfc(x)[0], 3, 3),
    "erfc": (lambda x: _erf_and_erfc(x)[1], 11, 5),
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


def _round_half_away(x):
    return np.copysign(np.trunc(x) + np.sign(x) * (np.abs(x - np.trunc(x)) >= 0.5), x)


# The ops that only IR can ask for: their operands, their references and their bounds.
PLAIN_OPS = {
    "math.log10": ("%x", lambda x, a, b: np.log10(x), 3, 3),
    "math.tan": ("%x", lambda x, a, b: np.tan(x), 4, 4),
    "math.asin": ("%x", lambda x, a, b: np.arcsin(x), 3.5, 3.5),
    "math.acos": ("%x", lambda x, a, b: np.arccos(x), 3.5, 3.5),
    "math.atan": ("%x", lambda x, a, b: np.arctan(x), 3, 3),
    "math.sinh": ("%x", lambda x, a, b: np.sinh(x), 3.5, 3.5),
    "math.cosh": ("%x", lambda x, a, b: np.cosh(x), 2, 2),
    "math.asinh": ("%x", lambda x, a, b: np.arcsinh(x), 3.5, 3.5),
    "math.acosh": ("%x", lambda x, a, b: np.arccosh(x), 3.5, 3.5),
    "math.atanh": ("%x", lambda x, a, b: np.arctanh(x), 3.5, 3.5),
    "math.cbrt": ("%x", lambda x, a, b: np.cbrt(x), 1, 1),
    "math.atan2": ("%a, %b", lambda x, a, b: np.arctan2(a, b), 3, 3),
    "math.fpowi": ("%a, %n", lambda x, a, b: a**-7, 1, 1),
    "math.round": ("%x", lambda x, a, b: _round_half_away(x), 0, 0),
    "arith.remf": ("%a, %b", lambda x, a, b: np.fmod(a, b), 0, 0),
    "arith.maxnumf": ("%x, %one", lambda x, a, b: np.fmax(x, 1), 0, 0),
    "arith.minnumf": ("%x, %one", lambda x, a, b: np.fmin(x, 1), 0, 0),
}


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
    """Three rows: arguments for the functions of one, then bases and exponents."""
    generator = np.random.default_rng(0)
    return np.vstack([_arguments(generator, dtype, count), _bases_and_exponents(generator, dtype, count)])


@functools.cache
def _references(dtype, count):
    x, *pair = widened(_sweep(dtype, count))
    return [entry[0](*(pair if name in BINARY else [x])) for name, entry in FUNCTIONS.items()]


def _assert_within_bounds(table, dtype, inputs, results, references):
    failures = {}
    for (name, (*_, single, double)), actual, exact in zip(table.items(), results, references, strict=True):
        errors = ulp_errors(actual, exact)
        if errors.max() > {"f32": single, "f64": double}.get(dtype, min(single, 0.51)):
            failures[name] = f"{errors.max():.2f} ulps at {inputs[:, errors.argmax()].tolist()}"
    assert not failures, failures


@np.errstate(all="ignore")
def check_functions(run, arch, dtype, count):
    """A count of 65,536 tries every 16-bit float."""
    inputs, results = _sweep(dtype, count), np.full((len(FUNCTIONS), count), -77, NUMPY[dtype])
    run(math_kernel(arch, dtype), inputs, results)
    _assert_within_bounds(FUNCTIONS, dtype, inputs, results, _references(dtype, count))


def plain_kernel(arch, dtype):
    """Upstream IR, on scalars."""
    source, dest = f"memref<3x65536x{dtype}>", f"memref<{len(PLAIN_OPS)}x65536x{dtype}>"
    lines = [f"%c{row} = arith.constant {row} : index" for row in range(len(PLAIN_OPS))]
    lines += [f"%{name} = memref.load %in[%c{row}, %i] : {source}" for row, name in enumerate("xab")]
    for row, (name, (operands, *_)) in enumerate(PLAIN_OPS.items()):
        lines.append(f"%r{row} = {name} {operands} : {dtype}{', i32' * ('%n' in operands)}")
        lines.append(f"memref.store %r{row}, %out[%c{row}, %i] : {dest}")
    text = f"""gpu.module @kernels {{
      gpu.func @plain(%in: {source}, %out: {dest}) kernel
          attributes {{known_block_size = array<i32: 256, 1, 1>, known_grid_size = array<i32: 256, 1, 1>}} {{
        %thread = gpu.thread_id x
        %block = gpu.block_id x
        %i = affine.apply affine_map<(b, t) -> (256 * b + t)>(%block, %thread)
        %n = arith.constant -7 : i32
        %one = arith.constant 1.0 : {dtype}
        {" ".join(lines)}
        gpu.return
    }} }}"""
    return rw.compile_mlir(text, arch)


@np.errstate(all="ignore")
def check_plain_ops(run, arch, dtype):
    inputs, results = _sweep(dtype, 2**16), np.full((len(PLAIN_OPS), 2**16), -77, NUMPY[dtype])
    inputs = np.where(np.isnan(inputs), NUMPY[dtype](np.nan), inputs)  # maxnumf may treat a signalling NaN otherwise.
    run(plain_kernel(arch, dtype), inputs, results)
    references = [entry[1](*widened(inputs)) for entry in PLAIN_OPS.values()]
    _assert_within_bounds(PLAIN_OPS, dtype, inputs, results, references)


def check_fast_forms(run, arch):
    functions = rl.fast_exp2, rl.fast_log2, rl.fast_rsqrt, rl.fast_reciprocal
    x = (2 ** np.random.default_rng(0).uniform(-20, 6.9, (1, 4096))).astype(np.float32)
    results, (wide,) = np.full((4, 4096), np.nan, np.float32), widened(x)
    run(rows_kernel(arch, "f32", "f32", (1, 4), lambda x: [function(x) for function in functions]), x, results)
    np.testing.assert_allclose(results[1], np.log2(wide), rtol=2**-22, atol=2**-22)
    assert ulp_errors(results[[0, 2, 3]], np.stack([2**wide, wide**-0.5, 1 / wide])).max() <= 2.5


def check_integers(run, arch, dtype):
    bits, generator = int(dtype[1:]), np.random.default_rng(0)
    small = np.mgrid[-4:4, -4:12].reshape(2, -1)
    inputs = np.hstack([small, generator.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (2, 384))]).astype(f"int{bits}")
    results = np.full((4, 512), 77, inputs.dtype)
    kernel = rows_kernel(arch, dtype, dtype, (2, 4), lambda x, n: [rl.pow(x, n), rl.pow(x, 3), rl.abs(x), rl.ceil(x)])
    run(kernel, inputs, results)
    powers = [pow(x, abs(n), 2**bits) * (n >= 0 or abs(x) == 1) for x, n in inputs.T.tolist()]
    x = inputs[0]
    np.testing.assert_array_equal(results, [np.array(powers, np.uint64).astype(x.dtype), x * x * x, np.abs(x), x])


@functools.cache
def conversion_kernel(arch, dtype):
    """Rounds the first row to each fp8 type, and widens the second row's bytes as each, and as e8m0."""

    def compute(x, codes):
        narrowed = [rl.bitcast(x.astype(name), "u8") for name in FP8]
        return narrowed + [rl.bitcast(codes.astype("u8"), name).astype(dtype) for name in [*FP8, "e8m0"]]

    return rows_kernel(arch, dtype, dtype, (2, 2 * len(FP8) + 1), compute)


def assert_same_floats(actual, expected, what=""):
    """To the bit, but any NaN stands for any other."""
    both_nan = np.isnan(actual) & np.isnan(expected)
    np.testing.assert_array_equal(codes_of(actual)[~both_nan], codes_of(expected)[~both_nan], what)


def rounded_to_odd(values):
    """An f32 that rounds to a narrower float as the value does. Some builds of ml_dtypes round an f64 twice."""
    if values.dtype != np.float64:
        return values
    nearest = values.astype(np.float32)
    other = np.nextafter(nearest, np.where(values > nearest, np.inf, -np.inf).astype(np.float32))
    is_inexact_and_even = (nearest != values) & (nearest.view(np.uint32) % 2 == 0) & ~np.isnan(values)
    return np.where(is_inexact_and_even, other, nearest)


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
        expected = codes_of(rounded_to_odd(values).astype(NUMPY[name]))
        np.testing.assert_array_equal(actual.astype(np.int64) | ignored, expected | ignored, f"to {name}")
    for name, actual in zip([*FP8, "e8m0"], results[len(FP8) :], strict=True):
        assert_same_floats(actual, from_codes(codes, name).astype(np.float32).astype(values.dtype), f"from {name}")


def narrow_arithmetic_kernel(arch, dtype):
    def compute(x, y):
        selected = rl.where(x < y, x, 1.5), rl.full(x, -0.25)
        through_integers = rl.where(rl.abs(x) < 100, x, 0).astype("i32").astype(dtype)
        return *selected, x + y, x * y, x / y, -x, rl.maximum(x, 2), rl.sqrt(x), through_integers

    return rows_kernel(arch, dtype, dtype, (2, 9), compute)


@np.errstate(all="ignore")
def check_narrow_arithmetic(run, arch, dtype):
    inputs, results = random_codes(np.random.default_rng(0), dtype, (2, 4096)), np.full((9, 4096), -7, NUMPY[dtype])
    run(narrow_arithmetic_kernel(arch, dtype), inputs, results)
    x, y = inputs.astype(np.float32)
    selected = np.where(x < y, x, 1.5), np.full_like(x, -0.25)
    through_integers = np.where(np.abs(x) < 100, x, 0).astype(np.int32)
    expected = np.float32([*selected, x + y, x * y, x / y, -x, np.maximum(x, 2), np.sqrt(x), through_integers])
    assert_same_floats(results, expected.astype(NUMPY[dtype]))
