"""Kernels are planned for the strides that PyTorch traced. A tensor that arrives with others is copied to those."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from rockwise.base.errors import UnsupportedError
from rockwise.layout.tiles import CHUNK_BYTES


def conformed(
    tensor: Any, shape: Sequence[int], strides: Sequence[int], dtype: Any, alignment: int = CHUNK_BYTES
) -> Any:
    """The tensor itself, if it can be."""
    if tensor.shape != tuple(shape) or tensor.dtype != dtype:
        raise UnsupportedError(
            f"PyTorch traced a tensor of {dtype}{list(shape)}, and the real one is {tensor.dtype}{list(tensor.shape)}; "
            "the fake implementation of the op that gave it is wrong"
        )
    fits = tensor.stride() == tuple(strides) or all(
        size == 1 or a == b for size, a, b in zip(shape, tensor.stride(), strides, strict=True)
    )
    if fits and (address := tensor.data_ptr()) and not address % alignment and not tensor.is_neg():
        return tensor
    copy = torch.empty_strided(shape, strides, dtype=dtype, device=tensor.device)
    once = tuple(slice(None if stride else 1) for stride in strides)  # An axis that is broadcast is written once.
    copy[once].copy_(tensor[once])
    return copy
