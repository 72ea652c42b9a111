"""Lets a traced tensor answer the user's questions about its type as the caller's own array would."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from types import CodeType, FrameType
from typing import Any

from rockwise.dtypes import DType


def is_pytorch(array_type: type | None) -> bool:
    return array_type is not None and array_type is getattr(sys.modules.get("torch"), "Tensor", None)


def is_testing_a_type(frame: FrameType) -> bool:
    """Whether the frame is in `isinstance` or in a class pattern.

    Only then may an object claim another class. PyTorch's C code asks too, and would read it as one of its own.
    """
    return frame.f_lasti in _type_tests(frame.f_code)


@functools.lru_cache(maxsize=1024)
def _type_tests(code: CodeType) -> frozenset[int]:
    """Their offsets. A call starts at the same place in the source as the name of its function."""
    instructions, places = list(dis.get_instructions(code)), [(x[0], x[2]) for x in code.co_positions()]
    starts = {places[x.offset // 2] for x in instructions if x.argval == "isinstance"}
    patterns = (x.offset for x in instructions if x.opname == "MATCH_CLASS")
    return frozenset(itertools.chain(patterns, (x.offset for x in instructions if places[x.offset // 2] in starts)))


class CallersDType:
    """A dtype that also hashes as the caller's own does, so that `x.dtype in {torch.float16}` is right."""

    def __init__(self, dtype: DType, native: Any) -> None:
        self._dtype, self._hash = dtype, hash(native)

    def __eq__(self, other: object) -> bool:
        return self._dtype == other

    def __hash__(self) -> int:
        return self._hash

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dtype, name)

    def __repr__(self) -> str:
        return repr(self._dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._dtype.__reduce__()


@functools.cache
def callers_dtype(dtype: DType, is_for_pytorch: bool) -> Any:
    return CallersDType(
        dtype, getattr(sys.modules["torch"], dtype.numpy.name, dtype) if is_for_pytorch else dtype.numpy
    )
