"""Reads the problems to tune from a suite's CSV, or from lines of rocmlir-gen flags."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rockwise.api.matmul import key_of_call
from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import ArgumentError
from rockwise.base.matmul_rules import dtype_and_precision, result_dtype
from rockwise.kernels.gemm.key import GemmKey
from rockwise.tuning.gemm_rows import GEMM_FORMAT, GemmRow, dense_layouts
from rockwise.tuning.suite_files import dtype_among, one_of, positive_integer, read_suite, read_text, select

_FLAG = re.compile(r"--?[A-Za-z]")
_SIZE_FLAG = re.compile(r"^[^#\n]*(?<![^\s\"])(?:--?|[\u2010-\u2015\u2212])[mnk][\s=]+\S", re.MULTILINE | re.IGNORECASE)
_TYPOGRAPHY = re.compile("[\u2010-\u2015\u2212\u2018-\u201f]")  # What a word processor makes of dashes and quotes.
_ALIASES = {"groupsize": "g", "dtype": "t", "out_dtype": "out_datatype", "c_dtype": "out_datatype", "op": "operation"}
# These say how rocmlir-gen builds or checks a kernel, and nothing about the problem.
_IGNORED = ("arch", "num_cu", "num_chiplets", "perf_config", "kernel_repeats", "ph", "pv", "pr", "rand", "rand_type")


class NamedProblem(NamedTuple):
    name: str
    group: str
    key: GemmKey


def read_problems(path: str | os.PathLike[str], only: Sequence[str] = ()) -> list[NamedProblem]:
    """Each distinct problem once. `only` holds patterns of names or classes."""
    path = os.fspath(path)
    text = "" if path == GEMM_FORMAT.name else read_text(Path(path))
    if _SIZE_FLAG.search(text):
        problems = _from_flags(text, path)
    else:
        problems = [_from_row(row) for row in read_suite(path, [GEMM_FORMAT])[1]]
    distinct: dict[GemmKey, NamedProblem] = {}
    for problem in select(problems, only) if only else problems:
        distinct.setdefault(problem.key, problem)
    return list(distinct.values())


def _key(sizes: tuple[int, int, int, int], dtype_name: str, out_name: str | None, orders: Sequence[str]) -> GemmKey:
    """By way of `matmul`'s own rules, so that a later call finds it."""
    dtype, precision = dtype_and_precision(dtype_name)
    out_dtype = as_dtype(out_name or result_dtype(dtype))
    return key_of_call(dense_layouts(sizes, dtype, out_dtype, orders), out_dtype, precision)


def _from_row(row: GemmRow) -> NamedProblem:
    key = _key((row.batch, row.m, row.n, row.k), row.dtype, None, (row.a_layout, row.b_layout, "mn"))
    return NamedProblem(row.name, row.group, key)


def _from_flags(text: str, path: str) -> list[NamedProblem]:
    problems, pending = [], ""
    for number, line in enumerate([*text.splitlines(), ""], 1):
        pending += line.partition("#")[0].strip()
        if pending.endswith("\\"):
            pending = pending[:-1] + " "
        elif pending:
            try:
                problems.append(NamedProblem(f"line-{number}", "", _key_of_flags(_flags_in(pending))))
            except ArgumentError as error:
                raise ArgumentError(f"{path}:{number}: {error}") from None
            pending = ""
    return problems


def _flags_in(line: str) -> dict[str, str]:
    """A value follows `=` or a space, and a flag with none is true."""
    if found := _TYPOGRAPHY.search(line):
        raise ArgumentError(f"the line holds '{found[0]}' ({unicodedata.name(found[0])}); type a plain - or \" instead")
    words = re.sub("[=\"']", " ", line).split()
    if words and words[0].endswith("rocmlir-gen"):
        words.pop(0)
    flags: dict[str, str] = {}
    while words:
        if not _FLAG.match(word := words.pop(0)):
            raise ArgumentError(f"'{word}' is no flag, nor the value of one; a comment starts with #")
        name = word.lstrip("-").lower().replace("-", "_")
        name, value = _ALIASES.get(name, name), words.pop(0) if words and not _FLAG.match(words[0]) else "true"
        if name not in (*_READERS, *_IGNORED):
            raise ArgumentError(f"unknown flag '{word}'; the flags are -t -out_datatype -g -m -n -k -transA/B/C")
        if flags.setdefault(name, value) != value:
            raise ArgumentError(f"{word} is given as both {flags[name]} and {value}")
    return flags


def _boolean(text: str) -> bool:
    return one_of("true", "false", "1", "0")(text) in ("true", "1")


def _input_dtype(text: str) -> str:
    if re.fullmatch(r"(fp8|bf8)(_(fp8|bf8))?", text.lower()):
        raise ValueError("means another type on each arch; write e4m3, e5m2, e4m3fnuz or e5m2fnuz")
    return GEMM_FORMAT.columns["dtype"].read(text)


_READERS: dict[str, Callable[[str], Any]] = {
    "operation": one_of("gemm"),
    "t": _input_dtype,
    "out_datatype": dtype_among("f64", "f32", "f16", "bf16", "i32", "e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz"),
    **dict.fromkeys(("g", "m", "n", "k"), positive_integer),
    **dict.fromkeys(("transa", "transb", "transc"), _boolean),
}


def _key_of_flags(flags: dict[str, str]) -> GemmKey:
    values: dict[str, Any] = {}
    for name, read in _READERS.items():
        if name in flags:
            try:
                values[name] = read(flags[name])
            except ValueError as error:
                raise ArgumentError(f"-{name} is '{flags[name]}', which {error}") from None
    if missing := [name for name in "tmnk" if name not in values]:
        raise ArgumentError(f"the line lacks -{missing[0]}")
    orders = [
        axes[::-1] if values.get(f"trans{x}") else axes for x, axes in zip("abc", ("mk", "kn", "mn"), strict=True)
    ]
    sizes = values.get("g", 1), values["m"], values["n"], values["k"]
    return _key(sizes, values["t"], values.get("out_datatype"), orders)
