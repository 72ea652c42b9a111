"""Lets a traced tensor answer the user's questions about its type as the caller's own array would."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from types import CodeType, FrameType
from typing import Any

from rockwise.base.dtypes import DType, is_a_spelling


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
def _needs_native_dtypes(code: CodeType) -> bool:
    """Whether it compares objects by `is`, and has none of the other spellings that only our own dtypes equal."""
    instructions = list(dis.get_instructions(code))
    operands = (first for first, second in itertools.pairwise(instructions) if second.opname == "IS_OP")
    names = {x.argval for x in instructions if isinstance(x.argval, str)} & {"np", "numpy", "name"}
    spellings = (y for x in code.co_consts for y in (x if isinstance(x, tuple) else [x]) if isinstance(y, str))
    return any(x.opname != "LOAD_CONST" for x in operands) and not (names or any(map(is_a_spelling, spellings)))


class CallersDType:
    """A dtype that hashes and prints as the caller's own does, so that `x.dtype in {torch.float16}` is right."""

    def __init__(self, dtype: DType, native: Any) -> None:
        self._dtype, self._native = dtype, native

    def __eq__(self, other: object) -> bool:
        return self._dtype == other

    def __hash__(self) -> int:
        return hash(self._native)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dtype, name)

    def __repr__(self) -> str:
        return str(self._native)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._dtype.__reduce__()


def callers_dtype(dtype: DType, array_type: type, frame: FrameType) -> Any:
    """What `x.dtype` gives the user's code in this frame."""
    if not is_pytorch(array_type):
        return _with_hash_of(dtype, dtype.numpy)
    native = getattr(sys.modules["torch"], dtype.numpy.name, dtype)
    return native if _needs_native_dtypes(frame.f_code) else _with_hash_of(dtype, native)


_with_hash_of = functools.cache(CallersDType)
