"""Eager mode converts the operands of a pointwise op to one dtype first, and that conversion may round."""

from __future__ import annotations

from typing import Any

import torch

from rockwise.torch.examples import hint, value_of

_aten = torch.ops.aten
_COMPARISONS = (_aten.eq, _aten.ne, _aten.lt, _aten.le, _aten.gt, _aten.ge)
_WITH_A_MASK = (_aten.where, _aten.masked_fill)


def operand_dtype(node: Any, operand: Any) -> Any:
    """What the node converts this operand to; None if it leaves it alone."""
    given, packet = value_of(operand), getattr(node.target, "overloadpacket", None)
    if not isinstance(given, torch.Tensor) or torch.Tag.pointwise not in getattr(node.target, "tags", ()):
        return None
    if packet in _COMPARISONS:
        dtype = torch.result_type(*(hint(value_of(x)) if isinstance(x, torch.fx.Node) else x for x in node.args))
    else:
        dtype = value_of(node).dtype
        is_mask = given.dtype == torch.bool and packet in _WITH_A_MASK
        keeps_its_digits = not given.ndim and given.is_floating_point() and dtype.itemsize < 4  # As a number does.
        if dtype == torch.bool or is_mask or keeps_its_digits:
            return None
    return None if dtype == given.dtype else dtype
