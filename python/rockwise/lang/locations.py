"""Points ops and errors at the line of the kernel that caused them."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import ParamSpec, TypeVar

from mlir import ir

from rockwise.errors import ArgumentError, UnsupportedError
from rockwise.layout.transforms import LayoutError

_P, _R = ParamSpec("_P"), TypeVar("_R")
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_KERNELS = os.path.join(_PACKAGE, "kernels") + os.sep


def _is_kernel_code(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return file.startswith(_KERNELS) or not (file.startswith(_PACKAGE) or file == contextlib.__file__)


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


@contextlib.contextmanager
def naming_the_line() -> Iterator[None]:
    try:
        yield
    except (ArgumentError, UnsupportedError, LayoutError) as error:
        frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if _is_kernel_code(frame)]
        file = frames[-1][0].f_code.co_filename if frames else _KERNELS
        place = "" if file.startswith(_KERNELS) else f"{file}:{frames[-1][1]}: "
        kind = UnsupportedError if isinstance(error, UnsupportedError) else ArgumentError
        raise kind(f"{place}{error}").with_traceback(error.__traceback__) from None
