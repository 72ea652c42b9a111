"""The `.rock` file: a header with a version and a checksum, then a `SavedKernel` as compressed JSON.

docs/kernel-files.md describes the format.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import stat
import struct
import zlib
from pathlib import Path

from rockwise.abi.saved_kernel import SavedKernel, check_kernel
from rockwise.base import records
from rockwise.base.errors import ArgumentError
from rockwise.base.whole_files import write_whole

MAGIC = b"ROCKWISE"
_VERSION = 2  # The latest.
_HEADER = struct.Struct("<8sIQ32s")  # The magic, the version, and the body's length and SHA-256.
_MAX_BYTES = 128 << 20  # Of the body, both before and after it is decompressed.
_MAX_VALUES, _MAX_DEPTH = 200_000, 32
_DEPTH_CHANGES = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}


def write(path: str | os.PathLike[str], kernel: SavedKernel) -> None:
    """Replaces the file in one step, and never with one that `read` would refuse."""
    target, text = _checked_path(path), json.dumps(records.encode(kernel)).encode()
    try:
        _decode(text)
        if target.exists() and not target.is_file():
            raise ArgumentError("it exists, and is not a regular file")
        body = zlib.compress(text)
        write_whole(
            {target: _HEADER.pack(MAGIC, _version_for(kernel), len(body), hashlib.sha256(body).digest()) + body}
        )
    except (ArgumentError, OSError) as error:
        raise ArgumentError(f"cannot write the kernel file {path}: {getattr(error, 'strerror', error)}") from None


def _version_for(kernel: SavedKernel) -> int:
    """The earliest that can hold it."""
    launches = [launch for variant in kernel.variants for launch in variant.description.launches]
    arguments = [argument for launch in launches for argument in launch.arguments]
    return 2 if any(getattr(x, "offset", "0") != "0" or getattr(x, "traversals", ()) for x in arguments) else 1


def read(path: str | os.PathLike[str]) -> SavedKernel:
    body, stream = _read_body(_checked_path(path)), zlib.decompressobj()
    try:
        text = stream.decompress(body, _MAX_BYTES + 1)
        if len(text) <= _MAX_BYTES and (not stream.eof or stream.unused_data):
            raise ArgumentError("its body is not one whole zlib stream")
        return _decode(text)
    except (zlib.error, ValueError) as error:
        raise ArgumentError(f"the kernel file {path} is invalid: {error}") from None


def _decode(text: bytes) -> SavedKernel:
    _check_limits(text)
    kernel = records.decode(SavedKernel, json.loads(text.decode()), "kernel")
    check_kernel(kernel)
    return kernel


def _check_limits(text: bytes) -> None:
    """Before parsing, which takes 20 bytes of memory for a byte of `[],` and a stack frame for each level."""
    if len(text) > _MAX_BYTES:
        raise ArgumentError(f"its JSON is over the limit of {_MAX_BYTES >> 20} MiB")
    most_quotes = 4 * _MAX_VALUES  # A key and a string for each.
    pieces = text.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', most_quotes)
    outside_strings = b"".join(pieces[::2])
    if len(pieces) > most_quotes or sum(map(outside_strings.count, b",[]{}")) > _MAX_VALUES:
        raise ArgumentError(f"its JSON is over the limit of {_MAX_VALUES} commas and brackets")
    brackets = outside_strings.translate(None, bytes(set(range(256)) - _DEPTH_CHANGES.keys()))
    if max(itertools.accumulate(_DEPTH_CHANGES[x] for x in brackets), default=0) > _MAX_DEPTH:
        raise ArgumentError(f"its JSON is nested deeper than the limit of {_MAX_DEPTH}")


def _checked_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not isinstance(name := os.fspath(path), str):
        raise ArgumentError(f"the path of a kernel file must be a str or a Path, not a {type(path).__name__}")
    if "\0" in name:
        raise ArgumentError(f"the path {name!r} has a null character")
    return Path(name)


def _read_body(path: Path) -> bytes:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe would wait for ever.
            raise ArgumentError(f"cannot read the kernel file {path}: it is not a regular file")
        with path.open("rb") as file:
            header = file.read(_HEADER.size)
            if not header or not MAGIC.startswith(header[: len(MAGIC)]):
                raise ArgumentError(f"{path} is not a Rockwise kernel file" + ("" if header else ": it is empty"))
            body = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ArgumentError(f"cannot read the kernel file {path}: {error.strerror}") from None
    if len(header) < _HEADER.size:
        raise ArgumentError(f"the kernel file {path} is truncated: it ends within its header")
    _, version, length, checksum = _HEADER.unpack(header)
    if not 1 <= version <= _VERSION:
        advice = "upgrade Rockwise" if version > _VERSION else "save the kernel again"
        raise ArgumentError(
            f"the kernel file {path} has format version {version}, and this Rockwise reads 1 to {_VERSION}; {advice}"
        )
    if len(body) > _MAX_BYTES:
        raise ArgumentError(f"the kernel file {path} is over the limit of {_MAX_BYTES >> 20} MiB")
    if len(body) < length:
        raise ArgumentError(f"the kernel file {path} is truncated: its body has {len(body)} of {length} bytes")
    if len(body) > length or hashlib.sha256(body).digest() != checksum:
        raise ArgumentError(f"the kernel file {path} is damaged: its checksum does not match")
    return body
