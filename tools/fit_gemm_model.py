"""Fits the constants of the GEMM's cost model to timings, and prints them.

    python tools/fit_gemm_model.py tools/h100_gemm_timings.json.gz

A file is gzipped JSON, and lists problems of 16-bit operands:
{"shape": [batch, m, n, k], "runs": [[config fields, microseconds]...]}.
"""

import dataclasses
import gzip
import json
import sys
from pathlib import Path

import numpy as np
from least_squares import gauss_newton

from rockwise.abi.configs import GemmConfig
from rockwise.kernels.gemm.model import GemmSizes, Machine, Shapes, estimate
from rockwise.targets.archs import find_arch

MULTIPROCESSORS = 132


def main() -> None:
    problems = [problem for path in sys.argv[1:] for problem in json.loads(gzip.decompress(Path(path).read_bytes()))]
    runs = [(x, GemmConfig(**fields), time) for x, each in enumerate(problems) for fields, time in each["runs"]]
    tiles, times = (
        Shapes([config for _, config, _ in runs], find_arch("sm_90a"), 2),
        np.array([time for _, _, time in runs]),
    )
    sizes = GemmSizes(*np.array([problems[number]["shape"] for number, _, _ in runs]).T)
    groups = [np.flatnonzero([number == x for number, _, _ in runs]) for x in range(len(problems))]
    weights = np.concatenate([(times[x].min() / times[x]) ** 2 / len(x) ** 0.5 for x in groups])
    start = np.log(dataclasses.astuple(Machine()))

    def predicted(logs: np.ndarray) -> np.ndarray:
        return estimate(tiles, sizes, 2, MULTIPROCESSORS, Machine(*np.exp(logs)))

    def residuals(logs: np.ndarray) -> np.ndarray:
        """Errors that all configs of a problem share count less, since they change no choice."""
        errors = np.log(predicted(logs) / times)
        for group in groups:
            errors[group] -= 0.7 * np.average(errors[group], weights=weights[group])
        return np.concatenate([errors * weights, 0.02 * (logs - start)])

    def loss(logs: np.ndarray) -> float:
        """What choosing by the estimates costs, smoothed."""
        estimates = predicted(logs)
        chances = [(estimates[group].min() / estimates[group]) ** 150 for group in groups]
        regrets = [np.average(times[x], weights=y) / times[x].min() for x, y in zip(groups, chances, strict=True)]
        return float(np.log(regrets).mean() + (residuals(logs) ** 2).sum() / len(groups))

    logs, random = gauss_newton(residuals, start), np.random.default_rng(0)  # A random walk on the loss itself follows.
    best = loss(logs)
    for _ in range(2500):
        moved = logs + random.normal(size=len(logs)) * random.choice([0.03, 0.1, 0.3]) * (
            random.random(len(logs)) < 0.2
        )
        if (tried := loss(moved)) < best:
            logs, best = moved, tried
    estimates = predicted(logs)
    reached = [times[group].min() / times[group][estimates[group].argmin()] for group in groups]
    for field, value in zip(dataclasses.fields(Machine), np.exp(logs), strict=True):
        if field.name != "promotion":  # 16-bit timings say nothing of it.
            print(f"{field.name} = {value:.3g}")
    mean = np.exp(np.log(reached).mean())
    print(f"Its choices reach {mean:.3f} of the best timed config, and {min(reached):.3f} at worst.")


if __name__ == "__main__":
    main()
