"""The calls that `rockwise check` makes, each with its reference in float64."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import rockwise as rw
from rockwise import lang as rl
from rockwise.base import dtypes
from rockwise.base.dtypes import DType, as_dtype
from rockwise.base.matmul_rules import dtype_and_precision, result_dtype
from rockwise.ops.convolution.functions import convolution_of
from rockwise.targets.archs import Arch
from rockwise.targets.matrix import instructions
from rockwise.tuning.accuracy import (
    Expected,
    expected_attention,
    expected_near,
    expected_product,
    representable_in_tf32,
)

_Shape = tuple[int, ...]
_Random = np.random.Generator


class Call(NamedTuple):
    function: Callable[..., Any]  # Of tensor functions. It gives one result, or a tuple.
    inputs: Sequence[np.ndarray[Any, Any]]
    results: Sequence[tuple[_Shape, DType]]
    expect: Callable[..., Sequence[Expected]]  # From the inputs in float64.


@dataclass(frozen=True)
class Case:
    """It goes to other processes, so `make` has to pickle."""

    title: str
    make: Callable[[_Random, _Shape], Call]
    sizes: _Shape

    def __str__(self) -> str:
        return f"{self.title}, {'x'.join(map(str, self.sizes))}"

    def call(self) -> Call:
        return self.make(np.random.default_rng(0), self.sizes)


def cases_for(arch: Arch, *, small: bool) -> list[Case]:
    """The large sizes fill a GPU, and so get the configs that real work gets. The small ones suit the simulator."""
    of, available = functools.partial, instructions(arch).values()
    narrow = dict.fromkeys(x.a_type.name for x in available if x.a_type.is_float and x.a_type.bits == 8)
    special = [*narrow, *(["tf32"] if any(x.is_tf32 for x in available) else [])]
    rows: list[tuple[str, Callable[[_Random, _Shape], Call], _Shape, _Shape]] = [
        ("pointwise math f32", _math, (1000, 1003), (9, 35)),
        ("pointwise transpose bf16", _transpose, (1000, 520), (72, 40)),
        ("pointwise literals f32", _literals, (4096, 40), (3, 40)),
        ("gather rows f16", _gather, (5000, 264), (20, 24)),
        ("scatter_add f32", _scatter_add, (5000, 100), (40, 9)),
        ("reduce rows f32", of(_sum, "f32", 1), (4096, 1000), (6, 1000)),
        ("reduce columns bf16", of(_sum, "bf16", 0), (4096, 1000), (100, 40)),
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
        ("gemm bf16 mk,nk", of(_gemm, "bf16", "mk", "nk"), (4096, 4096, 1024), (72, 80, 136)),
        ("gemm f16 mk,kn", of(_gemm, "f16", "mk", "kn"), (2000, 2040, 1000), (72, 80, 136)),
        ("gemm f16 km,kn batched", of(_gemm, "f16", "km", "kn"), (6, 520, 264, 328), (2, 40, 24, 72)),
        ("gemm f16 unaligned", of(_gemm, "f16", "mk", "kn"), (301, 203, 105), (35, 27, 41)),
        ("gemm bf16 few rows", of(_gemm, "bf16", "mk", "nk"), (8, 4096, 4096), (8, 32, 1024)),
        *(
            (f"gemm {x} mk,nk", of(_gemm, x, "mk", "nk"), (1040, 1008, 1056), (48, 32, 160))
            for x in ("f32", "f64", "i8", *special)
        ),
        ("gemm f16 gate and up", _gated, (1000, 1024, 512), (20, 24, 40)),
        ("gemm f16 of i8 weights", _widened_weights, (8, 4096, 4096), (3, 40, 72)),
        ("grouped_matmul bf16 rows and k", _grouped, (4000, 1024, 512), (50, 16, 24)),
        ("conv2d bf16", of(_convolution, "bf16"), (128, 14, 128), (2, 4, 8)),
        ("conv2d f16 few images", of(_convolution, "f16"), (3, 37, 72), (1, 5, 16)),
        ("conv2d f16 depthwise", _depthwise, (16, 28, 144), (2, 4, 8)),
        ("gemm f16 bias relu", _linear, (1000, 1024, 512), (40, 48, 64)),
        ("packed 4-bit bf16 few rows", of(_packed, "bf16", 4, 128), (3, 4000, 4096), (3, 40, 1024)),
        ("packed 4-bit f16", of(_packed, "f16", 4, 32), (1000, 4100, 1056), (40, 70, 160)),
        ("packed 8-bit f16", of(_packed, "f16", 8, 128), (16, 4096, 4096), (16, 24, 256)),
        ("scaled_matmul e2m1 e4m3", _scaled_matmul, (520, 512, 1024), (40, 32, 128)),
        *(
            (f"scaled_matmul {x} blocks", of(_block_matmul, x), (1000, 1100, 2080), (40, 136, 288))
            for x in list(narrow)[:1]
        ),
        ("attention f16 causal", of(_attention, "f16", True, False), (2, 8, 1000, 64), (1, 2, 70, 64)),
        ("attention bf16", of(_attention, "bf16", False, False), (2, 8, 1024, 128), (1, 2, 40, 128)),
        ("attention f32", of(_attention, "f32", False, False), (1, 4, 300, 32), (1, 2, 20, 32)),
        ("attention f16 window as a mask", _masked_attention, (2, 4, 1000, 64), (1, 1, 140, 32)),
        ("attention bf16 causal backward", of(_attention, "bf16", True, True), (1, 8, 520, 128), (1, 2, 40, 32)),
    ]
    return [Case(title, make, little if small else large) for title, make, large, little in rows]


def _normal(random: _Random, shape: _Shape, dtype: DType | str) -> np.ndarray[Any, Any]:
    dtype = as_dtype(dtype)
    return random.standard_normal(shape, np.float64 if dtype.bits == 64 else np.float32).astype(dtype.numpy)


def _near(function: Callable[..., Any], reference: Callable[..., Any], *inputs: Any) -> Call:
    """For a result with the shape and the dtype of the first input."""
    dtype = as_dtype(inputs[0].dtype)
    return Call(function, inputs, [(inputs[0].shape, dtype)], lambda *wide: [expected_near(reference(*wide), dtype)])


def _math(random: _Random, shape: _Shape) -> Call:
    def formula(library: Any, x: Any, y: Any) -> Any:
        return library.exp(x) * library.sin(y) + library.tanh(x) / library.sqrt(1 + y * y) + library.log(1 + x * x)

    x, y = (_normal(random, shape, "f32") for _ in range(2))
    return _near(lambda x, y: formula(rw, x, y), lambda x, y: formula(np, x, y), x, y)


def _transpose(random: _Random, shape: _Shape) -> Call:
    def add(x: Any, y: Any) -> Any:
        return x + y.T

    return _near(add, add, _normal(random, shape, "bf16"), _normal(random, shape[::-1], "bf16"))


def _literals(random: _Random, shape: _Shape) -> Call:
    row = random.standard_normal(shape[1]).tolist()
    return _near(lambda x: x * rw.asarray(row), lambda x: x * row, _normal(random, shape, "f32"))


def _gather(random: _Random, shape: _Shape) -> Call:
    inputs = _normal(random, shape, "f16"), random.integers(0, shape[0], shape[0])
    return _near(lambda x, rows: rw.take(x, rows, 0), lambda x, rows: x[rows.astype(int)], *inputs)


def _scatter_add(random: _Random, shape: _Shape) -> Call:
    def reference(x: Any, rows: Any, terms: Any) -> Any:
        np.add.at(x, (rows.astype(int), np.arange(shape[1])), terms)
        return x

    inputs = _normal(random, (7, shape[1]), "f32"), random.integers(0, 7, shape), _normal(random, shape, "f32")
    return _near(lambda x, rows, terms: rw.scatter_add(x, 0, rows, terms), reference, *inputs)


def _sum(name: str, axis: int, random: _Random, shape: _Shape) -> Call:
    dtype = as_dtype(name)

    def expect(x: Any) -> list[Expected]:
        return [expected_near(x.sum(axis), dtype, np.linalg.norm(x, axis=axis))]

    return Call(lambda x: rw.sum(x, axis), [_normal(random, shape, dtype)], [((shape[1 - axis],), dtype)], expect)


def _argmax(random: _Random, shape: _Shape) -> Call:
    inputs, results = [_normal(random, shape, "f16")], [(shape[:1], dtypes.i64)]
    return Call(lambda x: rw.argmax(x, 1), inputs, results, lambda x: [Expected(x.argmax(1).astype(float), 0.0)])


def _weights(scores: Any) -> Any:
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _softmax(dtype: str, random: _Random, shape: _Shape) -> Call:
    return _near(lambda x: rw.softmax(x, -1), _weights, _normal(random, shape, dtype))


def _layer_norm(random: _Random, shape: _Shape) -> Call:
    def reference(x: Any, weight: Any, bias: Any) -> Any:
        return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * weight + bias

    inputs = (_normal(random, each, "f16") for each in (shape, shape[1:], shape[1:]))
    return _near(lambda x, weight, bias: rw.layer_norm(x, weight, bias, eps=1e-5), reference, *inputs)


def _scan(axis: int, random: _Random, shape: _Shape) -> Call:
    """Small integers have exact sums in any order."""
    inputs, results = [random.integers(-8, 9, shape).astype(np.float32)], [(shape, dtypes.f32)]
    return Call(lambda x: rw.cumsum(x, axis), inputs, results, lambda x: [Expected(x.cumsum(axis), 0.0)])


def _argsort(random: _Random, shape: _Shape) -> Call:
    inputs, results = [_normal(random, shape, "f32")], [(shape, dtypes.i64)]
    return Call(rw.argsort, inputs, results, lambda x: [Expected(x.argsort(stable=True).astype(float), 0.0)])


def _topk(random: _Random, shape: _Shape) -> Call:
    def expect(x: Any) -> list[Expected]:
        positions = (-x).argsort(stable=True)[:, :k]
        return [Expected(np.take_along_axis(x, positions, 1), 0.0), Expected(positions.astype(float), 0.0)]

    k = 20
    results = [((shape[0], k), dtype) for dtype in (dtypes.bf16, dtypes.i64)]
    return Call(lambda x: rw.topk(x, k), [_normal(random, shape, "bf16")], results, expect)


def _cumsum(random: _Random, shape: _Shape) -> Call:
    def cumsum(x: rl.Input("f32", "m", "n"), y: rl.Output("f32", "m", "n")) -> None:  # type: ignore[valid-type]
        place = (rl.grid(rl.ceil_div(x.shape[0], 4)) * 4, 0), (4, shape[1])
        rl.store(rl.cumsum(rl.load(x.tile(*place)), 1), y.tile(*place))

    return _near(rw.kernel(cumsum), lambda x: x.cumsum(1), _normal(random, shape, "f32"))


def _gemm(name: str, a_layout: str, b_layout: str, random: _Random, sizes: _Shape) -> Call:
    (dtype, precision), (*batch, m, n, k) = dtype_and_precision(name), sizes

    def operand(axes: str, layout: str) -> Any:
        shape = (*batch, *({"m": m, "n": n, "k": k}[axis] for axis in layout))
        stored = _normal(random, shape, dtype) if dtype.is_float else random.integers(-128, 128, shape, np.int8)
        stored = representable_in_tf32(stored, np) if precision else stored
        return stored if layout == axes else stored.mT

    return Call(
        lambda a, b: rw.matmul(a, b, precision=precision),
        [operand("mk", a_layout), operand("kn", b_layout)],
        [((*batch, m, n), result_dtype(dtype))],
        lambda a, b: [expected_product(a, b, dtype, result_dtype(dtype))],
    )


def _linear(random: _Random, sizes: _Shape) -> Call:
    def expect(x: Any, weight: Any, bias: Any) -> list[Expected]:
        product = expected_product(x, weight.T, dtypes.f16, dtypes.f32)
        result = expected_near(np.maximum(product.values + bias, 0), dtypes.f16)
        return [Expected(result.values, result.tolerance + product.tolerance)]

    m, n, k = sizes
    inputs = [_normal(random, shape, "f16") for shape in [(m, k), (n, k), (n,)]]
    return Call(lambda *operands: rw.relu(rw.linear(*operands)), inputs, [((m, n), dtypes.f16)], expect)


def _packed(name: str, bits: int, group: int, random: _Random, sizes: _Shape) -> Call:
    (m, n, k), dtype = sizes, as_dtype(name)
    codes, zeros = (random.integers(0, 1 << bits, (n, length), np.uint8) for length in (k, k // group))
    scales = (random.uniform(1, 2, zeros.shape) / 2**bits).astype(dtype.numpy)
    packed = rw.pack_weight(codes, scales, zeros, bits=bits)

    def expect(x: Any, *_: Any) -> list[Expected]:
        weights = (codes - zeros.astype(np.float32).repeat(group, 1)) * scales.astype(np.float32).repeat(group, 1)
        return [expected_product(x, weights.astype(dtype.numpy).astype(float).T, dtype, dtype)]

    def linear(x: Any, *arrays: Any) -> Any:
        return rw.linear(x, rw.PackedWeight(*arrays, None, n, k, group, bits))

    return Call(linear, [_normal(random, (m, k), dtype), *packed[:3]], [((m, n), dtype)], expect)


def _gated(random: _Random, sizes: _Shape) -> Call:
    def expect(x: Any, *weights: Any) -> list[Expected]:
        gate, up = (expected_product(x, w.T, dtypes.f16, dtypes.f32) for w in weights)
        result = expected_near(np.maximum(gate.values, 0) - up.values, dtypes.f16)
        return [Expected(result.values, result.tolerance + gate.tolerance + up.tolerance)]

    m, n, k = sizes
    inputs = [_normal(random, shape, "f16") for shape in [(m, k), (n, k), (n, k)]]
    return Call(lambda x, gate, up: rw.relu(x @ gate.T) - x @ up.T, inputs, [((m, n), dtypes.f16)], expect)


def _widened_weights(random: _Random, sizes: _Shape) -> Call:
    (m, n, k), dtype = sizes, dtypes.f16
    inputs = _normal(random, (m, k), dtype), random.integers(-8, 8, (n, k), np.int8)
    return Call(
        lambda x, w: x @ w.astype(dtype).T,
        inputs,
        [((m, n), dtype)],
        lambda x, w: [expected_product(x, w.T, dtype, dtype)],
    )


def _grouped(random: _Random, sizes: _Shape) -> Call:
    (m, n, k), dtype = sizes, dtypes.bf16
    ends = np.array([m // 3, m // 3, m - 1, m], np.int32)
    spans = list(map(slice, [0, *ends], ends))

    def products(a: Any, w: Any, grad: Any, ends: Any) -> Any:
        return rw.grouped_matmul(a, w.mT, ends), rw.grouped_matmul(grad.T, a, ends)

    def expect(a: Any, w: Any, grad: Any, _: Any) -> list[Expected]:
        by_rows = [expected_product(a[x], y.T, dtype, dtype) for x, y in zip(spans, w, strict=True)]
        by_terms = [expected_product(grad[x].T, a[x], dtype, dtype) for x in spans]
        pairs = (np.concatenate, by_rows), (np.stack, by_terms)
        return [Expected(join([x.values for x in parts]), join([x.tolerance for x in parts])) for join, parts in pairs]

    inputs = [*(_normal(random, shape, dtype) for shape in [(m, k), (len(ends), n, k), (m, n)]), ends]
    return Call(products, inputs, [((m, n), dtype), ((len(ends), n, k), dtype)], expect)


def _windows(images: Any) -> Any:
    """Of 3 x 3, as (pixels, channels, taps), for images with their channels last."""
    padded = np.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)])
    return np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2)).reshape(-1, images.shape[3], 9)


def _convolution(name: str, random: _Random, sizes: _Shape) -> Call:
    """The result, and the gradient of the weights if the images were also the result's gradient."""
    (batch, side, channels), dtype = sizes, as_dtype(name)

    def both(x: Any, w: Any) -> Any:
        x, w = x.permute(0, 3, 1, 2), w.reshape(channels, channels, 3, 3)
        of_weights = convolution_of(w, 1, 1, 1, 1, None, False)[0].of_weights(x, x)
        return rw.conv2d(x, w, padding=1).permute(0, 2, 3, 1).reshape(-1, channels), of_weights.reshape(channels, -1)

    def expect(x: Any, w: Any) -> list[Expected]:
        unfolded, pixels = _windows(x).reshape(-1, 9 * channels), x.reshape(-1, channels)
        return [expected_product(unfolded, w.T, dtype, dtype), expected_product(pixels.T, unfolded, dtype, dtypes.f32)]

    x, w = _normal(random, (batch, side, side, channels), dtype), _normal(random, (channels, 9 * channels), dtype)
    return Call(both, [x, w], [((batch * side * side, channels), dtype), (w.shape, dtypes.f32)], expect)


