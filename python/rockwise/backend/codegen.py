"""From the LLVM dialect to assembly or an object file."""

from __future__ import annotations

import functools
import resource
import signal

from mlir import ir
from mlir.dialects.llvm import translate_module_to_llvmir

from rockwise.base import workers
from rockwise.base.errors import CompileError, Diagnostic, UnsupportedError
from rockwise.base.forks import ForkSafeLock
from rockwise.base.signals import holding_signals
from rockwise.ir.attributes import get_attribute
from rockwise.ir.structure import body_of, children, fail, walk
from rockwise.targets.archs import Arch

MAX_LLVM_SECONDS = 120  # Of processor time. LLVM's time grows with the square of a block's length.
_TRIPLES = {"nvidia": "nvptx64-nvidia-cuda", "amd": "amdgcn-amd-amdhsa"}
_AMD_FEATURES = "-real-true16"  # With registers of 16 bits, LLVM 22 aborts on some copies between them, for gfx11.
_BLOCK_SCALE_PTX = 88  # Only the kernels that need it ask for it, so that the others load with an older driver.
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


def _ptx_version(llvm_ir: str, arch: Arch) -> int:
    return max(arch.ptx_version, _BLOCK_SCALE_PTX if ".block_scale" in llvm_ir else 0)


def _emit(llvm_ir: str, form: str, arch: Arch, isolated: bool) -> bytes:
    """LLVM ends its process on much that IR written by hand can hold, so such IR goes to a worker."""
    features = f"+ptx{_ptx_version(llvm_ir, arch)}" if arch.vendor == "nvidia" else _AMD_FEATURES
    with _lock, holding_signals():
        from rockwise.backend import emission  # Loading LLVM takes longer than all the rest of a hit in the cache.

        job = functools.partial(emission.emit, llvm_ir, form, _TRIPLES[arch.vendor], arch.name, features)
        if not isolated:
            return job()
    with workers.needed_because("LLVM has to compile this IR"):
        result = workers.run_one(job, [emission.__name__], {resource.RLIMIT_CPU: MAX_LLVM_SECONDS})
    if not isinstance(result, workers.Failure):
        return result
    if result.status == -signal.SIGXCPU:
        raise CompileError(Diagnostic(f"LLVM takes over the limit of {MAX_LLVM_SECONDS} seconds; unroll less"))
    said = result.said.strip()[:1000] or f"it ended with status {result.status}"
    raise CompileError(Diagnostic(f"LLVM cannot compile this kernel for {arch}: {said}"))
