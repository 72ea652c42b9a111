"""Tries text that Rockwise did not write in a worker, since no list holds all that MLIR aborts on."""

from __future__ import annotations

import contextlib
import functools
import resource
import signal

from mlir import ir, passmanager

from rockwise.base import workers
from rockwise.base.errors import CompileError, Diagnostic, first_line
from rockwise.ir.context import new_context, plain_context

MAX_PARSER_SECONDS = 120  # Of processor time.
MAX_PARSER_BYTES = 8 << 30


def try_parsing(text: str, filename: str, *, knows_rock: bool = True, pipeline: str = "") -> None:
    """Raises if MLIR would end or hang this process as it parses, verifies or prints the text.

    It says nothing of faults that MLIR reports. Without `knows_rock`, ops of any unknown dialect are allowed.
    """
    limits = {resource.RLIMIT_CPU: MAX_PARSER_SECONDS, resource.RLIMIT_AS: MAX_PARSER_BYTES}
    with workers.needed_because("MLIR has to read this IR"):
        failure = workers.run_one(functools.partial(_read, text, pipeline, knows_rock), [__name__], limits)
    if failure is None:
        return
    if failure.status == -signal.SIGXCPU:
        fault = f"MLIR takes over the limit of {MAX_PARSER_SECONDS} seconds to read this IR"
        raise CompileError(Diagnostic(fault, filename))
    ending = signal.strsignal(-failure.status) if failure.status < 0 else f"status {failure.status}"
    said = first_line(failure if failure.raised else failure.said)
    words = said.rpartition(": Assertion ")[2]  # What is before that is a place in MLIR's source.
    reason = f": {words}" if words else ""
    raise CompileError(Diagnostic(f"MLIR crashes as it reads this IR ({ending}){reason}", filename))


def _read(text: str, pipeline: str, knows_rock: bool) -> None:
    """The printers abort on some of what the parser takes, and the parser on some of what they print."""
    context = new_context() if knows_rock else plain_context()
    context.allow_unregistered_dialects = not knows_rock
    with context, contextlib.suppress(ir.MLIRError):  # The caller will meet such an error itself, and report it.
        module = ir.Module.parse(text.encode(errors="replace"))
        if pipeline:
            passmanager.PassManager.parse(pipeline).run(module.operation)
        module.operation.get_asm(enable_debug_info=True)
        ir.Module.parse(module.operation.get_asm(enable_debug_info=True, print_generic_op_form=True))
