"""`flex_attention` under the back end, against plain matmuls in float64."""

import math

import pytest
import torch
from torch.nn.attention import flex_attention as flex

import rockwise.torch


def plain(q, k, v, score_mod, keep):
    b, h, i, j = (x.to(q.device) for x in torch.meshgrid(*map(torch.arange, (*q.shape[:3], k.shape[2])), indexing="ij"))
    k, v = (x.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = score_mod(q.double() @ k.mT / math.sqrt(q.shape[3]), b, h, i, j).masked_fill(~keep(b, h, i, j), -math.inf)
    return scores.softmax(3) @ v, scores.logsumexp(3)


def compiled(**options):
    return torch.compile(flex.flex_attention, backend="rockwise", fullgraph=True, options={"strict": True}, **options)


def operands(device, dtype, queries=20, keys=40):
    return [torch.randn(1, *shape, 16, device=device, dtype=dtype) for shape in ((2, queries), (1, keys), (1, keys))]


@pytest.mark.long
def test_functions_that_capture_tensors_in_both_directions(device, monkeypatch):
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)  # It refuses gradients on the CPU.
    documents, table = torch.arange(40, device=device) // 12, torch.randn(60, 2, device=device)
    leaves = [x.requires_grad_() for x in (*operands(device, torch.float32), table)]

    def score_mod(score, b, h, q, k):
        return 3 * torch.tanh(score / 3) + table[q - k + 39, h]

    def keep(b, h, q, k):
        return documents[q] == documents[k]

    mask = flex.create_block_mask(keep, None, None, 20, 40, device, BLOCK_SIZE=8)
    out, aux = compiled()(*leaves[:3], score_mod, mask, enable_gqa=True, return_aux=flex.AuxRequest(lse=True))
    expected, weights = plain(*leaves[:3], score_mod, keep), torch.randn_like(out)
    found = [
        (*x, *torch.autograd.grad((x[0] * weights).sum() + x[1].sum(), leaves)) for x in ((out, aux.lse), expected)
    ]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4, check_dtype=False)
    assert not rockwise.torch.report().left


def test_the_lists_decide_and_scores_stay_in_f32(device):
    """The bias is too large for bf16 to keep a score beside it."""
    counts, indices = (
        torch.tensor(x, device=device, dtype=torch.int32)[None, None] for x in ([1, 2], [[2, 0, 0], [1, 0, 7]])
    )
    mask = flex.BlockMask.from_kv_blocks(counts, indices.clamp(max=2), BLOCK_SIZE=16, seq_lengths=(20, 40))
    q, k, v = operands(device, torch.bfloat16)

    def score_mod(score, b, h, q, k):
        return score + 1000.0

    expected = plain(q, k, v, score_mod, lambda b, h, q, k: (q < 16) == (k >= 32))[0]
    torch.testing.assert_close(
        compiled()(q, k, v, score_mod, mask, enable_gqa=True).double(), expected, rtol=0, atol=3e-2
    )


@pytest.mark.long
def test_gradients_under_a_block_mask_of_dynamic_lengths(device, monkeypatch):
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    function, ahead = compiled(dynamic=True), torch.tensor(3, device=device)

    def keep(b, h, q, k):
        return q + ahead >= k

    def score_mod(score, b, h, q, k):  # What it captures needs no gradient.
        return score * ahead / 4

    for queries in (20, 150):
        leaves = [x.requires_grad_() for x in operands(device, torch.float32, queries, queries + 20)]
        mask = flex.create_block_mask(keep, None, None, queries, queries + 20, device, BLOCK_SIZE=16)
        outs = function(*leaves, score_mod, mask, enable_gqa=True), plain(*leaves, score_mod, keep)[0]
        found = [(x, *torch.autograd.grad(x.sin().sum(), leaves)) for x in outs]
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4, check_dtype=False)


@pytest.mark.long
def test_dynamic_lengths_with_no_functions(device):
    function = compiled(dynamic=True)
    for queries in (70, 90):
        q, k, v = operands(device, torch.float32, queries, queries + 7)
        expected = plain(q, k, v, lambda score, *_: score, lambda b, h, q, k: k >= 0)[0]
        torch.testing.assert_close(function(q, k, v, enable_gqa=True).double(), expected, rtol=0, atol=1e-4)
