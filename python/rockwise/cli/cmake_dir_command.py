"""`rockwise cmake-dir`: where `find_package(Rockwise)` finds its files."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from rockwise.cli.failures import SUCCESS


def add_parser(subparsers: Any) -> None:
    summary = "print the folder of the CMake package, for -DRockwise_DIR"
    subparsers.add_parser("cmake-dir", help=summary, description=summary).set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    print(Path(__file__).resolve().parents[1] / "cmake")
    return SUCCESS