def _depthwise(random: _Random, sizes: _Shape) -> Call:
    batch, side, channels = sizes

    def convolved(x: Any, w: Any) -> Any:
        y = rw.conv2d(x.permute(0, 3, 1, 2), w.reshape(channels, 1, 3, 3), padding=1, groups=channels)
        return y.permute(0, 2, 3, 1)

    x, w = _normal(random, (batch, side, side, channels), "f16"), _normal(random, (channels, 9), "f16")
    return _near(convolved, lambda x, w: (_windows(x) * w).sum(2).reshape(x.shape), x, w)


def _scaled_matmul(random: _Random, sizes: _Shape) -> Call:
    def scales(*shape: int) -> Any:
        return (2.0 ** random.integers(-2, 3, shape)).astype(dtypes.e8m0.numpy)

    def expect(a: Any, a_scale: Any, b: Any, b_scale: Any) -> list[Expected]:
        return [expected_product(a * a_scale.repeat(32, 1), b * b_scale.repeat(32, 0), dtypes.e4m3, dtypes.f32)]

    m, n, k = sizes
    inputs = [
        _normal(random, (m, k), "e2m1"),
        scales(m, k // 32),
        _normal(random, (n, k), "e4m3").T,
        scales(k // 32, n),
    ]
    return Call(rw.scaled_matmul, inputs, [((m, n), dtypes.f32)], expect)


def _block_matmul(name: str, random: _Random, sizes: _Shape) -> Call:
    def expect(a: Any, a_scale: Any, b: Any, b_scale: Any) -> list[Expected]:
        a, b = a * a_scale.repeat(128, 1)[:, :k], b * b_scale.repeat(128, 0).repeat(128, 1)[:k, :n]
        return [expected_product(a, b, as_dtype(name), dtypes.f32)]

    m, n, k = sizes
    a_scale, b_scale = (random.uniform(0.5, 2, (x, -(-k // 128))).astype(np.float32) for x in (m, -(-n // 128)))
    inputs = [_normal(random, (m, k), name), a_scale, _normal(random, (n, k), name).T, b_scale.T]
    return Call(rw.scaled_matmul, inputs, [((m, n), dtypes.f32)], expect)


def _attention(name: str, causal: bool, is_backward: bool, random: _Random, sizes: _Shape) -> Call:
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
        [_normal(random, shape, dtype) for shape in shapes + [sizes] * is_backward],
        [(shape, dtype) for shape in (shapes if is_backward else shapes[:1])],
        expect,
    )


def _masked_attention(random: _Random, sizes: _Shape) -> Call:
    """At the large size, the mask has blocks that are hidden, visible in part, and whole."""
    length, size = sizes[2:]
    mask = np.tri(length, dtype=bool) & ~np.tri(length, k=-length // 3, dtype=bool)

    def expect(q: Any, k: Any, v: Any, _: Any) -> Sequence[Expected]:
        return expected_attention(dtypes.f16, _weights(np.where(mask, q @ k.mT * size**-0.5, -np.inf)), q, k, v)

    inputs = [*(_normal(random, sizes, "f16") for _ in "qkv"), mask]
    return Call(lambda q, k, v, mask: rw.attention(q, k, v, mask=mask), inputs, [(sizes, dtypes.f16)], expect)
