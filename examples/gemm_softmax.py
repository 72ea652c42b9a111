"""softmax(a @ b) for up to 128 columns. The reductions work straight on the matrix cores' accumulator."""

import math

import numpy as np

import rockwise as rw
from rockwise import lang as rl

ROWS, COLUMNS, BLOCK_K = 128, 128, 32


@rw.kernel(threads=256, requires=f"n <= {COLUMNS}")
def gemm_softmax(a: rl.Input("f16", "m", "k"), b: rl.Input("f16", "k", "n"), y: rl.Output("f32", "m", "n")):
    row = rl.grid(rl.ceil_div(a.shape[0], ROWS)) * ROWS
    scores = rl.accumulator((ROWS, COLUMNS), a.dtype)
    for step in rl.pipelined(rl.ceil_div(a.shape[1], BLOCK_K)):
        a_tile = a.tile((row, step * BLOCK_K), (ROWS, BLOCK_K))
        b_tile = b.tile((step * BLOCK_K, 0), (BLOCK_K, COLUMNS))
        rl.gemm(*rl.prefetch_operands(scores, a_tile, b_tile, depth=3), scores)
    scores = rl.where(rl.coordinates(scores, axis=1) < b.shape[1], scores, -math.inf)
    weights = rl.exp(scores - rl.max(scores, axis=1))
    rl.store(weights / rl.sum(weights, axis=1), y.tile((row, 0), (ROWS, COLUMNS)))


def main():
    random = np.random.default_rng(0)
    a = (random.standard_normal((200, 72)) / 4).astype(np.float16)
    b = random.standard_normal((72, 104)).astype(np.float16)
    weights = np.exp(a.astype(np.float64) @ b.astype(np.float64))
    expected = weights / weights.sum(axis=1, keepdims=True)
    for arch in ("gfx942", "sm_90a"):
        with rw.simulate(arch):
            np.testing.assert_allclose(gemm_softmax(a, b), expected, rtol=1e-4)
        print(f"{arch}: the softmax of the product matches float64")


if __name__ == "__main__":
    main()
