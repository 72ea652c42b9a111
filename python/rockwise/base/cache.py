"""The disk cache: bytes under a key, shared by any number of processes with no lock.

An entry is one file that never changes. It appears in one step, and its checksum covers its key, so a reader gets
what was stored under that key or nothing. A folder that cannot be read or written only makes the cache forget.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rockwise.base.whole_files import UNFINISHED_NAME, write_whole

SIZE_LIMIT = 1 << 30
_SHARD_DIGITS = 2  # Each shard keeps to its share of the limit, so a write lists only a few hundred files.
_CHECKSUM_BYTES = 32
_SHARD_NAME = re.compile(r"[0-9a-f]*")
_FILE_NAME = re.compile(rf"[0-9a-f]{{64}}\.entry|{UNFINISHED_NAME.pattern}")


class CachedFile(NamedTuple):
    last_used: int
    size: int
    path: Path


def folder() -> Path:
    if chosen := os.environ.get("ROCKWISE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    if os.path.isabs(base := os.environ.get("XDG_CACHE_HOME", "")):
        return Path(base, "rockwise")
    home = os.path.expanduser("~")  # It stays "~" for a user who has none, and no folder can be made in os.devnull.
    return Path(
        os.devnull if home == "~" else home, "Library/Caches" if sys.platform == "darwin" else ".cache", "rockwise"
    )


def key_of(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little") + data)
    return digest.hexdigest()


def read(key: str) -> bytes | None:
    """None if the entry is missing or damaged."""
    path = _path_of(key)
    try:
        data = path.read_bytes()
    except OSError:
        return None
    checksum, body = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
    if checksum != _checksum(key, body):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return zlib.decompress(body)


def write(key: str, value: bytes) -> None:
    path, body = _path_of(key), zlib.compress(value, 1)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole({path: _checksum(key, body) + body}, durable=False)
        _evict_around(path)


def entries() -> list[CachedFile]:
    """Only files that the cache itself would name so, including those of a writer that was killed."""
    shards = [
        x for x in _listing(folder() / "kernels") if len(x.name) == _SHARD_DIGITS and _SHARD_NAME.fullmatch(x.name)
    ]
    return [entry for shard in shards for entry in _entries_in(Path(shard))]


def _path_of(key: str) -> Path:
    return folder() / "kernels" / key[:_SHARD_DIGITS] / f"{key}.entry"


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()


def _evict_around(newest: Path) -> None:
    """Removes the least recently used of its neighbours, until they fit."""
    neighbours = sorted(_entries_in(newest.parent))
    excess = sum(entry.size for entry in neighbours) - SIZE_LIMIT // 16**_SHARD_DIGITS
    for entry in neighbours:
        if excess > 0 and entry.path != newest:
            entry.path.unlink(missing_ok=True)
            excess -= entry.size


def _entries_in(shard: Path) -> Iterator[CachedFile]:
    for file in _listing(shard):
        with contextlib.suppress(OSError):  # Another process may just have removed it.
            if _FILE_NAME.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                status = file.stat()
                yield CachedFile(status.st_mtime_ns, status.st_size, Path(file))


def _listing(path: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(path))
    except OSError:
        return []
