"""The two outside programs that make binaries: NVIDIA's assembler and LLVM's linker."""

from __future__ import annotations

import functools
import importlib.util
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from rockwise.errors import CompileError, Diagnostic, UnsupportedError
from rockwise.targets.archs import Arch


@dataclass(frozen=True)
class Usage:
    """The most that any kernel of a binary needs."""

    registers: int
    spill_bytes: int
    static_shared_bytes: int


def assemble_ptx(ptx: str, arch: Arch) -> tuple[bytes, str]:
    """The cubin, and the report of `ptxas -v`."""
    return _run([_ptxas(), "-v", "-arch", arch.name], "kernel.ptx", ptx.encode())


def link_code_object(relocatable: bytes) -> bytes:
    return _run([*_linker(), "-shared"], "kernel.o", relocatable)[0]


def binary_maker(arch: Arch) -> list[str]:
    """The command of the program that this arch needs."""
    return [_ptxas()] if arch.vendor == "nvidia" else _linker()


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


def _run(command: list[str], input_name: str, data: bytes) -> tuple[bytes, str]:
    with tempfile.TemporaryDirectory(prefix="rockwise-") as folder:
        Path(folder, input_name).write_bytes(data)
        done = subprocess.run([*command, input_name, "-o", "binary"], cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise CompileError(Diagnostic(f"{Path(command[0]).name} failed:\n{done.stderr.strip()}"))
        return Path(folder, "binary").read_bytes(), done.stdout + done.stderr


@functools.cache
def _ptxas() -> str:
    found = shutil.which("ptxas")
    if found is None and importlib.util.find_spec("cuda") is not None:
        from cuda.pathfinder import find_nvidia_binary_utility

        found = find_nvidia_binary_utility("ptxas")
    if found is None:
        raise UnsupportedError("a cubin needs ptxas: put it on the path, or `pip install nvidia-cuda-nvcc`")
    return found


@functools.cache
def _linker() -> list[str]:
    if found := shutil.which("ld.lld") or shutil.which("ld.lld", path="/opt/rocm/llvm/bin"):
        return [found]
    if (package := importlib.util.find_spec("ziglang")) is None or package.origin is None:
        raise UnsupportedError("an hsaco needs ld.lld: put it on the path, or `pip install 'rockwise[amd]'`")
    return [str(Path(package.origin).with_name("zig")), "ld.lld"]
