"""Reads the problems to tune from a suite's CSV, or from lines of rocmlir-gen flags."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from rockwise.api.conv_rows import CONV_FORMAT, ConvRow
from rockwise.api.flag_lines import has_flags, problems_of_lines
from rockwise.api.problems import AttentionCall, Key, NamedProblem, gemm_key
from rockwise.base.dtypes import as_dtype
from rockwise.tuning.attention_rows import ATTENTION_FORMAT, AttentionRow
from rockwise.tuning.gemm_rows import GEMM_FORMAT, GemmRow
from rockwise.tuning.suite_files import read_suite, read_text, select

FORMATS = (GEMM_FORMAT, CONV_FORMAT, ATTENTION_FORMAT)


def read_problems(path: str | os.PathLike[str], only: Sequence[str] = ()) -> list[NamedProblem]:
    """Each distinct problem once. `only` holds patterns of names or classes."""
    path = os.fspath(path)
    text = "" if path in [x.name for x in FORMATS] else read_text(Path(path))
    if has_flags(text):
        problems = problems_of_lines(text, path)
    else:
        problems = [NamedProblem(row.name, row.group, _key_of(row)) for row in read_suite(path, FORMATS)[1]]
    distinct: dict[Key, NamedProblem] = {}
    for problem in select(problems, only) if only else problems:
        distinct.setdefault(problem.key, problem)
    return list(distinct.values())


def _key_of(row: GemmRow | ConvRow | AttentionRow) -> Key:
    if isinstance(row, GemmRow):
        return gemm_key((row.batch, row.m, row.n, row.k), row.dtype, None, (row.a_layout, row.b_layout, "mn"))
    if isinstance(row, ConvRow):
        return row.geometry()
    sizes = row.batch, row.heads, row.kv_heads, row.queries, row.keys, row.head_size, row.head_size
    return AttentionCall(*sizes, as_dtype(row.dtype), row.causal, row.direction)
