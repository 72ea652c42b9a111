"""The table of lowerings, and how an op takes part in a fusion."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Kind(enum.Enum):
    VIEW = "It moves no data, in PyTorch either."
    CREATION = "It reads no tensor."
    POINTWISE = "Each element of its result depends on one of each operand."
    MATMUL = "It is a matmul, to which PyTorch's setting for the precision of f32 applies."
    CONVOLUTION = "It is a convolution, to which cuDNN's setting for the precision of f32 applies."
    OTHER = "It is none of these."


class Lowering(NamedTuple):
    kind: Kind
    function: Callable[..., Any]


LOWERINGS: dict[Any, Lowering] = {}


def register(kind: Kind, table: dict[str, Callable[..., Any]], namespace: Any = torch.ops.aten) -> None:
    """A key lists ops. One with no overload stands for all of its overloads that write to no argument."""
    for names, function in table.items():
        for name, _, overload in (each.partition(".") for each in names.split()):
            packet = getattr(namespace, name)
            for op in (getattr(packet, each) for each in ([overload] if overload else packet.overloads())):
                if not op._schema.is_mutable:
                    LOWERINGS[op] = Lowering(kind, function)
