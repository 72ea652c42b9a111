"""On drawn arguments, the C gives the driver the very bytes that the Python runtime does, or refuses as it does."""

import math
import random
import struct
from collections import Counter
from dataclasses import replace

import numpy as np

import rockwise as rw
from rockwise.abi.description import Integer, Launch, Operand, Pointer, Workspace
from sim.lang.test_tma import add_bands, sum_of_taps
from support.c_tools import GEMM_V1
from support.described import DOUBLE_LAUNCH, described_kernel, described_variant

BASE = 0x7F00_0000_0000
EDGES = [0, 1, -1, 2, -7, 1000, 2**31 - 1, 2**31, -(2**31), 2**32, 2**62, 2**63 - 1, -(2**63)]


def dense_strides(shape, order):
    return tuple(math.prod(shape[later] for later in order[order.index(axis) + 1 :]) for axis in range(len(shape)))


def drawn_array(draw, slot, shape, element_bytes, order):
    """Mostly as the kernel likes it. Otherwise padded, misaligned, reversed, broadcast, transposed, null or shared."""
    address, strides, axis = BASE + slot * 2**42, dense_strides(shape, order), draw.randrange(len(shape))
    changed = [*strides[:axis], draw.choice([0, -1, 2]) * strides[axis], *strides[axis + 1 :]]
    faults = [
        (address + draw.choice([1, element_bytes, 8]), strides),
        (address, dense_strides([size + draw.choice([1, 8]) for size in shape], order)),
        (address, dense_strides(shape, order[::-1])),
        (address, tuple(changed)),
        (draw.choice([0, BASE]), strides),
    ]
    address, strides = draw.choice(faults) if draw.random() < 0.3 else (address, strides)
    return address, shape, strides


def test_a_split_gemm_with_tensor_maps(cuda, twins):
    pair, draw, seen = twins(rw.load(GEMM_V1), cuda), random.Random(0), Counter()
    orders = {"a": [0, 1, 2], "b": [0, 2, 1], "c": [0, 1, 2]}
    for _ in range(400):
        m, n, k = (draw.choice([0, 1, 7, 8, 8, 64, 136, 136, 1000, 4096, 70000]) for _ in range(3))
        batch = draw.choice([1, 1, 3])
        shapes = {"a": ((batch, m, k), 2), "b": ((batch, k, n), 2), "c": ((batch, m, n), 4)}
        arrays = {x: drawn_array(draw, slot, *shapes[x], orders[x]) for slot, x in enumerate(shapes)}
        dense = [x for x, (_, shape, strides) in arrays.items() if strides == dense_strides(shape, orders[x])]
        status, log = pair.compare({"batch": batch, "m": m, "n": n, "k": k}, arrays, dense[draw.randrange(2) :])
        seen[log[1][1][0] if status == "OK" and log else status] += 1
    assert {"aligned, 32-bit", "any strides, 64-bit", "OK", "BAD_POINTER", "BAD_STRIDES", "OVERLAP"} <= seen.keys()


def test_strides_that_no_tensor_map_holds(cuda, twins):
    pair = twins(add_bands.for_arch("sm_90a")._current(), cuda)
    for stride, variant in [(64, "aligned, 32-bit"), (2**37, "aligned, 64-bit"), (2**38, "any strides, 64-bit")]:
        arrays = {"x": (BASE, (2, 64), (stride, 1)), "y": (BASE + 2**42, (8, 64), (64, 1))}
        status, log = pair.compare({"m": 2}, arrays)
        assert (status, log[-1][1][0]) == ("OK", variant)


def test_a_tensor_map_in_the_im2col_mode(cuda, twins):
    pair = twins(sum_of_taps(stride=2, padding=1)._current(), cuda)
    arrays = {"x": (BASE, (3, 11, 32), (384, 32, 1)), "y": (BASE + 2**42, (32, 32), (32, 1))}
    status, log = pair.compare({"n": 3, "w": 11}, arrays)
    assert (status, log[-1][1][0]) == ("OK", "aligned, 32-bit")


