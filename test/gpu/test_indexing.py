"""Gathers, scatters and random numbers on the GPU."""

import os
import subprocess
import sys

import numpy as np
import pytest

import rockwise as rw
from support import indexing_cases as cases
from support import philox
from support.random_graphs import poisoned_outputs

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _poison():
    with poisoned_outputs():
        yield


def to_gpu(torch, array):
    bits = np.ascontiguousarray(array).view(np.uint8)
    return torch.from_numpy(bits).cuda().view(getattr(torch, array.dtype.name))


def to_host(tensor):
    return (tensor.double() if tensor.is_floating_point() else tensor).cpu().numpy()


@pytest.mark.parametrize("name", cases.CASES)
def test_case(torch, name):
    arguments = cases.arguments_of(name, cases.LARGE)
    cases.check(name, arguments, to_host(rw.fuse(cases.CASES[name][1])(*(to_gpu(torch, x) for x in arguments))))


def test_the_mode_fill_reads_zeros_and_drops_writes(torch):
    memory = torch.tensor([np.nan, 1, 2, 3, 4, np.nan], device="cuda")
    results = rw.fuse(cases.filling)(memory[1:5], torch.tensor(cases.MOSTLY_OUT_OF_RANGE, device="cuda"))
    assert [x.tolist() for x in results] == cases.FILLED


_BAD_INDEX = """
import torch, rockwise as rw, rockwise.torch
from torch.nn import functional as F
x, i = torch.randn(256, 256, device="cuda").bfloat16(), torch.arange(256, device="cuda")
call = {}
call(x, i).cpu()
print("the good indices passed", flush=True)
i[77] = {}
call(x, i)
torch.cuda.synchronize()
"""


@pytest.mark.parametrize(
    ("call", "bad"),
    [
        ("rw.take", 65536),
        ("lambda x, i: rw.embedding(i, x)", -257),
        ("lambda x, i: rw.scatter_add(x, 1, i[None], 1)", 256),
        ("rw.cross_entropy", -1),
        ("rw.fuse(lambda x, i: x @ x + x[i])", 256),
        ("torch.compile(lambda x, i: F.embedding(i, x), backend='rockwise')", -1),
        ("torch.compile(lambda x, i: (x * 0).scatter(1, i[:, None], 1.0), backend='rockwise')", 256),
    ],
)
def test_an_index_out_of_range_is_an_error_by_the_next_synchronisation(torch, call, bad):
    """It ruins the CUDA context, so each case has a process of its own."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", _BAD_INDEX.format(call, bad)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert "the good indices passed" in result.stdout and result.returncode
    assert ("CUDA error" if "@" in call else "is out of range") in result.stdout + result.stderr


def test_the_last_of_many_equal_indices_wins(torch):
    index, source = torch.randint(0, 100, (1 << 20,), device="cuda"), torch.randn(1 << 20, device="cuda")
    last = np.zeros(100, np.int64)
    np.maximum.at(last, to_host(index), np.arange(1 << 20))
    assert (to_host(rw.scatter(torch.zeros(100, device="cuda"), 0, index, source)) == to_host(source)[last]).all()


def test_labels_that_are_ignored(torch):
    logits = torch.tensor([1.0, 2.0, 3.0], device="cuda").expand(2, 3)
    losses = rw.cross_entropy(logits, torch.tensor([2, -100], device="cuda"), reduction="none")
    np.testing.assert_allclose(to_host(losses), [0.407606, 0], 1e-5)


def test_cross_entropy_over_a_large_vocabulary(torch):
    logits = (4 * torch.randn(300, 128256, device="cuda")).bfloat16()
    labels = torch.randint(0, 128256, (300,), device="cuda")
    losses = rw.fuse(lambda x, y: rw.cross_entropy(x.astype("f32"), y, reduction="none"))(logits, labels)
    expected = torch.nn.functional.cross_entropy(logits.double(), labels, reduction="none")
    np.testing.assert_allclose(to_host(losses), to_host(expected), 1e-5, 1e-5)


def test_random_numbers_are_those_of_the_simulator(torch):
    @rw.fuse
    def draw(like, seed):
        return [function((200, 128), seed=seed, offset=2**40, like=like) for function in (rw.uniform, rw.normal)]

    uniform, normal = draw(torch.empty(0, device="cuda"), 2**64 - 3)
    assert (to_host(uniform) == philox.uniform((200, 128), 2**64 - 3, 2**40)).all()
    np.testing.assert_allclose(to_host(normal), draw(np.empty(0), 2**64 - 3)[1], atol=1e-5)


def test_a_replayed_graph_draws_anew(torch):
    x = torch.ones(100, 256, dtype=torch.bfloat16, device="cuda")
    seed, offset = torch.tensor([11], device="cuda"), torch.tensor(0, device="cuda")
    rw.dropout(x, 0.5, seed=seed, offset=offset)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = rw.dropout(x, 0.5, seed=seed, offset=offset)
        offset += 1
    for turn in range(3):
        graph.replay()
        assert (to_host(y) == 2 * (philox.uniform(x.shape, 11, turn) >= 0.5)).all()
