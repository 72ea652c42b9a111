"""Reductions in an epilogue, and matmuls side by side, on a GPU."""

import pytest

import rockwise as rw
from rockwise.fusion import epilogue_reductions
from support.epilogue_cases import REDUCTIONS, assert_matches, heads, layer, projections, reduced, with_fields
from support.random_graphs import poisoned_outputs

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _at_any_cost(monkeypatch):
    monkeypatch.setattr(epilogue_reductions, "_LEAST_GAIN", -1)


def check_one_kernel(torch, function, arrays):
    fused = rw.fuse(lambda *tensors: function(rw, *tensors))

    def run(*arrays):
        tensors = [torch.from_numpy(x).cuda() for x in arrays]
        assert len(fused.explain(*tensors).kernels) == 1
        with poisoned_outputs():
            results = fused(*tensors)
        for array, tensor in zip(arrays, tensors, strict=True):
            array[...] = tensor.cpu().numpy()
        return tuple(x.cpu().numpy() for x in (results if isinstance(results, tuple) else [results]))

    assert_matches(function, arrays, run)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_reduction_of_more_tiles_than_multiprocessors(torch, name):
    check_one_kernel(torch, reduced(name), layer(2100, 2312, 72))


@pytest.mark.parametrize(("name", "sizes", "parts"), [("columns", (21, 136, 1000), 3), ("rows", (67, 67, 9), 1)])
def test_a_reduction_of_a_batch_that_is_split_or_odd(torch, monkeypatch, name, sizes, parts):
    with_fields(monkeypatch, split_k=parts)
    check_one_kernel(torch, reduced(name), layer(*sizes, batch=(3,)))


def test_sums_repeat_exactly(torch):
    x, w = (torch.randn(shape, device="cuda").bfloat16() for shape in [(4096, 512), (512, 2048)])
    function = rw.fuse(lambda x, w: rw.relu(x @ w).astype("f32").sum(0))
    first = function(x, w)
    torch.testing.assert_close(first.double(), (x.double() @ w.double()).relu().sum(0), rtol=1e-3, atol=0)
    assert all(torch.equal(function(x, w), first) for _ in range(30))


@pytest.mark.parametrize(
    ("m", "widths", "fields"),
    [
        (1, (4096, 1024, 1024), {}),
        (16, (1000, 136, 72), {"split_k": 3}),
        (2100, (2312, 520, 264), {}),
        (2100, (2312, 520, 264), {"cluster": 2, "cluster_along": "m"}),
    ],
)
def test_matmuls_side_by_side(torch, arch, monkeypatch, m, widths, fields):
    if arch in ("sm_100a", "sm_103a") or ("cluster" in fields and arch != "sm_90a"):
        pytest.skip(f"{arch} has no such kernel")
    with_fields(monkeypatch, **fields)
    check_one_kernel(torch, projections, heads(m, widths, 328))
