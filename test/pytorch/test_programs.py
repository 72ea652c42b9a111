"""The one route from a call to a launch: the same kernels by any way in, updates in place, and replay."""

import functools
from unittest import mock

import pytest
import torch
from torch.nn import functional as F

import rockwise as rw
import rockwise.torch
from support.processes import at_once
from support.programs import recording_programs
from support.pytorch import assert_compiles_as_eager


def kernels_of(function, *inputs):
    with rw.simulate("gfx942") as simulation:
        function(*inputs)
    return [launch.kernel for launch in simulation.launches]


@pytest.mark.parametrize(
    ("ours", "theirs", "shapes"),
    [
        (rw.matmul, torch.matmul, [(24, 16), (16, 8)]),
        (rw.matmul, torch.matmul, [(2, 3, 8, 16), (2, 3, 16, 8)]),
        (rw.linear, F.linear, [(2, 12, 16), (8, 16), (8,)]),
        (rw.softmax, lambda x: x.softmax(-1), [(5, 300)]),
        (lambda x: rw.sum(x, 0), lambda x: x.sum(0), [(50, 30)]),
        (rw.exp, torch.exp, [(7, 9)]),
    ],
)
def test_a_computation_gets_the_same_kernels_by_every_way_in(ours, theirs, shapes):
    inputs = [torch.randn(shape) for shape in shapes]
    direct = kernels_of(ours, *inputs)
    assert direct and direct == kernels_of(rw.fuse(lambda *x: ours(*x)), *inputs)
    assert direct == kernels_of(torch.compile(lambda *x: theirs(*x), backend="rockwise"), *inputs)


def test_a_permuted_batched_matmul_is_one_copy_and_one_gemm_by_every_way_in():
    q, k = torch.randn(2, 4, 8, 3, 16).transpose(2, 3)
    routes = rw.matmul, rw.fuse(lambda a, b: a @ b), torch.compile(lambda a, b: a @ b, backend="rockwise")
    direct, fused, compiled = (kernels_of(function, q, k.mT) for function in routes)
    assert direct == fused and len(direct) == len(compiled) == 2


def decode_step(cache, counter, q, value):
    cache.index_copy_(2, counter + torch.arange(value.shape[2], device=q.device), value)
    counter += value.shape[2]
    return F.scaled_dot_product_attention(q, cache, cache)


def assign(cache, counter, q, value):
    cache[:, :, counter] = value[:, :, :1] * 2
    cache[:, 1, 3:5] += 1
    return cache.sum(2)


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("function", [decode_step, assign])
def test_a_cache_is_updated_in_place(function, rows, device):
    compiled = torch.compile(function, backend="rockwise", fullgraph=True, options={"strict": True})
    theirs = torch.randn(1, 2, 40, 16, device=device), torch.tensor([3], device=device)
    ours = [x.clone() for x in theirs]
    with recording_programs() as programs:
        for _ in range(5 if device == "cuda" else 2):
            q, value = torch.randn(2, 1, 2, rows, 16, device=device)
            torch.testing.assert_close(compiled(*ours, q, value), function(*theirs, q, value), rtol=1e-4, atol=1e-4)
            torch.testing.assert_close(ours, list(theirs))
    assert all(layout.shape != theirs[0].shape for layout in programs[0].allocated.values())
    assert ours[0]._version > 0


def test_an_update_waits_for_what_pytorch_reads(device):
    def function(x, y):
        scaled, diagonal = x.renorm(2, 0, 1), y.diagonal()
        x.mul_(2), y.add_(1)
        return scaled + x, diagonal * 2, x

    theirs = torch.randn(2, 4, 4, device=device)
    ours = [x.clone() for x in theirs]
    torch.testing.assert_close(torch.compile(function, backend="rockwise")(*ours), function(*theirs.unbind()))
    torch.testing.assert_close(torch.stack(ours), theirs)


def test_an_update_waits_for_a_view_that_only_pytorch_can_take(device):
    def function(x, y):
        pairs, new = x.view(torch.complex64), x + 1
        product = pairs * (y * 2).renorm(2, 0, 1)
        x.copy_(new)
        return product

    x, y = torch.randn(4, 6, device=device), torch.randn(4, 3, device=device)
    ours = x.clone()
    torch.testing.assert_close((torch.compile(function, backend="rockwise")(ours, y), ours), (function(x, y), x))


