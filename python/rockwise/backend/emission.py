"""LLVM's optimiser and code generators.

It imports nothing of ours, so that it also starts quickly as a program, from standard input to standard output:

    emission.py SECONDS FORM TRIPLE CPU FEATURES
"""

from __future__ import annotations

import functools
import resource
import sys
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
    models = {"reloc": "pic", "codemodel": "small"} if triple.startswith("amdgcn") else {}
    return llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, features=features, opt=3, **models)


def _main(seconds: str, *job: str) -> None:
    for kind, wanted in ((resource.RLIMIT_CPU, int(seconds)), (resource.RLIMIT_CORE, 0)):
        most = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (wanted if most == resource.RLIM_INFINITY else min(wanted, most), most))
    try:
        sys.stdout.buffer.write(emit(sys.stdin.buffer.read().decode(), *job))
    except (RuntimeError, UnicodeError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main(*sys.argv[1:])
