"""The GEMM of a mixture of experts: each group of rows has its own weights, and the groups' ends are on the device."""

import numpy as np

import rockwise as rw
from rockwise import lang as rl

BLOCK_M, BLOCK_N, BLOCK_K = 128, 256, 64
SEARCH_STEPS = 8


@rw.kernel(threads=256, requires=f"groups <= {2**SEARCH_STEPS}")
def grouped_gemm(
    a: rl.Input("T", "m", "k"),
    w: rl.Input("T", "groups", "n", "k"),
    ends: rl.Input("i32", "groups"),  # They ascend, and the last is m.
    c: rl.Output("T", "m", "n"),
):
    (m, k), (groups, n, _) = a.shape, w.shape

    def start_of(group):
        return rl.load_scalar(ends, group - 1)  # Outside the array it reads 0.

    # The host cannot count the tiles. But if each group gets one row of tiles to spare, all its tiles fit from here on.
    def first_slot(group):
        return (start_of(group) // BLOCK_M + group) * BLOCK_M

    for slot, column in rl.tiles((m + groups * BLOCK_M, n), (BLOCK_M, BLOCK_N)):
        group = 0
        for step in reversed(range(SEARCH_STEPS)):  # A binary search, which Python unrolls.
            later = rl.minimum(group + 2**step, groups - 1)
            group = rl.where(first_slot(later) <= slot, later, group)
        row, end = start_of(group) + slot - first_slot(group), rl.load_scalar(ends, group)
        # On Hopper, the warp that drives TMA repeats the search, and skips the same tiles.
        with rl.when(row < end):
            accumulator = rl.accumulator((BLOCK_M, BLOCK_N), a.dtype)
            for step in rl.pipelined(rl.ceil_div(k, BLOCK_K)):
                a_tile = a.tile((row, step * BLOCK_K), (BLOCK_M, BLOCK_K))
                w_tile = w.tile((group, column, step * BLOCK_K), (BLOCK_N, BLOCK_K))
                rl.gemm(*rl.prefetch_operands(accumulator, a_tile, w_tile.T, depth=4), accumulator)
            # The tile may reach into the next group. The slice drops those rows.
            rl.store(accumulator, c[:end].tile((row, column), (BLOCK_M, BLOCK_N)))


def problem(counts=(5, 0, 150, 1), n=136, k=72):
    """The arguments, and the result in float64."""
    random = np.random.default_rng(0)
    a = random.standard_normal((sum(counts), k)).astype(np.float16)
    w = random.standard_normal((len(counts), n, k)).astype(np.float16)
    ends = np.cumsum(counts, dtype=np.int32)
    parts = zip(np.split(a.astype(np.float64), ends[:-1]), w, strict=True)
    return (a, w, ends), np.concatenate([rows @ weights.T for rows, weights in parts])


def main():
    arguments, expected = problem()
    for arch in ("gfx942", "sm_90a"):
        with rw.simulate(arch):
            np.testing.assert_allclose(grouped_gemm(*arguments), expected, rtol=2e-3, atol=4e-3)
        print(f"{arch}: the products match float64")


if __name__ == "__main__":
    main()
