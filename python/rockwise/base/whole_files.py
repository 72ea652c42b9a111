"""Writes files so that a failure leaves the old ones, and no reader ever sees a part of one."""

from __future__ import annotations

import errno
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

UNFINISHED_NAME = re.compile(r"\.[0-9a-f]{16}\.tmp")  # A writer that is killed leaves such a file.


def write_whole(contents: Mapping[Path, bytes], *, durable: bool = True) -> None:
    """No file is replaced until all are written. An `OSError` names the path as it was given.

    Unless `durable`, it does not wait for the disk, so a power cut may leave a damaged file.
    """
    finished: dict[Path, Path] = {}
    try:
        for path, data in contents.items():
            if _is_stream(path):
                path.write_bytes(data)
                continue
            if path.exists() and not os.access(path, os.W_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
            temporary = Path(os.path.realpath(path)).with_name(f".{os.urandom(8).hex()}.tmp")
            with temporary.open("xb") as file:
                finished[path] = temporary
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            if path.exists():
                shutil.copymode(path, temporary)
        for path, temporary in finished.items():
            temporary.replace(os.path.realpath(path))
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        for temporary in finished.values():
            temporary.unlink(missing_ok=True)


def _is_stream(path: Path) -> bool:
    """A pipe or a device cannot be replaced. Nor can the file behind a descriptor that is already open."""
    return path.exists() and (not path.is_file() or path.parent in (Path("/dev"), Path("/dev/fd")))
