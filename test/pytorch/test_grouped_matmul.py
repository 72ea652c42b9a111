"""Grouped products and their gradients, against a loop over the groups in float64."""

import contextlib
import itertools
import math
import random

import numpy as np
import pytest
import torch

import rockwise as rw
from support.pytorch import assert_near_float64, long_cases, poisoned_outputs, with_gradients


def by_loop(a, b, offsets):
    spans = list(itertools.pairwise([0, *offsets.tolist()]))
    if a.ndim == 3:
        return by_loop(b.mT, a.mT, offsets).mT
    if b.ndim == 2:
        return torch.stack([a[:, start:end] @ b[start:end] for start, end in spans])
    parts = [a[start:end] @ weights for (start, end), weights in zip(spans, b, strict=True)]
    return torch.cat([*parts, a.new_zeros(len(a) - spans[-1][1], b.shape[2])])


def simulating(device, arch):
    return rw.simulate(arch, multiprocessors=4) if device == "cpu" else contextlib.nullcontext()


def check(device, arch, cut, counts, spare, sides, dtype=torch.float16, transposed=(False, True)):
    """`cut` is the axis that has the groups, and `spare` how much of it lies past the last end."""
    groups, length, (first, second) = len(counts), sum(counts) + spare, sides
    shapes = {
        "m": ((length, first), (groups, first, second)),
        "n": ((groups, first, second), (second, length)),
        "k": ((first, length), (length, second)),
    }
    given = zip((torch.randn(x, device=device).to(dtype) for x in shapes[cut]), transposed, strict=True)
    a, b = ((x.mT.contiguous().mT if is_transposed else x).requires_grad_() for x, is_transposed in given)
    with simulating(device, arch):
        assert_near_float64(rw.grouped_matmul, by_loop, a, b, torch.tensor(counts, device=device).cumsum(0).int())


@pytest.mark.parametrize(
    ("arch", "cut", "counts", "spare", "sides"),
    [
        ("sm_90a", "m", (5, 0, 150, 1), 9, (72, 136)),
        *long_cases(
            [
                ("gfx942", "k", (70, 0, 3), 5, (40, 24)),
                ("sm_80", "n", (0, 33, 2), 0, (24, 40)),
                ("sm_90a", "m", (2, 0, 3), 0, (2048, 64)),
                ("sm_100a", "m", (130, 1, 200), 3, (64, 128)),
                ("sm_120", "m", (130, 1, 200), 3, (64, 128)),
            ]
        ),
    ],
)
def test_values_and_gradients(arch, cut, counts, spare, sides, device):
    check(device, arch, cut, counts, spare, sides)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(24))
def test_random_groups(seed, device):
    rng, scale = random.Random(seed), 8 if device == "cuda" else 1
    groups = rng.choice([1, 3, 8, 140])
    counts = [rng.choice([0, 1, rng.randrange(400 * scale // groups + 2)]) for _ in range(groups)]
    sides = [rng.choice([1, 7, 16, 72 * scale, 33]) for _ in range(2)]
    dtype, transposed = rng.choice([torch.bfloat16, torch.float16, torch.float32]), rng.choices([False, True], k=2)
    check(
        device,
        rng.choice(["sm_90a", rng.choice(rw.archs())]),
        rng.choice("mmnk"),
        counts,
        rng.choice([0, 70]),
        sides,
        dtype,
        transposed,
    )


@pytest.mark.long
def test_a_group_sees_no_other_and_an_empty_one_has_a_gradient_of_zero(device):
    a, w = torch.randn(7, 8, device=device).half(), torch.randn(3, 8, 8, device=device).half()
    a[1] = a[5:] = w[1] = math.nan
    offsets = torch.tensor([2, 2, 5], device=device)
    with poisoned_outputs():
        y, of_a, of_w = with_gradients(rw.grouped_matmul, [a.requires_grad_(), w.requires_grad_(), offsets])
    assert y.isnan().any(1).tolist() == [False, True, *[False] * 5] and not y[5:].any() and not of_a[5:].any()
    assert of_w[0].isnan().all() and not of_w[1].any() and not of_w[2].isnan().any() and not of_a.isnan().any()


@pytest.mark.long
def test_weights_whose_groups_are_contiguous(device):
    a, w = torch.randn(9, 8, device=device).half(), torch.randn(8, 16, 2, device=device).half().permute(2, 0, 1)
    assert_near_float64(rw.grouped_matmul, by_loop, a, w, torch.tensor([4, 9], device=device))


def test_the_epilogue_stays_within_each_group(device):
    def layer(library, product, a, w, offsets, bias, experts, residual):
        return library.relu(product(a, w, offsets) + bias[experts]) + residual

    counts = torch.tensor([3, 0, 20, 1], device=device)
    a, w, bias, residual = (torch.randn(x, device=device).half() for x in ((24, 16), (4, 16, 8), (4, 8), (24, 8)))
    inputs = a, w, counts.cumsum(0), bias, torch.repeat_interleave(counts), residual
    fused = rw.fuse(lambda *x: layer(rw, rw.grouped_matmul, *x))
    assert_near_float64(fused, lambda *x: layer(torch, by_loop, *x), *inputs)
    assert len(fused.explain(*inputs).kernels) == 2  # The other checks the offsets.


@pytest.mark.parametrize("offsets", [[3, 2], [2, 6], [-1, 2], [2, 2**32 + 3]])
def test_offsets_that_decrease_or_pass_the_end_are_an_error(offsets):
    with pytest.raises(rw.SimulationError, match="out of range"):
        rw.grouped_matmul(np.ones((5, 8), np.float16), np.ones((2, 8, 8), np.float16), np.array(offsets))


@pytest.mark.parametrize(
    ("a", "b", "groups", "message"),
    [
        ((5, 8), (2, 8, 4), 3, r"offsets has shape \(3,\), but must have one end for each group"),
        ((5, 8), (2, 7, 4), 2, "a has k = 8, but b has k = 7"),
        ((5, 8), (2, 8, 4), None, "pass offsets"),
        ((2, 5, 8), (2, 8, 4), 2, "pass no offsets"),
        ((1, 5, 8), (2, 8, 4), None, "different counts of groups"),
        ((8,), (2, 8, 4), 2, "two or three axes"),
    ],
)
def test_shapes_that_do_not_fit_are_named(a, b, groups, message):
    with pytest.raises(rw.ArgumentError, match=message):
        rw.grouped_matmul(np.ones(a, np.float16), np.ones(b, np.float16), groups and np.zeros(groups, np.int32))


@pytest.mark.long
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_back_end_takes_grouped_mm_with_strict(dynamic, device):
    def experts(a, w, offsets):
        return torch._grouped_mm(a, w.mT, offsets).tanh()

    compiled = torch.compile(experts, backend="rockwise", dynamic=dynamic, fullgraph=True, options={"strict": True})
    for ends in ([8, 8, 40], [16, 24, 56]):
        a, w = (torch.randn(x, device=device).bfloat16().div(4).requires_grad_() for x in ((ends[-1], 32), (3, 16, 32)))
        offsets = torch.tensor(ends, dtype=torch.int32, device=device)
        assert_near_float64(compiled, lambda a, w, offsets: by_loop(a, w.mT, offsets).tanh(), a, w, offsets)
