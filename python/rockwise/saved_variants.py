"""Turns a variant into plain data for a file, and back."""

from __future__ import annotations

import contextlib
import functools
import importlib
from typing import Any

from rockwise.errors import ArgumentError, UnsupportedError, needing_compiler
from rockwise.runtime import records
from rockwise.runtime.build import STAGES
from rockwise.runtime.description import Resources
from rockwise.runtime.saved_kernel import SavedIR, SavedVariant
from rockwise.runtime.variant import Variant
from rockwise.targets.archs import Arch

# The config classes that a file may name, and their modules. None of these imports MLIR.
_CONFIG_MODULES = {"GemmConfig": "rockwise.kernels.gemm_config", "FusionConfig": "rockwise.kernels.segment"}


def to_saved(variant: Variant, arch: Arch) -> SavedVariant:
    """Compiles whatever the variant has not made yet."""
    if variant.config is not None and type(variant.config).__name__ not in _CONFIG_MODULES:
        raise UnsupportedError(f"a kernel file cannot hold a config of type {type(variant.config).__name__}")

    def saved_ir(stage: str) -> SavedIR:
        return SavedIR(stage, variant.ir(stage), variant.ir(stage, locations=True))

    stages = [saved_ir("target")]
    for stage in STAGES[: STAGES.index("target")]:
        with contextlib.suppress(ArgumentError, UnsupportedError):  # The kernel was compiled from a later stage.
            stages.insert(0, saved_ir(stage))
            break
    try:
        binary, resources = variant.binary, variant.resources
    except UnsupportedError:
        if arch.vendor != "nvidia":  # Only PTX can be left for the driver to assemble.
            raise
        binary, resources = None, None
    config = records.encode(variant.config)
    guards = tuple(variant.guards)
    return SavedVariant(
        variant.name, guards, config, variant.description, tuple(stages), variant.asm, binary, resources
    )


def from_saved(saved: SavedVariant, path: str) -> Variant:
    make_build = functools.partial(_SavedBuild, saved, path)
    return Variant(saved.name, saved.guards, _decode_config(saved.config), make_build, path)


def _decode_config(data: Any) -> object | None:
    if data is None:
        return None
    name = records.record_name(data)
    if name is None or name not in _CONFIG_MODULES:
        raise ArgumentError(f"a config has the unknown type {name!r}")
    return records.decode(getattr(importlib.import_module(_CONFIG_MODULES[name]), name), data, "config")


class _SavedBuild:
    """The `Build` of a loaded variant. Only the IR of a stage that was not saved needs the compiler."""

    def __init__(self, saved: SavedVariant, path: str) -> None:
        self._saved, self._path = saved, path
        self.description, self.asm = saved.description, saved.asm

    def ir(self, stage: str, *, locations: bool = False) -> str:
        for saved in self._saved.stages:
            if saved.stage == stage:
                return saved.text_with_locations if locations else saved.text
        return self._recompiled.ir(stage, locations=locations)

    @functools.cached_property
    def _recompiled(self) -> Variant:
        with needing_compiler(f"IR of a stage that {self._path} does not hold"):
            from rockwise.compiler import compile_mlir

        return compile_mlir(self._saved.stages[0].text_with_locations, filename=self._path)._variants[0]

    @property
    def binary(self) -> bytes:
        if self._saved.binary is None:
            raise UnsupportedError(f"{self._path} was saved where there was no ptxas, so it holds PTX but no cubin")
        return self._saved.binary

    @property
    def resources(self) -> Resources:
        if self._saved.resources is None:
            raise UnsupportedError(f"{self._path} was saved where there was no ptxas, which counts the registers")
        return self._saved.resources
