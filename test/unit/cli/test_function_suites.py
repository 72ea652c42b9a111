"""Suites that allocate their results, on CPU tensors: Rockwise in the simulator, and a graph that calls again."""

import contextlib
import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from rockwise.benchmark import computation, precompile
from rockwise.benchmark.conv import CONV_SUITE
from rockwise.benchmark.fusions import FUSION_SUITE, FusionProblem
from rockwise.benchmark.grouped import GROUPED_SUITE
from rockwise.benchmark.memory import MEMORY_SUITE, MemoryProblem
from rockwise.cli import bench_command
from rockwise.cli.main import main
from rockwise.tuning import timing
from rockwise.tuning.gpu import Gpu
from rockwise.tuning.suite_files import read_suite
from rockwise.tuning.timing import Contender, as_tuple, measure
from support.sweeps import sampled

torch = pytest.importorskip("torch")

MEMORY = """name,op,shape,dtype,axes
rows,sum,9x40,f32,-1
all,sum,300,bf16,0
peak,amax,40x9,f16,0
stats,var_mean,3x5x4x4,f32,0 2 3
softmax,softmax,9x40,bf16,1
layer,layer_norm,9x40,f16,1
rms,rms_norm,9x40,bf16,1
nhwc,permute,2x7x3x3,f16,0 2 3 1
"""
FUSIONS = """fusion,shape,dtype
add_rms_norm,9x40,bf16
layer_norm_stats,9x40,f16
masked_softmax,3x2x4x24,f16
bias_gelu,9x40,bf16
rotary,3x4x2x16,bf16
add_transposed,9x40,f32
cross_entropy,9x40,bf16
embedding,9x5x40,bf16
"""
EPILOGUES = """fusion,shape,dtype
linear_gelu,16x24x32,bf16
linear_residual,16x24x32,f16
"""


class PaperGpu(Gpu):
    """A replay writes again what the captured calls made. Each contender takes a second longer than the last."""

    amd_arch = None

    def __init__(self):
        self.torch, self.device, self.name, self.software, self.cache_bytes = torch, "cpu", "Paper GPU", "none", 64
        self.captures, self.written = 0, []

    def synchronize(self):
        pass

    def poison(self, array):
        self.written.append((array, array.clone()))
        super().poison(array)

    def capture(self, work):
        work()
        self.captures += 1

        def replay():
            while self.written:
                array, values = self.written.pop()
                array.copy_(values)

        replay.seconds = float(self.captures)
        return replay

    def timed(self, replay, count):
        return lambda: replay.seconds * count


@pytest.fixture
def bench(monkeypatch, tmp_path, capsys):
    """`torch.compile` is a stand-in that, like the real one, rounds no intermediate."""

    def compile_(function, *, backend, dynamic, fullgraph):
        assert not dynamic

        def call(*inputs):
            wide = as_tuple(function(*(x.float() if x.is_floating_point() else x for x in inputs)))
            return [x.to(like.dtype) for x, like in zip(wide, as_tuple(function(*inputs)), strict=True)]

        return call

    monkeypatch.setattr(torch, "compile", compile_)
    monkeypatch.setattr(torch.compiler, "reset", lambda: None)
    monkeypatch.setattr(precompile, "_MOST_WORKERS", 1)
    monkeypatch.setattr(timing, "_FEWEST_CALLS_IN_GRAPH", 2)
    monkeypatch.setattr(computation, "PIECE_ELEMENTS", 100)
    monkeypatch.setattr(bench_command, "open_gpu", lambda: contextlib.nullcontext(PaperGpu()))

    def run(suite, *flags):
        (tmp_path / "suite.csv").write_text(suite)
        status = main(["bench", str(tmp_path / "suite.csv"), "--json", str(tmp_path / "out.json"), *flags])
        output, errors = capsys.readouterr()
        return status, output + errors, status != 2 and json.loads((tmp_path / "out.json").read_text())

    return run


def test_each_op_is_right_on_all_sides_and_the_ratio_is_against_the_faster_peer(bench):
    status, output, data = bench(MEMORY)
    assert status == 0, output
    assert data["copy_speed"] == pytest.approx(2 * 16 * 64 / 0.5e12, abs=0) and "a copy runs at" in output
    for row in data["rows"]:
        (eager, compiled), (ours,) = row["peers"], row["rockwise"]
        assert (eager["name"], compiled["name"]) == ("eager", "torch.compile")
        assert ours["ratio"] == eager["seconds"] / ours["seconds"] and eager["seconds"] < compiled["seconds"]
    layer_norm = data["rows"][5]["rockwise"][0]
    assert layer_norm["rate"] * layer_norm["seconds"] * 1e12 == pytest.approx(2 * (2 * 9 * 40 + 2 * 40))


@pytest.mark.parametrize("suite, rows", [(FUSIONS, 8), (EPILOGUES, 2)], ids=["memory", "epilogue"])
def test_each_fusion_is_right_on_both_sides(bench, suite, rows):
    status, output, _ = bench(suite)
    assert status == 0 and f"{rows} of {rows} rows" in output, output


@pytest.mark.parametrize(
    ("direction", "row"),
    sampled(
        [
            ("forward", "f16,3,8,5,6,8,3,1,2x1,1x0,1,nhwc"),
            ("data", "bf16,3,8,5,6,16,3,3,2,1,2,nchw"),
            ("weight", "tf32,3,4,5,6,8,2,2,1,0,1,nhwc"),
        ],
        "forward",
    ),
)
def test_a_convolution_is_right_on_both_sides(bench, direction, row):
    status, output, data = bench(f"dtype,n,c,h,w,k,r,s,stride,pad,groups,layout,direction\n{row},{direction}\n")
    assert status == 0 and "1 of 1 rows" in output and "cuDNN" in output, output
    products = {"forward": 3 * 8 * 3 * 6 * 8 * 3, "data": 3 * 16 * 3 * 3 * 4 * 9, "weight": 3 * 8 * 4 * 5 * 4 * 4}
    (ours,) = data["rows"][0]["rockwise"]
    assert ours["rate"] * ours["seconds"] * 1e12 == pytest.approx(2 * products[direction])


