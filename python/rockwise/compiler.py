"""From IR text to a kernel."""

from __future__ import annotations

import functools
from typing import Any

from mlir import ir

from rockwise.backend import codegen, tools
from rockwise.errors import ArgumentError
from rockwise.ir.attributes import get_attribute
from rockwise.ir.context import new_context
from rockwise.ir.description import describe, describe_plain_kernel, signature_of
from rockwise.ir.rules.module import check_launchable
from rockwise.ir.source import parse_module, print_module, set_arch
from rockwise.ir.verify import verify_module
from rockwise.kernel import Kernel, Variant
from rockwise.passes.pipeline import run_passes, stage_of, steps_to
from rockwise.runtime.build import STAGES
from rockwise.runtime.description import LaunchDescription, Resources
from rockwise.targets.archs import Arch, find_arch


def compile_mlir(text: str, arch: str | None = None, *, filename: str = "<string>") -> Kernel:
    """A kernel from IR of any stage down to "target", or from a plain `gpu.module` with one kernel.

    `arch` is needed only if the IR records none. Errors name `filename`.
    """
    if not isinstance(text, str):
        raise ArgumentError(f"compile_mlir takes IR as a string, not {type(text).__name__}")
    build = Compilation(text, arch, filename)
    build.ir("target")  # Faults in the IR show here, and not at the first call.
    variant = Variant("default", build.module_attribute("rock.guards") or (), None, lambda: build)
    name = build.module_attribute("rock.name") or build.description.launches[0].entry
    return Kernel(name, build.arch, build.signature, [variant])


def assembly(module: ir.Module, arch: str | None = None) -> str:
    """Lowers a verified module of any stage, and gives its PTX or AMDGCN."""
    target = _settle_arch(module, arch)
    run_passes(module, steps_to("llvm"))
    return codegen.emit_assembly(codegen.to_llvm_ir(module, target), target)


def _settle_arch(module: ir.Module, arch: str | None) -> Arch:
    if arch is not None:
        set_arch(module, arch)
    if (recorded := get_attribute(module.operation, "rock.arch")) is None:
        raise ArgumentError("the IR records no arch, so name one")
    return find_arch(recorded)


class Compilation:
    """The `Build` of one variant. It lowers only as far as it is asked to, and keeps a copy of each stage."""

    def __init__(self, text: str, arch: str | None = None, filename: str = "<string>") -> None:
        module = parse_module(text, filename, new_context())
        self.arch = _settle_arch(module, arch)
        verify_module(module)
        if stage_of(module) == "llvm":
            raise ArgumentError("the IR is at the llvm stage, which no longer says how to launch it; give an earlier one")
        with module.context, module.operation.location:
            describe_plain_kernel(module.operation)
            check_launchable(module.operation)
        self.signature = signature_of(module.operation)
        self._module = module
        self._stages = {stage_of(module): module.operation.clone(ip=False)}

    def module_attribute(self, name: str) -> Any:
        return get_attribute(self._module.operation, name)

    def _at(self, stage: str) -> ir.Operation:
        first = next(iter(self._stages))
        if STAGES.index(stage) < STAGES.index(first):
            raise ArgumentError(f"the kernel was compiled from the {first} stage, so it has no {stage} IR")
        for name in STAGES[STAGES.index(first) : STAGES.index(stage) + 1]:
            if name not in self._stages:
                if self._failure is not None:  # The module is half lowered, so a second try would mislead.
                    raise self._failure
                try:
                    run_passes(self._module, steps_to(name))
                except BaseException as error:
                    self._failure = error
                    raise
                self._stages[name] = self._module.operation.clone(ip=False)
        return self._stages[stage].operation

    _failure: BaseException | None = None

    def ir(self, stage: str, *, locations: bool = False) -> str:
        return print_module(self._at(stage), locations=locations)

    @functools.cached_property
    def description(self) -> LaunchDescription:
        return describe(self._at("target"))

    @functools.cached_property
    def _llvm_ir(self) -> str:
        self._at("llvm")
        return codegen.to_llvm_ir(self._module, self.arch)

    @functools.cached_property
    def asm(self) -> str:
        return codegen.emit_assembly(self._llvm_ir, self.arch)

    @functools.cached_property
    def assembled(self) -> tuple[bytes, str]:
        """A cubin, and what ptxas said of it."""
        return tools.assemble_ptx(self.asm, self.arch)

    @functools.cached_property
    def binary(self) -> bytes:
        if self.arch.vendor == "nvidia":
            return self.assembled[0]
        return tools.link_code_object(codegen.emit_object(self._llvm_ir, self.arch))

    @functools.cached_property
    def resources(self) -> Resources:
        is_nvidia = self.arch.vendor == "nvidia"
        usage = tools.usage_in_report(self.assembled[1]) if is_nvidia else tools.usage_in_amdgcn(self.asm)
        dynamic = max(launch.shared_bytes for launch in self.description.launches)
        return Resources(usage.registers, usage.spill_bytes, usage.static_shared_bytes + dynamic)
