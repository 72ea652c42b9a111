"""From IR text to a kernel, by way of the disk cache."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from rockwise.abi.build import STAGES
from rockwise.abi.description import Formula, LaunchDescription, Operand, Resources
from rockwise.backend import codegen, tools, versions
from rockwise.base import cache
from rockwise.base.errors import ArgumentError
from rockwise.compiler.products import Products
from rockwise.ir.attributes import get_attribute
from rockwise.ir.context import new_context
from rockwise.ir.description import describe, describe_plain_kernel, signature_of
from rockwise.ir.rules.module import check_launchable, check_lowerable
from rockwise.ir.source import parse_module, print_module, set_arch
from rockwise.ir.verify import verify_module
from rockwise.passes.pipeline import run_passes, stage_of, steps_to
from rockwise.targets.archs import Arch, find_arch

if TYPE_CHECKING:  # rockwise.ir has to be the first to load MLIR.
    from mlir import ir

_Product = TypeVar("_Product")


def assembly(module: ir.Module) -> str:
    """Lowers a verified module of any stage, and gives its PTX or AMDGCN."""
    target = _settle_arch(module, None)
    run_passes(module, steps_to("llvm"))
    return codegen.emit_assembly(codegen.to_llvm_ir(module, target), target, isolated=True)


def _settle_arch(module: ir.Module, arch: str | None) -> Arch:
    if arch is not None:
        set_arch(module, arch)
    if (recorded := get_attribute(module.operation, "rock.arch")) is None:
        raise ArgumentError("the IR records no arch, so name one")
    return find_arch(recorded)


@dataclass(frozen=True)
class _Interface:
    name: str | None
    arch: str
    signature: tuple[Operand, ...]
    guards: tuple[Formula, ...]


@dataclass(frozen=True)
class _Assembled:
    cubin: bytes
    report: str


class Compilation:
    """The `Build` of one variant. Each product is made when first asked for, unless the disk cache has it.

    `isolated` is for text that Rockwise did not write: workers try to parse it first, and run LLVM.
    """

    def __init__(
        self,
        text: str,
        arch: str | None = None,
        filename: str = "<string>",
        *,
        isolated: bool = False,
        products: Products | None = None,
    ) -> None:
        self._isolated, self._products = isolated, products or Products()
        self._lowering = functools.cache(lambda: _Lowering(text, arch, filename, isolated))
        self._key = cache.key_of(versions.COMPILER, text, repr(arch), filename)
        # Only IR that has passed the verifier ever gets this entry, so faults in the IR show here.
        self.interface = self._kept(_Interface, lambda: self._lowering().interface, "interface")
        self.arch = find_arch(self.interface.arch)
        self._key = cache.key_of(self._key, repr(self.arch))

    def _kept(self, kind: type[_Product], make: Callable[[], _Product], *label: str | bytes) -> _Product:
        return self._products.get(cache.key_of(self._key, *label), kind, make)

    def ir(self, stage: str, *, locations: bool = False) -> str:
        return self._kept(str, lambda: self._lowering().ir(stage, locations=locations), repr((stage, locations)))

    @functools.cached_property
    def description(self) -> LaunchDescription:
        return self._kept(LaunchDescription, lambda: self._lowering().description(), "description")

    @functools.cached_property
    def asm(self) -> str:
        def emit() -> str:
            return codegen.emit_assembly(self._lowering().llvm_ir, self.arch, isolated=self._isolated)

        return self._kept(str, emit, "asm")

    @functools.cached_property
    def assembled(self) -> tuple[bytes, str]:
        """A cubin, and what ptxas said of it."""
        ptxas = versions.version_of(*tools.binary_maker(self.arch))
        made = self._kept(_Assembled, lambda: _Assembled(*tools.assemble_ptx(self.asm, self.arch)), "cubin", ptxas)
        return made.cubin, made.report

    @functools.cached_property
    def binary(self) -> bytes:
        if self.arch.vendor == "nvidia":
            return self.assembled[0]

        def link() -> bytes:
            relocatable = codegen.emit_object(self._lowering().llvm_ir, self.arch, isolated=self._isolated)
            return tools.link_code_object(relocatable, self.arch)

        return self._kept(bytes, link, "hsaco", versions.version_of(*tools.binary_maker(self.arch)))

    @functools.cached_property
    def resources(self) -> Resources:
        is_nvidia = self.arch.vendor == "nvidia"
        usage = tools.usage_in_report(self.assembled[1]) if is_nvidia else tools.usage_in_amdgcn(self.asm)
        dynamic = max(launch.shared_bytes for launch in self.description.launches)
        return Resources(usage.registers, usage.spill_bytes, usage.static_shared_bytes + dynamic)


class _Lowering:
    """A verified module. It is lowered only as far as it is asked to be, and each stage is kept."""

    def __init__(self, text: str, arch: str | None, filename: str, isolated: bool) -> None:
        module = parse_module(text, filename, new_context(), isolated=isolated)
        self.arch = _settle_arch(module, arch)
        verify_module(module)
        if stage_of(module) == "llvm":
            raise ArgumentError(
                "the IR is at the llvm stage, which no longer says how to launch it; give an earlier one"
            )
        check_lowerable(module.operation)
        with module.context, module.operation.location:
            describe_plain_kernel(module.operation)
            check_launchable(module.operation)
        name, guards = (get_attribute(module.operation, key) for key in ("rock.name", "rock.guards"))
        self.interface = _Interface(name, self.arch.name, signature_of(module.operation), guards or ())
        self._stages: dict[str, ir.Module | ir.OpView] = {stage_of(module): module}

    def _at(self, stage: str) -> ir.Operation:
        first = next(iter(self._stages))
        if STAGES.index(stage) < STAGES.index(first):
            raise ArgumentError(f"the kernel was compiled from the {first} stage, so it has no {stage} IR")
        for earlier, name in itertools.pairwise(STAGES[STAGES.index(first) : STAGES.index(stage) + 1]):
            if name not in self._stages:
                # The passes work on a copy, so that a failure or an interrupt leaves nothing half lowered.
                module = self._stages[earlier].operation.clone(ip=False)
                run_passes(module, steps_to(name))
                self._stages[name] = module
        return self._stages[stage].operation

    def ir(self, stage: str, *, locations: bool = False) -> str:
        return print_module(self._at(stage), locations=locations)

    def description(self) -> LaunchDescription:
        return describe(self._at("target"))

    @functools.cached_property
    def llvm_ir(self) -> str:
        return codegen.to_llvm_ir(self._at("llvm"), self.arch)