def test_a_reduction_for_amd(hip, twins):
    pair, draw = twins(rw.reduce_kernel((None, None), (1,), "sum", "f32", "gfx942"), hip), random.Random(1)
    for _ in range(200):
        rows, columns = (draw.choice([0, 1, 5, 64, 1000, 70000]) for _ in range(2))
        x, y = drawn_array(draw, 0, (rows, columns), 4, [0, 1]), drawn_array(draw, 1, (rows,), 4, [0])
        pair.compare({"d0": rows, "d1": columns}, {"x": x, "y": y})
    assert len({step[1][0] for step in hip.log if step[0] == "launch"}) >= 4  # Variants.


def test_a_fused_function_whose_gemm_reads_a_slice(cuda, twins):
    fused = rw.fuse(lambda x, w, scale: rw.softmax(x[:, 64:] @ w * scale))
    kernel = fused.kernel(np.empty((8, 128), "f2"), np.empty((64, 64), "f2"), 1.0, dynamic={"x": {0: "m"}})
    ends = [kernel._variants[0], kernel._variants[-1]]
    pair, draw, seen = twins(rw.Kernel("f", kernel._arch, kernel._signature, ends), cuda), random.Random(4), Counter()
    for _ in range(60):
        m = draw.choice([0, 1, 7, 16, 1000])
        shapes = {"x": (m, 128), "w": (64, 64), "out": (m, 64)}
        arrays = {x: drawn_array(draw, slot, shape, 2, [0, 1]) for slot, (x, shape) in enumerate(shapes.items())}
        _, log = pair.compare({"m": m, "scale": draw.random()}, arrays)
        seen.update(step[1][0] for step in log if step[0] == "launch")
    assert seen.keys() == {"like the example", "any strides, 64-bit"}


def drawn_formula(draw, depth):
    """With at most one product of two numbers, which 128 bits hold."""
    if depth == 0:
        return draw.choice(["p", "q", "p", "q", "multiprocessors", "3", "-5", "0", "4294967296"])
    a, b = drawn_formula(draw, depth - 1), drawn_formula(draw, draw.randrange(depth))
    forms = [f"({a} {sign} {b})" for sign in ("+", "-", "//", "%", "<", "<=", ">", ">=", "==", "!=", "and", "or")]
    forms += [f"{function}({a}, {b})" for function in ("min", "max", "ceil_div")]
    return draw.choice([*forms, f"(-{a})", f"reciprocal({a})", f"reciprocal_shift({a})", f"({a} % 99991 * {b} // 7)"])


