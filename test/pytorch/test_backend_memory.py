"""The back end frees each tensor after its last use, and needs no garbage collector for that."""

import gc

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F

from support.pytorch import assert_compiles_as_eager

_callbacks = []


@torch.library.custom_op("rockwise_test::watched", mutates_args=())
def watched(x: torch.Tensor) -> torch.Tensor:
    for callback in _callbacks:
        callback()
    return x.clone()


watched.register_fake(torch.empty_like)
watched.register_autograd(lambda ctx, grad: watched(grad))


def noting_saved(notes, note):
    return torch.autograd.graph.saved_tensors_hooks(lambda x: notes.append(note(x)) or x.detach(), lambda x: x)


def test_saved_activations_are_freed_during_the_backward_pass(device):
    def function(x, w):
        return ((watched(x) @ w) @ w @ w).sum()

    x, w = (torch.randn(size, 8, device=device, requires_grad=True) for size in (4, 8))
    saved, alive = [], []
    with noting_saved(saved, lambda x: StorageWeakRef(x.untyped_storage())):
        loss = torch.compile(function, backend="rockwise")(x, w)
    activations = [storage for storage in saved if storage.cdata != StorageWeakRef(w.untyped_storage()).cdata]
    _callbacks.append(lambda: alive.append(sum(not x.expired() for x in activations)))
    try:
        loss.backward()
    finally:
        _callbacks.clear()
    assert len(activations) == 3 and alive == [0]


def test_a_loss_saves_its_logits_and_not_their_f32_log_softmax(device):
    def function(logits, labels):
        return F.cross_entropy(logits.float().flatten(0, 1), labels)

    logits = (torch.randn(2, 3, 40, device=device) * 4).bfloat16().requires_grad_()
    labels, sizes = torch.tensor([0, 39, -100, 5, 5, 7], device=device), []
    compiled = assert_compiles_as_eager(function, logits, labels)
    with noting_saved(sizes, lambda x: x.nbytes):
        compiled(logits, labels)
    assert max(sizes) == logits.nbytes


def test_a_result_that_pointwise_work_restores_is_not_saved(device):
    x, sizes = torch.randn(8, 24, device=device, requires_grad=True), []
    compiled = assert_compiles_as_eager(lambda x: x * (1 + torch.tanh(x * 0.8)), x)
    with noting_saved(sizes, lambda x: x.numel()):
        compiled(x)
    assert sizes == [x.numel()]


@pytest.mark.long
def test_a_mask_that_is_made_from_vectors_is_not_saved(device):
    def function(x, documents):
        places = torch.arange(x.shape[2], device=x.device)
        mask = (documents[:, None] == documents) & (places[:, None] + 3 > places)
        return F.scaled_dot_product_attention(x, x, x, mask)

    x, sizes = torch.randn(1, 1, 24, 8, device=device, requires_grad=True), []
    documents = torch.randint(3, (24,), device=device)
    compiled = assert_compiles_as_eager(function, x, documents)
    with noting_saved(sizes, lambda x: x.numel()):
        compiled(x, documents)
    assert max(sizes) == x.numel()


def test_training_leaves_no_tensor_to_the_garbage_collector(device):
    def tensors():
        return sum(type(x) is torch.Tensor for x in gc.get_objects())

    w = torch.randn(4, 4, device=device, requires_grad=True)
    model = torch.compile(lambda x: F.dropout(x @ w).sum(), backend="rockwise")
    gc.disable()
    try:
        counts = []
        for steps in (2, 10):
            for _ in range(steps):
                model(torch.randn(4, 4, device=device)).backward()
            counts.append(tensors())
    finally:
        gc.enable()
    assert counts[0] == counts[1]
