"""A GEMM from blockwise ops. It runs on any arch: on a GPU with device arrays, and in the simulator with host ones."""

import numpy as np

import rockwise as rw
from rockwise import lang as rl

BLOCK_M, BLOCK_N, BLOCK_K = 128, 256, 64


# On Hopper, two blocks form a cluster and share their tiles of b.
@rw.kernel(threads=256, cluster=2)
def gemm(a: rl.Input("f16", "m", "k"), b: rl.Input("f16", "k", "n"), c: rl.Output("f16", "m", "n")):
    for row, column in rl.tiles(c.shape, (BLOCK_M, BLOCK_N)):
        sums = rl.accumulator((BLOCK_M, BLOCK_N), a.dtype)
        for step in rl.pipelined(rl.ceil_div(a.shape[1], BLOCK_K)):
            # Tiles may hang over the edge: loads give zeros there, and stores are dropped.
            a_tile = a.tile((row, step * BLOCK_K), (BLOCK_M, BLOCK_K))
            b_tile = b.tile((step * BLOCK_K, column), (BLOCK_K, BLOCK_N))
            # Up to four steps are on their way to LDS at once, by TMA, cp.async or registers.
            a_tile, b_tile = rl.prefetch_operands(sums, a_tile, b_tile, depth=4)
            rl.gemm(a_tile, b_tile, sums)
        rl.store(sums, c.tile((row, column), (BLOCK_M, BLOCK_N)))


def main():
    random = np.random.default_rng(0)
    a = random.standard_normal((300, 200)).astype(np.float16)
    b = random.standard_normal((200, 264)).astype(np.float16)
    expected = a.astype(np.float64) @ b.astype(np.float64)
    for arch in ("gfx942", "sm_90a"):
        with rw.simulate(arch):
            np.testing.assert_allclose(gemm(a, b), expected, rtol=1e-3, atol=1e-3)
        print(f"{arch}: the product matches float64")


if __name__ == "__main__":
    main()
