"""Times examples/gemm.py against the library's GEMM at 4096 cubed, in turns, on a GPU with PyTorch."""

import runpy
import statistics
from pathlib import Path

import torch

import rockwise as rw

SIZE, CALLS, ROUNDS = 4096, 30, 9


def main() -> None:
    example = runpy.run_path(str(Path(__file__).resolve().parents[1] / "examples" / "gemm.py"))["gemm"]
    sets = [[torch.randn(SIZE, SIZE, device="cuda", dtype=torch.float16) for _ in range(3)] for _ in range(3)]
    sides = {"example": example, "rw.matmul": rw.matmul}
    a, b, c = sets[0]
    for multiply in sides.values():
        multiply(a, b, out=c.fill_(float("nan")))
        torch.testing.assert_close(c.double(), a.double() @ b.double(), rtol=1e-3, atol=1e-2)
    times: dict[str, list[float]] = {name: [] for name in sides}
    for name, multiply in list(sides.items()) * ROUNDS:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for a, b, c in sets * (CALLS // len(sets)):
            multiply(a, b, out=c)
        end.record()
        end.synchronize()
        times[name].append(1e3 * start.elapsed_time(end) / CALLS)
    ours, library = map(statistics.median, times.values())
    print(f"{torch.cuda.get_device_name()}: {ours:.1f} us against {library:.1f} us, a ratio of {library / ours:.3f}")


if __name__ == "__main__":
    main()
