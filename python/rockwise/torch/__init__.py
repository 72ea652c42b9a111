"""Rockwise for PyTorch: `torch.compile(model, backend="rockwise")`, and the report of what it left with PyTorch.

This package loads by itself when a call needs a gradient or has a DTensor.
"""

from __future__ import annotations

import typing as _typing

try:
    import torch as _torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("rockwise.torch needs PyTorch; install Rockwise with its extra [torch]") from error

from rockwise.torch import autograd as autograd
from rockwise.torch import calls as calls  # It registers the custom ops.
from rockwise.torch.dynamo import trace_with_eager_layouts_for as _trace_with_eager_layouts_for
from rockwise.torch.dynamo_backports import pass_objects_to_constant_functions as _pass_objects_to_constant_functions
from rockwise.torch.kernel_ops import custom_op
from rockwise.torch.profiles import profile
from rockwise.torch.reports import report

__all__ = ["backend", "custom_op", "profile", "report"]


def backend(module: _typing.Any, inputs: _typing.Any, **settings: _typing.Any) -> _typing.Any:
    """What the name "rockwise" stands for in `torch.compile`."""
    from rockwise.torch.compilation import compile_module
    from rockwise.torch.dynamo import restart_unless_traced_for_us

    restart_unless_traced_for_us()
    return compile_module(module, inputs, **settings)


def __dir__() -> list[str]:
    return __all__


_trace_with_eager_layouts_for(backend)
_pass_objects_to_constant_functions()
if "rockwise" not in _torch.compiler.list_backends():  # Where Rockwise is installed, its entry point does this.
    _torch._dynamo.register_backend(backend, name="rockwise")