def test_formulas(cuda, twins):
    draw, seen = random.Random(2), Counter()
    formulas = ["p // q", "p % q", "ceil_div(p, q)", "p * q // 9223372036854775807", "q != 0 and p // q", "-p"]
    formulas += [drawn_formula(draw, 1 + index % 3) for index in range(90)]
    launches = [Launch(f"f{i}", (f"which == {i}", "1", "1"), (1, 1, 1), (Integer(x, 64 - i // 80 * 32),))
                for i, x in enumerate(formulas)]  # fmt: skip
    signature = (Operand("y", "f32", (), "output"), *(Operand(x, "i64", (), "scalar") for x in ("which", "p", "q")))
    pair = twins(described_kernel(described_variant(*launches), signature=signature), cuda)
    for which in [*range(len(formulas))] * 12 + [*range(6)] * 60:
        p, q = (draw.choice([draw.choice(EDGES), draw.randrange(-50, 50)]) for _ in range(2))
        seen[pair.compare({"which": which, "p": p, "q": q}, {"y": (BASE, (), ())})[0]] += 1
    assert seen["OK"] > 1000 and seen["BAD_SIZE"] and seen["TOO_LARGE"]
    _, [launch] = pair.launch(which=0, p=-7, q=2, y=BASE)
    assert launch[4] == [struct.pack("q", -4)]


def test_overlaps_are_found_exactly(cuda, twins):
    signature = (Operand("x", "f16", ("m", "n")), Operand("y", "f32", ("m", "n", "2"), "output"))
    launch = replace(DOUBLE_LAUNCH, grid=("1", "1", "1"), arguments=(Integer("x.span", 32), Integer("y.span", 32)))
    pair = twins(described_kernel(described_variant(launch), signature=signature), cuda)
    draw, seen = random.Random(3), Counter()
    for _ in range(1500):
        m, n = draw.randint(1, 4), draw.randint(1, 4)
        x = BASE + 2 * draw.randint(-20, 20), (m, n), tuple(draw.randint(-12, 12) for _ in range(2))
        y = BASE, (m, n, 2), tuple(draw.randint(-9, 9) for _ in range(3))
        seen[pair.compare({"m": m, "n": n}, {"x": x, "y": y})[0]] += 1
    assert min(seen["OK"], seen["OVERLAP"], seen["BAD_STRIDES"]) > 100
    rows = 10**6  # The two halves of each row.
    x, y = (BASE, (rows, 64), (384, 1)), (BASE + 128, (rows, 64, 2), (192, 2, 1))
    assert pair.compare({"m": rows, "n": 64}, {"x": x, "y": y})[0] == "OK"


def test_scalars_workspaces_and_an_array_passed_twice(driver, twins):
    scalars = {"scale": "f32", "wide": "f64", "count": "i32"}
    signature = [Operand(name, dtype, (), "scalar") for name, dtype in scalars.items()]
    signature += [Operand("x", "f32", ("n",), "inout"), Operand("y", "f32", ("n",), "inout")]
    numbers = Integer("scale", 32), Integer("wide", 64), Integer("count", 32), Integer("second.span", 32)
    first = replace(DOUBLE_LAUNCH, entry="first", arguments=(*numbers, Pointer("second"), Pointer("first")))
    second = replace(DOUBLE_LAUNCH, grid=("n", "count", "1"), shared_bytes=60000, starts_early=True)
    workspaces = Workspace("first", "4 * n"), Workspace("second", "n - 100", zeroed=True)
    variant = described_variant(first, second, guards=("count != 13",), workspaces=workspaces)
    pair = twins(described_kernel(variant, arch=driver.arch, signature=tuple(signature)), driver)

    def call(n, count, y=BASE + 2**40):
        arrays = {"x": (BASE, (n,), (1,)), "y": (y, (n,), (1,))}
        return pair.compare({"n": n, "count": count, "scale": -0.3, "wide": -1e300}, arrays)

    assert [step[0] for step in call(1000, 2)[1]] == ["allocate", "zero", "launch", "launch", "free"]
    assert [step[0] for step in call(9, 0, y=BASE)[1]] == ["allocate", "zero", "launch", "free"]
    outcomes = [call(9, 1, y=BASE + 4), call(9, 13), call(9, 65536), call(9, -1), call(2**31, 1)]
    assert [status for status, _ in outcomes] == ["OVERLAP", "NO_VARIANT", "TOO_LARGE", "TOO_LARGE", "TOO_LARGE"]
    assert call(2**26, 1)[0] == ("TOO_LARGE" if driver.arch == "gfx942" else "OK")
    assert pair.c.twin_error_string(-5).endswith(b"the last one needs count != 13")


def test_the_gpu_decides_between_cubin_ptx_and_refusal(cuda, twins):
    launch = replace(DOUBLE_LAUNCH, shared_bytes=120_000)
    pair = twins(described_kernel(described_variant(launch), arch="sm_80"), cuda)
    cases = [((8, 0), "WRONG_DEVICE"), ((7, 5), "WRONG_DEVICE"), ((9, 0), "asm"), ((10, 0), "asm")]
    for cuda.resets, (cuda.capability, expected) in enumerate(cases):  # This stand-in's sm_80 has little LDS.
        status, log = pair.launch(n=5, x=BASE, y=2 * BASE)
        assert (log[0][1][1] if log else status) == expected
    pair = twins(described_kernel(), cuda)
    cases = [((9, 0), False, "binary"), ((9, 0), True, "asm"), ((10, 0), False, "WRONG_DEVICE")]
    for cuda.resets, (cuda.capability, cuda.refuses_cubins, expected) in enumerate(cases):
        status, log = pair.launch(n=5, x=BASE, y=2 * BASE)
        assert (log[0][1][1] if log else status) == expected
    assert cuda.load_modes == {2} and cuda.capture_mode == 0  # Relaxed, so that no capture is ruined.
