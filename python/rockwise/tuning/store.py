"""The tuning store: a JSON file of the configs that won, which a process reads once.

Readers take no lock, since the file is replaced in one step. Writers take turns, and each adds to what it finds.
A store that holds only plain GEMMs is written as version 1, so that releases which know no other can share it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import functools
import json
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rockwise.abi.configs import GemmConfig
from rockwise.base import cache, records
from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import ArgumentError
from rockwise.base.forks import delaying_forks
from rockwise.base.whole_files import write_whole
from rockwise.kernels.gemm.config import arch_for, names_tcgen05, tiling_of
from rockwise.kernels.gemm.key import GemmKey
from rockwise.runtime.device import find_gpu, open_device
from rockwise.targets.archs import Arch, specific_archs
from rockwise.tuning.keys import KernelKey

FORMAT, VERSION = "rockwise-tuning", 2
_LISTS = {1: ["gemm"], 2: ["gemm", "kernels"]}  # Of each version.
_MAX_BYTES = 128 << 20

_named: Path | None = None
_generation = 0
_listeners: set[Callable[[], object]] = set()

_ALSO_FILED_UNDER = {"sm_86": "sm_80", "sm_87": "sm_80", "sm_121": "sm_120"}  # In stores of version 1.


@dataclass(frozen=True)
class Entry:
    """Of a plain GEMM."""

    device: str
    arch: str
    problem: GemmKey
    config: GemmConfig
    microseconds: float


@dataclass(frozen=True)
class KernelEntry:
    device: str
    arch: str
    problem: KernelKey
    config: Any  # What `Family.fields` gives for it, or None if the default stayed.
    microseconds: float


def use_tuning_store(path: str | os.PathLike[str] | None) -> None:
    """Makes this process read and write its tuning results in this file, or with None in the usual one."""
    global _named
    if path is not None and not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"the tuning store must be a path or None, not {path!r}")
    chosen = None if path is None else Path(os.path.abspath(os.path.expanduser(path)))
    if chosen is not None:
        read(chosen)
    _named = chosen
    _announce_change()


def location() -> Path:
    return _named or cache.folder() / "tuning.json"


def generation() -> int:
    """It changes whenever a look-up may answer differently."""
    return _generation


def on_change(listener: Callable[[], object]) -> None:
    """For whoever keeps plans that came from the store, so that a warm call need not ask again."""
    _listeners.add(listener)


def tuned_config(problem: GemmKey, arch: Arch, device: str | None, specific: Arch | None = None) -> GemmConfig | None:
    """The config that won on the GPU of this name.

    A kernel that is built for no GPU in particular passes None. It gets the config of this machine's first GPU, or
    where that has another arch, the newest of any. A config for tcgen05 serves only a GPU with a `specific` arch.
    """
    usable = _usable(location()).gemms
    entries = usable.get((problem, arch.name), [])
    if device is not None and arch.name in _ALSO_FILED_UNDER:
        entries = usable.get((problem, _ALSO_FILED_UNDER[arch.name]), []) + entries
    if entries and device is None and (place := find_gpu()) is not None and open_device(place).can_run(arch):
        device = open_device(place).name
    entry = next((entry for entry in reversed(entries) if device in (None, entry.device)), None)
    if entry is None or (specific is None and specific_archs(arch.name) and names_tcgen05(entry.config)):
        return None
    try:
        tiling_of(entry.config, arch_for(entry.config, arch, specific), as_dtype(problem.dtype), problem.precision)
    except ArgumentError as error:
        warnings.warn(f"{location()} has a config for {problem} that is ignored: {error}", stacklevel=2)
        return None
    return entry.config


def kernel_entries(family: str, arch: Arch, device: str) -> dict[KernelKey, KernelEntry]:
    return _usable(location()).kernels.get((family, arch.name, device), {})


def read(path: Path) -> list[Entry | KernelEntry]:
    """A file that is not there has no entries."""
    try:
        with path.open("rb") as file:
            text = file.read(_MAX_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise ArgumentError(f"cannot read the tuning store {path}: {error.strerror}") from None
    if len(text) > _MAX_BYTES:
        raise ArgumentError(f"the tuning store {path} is over the limit of {_MAX_BYTES >> 20} MiB")
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _damaged(path, f"it is not JSON ({error})") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise _damaged(path, f"its format is not '{FORMAT}'")
    if type(version := data.get("version")) is int and version > VERSION:
        raise ArgumentError(
            f"the tuning store {path} has version {version}, and this Rockwise reads only up to {VERSION}; "
            "upgrade Rockwise, or name another store"
        )
    lists = _LISTS[VERSION if version == VERSION else 1]
    is_whole = data.keys() == {"format", "version", *lists} and all(isinstance(data[name], list) for name in lists)
    if version not in (1, VERSION) or not is_whole:
        raise _damaged(path, f"it must hold a format, a version and {' and '.join(f'the list {x!r}' for x in lists)}")
    try:
        return [_decoded(item, name, number) for name in lists for number, item in enumerate(data[name])]
    except ArgumentError as error:
        raise _damaged(path, str(error)) from None


def check_writable() -> None:
    """Raises now what `add` would raise after minutes of timing."""
    with _locked() as path, tempfile.TemporaryFile(dir=path.parent) as trial:
        trial.write(_encoded(read(path)))  # A new store stands beside the old one for a moment.


def add(entry: Entry | KernelEntry) -> None:
    """Replaces the entry for the same problem and device, if there is one."""
    with _locked() as path:
        kept = [x for x in read(path) if (x.device, x.arch, x.problem) != (entry.device, entry.arch, entry.problem)]
        write_whole({path: _encoded([*kept, entry])})
    _announce_change()


@contextlib.contextmanager
def _locked() -> Iterator[Path]:
    path = Path(os.path.realpath(location()))  # Replacing a link would leave its target behind.
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with delaying_forks, path.with_name(f"{path.name}.lock").open("a") as lock:  # A child would keep it locked.
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield path
    except OSError as error:
        raise ArgumentError(f"cannot write the tuning store {path}: {error.strerror}") from None


class _Index(NamedTuple):
    gemms: dict[tuple[GemmKey, str], list[Entry]]  # By problem and arch.
    kernels: dict[tuple[str, str, str], dict[KernelKey, KernelEntry]]  # By family, arch and device.


@functools.cache
def _usable(path: Path) -> _Index:
    """A bad store costs a program only its tuning."""
    found = _Index({}, {})
    try:
        for entry in read(path):
            if isinstance(entry, Entry):
                found.gemms.setdefault((entry.problem, entry.arch), []).append(entry)
            else:
                found.kernels.setdefault((entry.problem.family, entry.arch, entry.device), {})[entry.problem] = entry
    except ArgumentError as error:
        warnings.warn(f"{error}. Until then, kernels use their default configs", stacklevel=2)
    return found


def _announce_change() -> None:
    global _generation
    _generation += 1
    _usable.cache_clear()
    for listener in list(_listeners):
        listener()


def _encoded(entries: list[Entry | KernelEntry]) -> bytes:
    gemms, kernels = ([dataclasses.asdict(x) for x in entries if isinstance(x, kind)] for kind in (Entry, KernelEntry))
    data = {"format": FORMAT, "version": 1, "gemm": gemms} | (
        {"version": VERSION, "kernels": kernels} if kernels else {}
    )
    return json.dumps(data, indent=1).encode() + b"\n"


def _decoded(item: Any, list_name: str, number: int) -> Entry | KernelEntry:
    """The file is for people too, so it leaves out the names of the records, and a time may be a whole number."""
    name, kind = f"{list_name}[{number}]", Entry if list_name == "gemm" else KernelEntry
    names = {"problem": "GemmKey", "config": "GemmConfig"} if kind is Entry else {"problem": "KernelKey"}
    if not isinstance(item, dict) or not all(isinstance(item.get(part), dict) for part in names):
        raise ArgumentError(f"{name} lacks its problem or its config")
    parts = {part: {**item[part], "record": record} for part, record in names.items()}
    time = {"microseconds": float(item["microseconds"])} if type(item.get("microseconds")) is int else {}
    return records.decode(kind, {**item, **parts, **time, "record": kind.__name__}, name)


def _damaged(path: Path, reason: str) -> ArgumentError:
    return ArgumentError(f"the tuning store {path} is damaged: {reason}; mend it or remove it")
