"""The ATen ops that PyTorch is asked to spell out, because all their parts have lowerings."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch._decomp import get_decompositions

from rockwise.torch.strides import with_eager_strides

_WITH_BACKWARD = (
    "binary_cross_entropy elu glu hardsigmoid hardswish hardtanh huber_loss leaky_relu mish mse_loss native_batch_norm "
    "native_group_norm native_layer_norm smooth_l1_loss softplus threshold _fused_rms_norm _prelu_kernel"
)
_BACKWARD_ONLY = "gelu log_sigmoid native_dropout nll_loss nll_loss2d select sigmoid silu slice tanh"
_OTHERS = (
    "addcdiv addcmul aminmax binary_cross_entropy_with_logits celu eye hardshrink lerp linalg_vector_norm "
    "log_sigmoid_forward nan_to_num nll_loss_forward nll_loss2d_forward roll softshrink stack std_mean "
    "_log_softmax_backward_data _native_batch_norm_legit _native_batch_norm_legit_functional "
    "_native_batch_norm_legit_no_training _safe_softmax _softmax_backward_data"
)


@functools.cache
def decompositions() -> dict[Any, Any]:
    backward = [f"{name}_backward" for name in f"{_WITH_BACKWARD} {_BACKWARD_ONLY}".split()]
    packets = [getattr(torch.ops.aten, x) for x in (*f"{_WITH_BACKWARD} {_OTHERS}".split(), *backward)]
    return {op: with_eager_strides(op, function) for op, function in get_decompositions(packets).items()}
