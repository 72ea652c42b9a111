"""Scalar and vector ops, against Python's integers and fractions."""

import math
from fractions import Fraction

import numpy as np
import pytest

from sim.machine.harness import faults, per_lane, poisoned, random, run


def lanewise(expression, dtype, **operands):
    rows = {name: x.reshape(len(x), -1) for name, x in operands.items()}
    count = len(next(iter(rows.values())))
    return per_lane(expression, "sm_80", poisoned((count, 1), dtype), count, **rows)[:, 0]


def toward_zero(x, y):
    return math.trunc(Fraction(x, y))


INTEGER_OPS = {
    "addi": lambda x, y, n: x + y,
    "muli": lambda x, y, n: x * y,
    "divsi": lambda x, y, n: toward_zero(x, y),
    "remsi": lambda x, y, n: x - y * toward_zero(x, y),
    "floordivsi": lambda x, y, n: x // y,
    "ceildivsi": lambda x, y, n: -(-x // y),
    "divui": lambda x, y, n: x % n // (y % n),
    "remui": lambda x, y, n: x % n % (y % n),
    "ceildivui": lambda x, y, n: -(-(x % n) // (y % n)),
    "minui": lambda x, y, n: min(x % n, y % n),
    "maxsi": lambda x, y, n: max(x, y),
    "shli": lambda x, y, n: x << y,
    "shrui": lambda x, y, n: x % n >> y,
    "shrsi": lambda x, y, n: x >> y,
    "mului_extended": lambda x, y, n: x % n * (y % n) // n,
    "mulsi_extended": lambda x, y, n: x * y // n,
}


@pytest.mark.parametrize("bits", [8, 32, 64])
@pytest.mark.parametrize("name", INTEGER_OPS)
def test_integer_op(name, bits):
    x, y = random(64, f"i{bits}"), random(64, f"i{bits}", seed=1) >> np.arange(64).astype(f"int{bits}") % bits | 1
    y = y % bits if name.startswith("sh") else y
    results = "%low, %result" if "extended" in name else "%result"
    found = lanewise(f"{results} = arith.{name} %x, %y : vector<1xi{bits}>", f"i{bits}", x=x, y=y)
    expected = [INTEGER_OPS[name](p, q, 2**bits) for p, q in zip(x.tolist(), y.tolist(), strict=True)]
    assert [v % 2**bits for v in found.tolist()] == [v % 2**bits for v in expected]


RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
WIDEN = "%result = arith.extui %holds : vector<1xi1> to vector<1xi8>"


@pytest.mark.parametrize("relation", RELATIONS)
def test_comparisons(relation):
    x, y = (v.ravel() for v in np.meshgrid(*[np.float32([-2, -0.0, 0, 3, np.nan])] * 2))
    holds, unordered = eval(f"x {RELATIONS[relation]} y"), np.isnan(x + y)
    for prefix, expected in (("o", holds & ~unordered), ("u", holds | unordered)):
        found = lanewise(f"%holds = arith.cmpf {prefix}{relation}, %x, %y : vector<1xf32> {WIDEN}", "i8", x=x, y=y)
        np.testing.assert_array_equal(found, expected)
    p, q = (v.ravel() for v in np.meshgrid(*[np.int32([-2, 0, 3])] * 2))
    for prefix, view in (("s", "i4"), ("u", "u4")):
        predicate = relation if relation in ("eq", "ne") else prefix + relation
        found = lanewise(f"%holds = arith.cmpi {predicate}, %x, %y : vector<1xi32> {WIDEN}", "i8", x=p, y=q)
        np.testing.assert_array_equal(found, eval(f"p.view('{view}') {RELATIONS[relation]} q.view('{view}')"))


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32", "f64"])
@pytest.mark.parametrize(
    ("name", "expected"),
    [("maximumf", "nan 0.0 0.0 2.0"), ("minimumf", "nan -0.0 -0.0 1.0"), ("maxnumf", "1.0 0.0 0.0 2.0")],
)
def test_extrema_of_nan_and_zeros(name, expected, dtype):
    x, y = (np.array(v).astype(poisoned(1, dtype).dtype) for v in ([np.nan, -0.0, 0, 1], [1, 0, -0.0, 2]))
    found = lanewise(f"%result = arith.{name} %x, %y : vector<1x{dtype}>", dtype, x=x, y=y)
    assert " ".join(str(float(v)) for v in found) == expected


@pytest.mark.parametrize(
    ("name", "source", "target", "given", "expected"),
    [
        ("fptosi", "f32", "i32", [-2.9, 3e9, -3e9, np.nan], [-2, 2**31 - 1, -(2**31), 0]),
        ("fptoui", "f32", "i8", [200.5, -4, 999], [200 - 256, 0, -1]),
        ("uitofp", "i32", "f32", [-1, 5], [2.0**32, 5]),
        ("extui", "i8", "i32", [-1, 5], [255, 5]),
        ("extsi", "i8", "i64", [-1, 5], [-1, 5]),
        ("trunci", "i32", "i8", [0x1FF, 258], [-1, 2]),
        ("truncf", "f32", "bf16", [1 + 2**-8, 1 + 3 * 2**-8], [1, 1 + 2**-6]),
        ("bitcast", "f16", "i16", [1, -2], [0x3C00, -0x4000]),
    ],
)
def test_casts(name, source, target, given, expected):
    x = np.array(given, poisoned(1, source).dtype)
    found = lanewise(f"%result = arith.{name} %x : vector<1x{source}> to vector<1x{target}>", target, x=x)
    assert found.tolist() == expected


def nearest(exact, dtype):
    guess = dtype.type(float(exact))
    neighbours = [guess, np.nextafter(guess, dtype.type(np.inf)), np.nextafter(guess, dtype.type(-np.inf))]
    return min(neighbours, key=lambda x: abs(Fraction(float(x)) - exact))


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_fma_rounds_once(dtype):
    x, y, z = random((3, 64), dtype)
    z[:32] = -(x * y)[:32]
    x[-1], y[-1], z[-1] = 1 + 2.0**-12, 1 + 2.0**-12, 2.0**-80  # In f64 this sum falls on a tie between two f32.
    found = lanewise(f"%result = vector.fma %x, %y, %z : vector<1x{dtype}>", dtype, x=x, y=y, z=z)
    exact = [Fraction(p) * Fraction(q) + Fraction(r) for p, q, r in np.stack([x, y, z], 1).tolist()]
    assert found.tolist() == [nearest(v, x.dtype) for v in exact]


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("llvm.exp2.f32", [3, -140], [8, 2.0**-140]),
        ("llvm.nvvm.ex2.approx.ftz.f", [3, -140], [8, 0]),
        ("llvm.nvvm.ex2.approx.f32", [3, -140], [8, 2.0**-140]),
        ("llvm.nvvm.lg2.approx.ftz.f", [8, 2.0**-140], [3, -np.inf]),
        ("llvm.amdgcn.log.f32", [8, 2.0**-140], [3, -np.inf]),
        ("llvm.amdgcn.rsq.f32", [16, 0], [0.25, np.inf]),
        ("llvm.roundeven.f32", [2.5, -3.5], [2, -4]),
    ],
)
def test_intrinsics(name, given, expected):
    body = f"""%scalar = vector.extract %x[0] : f32 from vector<1xf32>
        %value = llvm.call_intrinsic "{name}"(%scalar) : (f32) -> f32
        %result = vector.broadcast %value : f32 to vector<1xf32>"""
    assert lanewise(body, "f32", x=np.float32(given)).tolist() == expected


