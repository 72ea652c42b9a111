"""Finds the sums of lines that are zero but for one scattered value, and takes that value instead.

The gradient of a cross-entropy has one over all the classes. Without it, that gradient is pointwise work.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from rockwise.torch.examples import value_of

_aten = torch.ops.aten
_ZEROS = (_aten.zeros.default, _aten.zeros_like.default, _aten.new_zeros.default)


def skip_one_hot_sums(module: Any) -> None:
    for total in module.graph.find_nodes(op="call_function", target=_aten.sum.dim_IntList):
        terms, axes = total.args[:2]
        scatter = terms.args[0] if terms.target is _aten._to_copy.default else terms
        # If nothing else needed the scatter, its indices would go unchecked.
        if total.kwargs or len(terms.users) < 2 or not _is_one_hot(scatter, axes, value_of(total)):
            continue
        total.target, total.args = _aten._to_copy.default, (scatter.args[3],)
        total.kwargs = {"dtype": value_of(total).dtype}


def _is_one_hot(scatter: Any, axes: Any, total: Any) -> bool:
    if scatter.target is not _aten.scatter.src or not (total.ndim and total.is_floating_point()):
        return False
    background, axis, *operands = scatter.args
    is_along_the_axis = [x % total.ndim for x in axes or ()] == [axis % total.ndim]
    has_one_for_each_line = all(
        x.device == total.device and statically_known_true(sym_eq(x.shape, total.shape))
        for x in map(value_of, operands)
    )
    return background.target in _ZEROS and is_along_the_axis and has_one_for_each_line