def test_an_updated_input_may_not_overlap_one_that_only_pytorch_reads(device):
    def function(x, y):
        new = x + 1
        result = (x * 2).median() + y.median()
        x.copy_(new)
        return result

    compiled, x = torch.compile(function, backend="rockwise"), torch.randn(8, device=device)
    compiled(torch.randn(4, device=device), torch.randn(4, device=device))
    ours = x.clone()
    torch.testing.assert_close(compiled(ours[:4], ours[4:]), function(x[:4], x[4:]))
    with pytest.raises(rw.ArgumentError, match="overlaps"):
        compiled(ours[:4], ours[2:6])
    torch.testing.assert_close(ours, x)


def test_a_long_chain_of_views(device):
    def function(x):
        x = x * 2
        for _ in range(301):
            x = x.t()
        return x.renorm(2, 0, 1), x.sin()

    assert_compiles_as_eager(function, torch.randn(3, 4, device=device), strict=False)


@torch.library.custom_op("programs::transposed_in_memory", mutates_args=())
def transposed_in_memory(x: torch.Tensor) -> torch.Tensor:
    return x.T.contiguous().T


transposed_in_memory.register_fake(torch.empty_like)


def test_strides_other_than_the_traced_ones(device):
    x = torch.randn(6, 5, device=device)
    assert_compiles_as_eager(lambda x: (transposed_in_memory(x + 1) * x).sum(1), x, strict=False)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.mT.contiguous(), lambda x: x.mT):
        assert_compiles_as_eager(lambda x: (x @ x.T).sin(), x.requires_grad_())


@pytest.mark.gpu
def test_numbers_on_the_host_are_arguments():
    def function(x, step):
        step += 1
        return (x * step.sqrt()).renorm(2, 0, 1).sum(1) / step + step.i0().isnan()

    compiled, x = torch.compile(function, backend="rockwise"), torch.randn(5, 7, device="cuda")
    ours, theirs = torch.tensor(0.5), torch.tensor(0.5)
    for _ in range(5):
        torch.testing.assert_close(compiled(x, ours), function(x, theirs))
    assert ours == 5.5


def layers(x, weights, scale):
    for w in weights:
        x = rw.rms_norm(x + rw.relu(x @ w) * scale)
    return x


def exact_layers(x, weights, scale):
    for w in weights:
        x = F.rms_norm(x + (x @ w.double()).relu() * scale, x.shape[-1:], eps=1e-5)
    return x


@pytest.fixture
def replayed():
    """A function of several GEMMs with tensor maps, and a check of its results."""
    weights, fused = list(torch.randn(4, 256, 256, device="cuda").half() / 16), rw.fuse(layers)

    def check(result, x, scale):
        torch.testing.assert_close(result.double(), exact_layers(x.double(), weights, scale), rtol=0.01, atol=0.02)

    return lambda x, scale: fused(x, weights, scale), check


def activations(count):
    return [torch.randn(384, 256, device="cuda").half() for _ in range(count)]


@pytest.mark.gpu
def test_replay_with_moved_addresses_changed_scalars_and_kept_results(replayed):
    cuda = pytest.importorskip("rockwise.runtime.cuda")
    run, check = replayed
    calls = [(x, scale) for x in activations(7) for scale in (1.0, 1.0, -0.5)] * 2
    with mock.patch.object(cuda._Graph, "launch", autospec=True, side_effect=cuda._Graph.launch) as replay:
        results = [run(*call) for call in calls]
    for result, call in zip(results, calls, strict=True):
        check(result, *call)
    assert replay.call_count == len(calls) - 2


@pytest.mark.gpu
def test_replay_on_two_streams_and_in_two_threads(replayed):
    run, check = replayed
    inputs = activations(6)
    torch.cuda.synchronize()

    def calls(stream, scale):
        with torch.cuda.stream(stream):
            results = [(run(x, scale), x, scale) for x in inputs * 5]
        stream.synchronize()
        return results

    shared = torch.cuda.Stream()
    streams = torch.cuda.Stream(), torch.cuda.default_stream(), shared, shared
    for results in at_once(*(functools.partial(calls, stream, scale / 2) for scale, stream in enumerate(streams))):
        for result in results:
            check(*result)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_the_caller_can_capture_a_program_that_replays(mode):
    model = torch.nn.Sequential(
        *(x for _ in range(4) for x in (torch.nn.Linear(64, 64), torch.nn.LayerNorm(64)))
    ).cuda()
    compiled, x = torch.compile(model, backend="rockwise", mode=mode), torch.randn(32, 64, device="cuda")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.no_grad():
        with torch.cuda.stream(stream):
            kept, expected = [compiled(x) for _ in range(5)], model(x)
        with torch.cuda.graph(graph, stream=stream):
            captured = compiled(x)
        x.normal_()
        graph.replay()
        torch.testing.assert_close(captured, model(x), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(kept, [expected] * 5, rtol=1e-4, atol=1e-4)
