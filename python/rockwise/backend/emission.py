"""LLVM's optimiser and code generators."""

from __future__ import annotations

import functools
from typing import Any

import llvmlite.binding as llvm


def emit(llvm_ir: str, form: str, triple: str, cpu: str, features: str) -> bytes:
    """The form is "assembly" or "object". One thread at a time: llvmlite's modules share one LLVM context."""
    machine = _machine(triple, cpu, features)
    code = llvm.parse_assembly(llvm_ir)
    code.triple, code.data_layout = triple, str(machine.target_data)
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False  # Our passes decide these.
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(code, builder)
    return machine.emit_object(code) if form == "object" else machine.emit_assembly(code).encode()


@functools.cache
def _machine(triple: str, cpu: str, features: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # From sm_100 on, arithmetic on pairs of f32 needs neighbouring registers. ptxas then spills where it has room.
    llvm.set_option("rockwise", "-nvptx-no-f32x2")
    models = {"reloc": "pic", "codemodel": "small"} if triple.startswith("amdgcn") else {}
    return llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, features=features, opt=3, **models)
