"""Operands for products in the simulator, and the check of a result against float64."""

import functools
import re

import ml_dtypes
import numpy as np

import rockwise as rw

LAYOUTS = ["mk,kn", "mk,nk", "km,kn", "km,nk"]
TARGETS = ["sm_90a", "sm_80", "gfx942"]  # They load by TMA, by cp.async and through registers.
TYPES = {
    "f64": np.float64,
    "f32": np.float32,
    "tf32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "i8": np.int8,
    "i32": np.int32,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
}


def accumulator_dtype(dtype):
    return {"f64": "f64", "i8": "i32"}.get(dtype, "f32")


@functools.cache
def kernel_for(arch, dtype="f16", layout="mk,kn", out_dtype=None, precision=None, **config):
    """Its result keeps all the bits of the sums, unless `out_dtype` says otherwise."""
    a_layout, b_layout = layout.split(",")
    if arch == "sm_90a" and config:  # What the cost model would choose must not matter.
        config = {"cluster": 2, "cluster_along": "m", "persistent": True, "split_k": 1, "swap_operands": False} | config
    options = {"a_layout": a_layout, "b_layout": b_layout, "precision": precision, "config": config or None}
    return rw.gemm_kernel(
        dtype=dtype, arch=arch, batch=None, out_dtype=out_dtype or accumulator_dtype(dtype), **options
    )


def small_kernel(arch, dtype="f16", layout="mk,kn", **options):
    """The default config but for its tile, which is small so that it compiles quickly."""
    tile = {"block_m": 32, "block_n": 32, "block_k": 64 // np.dtype(TYPES[dtype]).itemsize, "threads": 64}
    hopper = {"block_m": 64, "threads": 128, "stages": 3} if arch == "sm_90a" else {}
    return kernel_for(arch, dtype, layout, **tile | hopper | options)


def variant_named(kernel, name):
    return next(variant for variant in kernel.variants if repr(variant).endswith(f": {name}>"))


def issuing_loop(kernel):
    """The PTX of all basic blocks that can run between two of its tcgen05 products."""
    blocks = re.split(r"(?m)^(?=\$L__BB\w+:)", kernel.asm)
    numbers = {block.partition(":")[0]: number for number, block in enumerate(blocks)}

    def reachable(start):
        seen, pending = set(), [start]
        while pending:
            block = blocks[number := pending.pop()]
            following = {numbers[label] for label in re.findall(r"bra\S*\s+(\$L__BB\w+);", block)}
            following |= set() if re.search(r"(?m)^\s*(bra|ret)\b[^\n]*\n[^{]*\Z", block) else {number + 1}
            pending += following - seen
            seen |= following
        return seen

    first = next(number for number, block in enumerate(blocks) if "tcgen05.mma" in block)
    return "".join(blocks[number] for number in sorted(reachable(first)) if first in reachable(number))


def poisoned(shape, dtype, *, transposed=False, offset=0, padding=0):
    """A matrix or a batch of them inside NaN, or inside 77 for integers; and the whole of that memory.

    It starts `offset` elements past an aligned address, and `padding` elements follow each contiguous line.
    """
    *batch, lines, length = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
    padded = (*batch, lines, length + padding)
    memory = np.full(int(np.prod(padded)) + 256, 77 if dtype in ("i8", "i32") else np.nan, TYPES[dtype])
    start = 64 + -memory.ctypes.data % 16 // memory.itemsize + offset
    view = memory[start : start + int(np.prod(padded))].reshape(padded)[..., :length]
    return view.swapaxes(-1, -2) if transposed else view, memory


def operand(shape, dtype, seed=0, **placement):
    view, _ = poisoned(shape, dtype, **placement)
    generator = np.random.default_rng([seed, *shape])
    values = generator.integers(-128, 128, shape) if dtype == "i8" else generator.standard_normal(shape)
    values = np.where(abs(values) < 2**-14, 0, values)  # gfx90a flushes the subnormal numbers of f16.
    view[...] = values.astype(np.float16) if dtype == "tf32" else values  # tf32 has the significand of f16.
    return view


def assert_is_product(c, a, b):
    a, b = a.astype(np.float64), b.astype(np.float64)
    exact, bound = a @ b, 0
    if c.dtype.kind != "i":
        summing = 2.0**-50 if c.dtype == np.float64 else 2.0**-21
        limits = ml_dtypes.finfo(c.dtype)
        rounding = float(limits.eps) * abs(exact) + float(limits.smallest_subnormal)
        bound = summing * (abs(a) @ abs(b)) + rounding / 2
    assert c.shape == exact.shape
    wrong = np.argwhere(~(abs(c.astype(np.float64) - exact) <= bound))
    assert not len(wrong), f"{len(wrong)} of {c.size} elements are wrong, from {wrong[0]} to {wrong[-1]}"


def check_product(multiply, m, n, k, dtype="f16", layout="mk,kn", *, batch=(), out_dtype=None, sms=4, **placement):
    """Checks `multiply(a, b, out=c)`, and that it writes nothing but c. Gives the launch."""
    a = operand((*batch, m, k), dtype, 1, transposed="km" in layout, **placement)
    b = operand((*batch, k, n), dtype, 2, transposed="nk" in layout, **placement)
    c, memory = poisoned((*batch, m, n), out_dtype or accumulator_dtype(dtype), **placement)
    before = memory.copy()
    with rw.simulate(multiprocessors=sms) as simulation:
        multiply(a, b, out=c)
    assert_is_product(c, a, b)
    c[...] = before[0]
    assert memory.tobytes() == before.tobytes(), "memory around c was written"
    return simulation.launches[-1]
