"""The calls that `rockwise check` makes, each with its reference in float64."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import rockwise as rw
from rockwise import lang as rl
from rockwise.base import dtypes
from rockwise.base.dtypes import as_dtype
from rockwise.cli.check import products
from rockwise.cli.check.calls import Call, Random, Shape, near, normal
from rockwise.targets.archs import Arch
from rockwise.targets.matrix import instructions
from rockwise.tuning.accuracy import (
    Expected,
    expected_attention,
    expected_near,
)


@dataclass(frozen=True)
class Case:
    """It goes to other processes, so `make` has to pickle."""

    title: str
    make: Callable[[Random, Shape], Call]
    sizes: Shape

    def __str__(self) -> str:
        return f"{self.title}, {'x'.join(map(str, self.sizes))}"

    def call(self) -> Call:
        return self.make(np.random.default_rng(0), self.sizes)


def cases_for(arch: Arch, *, small: bool) -> list[Case]:
    """The large sizes fill a GPU, and so get the configs that real work gets. The small ones suit the simulator."""
    of, available = functools.partial, instructions(arch).values()
    narrow = dict.fromkeys(x.a_type.name for x in available if x.a_type.is_float and x.a_type.bits == 8)
    special = [*narrow, *(["tf32"] if any(x.is_tf32 for x in available) else [])]
    rows: list[tuple[str, Callable[[Random, Shape], Call], Shape, Shape]] = [
        ("pointwise math f32", _math, (1000, 1003), (9, 35)),
        ("pointwise transpose bf16", _transpose, (1000, 520), (72, 40)),
        ("pointwise literals f32", _literals, (4096, 40), (3, 40)),
        ("gather rows f16", _gather, (5000, 264), (20, 24)),
        ("scatter_add f32", _scatter_add, (5000, 100), (40, 9)),
        ("reduce rows f32", of(_sum, "f32", 1), (4096, 1000), (6, 1000)),
        ("reduce columns bf16", of(_sum, "bf16", 0), (4096, 1000), (100, 40)),
        ("reduce odd columns f16", of(_sum, "f16", 0), (4099, 4101), (100, 41)),
        ("reduce long rows f64", of(_sum, "f64", 1), (2, 3000001), (2, 3001)),
        ("reduce argmax f16", _argmax, (2048, 1000), (6, 200)),
        ("softmax bf16", of(_softmax, "bf16"), (1024, 4096), (3, 4096)),
        ("softmax short rows f32", of(_softmax, "f32"), (4096, 100), (10, 100)),
        ("layer_norm f16", _layer_norm, (2048, 768), (5, 768)),
        ("scan rows f32", of(_scan, 1), (4096, 1000), (6, 200)),
        ("scan long columns f32", of(_scan, 0), (100003, 32), (130, 8)),
        ("sort long rows f32", _argsort, (3, 20001), (3, 30)),
        ("topk bf16", _topk, (64, 50000), (3, 30)),
        ("kernel cumsum f32", _cumsum, (1000, 256), (6, 256)),
        ("gemm bf16 mk,nk", of(products.gemm, "bf16", "mk", "nk"), (4096, 4096, 1024), (72, 80, 136)),
        ("gemm f16 mk,kn", of(products.gemm, "f16", "mk", "kn"), (2000, 2040, 1000), (72, 80, 136)),
        ("gemm f16 km,kn batched", of(products.gemm, "f16", "km", "kn"), (6, 520, 264, 328), (2, 40, 24, 72)),
        ("gemm f16 unaligned", of(products.gemm, "f16", "mk", "kn"), (301, 203, 105), (35, 27, 41)),
        ("gemm bf16 few rows", of(products.gemm, "bf16", "mk", "nk"), (8, 4096, 4096), (8, 32, 1024)),
        *(
            (f"gemm {x} mk,nk", of(products.gemm, x, "mk", "nk"), (1040, 1008, 1056), (48, 32, 160))
            for x in ("f32", "f64", "i8", *special)
        ),
        ("gemm f16 gate and up", products.gated, (1000, 1024, 512), (20, 24, 40)),
        ("gemm f16 q, k and v", products.projections, (16, 512, 1024), (3, 16, 40)),
        ("gemm f16 of i8 weights", products.widened_weights, (8, 4096, 4096), (3, 40, 72)),
        ("grouped_matmul bf16 rows and k", products.grouped, (4000, 1024, 512), (50, 16, 24)),
        ("conv2d bf16", of(products.convolution, "bf16"), (128, 14, 128), (2, 4, 8)),
        ("conv2d f16 few images", of(products.convolution, "f16"), (3, 37, 72), (1, 5, 16)),
        ("conv2d f16 depthwise", products.depthwise, (16, 28, 144), (2, 4, 8)),
        ("conv2d f16 first layer", products.first_layer, (8, 112, 3), (1, 5, 3)),
        ("gemm f16 bias relu", products.linear, (1000, 1024, 512), (40, 48, 64)),
        ("packed 4-bit bf16 few rows", of(products.packed, "bf16", 4, 128), (3, 4000, 4096), (3, 40, 1024)),
        ("packed 4-bit f16", of(products.packed, "f16", 4, 32), (1000, 4100, 1056), (40, 70, 160)),
        ("packed 8-bit f16", of(products.packed, "f16", 8, 128), (16, 4096, 4096), (16, 24, 256)),
        ("scaled_matmul e2m1 e4m3", of(products.scaled_matmul, "e4m3", "e8m0"), (520, 512, 1024), (40, 32, 128)),
        ("scaled_matmul MXFP4", of(products.scaled_matmul, "e2m1", "e8m0"), (2100, 2500, 1056), (24, 32, 64)),
        ("scaled_matmul NVFP4", of(products.scaled_matmul, "e2m1", "e4m3"), (2100, 2500, 1040), (24, 32, 80)),
        *(
            (f"scaled_matmul {x} blocks", of(products.block_matmul, x), (1000, 1100, 2080), (40, 136, 288))
            for x in list(narrow)[:1]
        ),
        ("attention f16 causal", of(_attention, "f16", True, False), (2, 8, 1000, 64), (1, 2, 70, 64)),
        ("attention bf16", of(_attention, "bf16", False, False), (2, 8, 1024, 128), (1, 2, 40, 128)),
        ("attention f32", of(_attention, "f32", False, False), (1, 4, 300, 32), (1, 2, 20, 32)),
        ("attention f16 window as a mask", _masked_attention, (2, 4, 1000, 64), (1, 1, 140, 32)),
        ("attention bf16 causal backward", of(_attention, "bf16", True, True), (1, 8, 520, 128), (1, 2, 40, 32)),
    ]
    return [Case(title, make, little if small else large) for title, make, large, little in rows]


def _math(random: Random, shape: Shape) -> Call:
    def formula(library: Any, x: Any, y: Any) -> Any:
        return library.exp(x) * library.sin(y) + library.tanh(x) / library.sqrt(1 + y * y) + library.log(1 + x * x)

    x, y = (normal(random, shape, "f32") for _ in range(2))
    return near(lambda x, y: formula(rw, x, y), lambda x, y: formula(np, x, y), x, y)


def _transpose(random: Random, shape: Shape) -> Call:
    def add(x: Any, y: Any) -> Any:
        return x + y.T

    return near(add, add, normal(random, shape, "bf16"), normal(random, shape[::-1], "bf16"))


def _literals(random: Random, shape: Shape) -> Call:
    row = random.standard_normal(shape[1]).tolist()
    return near(lambda x: x * rw.asarray(row), lambda x: x * row, normal(random, shape, "f32"))


def _gather(random: Random, shape: Shape) -> Call:
    inputs = normal(random, shape, "f16"), random.integers(0, shape[0], shape[0])
    return near(lambda x, rows: rw.take(x, rows, 0), lambda x, rows: x[rows.astype(int)], *inputs)


def _scatter_add(random: Random, shape: Shape) -> Call:
    def reference(x: Any, rows: Any, terms: Any) -> Any:
        np.add.at(x, (rows.astype(int), np.arange(shape[1])), terms)
        return x

    inputs = normal(random, (7, shape[1]), "f32"), random.integers(0, 7, shape), normal(random, shape, "f32")
    return near(lambda x, rows, terms: rw.scatter_add(x, 0, rows, terms), reference, *inputs)


def _sum(name: str, axis: int, random: Random, shape: Shape) -> Call:
    dtype = as_dtype(name)

    def expect(x: Any) -> list[Expected]:
        return [expected_near(x.sum(axis), dtype, np.linalg.norm(x, axis=axis))]

    return Call(lambda x: rw.sum(x, axis), [normal(random, shape, dtype)], [((shape[1 - axis],), dtype)], expect)


def _argmax(random: Random, shape: Shape) -> Call:
    inputs, results = [normal(random, shape, "f16")], [(shape[:1], dtypes.i64)]
    return Call(lambda x: rw.argmax(x, 1), inputs, results, lambda x: [Expected(x.argmax(1).astype(float), 0.0)])


def _weights(scores: Any) -> Any:
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _softmax(dtype: str, random: Random, shape: Shape) -> Call:
    return near(lambda x: rw.softmax(x, -1), _weights, normal(random, shape, dtype))


def _layer_norm(random: Random, shape: Shape) -> Call:
    def reference(x: Any, weight: Any, bias: Any) -> Any:
        return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * weight + bias

    inputs = (normal(random, each, "f16") for each in (shape, shape[1:], shape[1:]))
    return near(lambda x, weight, bias: rw.layer_norm(x, weight, bias, eps=1e-5), reference, *inputs)


def _scan(axis: int, random: Random, shape: Shape) -> Call:
    """Small integers have exact sums in any order."""
    inputs, results = [random.integers(-8, 9, shape).astype(np.float32)], [(shape, dtypes.f32)]
    return Call(lambda x: rw.cumsum(x, axis), inputs, results, lambda x: [Expected(x.cumsum(axis), 0.0)])


def _argsort(random: Random, shape: Shape) -> Call:
    inputs, results = [normal(random, shape, "f32")], [(shape, dtypes.i64)]
    return Call(rw.argsort, inputs, results, lambda x: [Expected(x.argsort(stable=True).astype(float), 0.0)])


def _topk(random: Random, shape: Shape) -> Call:
    def expect(x: Any) -> list[Expected]:
        positions = (-x).argsort(stable=True)[:, :k]
        return [Expected(np.take_along_axis(x, positions, 1), 0.0), Expected(positions.astype(float), 0.0)]

    k = 20
    results = [((shape[0], k), dtype) for dtype in (dtypes.bf16, dtypes.i64)]
    return Call(lambda x: rw.topk(x, k), [normal(random, shape, "bf16")], results, expect)


def _cumsum(random: Random, shape: Shape) -> Call:
    def cumsum(x: rl.Input("f32", "m", "n"), y: rl.Output("f32", "m", "n")) -> None:  # type: ignore[valid-type]
        place = (rl.grid(rl.ceil_div(x.shape[0], 4)) * 4, 0), (4, shape[1])
        rl.store(rl.cumsum(rl.load(x.tile(*place)), 1), y.tile(*place))

    return near(rw.kernel(cumsum), lambda x: x.cumsum(1), normal(random, shape, "f32"))


def _attention(name: str, causal: bool, is_backward: bool, random: Random, sizes: Shape) -> Call:
    """Each head of k and v serves two of q's."""
    (batch, heads, length, size), dtype = sizes, as_dtype(name)
    shapes = [sizes, *[(batch, heads // 2, length, size)] * 2]

    def backward(q: Any, k: Any, v: Any, grad: Any) -> Any:
        return rw.attention_backward(
            grad, q, k, v, *rw.attention(q, k, v, causal=causal, return_lse=True), causal=causal
        )

    def expect(*inputs: Any) -> list[Expected]:
        q, k, *others = (x.reshape(batch, heads // 2, -1, length, size) for x in inputs)
        weights = _weights(np.where(np.tri(length, dtype=bool) | (not causal), q @ k.mT * size**-0.5, -np.inf))
        found = expected_attention(dtype, weights, q, k, *others)
        if dtype is dtypes.f32:  # Its error comes from the sums and the exponentials, and not from rounded weights.
            found = [expected_near(x.values, dtype) for x in found]
        return [Expected(*(x.reshape(batch, -1, length, size) for x in (y.values, y.tolerance))) for y in found]

    return Call(
        backward if is_backward else lambda q, k, v: rw.attention(q, k, v, causal=causal),
        [normal(random, shape, dtype) for shape in shapes + [sizes] * is_backward],
        [(shape, dtype) for shape in (shapes if is_backward else shapes[:1])],
        expect,
    )


def _masked_attention(random: Random, sizes: Shape) -> Call:
    """At the large size, the mask has blocks that are hidden, visible in part, and whole."""
    length, size = sizes[2:]
    mask = np.tri(length, dtype=bool) & ~np.tri(length, k=-length // 3, dtype=bool)

    def expect(q: Any, k: Any, v: Any, _: Any) -> Sequence[Expected]:
        return expected_attention(dtypes.f16, _weights(np.where(mask, q @ k.mT * size**-0.5, -np.inf)), q, k, v)

    inputs = [*(normal(random, sizes, "f16") for _ in "qkv"), mask]
    return Call(lambda q, k, v, mask: rw.attention(q, k, v, mask=mask), inputs, [(sizes, dtypes.f16)], expect)
