"""Draws in place whose numbers depend on the strides of the tensor that they fill.

To trace an op in place, PyTorch takes its functional twin. The twins of these draw into a tensor of other strides.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch._prims_common import is_contiguous_or_false
from torch._subclasses.functional_tensor import FunctionalTensor

_DEFAULTS = {torch.ops.aten.bernoulli_.float: [0.5], torch.ops.aten.normal_.default: [0.0, 1.0]}


@torch.library.custom_op("rockwise::draw_like", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def _draw_like(x: torch.Tensor, method: str, numbers: list[float]) -> torch.Tensor:
    drawn = getattr(x.new_empty_strided(x.shape, x.stride()), method)(*numbers)
    return torch.empty_like(x).copy_(drawn)


_draw_like.register_fake(lambda x, method, numbers: torch.empty_like(x))


def _trace(op: Any, mode: Any, x: Any, *numbers: Any, generator: Any = None) -> Any:
    with mode:
        if generator is not None or not isinstance(x, FunctionalTensor) or is_contiguous_or_false(x):
            return op._op_dk(torch._C.DispatchKey.Python, x, *numbers, generator=generator)
        return x.copy_(_draw_like(x.detach(), op.overloadpacket.__name__, [*numbers, *_DEFAULTS[op][len(numbers) :]]))


TRACERS = {op: functools.partial(_trace, op) for op in _DEFAULTS}
