"""What a `Kernel` needs from one of its variants, whether the compiler or a file provides it."""

from __future__ import annotations

from typing import Protocol

from rockwise.abi.description import LaunchDescription, Resources

STAGES = ("blockwise", "threadwise", "loops", "target", "llvm")


class Build(Protocol):
    """The products of one compile. Each may be made on first use, so ask only for what is needed."""

    def ir(self, stage: str, *, locations: bool = False) -> str:
        """The IR at one of `STAGES`, as text."""

    @property
    def description(self) -> LaunchDescription: ...

    @property
    def asm(self) -> str:
        """PTX or AMDGCN."""

    @property
    def binary(self) -> bytes:
        """A cubin or an hsaco."""

    @property
    def resources(self) -> Resources: ...
