"""Each library's arrays, streams and graphs."""

import threading

import ml_dtypes
import numpy as np
import pytest

import rockwise as rw
from rockwise.cli.main import main
from support.products import assert_is_product, operand, poisoned

pytestmark = pytest.mark.gpu
M, N, K = 264, 392, 136


class Foreign:
    """An array that offers nothing but DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def on_host(dtype=np.float16, seed=0):
    """Operands, and their rounded product."""
    generator = np.random.default_rng(seed)
    a, b = (generator.integers(-3, 4, shape).astype(np.float64) for shape in [(M, K), (K, N)])
    return a.astype(dtype), b.astype(dtype), (a @ b).astype(dtype)


def tensors(torch):
    a, b = operand(torch, (M, K), torch.float16), operand(torch, (K, N), torch.float16)
    return a, b, poisoned(torch, (M, N), torch.float16)[0]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_numpy_alone(dtype):
    a, b, expected = on_host(dtype)
    for stored_b in (b, np.asfortranarray(b)):
        c = rw.matmul(rw.to_device(a), rw.to_device(stored_b)).numpy()
        assert c.dtype == dtype and np.array_equal(c, expected)


def test_pytorch(torch):
    a, b, _ = tensors(torch)
    c = rw.matmul(a, b)
    assert (type(c), c.device, c.dtype) == (torch.Tensor, a.device, torch.float16)
    assert_is_product(c, a, b)
    with pytest.raises(rw.ArgumentError, match="one device"):
        rw.matmul(a, b.cpu())


def test_dlpack_in_and_out(torch):
    a, b, _ = tensors(torch)
    assert_is_product(torch.from_dlpack(rw.matmul(Foreign(a), Foreign(b))), a, b)
    assert_is_product(rw.matmul(Foreign(a), b), a, b)


def test_the_current_stream_is_used_and_nothing_waits(torch):
    a, b, c = tensors(torch)
    rw.matmul(a, b, out=c)
    new_a = operand(torch, (M, K), torch.float16)
    a.copy_(-new_a)  # Loads the copy kernel, which could wait for the device.
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(1_000_000_000)
        a.copy_(new_a)  # On any other stream, the product would come before this.
        rw.matmul(a, b, out=c)
        assert not stream.query()
    stream.synchronize()
    assert_is_product(c, new_a, b)


@pytest.mark.parametrize("allocates", [False, True])
def test_a_graph_replays_on_changed_input(torch, allocates):
    a, b, c = tensors(torch)
    rw.matmul(a, b)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        c = rw.matmul(a, b, out=None if allocates else c)
    for _ in range(2):
        a.copy_(operand(torch, (M, K), torch.float16))
        c.fill_(float("nan"))
        graph.replay()
        assert_is_product(c, a, b)


def test_a_first_call_may_be_captured(torch, arch):
    a, b, c = tensors(torch)
    kernel = rw.gemm_kernel(M, N, K, "f16", arch)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel(a, b, out=c)
    assert c.isnan().all()
    graph.replay()
    assert_is_product(c, a, b)


def test_threads_that_have_never_used_the_gpu(torch):
    calls = [tensors(torch) for _ in range(4)]
    threads = [threading.Thread(target=rw.matmul, args=(a, b), kwargs={"out": c}) for a, b, c in calls]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for a, b, c in calls:
        assert_is_product(c, a, b)


def test_cupy(cupy):
    a, b, expected = on_host()
    c = rw.matmul(cupy.asarray(a), cupy.asarray(b))
    assert type(c) is cupy.ndarray and np.array_equal(c.get(), expected)
    assert np.array_equal(rw.matmul(cupy.asarray(a)[::-1], cupy.asarray(b)[:, ::-1]).get(), expected[::-1, ::-1])
    assert np.array_equal(cupy.from_dlpack(rw.to_device(a)).get(), a)


def test_a_captured_cupy_array_under_a_computed_key(cupy):
    config, x = {"gain": 2.0, "layer1": cupy.ones(3)}, cupy.arange(8, dtype="f")
    function = rw.fuse(lambda x: x * config["gain"] * config[f"layer{x.ndim}"][1].item())
    for value in (1, 5):
        config["layer1"][1] = value
        assert function(x).tolist() == [2 * value * each for each in range(8)]


def test_a_cupy_graph_captures_cupys_current_stream(cupy):
    host_a, host_b, expected = on_host()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        a, b = cupy.asarray(-host_a), cupy.asarray(host_b)
        c = rw.matmul(a, b)
        stream.begin_capture()
        rw.matmul(a, b, out=c)
        graph = stream.end_capture()
        a.set(host_a)
        graph.launch(stream)
        assert np.array_equal(c.get(), expected)


def test_a_saved_kernel_runs_every_kind_of_operand(torch, arch, tmp_path):
    rw.gemm_kernel(n=N, k=K, dtype="f16", arch=arch).save(tmp_path / "gemm.rock")
    loaded = rw.load(tmp_path / "gemm.rock")
    for offset in (0, 1):
        a, b = (operand(torch, shape, torch.float16, offset=offset) for shape in [(M, K), (K, N)])
        assert_is_product(loaded(a, b, out=poisoned(torch, (M, N), torch.float16, offset=offset)[0]), a, b)


def test_the_run_command_uses_the_gpu(capsys):
    assert main(["run", "gemm", "-m", "300", "-n", "200", "-k", "1000", "-t", "bf16"]) == 0
    assert "ran on " in capsys.readouterr().out


def test_the_bench_command(torch, tmp_path, capsys):
    (tmp_path / "suite.csv").write_text("m,n,k,dtype\n1024,1024,512,bf16\n")
    assert main(["bench", str(tmp_path / "suite.csv"), "--seconds", "0.05"]) == 0
    assert "1 of 1 rows" in capsys.readouterr().out


def test_other_views_at_the_addresses_of_a_warm_call(torch):
    a, b = (operand(torch, (K, K), torch.float16) for _ in range(2))
    c, _ = poisoned(torch, (K, K), torch.float16)
    for x, y, out in [(a, b, c), (a.T, b, c), (a[:8], b, c[:8]), (a, b.T, c.T)] * 2:
        for _ in range(2):
            c.fill_(float("nan"))
            assert torch.equal(rw.matmul(x, y, out=out), (x.double() @ y.double()).half())
    with pytest.raises(rw.ArgumentError, match="requires grad"):
        rw.matmul(a.requires_grad_(), b.T, out=c.T)
