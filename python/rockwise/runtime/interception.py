"""Hands a call to `rockwise.torch` when PyTorch has to know of it: for gradients, autocast, DTensors and tracing.

That package loads when it is first named. By then the caller has imported PyTorch.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from rockwise.runtime.arrays import NoPlainTensorError

_Function = TypeVar("_Function", bound=Callable[..., Any])
_package: Any = sys.modules["rockwise"]
_SAME_NAME = "matmul linear layer_norm rms_norm exp expm1 log log2 log1p rsqrt sum prod logsumexp"
_SAME_NAME += " adaptive_avg_pool3d avg_pool3d max_pool3d conv1d conv2d conv3d conv_transpose1d"
# The ATen op whose rule for autocast each function follows.
AUTOCAST_OPS = {name: name for name in _SAME_NAME.split()} | {
    "attention": "scaled_dot_product_attention",
    "varlen_attention": "scaled_dot_product_attention",
    "conv_transpose2d": "conv_transpose2d.input",
    "conv_transpose3d": "conv_transpose3d.input",
    "cross_entropy": "nll_loss",
    "interpolate": "upsample_bilinear2d",
    "log_softmax": "log_softmax.int",
    "pow": "pow.Tensor_Tensor",
    "softmax": "softmax.int",
}


def pytorch_support() -> Any:
    return _package.torch


def known_to_pytorch(function: _Function) -> _Function:
    """For a function that reads its arrays before it does anything else to them."""
    name = function.__qualname__
    may_be_cast = name in AUTOCAST_OPS

    @functools.wraps(function)
    def call(*positional: Any, **named: Any) -> Any:
        if (compiler := sys.modules.get("torch.compiler")) is not None:
            if compiler.is_dynamo_compiling():
                return _package.torch.calls.call_while_compiling(name, function, positional, named)
            if may_be_cast and named.get("out") is None and sys.modules["torch._C"]._is_any_autocast_enabled():
                positional, named = _package.torch.calls.cast_for_call(name, positional, named)
        try:
            return function(*positional, **named)
        except NoPlainTensorError as error:
            refusal = str(error)  # The error itself would hold this frame, and so all the callers' tensors, in a cycle.
        return _package.torch.calls.call_through_pytorch(name, function, positional, named, refusal)

    return cast(_Function, call)
