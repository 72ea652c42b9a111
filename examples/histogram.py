"""A histogram of bytes. Each block counts in LDS, where atomics are fast, and then adds its counts to the result."""

import numpy as np

import rockwise as rw
from rockwise import lang as rl

BINS, CHUNK, MOST_BLOCKS = 256, 4096, 512


@rw.kernel(threads=256)
def histogram(x: rl.Input("u8", "n"), counts: rl.InOut("i32", BINS)):
    (n,) = x.shape
    blocks = rl.minimum(rl.ceil_div(n, CHUNK), MOST_BLOCKS)
    own = rl.shared((BINS,), "i32")
    rl.fill(own, 0)
    for start in rl.loop(rl.grid(blocks) * CHUNK, n, blocks * CHUNK):
        values = rl.load(x.tile((start,), (CHUNK,))).astype("i32")
        # An index that is out of range is dropped, so the padding goes to a bin that does not exist.
        rl.atomic(1, own, rl.where(rl.coordinates(values, 0) < n - start, values, BINS), method="add")
    rl.atomic(rl.load(own), counts, method="add")


def problem(n=10_000):
    """The arguments, and what `counts` is to hold afterwards."""
    x = np.random.default_rng(0).binomial(255, 0.1, n).astype(np.uint8)
    return (x, np.zeros(BINS, np.int32)), np.bincount(x, minlength=BINS)


def main():
    for arch in ("gfx942", "sm_90a"):
        (x, counts), expected = problem()
        with rw.simulate(arch):
            histogram(x, counts)
        np.testing.assert_array_equal(counts, expected)
        print(f"{arch}: the histogram matches NumPy's")


if __name__ == "__main__":
    main()
