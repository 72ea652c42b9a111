"""What the tools share that draw a suite from a seed, and have `rockwise bench` time it."""

import argparse
import csv
import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rockwise.cli.main import main as run_command

Draw = Callable[[random.Random, int], dict[str, Any]]  # It gives the cells of the numbered row.


def seeded_rows(draw: Draw, seed: int, count: int) -> list[dict[str, Any]]:
    rng = random.Random(seed)
    return [draw(rng, number) for number in range(count)]


def time_seeded(draw: Draw, description: str, draw_mixed: Draw | None = None) -> int:
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=40)
    parser.set_defaults(draw=draw)
    if draw_mixed:
        parser.add_argument("--mixed", dest="draw", action="store_const", const=draw_mixed)
    options, others = parser.parse_known_args()
    if options.count < 1:
        parser.error(f"--count must be above 0, not {options.count}")
    rows = seeded_rows(options.draw, options.seed, options.count)
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "seeded.csv")).open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
        return run_command(["bench", str(path), *others])
