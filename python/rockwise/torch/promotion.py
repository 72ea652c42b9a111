"""Eager mode converts the operands of many ops to one dtype first, and that conversion may round or wrap."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from rockwise.base.errors import ArgumentError
from rockwise.graph.scalars import derive
from rockwise.graph.tensor import Tensor
from rockwise.torch.casts import cast, wrapped
from rockwise.torch.eager import run_eagerly
from rockwise.torch.examples import hint, value_of
from rockwise.torch.narrow_scalars import Scalar


def _packets(names: str) -> set[Any]:
    return {getattr(torch.ops.aten, name) for name in names.split()}


_COMPARISONS = _packets("eq ne lt le gt ge")
_WITH_A_MASK = _packets("where masked_fill")
_REDUCTIONS = _packets("sum prod mean cumsum cumprod")
_SCATTERS = _packets("slice_scatter select_scatter")
_UNTAGGED = _SCATTERS | _packets("floor_divide heaviside")  # They convert as pointwise ops do.
_WRAPPING = _COMPARISONS | _packets(
    "add sub rsub mul div floor_divide remainder fmod pow bitwise_and bitwise_or bitwise_xor bitwise_left_shift "
    "bitwise_right_shift"
)
_CHECKED = _packets(
    "clamp clamp_min clamp_max masked_fill fill full full_like new_full scalar_tensor scatter constant_pad_nd "
    "index_fill"
)
_NARROW = (torch.float16, torch.bfloat16)


def operand_dtype(node: Any, place: int | str, operand: Any) -> Any:
    """What the node converts the operand at this position or keyword to; None if it leaves it alone."""
    given = value_of(operand) if isinstance(operand, torch.fx.Node) else operand
    packet = getattr(node.target, "overloadpacket", None)
    if type(given) in (int, float, torch.SymInt, torch.SymFloat):
        return _dtype_of_number(node, place, type(given) in (int, torch.SymInt))
    if not isinstance(given, torch.Tensor):
        return None
    if packet in _REDUCTIONS:
        dtype = node.kwargs.get("dtype")
        if packet is torch.ops.aten.mean and dtype and dtype.itemsize == 2 and _mean_rounds_last(given.device):
            dtype = torch.float32
    elif packet in _COMPARISONS:
        dtype = _common_dtype(node)
    elif packet in _UNTAGGED or torch.Tag.pointwise in getattr(node.target, "tags", ()):
        dtype = value_of(node).dtype
        is_mask = given.dtype == torch.bool and packet in _WITH_A_MASK
        if dtype == torch.bool or is_mask:
            return None
        is_scalar = all(isinstance(size, int) and size == 1 for size in given.shape)
        if is_scalar and dtype in _NARROW and dtype != given.dtype and packet not in _SCATTERS:
            dtype = Scalar.of(node, _argument(node, place).name, dtype).dtype_for(given)
    else:
        return None
    return None if dtype == given.dtype else dtype


def converted(value: Any, dtype: Any, device: Any) -> Any:
    """A traced tensor or a number, in what `operand_dtype` gave for it."""
    if dtype is None:
        return value
    if isinstance(dtype, _Checked | Scalar):
        return derive(type(dtype).convert, dtype, value)
    return cast(value, dtype, device) if isinstance(value, Tensor) else derive(wrapped, value, dtype)


def _common_dtype(node: Any) -> Any:
    return torch.result_type(*(hint(value_of(x)) if isinstance(x, torch.fx.Node) else x for x in node.args))


def _argument(node: Any, place: int | str) -> Any:
    schema = node.target._schema.arguments
    return schema[place] if isinstance(place, int) else next(x for x in schema if x.name == place)


def _dtype_of_number(node: Any, place: int | str, is_integer: bool) -> Any:
    packet = getattr(node.target, "overloadpacket", None)
    if packet not in _WRAPPING and packet not in _CHECKED:
        return None
    dtype = _common_dtype(node) if packet in _COMPARISONS else value_of(node).dtype
    if (argument := _argument(node, place)).name in ("size", "dim", "pad"):
        return None
    if dtype in (*_NARROW, torch.float32):
        return Scalar.of(node, argument.name, dtype)
    if not is_integer or dtype.is_floating_point or dtype.is_complex or dtype == torch.bool:
        return None
    return _Checked(dtype) if packet in _CHECKED or argument.name in ("alpha", "exponent") else dtype


class _Checked(NamedTuple):
    """PyTorch refuses a number that does not fit this dtype, but an unsigned one wraps a small negative number."""

    dtype: Any

    def convert(self, number: int) -> int:
        limits = torch.iinfo(self.dtype)
        if not (limits.min or -limits.max) <= number <= limits.max:
            raise ArgumentError(f"{number} cannot be converted to {self.dtype} without overflow")
        return wrapped(number, self.dtype)


@functools.cache
def _mean_rounds_last(device: Any) -> bool:
    """Whether a mean in a 16-bit dtype adds up its operand in f32, rather than round it to that dtype first."""

    def run() -> bool:
        return bool(torch.tensor([7e4, -7e4], dtype=torch.float32, device=device).mean(dtype=torch.float16) == 0)

    return run_eagerly(run)