def test_bit_counts_and_funnel_shift():
    x, y = random(32, "i32") >> np.arange(32, dtype=np.int32) & 0x7FFFFFFF, random(32, "i32", seed=1)
    v = "vector<1xi32>"
    zeros = lanewise(f'%result = "llvm.intr.ctlz"(%x) <{{is_zero_poison = false}}> : ({v}) -> {v}', "i32", x=x)
    assert zeros.tolist() == [32 - p.bit_length() for p in x.tolist()]
    ones = lanewise(f"%result = llvm.intr.ctpop(%y) : ({v}) -> {v}", "i32", y=y)
    assert ones.tolist() == [p.bit_count() for p in y.view("u4").tolist()]
    shift = np.arange(32, dtype=np.int32) * 3
    found = lanewise(f"%result = llvm.intr.fshl(%x, %y, %s) : ({v}, {v}, {v}) -> {v}", "i32", x=x, y=y, s=shift)
    rows = zip(x.tolist(), y.view("u4").tolist(), shift.tolist(), strict=True)
    assert found.view("u4").tolist() == [((p << 32 | q) << s % 32 >> 32) % 2**32 for p, q, s in rows]


def test_vector_ops_leave_their_operands_alone():
    x = random((8, 4))
    body = """%k = arith.constant dense<[1.5, -2.0, 0.25, 8.0]> : vector<4xf32>
        %e:4 = vector.to_elements %x : vector<4xf32>
        %first = vector.insert %e#3, %k[0] : f32 into vector<4xf32>
        %pair = vector.extract_strided_slice %first {offsets = [0], sizes = [2], strides = [1]}
            : vector<4xf32> to vector<2xf32>
        %second = vector.insert %e#0, %first[1] : f32 into vector<4xf32>
        %third = vector.insert_strided_slice %pair, %second {offsets = [2], strides = [1]}
            : vector<2xf32> into vector<4xf32>
        %lane = arith.remui %t, %c4 : index
        %own = vector.extract %x[%lane] : f32 from vector<4xf32>
        %sum = vector.reduction <add>, %k : vector<4xf32> into f32
        %tail = vector.from_elements %own, %sum : vector<2xf32>
        %both = vector.shuffle %second, %third [0, 1, 2, 3, 4, 5, 6, 7] : vector<4xf32>, vector<4xf32>
        %result = vector.shuffle %both, %tail [0, 1, 2, 3, 4, 5, 6, 7, 9, 8] : vector<8xf32>, vector<2xf32>"""
    expected = [[r[3], r[0], 0.25, 8, r[3], r[0], r[3], -2, 7.75, r[t % 4]] for t, r in enumerate(x)]
    np.testing.assert_array_equal(per_lane(body, "sm_80", poisoned((8, 10)), 8, x=x), expected)


