"""A user's kernel on a GPU: the alignment of each array, and tuning on copies."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rockwise as rw
from rockwise import lang as rl
from sim.lang import test_alignment

pytestmark = pytest.mark.gpu


@pytest.fixture
def store_file(tmp_path):
    rw.use_tuning_store(path := tmp_path / "tuning.json")
    yield path
    rw.use_tuning_store(None)


def entries_in(path):
    return json.loads(path.read_text())["kernels"] if path.exists() else []


def on_the_gpu(torch, array):
    """With its strides, its alignment and the poison between its rows."""
    memory, size = array.base, array.itemsize
    start, lead = (array.ctypes.data - memory.ctypes.data) // size, memory.ctypes.data % 16 // size
    copy = torch.from_numpy(np.pad(memory, (lead, 0))).cuda()
    return copy.as_strided(array.shape, [x // size for x in array.strides], lead + start)


@pytest.mark.parametrize("name", list(test_alignment.CASES)[1:])
def test_each_array_keeps_its_class(name, torch):
    a, b, bias = (on_the_gpu(torch, x) for x in test_alignment.CASES[name])
    c = torch.full((len(a), len(bias)), torch.nan, device="cuda")
    assert test_alignment.name_of(test_alignment.product.variant_for(a, b, bias, c)) == name
    assert torch.equal(test_alignment.product(a, b, bias, c).double(), a.double() @ b.double() + bias)


def make_append():
    @rw.autotune([{"block": 32, "threads": 32}, {"block": 1024}], key="n")
    @rw.kernel
    def append(x: rl.Input("T", "n"), calls: rl.InOut("i32", 1), total: rl.InOut("T", "n"), block: rl.Constant):
        start = rl.grid(rl.ceil_div(x.shape[0], block)) * block
        part = total.tile((start,), (block,))
        rl.store(rl.load(part) + rl.load(x.tile((start,), (block,))), part)
        with rl.when(start == 0):
            rl.store(rl.load(calls) + 1, calls)

    return append


@pytest.mark.filterwarnings("error:append")
def test_the_first_call_outside_a_capture_tunes_on_copies(torch, store_file):
    append, x = make_append(), torch.randn(1 << 23, device="cuda")[::2]
    calls, total = torch.zeros(1, dtype=torch.int32, device="cuda"), torch.zeros(len(x), device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        append(x, calls, total)
    assert not entries_in(store_file)
    graph.replay()
    append(x, calls, total)
    append(x, calls, total)
    assert calls.item() == 3 and torch.equal(total, x + x + x)
    assert [entry["config"] for entry in entries_in(store_file)] == [{"block": 1024}]
    assert make_append().variant_for(x, calls, total).config == {"block": 1024}


@pytest.mark.filterwarnings("error:append")
def test_arrays_of_another_library_are_tuned_too(torch, store_file):
    x = np.random.default_rng(0).normal(size=1 << 20).astype(np.float16)
    arrays = [rw.to_device(each) for each in (x, np.zeros(1, np.int32), np.zeros_like(x))]
    make_append()(*arrays)
    assert_array_equal(arrays[2].numpy(), x)
    assert arrays[1].numpy() == 1 and len(entries_in(store_file)) == 1


def test_a_compiled_function_tunes(torch, store_file):
    from rockwise.torch import backend

    append, x = make_append(), torch.randn(1 << 20, device="cuda")
    calls, total = torch.zeros(1, dtype=torch.int32, device="cuda"), torch.zeros_like(x)

    @torch.compile(backend=backend, fullgraph=True)
    def function(x, calls, total):
        append(2 * x, calls, total)
        return total + 1

    assert torch.equal(function(x, calls, total), 2 * x + 1) and torch.equal(total, 2 * x)
    assert calls.item() == 1 and len(entries_in(store_file)) == 1
