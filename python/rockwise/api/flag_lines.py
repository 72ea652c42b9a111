"""Splits the lines of a file into rocmlir-gen's flags. `rocmlir_operations` says what those mean."""

from __future__ import annotations

import re
import unicodedata

from rockwise.api.problems import Key, NamedProblem
from rockwise.api.rocmlir_operations import key_of_flags
from rockwise.base.errors import ArgumentError

_FLAG = re.compile(r"--?[A-Za-z]")
_SIZE_FLAG = re.compile(
    r"^[^#\n]*(?<![^\s\"])(?:--?|[\u2010-\u2015\u2212])(?:[mnk]|batchsize|in_channels|seq_len_[qk])[\s=]+\S",
    re.MULTILINE | re.IGNORECASE,
)
_TYPOGRAPHY = re.compile("[\u2010-\u2015\u2212\u2018-\u201f]")  # What a word processor makes of dashes and quotes.
_ALIASES = {"groupsize": "g", "dtype": "t", "out_dtype": "out_datatype", "c_dtype": "out_datatype", "op": "operation"}
# These say how rocmlir-gen builds or checks a kernel, and nothing about the problem.
_IGNORED = ("arch", "num_cu", "num_chiplets", "perf_config", "kernel_repeats", "ph", "pv", "pr", "rand", "rand_type")

# rocMLIR's lists of convolutions to tune have the short form of MIOpenDriver, in which a flag's case counts.
_SHORT_DTYPES = {"conv": "f32", "convfp16": "f16", "convbfp16": "bf16", "convint8": "i8"}
_SHORT_DIRECTIONS = {"1": "conv", "2": "conv_bwd_data", "4": "conv_bwd_weight"}
_SHORT_FLAGS = {
    **{"F": "operation", "f": "fil_layout", "I": "in_layout", "O": "out_layout", "g": "g"},
    **{"n": "batchsize", "c": "in_channels", "H": "in_h", "W": "in_w", "k": "out_channels", "y": "fil_h", "x": "fil_w"},
    **{"p": "padding_h", "q": "padding_w", "u": "conv_stride_h", "v": "conv_stride_w"},
    **{"l": "dilation_h", "j": "dilation_w"},
}


def has_flags(text: str) -> bool:
    return _SIZE_FLAG.search(text) is not None


def problems_of_lines(text: str, path: str) -> list[NamedProblem]:
    problems, pending = [], ""
    for number, line in enumerate([*text.splitlines(), ""], 1):
        pending += line.partition("#")[0].strip()
        if pending.endswith("\\"):
            pending = pending[:-1] + " "
        elif pending:
            try:
                problems.append(NamedProblem(f"line-{number}", "", _key_of_line(pending)))
            except ArgumentError as error:
                raise ArgumentError(f"{path}:{number}: {error}") from None
            pending = ""
    return problems


def _key_of_line(line: str) -> Key:
    if found := _TYPOGRAPHY.search(line):
        raise ArgumentError(f"the line holds '{found[0]}' ({unicodedata.name(found[0])}); type a plain - or \" instead")
    words = re.sub("[=\"']", " ", line).split()
    if words and words[0].endswith(("rocmlir-gen", "MIOpenDriver")):
        words.pop(0)
    is_short = bool(words) and words[0].lower().startswith("conv")
    flags, spellings = dict[str, str](), dict[str, str]()
    for name, word, value in _short_flags(words) if is_short else _long_flags(words):
        if flags.setdefault(name, value) != value:
            raise ArgumentError(f"{word} is given as both {flags[name]} and {value}")
        spellings[name] = word
    return key_of_flags({name: value for name, value in flags.items() if name not in _IGNORED}, spellings)


def _pairs(words: list[str]) -> list[tuple[str, str]]:
    """A value follows `=` or a space, and a flag with none is true."""
    pairs = []
    while words:
        if not _FLAG.match(word := words.pop(0)):
            raise ArgumentError(f"'{word}' is no flag, nor the value of one; a comment starts with #")
        pairs.append((word, words.pop(0) if words and not _FLAG.match(words[0]) else "true"))
    return pairs


def _long_flags(words: list[str]) -> list[tuple[str, str, str]]:
    """The name of each, its spelling, and its value."""
    flags = [(word.lstrip("-").lower().replace("-", "_"), word, value) for word, value in _pairs(words)]
    return [(_ALIASES.get(name, name), word, value) for name, word, value in flags]


def _short_flags(words: list[str]) -> list[tuple[str, str, str]]:
    if (dtype := _SHORT_DTYPES.get((first := words[0]).lower())) is None:
        raise ArgumentError(f"the line starts with '{first}', which is none of {' '.join(_SHORT_DTYPES)}")
    flags = [("t", first, dtype)]
    for word, value in _pairs(words[1:]):
        if (letter := word.lstrip("-")) == "t" or (letter, value) == ("m", "conv"):  # To time it, and the usual mode.
            continue
        if letter not in _SHORT_FLAGS:
            raise ArgumentError(
                f"unknown flag '{word} {value}'; after '{first}' the flags are -{' -'.join(_SHORT_FLAGS)}"
            )
        if letter == "F" and value not in _SHORT_DIRECTIONS:
            raise ArgumentError(f"-F is '{value}', which is none of {' '.join(_SHORT_DIRECTIONS)}")
        flags.append((_SHORT_FLAGS[letter], word, _SHORT_DIRECTIONS[value] if letter == "F" else value))
    if "operation" not in [name for name, *_ in flags]:  # MIOpenDriver would run all three directions.
        raise ArgumentError("the line lacks -F")
    return flags
