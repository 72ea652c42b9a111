"""The profile of compiled graphs: which kernels ran, their work, and whose times are whose."""

import pytest
import torch
from torch.nn import functional as F

import rockwise.torch
from rockwise.torch import profiles


def layers(x, w, bias):
    return F.softmax(F.linear(F.linear(x, w, bias).relu(), w, bias).relu(), -1)


def arguments(device):
    return [torch.randn(shape, device=device).half() for shape in ((6, 20), (20, 20), 20)]


def test_each_kernel_has_its_ops_and_its_work(device):
    compiled, inputs = torch.compile(layers, backend="rockwise"), arguments(device)
    compiled(*inputs)
    with rockwise.torch.profile() as profile:
        compiled(*inputs), compiled(*inputs)
    compiled(*inputs)
    found = {x.name: x for x in profile.kernels}
    gemm, softmax = found["gemm_add_relu"], next(x for x in found.values() if "softmax" in x.name)
    assert (gemm.calls, gemm.shape, gemm.operations) == (4, (1, 6, 20), 4 * 2 * 6 * 20 * 20)
    assert gemm.bytes == 4 * 2 * (2 * 6 * 20 + 20 * 20 + 20) and {"matmul", "add", "relu"} <= set(gemm.ops)
    assert (softmax.calls, softmax.bytes, softmax.operations) == (2, 2 * 2 * 2 * 6 * 20, 0)
    assert (gemm.microseconds is None) if device == "cpu" else (0 < gemm.share_of_peak < 1)
    assert "gemm_add_relu" in str(profile) and not profiles.recordings


def test_times_go_to_launches_in_order_and_the_rest_to_pytorch(monkeypatch):
    monkeypatch.setattr(profiles, "recordings", [calls := []])
    torch.compile(layers, backend="rockwise")(*arguments("cpu"))
    events = [(0, 5, "gemm_add_relu"), (3, 9, "gemm_add_relu"), (20, 30, "copy"), (31, 32, "copy")]
    rows = profiles.joined(calls, profiles.durations(events))
    assert [(x.name, x.calls, x.microseconds) for x in rows[:2]] == [("copy", 2, 11), ("gemm_add_relu", 2, 9)]
    assert rows[0].share_of_peak is None and rows[1].share_of_peak == rows[1].least_microseconds / 9


@pytest.mark.long
def test_causal_attention_counts_the_scores_that_it_sees(device):
    q = torch.randn(2, 3, 10, 16, device=device).half()
    compiled = torch.compile(lambda q: F.scaled_dot_product_attention(q, q, q, is_causal=True), backend="rockwise")
    with rockwise.torch.profile() as profile:
        compiled(q)
    assert sum(x.operations for x in profile.kernels) == 2 * 3 * 55 * 2 * (16 + 16)
