"""Points ops and errors at the line of the kernel that caused them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import ParamSpec, TypeVar

import numpy as np
from mlir import ir

from rockwise.base.errors import ArgumentError, CompileError, UnsupportedError
from rockwise.layout.transforms import LayoutError

_P = ParamSpec("_P")
_R = TypeVar("_R")
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_KERNELS = os.path.join(_PACKAGE, "kernels") + os.sep
_LIBRARIES = (_PACKAGE, contextlib.__file__, *(os.path.dirname(x.__file__ or "") + os.sep for x in (ir, np)))
_OPS = {
    "alloc": "this tile",
    "blockwise_atomic": "an atomic",
    "blockwise_broadcast_reduce": "this reduction",
    "blockwise_gather": "this gather",
    "blockwise_load_tile": "this load",
    "blockwise_scatter": "a scatter",
    "blockwise_store_tile": "a store",
    "channel": "this prefetch",
    "distribute": "this layout",
    "transform": "this view",
}


def is_user_code(frame: FrameType) -> bool:
    return not frame.f_code.co_filename.startswith(_LIBRARIES)


def _is_kernel_code(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_KERNELS) or is_user_code(frame)


def kernel_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back is not None and not _is_kernel_code(frame):
        frame = frame.f_back
    return frame


def here() -> ir.Location:
    frame = kernel_frame()
    file = frame.f_code.co_filename
    return ir.Location.file(file.replace(_PACKAGE, "rockwise/"), frame.f_lineno, 1)


def located(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """For a function that builds ops."""

    @functools.wraps(function)
    def call(*arguments: _P.args, **options: _P.kwargs) -> _R:
        require_tracing(function.__name__)
        with here():
            return function(*arguments, **options)

    return call


def require_tracing(name: str) -> None:
    with contextlib.suppress(ValueError):
        if ir.InsertionPoint.current is not None:
            return
    raise ArgumentError(f"{name} works only inside a kernel, while it is being compiled")


def place_of(frame: FrameType, line: int | None = None) -> str:
    """The start of a message about this frame. Only a user's lines are worth naming."""
    return f"{frame.f_code.co_filename}:{line or frame.f_lineno}: " if is_user_code(frame) else ""


@contextlib.contextmanager
def naming_the_line() -> Iterator[None]:
    """Python's own complaints about operands and arguments, such as for `tile[0]`, become errors of ours too."""
    try:
        yield
    except (ArgumentError, UnsupportedError, LayoutError, TypeError, AttributeError) as error:
        frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if is_user_code(frame)]
        # The methods that dataclasses generate have no file.
        frames = [x for x in frames if not x[0].f_globals.get("__name__", "").startswith("rockwise.")]
        place = place_of(*frames[-1]) if frames else ""
        if not place and not isinstance(error, ArgumentError | UnsupportedError | LayoutError):
            raise
        kind = UnsupportedError if isinstance(error, UnsupportedError) else ArgumentError
        raise kind(f"{place}{error}").with_traceback(error.__traceback__) from None


@contextlib.contextmanager
def naming_no_ops() -> Iterator[None]:
    """The dialect's rules also serve traced kernels, whose authors wrote no ops."""

    def reworded(message: str) -> str:
        return re.sub(r"'rock\.(\w+)'( op)?", lambda found: _OPS.get(found[1], "this call"), message)

    try:
        yield
    except CompileError as error:
        diagnostics = (dataclasses.replace(each, message=reworded(each.message)) for each in error._diagnostics)
        raise CompileError(*dict.fromkeys(diagnostics)) from None
