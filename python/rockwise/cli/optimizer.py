"""The work of `rock-opt`, once its flags are read."""

from __future__ import annotations

import argparse
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from mlir import ir

from rockwise.base.errors import ArgumentError, CompileError, Diagnostic, Error
from rockwise.cli.expectations import mismatches
from rockwise.cli.pass_flags import name_of, steps_of_flag, steps_of_pipeline
from rockwise.ir.context import new_context
from rockwise.ir.rules.module import check_lowerable
from rockwise.ir.source import parse_module, print_module, set_arch
from rockwise.ir.verify import verify_module
from rockwise.linalg.from_linalg import FromLinalg
from rockwise.linalg.functions import holds_tensor_function
from rockwise.passes.pipeline import Stage, run_passes, stage_of, steps_to
from rockwise.targets.archs import find_arch

_SPLIT_MARKER = "// -----"
_EXCERPT_REACH = 160  # The characters of a line that an error shows on each side of its column.


class Optimizer:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._arch = None if options.arch is None else find_arch(options.arch)
        self._context = new_context()
        requests = list(options.requests)
        self._emits_asm = requests[-1:] == [("--lower-to", "asm")]
        if self._emits_asm:
            requests[-1] = "--lower-to", "llvm"
        self._steps_by_flag = [self._steps_of(flag, value) for flag, value in requests]
        self._stopwatch = _Stopwatch()

    def _steps_of(self, flag: str, value: str) -> list[Any]:
        if flag == "--pass":
            return steps_of_flag(value, self._context)
        if flag == "--pass-pipeline":
            return steps_of_pipeline(value, self._context)
        if value == "asm":
            raise ArgumentError("no pass can follow --lower-to=asm")
        return steps_to(value)

    def run(self, source: str, filename: str) -> tuple[str, bool]:
        """The output, and whether every part of the input went as it should. Errors go to standard error."""
        outputs, succeeded = [], True
        for first_line, part in _parts(source) if self._options.split_input_file else [(1, source)]:
            errors: Sequence[Diagnostic] = ()
            try:
                outputs.append(self._transform(part, filename, first_line))
            except Error as error:
                outputs.append("")
                errors = error._diagnostics if isinstance(error, CompileError) else [Diagnostic(str(error))]
            if self._options.verify_diagnostics:
                errors = mismatches(part, filename, first_line, errors)
            for diagnostic in errors:
                print(_with_excerpt(diagnostic, source, filename), file=sys.stderr)
            succeeded &= not errors
        if self._options.mlir_timing:
            print(self._stopwatch.report(), file=sys.stderr)
        return f"{_SPLIT_MARKER}\n".join(outputs), succeeded

    def _transform(self, source: str, filename: str, first_line: int) -> str:
        self._stopwatch.restart()
        with self._context, ir.Location.unknown():
            module = parse_module(source, filename, self._context, first_line=first_line)
            if self._arch is not None:
                set_arch(module, self._arch)
            self._stopwatch.lap("parser")
            self._verify(module)
            for steps in self._steps_by_flag:
                if any(isinstance(step, Stage) for step in steps) and stage_of(module) != "llvm":
                    if holds_tensor_function(module.operation):
                        run_passes(module, [FromLinalg()], after_each=self._after_step)
                    check_lowerable(module.operation)
                run_passes(module, steps, after_each=self._after_step)
                self._verify(module)
            output = self._assembly(module) if self._emits_asm else self._printed(module)
        self._stopwatch.lap("assembly" if self._emits_asm else "output")
        return output

    def _verify(self, module: ir.Module) -> None:
        verify_module(module)
        self._stopwatch.lap("verifier")

    def _after_step(self, step: Any, module: ir.Module) -> None:
        self._stopwatch.lap(name_of(step))
        if self._options.mlir_print_ir_after_all:
            print(f"// -----// IR Dump After {name_of(step)} //----- //\n{self._printed(module)}", file=sys.stderr)
            self._stopwatch.restart()

    def _printed(self, module: ir.Module) -> str:
        options = self._options
        text = print_module(module, locations=options.mlir_print_debuginfo, generic=options.mlir_print_op_generic)
        return text.rstrip("\n") + "\n"

    def _assembly(self, module: ir.Module) -> str:
        from rockwise.compiler.compilation import assembly  # It reads all our sources, which most runs can do without.

        return assembly(module)


def _parts(source: str) -> Iterator[tuple[int, str]]:
    """Each part between split markers, with the number of its first line."""
    first_line = 1
    for part in re.split(rf"^[ \t]*{_SPLIT_MARKER}[ \t]*(?:\n|\Z)", source, flags=re.MULTILINE):
        yield first_line, part
        first_line += part.count("\n") + 1


def _with_excerpt(diagnostic: Diagnostic, source: str, filename: str) -> str:
    lines = source.split("\n")
    if diagnostic.file != filename or not 1 <= diagnostic.line <= len(lines):
        return str(diagnostic)
    line = lines[diagnostic.line - 1]
    column = min(max(diagnostic.column - 1, 0), len(line))
    start, end = max(column - _EXCERPT_REACH, 0), column + _EXCERPT_REACH
    before, after = "..." * (start > 0) + line[start:column], line[column:end] + "..." * (end < len(line))
    indent = re.sub(r"[^\t]", " ", before)
    return f"{diagnostic}\n{before}{after}\n{indent}^"


class _Stopwatch:
    def __init__(self) -> None:
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self.restart()

    def restart(self) -> None:
        self._start = time.perf_counter()

    def lap(self, name: str) -> None:
        self._seconds[name] += time.perf_counter() - self._start
        self.restart()

    def report(self) -> str:
        total = sum(self._seconds.values())
        rows = [f"{x:10.4f} ({x / total:6.1%})  {name}" for name, x in [*self._seconds.items(), ("Total", total)] if x]
        return "\n".join(["Execution time report", "   seconds           name", *rows])
