"""Kernels that are a launch description and nothing else, for testing the runtime without the compiler."""

from dataclasses import dataclass

from rockwise.abi.description import Integer, Launch, LaunchDescription, Operand, Pointer, Resources
from rockwise.runtime.kernel import Kernel
from rockwise.runtime.variant import Variant
from rockwise.targets.archs import find_arch

DOUBLE_SIGNATURE = (Operand("x", "f32", ("n",)), Operand("y", "f32", ("n",), "output"))
DOUBLE_LAUNCH = Launch(
    "double", ("ceil_div(n, 64)", "1", "1"), (64, 1, 1), (Pointer("x"), Integer("n", 32), Pointer("y"))
)


@dataclass(frozen=True)
class DescribedBuild:
    description: LaunchDescription
    asm: str = "// assembly"
    binary: bytes = b"\x7fELF binary\0\xff"
    resources = Resources(registers=40, spill_bytes=0, shared_bytes=512)

    def ir(self, stage, *, locations=False):
        return f"// {stage}" + " with locations" * locations


def described_variant(*launches, name="only", guards=(), workspaces=(), config=None):
    build = DescribedBuild(LaunchDescription(launches or (DOUBLE_LAUNCH,), workspaces))
    return Variant(name, guards, config, lambda: build)


def described_kernel(*variants, arch="sm_90a", signature=DOUBLE_SIGNATURE):
    """By default, the description of a kernel that would set y = 2 * x."""
    return Kernel("double", find_arch(arch), signature, variants or [described_variant()])
