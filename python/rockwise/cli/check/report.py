"""The lines of the report, which is meant to be made public."""

from __future__ import annotations

import contextlib
import os
import platform
import re
from importlib import metadata

import rockwise as rw
from rockwise.backend import tools
from rockwise.base.errors import UnsupportedError
from rockwise.runtime.context import DeviceContext
from rockwise.targets.archs import KIB, Arch

_PACKAGES = ("numpy", "ml_dtypes", "llvmlite", "xtc-mlir-python-bindings")
_FOLDERS = re.compile(r"(?<![\w/])(?:/[^/\s:,'\"]+(?: [^/\s:,'\"]+)*)+/")  # The name of a folder may hold spaces.


def heading(arch: Arch, gpu: DeviceContext | None) -> str:
    packages = []
    for name in (*_PACKAGES, "hip-python" if arch.vendor == "amd" else "cuda-bindings"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            packages.append(f"{name} {metadata.version(name)}")
    try:
        packages.append(tools.binary_maker_release(arch))
    except UnsupportedError as error:
        packages.append(str(error))
    rows = {
        "Rockwise": rw.__version__,
        "Python": platform.python_version(),
        "System": anonymous(platform.platform()),
        "Uses": ", ".join(packages),
        "Card": f"{gpu.name}, {gpu.multiprocessors} multiprocessors"
        if gpu
        else "none; these cases run in the simulator",
        "Arch": f"{arch}, {arch.shared_bytes // KIB} KiB of shared memory",
        "Driver": gpu.driver if gpu else "none",
    }
    return "".join(f"{name:10}{value}\n" for name, value in rows.items())


def anonymous(text: str) -> str:
    """With the bare names of files in place of their paths, and without this machine's name."""
    if (home := os.path.expanduser("~").rstrip("/")).startswith("/"):
        text = re.sub(
            rf"{re.escape(home)}(?!\w)", "/home/~", text
        )  # As the end of a path, it would keep the user's name.
    text = _FOLDERS.sub("", text)
    for name in filter(None, (platform.node(), platform.node().partition(".")[0])):
        text = re.sub(rf"\b{re.escape(name)}\b", "HOST", text)
    return text
