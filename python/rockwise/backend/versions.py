"""What decides the compiled code besides the IR, for the keys of the disk cache."""

from __future__ import annotations

import contextlib
import os
import subprocess
from pathlib import Path

import llvmlite
from mlir import _mlir_libs

from rockwise.base import cache
from rockwise.base.forks import delaying_forks

_answers: dict[str, bytes] = {}
_modified: dict[Path, int] = {}


def _sources() -> str:
    """A version number would miss an edit in a checkout."""
    package, parts = Path(__file__).parents[1], list[str | bytes]()
    for parent, folders, names in os.walk(package):
        folders[:] = sorted(name for name in folders if name != "__pycache__")
        for name in sorted(names):
            if name.endswith((".py", ".pyc", ".mlir")) and not name.startswith("."):
                path = Path(parent, name)
                with contextlib.suppress(FileNotFoundError, PermissionError):  # Then it is no part of what runs.
                    _modified[path] = path.stat().st_mtime_ns
                    parts += [os.fsencode(path).removeprefix(os.fsencode(package)), path.read_bytes()]
    return cache.key_of(*parts)


def are_sources_edited() -> bool:
    """Since `COMPILER` was computed."""
    try:
        return any(os.stat(path).st_mtime_ns != time for path, time in _modified.items())
    except OSError:
        return True


def _mlir() -> str:
    """The bindings do not know their version, but their wheel does. The sizes tell apart builds that have none."""
    libraries = Path(_mlir_libs.__file__).parent
    wheels = [name for name in os.listdir(libraries.parents[1]) if "mlir" in name and name.endswith(".dist-info")]
    return repr(sorted(wheels) + sorted((x.name, x.stat().st_size) for x in os.scandir(libraries) if x.is_file()))


# On import, so that it describes the code that this process loads, and not what is edited while it runs.
COMPILER = cache.key_of(_sources(), _mlir(), llvmlite.__version__)


def version_of(*command: str) -> bytes:
    """What an outside program says of its version. It is asked again only when its file changes."""
    status = os.stat(command[0])
    key = cache.key_of("version", *command, repr((status.st_ino, status.st_size, status.st_mtime_ns)))
    if (version := _answers.get(key) or cache.read(key)) is None:
        try:
            with delaying_forks:
                version = subprocess.check_output(
                    [*command, "--version"], stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL
                )
        except (OSError, subprocess.CalledProcessError):  # Not kept, since a Ctrl-C may have ended it.
            return key.encode()
        version = version or key.encode()
        cache.write(key, version)
    _answers[key] = version
    return version
