"""PyTorch's settings for the precision of f32 products and convolutions."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from rockwise.base import dtypes
from rockwise.base.errors import UnsupportedError
from rockwise.runtime.arrays import torch_device
from rockwise.runtime.simulation import target_at
from rockwise.targets.selection import usable_instructions
from rockwise.torch.examples import tensors_in, value_of
from rockwise.torch.lowerings import LOWERINGS, Kind

_FEW_MULTIPLY_ADDS = 1 << 22  # They take less time than a launch, with or without matrix cores.


def may_use_tf32(node: Any) -> bool:
    """The setting allows TF32 and does not demand it, so a small convolution runs f32, as does an arch without it."""
    kind = LOWERINGS[node.target].kind if getattr(node.target, "namespace", None) == "aten" else None
    if kind not in (Kind.MATMUL, Kind.CONVOLUTION) or not (results := tensors_in(value_of(node))):
        return False
    result, is_allowed = results[0], is_tf32_allowed if kind is Kind.MATMUL else _is_allowed_in_convolutions
    if result.dtype != torch.float32 or not is_allowed(result.device):
        return False
    if kind is Kind.CONVOLUTION and statically_known_true(_multiply_adds(node) <= _FEW_MULTIPLY_ADDS):
        return False
    try:
        return bool(usable_instructions(target_at(torch_device(result.device)).arch, dtypes.f32, dtypes.f32, "tf32"))
    except UnsupportedError:
        return False


def _multiply_adds(node: Any) -> Any:
    """Of a convolution, or of each of its gradients."""
    if node.target is torch.ops.aten.convolution.default:
        result, (x, weight, *_, is_transposed, _, _) = node, node.args
    else:
        result, x, weight, *_, is_transposed, _, _, _ = node.args
    return value_of(x if is_transposed else result).numel() * math.prod(value_of(weight).shape[1:])


def _is_allowed_in_convolutions(device: Any) -> bool:
    """Unlike for products, that is PyTorch's default."""
    cudnn: Any = torch.backends.cudnn
    return device.type == "cuda" and cudnn.enabled and cudnn.conv.fp32_precision == "tf32"


def is_tf32_allowed(device: Any) -> bool:
    return device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
