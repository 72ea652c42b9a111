"""What eager mode does with a number, or a tensor of one element, that an op's float dtype cannot hold.

It may round it first, compute with its f32 value, or refuse it. That depends on the op, the operand's position and the
device, so the real kernel is asked.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch

from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import ArgumentError
from rockwise.torch.eager import run_eagerly
from rockwise.torch.examples import shape_of, value_of

_SCALARS = (2053, 2061, 2063, 70144, 2.053, 2.063)  # In f16 and in bf16, some round up and some down.
_VECTOR = [x / 37 for x in range(1, 128)] + [1 + x / 1024 for x in range(16)] + [1.1**x for x in range(-60, 110)]
_VECTOR += [sign * x for x in _SCALARS for sign in (1, -1)]
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
_FITTING = {"size": (len(_VECTOR),), "dim": 0, "pad": (1, 1)}


class _Vector(NamedTuple):
    dtype: Any


class Scalar(NamedTuple):
    """An operand of an op that computes in `dtype`. Equal uses are equal, whatever the sizes and the values."""

    op: Any
    name: str
    others: tuple[tuple[str, Any], ...]
    dtype: Any
    device: Any

    @staticmethod
    def of(node: Any, name: str, dtype: Any) -> Scalar:
        def stand_in(key: str, argument: Any) -> Any:
            value = value_of(argument) if isinstance(argument, torch.fx.Node) else argument
            if isinstance(value, torch.Tensor):
                return _Vector(value.dtype if key in ("index", "mask", "condition") else dtype)
            return _FITTING.get(key, 1 if type(value) in _NUMBERS else value)

        arguments = dict(zip((x.name for x in node.target._schema.arguments), node.args, strict=False)) | node.kwargs
        others = tuple((key, stand_in(key, x)) for key, x in arguments.items() if key not in (name, "memory_format"))
        return Scalar(node.target, name, others, dtype, value_of(node).device)

    def convert(self, number: float) -> float:
        """What the kernel computes with."""
        if torch.finfo(self.dtype).max < abs(number) < math.inf and _is_refused(self, number):
            raise ArgumentError(f"{number} cannot be converted to {self.dtype} without overflow")
        if self.dtype.itemsize != 2 or (rounded := _rounded(number, self.dtype)) == number:
            return number
        return number if _keeps_digits(self, None) else rounded

    def dtype_for(self, tensor: Any) -> Any:
        """The dtype in which the kernel reads a tensor of one element."""
        keeps_digits = _keeps_digits(self, (shape_of(tensor), tensor.dtype, tensor.device))
        return torch.float32 if keeps_digits else self.dtype

    def run(self, operand: Any) -> Any:
        def real(x: Any) -> Any:
            if not isinstance(x, _Vector):
                return x
            values = _VECTOR if x.dtype.is_floating_point else [position % 2 for position in range(len(_VECTOR))]
            return torch.tensor(values, dtype=torch.float32, device="cpu").to(x.dtype).to(self.device)

        return self.op(**{key: real(x) for key, x in self.others}, **{self.name: operand}).cpu()


def _rounded(number: float, dtype: Any) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(number).astype(as_dtype(dtype).numpy))


@functools.lru_cache(maxsize=1024, typed=True)
def _is_refused(scalar: Scalar, number: float) -> bool:
    def run() -> bool:
        try:
            scalar.run(number)
        except RuntimeError as error:
            return "overflow" in str(error)
        return False

    return run_eagerly(run)


@functools.cache
def _keeps_digits(scalar: Scalar, tensor: tuple[Any, Any, Any] | None) -> bool:
    """Whether rounding the operand beforehand ever changes the result. It is a number, or a tensor of this kind."""

    def differs(number: float) -> bool:
        exact: Any = number
        rounded: Any = _rounded(number, scalar.dtype)
        if tensor is not None:
            shape, dtype, device = tensor
            exact = torch.full(shape, number, dtype=torch.float64, device="cpu").to(dtype).to(device)
            rounded = exact.to(scalar.dtype)
        try:
            first, second = scalar.run(exact).double(), scalar.run(rounded).double()
        except RuntimeError:  # The op refuses this sample.
            return False
        return not torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)

    return run_eagerly(lambda: any(map(differs, _SCALARS)))
