"""Modules to and from text."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from mlir import ir

from rockwise.base.errors import ArgumentError, CompileError, Diagnostic
from rockwise.ir.attributes import get_attribute, set_attributes
from rockwise.ir.structure import diagnostic
from rockwise.ir.text_limits import check_text
from rockwise.ir.trial import try_parsing
from rockwise.targets.archs import Arch, find_arch

# MLIR's parser takes the location after this op for an attribute of it, unless the op is in its generic form.
_NAMED_BARRIER = re.compile(r"nvvm\.barrier id = (%\S+) number_of_threads = (%\S+)(?= loc)")
_GENERIC_BARRIER = r'"nvvm.barrier"(\1, \2) <{operandSegmentSizes = array<i32: 1, 1, 0>}> : (i32, i32) -> ()'
_UNQUOTED_OP = re.compile(r"(?:^|=)[ \t]*+(rock\.\w++)(?![ \t]*+[=,}])", re.MULTILINE)
_UNNAMED = "-"  # What MLIR calls the file of text that it parses from a string.


def parse_module(
    text: str, filename: str, context: ir.Context, *, first_line: int = 1, isolated: bool = False
) -> ir.Module:
    """Only MLIR's own checks run. `first_line` is the line of the file at which `text` starts.

    With `isolated`, a worker tries the text first.
    """
    text = "\n" * (first_line - 1) + text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    check_text(text, filename)
    if isolated:
        try_parsing(text, filename)
    try:
        module = ir.Module.parse(text.encode(errors="replace"), context)
    except ir.MLIRError as error:
        if not error.error_diagnostics and (op := _UNQUOTED_OP.search(text)):  # MLIR fails on it without a word.
            advice = f'rock ops have only the generic form: write "{op[1]}"(operands) : (types) -> (types)'
            raise CompileError(Diagnostic(advice, filename, text.count("\n", 0, op.start(1)) + 1, 1)) from None
        raise compile_error(error, filename) from None
    if diagnostic(module.operation.location, "").file != _UNNAMED:
        return module
    # The bindings cannot name the file of a whole module, so it takes a second trip through text.
    located = module.operation.get_asm(enable_debug_info=True, print_generic_op_form=True)
    name = ir.StringAttr.get(filename.encode(errors="replace"), context)
    try:
        return ir.Module.parse(located.replace(f'loc("{_UNNAMED}":', f"loc({name}:"), context)
    except ir.MLIRError as error:  # Its places are in the printed text, which the user has not seen.
        reason = compile_error(error)._diagnostics[0].message
        raise CompileError(
            Diagnostic(f"MLIR cannot read this IR back once it has printed it: {reason}", filename)
        ) from None


def print_module(module: ir.Module | ir.Operation, *, locations: bool = False, generic: bool = False) -> str:
    text = module.operation.get_asm(enable_debug_info=locations, print_generic_op_form=generic)
    return _NAMED_BARRIER.sub(_GENERIC_BARRIER, text) if locations else text


def compile_error(error: ir.MLIRError, filename: str = _UNNAMED) -> CompileError:
    found = [diagnostic(each.location, each.message) for each in error.error_diagnostics]
    named = [Diagnostic(x.message, filename, x.line, x.column) if x.file == _UNNAMED else x for x in found]
    return CompileError(*(named or [Diagnostic(error.message)]))


@contextlib.contextmanager
def raising_diagnostics(context: ir.Context) -> Iterator[None]:
    """For upstream passes that may report an error and yet succeed, on which the bindings would abort."""
    found: list[Diagnostic] = []

    def record(report: ir.Diagnostic) -> bool:
        if report.severity == ir.DiagnosticSeverity.ERROR:
            found.append(diagnostic(report.location, report.message))
        return True

    context.emit_error_diagnostics = True  # So the bindings leave errors to our handler.
    try:
        with context.attach_diagnostic_handler(record):
            yield
    except ir.MLIRError as error:
        found = found or [Diagnostic(error.message)]
    finally:
        context.emit_error_diagnostics = False
    if found:
        raise CompileError(*dict.fromkeys(found))


def set_arch(module: ir.Module, arch: str | Arch) -> None:
    """Raises if the module records another."""
    wanted, recorded = find_arch(arch), get_attribute(module.operation, "rock.arch")
    if recorded is not None and find_arch(recorded).name != wanted.name:
        raise ArgumentError(f"the IR is for {recorded}, so it cannot be compiled for {wanted}")
    with module.context:
        set_attributes(module.operation, {"rock.arch": wanted.name})