@pytest.mark.parametrize(("dtype", "length"), [("bf16", 3), ("f16", 200), ("i32", 200)])
def test_dense_constants(dtype, length):
    numbers = list(range(-1, length - 1))
    text = ", ".join(str(n if dtype == "i32" else float(n)) for n in numbers)
    body = f"%result = arith.constant dense<[{text}]> : vector<{length}x{dtype}>"
    assert per_lane(body, "sm_80", poisoned((1, length), dtype), 1)[0].tolist() == numbers


@pytest.mark.parametrize(("bits", "expected"), [(32, 0), (64, 2**32)])
def test_index_arithmetic_wraps_at_the_modules_width(bits, expected):
    out = poisoned(1, "i64")
    body = """%big = arith.muli %c65536, %c65536 : index
        %wide = arith.index_cast %big : index to i64
        memref.store %wide, %out[%c0] : memref<?xi64>"""
    run(body, threads=1, index_bits=bits, out=out)
    assert out[0] == expected


@pytest.mark.parametrize(
    ("op", "problem"),
    [
        ("muli %lane, %big overflow<nsw>", "thread 2 .* overflows 32 bits"),
        ("shli %big, %lane overflow<nsw>", "thread 1 .* shifts beyond 32 bits"),
        ("shrui %big, %lane", "thread 32 .* shifts beyond 32 bits"),
        ("remui %big, %rest", "thread 5 .* divides by 0"),
    ],
)
def test_an_undefined_result_is_a_fault_only_where_it_is_used(op, problem):
    body = f"""%lane = arith.index_cast %t : index to i32    %big = arith.constant 1073741824 : i32
        %rest = arith.subi %i5, %lane : i32    %leads = arith.cmpi eq, %t, %c0 : index
        %result = arith.{op} : i32
        %next = arith.addi %result, %i1 : i32
        %chosen = arith.select %leads, %next, %i7 : i32
        memref.store %chosen, %out[%t] : memref<?xi32>
        scf.if %leads {{ memref.store %next, %out[%t] : memref<?xi32> }}"""
    run(body, threads=64, out=(out := poisoned(64, "i32")))
    assert (out[1:] == 7).all()
    with faults("overflow", f"line 7 .* {problem}.* memref.store"):
        run(body.replace("store %chosen", "store %next"), threads=64, out=out)
