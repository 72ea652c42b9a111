"""Calls that take several launches and a workspace, and launches that overlap."""

import numpy as np
import pytest

import rockwise as rw
from rockwise.kernels.gemm import variants as gemm
from support.products import assert_is_product, check_product, operand, poisoned

pytestmark = pytest.mark.gpu
TILE = {"block_m": 64, "block_n": 64, "block_k": 64, "threads": 128, "stages": 3, "cluster": 1, "swap_operands": False}
# Sizes, and the parts of k. Odd sizes make the rows misaligned, and there is enough work to repack them.
CALLS = {"split": ((136, 200, 4104), 5), "repacked": ((331, 333, 335), 1), "both": ((131, 133, 2051), 3)}
each_call = pytest.mark.parametrize(("sizes", "parts"), CALLS.values(), ids=CALLS)


def kernel_with(arch, parts, **options):
    return rw.gemm_kernel(arch=arch, batch=None, config=TILE | {"split_k": parts}, **options)


def test_the_odd_sizes_are_large_enough_to_be_repacked():
    assert all(np.prod(sizes) >= gemm.REPACKING_WORK for sizes, _ in CALLS.values())


@pytest.mark.parametrize("parts", [2, 7, 19])
def test_any_count_of_parts(torch, arch, parts):
    for k, batch in [(8, ()), (1000, (3,)), (4104, ())]:
        check_product(torch, kernel_with(arch, parts), 136, 200, k, dtype=torch.float16, batch=batch)


def test_1000_repeats_on_two_streams_give_the_same_bits(torch, arch):
    """Each stream has its own inputs, so a shared workspace would show. Their sums depend on the order."""
    kernel, streams = kernel_with(arch, 8, out_dtype="f32"), [torch.cuda.Stream() for _ in range(2)]
    shapes = [(128, 8192), (8192, 128)]
    inputs = [[torch.randn(shape, dtype=torch.float16, device="cuda") for shape in shapes] for _ in streams]
    firsts = [kernel(a, b) for a, b in inputs]
    results = torch.full((2, 1000, 128, 128), float("nan"), device="cuda")
    torch.cuda.synchronize()
    for repeat in range(1000):
        for stream, (a, b), outputs in zip(streams, inputs, results, strict=True):
            with torch.cuda.stream(stream):
                if repeat % 100 == 0:  # Lets the host get ahead, so that the streams really run at once.
                    torch.cuda._sleep(20_000_000)
                kernel(a, b, out=outputs[repeat])
    torch.cuda.synchronize()
    for (a, b), first, outputs in zip(inputs, firsts, results, strict=True):
        torch.testing.assert_close(first.double(), a.double() @ b.double(), rtol=0, atol=0.02)
        assert (outputs.view(torch.int32) == first.view(torch.int32)).all()


@each_call
def test_a_pytorch_graph(torch, arch, sizes, parts):
    (m, n, k), kernel = sizes, kernel_with(arch, parts)
    a, b = operand(torch, (m, k), torch.float16), operand(torch, (k, n), torch.float16)
    c, _ = poisoned(torch, (m, n), torch.float16)
    kernel(a, b, out=c)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel(a, b, out=c)
        again = kernel(a, b)  # It may get the memory of the first call's workspace.
    for _ in range(3):
        a.copy_(operand(torch, (m, k), torch.float16))
        c.fill_(float("nan"))
        graph.replay()
        assert_is_product(c, a, b)
        assert_is_product(again, a, b)


@each_call
def test_a_cupy_graph(cupy, arch, sizes, parts):
    (m, n, k), kernel, generator = sizes, kernel_with(arch, parts), np.random.default_rng(0)
    host_b = generator.integers(-3, 4, (k, n)).astype(np.float16)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        a, b = cupy.zeros((m, k), np.float16), cupy.asarray(host_b)
        c = kernel(a, b)
        stream.begin_capture()
        kernel(a, b, out=c)
        graph = stream.end_capture()
        for _ in range(3):
            a.set(host_a := generator.integers(-3, 4, (m, k)).astype(np.float16))
            c.fill(np.nan)
            graph.launch(stream)
            assert np.array_equal(c.get(), (host_a.astype(np.float64) @ host_b.astype(np.float64)).astype(np.float16))


@pytest.mark.parametrize("is_captured", [False, True])
@pytest.mark.parametrize(("m", "n"), [(16, 2048), (1024, 1024), (333, 1001)])
def test_a_chain_of_dependent_launches(torch, arch, m, n, is_captured):
    """Each launch reads what the last one wrote, and overwrites what that read. Permutations keep it all exact."""
    order = torch.randperm(n, device="cuda")
    w, start = (
        torch.eye(n, dtype=torch.float16, device="cuda")[:, order].contiguous(),
        operand(torch, (m, n), torch.half),
    )
    x, y, split = start.clone(), torch.empty_like(start), kernel_with(arch, 4)

    def chain():
        for _ in range(20):
            rw.matmul(x, w, out=y)
            rw.matmul(y, w, out=x)
            x.add_(1)
            split(x, w, out=y)
            split(y, w, out=x)
            y.fill_(float("nan"))

    chain()
    if is_captured:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            chain()
    x.copy_(start)
    torch.cuda._sleep(50_000_000)  # Launches overlap only if they are already waiting.
    (graph.replay if is_captured else chain)()
    expected = start + 20
    for _ in range(80):
        expected = expected[:, order]
    assert torch.equal(x, expected)
