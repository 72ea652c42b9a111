"""`x @ w.T` for 4-bit weights with a scale for each 128 of them. The weights are unpacked in registers."""

import numpy as np

import rockwise as rw
from rockwise import lang as rl

BLOCK_M, BLOCK_N, GROUP = 32, 128, 128


@rw.kernel(threads=256)
def int4_gemm(
    x: rl.Input("f16", "m", "128 * groups"),
    packed: rl.Input("u32", "n", "16 * groups"),  # Eight weights to a word, lowest bits first.
    scales: rl.Input("f16", "n", "groups"),
    y: rl.Output("f16", "m", "n"),
):
    for row, column in rl.tiles(y.shape, (BLOCK_M, BLOCK_N)):
        # Hopper takes only its first operand from registers, so the operands swap. Each wave has weights of its own.
        accumulator = rl.accumulator((BLOCK_M, BLOCK_N), "f16", swap_operands=True)
        for group in rl.pipelined(scales.shape[1]):
            x_tile = x.tile((row, group * GROUP), (BLOCK_M, GROUP))
            words = packed.tile((column, group * GROUP // 8), (BLOCK_N, GROUP // 8))
            x_tile, words = rl.prefetch(x_tile, words, depth=4)
            scale = rl.load(scales.tile((column, group), (BLOCK_N, 1)))
            # No layout is named. Each thread reads and unpacks just the weights that its matrix instruction needs.
            weights = (rl.unpack(rl.load(words), "u4") - 8) * scale
            rl.gemm(x_tile, weights.T, accumulator)
        rl.store(accumulator, y.tile((row, column), (BLOCK_M, BLOCK_N)))


def problem(m=20, n=136, groups=3):
    """The arguments, and the result in float64."""
    random = np.random.default_rng(0)
    x = random.standard_normal((m, groups * GROUP)).astype(np.float16)
    codes = random.integers(0, 16, (n, groups * GROUP), np.uint32)
    scales = random.uniform(0.01, 0.03, (n, groups)).astype(np.float16)
    packed = (codes.reshape(n, -1, 8) << np.arange(0, 32, 4, dtype=np.uint32)).sum(2, np.uint32)
    weights = (codes - 8.0) * scales.repeat(GROUP, 1)
    return (x, packed, scales), x.astype(np.float64) @ weights.T


def main():
    arguments, expected = problem()
    for arch in ("gfx942", "sm_90a"):
        with rw.simulate(arch):
            np.testing.assert_allclose(int4_gemm(*arguments), expected, rtol=2e-3, atol=4e-3)
        print(f"{arch}: the product matches float64")


if __name__ == "__main__":
    main()
