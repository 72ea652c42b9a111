"""`compile_mlir`: a kernel from IR that was written by hand."""

from __future__ import annotations

import re

from rockwise.base.errors import ArgumentError
from rockwise.compiler.compilation import Compilation
from rockwise.ir.context import new_context
from rockwise.ir.source import parse_module, set_arch
from rockwise.linalg.functions import holds_tensor_function
from rockwise.linalg.kernel import linalg_kernel
from rockwise.runtime.kernel import Kernel
from rockwise.runtime.variant import Variant


def compile_mlir(text: str, arch: str | None = None, *, filename: str = "<string>") -> Kernel:
    """A kernel from IR of any stage down to "target", from a plain `gpu.module` with one kernel, or from a
    `func.func` of `linalg` ops on tensors.

    `arch` is needed only if the IR records none. Errors name `filename`.
    """
    if not isinstance(text, str):
        raise ArgumentError(f"compile_mlir takes IR as a string, not {type(text).__name__}")
    if re.search(r"\btensor\b", text):  # Other IR need not be parsed here, if the disk cache has it.
        module = parse_module(text, filename, new_context(), isolated=True)
        if holds_tensor_function(module.operation):
            if arch is not None:
                set_arch(module, arch)
            return linalg_kernel(module.operation)
    build = Compilation(text, arch, filename, isolated=True)
    build.ir("target")  # Faults in the IR show here, and not at the first call.
    interface = build.interface
    variant = Variant("default", interface.guards, None, lambda: build)
    return Kernel(interface.name or build.description.launches[0].entry, build.arch, interface.signature, [variant])
