"""Turns a call of a `Kernel` into a call of its op while PyTorch traces. Dynamo traces this file, so it is plain."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import ArgumentError
from rockwise.lang.portable import PortableKernel
from rockwise.torch.custom_ops import is_transformed
from rockwise.torch.dtensors import is_dtensor
from rockwise.torch.kernel_ops import op_of, operands_of

NAMES = ("Kernel.__call__", "PortableKernel.__call__")


def as_op(positional: Any, named: dict[str, Any]) -> tuple[str, Any, Any] | None:
    """The op's name, its arguments, and those of them that are outputs. None for a call that has to be refused, or
    whose arrays are not PyTorch's."""
    kernel, *arguments = positional
    out = named.get("out")
    outputs = [] if out is None else list(out) if isinstance(out, tuple) else [out]
    arguments = [*arguments, *outputs]  # To the Dynamo of PyTorch 2.11, the starred name is a tuple.
    kinds = tuple([_kind_of(x) for x in arguments])
    if is_transformed() or "tensor" not in kinds:
        return None
    constants = {name: _guarded(value) for name, value in named.items() if name != "out"}
    name, input_count = _op_for(_guarded(kernel), kinds, len(outputs), **constants)
    return (name, arguments, arguments[input_count:]) if name else None


def call_op(name: str, arguments: Any, outputs: Any) -> Any:
    result = getattr(torch.ops.rockwise, name).default(*arguments)
    return result if not outputs else outputs[0] if len(outputs) == 1 else tuple(outputs)


def _kind_of(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return "other" if is_dtensor(value) or (value.requires_grad and torch.is_grad_enabled()) else "tensor"
    if isinstance(value, int | torch.SymInt):
        return "int"
    return "float" if isinstance(value, float | torch.SymFloat) else "other"


def _guarded(value: Any) -> Any:
    """Makes Dynamo compile again for any other value."""
    if isinstance(value, tuple):
        return tuple([_guarded(x) for x in value])
    if isinstance(value, int | float | torch.SymInt | torch.SymFloat):
        return guard_scalar(value)
    if callable(value):
        id(value)  # Without this, it takes two closures of one function for the same.
    return value


@torch.compiler.assume_constant_result
def _op_for(kernel: Any, kinds: tuple[str, ...], out_count: int, /, **constants: Any) -> tuple[str, int]:
    operands = operands_of(kernel)
    input_count = sum(x.role != "output" for x in operands)
    if len(kinds) not in (input_count, len(operands)) or out_count not in (0, len(kinds) - input_count):
        return "", 0
    for operand, kind in zip(operands, kinds, strict=False):
        is_float = operand.role == "scalar" and as_dtype(operand.dtype).is_float
        if kind not in (["tensor"] if operand.role != "scalar" else ["int", "float"] if is_float else ["int"]):
            return "", 0
    if constants and not isinstance(kernel, PortableKernel):
        return "", 0
    try:
        kernel = kernel.specialize(**constants) if constants else kernel
    except ArgumentError:
        return "", 0
    return op_of(kernel, takes_outputs=len(kinds) > input_count).name, input_count
