"""A call that `rockwise check` makes, with its inputs and what it expects."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rockwise.base.dtypes import DType, as_dtype
from rockwise.tuning.accuracy import (
    Expected,
    expected_near,
)

Shape = tuple[int, ...]
Random = np.random.Generator


class Call(NamedTuple):
    function: Callable[..., Any]  # Of tensor functions. It gives one result, or a tuple.
    inputs: Sequence[np.ndarray[Any, Any]]
    results: Sequence[tuple[Shape, DType]]
    expect: Callable[..., Sequence[Expected]]  # From the inputs in float64.


def normal(random: Random, shape: Shape, dtype: DType | str) -> np.ndarray[Any, Any]:
    dtype = as_dtype(dtype)
    return random.standard_normal(shape, np.float64 if dtype.bits == 64 else np.float32).astype(dtype.numpy)


def near(function: Callable[..., Any], reference: Callable[..., Any], *inputs: Any) -> Call:
    """For a result with the shape and the dtype of the first input."""
    dtype = as_dtype(inputs[0].dtype)
    return Call(function, inputs, [(inputs[0].shape, dtype)], lambda *wide: [expected_near(reference(*wide), dtype)])
