"""`scatter` and `scatter_reduce` with few indices, and updates that stay in place."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import rockwise as rw
from support.pytorch import poisoned_outputs
from support.sweeps import sampled

METHODS = ["amax", "mean", "last", "amin", "sum"]
DTYPES = [torch.float32, torch.int32, torch.bfloat16, torch.int64, torch.float64, torch.uint8, torch.float16]


def scattered(x, axis, index, source, method, include_self):
    if method == "last":
        return rw.scatter(x, axis, index, source)
    return rw.scatter_reduce(x, axis, index, source, method, include_self=include_self)


def expected_of(x, axis, index, source, method, include_self):
    """One position of the axis after another, so that the last wins."""
    if method != "last":
        return x.scatter_reduce(axis, index, source, method, include_self=include_self)
    for places, values in zip(index.split(1, axis), source.split(1, axis), strict=True):
        x = x.scatter(axis, places, values)
    return x


def random_case(seed, dtype):
    """Small whole numbers, so that there are ties and every sum is exact. The indices may reach only a corner."""
    random = np.random.default_rng(seed)
    axis, count, width = random.integers(2), random.choice([1, 7, 40], p=[0.2, 0.4, 0.4]), random.choice([3, 8])
    x, source = (torch.tensor(random.integers(0, 5, shape)).to(dtype) for shape in [(170, 8), (count, width)])
    index = torch.tensor(random.integers(0, 5, (count, random.choice([1, width]))) ** 3).expand(count, width)
    x, index, source = (each.T if axis else each for each in (x, index, source))
    return x, int(axis), index, source, METHODS[seed % len(METHODS)], bool(random.integers(2))


@pytest.mark.parametrize("seed", sampled(range(70), 0))
def test_values(seed, device):
    x, axis, index, source, *how = random_case(seed, dtype := DTYPES[seed % len(DTYPES)])
    if dtype.is_floating_point:
        source -= 2
        source[-1, -1], source[0, 0] = -torch.inf, torch.nan
    wide = torch.float64 if dtype.is_floating_point else dtype
    expected = expected_of(x.to(wide), axis, index, source.to(wide), *how).to(dtype)
    is_row = 0 in index.stride()
    x, index, source = (each.to(device) for each in (x, index.narrow(1 - axis, 0, 1) if is_row else index, source))

    def function(x, index, source):
        result = scattered(x, axis, rw.broadcast_to(index, source.shape), source, *how)
        return x.copy_(result) if seed % 3 == 0 else result

    with poisoned_outputs():
        assert_close(rw.fuse(function)(x, index, source).cpu(), expected, equal_nan=True)


@pytest.mark.parametrize("seed", sampled(range(30), 1))
def test_gradients(seed, device):
    x, axis, index, source, *how = random_case(seed, torch.float32)
    grad, found = torch.randn(x.shape), []
    for function, place in ((expected_of, "cpu"), (scattered, device)):
        leaves = [each.to(place, copy=True).requires_grad_() for each in (x, source)]
        if function is expected_of:  # PyTorch has no gradient for a corner.
            width = index.shape[1 - axis]
            corner, rest = leaves[0].split([width, x.shape[1 - axis] - width], 1 - axis)
            result = torch.cat([function(corner, axis, index, leaves[1], *how), rest], 1 - axis)
        else:
            result = function(leaves[0], axis, index.to(place), leaves[1], *how)
        found.append([each.cpu() for each in (result, *torch.autograd.grad(result, leaves, grad.to(place)))])
    assert_close(found[1], found[0])


@pytest.mark.parametrize("is_in_place", sampled([False, True], False))
@pytest.mark.parametrize("method", sampled(METHODS, "last"))
def test_the_workspace_grows_with_the_indices(method, is_in_place):
    def function(x, index, source):
        result = scattered(x, 0, index, source, method, False)
        return x.copy_(result)[0] if is_in_place else result

    x, index, source = (
        np.empty((100_000, 64), np.float16),
        np.empty((100, 64), np.int64),
        np.empty((100, 64), np.float16),
    )
    assert rw.fuse(function).explain(x, index, source).workspace_bytes <= 4 * index.nbytes


@pytest.mark.parametrize("dtype", sampled([torch.float32, torch.float64, torch.bfloat16], torch.float32))
@pytest.mark.parametrize("method", sampled(["amax", "amin"], "amin"))
def test_extremes_of_many_indices_take_one_kernel_and_keep_every_nan(method, dtype, device):
    values = torch.tensor([-torch.nan, torch.nan, -torch.inf, torch.inf, -1.5, -2, 1.5, 2, 0])
    x, *terms = torch.cartesian_prod(values, values, values).T.to(device, dtype).contiguous()
    index, source = torch.arange(len(x), device=device).repeat(2), torch.cat(terms)
    expected = getattr(torch, method)(torch.stack([x, *terms]), 0)

    @rw.fuse
    def update(x, index, source):
        x[...] = rw.scatter_reduce(x, 0, index, source, method)

    plan = update.explain(x, index, source)
    update(x, index, source)
    assert_close(x, expected, rtol=0, atol=0, equal_nan=True)
    assert len(plan.kernels) == 1 and not plan.workspace_bytes


@pytest.mark.long
@pytest.mark.parametrize("shape", [(500, 4, 8), (500, 4), (5000,)])
def test_subscripts_update_an_argument_in_place(shape, device):
    x, values = torch.randn(shape, device=device), torch.randn(4, *shape[2:], device=device)
    indices = [torch.tensor(each, device=device) for each in ([7, -1, 7, 3], [1, 0, -3, 3])][: len(shape)]
    leaves, expected = [each.clone().requires_grad_() for each in (x, values)], x.clone()
    expected[tuple(each[1:] for each in indices)] = values[1:]
    grad = torch.randn_like(x)
    of_x, of_values = torch.autograd.grad(rw.index_put(leaves[0], indices, leaves[1]), leaves, grad)
    assert_close(of_x, grad.index_put(indices, grad.new_zeros(())))
    assert_close(of_values, torch.cat([torch.zeros_like(values[:1]), grad[tuple(indices)][1:]]))

    @rw.fuse
    def update(x, values, *indices):
        x[...] = rw.index_put(x, indices, values)

    assert update.explain(x, values, *indices).workspace_bytes < 1000
    update(x, values, *indices)
    assert torch.equal(x, expected)


@pytest.mark.long
@pytest.mark.parametrize("include_self", [False, True])
def test_an_update_in_place_may_compute_its_indices_and_terms_from_the_old_array(include_self, device):
    @rw.fuse
    def update(x):
        x[...] = rw.scatter_reduce(x, 0, x % 200, x * 2, "amax", include_self=include_self)

    x = torch.randint(1000, (3000,), device=device)
    expected = x.scatter_reduce(0, x % 200, x * 2, "amax", include_self=include_self)
    update(x)
    assert torch.equal(x, expected)
