"""The ATen ops that PyTorch is asked to spell out, because all their parts have lowerings."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch._decomp import get_decompositions

from rockwise.torch.foreach import foreach_decompositions
from rockwise.torch.strides import with_eager_strides

_WITH_BACKWARD = (
    "binary_cross_entropy elu glu hardsigmoid hardswish hardtanh huber_loss leaky_relu mish mse_loss native_batch_norm "
    "native_group_norm native_layer_norm smooth_l1_loss soft_margin_loss softplus threshold _fused_rms_norm "
    "_prelu_kernel"
)
_BACKWARD_ONLY = "gelu log_sigmoid native_dropout nll_loss nll_loss2d select sigmoid silu slice tanh"
_OTHERS = (
    "addcdiv addcmul aminmax binary_cross_entropy_with_logits celu eye hardshrink lerp linalg_vector_norm "
    "count_nonzero dist linalg_cross log_sigmoid_forward "
    "nan_to_num nll_loss_forward nll_loss2d_forward roll softshrink stack std_mean "
    "_log_softmax_backward_data _native_batch_norm_legit _native_batch_norm_legit_functional "
    "_native_batch_norm_legit_no_training _safe_softmax _softmax_backward_data"
)
_REARRANGEMENTS = "channel_shuffle pixel_shuffle pixel_unshuffle rot90 unsafe_split unsafe_split_with_sizes"
_aten = torch.ops.aten


def _nansum(x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return x.masked_fill(x.isnan(), 0).sum(dim, keepdim, dtype=dtype)


def _norm(x: Any, p: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return torch.linalg.vector_norm(x, 2 if p is None else p, dim or None, keepdim, dtype=dtype)


# PyTorch has none for these, or spells them in ops that have no lowering.
_OURS = {
    **dict.fromkeys([_aten.__lshift__.Scalar, _aten.__lshift__.Tensor], torch.bitwise_left_shift),
    **dict.fromkeys([_aten.__rshift__.Scalar, _aten.__rshift__.Tensor], torch.bitwise_right_shift),
    **dict.fromkeys([_aten.norm.Scalar, _aten.norm.ScalarOpt_dim, _aten.norm.ScalarOpt_dim_dtype], _norm),
    _aten.nansum.default: _nansum,
    _aten.fill.Tensor: lambda x, value: _aten.copy.default(x, value),
}


@functools.cache
def decompositions() -> dict[Any, Any]:
    backward = [f"{name}_backward" for name in f"{_WITH_BACKWARD} {_BACKWARD_ONLY}".split()]
    packets = [getattr(_aten, x) for x in (*f"{_WITH_BACKWARD} {_OTHERS} {_REARRANGEMENTS}".split(), *backward)]
    table = get_decompositions(packets) | _OURS
    return {op: with_eager_strides(op, function) for op, function in table.items()} | foreach_decompositions()
