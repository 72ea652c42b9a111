"""The ATen ops that PyTorch is asked to spell out, because all their parts have lowerings."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.fx.experimental.symbolic_shapes import statically_known_true

from rockwise.torch.examples import hint
from rockwise.torch.foreach import foreach_decompositions
from rockwise.torch.strides import with_eager_strides

_WITH_BACKWARD = (
    "binary_cross_entropy elu glu hardsigmoid hardswish hardtanh huber_loss leaky_relu mish mse_loss native_batch_norm "
    "native_group_norm native_layer_norm smooth_l1_loss softplus threshold _fused_rms_norm "
    "_prelu_kernel"
)
_BACKWARD_ONLY = "gelu log_sigmoid native_dropout select sigmoid silu slice soft_margin_loss tanh"
_OTHERS = (
    "addcdiv addcmul aminmax binary_cross_entropy_with_logits celu eye hardshrink lerp linalg_vector_norm "
    "count_nonzero dist linalg_cross log_sigmoid_forward mvlgamma _euclidean_dist "
    "nan_to_num nll_loss_forward nll_loss2d_forward roll softshrink stack std_mean "
    "_log_softmax_backward_data _native_batch_norm_legit _native_batch_norm_legit_functional "
    "_native_batch_norm_legit_no_training _safe_softmax _softmax_backward_data "
    "_batch_norm_no_update _batch_norm_with_update _batch_norm_with_update_functional batch_norm_backward "
    "addr isin trace tril_indices triu_indices vdot zero _unsafe_masked_index "
    "_unsafe_masked_index_put_accumulate"
)
_REARRANGEMENTS = (
    "block_diag channel_shuffle pixel_shuffle pixel_unshuffle rot90 unsafe_split unsafe_split_with_sizes "
    "alias_copy diagonal_copy expand_copy narrow_copy permute_copy split_with_sizes_copy squeeze_copy t_copy "
    "transpose_copy unbind_copy unfold_copy unsqueeze_copy view_copy _chunk_cat"
)
_MEAN, _SUM = 1, 2  # As ATen numbers the reductions of a loss.
_aten = torch.ops.aten


def _nansum(x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return x.masked_fill(x.isnan(), 0).sum(dim, keepdim, dtype=dtype)


def _norm(x: Any, p: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return torch.linalg.vector_norm(x, 2 if p is None else p, dim or None, keepdim, dtype=dtype)


def _widened(*tensors: Any) -> list[Any]:
    return [x.to(torch.promote_types(x.dtype, torch.float32)) for x in tensors]


def _sum_beside(x: Any, dim: int) -> Any:
    others = [axis for axis in range(x.ndim) if axis != dim % x.ndim]
    return x.sum(others, keepdim=True) if others else x


def _weight_norm(direction: Any, length: Any, dim: int = 0) -> Any:
    v, g = _widened(direction, length)
    norms = _sum_beside(v * v, dim).sqrt()
    return (v * (g.reshape(norms.shape) / norms)).to(direction.dtype), norms.reshape(g.shape)


def _weight_norm_backward(grad: Any, direction: Any, length: Any, norms: Any, dim: int) -> Any:
    grad, v, g, norms = _widened(grad, direction, length, norms)
    sums = _sum_beside(grad * v, dim)
    of_length, g, norms = sums / norms.reshape(sums.shape), g.reshape(sums.shape), norms.reshape(sums.shape)
    of_direction = g / norms * (grad - v * (of_length / norms))
    return of_direction.to(direction.dtype), of_length.reshape(length.shape).to(length.dtype)


def _nll_loss_backward(grad: Any, x: Any, target: Any, weight: Any, reduction: int, ignored: int, total: Any) -> Any:
    """The values are scattered as they are, so that `one_hot_sums` finds them. PyTorch's scatters -1 and scales it."""
    classes = target.reshape((x.shape[0], 1, *x.shape[2:]) if x.ndim > 1 else (1,))
    counts = classes != ignored
    classes = torch.where(counts, classes, 0).long()
    grad = grad / total if reduction == _MEAN else grad.reshape(classes.shape) if grad.ndim else grad
    values = torch.where(counts, -grad if weight is None else -grad * weight[classes], 0)
    return torch.zeros_like(x).scatter(min(x.ndim - 1, 1), classes, values)


def _soft_margin_loss(x: Any, target: Any, reduction: int = _MEAN) -> Any:
    """Eager mode has no kernel for it. It calls these ops, so each result is rounded, and may overflow."""
    losses = (-x * target).to(x.dtype).exp().log1p()
    return losses.mean() if reduction == _MEAN else losses.sum() if reduction == _SUM else losses


def _as_strided_scatter(x: Any, source: Any, size: Any, stride: Any, storage_offset: Any = None) -> Any:
    """Only where it fills a whole vector, as in the gradient of a global pool over channels-last images."""
    order = sorted(range(len(size)), key=lambda axis: -hint(stride[axis]))
    dense = [math.prod(size[each] for each in order[order.index(axis) + 1 :]) for axis in range(len(size))]
    facts = [x.ndim == 1, x.is_contiguous(), x.storage_offset() == 0, (storage_offset or 0) == 0]
    facts += [x.numel() == source.numel(), x.untyped_storage().nbytes() == x.numel() * x.element_size()]
    facts += [(length == 1) | (step == wanted) for length, step, wanted in zip(size, stride, dense, strict=True)]
    if not all(map(statically_known_true, facts)):
        return NotImplemented
    return _aten.copy.default(x, source.permute(order).reshape(x.shape))


# PyTorch has none for these, or spells them in ops that have no lowering.
_OURS = {
    **dict.fromkeys([_aten.__lshift__.Scalar, _aten.__lshift__.Tensor], torch.bitwise_left_shift),
    **dict.fromkeys([_aten.__rshift__.Scalar, _aten.__rshift__.Tensor], torch.bitwise_right_shift),
    **dict.fromkeys([_aten.norm.Scalar, _aten.norm.ScalarOpt_dim, _aten.norm.ScalarOpt_dim_dtype], _norm),
    _aten._weight_norm_interface.default: _weight_norm,
    _aten._weight_norm_interface_backward.default: _weight_norm_backward,
    _aten.as_strided_scatter.default: _as_strided_scatter,
    **dict.fromkeys([_aten.nll_loss_backward.default, _aten.nll_loss2d_backward.default], _nll_loss_backward),
    _aten.soft_margin_loss.default: _soft_margin_loss,
    _aten.nansum.default: _nansum,
    _aten.fill.Tensor: lambda x, value: _aten.copy.default(x, value),
}


@functools.cache
def decompositions() -> dict[Any, Any]:
    backward = [f"{name}_backward" for name in f"{_WITH_BACKWARD} {_BACKWARD_ONLY}".split()]
    packets = [getattr(_aten, x) for x in (*f"{_WITH_BACKWARD} {_OTHERS} {_REARRANGEMENTS}".split(), *backward)]
    table = get_decompositions(packets) | _OURS
    return {op: with_eager_strides(op, function) for op, function in table.items()} | foreach_decompositions()