def test_a_grouped_product_is_right_on_both_sides(bench):
    status, output, _ = bench("rows,groups,n,k,dtype\n24,5,16,32,bf16\n")
    assert status == 0 and "1 of 1 rows" in output, output


@pytest.mark.parametrize("kind", [CONV_SUITE, GROUPED_SUITE], ids=lambda kind: kind.name)
def test_a_wrong_last_element_of_a_product_is_found(kind, monkeypatch):
    monkeypatch.setattr(computation, "PIECE_ELEMENTS", 100)
    small = {"n": 3, "h": 8, "w": 8} if kind is CONV_SUITE else {"rows": 40, "groups": 4, "n": 8, "k": 8}
    problem, gpu = dataclasses.replace(read_suite(kind.name, [kind])[1][0], **small), PaperGpu()
    (peer,) = problem.contenders(gpu, kind.peers(gpu), {})

    def nearly(*arrays):
        y = peer.run(*arrays)
        y[(-1,) * y.ndim] += 1
        return y

    right, wrong = measure(gpu, problem.workload(gpu), [peer, Contender("nearly", nearly)])
    assert (right.status, wrong.status) == ("ok", "wrong") and wrong.reason.startswith("1 of ")


@pytest.mark.parametrize("spoiled", [(0, 0), (8, 39)])
def test_one_wrong_element_is_found_in_any_piece(monkeypatch, spoiled):
    def nearly(x):
        y = x.softmax(1)
        y[spoiled] *= 1.05
        return y

    monkeypatch.setattr(computation, "PIECE_ELEMENTS", 100)
    gpu = PaperGpu()
    workload = MemoryProblem("p", "", "softmax", (9, 40), "f16", (1,)).workload(gpu)
    wrong, misshapen = measure(gpu, workload, [Contender("nearly", nearly), Contender("short", lambda x: x[:, :1])])
    assert len(workload.pieces) == 5 and wrong.reason.startswith("1 of 360 elements are wrong")
    assert misshapen.status == "wrong"


def test_no_ratio_is_given_without_every_peer(bench, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: lambda x: 1 / 0)
    status, output, data = bench(MEMORY, "--only", "rows")
    assert status == 1 and "torch.compile FAILED" in output and data["rows"][0]["rockwise"][0]["ratio"] is None


def test_workers_compile_each_row_and_launch_nothing(monkeypatch, capsys):
    compiled = []

    def compile_(function, *, backend, **_):
        return lambda *inputs: backend(function, inputs)(*inputs)

    def inductor(graph, examples):
        compiled.append(tuple(examples[0].shape))
        if examples[0].shape[0] == 7:
            raise RuntimeError("no Triton")
        return lambda *_: compiled.append("launched")

    monkeypatch.setattr(torch, "compile", compile_)
    monkeypatch.setattr(torch.compiler, "reset", lambda: None)
    monkeypatch.setattr(precompile, "_load_inductor", lambda: inductor)
    monkeypatch.setattr(precompile, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setenv("ROCKWISE_COMPILE_WORKERS", "2")
    precompile.precompile(PaperGpu(), [FusionProblem(f"p{x}", "", "bias_gelu", (x, 40), "bf16") for x in (7, 9)])
    assert compiled == [(7, 40), (9, 40)]
    assert capsys.readouterr().err.splitlines()[1:] == ["p7 was not compiled ahead: RuntimeError: no Triton"]


def test_the_built_in_suites():
    kinds = [MEMORY_SUITE, FUSION_SUITE]
    (_, memory), (_, fusions) = read_suite("memory", kinds), read_suite("fusions", kinds)
    assert (len(memory), len(fusions)) == (14, 12)
    assert memory[0].work * 1e12 == pytest.approx(4 * 16384 * 8193)
    assert max(len(problem.computation().pieces()) for problem in memory + fusions) == 16


@pytest.mark.parametrize(
    "suite, message",
    [
        ("op,shape,dtype,axes\nsum,4x4,f32,2", ":2: the axes (2,) are not distinct axes of a shape with 2"),
        ("op,shape,dtype,axes\nsum,4x4,f32,1 -1", "are not distinct"),
        ("op,shape,dtype,axes\nsum,4x0,f32,1", "shape is '4x0', which is not sizes above 0"),
        ("op,shape,dtype,axes\nsum,4x4,i8,1", "dtype is 'i8'"),
        ("op,shape,dtype,axes\nsoftmax,4x4,f32,0 1", "softmax takes one axis"),
        ("op,shape,dtype,axes\nrms_norm,4x4,f32,0", "only the last axes"),
        ("op,shape,dtype,axes\npermute,4x4,f32,0", "permute needs all 2 axes"),
        ("op,shape,dtype\nsum,4x4,f32", "lacks the column 'axes'"),
        ("fusion,shape,dtype\nlinear_gelu,4x4,f16", "the shape of linear_gelu is m x n x k"),
        ("fusion,shape,dtype\nrotary,1x1x1x3,f16", "must be even"),
    ],
)
def test_bad_rows(bench, suite, message):
    status, output, _ = bench(suite)
    assert status == 2 and message in output


def test_there_is_no_config_to_choose(bench):
    status, output, _ = bench(MEMORY, "--config", "threads=64")
    assert status == 2 and "--config does not apply to a memory suite" in output
