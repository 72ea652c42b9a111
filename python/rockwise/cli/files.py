"""The input and output of commands, where `-` stands for the standard streams."""

from __future__ import annotations

import codecs
import contextlib
import io
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from rockwise.base.errors import ArgumentError
from rockwise.base.whole_files import write_whole
from rockwise.runtime.kernel_file import MAGIC

_MAX_SOURCE_BYTES = 128 << 20  # The longest IR text fits, at four bytes for each character.


def is_kernel_file(path: str) -> bool:
    """By its name too, so that a damaged one is reported as that, and not as bad IR."""
    if path != "-" and os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if file.read(len(MAGIC)) == MAGIC:
                return True
    return path.lower().endswith(".rock")


def read_source(path: str) -> str:
    """The text of a source file, with no byte order mark and with plain line ends."""
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            data = file.read(_MAX_SOURCE_BYTES + 1)
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > _MAX_SOURCE_BYTES:
        raise ArgumentError(f"{path} is over the limit of {_MAX_SOURCE_BYTES >> 20} MiB for a file of IR")
    if data.startswith(b"ML\xefR"):
        raise ArgumentError(f"{path} is MLIR bytecode; pass the IR as text")
    # PowerShell's `>` writes UTF-16.
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise ArgumentError(
            f"{path} is not UTF-8 text: line {line} has the byte {error.object[error.start]:#04x}"
        ) from None


def write_output(path: str, content: str | bytes) -> None:
    if path != "-":
        write_files({Path(path): content})
    elif isinstance(content, str):
        sys.stdout.write(content)
    elif sys.stdout.isatty():
        raise ArgumentError("the output is binary; name a file with -o, or redirect it")
    else:
        sys.stdout.buffer.write(content)


def write_files(contents: Mapping[Path, str | bytes]) -> None:
    try:
        write_whole({path: x.encode() if isinstance(x, str) else x for path, x in contents.items()})
    except OSError as error:
        raise ArgumentError(f"cannot write {error.filename}: {error.strerror}") from None
