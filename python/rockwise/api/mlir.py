"""`compile_mlir`: a kernel from IR that was written by hand."""

from __future__ import annotations

from rockwise.base.errors import ArgumentError
from rockwise.compiler.compilation import Compilation
from rockwise.runtime.kernel import Kernel
from rockwise.runtime.variant import Variant


def compile_mlir(text: str, arch: str | None = None, *, filename: str = "<string>") -> Kernel:
    """A kernel from IR of any stage down to "target", or from a plain `gpu.module` with one kernel.

    `arch` is needed only if the IR records none. Errors name `filename`.
    """
    if not isinstance(text, str):
        raise ArgumentError(f"compile_mlir takes IR as a string, not {type(text).__name__}")
    build = Compilation(text, arch, filename, isolated=True)
    build.ir("target")  # Faults in the IR show here, and not at the first call.
    interface = build.interface
    variant = Variant("default", interface.guards, None, lambda: build)
    return Kernel(interface.name or build.description.launches[0].entry, build.arch, interface.signature, [variant])
