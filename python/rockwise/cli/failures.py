"""Turns every way in which a command can fail into a message and an exit status."""

from __future__ import annotations

import io
import os
import signal
import sys
import traceback
from collections.abc import Callable

from rockwise.errors import ArgumentError, CompileError, Error

SUCCESS, FAILURE, BAD_USAGE = 0, 1, 2
_CRASHES = ("SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGSEGV", "SIGTRAP")


def reported(program: str, command: Callable[[], int]) -> int:
    """Runs a command. Only `python -X dev` shows a traceback, and only for a fault of ours."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names from a user's file may not fit the locale.
    try:
        status = command()
        sys.stdout.flush()
        return status
    except CompileError as error:
        print(error, file=sys.stderr)
        return FAILURE
    except Error as error:
        print(f"{program}: error: {error}", file=sys.stderr)
        return BAD_USAGE if isinstance(error, ArgumentError) else FAILURE
    except SystemExit as request:  # From argparse, which has printed the reason.
        return request.code if isinstance(request.code, int) else FAILURE
    except BrokenPipeError:  # As in `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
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
