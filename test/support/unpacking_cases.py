"""Weights that are unpacked inside a GEMM, in several spellings. Each takes the module to compute with first.

The numbers are small integers, so every result is exact.
"""

import numpy as np

import rockwise as rw

ROWS, DEPTH = 70, 320


def interleaved_nibbles(module, x, octets, scales):
    codes = module.stack([octets >> 4, octets & 15], -1).reshape(*scales.shape, -1).astype(x.dtype)
    return x @ ((codes - 8) * scales[:, :, None]).reshape(ROWS, DEPTH).T


def signed_nibbles_on_the_left(module, x, octets):
    return module.stack([(octets << 4) >> 4, octets >> 4], -1).reshape(ROWS, DEPTH).astype(x.dtype) @ x.T


def words_with_shifts(module, x, words, shifts):
    return x @ ((words[:, :, None] >> shifts) & 15).reshape(ROWS, DEPTH).astype(x.dtype).T


def words_along_n(module, x, words):
    return x @ ((words[:, :, None] >> 4 * module.arange(8)) & 15).reshape(DEPTH, -1).astype(x.dtype)


def two_bits_in_a_table(module, x, octets, table):
    codes = module.stack([octets >> shift & 3 for shift in (0, 2, 4, 6)], -1).reshape(ROWS, DEPTH)
    return x @ module.take(table, codes.astype(np.int32), 0).T


def plain_bytes(module, x, codes, scales):
    return x @ (codes.astype(x.dtype) * scales).T


def bytes_around_their_middle(module, x, octets, scales):
    return x @ ((octets.astype(x.dtype) - 128) * scales).T


def signed_bytes_with_an_offset(module, x, codes, scales):
    return x @ ((codes.astype(x.dtype) + 3) * scales).T


def sources_of(function, dtype):
    random = np.random.default_rng(0)

    def draw(low, high, kind, *shape):
        return random.integers(low, high, shape).astype(kind)

    return {
        interleaved_nibbles: (draw(0, 256, np.uint8, ROWS, DEPTH // 2), draw(-2, 3, dtype, ROWS, DEPTH // 64)),
        signed_nibbles_on_the_left: (draw(-128, 128, np.int8, ROWS, DEPTH // 2),),
        words_with_shifts: (draw(-(2**31), 2**31, np.int32, ROWS, DEPTH // 8), np.arange(28, -1, -4, dtype=np.int32)),
        words_along_n: (draw(-(2**31), 2**31, np.int32, DEPTH, 12),),
        two_bits_in_a_table: (draw(0, 256, np.uint8, ROWS, DEPTH // 4), draw(-9, 9, dtype, 4)),
        plain_bytes: (draw(-128, 128, np.int8, ROWS, DEPTH), draw(-1, 2, dtype, ROWS, 1)),
        bytes_around_their_middle: (draw(0, 256, np.uint8, ROWS, DEPTH), draw(-1, 2, dtype, ROWS, 1)),
        signed_bytes_with_an_offset: (draw(-128, 128, np.int8, ROWS, DEPTH), draw(-1, 2, dtype, ROWS, 1)),
    }[function]


def check_unpacking(run, function, rows, dtype):
    """`run` calls a function with NumPy arrays somewhere."""
    arrays = np.random.default_rng(1).integers(-2, 3, (rows, DEPTH)).astype(dtype), *sources_of(function, dtype)
    expected = function(np, *(x.astype(np.float64) if x.dtype == dtype else x for x in arrays))
    fused = rw.fuse(lambda *tensors: function(rw, *tensors))
    np.testing.assert_array_equal(run(fused, *arrays), expected.astype(dtype), strict=True)


SPELLINGS = [
    interleaved_nibbles,
    signed_nibbles_on_the_left,
    words_with_shifts,
    words_along_n,
    two_bits_in_a_table,
    plain_bytes,
    bytes_around_their_middle,
    signed_bytes_with_an_offset,
]
