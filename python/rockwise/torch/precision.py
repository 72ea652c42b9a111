"""PyTorch's setting for the precision of f32 products."""

from __future__ import annotations

from typing import Any

import torch

from rockwise.base import dtypes
from rockwise.base.errors import UnsupportedError
from rockwise.runtime.arrays import torch_device
from rockwise.runtime.simulation import target_at
from rockwise.targets.selection import usable_instructions
from rockwise.torch.examples import value_of
from rockwise.torch.lowerings import LOWERINGS, Kind


def may_use_tf32(node: Any) -> bool:
    """The setting allows TF32 and does not demand it, so an arch that has none runs f32."""
    if getattr(node.target, "namespace", None) != "aten" or LOWERINGS[node.target].kind is not Kind.MATMUL:
        return False
    result = value_of(node)
    if result.dtype != torch.float32 or not is_tf32_allowed(result.device):
        return False
    try:
        return bool(usable_instructions(target_at(torch_device(result.device)).arch, dtypes.f32, dtypes.f32, "tf32"))
    except UnsupportedError:
        return False


def is_tf32_allowed(device: Any) -> bool:
    return device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
