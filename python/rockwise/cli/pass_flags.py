"""Reads pass flags and textual pipelines, in which our passes and upstream's may be mixed.

MLIR's own parser cannot name a Python pass, so pipelines are split here, and only upstream's parts go to it.
"""

from __future__ import annotations

import dataclasses
import difflib
import re
from collections.abc import Mapping
from typing import Any

from mlir import ir
from mlir.passmanager import PassManager

from rockwise.base.errors import ArgumentError, first_line
from rockwise.cli.fields import parse_fields
from rockwise.linalg.from_linalg import FromLinalg
from rockwise.passes.pipeline import PASSES

# Each is a dataclass, which their base class cannot declare.
_OURS: Mapping[str, Any] = {FromLinalg.flag: FromLinalg, **PASSES}
# The ops that lie between the top module and each op that a pass may be restricted to.
_PATHS: dict[str, list[tuple[str, ...]]] = {
    "func.func": [("func.func",), ("gpu.module", "func.func")],
    "gpu.func": [("gpu.module", "gpu.func")],
    "llvm.func": [("llvm.func",), ("gpu.module", "llvm.func")],
}
_CLOSERS = {"(": ")", "{": "}"}


def steps_of_flag(flag: str, context: ir.Context) -> list[Any]:
    """The steps for `name` or `name=options`. An upstream pass is nested under the ops that it runs on."""
    name, _, options = flag.partition("=")
    if not re.fullmatch(r"[\w-]+", name):
        raise ArgumentError(f"there is no pass or option --{name}")
    if name in _OURS:
        return [_our_pass(name, options)]
    element = f"{name}{{{options}}}" if options else name
    try:
        # There is no inner module to run on, so this only asks whether the pass could run on a module.
        manager = PassManager.parse(f"builtin.module(builtin.module({element}))", context)
        manager.run(ir.Module.create(ir.Location.unknown(context)).operation)
        return [element]
    except ValueError as error:
        if not (anchor := re.search(r"restricted to '([\w.]+)'", str(error))):
            raise _refusal(name, error) from None
        paths = _PATHS.get(anchor[1], [(anchor[1],)])
    except ir.MLIRError as error:
        if "unable to schedule" not in str(error):
            raise _refusal(name, error) from None
        paths = [path for function in _PATHS.values() for path in function]  # It runs on any kind of function.
    return [_checked(",".join(_nested(element, path) for path in paths), name, context)]


def steps_of_pipeline(text: str, context: ir.Context) -> list[Any]:
    """The steps for a pipeline such as `builtin.module(rock-assign-lds,gpu.module(gpu.func(cse)))`."""
    elements = _split(text)
    if len(elements) == 1 and (whole := re.fullmatch(r"(?:builtin\.module|any)\s*\((.*)\)", elements[0], re.DOTALL)):
        text = whole[1]
    return _flatten(text, (), context)


def name_of(step: Any) -> str:
    """What a step is called in dumps and timings."""
    return step if isinstance(step, str) else step.flag


def describe_passes() -> str:
    lines = []
    for name, kind in _OURS.items():
        options = " ".join(f"{field.name.replace('_', '-')}=..." for field in dataclasses.fields(kind))
        lines += [f'  --{name}[="{options}"]' if options else f"  --{name}", f"      {_summary(kind)}"]
    return "\n".join(lines)


def _summary(kind: Any) -> str:
    return (kind.__doc__ or "").strip().partition("\n")[0]


def _flatten(text: str, path: tuple[str, ...], context: ir.Context) -> list[Any]:
    steps = []
    for element in _split(text):
        if nest := re.fullmatch(r"([\w.]+)\s*\((.*)\)", element, re.DOTALL):
            steps += _flatten(nest[2], (*path, nest[1]), context)
        elif not (single := re.fullmatch(r"([\w-]+)\s*(?:\{(.*)\})?", element, re.DOTALL)):
            raise ArgumentError(f"'{element}' in the pass pipeline is neither pass{{options}} nor op(passes)")
        elif single[1] in _OURS:  # Ours find their own way to the kernels, wherever they are nested.
            steps.append(_our_pass(single[1], single[2] or ""))
        else:
            steps.append(_checked(_nested(element, path), single[1], context))
    return steps


def _split(text: str) -> list[str]:
    """The parts between the commas that no bracket encloses."""
    parts, unclosed = [""], []
    for character in text:
        if character in _CLOSERS:
            unclosed.append(_CLOSERS[character])
        elif character in _CLOSERS.values() and (not unclosed or unclosed.pop() != character):
            raise ArgumentError(f"the pass pipeline '{text}' has a '{character}' that closes nothing")
        if character == "," and not unclosed:
            parts.append("")
        else:
            parts[-1] += character
    if unclosed:
        raise ArgumentError(f"the pass pipeline '{text}' lacks a '{unclosed[-1]}'")
    return [part.strip() for part in parts if part.strip()]


def _nested(element: str, path: tuple[str, ...]) -> str:
    return "".join(f"{op}(" for op in path) + element + ")" * len(path)


def _our_pass(name: str, options: str) -> Any:
    kind = _OURS[name]
    fields = parse_fields(kind, options, f"--{name}")
    for field in dataclasses.fields(kind):
        if field.name not in fields and field.default is field.default_factory is dataclasses.MISSING:
            raise ArgumentError(f"--{name} needs the option '{field.name}'")
    return kind(**fields)


def _checked(pipeline: str, name: str, context: ir.Context) -> str:
    try:
        PassManager.parse(f"builtin.module({pipeline})", context)
    except ValueError as error:
        raise _refusal(name, error) from None
    return pipeline


def _refusal(name: str, error: Exception) -> ArgumentError:
    if "does not refer to a registered pass" in str(error):
        similar = difflib.get_close_matches(name, [*_OURS, "canonicalize", "cse"], n=1)
        advice = f"did you mean --{similar[0]}?" if similar else "see --help"
        return ArgumentError(f"there is no pass or option --{name}; {advice}")
    reason = first_line(error).removeprefix("<Pass-Options-Parser>: ")
    return ArgumentError(f"cannot use the pass {name}: {reason}")
