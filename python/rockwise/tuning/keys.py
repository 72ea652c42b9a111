"""What the store knows a problem by."""

from __future__ import annotations

import dataclasses
import enum
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rockwise.base.dtypes import DType
from rockwise.base.symbolic import is_symbolic
from rockwise.graph.op import Op
from rockwise.graph.primitives import SCALAR
from rockwise.kernels.family import Buffer, Family, OpaqueProblem
from rockwise.kernels.gemm.family import GemmProblem
from rockwise.kernels.gemm.key import GemmKey
from rockwise.kernels.spec import Step
from rockwise.runtime.memory import Device

_ARRAYS_SHOWN = 4


@dataclass(frozen=True)
class KernelKey:
    """Of any problem but a plain GEMM. The digest covers its ops and its arrays, and not the values of its scalars."""

    family: str
    arrays: str  # For people.
    digest: str

    def __str__(self) -> str:
        return f"{self.family} on {self.arrays}"


def is_plain_gemm(problem: Any) -> bool:
    return isinstance(problem, GemmProblem) and problem.epilogue is None


def key_of(family: Family, problem: Any) -> GemmKey | KernelKey | None:
    """It is the same in every process. A problem with a symbolic size has none."""
    if is_symbolic(parts := list(parts_of(problem))):
        return None
    if is_plain_gemm(problem):
        return problem.key()
    buffers = dict.fromkeys(x for x in parts if isinstance(x, Buffer))
    arrays = [f"{'x'.join(map(str, x.shape)) or 1} {x.dtype}" for x in buffers]
    shown = [*arrays[:_ARRAYS_SHOWN], *["..."] * (len(arrays) > _ARRAYS_SHOWN)]
    digest = hashlib.sha256(" ".join(map(_spelling, parts)).encode()).hexdigest()
    return KernelKey(family.name, ", ".join(shown), digest[:32])


def parts_of(value: Any) -> Iterator[Any]:
    """A problem and all that it holds, but for the values of scalars and the number of the GPU."""
    if isinstance(value, Device):
        return
    yield value
    if isinstance(value, OpaqueProblem):
        value = value._replace(scalars=())
    elif isinstance(value, Step) and value.op is SCALAR:
        value = value._replace(attrs=None)
    elif dataclasses.is_dataclass(value) and not isinstance(value, DType | type):
        value = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
    for part in value if isinstance(value, tuple) else ():
        yield from parts_of(part)


def _spelling(part: Any) -> str:
    """Any other object might print its address. Two problems that then share a key only share a config that fits."""
    if isinstance(part, Op | DType | enum.Enum):
        return part.name
    if isinstance(part, tuple):
        return f"({len(part)}"
    return str(part) if isinstance(part, int | float | str | None) else "?"
