"""`--verify-diagnostics`: compares the errors that IR gives with the `expected-error` comments in it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rockwise.base.errors import CompileError, Diagnostic

_MARKER = re.compile(r"expected-(error|warning|remark|note)\b")
_COMMENT = re.compile(r"expected-error(-re)? *(?:@([+-]\d+|above|below|unknown))? *\{\{(.*)\}\}\s*$")


@dataclass(frozen=True)
class _Expectation:
    text: str
    pattern: re.Pattern[str]
    line: int | None  # Where the error should point; None for an error that points nowhere in this file.
    written_at: tuple[int, int]


def mismatches(source: str, filename: str, first_line: int, found: Sequence[Diagnostic]) -> list[Diagnostic]:
    """A complaint for each error that was not expected, and for each expected one that did not come."""
    expectations = list(_read(source, filename, first_line))
    unmet, complaints = expectations, []
    for error in found:
        line = error.line if error.file == filename else None
        fitting = [x for x in expectations if x.line == line and x.pattern.search(error.message)]
        if not fitting:
            complaints.append(Diagnostic(f"unexpected error: {error.message}", error.file, error.line, error.column))
        unmet = [x for x in unmet if x not in fitting]
    return complaints + [
        Diagnostic(f'expected error "{x.text}" was not produced', filename, *x.written_at) for x in unmet
    ]


def _read(source: str, filename: str, first_line: int) -> Iterator[_Expectation]:
    lines = dict(enumerate(source.split("\n"), first_line))
    # `@above` and `@below` pass over other expectations, so that several can point at one op.
    plain = [number for number, line in lines.items() if not _COMMENT.search(line)]
    for number, line in lines.items():
        marker = _MARKER.search(line)
        if marker is None or not re.match(r"(-re)? *(@|\{\{)", line[marker.end() :]):
            continue
        place = number, marker.start() + 1
        if (comment := _COMMENT.match(line, marker.start())) is None:
            advice = "write expected-error @+1 {{text}}" if marker[1] == "error" else "only errors can be expected"
            raise CompileError(Diagnostic(f"cannot read this expectation: {advice}", filename, *place))
        is_regex, designator, text = comment.groups()
        target: int | None
        match designator:
            case "unknown":
                target = None
            case "above":
                target = max((x for x in plain if x < number), default=number)
            case "below":
                target = min((x for x in plain if x > number), default=number)
            case _:
                target = number + int(designator or 0)
        try:
            yield _Expectation(text, _pattern(text) if is_regex else re.compile(re.escape(text)), target, place)
        except re.error as error:
            raise CompileError(Diagnostic(f"invalid regular expression: {error}", filename, *place)) from None


def _pattern(text: str) -> re.Pattern[str]:
    """Literal text, but for regular expressions in double braces."""
    parts = re.split(r"\{\{(.*?)\}\}", text)
    return re.compile("".join(f"(?:{part})" if index % 2 else re.escape(part) for index, part in enumerate(parts)))
