"""Fused functions on the GPU."""

import ml_dtypes
import numpy as np
import pytest

import rockwise as rw
from support import random_graphs
from support.fusion_cases import CASES
from support.unpacking_cases import SPELLINGS, check_unpacking

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _poison():
    with random_graphs.poisoned_outputs():
        yield


def to_gpu(torch, memory, shape, strides, offset):
    """A copy of a flat array, and a view of the copy."""
    copy = torch.from_numpy(memory.view(np.uint8).copy()).cuda().view(getattr(torch, memory.dtype.name))
    return copy, copy.as_strided(shape, strides, offset)


def to_host(torch, tensor):
    dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    return tensor.reshape(-1).view(torch.uint8).cpu().numpy().view(dtype).reshape(tensor.shape)


@pytest.mark.parametrize("seed", range(1000, 1060))
def test_random_graph(torch, seed):
    mode = random_graphs.MODES[seed % len(random_graphs.MODES)]
    graph = random_graphs.draw(seed, mode, negative_strides=False)
    print(graph)
    copies = [to_gpu(torch, x.memory, x.shape, x.strides, x.offset) for x in graph.arguments]
    with random_graphs.planning_for(mode):
        outputs = graph.function()(*(view for _, view in copies))
    memories = [to_host(torch, memory) for memory, _ in copies]
    random_graphs.check_results(graph, [to_host(torch, output) for output in outputs], memories)


@pytest.fixture
def run(torch):
    def moved(array):
        if not array.size:
            return torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device="cuda")
        strides = [stride // array.itemsize for stride in array.strides]
        memory = array[tuple(slice(None if stride else 1) for stride in strides)].reshape(-1)
        return to_gpu(torch, memory, array.shape, strides, 0)[1]

    def run(function, *arrays):
        result = function(*map(moved, arrays))
        return [to_host(torch, x) for x in result] if isinstance(result, tuple | list) else to_host(torch, result)

    return run


@pytest.mark.parametrize("case", CASES)
def test_case(run, case):
    case(run)


@pytest.mark.parametrize(("rows", "dtype"), [(1, ml_dtypes.bfloat16), (19, np.float16), (40, ml_dtypes.bfloat16)])
@pytest.mark.parametrize("function", SPELLINGS)
def test_unpacked_weights(run, function, rows, dtype):
    check_unpacking(run, function, rows, dtype)


def test_more_than_2_to_the_31_elements(torch):
    size = 2**31 + 8
    x = torch.ones(size, dtype=torch.int8, device="cuda")
    rows = x.as_strided((3, 4), (2**30, 1))
    rows.copy_(torch.tensor([[1], [2], [3]]))
    x[-2] = 100
    assert rw.sum(rows, 1).tolist() == [4, 8, 12]
    assert [each.item() for each in rw.fuse(lambda x: (x.sum(), x.argmax()))(x)] == [size + 4 + 8 + 99, size - 2]
    assert torch.equal(rw.negative(x), -x)


@pytest.mark.parametrize(("shape", "axis"), [((3, 4_000_001), 1), ((200_000, 96), 0)])
def test_split_reductions_give_the_same_bits(torch, shape, axis):
    x, function = torch.randn(shape, device="cuda") + 1, rw.fuse(lambda x: (x.sum(axis), x.var(axis)))
    assert function.explain(x).kernels[0].config.is_split
    first = torch.stack(function(x))
    expected = torch.stack([x.double().sum(axis), x.double().var(axis, correction=0)])
    torch.testing.assert_close(first.double(), expected, rtol=1e-5, atol=0)
    for _ in range(50):
        assert torch.equal(torch.stack(function(x)), first)


def test_a_captured_graph_reads_the_new_input(torch):
    @rw.fuse
    def function(x, calls):
        calls += 1
        return rw.softmax(x - x.mean(0)), x.sum()  # A temporary, and a workspace.

    x, calls = torch.randn(2048, 1024, device="cuda"), torch.zeros((), dtype=torch.int32, device="cuda")
    function(x, calls)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        probabilities, total = function(x, calls)
    for _ in range(2):
        wide = x.normal_(1).double()
        graph.replay()
        torch.testing.assert_close(probabilities.double(), (wide - wide.mean(0)).softmax(-1), rtol=1e-4, atol=0)
        torch.testing.assert_close(total.double(), wide.sum(), rtol=1e-5, atol=0)
    assert calls.item() == 3
