"""Reads suites: CSV files with one problem in each row, as people type them and as spreadsheets save them."""

from __future__ import annotations

import codecs
import contextlib
import csv
import fnmatch
import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import ArgumentError

_BUILT_IN = Path(__file__).with_name("suites")
_LABELS = ("name", "class")  # Columns that every kind of suite may have.
_MAX_BYTES = 64 << 20
_DELIMITERS = ",;\t|"


class Labelled(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def group(self) -> str:
        """The column `class`. Each has its own mean."""


_Selected = TypeVar("_Selected", bound=Labelled)


@dataclass(frozen=True)
class Column:
    read: Callable[[str], Any]  # Raises `ValueError` with the end of the sentence "m is '...', which ...".
    default: str | None = None  # For files without this column.


@dataclass(frozen=True)
class SuiteFormat:
    name: str  # Also that of its built-in suite.
    columns: Mapping[str, Column]
    problem: Callable[..., Any]  # Takes `name`, `group` and the columns.

    @property
    def required(self) -> list[str]:
        return [name for name, column in self.columns.items() if column.default is None]


_Format = TypeVar("_Format", bound=SuiteFormat)


def positive_integer(text: str) -> int:
    """Reads a size, also with the digit groups or the zero decimals that a spreadsheet may add.

    >>> [positive_integer(x) for x in ("4096", "4,096", "4 096", "4096.0", "4.096,00")]
    [4096, 4096, 4096, 4096, 4096]
    """
    if re.fullmatch(r"\d{1,3}[.,]000", text):
        raise ValueError(f"may mean {text[:-4]} or {text[:-4]}000; write it with digits only")
    number = re.fullmatch(r"\+?(\d+|[1-9]\d{0,2}([., _'\u2019])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,]0+)?", text)
    if number is None or (value := int(re.sub(r"\D", "", number[1]))) < 1:
        raise ValueError("is not a whole number above 0, written out in digits")
    return value


def whole_number(text: str) -> int:
    if re.fullmatch(r"\+?0+(?:[.,]0+)?", text):
        return 0
    if not re.match(r"\+?\d", text):
        raise ValueError("is not a whole number of 0 or more")
    return positive_integer(text)


def boolean(text: str) -> bool:
    """A spreadsheet may add zero decimals.

    >>> [boolean(x) for x in ("TRUE", "0", "1.0")]
    [True, False, True]
    """
    return one_of("true", "false", "1", "0")(re.sub("[.,]0{1,2}$", "", text)) in ("true", "1")


def one_of(*choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"is none of {' '.join(choices)}")
        return text.lower()

    return read


def dtype_among(*names: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        with contextlib.suppress(ArgumentError):
            text = as_dtype(text).name
        return one_of(*names)(text)

    return read


def sizes(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*( ?[xX\u00d7] ?[1-9]\d*)*", text):
        raise ValueError("is not sizes above 0 joined by x, as in 128x4096")
    return tuple(map(int, re.findall(r"\d+", text)))


def read_suite(path: str | Path, kinds: Sequence[_Format]) -> tuple[_Format, list[Any]]:
    """The kind that the header shows, and the problems. The name of a kind stands for its built-in suite."""
    if path in [kind.name for kind in kinds]:
        path = _BUILT_IN / f"{path}.csv"
    text = read_text(Path(path))
    tables = [list(_rows(text, delimiter, path)) for delimiter in _DELIMITERS]
    headers = [_Header(kind, rows, index) for kind in kinds for rows in tables for index in range(len(rows))]
    if not headers:
        raise ArgumentError(f"the suite {path} is empty")
    header = max(headers, key=lambda header: len(header.kind.required) - len(header.missing))
    if len(header.missing) == len(header.kind.required):
        raise ArgumentError(f"{path} has no header line that names the columns {', '.join(header.missing)}")
    try:
        return header.kind, _problems(header)
    except ArgumentError as error:
        raise ArgumentError(f"{path}:{error}") from None


def listed_patterns(arguments: Sequence[str]) -> list[str]:
    """Those of `--only`, which commas may also separate."""
    return [pattern for argument in arguments for pattern in argument.split(",") if pattern]


def select(problems: Sequence[_Selected], patterns: Sequence[str]) -> list[_Selected]:
    """The problems whose name or class fits one of the patterns, in the suite's order."""

    def fits(problem: Labelled, pattern: str) -> bool:
        labels, pattern = (problem.name.lower(), problem.group), pattern.strip().lower()
        return pattern in labels or bool(fnmatch.filter(labels, pattern))

    for pattern in patterns:
        if not any(fits(problem, pattern) for problem in problems):
            names = " ".join(problem.name for problem in problems)
            raise ArgumentError(f"no row or class of the suite is named '{pattern}'; the rows are {names}")
    return [problem for problem in problems if any(fits(problem, pattern) for pattern in patterns)]


class _Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def as_names(self) -> list[str]:
        return [re.sub(r"[\s_-]+", "_", cell.lower().lstrip("# ")) for cell in self.cells]


class _Header(NamedTuple):
    """A guess at the header: the lines above it would be a title."""

    kind: Any  # A `SuiteFormat`.
    rows: list[_Row]
    position: int

    @property
    def missing(self) -> list[str]:
        names = self.rows[self.position].as_names
        return [name for name in self.kind.required if name not in names]


def read_text(path: Path) -> str:
    """Whichever line ends the file has, those of the text are plain."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ArgumentError(f"cannot read the suite {path}: {error.strerror}") from None
    if len(data) > _MAX_BYTES:
        raise ArgumentError(f"{path} is over the limit of {_MAX_BYTES >> 20} MiB for a suite")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ArgumentError(f"{path} is a workbook; save it as CSV")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    else:
        try:
            text = data.decode()
        except UnicodeDecodeError:  # Excel's default. Only names can be affected.
            text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise ArgumentError(f"{path} is not UTF-8 text; save it as CSV in UTF-8")
    return re.sub("[\ufeff\u200b\x1a]", "", io.StringIO(text, newline=None).read())  # Marks that nobody sees.


def _rows(text: str, delimiter: str, path: str | Path) -> Iterator[_Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield _Row(reader.line_num, [" ".join(cell.split()) for cell in cells])
    except csv.Error as error:
        raise ArgumentError(f"{path}:{reader.line_num}: {error}") from None


def _problems(header: _Header) -> list[Any]:
    title, *rows = header.rows[header.position :]
    names = title.as_names
    _check_header(header, title.line, names)
    problems: dict[str, Any] = {}
    for row in rows:
        if row.as_names == names or re.match(r"#(?!\d)", row.cells[0]):  # "#1" is a name, not a comment.
            continue
        if any(names[len(row.cells) :]) or any(row.cells[len(names) :]):
            raise ArgumentError(f"{row.line}: the row has {len(row.cells)} cells, but the header has {len(names)}")
        cells = dict(zip(names, row.cells, strict=False))
        values = {name: _read_cell(name, column, cells, row.line) for name, column in header.kind.columns.items()}
        name = cells.get("name") or f"row-{len(problems) + 1}"
        if name in problems:
            raise ArgumentError(f"{row.line}: an earlier row is also named '{name}'")
        try:
            problems[name] = header.kind.problem(name=name, group=cells.get("class", "").lower(), **values)
        except ArgumentError as error:
            raise ArgumentError(f"{row.line}: {error}") from None
    if not problems:
        raise ArgumentError(f"{title.line}: no row follows the header")
    return list(problems.values())


def _check_header(header: _Header, line: int, names: list[str]) -> None:
    known = [*_LABELS, *header.kind.columns]
    if header.missing:
        raise ArgumentError(f"{line}: the header lacks the column '{header.missing[0]}'")
    if repeated := [name for name in known if names.count(name) > 1]:
        raise ArgumentError(f"{line}: the header has the column '{repeated[0]}' twice")
    # Columns of notes are welcome, unless one might be a misspelling whose values a default would replace.
    unknown = [name for name in names if name and name not in known]
    defaulted = [name for name in header.kind.columns if name not in names]
    if unknown and defaulted:
        raise ArgumentError(
            f"{line}: the header has the unknown column '{unknown[0]}' and lacks {', '.join(defaulted)}; "
            "correct the name, or add the columns"
        )


def _read_cell(name: str, column: Column, cells: Mapping[str, str], line: int) -> Any:
    text = cells.get(name, column.default)
    if not text:
        raise ArgumentError(f"{line}: {name} is empty")
    try:
        return column.read(text)
    except ValueError as error:
        raise ArgumentError(f"{line}: {name} is '{text}', which {error}") from None
