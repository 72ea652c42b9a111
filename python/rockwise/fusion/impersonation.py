"""Lets a traced tensor answer the user's questions about its type as the caller's own array would."""

from __future__ import annotations

import dis
import functools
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
    return frozenset(x.offset for x in instructions if x.opname == "MATCH_CLASS" or places[x.offset // 2] in starts)


@functools.lru_cache(maxsize=1024)
def _identity_tests(code: CodeType) -> frozenset[int]:
    """The offset of `.dtype` in each `x.dtype is torch.float16` and `torch.float16 is x.dtype`."""
    found, instructions = set[int](), [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    for place in (place for place, each in enumerate(instructions) if each.opname == "IS_OP"):
        operands = instructions[max(place - 4, 0) : place]
        if any(x.argval == "torch" for x in operands):
            found.update(x.offset for x in operands if x.argval == "dtype")
    return frozenset(found)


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


def callers_dtype(dtype: DType, array_type: type, frame: FrameType) -> Any:
    """What `x.dtype` gives the user's code in this frame."""
    if not is_pytorch(array_type):
        return _with_hash_of(dtype, dtype.numpy)
    native = getattr(sys.modules["torch"], dtype.numpy.name, dtype)
    return native if frame.f_lasti in _identity_tests(frame.f_code) else _with_hash_of(dtype, native)


_with_hash_of = functools.cache(CallersDType)
