"""What the tools share that time a table of problems against their peers.

Each contender is checked against Rockwise's result, and then replayed from a CUDA graph, in turns with the others.
"""

import functools
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from rockwise.tuning.gpu import Gpu, open_gpu
from rockwise.tuning.timing import Measurement, race

Calls = dict[str, Callable[[], Any]]  # Rockwise's comes first. The peer is the fastest other that takes the problem.
CALLS_IN_GRAPH, SECONDS, TOLERANCE = 8, 0.3, 5e-2


def time_rows(rows: Mapping[str, Callable[[], Calls]]) -> dict[str, float]:
    """Those that the command line names, or all. Gives the ratio of each."""
    if unknown := [name for name in sys.argv[1:] if name not in rows]:
        sys.exit(f"there is no row {unknown[0]}; the rows are {' '.join(rows)}")
    warnings.simplefilter("ignore", UserWarning)  # A peer says why it does not take a problem.
    with open_gpu() as gpu, torch.device("cuda"):
        print(f"{gpu.name}, {gpu.software}\n{'row':24} {'peer':20} {'peer us':>9} {'Rockwise us':>12} {'ratio':>6}")
        ratios = {}
        for name in sys.argv[1:] or rows:
            torch.manual_seed(0)
            ratios[name] = time_row(gpu, name, rows[name]())
    return ratios


def time_row(gpu: Gpu, name: str, calls: Calls) -> float:
    racers, ours = [], calls["Rockwise"]().double()
    for contender, call in calls.items():
        try:
            theirs = call().double()
        except RuntimeError:
            continue
        if not (error := ((ours - theirs).norm() / theirs.norm()).item()) < TOLERANCE:
            sys.exit(f"{name}: the result is {error:.1e} away from that of {contender}")
        racers.append((Measurement(contender), gpu.capture(functools.partial(repeated, call))))
    race(gpu, racers, CALLS_IN_GRAPH, SECONDS)
    own, *peers = (x for x, _ in racers)
    peer = min(peers, key=lambda x: x.seconds)
    times = f"{peer.name:20} {1e6 * peer.seconds:9.1f} {1e6 * own.seconds:12.1f}"
    print(f"{name:24} {times} {peer.seconds / own.seconds:6.2f}", flush=True)
    return peer.seconds / own.seconds


def repeated(call: Callable[[], Any]) -> None:
    for _ in range(CALLS_IN_GRAPH):
        call()
