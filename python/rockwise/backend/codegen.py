"""LLVM's optimiser and code generators."""

from __future__ import annotations

import functools
import threading
from typing import Any

import llvmlite.binding as llvm
from mlir import ir
from mlir.dialects.llvm import translate_module_to_llvmir

from rockwise.errors import UnsupportedError
from rockwise.ir.attributes import get_attribute
from rockwise.ir.structure import body_of, children, fail, walk
from rockwise.targets.archs import Arch

_TRIPLES = {"nvidia": "nvptx64-nvidia-cuda", "amd": "amdgcn-amd-amdhsa"}
_DIALECTS = {"nvidia": ("llvm.", "nvvm."), "amd": ("llvm.", "rocdl.")}
_lock = threading.Lock()  # llvmlite's modules share one LLVM context.


def to_llvm_ir(module: ir.Module, arch: Arch) -> str:
    """Checks first, because the translation aborts the process on an op that it does not know."""
    (kernels,) = walk(module.operation, "gpu.module")
    for op in walk(kernels)[1:]:
        if not op.name.startswith(_DIALECTS[arch.vendor]):
            fail(op, f"has no lowering to {arch}")
    for op in children(body_of(kernels)):
        is_declaration = op.name == "llvm.func" and not len(op.regions[0].blocks)
        if is_declaration and (name := get_attribute(op, "sym_name")) != "vprintf":
            if name.startswith("__ockl_printf"):
                raise UnsupportedError(f"on {arch}, a kernel that prints runs only in the simulator; remove its printf")
            fail(op, f"calls the library function {name}, but kernels link no library")
    return translate_module_to_llvmir(kernels)


def emit_assembly(llvm_ir: str, arch: Arch) -> str:
    with _lock:
        return _machine(arch).emit_assembly(_optimized(llvm_ir, arch))


def emit_object(llvm_ir: str, arch: Arch) -> bytes:
    with _lock:
        return _machine(arch).emit_object(_optimized(llvm_ir, arch))


@functools.cache
def _machine(arch: Arch) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(_TRIPLES[arch.vendor])
    if arch.vendor == "nvidia":
        return target.create_target_machine(cpu=arch.name, features=f"+ptx{arch.ptx_version}", opt=3)
    return target.create_target_machine(cpu=arch.name, opt=3, reloc="pic", codemodel="small")


def _optimized(llvm_ir: str, arch: Arch) -> Any:
    machine = _machine(arch)
    code = llvm.parse_assembly(llvm_ir)
    code.triple, code.data_layout = _TRIPLES[arch.vendor], str(machine.target_data)
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False  # Our passes decide these.
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(code, builder)
    return code
