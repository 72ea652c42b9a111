"""Refuses text on which MLIR's parser or printer is known to abort, overflow the stack, or never end.

These errors name a line and a limit. trial.py catches the rest, but cannot say where it is.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NoReturn

from rockwise.base.errors import CompileError, Diagnostic

MAX_TEXT_LENGTH = 32 << 20
MAX_NESTING = 200  # MLIR's parser recurses, and overflows the stack some way beyond this.
MAX_ALIAS_GROWTH = 1 << 20  # A few aliases that each name the last one twice stand for more text than memory holds.
MAX_OPERATORS = 128  # An affine expression nests with no brackets.
MAX_TYPE_RANK = 32
MAX_DIGITS = 1000
MAX_RESULT_NUMBER = 65535  # For `%x#N`, the parser makes room for N values before it looks for them.

# A scalar, dense elements or an array of a type that has no sign, on which the parser aborts.
_NEGATIVE_SCALE = r"""
      -(?=\s*+\d[\d.eE+-]{0,1000}+\s*+:\s*+f8E8M0FNU)
    | <(?=[^<>]*?(?<![eE])-)(?=\s*+f8E8M0FNU\s*+:|[^<>]*+>\s*+:\s*+\w++<[^<>]*?f8E8M0FNU)
"""
_TOKEN = re.compile(
    rf"""
    (?=[-"#!<>%/^@()\[\]{{}}+*,:=\dfcm])  # The first characters of all tokens. Testing them first halves the time.
    (?:
      (?P<half_name>(?<!@)"[^".\\\n]++\.?"(?=\s*+\(\s*+[%)]))
    | (?P<string>"(?:[^"\\\n]++|\\.)*+"?)
    | (?P<alias>[#!][\w$.-]++)(?P<defines>\s*+=)?
    | (?P<shape><(?=(?:\s*+\[?[\d?]++\]?\s*+x){{{MAX_TYPE_RANK + 1}}}))
    | %[\w$.-]++(?:\s|//[^\n]*+)*+\#(?P<result>\d++)
    | //[^\n]* | -> | [<>]= | [%^@][\w$.-]++
    | (?P<negative_scale>{_NEGATIVE_SCALE})
    | (?P<opens>[(\[{{<])
    | (?P<closes>[)\]}}>])
    | (?P<operator>[-+*]|(?<![a-z_.])(?:floordiv|ceildiv|mod)\b)
    | (?P<separator>[,:=])
    | (?P<number>\d[\dA-Fa-f]{{{MAX_DIGITS}}}) | \d++
    )
    """,
    re.VERBOSE | re.ASCII,
)
_GOES_ON = re.compile(r"\s*(?::|->)")  # After the brackets of `dense<1> : type`, or of a function's type.
_FIRST_LINE = re.compile(r"\s*+.{0,1000}")  # Bounded, since one line may hold any number of definitions.
_ESCAPE = re.compile(rb"\\(?:([0-9A-Fa-f]{2})|.)")


@dataclass
class _Alias:
    start: int
    end: int  # Of its first line, until its brackets are seen to close.
    depth: int = 0
    growth: int = 0  # The characters that the aliases in it stand for.

    @property
    def length(self) -> int:
        return self.end - self.start + self.growth


def check_text(text: str, filename: str) -> None:
    if len(text) > MAX_TEXT_LENGTH:
        raise CompileError(Diagnostic(f"the IR has {len(text)} characters; the limit is {MAX_TEXT_LENGTH}", filename))
    _Scan(text, filename).run()


class _Scan:
    """Measures the text as if every alias were spelt out."""

    def __init__(self, text: str, filename: str) -> None:
        self._text, self._filename = text, filename
        self._unclosed: list[str] = []
        self._aliases: dict[str, _Alias] = {}
        self._defining: _Alias | None = None
        self._length = len(text)

    def run(self) -> None:
        operators = 0
        for token in _TOKEN.finditer(self._text):
            if self._defining and not self._unclosed and token.start() >= self._defining.end:
                self._defining = None
            if self._defining:
                self._defining.end = max(self._defining.end, token.end())
            match token.lastgroup:
                case "opens":
                    self._unclosed.append(token[0])
                    self._reach(token, len(self._unclosed))
                case "closes":
                    self._close(token)
                case "separator":
                    operators = 0
                case "defines" if not self._unclosed:
                    self._define(token)
                case "alias" | "defines" if token["alias"] in self._aliases:
                    self._use(token, self._aliases[token["alias"]])
                case "operator" if (operators := operators + 1) > MAX_OPERATORS:
                    self._refuse(token, f"an expression has more operators than the limit of {MAX_OPERATORS}")
                case "string" if not _is_utf8(token[0]):  # The bindings can read no other string.
                    self._refuse(token, "the escapes in a string must spell UTF-8")
                case "half_name":  # The parser aborts on a dialect's name.
                    self._refuse(token, f'an op is named as "dialect.op", unlike {token[0]}')
                case "negative_scale":
                    self._refuse(token, "f8E8M0FNU has no negative numbers")
                case "shape":
                    self._refuse(token, f"a type has more axes than the limit of {MAX_TYPE_RANK}")
                case "result" if len(token["result"]) > MAX_DIGITS or int(token["result"]) > MAX_RESULT_NUMBER:
                    self._refuse(token, f"the number of a result is over the limit of {MAX_RESULT_NUMBER}")
                case "number":
                    self._refuse(token, f"a number has more digits than the limit of {MAX_DIGITS}")

    def _close(self, token: re.Match[str]) -> None:
        unclosed = self._unclosed
        if token[0] != ">":
            while unclosed and unclosed.pop() == "<":  # Such a one was a comparison.
                pass
        elif unclosed[-1:] == ["<"]:
            unclosed.pop()
        if self._defining and not unclosed:
            more = _GOES_ON.match(self._text, token.end())
            self._defining.end = self._end_of_line(more.end()) if more else token.end()

    def _define(self, token: re.Match[str]) -> None:
        self._defining = self._aliases[token["alias"]] = _Alias(token.end(), self._end_of_line(token.end()))

    def _end_of_line(self, start: int) -> int:
        line = _FIRST_LINE.match(self._text, start)
        return line.end() if line else start

    def _use(self, token: re.Match[str], alias: _Alias) -> None:
        self._reach(token, len(self._unclosed) + alias.depth)
        self._length += alias.length
        if self._defining:
            self._defining.growth += alias.length
            if self._defining.growth > MAX_ALIAS_GROWTH:
                self._refuse(
                    token, f"the aliases in an alias stand for over the limit of {MAX_ALIAS_GROWTH} characters"
                )
        if self._length > MAX_TEXT_LENGTH:
            self._refuse(token, f"with its aliases spelt out, the IR is over the limit of {MAX_TEXT_LENGTH} characters")

    def _reach(self, token: re.Match[str], depth: int) -> None:
        if depth > MAX_NESTING:
            counted = ", counting those that aliases stand for" if token["alias"] else ""
            self._refuse(token, f"brackets nest deeper than the limit of {MAX_NESTING}{counted}")
        if self._defining:
            self._defining.depth = max(self._defining.depth, depth)

    def _refuse(self, token: re.Match[str], fault: str) -> NoReturn:
        line, column = (
            self._text.count("\n", 0, token.start()),
            token.start() - self._text.rfind("\n", 0, token.start()),
        )
        raise CompileError(Diagnostic(fault, self._filename, line + 1, column))


def _is_utf8(literal: str) -> bool:
    raw = _ESCAPE.sub(lambda match: bytes.fromhex((match[1] or b"20").decode()), literal.encode(errors="replace"))
    return raw.decode(errors="ignore").encode() == raw
