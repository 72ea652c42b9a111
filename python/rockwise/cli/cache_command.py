"""`rockwise cache`: where compiled kernels are kept, and a way to remove them."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any

from rockwise.base import cache
from rockwise.cli.failures import SUCCESS

_MIB = 1 << 20


def add_parser(subparsers: Any) -> None:
    summary = "show the folder and the size of the disk cache, or clear it"
    parser = subparsers.add_parser("cache", help=summary, description=summary)
    parser.set_defaults(run=run)
    parser.add_argument("action", nargs="?", choices=["clear"], help="remove the entries, and no other file")


def run(options: argparse.Namespace) -> int:
    entries = cache.entries()
    if options.action == "clear":
        for entry in entries:
            entry.path.unlink(missing_ok=True)
        print(f"removed {len(entries)} entries ({_size(entries)}) from {cache.folder()}")
    else:
        print(f"folder: {cache.folder()}\nentries: {len(entries)}")
        print(f"size: {_size(entries)}\nlimit: {cache.SIZE_LIMIT // _MIB} MiB")
    return SUCCESS


def _size(entries: Sequence[cache.CachedFile]) -> str:
    return f"{sum(entry.size for entry in entries) / _MIB:.2f} MiB"
