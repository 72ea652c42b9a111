"""Turns a variant into plain data for a file, and back."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from rockwise.abi.build import STAGES, Build
from rockwise.abi.configs import SAVED_CONFIGS
from rockwise.abi.description import Resources
from rockwise.abi.saved_kernel import SavedIR, SavedVariant
from rockwise.base import records
from rockwise.base.errors import ArgumentError, UnsupportedError, needing_compiler
from rockwise.runtime.variant import Variant, compile_for, for_gpu
from rockwise.targets.archs import Arch


def to_saved(variants: Sequence[Variant], arch: Arch) -> tuple[SavedVariant, ...]:
    """Compiles whatever the variants have not made yet."""
    for config in map(_config_to_save, variants):
        if config is not None and type(config).__name__ not in SAVED_CONFIGS:
            raise UnsupportedError(f"a kernel file cannot hold a config of type {type(config).__name__}")
    compile_for(_for_a_file, variants)
    return tuple(_saved(variant, arch) for variant in variants)


def _config_to_save(variant: Variant) -> object | None:
    """A user's own config has no record."""
    return None if isinstance(variant.config, Mapping) else variant.config


def _for_a_file(build: Build) -> None:
    _stages(build)
    for_gpu(build)


def _stages(build: Build) -> tuple[SavedIR, ...]:
    def saved_ir(stage: str) -> SavedIR:
        return SavedIR(stage, build.ir(stage), build.ir(stage, locations=True))

    target = saved_ir("target")
    for stage in STAGES[: STAGES.index("target")]:
        with contextlib.suppress(ArgumentError, UnsupportedError):  # The kernel was compiled from a later stage.
            return saved_ir(stage), target
    return (target,)


def _saved(variant: Variant, arch: Arch) -> SavedVariant:
    try:
        binary, resources = variant.binary, variant.resources
    except UnsupportedError:
        if arch.vendor != "nvidia":  # Only PTX can be left for the driver to assemble.
            raise
        binary, resources = None, None
    config, guards, stages = records.encode(_config_to_save(variant)), tuple(variant.guards), _stages(variant)
    return SavedVariant(variant.name, guards, config, variant.description, stages, variant.asm, binary, resources)


def from_saved(saved: SavedVariant, path: str) -> Variant:
    make_build = functools.partial(_SavedBuild, saved, path)
    return Variant(saved.name, saved.guards, _decode_config(saved.config), make_build, path)


def _decode_config(data: Any) -> object | None:
    if data is None:
        return None
    name = records.record_name(data)
    if name is None or name not in SAVED_CONFIGS:
        raise ArgumentError(f"a config has the unknown type {name!r}")
    return records.decode(SAVED_CONFIGS[name], data, "config")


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
    def _recompiled(self) -> Build:
        with needing_compiler(f"IR of a stage that {self._path} does not hold"):
            from rockwise.compiler.compilation import Compilation

        return Compilation(self._saved.stages[0].text_with_locations, filename=self._path, isolated=True)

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
