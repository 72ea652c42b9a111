"""Times the host's side of a warm `rw.matmul` against `torch.matmul`, and a cold compile. It needs a GPU and PyTorch.

python tools/time_host_calls.py
"""

import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import torch

import rockwise as rw

SIZES = [(128, 128, 128), (1024, 1024, 1024), (16, 4096, 4096), (256, 256, 65536), (4096, 4096, 4096)]  # m, n, k
CALLS, ROUNDS = 100, 31  # So few calls that the driver's queue never fills, and the host never waits for the GPU.


def host_seconds(call: Callable[[], object], count: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print("The first row's first call also imports the compiler. One that reuses an earlier kernel compiles nothing.")
    print(f"{'m x n x k':>20} {'first call s':>13} {'Rockwise us':>12} {'PyTorch us':>11} {'ratio':>6}")
    for m, n, k in SIZES:
        a, w, c = (torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in [(m, k), (n, k), (m, n)])
        calls = [functools.partial(matmul, a, w.T, out=c) for matmul in (rw.matmul, torch.matmul)]
        cold, _ = (host_seconds(call, 1) for call in calls)
        rounds = [[host_seconds(call, CALLS) for call in calls] for _ in range(ROUNDS)]
        ours, theirs = (1e6 * statistics.median(samples) for samples in zip(*rounds, strict=True))
        print(f"{f'{m} x {n} x {k}':>20} {cold:13.2f} {ours:12.2f} {theirs:11.2f} {ours / theirs:6.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["ROCKWISE_CACHE_DIR"] = empty_cache
        main()
