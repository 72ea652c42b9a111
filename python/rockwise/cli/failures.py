"""Turns every way in which a command can fail into a message and an exit status."""

from __future__ import annotations

import contextlib
import io
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from rockwise.base.errors import ArgumentError, CompileError, Error

SUCCESS, FAILURE, BAD_USAGE = 0, 1, 2
_CRASHES = ("SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGSEGV", "SIGTRAP")


class _StandardOutput(io.FileIO):
    """Its errors say which file is at fault. After one it drops the rest, or Python would try again as it exits."""

    has_failed = False

    def write(self, data: Any) -> int:
        try:
            return len(data) if self.has_failed else super().write(data)
        except OSError as error:
            self.has_failed = True
            if isinstance(error, BrokenPipeError):
                raise
            raise ArgumentError(f"cannot write standard output: {error.strerror}") from None


@contextlib.contextmanager
def _checked_output() -> Iterator[None]:
    """It is buffered even under `python -u`, whose streams let a write to a full disk stop short with no error."""
    stream = sys.stdout
    if stream is sys.__stdout__ and isinstance(stream, io.TextIOWrapper):
        stream.flush()
        file = io.BufferedWriter(_StandardOutput(stream.fileno(), "w", closefd=False))
        stream = io.TextIOWrapper(file, stream.encoding, line_buffering=file.isatty())
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")  # Names from a user's file may not fit the locale.
    with contextlib.redirect_stdout(stream):
        try:
            yield
        finally:
            stream.flush()


def reported(program: str, command: Callable[[], int]) -> int:
    """Runs a command. Only `python -X dev` shows a traceback, and only for a fault of ours."""
    try:
        with _checked_output():
            return command()
    except CompileError as error:
        print(error, file=sys.stderr)
        return FAILURE
    except Error as error:
        print(f"{program}: error: {error}", file=sys.stderr)
        return BAD_USAGE if isinstance(error, ArgumentError) else FAILURE
    except SystemExit as request:  # From argparse, which has printed the reason.
        return request.code if isinstance(request.code, int) else FAILURE
    except BrokenPipeError:  # As in `| head`.
        return FAILURE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (MemoryError, OSError) as error:
        print(f"{program}: error: {str(error) or 'out of memory'}", file=sys.stderr)
        return FAILURE
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        frame = traceback.extract_tb(error.__traceback__)[-1]
        print(
            f"{program}: internal error: {type(error).__name__}: {error}\n"
            f"It was raised at {frame.filename}:{frame.lineno}. Run with PYTHONDEVMODE=1 to see the calls.",
            file=sys.stderr,
        )
        return FAILURE


def supervised(program: str, command: Callable[[], int]) -> int:
    """Runs a command in a child process, since MLIR and LLVM abort on some IR that their verifiers accept.

    Call this before loading either of them: their threads would not survive the fork.
    """
    child = os.fork()
    if child == 0:
        return command()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The terminal sends it to the child too.
    signal.signal(signal.SIGTERM, lambda number, _: os.kill(child, number))
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status >= 0:
        return status
    if (name := signal.Signals(-status).name) not in _CRASHES:
        return 128 - status
    print(f"{program}: error: MLIR or LLVM cannot handle this input, and stopped with {name}", file=sys.stderr)
    return FAILURE
