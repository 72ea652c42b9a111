"""Arrays in scratch memory, through which one launch hands values to the next."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from rockwise.base.dtypes import DType
from rockwise.ir.description import host_formula
from rockwise.ir.indices import as_value
from rockwise.lang.module_builder import ModuleBuilder, strided_view
from rockwise.lang.views import View
from rockwise.layout.expr import ceil_div
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.targets.archs import CACHE_LINE_BYTES


def workspace_array(
    builder: ModuleBuilder, name: str, dtype: DType, shape: Sequence[Any], *, padded_axis: int | None = None
) -> View:
    """A row-major array. Each launch that uses it asks for it.

    A `padded_axis` is the contiguous one instead. Its rows are whole vectors long, and each starts on a cache line.
    """
    sizes, axis = list(shape), len(shape) - 1 if padded_axis is None else padded_axis
    if padded_axis is None:
        strides, span = [math.prod(sizes[each + 1 :]) for each in range(len(sizes))], math.prod(sizes)
    else:
        per_vector, per_line = CHUNK_BYTES // dtype.bytes, CACHE_LINE_BYTES // dtype.bytes
        sizes[axis] = ceil_div(shape[axis], per_vector) * per_vector
        strides, span = [1] * len(sizes), ceil_div(shape[axis], per_line) * per_line
        for each in reversed([each for each in range(len(sizes)) if each != axis]):
            strides[each], span = span, span * sizes[each]
    builder.workspace(name, f"{host_formula(as_value(span))} * {dtype.bytes}")
    return strided_view(name, dtype, sizes, strides, axis, is_aligned=True)
