"""The values of `arith.constant`."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np
from mlir import ir

from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.base.errors import UnsupportedError
from rockwise.graph import nodes
from rockwise.graph.primitives import CAST, CONVERT, SCALAR
from rockwise.graph.tensor import Tensor
from rockwise.linalg.types import dtype_of
from rockwise.ops import creation

MAX_CONSTANT_ELEMENTS = 4096  # They travel as arguments of kernels, at each call.


def constant(attribute: ir.Attribute) -> Tensor:
    dtype = dtype_of(attribute.type)
    if isinstance(attribute, ir.IntegerAttr | ir.BoolAttr | ir.FloatAttr):
        return creation.full((), attribute.value, dtype)
    if not isinstance(attribute, ir.DenseElementsAttr):
        raise UnsupportedError("a constant tensor must be written as dense<...>, or be made an argument")
    shape = attribute.type.shape
    if not math.prod(shape):
        return creation.full(shape, 0, dtype)
    if attribute.is_splat:
        return creation.full(shape, attribute.get_splat_value().value, dtype)
    if math.prod(shape) > MAX_CONSTANT_ELEMENTS:
        raise UnsupportedError(
            f"a constant tensor may have up to {MAX_CONSTANT_ELEMENTS} elements, unless all are equal; "
            "make it an argument"
        )
    return creation.asarray(_elements(attribute, dtype), dtype).reshape(shape)


def _elements(attribute: ir.DenseElementsAttr, dtype: DType) -> list[Any]:
    if not dtype.is_float or dtype in (dtypes.f16, dtypes.f32, dtypes.f64):
        return np.array(attribute).astype(dtype.numpy).ravel().tolist()
    # The bindings read no other floats. MLIR prints many as bytes, and an infinity or a NaN as its bits.
    text = str(attribute).removeprefix("dense<").partition(">")[0]
    if text.startswith('"'):
        return np.frombuffer(bytes.fromhex(text[3:-1]), dtype.numpy).astype(float).tolist()
    return [
        float(np.array(int(word, 16), f"u{dtype.bytes}").view(dtype.numpy) if word.startswith("0x") else word)
        for word in re.findall(r"[^][, ]+", text)
    ]


def is_all_zeros(tensor: Tensor) -> bool:
    node = nodes.under_views(tensor.node)[0]
    while node.op in (CAST, CONVERT):
        node = nodes.under_views(node.inputs[0])[0]
    return node.op is SCALAR and type(node.attrs.number) in (int, float) and node.attrs.number == 0
