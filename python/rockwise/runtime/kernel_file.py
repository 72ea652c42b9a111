"""The `.rock` file: a header with a version and a checksum, then a `SavedKernel` as compressed JSON.

docs/kernel-files.md describes the format.
"""

from __future__ import annotations

import hashlib
import json
import os
import secrets
import struct
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rockwise.dtypes import as_dtype
from rockwise.errors import ArgumentError
from rockwise.runtime import records
from rockwise.runtime.build import STAGES
from rockwise.runtime.description import Formula, Integer, Launch, LaunchDescription, Operand, Resources, TensorMap
from rockwise.runtime.formulas import names_in
from rockwise.targets.archs import Arch, find_arch

VERSION = 1
_MAGIC = b"ROCKWISE"
_HEADER = struct.Struct("<8sIQ32s")  # The magic, the version, and the body's length and SHA-256.
_MAX_JSON_BYTES = 1 << 30


@dataclass(frozen=True)
class SavedIR:
    stage: str
    text: str
    text_with_locations: str


@dataclass(frozen=True)
class SavedVariant:
    name: str
    guards: tuple[Formula, ...]
    config: Any  # An encoded record or None. Config classes belong to the kernels, so the caller decodes it.
    description: LaunchDescription
    stages: tuple[SavedIR, ...]  # The earliest that there is, and `target`.
    asm: str
    binary: bytes | None  # This and `resources` are None where there was no assembler.
    resources: Resources | None


@dataclass(frozen=True)
class SavedKernel:
    name: str
    arch: str
    signature: tuple[Operand, ...]
    variants: tuple[SavedVariant, ...]


def write(path: str | os.PathLike[str], kernel: SavedKernel) -> None:
    """Replaces the file in one step, so that no reader ever sees a part of it."""
    body = zlib.compress(json.dumps(records.encode(kernel)).encode())
    header = _HEADER.pack(_MAGIC, VERSION, len(body), hashlib.sha256(body).digest())
    target = Path(os.path.realpath(_checked_path(path)))
    if target.exists() and not target.is_file():
        raise ArgumentError(f"cannot write the kernel file {path}: it exists, and is not a regular file")
    temporary = target.with_name(f".{secrets.token_hex(8)}.rock.tmp")
    try:
        with temporary.open("xb") as file:
            try:
                file.write(header + body)
                file.flush()
                os.fsync(file.fileno())
                temporary.replace(target)
            finally:
                temporary.unlink(missing_ok=True)
    except OSError as error:
        raise ArgumentError(f"cannot write the kernel file {path}: {error.strerror}") from None


def read(path: str | os.PathLike[str]) -> SavedKernel:
    body = _read_body(_checked_path(path))
    try:
        kernel = records.decode(
            SavedKernel, json.loads(zlib.decompressobj().decompress(body, _MAX_JSON_BYTES)), "kernel"
        )
        _check_kernel(kernel)
    except (zlib.error, ValueError, RecursionError) as error:
        raise ArgumentError(f"the kernel file {path} is invalid: {error}") from None
    return kernel


def _checked_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"the path of a kernel file must be a str or a Path, not a {type(path).__name__}")
    return Path(path)


def _read_body(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            header = file.read(_HEADER.size)
            if not header or not _MAGIC.startswith(header[: len(_MAGIC)]):
                raise ArgumentError(f"{path} is not a Rockwise kernel file" + ("" if header else ": it is empty"))
            body = file.read()
    except OSError as error:
        raise ArgumentError(f"cannot read the kernel file {path}: {error.strerror}") from None
    if len(header) < _HEADER.size:
        raise ArgumentError(f"the kernel file {path} is truncated: it ends within its header")
    _, version, length, checksum = _HEADER.unpack(header)
    if version != VERSION:
        advice = "upgrade Rockwise" if version > VERSION else "save the kernel again"
        raise ArgumentError(
            f"the kernel file {path} has format version {version}, and this Rockwise reads version {VERSION}; {advice}"
        )
    if len(body) < length:
        raise ArgumentError(f"the kernel file {path} is truncated: its body has {len(body)} of {length} bytes")
    if len(body) > length or hashlib.sha256(body).digest() != checksum:
        raise ArgumentError(f"the kernel file {path} is damaged: its checksum does not match")
    return body


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise ArgumentError(complaint)


def _check_formulas(formulas: Iterable[Formula], known: set[str]) -> None:
    for formula in formulas:
        unknown = sorted(names_in(formula) - known)
        _require(not unknown, f"the formula '{formula}' uses the unknown name {' '.join(unknown)}")


def _array_names(name: str, rank: int) -> set[str]:
    return {f"{name}.address", f"{name}.span", *(f"{name}.stride{axis}" for axis in range(rank))}


def _check_kernel(kernel: SavedKernel) -> None:
    """Checks what the types cannot say, so that a bad file fails here and not in the middle of a call."""
    arch = find_arch(kernel.arch)
    _require(kernel.variants, "it has no variants")
    sizes = {size for operand in kernel.signature for size in operand.shape if size.isidentifier()}
    known = sizes | {"multiprocessors"}
    for operand in kernel.signature:
        as_dtype(operand.dtype)
        rank, axis = len(operand.shape), operand.contiguous_axis
        _require(operand.name.isidentifier(), f"{operand.name!r} is no name for an operand")
        _require(f"{operand.name}.address" not in known, f"two operands are named {operand.name}")
        _require(0 <= operand.batch_axes <= rank, f"{operand.name} has {rank} axes but {operand.batch_axes} batch axes")
        _require(axis is None or 0 <= axis < rank, f"{operand.name} has no axis {axis} to be contiguous")
        _check_formulas(operand.shape, sizes)
        known |= {operand.name} if operand.role == "scalar" else _array_names(operand.name, rank)
    for variant in kernel.variants:
        stages = {saved.stage for saved in variant.stages}
        _require("target" in stages and stages <= set(STAGES), f"variant '{variant.name}' has the stages {stages}")
        workspaces = variant.description.workspaces
        _check_formulas([*variant.guards, *(workspace.bytes for workspace in workspaces)], known)
        for launch in variant.description.launches:
            _check_launch(launch, arch, known.union(*(_array_names(workspace.name, 1) for workspace in workspaces)))


def _check_launch(launch: Launch, arch: Arch, known: set[str]) -> None:
    x, y, z = launch.block
    _require(launch.entry.isascii() and launch.entry.isprintable(), f"{launch.entry!r} is no name for an entry point")
    _require(min(x, y, z) > 0 and x * y * z <= arch.max_threads, f"{arch} has no block of {launch.block} threads")
    _require(1 <= launch.cluster <= arch.max_cluster, f"{arch} has no cluster of {launch.cluster} blocks")
    _require(0 <= launch.shared_bytes <= arch.shared_bytes, f"{arch} has no {launch.shared_bytes} shared bytes")
    _check_formulas(launch.grid, known)
    for argument in launch.arguments:
        if isinstance(argument, Integer):
            _check_formulas([argument.value], known)
            continue
        _require(f"{argument.array}.address" in known, f"an argument points to the unknown array {argument.array!r}")
        if isinstance(argument, TensorMap):
            as_dtype(argument.dtype)
            _check_formulas(argument.sizes + argument.strides, known)
            rank = len(argument.sizes)
            _require(
                arch.has_tma
                and rank <= 5
                and len(argument.box) == len(argument.strides) + 1 == rank
                and all(1 <= length <= 256 for length in argument.box),
                f"{arch} has no tensor map with sizes {argument.sizes}, strides {argument.strides}, box {argument.box}",
            )
