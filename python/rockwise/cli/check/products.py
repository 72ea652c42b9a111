"""The cases of `rockwise check` that are matmuls or convolutions."""

from __future__ import annotations

from typing import Any

import numpy as np

import rockwise as rw
from rockwise.base import dtypes
from rockwise.base.dtypes import as_dtype
from rockwise.base.matmul_rules import dtype_and_precision, result_dtype
from rockwise.cli.check.calls import Call, Random, Shape, normal
from rockwise.ops.convolution.functions import convolution_of
from rockwise.targets.matrix import SCALE_BLOCKS
from rockwise.tuning.accuracy import (
    Expected,
    expected_near,
    expected_product,
    representable_in_tf32,
)


def gemm(name: str, a_layout: str, b_layout: str, random: Random, sizes: Shape) -> Call:
    (dtype, precision), (*batch, m, n, k) = dtype_and_precision(name), sizes

    def operand(axes: str, layout: str) -> Any:
        shape = (*batch, *({"m": m, "n": n, "k": k}[axis] for axis in layout))
        stored = normal(random, shape, dtype) if dtype.is_float else random.integers(-128, 128, shape, np.int8)
        stored = representable_in_tf32(stored, np) if precision else stored
        return stored if layout == axes else stored.mT

    return Call(
        lambda a, b: rw.matmul(a, b, precision=precision),
        [operand("mk", a_layout), operand("kn", b_layout)],
        [((*batch, m, n), result_dtype(dtype))],
        lambda a, b: [expected_product(a, b, dtype, result_dtype(dtype))],
    )


def linear(random: Random, sizes: Shape) -> Call:
    def expect(x: Any, weight: Any, bias: Any) -> list[Expected]:
        product = expected_product(x, weight.T, dtypes.f16, dtypes.f32)
        result = expected_near(np.maximum(product.values + bias, 0), dtypes.f16)
        return [Expected(result.values, result.tolerance + product.tolerance)]

    m, n, k = sizes
    inputs = [normal(random, shape, "f16") for shape in [(m, k), (n, k), (n,)]]
    return Call(lambda *operands: rw.relu(rw.linear(*operands)), inputs, [((m, n), dtypes.f16)], expect)


def packed(name: str, bits: int, group: int, random: Random, sizes: Shape) -> Call:
    (m, n, k), dtype = sizes, as_dtype(name)
    codes, zeros = (random.integers(0, 1 << bits, (n, length), np.uint8) for length in (k, k // group))
    scales = (random.uniform(1, 2, zeros.shape) / 2**bits).astype(dtype.numpy)
    weight = rw.pack_weight(codes, scales, zeros, bits=bits)

    def expect(x: Any, *_: Any) -> list[Expected]:
        weights = (codes - zeros.astype(np.float32).repeat(group, 1)) * scales.astype(np.float32).repeat(group, 1)
        return [expected_product(x, weights.astype(dtype.numpy).astype(float).T, dtype, dtype)]

    def layer(x: Any, *arrays: Any) -> Any:
        return rw.linear(x, rw.PackedWeight(*arrays, None, n, k, group, bits))

    return Call(layer, [normal(random, (m, k), dtype), *weight[:3]], [((m, n), dtype)], expect)


def projections(random: Random, sizes: Shape) -> Call:
    def expect(x: Any, *weights: Any) -> list[Expected]:
        return [expected_product(x, w.T, dtypes.f16, dtypes.f16) for w in weights]

    m, n, k = sizes
    inputs = [normal(random, (rows, k), "f16") for rows in (m, 2 * n, n, n)]
    outputs = [((m, len(w)), dtypes.f16) for w in inputs[1:]]
    return Call(lambda x, *weights: tuple(x @ w.T for w in weights), inputs, outputs, expect)


def gated(random: Random, sizes: Shape) -> Call:
    def expect(x: Any, *weights: Any) -> list[Expected]:
        gate, up = (expected_product(x, w.T, dtypes.f16, dtypes.f32) for w in weights)
        result = expected_near(np.maximum(gate.values, 0) - up.values, dtypes.f16)
        return [Expected(result.values, result.tolerance + gate.tolerance + up.tolerance)]

    m, n, k = sizes
    inputs = [normal(random, shape, "f16") for shape in [(m, k), (n, k), (n, k)]]
    return Call(lambda x, gate, up: rw.relu(x @ gate.T) - x @ up.T, inputs, [((m, n), dtypes.f16)], expect)


def widened_weights(random: Random, sizes: Shape) -> Call:
    (m, n, k), dtype = sizes, dtypes.f16
    inputs = normal(random, (m, k), dtype), random.integers(-8, 8, (n, k), np.int8)
    return Call(
        lambda x, w: x @ w.astype(dtype).T,
        inputs,
        [((m, n), dtype)],
        lambda x, w: [expected_product(x, w.T, dtype, dtype)],
    )


def grouped(random: Random, sizes: Shape) -> Call:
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

    inputs = [*(normal(random, shape, dtype) for shape in [(m, k), (len(ends), n, k), (m, n)]), ends]
    return Call(products, inputs, [((m, n), dtype), ((len(ends), n, k), dtype)], expect)


def _windows(images: Any) -> Any:
    """Of 3 x 3, as (pixels, channels, taps), for images with their channels last."""
    padded = np.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)])
    return np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2)).reshape(-1, images.shape[3], 9)


