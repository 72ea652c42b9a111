"""From the LLVM dialect to assembly or an object file."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from pathlib import Path

from mlir import ir
from mlir.dialects.llvm import translate_module_to_llvmir

from rockwise.base.errors import CompileError, Diagnostic, UnsupportedError
from rockwise.base.forks import ForkSafeLock, delaying_forks
from rockwise.base.signals import holding_signals
from rockwise.ir.attributes import get_attribute
from rockwise.ir.structure import body_of, children, fail, walk
from rockwise.targets.archs import Arch

MAX_LLVM_SECONDS = 120  # Of processor time. LLVM's time grows with the square of a block's length.
_TRIPLES = {"nvidia": "nvptx64-nvidia-cuda", "amd": "amdgcn-amd-amdhsa"}
_FROM_THE_DRIVER = ("vprintf", "__assertfail")
_DIALECTS = {"nvidia": ("llvm.", "nvvm."), "amd": ("llvm.", "rocdl.")}
_lock = ForkSafeLock()


def to_llvm_ir(module: ir.Module, arch: Arch) -> str:
    """Checks first, because the translation aborts the process on an op that it does not know."""
    (kernels,) = walk(module.operation, "gpu.module")
    for op in walk(kernels)[1:]:
        if not op.name.startswith(_DIALECTS[arch.vendor]):
            fail(op, f"has no lowering to {arch}")
    for op in children(body_of(kernels)):
        is_declaration = op.name == "llvm.func" and not len(op.regions[0].blocks)
        if is_declaration and (name := get_attribute(op, "sym_name")) not in _FROM_THE_DRIVER:
            if name.startswith("__ockl_printf"):
                raise UnsupportedError(f"on {arch}, a kernel that prints runs only in the simulator; remove its printf")
            fail(op, f"calls the library function {name}, but kernels link no library")
    return translate_module_to_llvmir(kernels)


def emit_assembly(llvm_ir: str, arch: Arch, *, isolated: bool) -> str:
    return _emit(llvm_ir, "assembly", arch, isolated).decode()


def emit_object(llvm_ir: str, arch: Arch, *, isolated: bool) -> bytes:
    return _emit(llvm_ir, "object", arch, isolated)


def _emit(llvm_ir: str, form: str, arch: Arch, isolated: bool) -> bytes:
    """LLVM ends its process on much that IR written by hand can hold, so such IR gets a process of its own."""
    job = form, _TRIPLES[arch.vendor], arch.name, f"+ptx{arch.ptx_version}" if arch.vendor == "nvidia" else ""
    if isolated:
        return _emit_in_new_process(llvm_ir, job, arch)
    with _lock, holding_signals():
        from rockwise.backend import emission  # Loading LLVM takes longer than all the rest of a hit in the cache.

        return emission.emit(llvm_ir, *job)


def _emit_in_new_process(llvm_ir: str, job: tuple[str, ...], arch: Arch) -> bytes:
    command = [sys.executable, "-P", str(Path(__file__).with_name("emission.py")), str(MAX_LLVM_SECONDS), *job]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with delaying_forks:  # A child that inherited the pipes would keep them open.
        done = subprocess.run(command, input=llvm_ir.encode(), env=environment, capture_output=True)
    if done.returncode == -signal.SIGXCPU:
        raise CompileError(Diagnostic(f"LLVM takes over the limit of {MAX_LLVM_SECONDS} seconds; unroll less"))
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()[:1000] or f"it ended with status {done.returncode}"
        raise CompileError(Diagnostic(f"LLVM cannot compile this kernel for {arch}: {said}"))
    return done.stdout
