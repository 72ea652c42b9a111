"""`rockwise bench` on CPU tensors, with stand-ins for PyTorch's CUDA graphs and for our kernel."""

import contextlib
import functools
import itertools
import json
import sys
from types import SimpleNamespace

import pytest

import rockwise as rw
from rockwise.benchmark import gemm
from rockwise.benchmark.attention import ATTENTION_SUITE
from rockwise.cli import bench_command
from rockwise.cli.main import main
from rockwise.tuning import timing
from rockwise.tuning.gpu import open_gpu
from rockwise.tuning.suite_files import read_suite

SUITE = """name,batch,m,n,k,dtype,a_layout,b_layout,class
half,1,24,40,32,f16,km,kn,wide
batched,3,24,40,32,bf16,mk,nk,wide
tensor-float,1,24,40,32,tf32,mk,nk,wide
bytes,1,24,40,32,i8,mk,nk,narrow
fp8,1,32,48,32,e4m3,mk,nk,narrow
batched-bytes,2,24,40,32,i8,mk,nk,narrow
"""


@pytest.fixture
def calls(monkeypatch):
    """The calls that reach Rockwise."""
    torch = pytest.importorskip("torch")
    calls, capturing, ticks = [], [], itertools.count()

    def recordable(function):
        def call(*arguments, **options):
            if capturing:
                capturing[0].append(lambda: function(*arguments, **options))
            else:
                function(*arguments, **options)

        return call

    class Graph(list):
        def replay(self):
            for launch in self:
                launch()

    class Event:
        def __init__(self, enable_timing):
            self.synchronize = lambda: None

        def record(self, stream):
            self.time = next(ticks)

        def elapsed_time(self, end):
            return 1000 * (end.time - self.time)

    @contextlib.contextmanager
    def capture(graph, pool, stream, capture_error_mode):
        capturing.append(graph)
        yield
        capturing.clear()

    def matmul(config, a, b, out, precision):
        c = out
        calls.append((a.stride(), b.stride(), c.dtype, precision, config))
        if c.dtype == torch.int32 and a.ndim == 2:
            raise rw.UnsupportedError("no integers today")
        c.copy_(a.double() @ b.double() * (-1 if config else 1))

    stand_ins = {
        "is_available": lambda: True,
        "Stream": lambda: SimpleNamespace(device="cpu", synchronize=lambda: None),
        "stream": contextlib.nullcontext,
        "get_device_properties": lambda device: SimpleNamespace(name="Paper GPU", L2_cache_size=4096),
        "CUDAGraph": Graph,
        "graph": capture,
        "Event": Event,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    for name in ("mm", "bmm", "_int_mm", "_scaled_mm"):
        monkeypatch.setattr(torch, name, recordable(getattr(torch, name)))
    monkeypatch.setattr(gemm, "matmul_with_config", lambda config: recordable(functools.partial(matmul, config)))
    return calls


@pytest.fixture
def suite(tmp_path):
    (tmp_path / "suite.csv").write_text(SUITE)
    return str(tmp_path / "suite.csv")


def test_each_dtype_is_checked_on_both_sides_and_refusals_are_not_fatal(calls, suite, tmp_path, capsys):
    import torch

    assert main(["bench", suite, "--json", str(tmp_path / "out.json")]) == 0
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    statuses = [(row["library"]["status"], row["rockwise"][0]["status"]) for row in rows]
    assert statuses == [*[("ok", "ok")] * 3, ("ok", "unsupported"), ("ok", "ok"), ("unsupported", "ok")]
    assert ((1, 24), (40, 1), torch.float16, None, {}) in calls
    assert ((32, 1), (1, 32), torch.float32, "tf32", {}) in calls
    assert torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction  # As it was before.
    output = capsys.readouterr().out
    assert output.startswith("Paper GPU") and "Rockwise unsupported: no integers today" in output


def on_rocm(monkeypatch, target, library="Cublaslt"):
    import torch

    properties = SimpleNamespace(name="Paper GPU", L2_cache_size=4 << 20, gcnArchName=target)
    monkeypatch.setattr(torch.version, "hip", "7.0.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.backends.cuda, "preferred_blas_library", lambda: getattr(torch._C._BlasBackend, library))


@pytest.mark.parametrize(
    ("target", "back_end", "library", "mebibytes"),
    [("gfx942:sramecc+:xnack-", "Cublaslt", "hipBLASLt", 256), ("gfx90a", "Cublas", "rocBLAS", 4)],
)
def test_rocm_has_its_own_peers_and_caches(calls, monkeypatch, target, back_end, library, mebibytes):
    on_rocm(monkeypatch, target, back_end)
    with open_gpu() as gpu:
        assert (gemm.GEMM_SUITE.peers(gpu), ATTENTION_SUITE.peers(gpu)) == ([library], ["flash"])
        assert gpu.cache_bytes == mebibytes << 20


@pytest.mark.parametrize(
    ("target", "is_built_in", "dtype"),
    [("gfx942", True, "e4m3fnuz"), ("gfx942", False, "e4m3"), ("gfx950", True, "e4m3")],
)
def test_the_built_in_suite_takes_the_fp8_of_the_card(calls, suite, monkeypatch, capsys, target, is_built_in, dtype):
    on_rocm(monkeypatch, target)
    monkeypatch.setattr(bench_command, "read_suite", lambda name, kinds: read_suite(suite, kinds))  # Small rows.
    monkeypatch.setattr(timing, "count_of_sets", lambda gpu, set_bytes: 2)
    assert main(["bench", "gemm" if is_built_in else suite, "--only", "fp8"]) == 0
    _, titles, row, *_ = capsys.readouterr().out.splitlines()
    assert "hipBLASLt us" in titles and row.split()[2] == dtype and row.split()[-2] == "1.000"


def test_configs_are_compared_and_a_wrong_one_fails_the_run(calls, suite, capsys):
    assert main(["bench", suite, "--only", "half", "--config", "default", "--config", "stages=2"]) == 1
    _, _, first, second, complaint, *_ = capsys.readouterr().out.splitlines()
    assert (first.split()[-3:], second.split()[-3:]) == (["1.000", "0.0%", "default"], ["-", "-", "stages=2"])
    assert "Rockwise WRONG" in complaint and calls[-1][-1] == {}


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["absent.csv"], "cannot read the suite absent.csv"),
        (["--only", "square-4k,square-5k"], "no row or class of the suite is named 'square-5k'"),
        (["--config", "colour=3"], "--config has no option 'colour'"),
        (["--seconds", "0"], "--seconds must be above 0"),
    ],
)
def test_bad_usage_is_found_before_a_gpu_is_needed(arguments, message, capsys):
    assert main(["bench", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_without_pytorch(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main(["bench"]) == 1
    assert "timing needs PyTorch" in capsys.readouterr().err
