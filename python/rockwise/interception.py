"""Hands a call to `rockwise.torch` when PyTorch has to know of it: for gradients, DTensors and `torch.compile`.

That package loads when it is first named. By then the caller has imported PyTorch.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import rockwise
from rockwise.runtime.arrays import NoPlainTensorError

_Function = TypeVar("_Function", bound=Callable[..., Any])
_package: Any = rockwise


def known_to_pytorch(function: _Function) -> _Function:
    """For a function that reads its arrays before it does anything else to them."""
    name = function.__qualname__

    @functools.wraps(function)
    def call(*positional: Any, **named: Any) -> Any:
        if (compiler := sys.modules.get("torch.compiler")) is not None and compiler.is_dynamo_compiling():
            return _package.torch.calls.call_while_compiling(name, function, positional, named)
        try:
            return function(*positional, **named)
        except NoPlainTensorError as error:
            refusal = error
        return _package.torch.calls.call_through_pytorch(name, call, positional, named, refusal)

    return cast(_Function, call)
