"""The GEMM of a mixture of experts: each group of rows has its own weights, and the groups' ends are on the device."""

import numpy as np

import rockwise as rw
from rockwise import lang as rl

BLOCK_M, BLOCK_N, BLOCK_K = 128, 256, 64
SEARCH_STEPS = 8


@rw.kernel(threads=256, requires=f"groups <= {2**SEARCH_STEPS}")
def multiply_groups(
    a: rl.Input("T", "m", "k"),
    w: rl.Input("T", "groups", "n", "k"),
    ends: rl.Input("i32", "groups"),  # They ascend, and the last is m.
    padded_ends: rl.Input("i32", "groups"),  # As they would be if each group filled whole tiles.
    c: rl.Output("T", "m", "n"),
):
    (m, k), (groups, n, _) = a.shape, w.shape
    # The host cannot count the tiles, so it allows for the most. Those that are left over come last, and do nothing.
    for padded_row, column in rl.tiles((m + groups * BLOCK_M, n), (BLOCK_M, BLOCK_N)):
        group = 0
        for step in reversed(range(SEARCH_STEPS)):  # A binary search, which Python unrolls.
            later = rl.minimum(group + 2**step, groups - 1)
            group = rl.where(rl.load_scalar(padded_ends, later - 1) <= padded_row, later, group)
        start, padded_start = (rl.load_scalar(x, group - 1) for x in (ends, padded_ends))  # Outside, they read 0.
        row, end = start + padded_row - padded_start, rl.load_scalar(ends, group)
        # On Hopper, the warp that drives TMA repeats the search, and skips the same tiles.
        with rl.when(row < end):
            accumulator = rl.accumulator((BLOCK_M, BLOCK_N), a.dtype)
            for step in rl.pipelined(rl.ceil_div(k, BLOCK_K)):
                a_tile = a.tile((row, step * BLOCK_K), (BLOCK_M, BLOCK_K))
                w_tile = w.tile((group, column, step * BLOCK_K), (BLOCK_N, BLOCK_K))
                rl.gemm(*rl.prefetch_operands(accumulator, a_tile, w_tile.T, depth=4), accumulator)
            # The tile may reach into the next group. The slice drops those rows.
            rl.store(accumulator, c[:end].tile((row, column), (BLOCK_M, BLOCK_N)))


@rw.fuse
def grouped_gemm(a, w, ends):
    tiles = (ends - rw.concat([ends[:1] * 0, ends[:-1]]) + BLOCK_M - 1) // BLOCK_M
    return multiply_groups(a, w, ends, rw.cumsum(tiles * BLOCK_M, 0).astype("i32"))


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
