"""A softmax over rows of up to 1,024 columns, which a block reads once and keeps in registers."""

import math

import numpy as np

import rockwise as rw
from rockwise import lang as rl

ROWS, COLUMNS = 4, 1024


@rw.kernel(threads=256, requires=f"n <= {COLUMNS}")
def softmax(x: rl.Input("f32", "m", "n"), y: rl.Output("f32", "m", "n"), scale: float):
    row = rl.grid(rl.ceil_div(x.shape[0], ROWS)) * ROWS
    scores = rl.load(x.tile((row, 0), (ROWS, COLUMNS))) * scale
    # Columns past the end must count for nothing, in the max and in the sum.
    scores = rl.where(rl.coordinates(scores, axis=1) < x.shape[1], scores, -math.inf)
    # A reduction keeps its axis with length 1, so its result broadcasts back over the row.
    weights = rl.exp(scores - rl.max(scores, axis=1))
    rl.store(weights / rl.sum(weights, axis=1), y.tile((row, 0), (ROWS, COLUMNS)))


def main():
    x = np.random.default_rng(0).standard_normal((37, 1000)).astype(np.float32)
    weights = np.exp(0.5 * x.astype(np.float64))
    expected = weights / weights.sum(axis=1, keepdims=True)
    for arch in ("gfx942", "sm_90a"):
        with rw.simulate(arch):
            np.testing.assert_allclose(softmax(x, 0.5), expected, rtol=1e-5)
        print(f"{arch}: the softmax matches float64")


if __name__ == "__main__":
    main()
