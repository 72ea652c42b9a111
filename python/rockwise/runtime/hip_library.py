"""Chooses the libamdhip64 that hip-python calls.

PyTorch's wheels bring their own, and hip-python would open the system's. One runtime knows nothing of another's
streams and memory, so a process must use only one.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import re
from pathlib import Path

from rockwise.base.errors import DeviceError
from rockwise.base.forks import ForkSafeLock

_MAPPED_RUNTIME = re.compile(rb" (/.*/libamdhip64[^/\s]*\.so[.\d]*)$", re.MULTILINE)
_lock = ForkSafeLock()


def bind_to_process_runtime() -> None:
    """Call this before any function of hip-python, which keeps the library that it opens for the first."""
    with _lock:
        _bind()


@functools.cache
def _bind() -> None:
    from hip import hip
    from rocm.bindings.util import paths

    loaded, bundled = _loaded_runtimes(), _pytorch_runtimes()
    # PyTorch's serves even before it is imported, since it will load that one whatever the process has.
    choices = [path for path in loaded if path in bundled] or loaded or bundled
    if not choices:
        return
    requests: list[str] = []

    def chosen_path(name: str) -> bytes:
        requests.append(name)
        return os.fsencode(choices[0])

    search, paths.get_library_path = paths.get_library_path, chosen_path  # It has no setting for one file.
    try:
        hip.hipGetDeviceCount()
    finally:
        paths.get_library_path = search
    if not requests and len(loaded) > 1:
        raise DeviceError(
            f"this process has loaded several HIP runtimes ({', '.join(loaded)}), and hip-python had opened one "
            "before Rockwise could choose; use Rockwise on the GPU before any other use of hip-python"
        )


def _loaded_runtimes() -> list[str]:
    mapped = _MAPPED_RUNTIME.findall(Path("/proc/self/maps").read_bytes())
    return list(dict.fromkeys(map(os.fsdecode, mapped)))


def _pytorch_runtimes() -> list[str]:
    package = importlib.util.find_spec("torch")
    folders = (package and package.submodule_search_locations) or []
    return [os.path.realpath(path) for folder in folders for path in sorted(Path(folder).glob("lib/libamdhip64*.so*"))]
