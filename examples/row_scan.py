"""The recurrence `h[t] = decay[t] * h[t - 1] + x[t]` along rows of any length, as a scan of pairs."""

import numpy as np

import rockwise as rw
from rockwise import lang as rl

ROWS, COLUMNS = 4, 256


def then(earlier, later):
    """Two steps `h -> decay * h + x`, one after the other, are one such step."""
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


@rw.kernel(threads=256)
def row_scan(decay: rl.Input("f32", "m", "n"), x: rl.Input("f32", "m", "n"), h: rl.Output("f32", "m", "n")):
    row = rl.grid(rl.ceil_div(x.shape[0], ROWS)) * ROWS
    carried = rl.full((ROWS, 1), 0.0)
    for column in rl.loop(0, x.shape[1], COLUMNS):
        steps = [rl.load(array.tile((row, column), (ROWS, COLUMNS))) for array in (decay, x)]
        decays, sums = rl.scan(steps, 1, then)
        states = decays * carried + sums
        rl.store(states, h.tile((row, column), (ROWS, COLUMNS)))
        carried.assign(states[:, -1:])


def problem(m=6, n=600):
    """The arguments, and the result in float64."""
    random = np.random.default_rng(0)
    decay, x = random.uniform(0.9, 1, (m, n)).astype(np.float32), random.standard_normal((m, n)).astype(np.float32)
    expected = x.astype(np.float64)
    for t in range(1, n):
        expected[:, t] += decay[:, t] * expected[:, t - 1]
    return (decay, x), expected


def main():
    arguments, expected = problem()
    for arch in ("gfx942", "sm_90a"):
        with rw.simulate(arch):
            np.testing.assert_allclose(row_scan(*arguments), expected, rtol=1e-5, atol=1e-5)
        print(f"{arch}: the recurrence matches float64")


if __name__ == "__main__":
    main()
