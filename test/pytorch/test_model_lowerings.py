"""Searches, windows, weight norm and optimisers through the back end. None of these may stay with PyTorch."""

import math

import pytest
import torch
from torch.nn import functional as F

import rockwise as rw
import rockwise.torch
from support.pytorch import assert_compiles_as_eager
from support.sweeps import sampled


def compiled(function, **settings):
    return torch.compile(function, backend="rockwise", options={"strict": True}, **settings)


def searches(x):
    x = (x.detach() * 2).round()
    rows, order = x[0, 0].sort()
    lines = torch.cat([rows[0], rows.new_full((1,), math.nan)])
    return [
        torch.searchsorted(rows, x[1, 0]),
        torch.searchsorted(x[0, 0], x[1, 0], side="right", sorter=order, out_int32=True),
        torch.bucketize(x.log(), lines, right=True),
        torch.bucketize(x + 0.5, rows[1].int()),
        torch.isin(x, rows[0, :2]),
    ]


def masks(x):
    return x[0].masked_scatter(x[1, 0] > 0, x[1] * 2), (x > 1).any((0, 2)), (x > -1).all(())


def windows(x):
    columns = F.unfold(x, (3, 2), dilation=(1, 2), padding=(1, 0), stride=(2, 1))
    return columns * 2, F.fold(F.unfold(x, 2, stride=2) + 1, x.shape[2:], 2, stride=2), x.unfold(3, 3, 2) * 2


def diagonals(x):
    scattered = x.diagonal_scatter(x[:, :, 0, :4], -1, 2, 3)
    return x.diagonal(1, 3, 1) * 2, torch.diag_embed(x[0], -1, 2, 0), scattered, x[0, 0].trace()


def flat_indices(x):
    i = torch.tensor([3, -1, 3], device=x.device)
    most = x[0].index_reduce(2, i.abs(), x[1, ..., :3], "amax")
    return x.take(i), x.put(i, x[0, :, 0, 0], accumulate=True), most


def updates_of_scalars(x):
    scalar, zero, row = x[0, 0, 0, 0], torch.zeros((), dtype=torch.int64, device=x.device), x[1, 0, 0]
    reads = scalar.gather(0, zero), row.gather(0, zero), scalar.index_select(0, zero)
    sums = scalar.scatter_add(0, zero, row[1]), row.index_add(0, zero, row[1:2]), scalar.index_copy(0, zero, row[2])
    return reads, sums, scalar.index_fill(0, zero, 2), row.scatter(0, zero, scalar)


def products(x):
    i, row = torch.tensor([3, 1, 3, 3], device=x.device), x[1, 0, 0].detach()
    by_name = row.scatter(0, i, 2.5, reduce="add"), row.scatter(0, i, 1.5, reduce="multiply")
    return by_name, x[0, 0, 0].scatter_reduce(0, i, x[1, 0, 1, :4], "prod")


def weight_norm(x):
    return torch._weight_norm(x, x[:, :1, :1, :1] + 3, 0), torch._weight_norm(x[0, 0], x[1, 0, :1], 1)


def global_pool(x):
    return F.adaptive_avg_pool2d(x.contiguous(memory_format=torch.channels_last) * 2, 1).flatten(1) * 3


FAMILIES = [searches, masks, windows, diagonals, flat_indices, updates_of_scalars, products, weight_norm, global_pool]


@pytest.mark.parametrize("family", sampled(FAMILIES, global_pool))
def test_family(family, device):
    assert_compiles_as_eager(family, torch.randn(2, 3, 5, 6, device=device, requires_grad=True))


@pytest.mark.long
@pytest.mark.parametrize("family", [searches, masks, windows, weight_norm, global_pool])
def test_sizes_that_change(family, device):
    function = assert_compiles_as_eager(family, torch.randn(2, 3, 5, 6, device=device), dynamic=True)
    x = torch.randn(3, 4, 7, 19, device=device)
    torch.testing.assert_close(function(x), family(x))


def test_counts_must_add_up_to_the_size_that_is_given():
    repeat = compiled(lambda x, counts: x.repeat_interleave(counts, output_size=5))
    assert repeat(torch.tensor([7, 8, 9]), torch.tensor([2, 0, 3])).tolist() == [7, 7, 9, 9, 9]
    for counts in ([2, 1, 3], [2, 0, 2], [3, -1, 3]):
        with pytest.raises(rw.SimulationError, match="index 1"):
            repeat(torch.tensor([7, 8, 9]), torch.tensor(counts))


@pytest.mark.long
def test_a_mask_may_not_ask_for_more_than_the_source_has():
    with pytest.raises(rw.SimulationError, match="index 2"):
        compiled(lambda x, source: x.masked_scatter(x > 0, source))(torch.ones(3), torch.ones(2))


@pytest.mark.parametrize("dtype", sampled([torch.float32, torch.bfloat16], torch.float32))
@pytest.mark.parametrize("name", sampled(["RMSprop", "AdamW", "Adagrad", "NAdam"], "RMSprop"))
def test_an_optimiser_that_takes_one_tensor_at_a_time(name, dtype, device):
    start, grads = torch.randn(4, 3, device=device, dtype=dtype), torch.randn(3, 4, 3, device=device, dtype=dtype)

    def train(wrap):
        parameter = torch.nn.Parameter(start.clone())
        optimiser = getattr(torch.optim, name)([parameter], lr=0.1, foreach=False)
        step = wrap(lambda: optimiser.step())
        for parameter.grad in grads:
            step()
        return parameter

    tolerances = {"rtol": 0.02, "atol": 0.02} if dtype == torch.bfloat16 else {}
    torch.testing.assert_close(train(compiled), train(lambda step: step), **tolerances)
    assert rockwise.torch.report().ops