def convolution(name: str, random: Random, sizes: Shape, groups: int = 1, results: int | None = None) -> Call:
    """The result, and the gradient of the weights."""
    (batch, side, channels), dtype = sizes, as_dtype(name)
    results, pixels = results or channels, batch * side * side

    def both(x: Any, w: Any, grad: Any) -> Any:
        x, w, grad = x.permute(0, 3, 1, 2), w.reshape(results, -1, 3, 3), grad.permute(0, 3, 1, 2)
        of_weights = convolution_of(w, 1, 1, 1, groups, None, False)[0].of_weights(grad, x)
        y = rw.conv2d(x, w, padding=1, groups=groups).permute(0, 2, 3, 1)
        return y.reshape(pixels, groups, -1).permute(1, 0, 2), of_weights.reshape(groups, results // groups, -1)

    def expect(x: Any, w: Any, grad: Any) -> list[Expected]:
        unfolded, grads = (each.reshape(pixels, groups, -1).swapaxes(0, 1) for each in (_windows(x), grad))
        of_y = expected_product(unfolded, w.swapaxes(1, 2), dtype, dtype)
        return [of_y, expected_product(grads.swapaxes(1, 2), unfolded, dtype, dtypes.f32)]

    x, grad = (normal(random, (batch, side, side, count), dtype) for count in (channels, results))
    w = normal(random, (groups, results // groups, 9 * channels // groups), dtype)
    return Call(both, [x, w, grad], [((groups, pixels, results // groups), dtype), (w.shape, dtypes.f32)], expect)


def depthwise(random: Random, sizes: Shape) -> Call:
    return convolution("f16", random, sizes, groups=sizes[2])


def first_layer(random: Random, sizes: Shape) -> Call:
    return convolution("f16", random, sizes, results=32)


def scaled_matmul(b_type: str, scale_type: str, random: Random, sizes: Shape) -> Call:
    (m, n, k), block = sizes, SCALE_BLOCKS[as_dtype(scale_type)]

    def scales(*shape: int) -> Any:
        return (2.0 ** random.uniform(-2, 2, shape)).astype(as_dtype(scale_type).numpy)

    def expect(a: Any, a_scale: Any, b: Any, b_scale: Any) -> list[Expected]:
        return [expected_product(a * a_scale.repeat(block, 1), b * b_scale.repeat(block, 0), dtypes.e4m3, dtypes.f32)]

    a, w = normal(random, (m, k), "e2m1"), normal(random, (n, k), b_type)
    inputs = [a, scales(m, k // block), w.T, scales(k // block, n)]
    return Call(rw.scaled_matmul, inputs, [((m, n), dtypes.f32)], expect)


def block_matmul(name: str, random: Random, sizes: Shape) -> Call:
    def expect(a: Any, a_scale: Any, b: Any, b_scale: Any) -> list[Expected]:
        a, b = a * a_scale.repeat(128, 1)[:, :k], b * b_scale.repeat(128, 0).repeat(128, 1)[:k, :n]
        return [expected_product(a, b, as_dtype(name), dtypes.f32)]

    m, n, k = sizes
    a_scale, b_scale = (random.uniform(0.5, 2, (x, -(-k // 128))).astype(np.float32) for x in (m, -(-n // 128)))
    inputs = [normal(random, (m, k), name), a_scale, normal(random, (n, k), name).T, b_scale.T]
    return Call(rw.scaled_matmul, inputs, [((m, n), dtypes.f32)], expect)
