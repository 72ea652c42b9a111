"""Quantised weights, and checkpoints of them that are packed one field at a time."""

import ml_dtypes
import numpy as np

FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32}


def quantised(n, k, group, bits=4, dtype="f16", zeros="whole"):
    """Codes, scales and zero points."""
    random, shape = np.random.default_rng([n, k, group]), (n, k // group)
    scales = random.uniform(1, 2, shape) * random.choice([-1, 1], shape) / 2**bits
    points = {"whole": random.integers(0, 2**bits, shape), "fractions": random.uniform(-1, 2**bits, shape), None: None}
    return random.integers(0, 2**bits, (n, k), np.uint8), scales.astype(FLOATS[dtype]), points[zeros]


def dequantised(codes, scales, zeros, bits, dtype):
    """Rounded to the dtype, and then in float64."""
    group = codes.shape[1] // scales.shape[1]
    points = np.float32(2 ** (bits - 1)) if zeros is None else zeros.astype(np.float32).repeat(group, 1)
    return ((codes - points) * scales.astype(np.float32).repeat(group, 1)).astype(dtype).astype(np.float64)


def assert_is_linear(y, x, weights, bias=0):
    wide = x.astype(np.float64)
    exact = wide @ weights.T + np.asarray(bias, np.float64)
    bound = float(ml_dtypes.finfo(x.dtype).eps) / 2 * abs(exact) + 2.0**-21 * (abs(wide) @ abs(weights.T) + 1)
    assert y.dtype == x.dtype and y.shape == exact.shape
    assert (abs(y.astype(np.float64) - exact) <= bound).all()


def _words_along_rows(matrix, bits, order):
    """Field i of a word holds the element `order[i]` of its run."""
    words = np.zeros((len(matrix), matrix.shape[1] // len(order)), np.uint32)
    for row, word in np.ndindex(words.shape):
        values = [int(matrix[row, word * len(order) + each]) % 2**bits for each in order]
        words[row, word] = sum(value * 2 ** (bits * field) for field, value in enumerate(values))
    return words.view(np.int32)


def as_gptq(codes, scales, zeros, bits, less=1):
    order, stored = range(32 // bits), zeros.T - less
    return _words_along_rows(codes, bits, order).T.copy(), scales.T.copy(), _words_along_rows(stored, bits, order)


def as_awq(codes, scales, zeros):
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return _words_along_rows(codes.T, 4, order), scales.T.copy(), _words_along_rows(zeros.T, 4, order)
