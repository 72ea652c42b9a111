"""Times matmuls of random sizes, layouts and dtypes against cuBLAS, on a GPU with PyTorch.

Each size is log-uniform from 1 to 16,384, and every other row has them rounded to multiples of 64.
No default was fitted to them. Other flags go to `rockwise bench`.
"""

import random
import sys
from typing import Any

from seeded_suites import time_seeded


def row(rng: random.Random, number: int) -> dict[str, Any]:
    kind, multiple = (("any", 1), ("rounded", 64))[number % 2]
    sizes = {name: max(round(2 ** rng.uniform(0, 14) / multiple), 1) * multiple for name in "mnk"}
    layouts = {"a_layout": rng.choice(("mk", "km")), "b_layout": rng.choice(("kn", "nk"))}
    labels = {"name": f"{kind}-{number}", "class": kind}
    return labels | {"batch": 1, **sizes, "dtype": rng.choice(("f16", "bf16", "f32")), **layouts}


if __name__ == "__main__":
    sys.exit(time_seeded(row, __doc__))
