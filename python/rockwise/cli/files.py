"""The input and output of commands, where `-` stands for the standard streams."""

from __future__ import annotations

import codecs
import sys
from pathlib import Path

from rockwise.errors import ArgumentError


def read_source(path: str) -> str:
    """The text of a source file, with no byte order mark and with plain line ends."""
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    if data.startswith(b"ML\xefR"):
        raise ArgumentError(f"{path} is MLIR bytecode; pass the IR as text")
    # PowerShell's `>` writes UTF-16.
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ArgumentError(f"{path} is not UTF-8 text: line {line} has the byte {data[error.start]:#04x}") from None


def write_output(path: str, content: str | bytes) -> None:
    if path != "-":
        try:
            Path(path).write_bytes(content.encode() if isinstance(content, str) else content)
        except OSError as error:
            raise ArgumentError(f"cannot write {path}: {error.strerror}") from None
    elif isinstance(content, str):
        sys.stdout.write(content)
    elif sys.stdout.isatty():
        raise ArgumentError("the output is binary; name a file with -o, or redirect it")
    else:
        sys.stdout.buffer.write(content)
