"""Every exception that Rockwise raises on purpose."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

_MAX_MESSAGE_LENGTH = 4000


class Error(Exception):
    """The base of all Rockwise errors."""


class ArgumentError(Error, ValueError):
    """A bad shape, dtype, device, arch name, config or file."""


class UnsupportedError(Error):
    """A valid request that this arch or version cannot serve."""


class DeviceError(Error):
    """No driver or GPU, or an error from the driver."""


@dataclass(frozen=True)
class Diagnostic:
    """One complaint about IR, and where in the source it points."""

    message: str
    file: str | None = None
    line: int = 0
    column: int = 0

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}:{self.column}: " if self.file is not None else ""
        message, half = self.message, _MAX_MESSAGE_LENGTH // 2
        if len(message) > _MAX_MESSAGE_LENGTH:  # It may quote a name or an attribute of any length.
            message = f"{message[:half]} ... {message[-half:]}"
        return f"{place}error: {message}"


class CompileError(Error):
    """Invalid IR. `file`, `line` and `column` are those of the first diagnostic."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self._diagnostics = diagnostics
        self.file, self.line, self.column = diagnostics[0].file, diagnostics[0].line, diagnostics[0].column

    def __str__(self) -> str:
        return "\n".join(map(str, self._diagnostics))


class SimulationError(Error):
    """A fault in the simulator. `kind` is race, out-of-bounds, misaligned, uninitialized, overflow or deadlock."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(kind, message)
        self.kind = kind

    def __str__(self) -> str:
        return ": ".join(self.args)


@contextlib.contextmanager
def needing_compiler(what: str) -> Iterator[None]:
    """For the imports that a machine which only runs kernel files may be unable to make."""
    try:
        yield
    except ModuleNotFoundError as error:
        library = {"mlir": "MLIR", "llvmlite": "LLVM"}.get((error.name or "").partition(".")[0])
        if library is None:
            raise
        raise UnsupportedError(f"{what} needs {library} ({error}); install Rockwise with its dependencies") from None


def first_line(message: object) -> str:
    """Of another library's error, which may go on for pages."""
    return str(message).strip().partition("\n")[0]
