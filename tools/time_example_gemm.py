"""Times examples/gemm.py and examples/grouped_gemm.py against the libraries. It needs a GPU and PyTorch."""

import runpy
from pathlib import Path
from typing import Any

import rockwise as rw
from rockwise.benchmark.gemm import GEMM_SUITE
from rockwise.benchmark.grouped import GROUPED_SUITE
from rockwise.tuning.gpu import Gpu, open_gpu
from rockwise.tuning.suite_files import read_suite, select
from rockwise.tuning.timing import Contender, measure

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


def example(name: str) -> Any:
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))[name]


def rows(kind: Any, pattern: str) -> list[Any]:
    return list(select(read_suite(kind.name, [kind])[1], [pattern]))


def compare(gpu: Gpu, problem: Any, peer: Contender, ours: Any) -> None:
    theirs, own = results = measure(gpu, problem.workload(gpu), [peer, Contender("the example", ours)])
    for failed in (x for x in results if x.status != "ok"):
        raise SystemExit(f"{problem.name}, {failed.name}: {failed.reason}")
    times = f"{1e6 * own.seconds:.1f} us against {1e6 * theirs.seconds:.1f} us for {peer.name}"
    print(f"{problem.name}: {times}, a ratio of {theirs.seconds / own.seconds:.3f}", flush=True)


def main(gpu: Gpu) -> None:
    print(f"{gpu.name}, {gpu.software}")
    gemm, grouped_gemm = example("gemm"), example("grouped_gemm")
    for problem in rows(GEMM_SUITE, "square-4k-nn"):
        library = Contender("rw.matmul", lambda a, b, c: rw.matmul(a, b, out=c))
        compare(gpu, problem, library, lambda a, b, c: gemm(a, b, out=c))
    for problem in rows(GROUPED_SUITE, "*-prefill"):
        compare(gpu, problem, *problem.contenders(gpu, ["PyTorch"], {}), lambda a, b, ends: grouped_gemm(a, b.mT, ends))


if __name__ == "__main__":
    with open_gpu() as opened:
        main(opened)
