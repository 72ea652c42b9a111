"""The only ways in which text from a kernel or a user gets into C: as an identifier, a comment or a string."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable

from rockwise.base.errors import ArgumentError

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,199}")
_KEYWORDS_AND_MACROS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return co_yield compl
    concept const const_cast consteval constexpr constinit continue decltype default delete do double dynamic_cast else
    enum explicit export extern false float for friend goto if inline int long mutable namespace new noexcept not not_eq
    nullptr operator or or_eq private protected public register reinterpret_cast requires restrict return short signed
    sizeof static static_assert static_cast struct switch template this thread_local throw true try typedef typeid
    typename typeof typeof_unqual union unsigned using virtual void volatile while xor xor_eq
    I complex errno i386 imaginary linux noreturn stderr stdin stdout unix
"""
_RESERVED = frozenset(_KEYWORDS_AND_MACROS.split())
# Headers keep these forms for their macros and types.
_LIKE_A_MACRO = re.compile(r"[A-Z]{2}.*|[A-Z]_[A-Z]+\w*|(cu|cuda|hip)[A-Z].*|.*_t")


def checked_name(name: str) -> str:
    """A name that a user chose, for the files and the start of each symbol."""
    if not _NAME.fullmatch(name):
        raise ArgumentError(f"{name!r} is no name for C: it takes a letter, then up to 199 letters, digits and _")
    return name


def identifier(text: str) -> str:
    """The nearest name that `checked_name` accepts."""
    word = re.sub(r"[^A-Za-z0-9]+", "_", text).lstrip("_")[:190]
    return word if word[:1].isalpha() else f"x_{word}".rstrip("_")


class Members:
    """Gives the members of one struct distinct names, which are no keyword or usual macro of C or C++."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)

    def add(self, text: str) -> str:
        name = identifier(text)
        if name in _RESERVED or _LIKE_A_MACRO.fullmatch(name):
            name += "_"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name


def comment(text: str) -> str:
    """On one line. It has no backslash or question mark, which could join lines or begin a trigraph."""
    plain = re.sub(r"[^ -~]|[\\?]", "_", text)
    return "/* " + re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)", " ", plain) + " */"


def string(text: str) -> str:
    """Cut to the length that C99 promises."""
    characters = (chr(x) if 32 <= x < 127 and x not in b'"\\?' else f"\\{x:03o}" for x in text.encode()[:4000])
    return '"' + "".join(characters) + '"'


def byte_array(name: str, data: bytes) -> str:
    rows = (",".join(map(str, data[start : start + 32])) + ",\n" for start in range(0, len(data), 32))
    return f"static const unsigned char {name}[] __attribute__((aligned(16))) = {{\n{''.join(rows)}}};\n"


def braced(head: str, lines: Iterable[str], tail: str = "") -> str:
    body = textwrap.indent("\n".join(lines), "    ")
    return f"{head} {{\n{body}\n}}{tail}"
