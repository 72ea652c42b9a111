"""A trace follows the values that it took from a captured tensor, however they are written."""

import pytest
import torch
from torch.testing import assert_close

import rockwise as rw
from rockwise import lang as rl

READS = [
    lambda t: t[1].item(),
    lambda t: float(t.data[1]),
    lambda t: t.tolist()[1],
    lambda t: torch.cat([t, t])[3].item(),
    lambda t: 1.0 if t.sum() > 5 else 2.0,
    lambda t: torch.nn.Parameter(t)[1].item(),
    lambda t: torch.from_dlpack(torch.utils.dlpack.to_dlpack(t))[1].item(),
]


@pytest.mark.parametrize("read", READS)
def test_a_write_that_leaves_the_version_alone(device, read):
    gains, x = torch.tensor([1.0, 2.0], device=device), torch.randn(8, device=device)
    function = rw.fuse(lambda x: x * read(gains))
    for value in (2, 7, 7, 2):
        gains.data[1] = value
        assert gains._version == 0
        assert_close(function(x), x * read(gains))


def test_values_that_are_reached_by_no_name_of_their_own(device):
    model, x = torch.nn.Linear(1, 1, bias=False, device=device), torch.randn(8, device=device)
    weight = model.weight
    weight.grad, weight.gain = torch.ones_like(weight), 1.0
    functions = [
        lambda x: x * sum(each.item() for each in model.parameters()),
        lambda x: x * weight.grad.item(),
        lambda x: x * weight.gain,
    ]
    fused = list(map(rw.fuse, functions))
    for value in (2.0, 3.0):
        weight.data.fill_(value)
        weight.grad.data.fill_(value + 1)
        weight.gain = value + 2
        assert_close([each(x) for each in fused], [each(x) for each in functions])


def test_a_function_that_writes_such_a_tensor_does_so_at_each_call(device):
    sign, x = torch.ones(2, device=device), torch.randn(8, device=device)
    function = rw.fuse(lambda x: x * sign.data.neg_()[0].item())
    assert_close([function(x) for _ in range(4)], [-x, x, -x, x])


def test_only_a_change_to_values_that_were_read_traces_again(device):
    tensors, x, traces = [torch.ones(2, device=device) for _ in range(2)], torch.randn(8, device=device), []

    @rw.fuse
    def function(x):
        traces.append(None)
        return x * tensors[0][0].item() * tensors[1].size(0) * tensors[1].shape[0]

    for value in (2, 3):
        tensors[1].data.fill_(value)
        assert_close(function(x), 4 * x)
    assert len(traces) == 1


@pytest.mark.parametrize("wrap", [lambda f: f, rw.fuse, lambda f: torch.compile(f, backend="rockwise", fullgraph=True)])
def test_a_kernel_follows_such_a_write(device, wrap):
    gains, x = torch.ones(2, device=device), torch.randn(8, device=device)

    @rw.kernel(threads=32)
    def scaled(x: rl.Input("f32", 8), y: rl.Output("f32", 8)):
        for _ in rl.loop(1):
            rl.store(rl.load(x) * gains.tolist()[1], y)

    function = wrap(lambda x: scaled(x) + 1)
    for value in (2, 3):
        gains.data.fill_(value)
        assert_close(function(x), value * x + 1)


@pytest.mark.gpu
def test_a_capture_refuses_only_a_function_that_reads_values_on_the_gpu():
    gain, x = torch.tensor(2.0, device="cuda"), torch.randn(8, device="cuda")
    reading, describing = rw.fuse(lambda x: x * gain.item()), rw.fuse(lambda x: x + gain.numel())
    assert_close((reading(x), describing(x)), (2 * x, x + 1))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = describing(x)
        with pytest.raises(rw.UnsupportedError, match="values of gain, which a CUDA graph cannot repeat"):
            reading(x)
    x += 1
    graph.replay()
    gain.data.fill_(3)
    assert_close((y, reading(x)), (x + 1, 3 * x))
