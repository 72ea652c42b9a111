"""The two outside programs that make binaries: NVIDIA's assembler and LLVM's linker."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rockwise.backend import versions
from rockwise.base.errors import CompileError, Diagnostic, UnsupportedError
from rockwise.base.forks import delaying_forks
from rockwise.targets.archs import Arch

_OLDEST_LLD = (19, 0)  # The first that links code objects of version 6.
_RELEASE = re.compile(rb"(?:release|LLD) (\d+)\.(\d+)")


@dataclass(frozen=True)
class Usage:
    """The most that any kernel of a binary needs."""

    registers: int
    spill_bytes: int
    static_shared_bytes: int


def assemble_ptx(ptx: str, arch: Arch) -> tuple[bytes, str]:
    """The cubin, and the report of `ptxas -v`."""
    # For the input "-", ptxas would write a temporary file.
    return _run(arch, ["-v", "-arch", arch.name, "/dev/stdin", "-o", "/dev/stdout"], ptx.encode())


def link_code_object(relocatable: bytes, arch: Arch) -> bytes:
    return _run(arch, ["-shared", "/dev/stdin", "-o", "-"], relocatable)[0]


def binary_maker(arch: Arch) -> list[str]:
    """The command of the first program that is new enough for this arch, or else of the first that there is."""
    others = []
    for command in _assemblers() if arch.vendor == "nvidia" else _linkers():
        if (_release_of(command) or (0, 0)) >= _oldest_release(arch):
            return command
        others.append(command)
    if not others:
        raise UnsupportedError(_requirement(arch))
    return others[0]


def binary_maker_release(arch: Arch) -> str:
    """Such as "ptxas 13.0"."""
    release = _release_of(binary_maker(arch))
    number = "of an unknown release" if release is None else "{}.{}".format(*release)
    return f"{'ptxas' if arch.vendor == 'nvidia' else 'ld.lld'} {number}"


def usage_in_report(report: str) -> Usage:
    # The stack frame holds spills, and any buffer that is indexed at run time.
    return Usage(
        *(_most(x, report) for x in (r"Used (\d+) registers", r"(\d+) bytes stack frame", r"(\d+) bytes smem"))
    )


def usage_in_amdgcn(assembly: str) -> Usage:
    fields = ("vgpr_count", "private_segment_fixed_size", "group_segment_fixed_size")
    return Usage(*(_most(rf"\.{field}:\s+(\d+)", assembly) for field in fields))


def _most(pattern: str, text: str) -> int:
    return max(map(int, re.findall(pattern, text)), default=0)


def _run(arch: Arch, arguments: list[str], data: bytes) -> tuple[bytes, str]:
    """Through pipes, so that a kernel compiles even when no disk has room."""
    command = binary_maker(arch)
    try:
        with delaying_forks:  # A child that inherited the pipes would keep them open.
            done = subprocess.run([*command, *arguments], input=data, capture_output=True)
    except OSError as error:
        raise UnsupportedError(f"cannot start {command[0]}: {error.strerror}") from None
    said = done.stderr.decode(errors="replace")
    if not done.returncode:
        return done.stdout, said
    if (release := _release_of(command)) and release < _oldest_release(arch):
        raise UnsupportedError(f"{command[0]} is of release {release[0]}.{release[1]}, but {_requirement(arch)}")
    ending = signal.strsignal(-done.returncode) if done.returncode < 0 else f"status {done.returncode}"
    raise CompileError(Diagnostic(f"{' '.join(command)} failed ({ending}):\n{said.strip()}"))


def _oldest_release(arch: Arch) -> tuple[int, int]:
    return arch.oldest_cuda if arch.vendor == "nvidia" else _OLDEST_LLD


def _requirement(arch: Arch) -> str:
    program, package = ("ptxas", "nvidia-cuda-nvcc") if arch.vendor == "nvidia" else ("ld.lld", "ziglang")
    major, minor = _oldest_release(arch)
    return (
        f"a binary for {arch} needs {program} {major}.{minor} or later: put it on the path, or `pip install {package}`"
    )


def _release_of(command: list[str]) -> tuple[int, int] | None:
    found = _RELEASE.search(versions.version_of(*command))
    return None if found is None else (int(found[1]), int(found[2]))


def _assemblers() -> Iterator[list[str]]:
    wheels = [x for folder in _package_folders("nvidia") for x in sorted(Path(folder).glob("*/bin"))]
    toolkits = [Path(os.environ[name], "bin") for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    return _programs("ptxas", [*os.get_exec_path(), *wheels, *toolkits])


def _linkers() -> Iterator[list[str]]:
    yield from _programs("ld.lld", [*os.get_exec_path(), "/opt/rocm/llvm/bin"])
    yield from ([*command, "ld.lld"] for command in _programs("zig", [*_package_folders("ziglang")]))


def _programs(name: str, folders: list[str | Path]) -> Iterator[list[str]]:
    return ([os.path.abspath(found)] for folder in folders if (found := shutil.which(name, path=folder)))


def _package_folders(name: str) -> list[str]:
    package = importlib.util.find_spec(name)
    return list((package and package.submodule_search_locations) or [])
