"""The checks and the order of the timing core, on a GPU made of NumPy and a counter."""

import itertools
import json

import numpy as np
import pytest

import rockwise as rw
from rockwise.base.dtypes import as_dtype, f32
from rockwise.benchmark.gemm import GemmProblem
from rockwise.benchmark.report import Report
from rockwise.tuning.accuracy import compare, expected_product
from rockwise.tuning.timing import Buffers, Contender, Measurement, Workload, measure

generator = np.random.default_rng(0)


class CountingGpu:
    name, software, library, cache_bytes = "Paper GPU", "no software", "cuBLAS", 10_000

    def __init__(self):
        self.clock, self.slowdown, self.capturing, self.launches = 0.0, 0.0, None, []

    def launch(self, name, seconds, a, work):
        def run():
            self.clock += seconds * (1 + self.slowdown * self.clock)
            self.launches.append((name, id(a)))
            work()

        run() if self.capturing is None else self.capturing.append(run)

    def poison(self, array):
        array.fill(np.nan)

    def widen(self, array):
        return array.astype(np.float64)

    def synchronize(self):
        pass

    def capture(self, work):
        graph = self.capturing = []
        work()
        self.capturing = None
        return lambda: [run() for run in graph]

    def timed(self, replay, count):
        start = self.clock
        for _ in range(count):
            replay()
        elapsed = self.clock - start
        return lambda: elapsed


def make_buffers():
    a, b, c = generator.standard_normal((3, 16, 16), np.float32)
    return Buffers((a, b), (c,))


WORKLOAD = Workload(make_buffers, lambda a, b: [expected_product(a, b, f32, f32)])


def contender(gpu, name, seconds, work=lambda a, b, c: np.matmul(a, b, out=c)):
    return Contender(name, lambda a, b, c: gpu.launch(name, seconds, a, lambda: work(a, b, c)))


def test_contenders_take_turns_over_buffers_that_overflow_the_cache():
    gpu = CountingGpu()
    results = measure(
        gpu, WORKLOAD, [contender(gpu, name, time) for name, time in zip("xyz", (1e-3, 2e-3, 4e-3), strict=True)]
    )
    assert [result.seconds for result in results] == pytest.approx([1e-3, 2e-3, 4e-3])
    assert gpu.clock == pytest.approx(1.5, rel=0.2)
    assert "".join(name for name, _ in itertools.groupby(name for name, _ in gpu.launches)).endswith("zyxyzyxyz")
    recent = [buffer for _, buffer in gpu.launches[-10:]]
    assert len(set(recent)) * 3 * 16 * 16 * 4 >= 3 * gpu.cache_bytes and not results[0].fits_in_cache


def test_a_gpu_that_slows_down_favours_nobody():
    gpu = CountingGpu()
    gpu.slowdown = 0.2
    first, second = measure(gpu, WORKLOAD, [contender(gpu, name, 1e-3) for name in "xy"])
    assert first.seconds / second.seconds == pytest.approx(1, abs=0.002)
    assert first.spread > 0.05


def test_only_right_results_are_timed():
    gpu = CountingGpu()

    def raising(error):
        def run(*arrays):
            raise error

        return run

    results = measure(
        gpu,
        WORKLOAD,
        [
            contender(gpu, "right", 1e-2),
            contender(gpu, "idle after a right one", 1e-2, lambda a, b, c: None),
            contender(gpu, "short of one k", 1e-2, lambda a, b, c: np.matmul(a[:, 1:], b[1:], out=c)),
            Contender("outside the graph", lambda a, b, c: np.matmul(a, b, out=c)),
            Contender("refusing", raising(rw.UnsupportedError("no such instruction"))),
            Contender("broken", raising(KeyError("tile"))),
        ],
    )
    assert [x.status for x in results] == ["ok", "wrong", "wrong", "wrong", "unsupported", "failed"]
    assert [bool(x.samples) for x in results] == [True] + [False] * 5
    assert results[1].reason.startswith("256 of 256 elements are wrong")
    assert [x.reason for x in results[4:]] == ["no such instruction", "KeyError: 'tile'"]


@pytest.mark.parametrize("name, out_name", [("bf16", "bf16"), ("f16", "f16"), ("f32", "f32"), ("e4m3", "bf16")])
def test_the_bounds_allow_rounding_but_not_one_bad_element(name, out_name):
    dtype, out_dtype = as_dtype(name), as_dtype(out_name)
    a, b = (generator.standard_normal(shape).astype(dtype.numpy) for shape in [(32, 1024), (1024, 32)])
    result = (a.astype(np.float32) @ b.astype(np.float32)).astype(out_dtype.numpy).astype(np.float64)
    expected = expected_product(a.astype(np.float64), b.astype(np.float64), dtype, out_dtype)
    assert compare(result, expected).passed
    result[3, 4] += 2
    result[5, 6] = np.nan
    assert compare(result, expected).wrong == 2


def test_the_report():
    problems = [GemmProblem(f"p{x}", group, 1, 1000, 1000, 500, "f16", "mk", "kn") for x, group in enumerate("aab")]
    report = Report(CountingGpu(), "TFLOP/s", problems, ["cuBLAS"], ["default"])

    def timed(microseconds):
        return Measurement("default", samples=[microseconds * 1e-6] * 3)

    assert report.add(problems[0], [timed(2)], [timed(4)]).split()[-6:] == [
        "2.0",
        "500.0",
        "4.0",
        "250.0",
        "0.500",
        "0.0%",
    ]
    report.add(problems[1], [timed(8)], [timed(1)])
    refused = Measurement("default", "unsupported", "too odd")
    assert report.add(problems[2], [timed(1)], [refused]).endswith("Rockwise unsupported: too odd")
    means = [" ".join(line.split()) for line in report.summary().splitlines()[2:]]
    assert means == ["a 2.000 2 of 2 rows", "b - 0 of 1 rows", "all 2.000 2 of 3 rows"]
    data = json.loads(json.dumps(report.as_data(), allow_nan=False))
    assert [row["rockwise"][0]["ratio"] for row in data["rows"]] == [0.5, 8, None]
    assert not report.has_failures
    report.add(problems[2], [timed(1)], [Measurement("default", "wrong")])
    assert report.has_failures
