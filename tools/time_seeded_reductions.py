"""Times random reductions, normalisations and transposes against eager mode and Inductor, on a GPU with PyTorch.

Each moves 200 MB or more. About half of their sizes are odd, and no default was fitted to them. Other flags go to
`rockwise bench`.
"""

import math
import random
import sys
from typing import Any

from seeded_suites import time_seeded

_LEAST_BYTES, _MOST_BYTES = 200e6, 400e6  # Of the input.
_BYTES = {"f32": 4, "f16": 2, "bf16": 2}
_LONGEST_NORM = 1 << 17
_OPS = ("sum", "softmax", "permute", "amax", "layer_norm", "var_mean", "permute", "sum", "rms_norm", "softmax")


def random_shape(rng: random.Random, rank: int, elements: float) -> list[int]:
    """The axes take random shares of the logarithm. The longest makes up for the rounding of the others."""
    shares = sorted(rng.uniform(0.1, 1) for _ in range(rank))
    shape: list[int] = []
    for number, share in enumerate(shares, 1):
        size = math.ceil(elements / math.prod(shape) if number == rank else elements ** (share / sum(shares)))
        multiple = min(8, 1 << (size - 1).bit_length())
        shape.append(size | 1 if rng.random() < 0.5 else math.ceil(size / multiple) * multiple)
    return rng.sample(shape, rank)


def random_axes(rng: random.Random, op: str, rank: int) -> list[int]:
    if op.endswith("norm"):
        return [rank - 1]
    if op == "permute":
        while (order := rng.sample(range(rank), rank)) == sorted(order):
            pass
        return order
    return sorted(rng.sample(range(rank), 1 if op == "softmax" else rng.randrange(1, rank)))


def row(rng: random.Random, number: int) -> dict[str, Any]:
    op, dtype = _OPS[number % len(_OPS)], rng.choice(list(_BYTES))
    while True:
        rank = rng.randint(2, 5 if op == "permute" else 4)
        shape = random_shape(rng, rank, rng.uniform(_LEAST_BYTES, _MOST_BYTES) / _BYTES[dtype])
        if not op.endswith("norm") or shape[-1] <= _LONGEST_NORM:
            break
    cells = {"shape": "x".join(map(str, shape)), "axes": " ".join(map(str, random_axes(rng, op, rank)))}
    return {"name": f"{op}-{number}", "class": op, "op": op, "dtype": dtype} | cells


if __name__ == "__main__":
    sys.exit(time_seeded(row, __doc__))
