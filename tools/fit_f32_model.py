"""Fits the constants of the cost model for true f32 on NVIDIA to timings, and prints them.

    python tools/fit_f32_model.py tools/h200_f32_timings.json.gz

A file is gzipped JSON, and lists problems of dense operands:
{"shape": [m, n, k], "layouts": [of a, of b], "runs": [[config fields, microseconds]...]}.
Every fifth problem is left out of the fit, to check it.
"""

import dataclasses
import gzip
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from least_squares import gauss_newton

from rockwise.abi.configs import GemmConfig
from rockwise.kernels.gemm.model import GemmSizes, Shapes
from rockwise.kernels.gemm.multiply_adds import Costs, Operands, multiply_add_times
from rockwise.targets.archs import find_arch

HOPPER, MULTIPROCESSORS = find_arch("sm_90a"), 132
_OUTLIER = 0.15  # Larger errors count less and less, since some timings were disturbed.


def operands_of(problem: dict[str, Any]) -> Operands:
    (m, n, k), (a_layout, b_layout) = problem["shape"], problem["layouts"]
    lines = m if a_layout == "km" else k, n if b_layout == "kn" else k
    return Operands(a_layout, b_layout, all(length % 4 == 0 for length in lines))


def main() -> None:
    problems = [problem for path in sys.argv[1:] for problem in json.loads(gzip.decompress(Path(path).read_bytes()))]
    problems.sort(key=operands_of)
    owners = np.array([number for number, problem in enumerate(problems) for _ in problem["runs"]])
    times = np.array([time for problem in problems for _, time in problem["runs"]])
    best = np.array([min(time for _, time in problem["runs"]) for problem in problems])
    weights = (best[owners] / times) ** 3
    weights /= np.sqrt(np.bincount(owners, weights**2))[owners]
    batches = []
    for operands in dict.fromkeys(map(operands_of, problems)):
        runs = [(x["shape"], fields) for x in problems if operands_of(x) == operands for fields, _ in x["runs"]]
        tiles = Shapes([GemmConfig(**fields) for _, fields in runs], HOPPER, 4)
        batches.append((tiles, GemmSizes(1, *np.array([shape for shape, _ in runs]).T), operands))
    start = np.log(dataclasses.astuple(Costs()))

    def predicted(logs: np.ndarray) -> np.ndarray:
        return np.concatenate([multiply_add_times(*x, HOPPER, MULTIPROCESSORS, Costs(*np.exp(logs))) for x in batches])

    def residuals(logs: np.ndarray) -> np.ndarray:
        """Errors that all configs of a problem share count less, since they change no choice."""
        errors = np.log(predicted(logs) / times)
        errors = np.sign(errors) * _OUTLIER * np.sqrt(np.log1p((errors / _OUTLIER) ** 2))
        errors -= 0.4 * (np.bincount(owners, errors * weights) / np.bincount(owners, weights))[owners]
        return np.concatenate([(errors * weights)[owners % 5 > 0], 0.1 * (logs - start)])

    estimates = predicted(logs := gauss_newton(residuals, start))
    for field, value in zip(dataclasses.fields(Costs), np.exp(logs), strict=True):
        print(f"{field.name} = {value:.3g}")
    reached = [best[x] / times[owners == x][estimates[owners == x].argmin()] for x in range(0, len(problems), 5)]
    mean = np.exp(np.log(reached).mean())
    print(f"Its choices for the others reach {mean:.3f} of the best timed config, and {min(reached):.3f} at worst.")


if __name__ == "__main__":
    main()
