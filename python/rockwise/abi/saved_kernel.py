"""A kernel as plain data, with every variant compiled, and the check that its parts agree."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rockwise.abi.build import STAGES
from rockwise.abi.description import Formula, Integer, Launch, LaunchDescription, Operand, Resources, TensorMap
from rockwise.abi.formulas import names_in
from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import ArgumentError
from rockwise.layout.im2col import Traversal
from rockwise.targets.archs import Arch, find_arch

_LIMITS = {
    "variants": 256,
    "operands": 1024,
    "axes in an operand": 64,
    "launches in a variant": 256,
    "characters of formulas": 1 << 20,
}


@dataclass(frozen=True)
class SavedIR:
    stage: str
    text: str
    text_with_locations: str


@dataclass(frozen=True)
class SavedVariant:
    name: str
    guards: tuple[Formula, ...]
    config: Any  # An encoded record or None. Config classes belong to the kernels, so the caller decodes it.
    description: LaunchDescription
    stages: tuple[SavedIR, ...]  # The earliest that there is, and `target`.
    asm: str
    binary: bytes | None  # This and `resources` are None where there was no assembler.
    resources: Resources | None


@dataclass(frozen=True)
class SavedKernel:
    name: str
    arch: str
    signature: tuple[Operand, ...]
    variants: tuple[SavedVariant, ...]


def check_kernel(kernel: SavedKernel) -> None:
    """Checks what the types cannot say, so that a bad kernel fails here and not in the middle of a call."""
    _require(kernel.variants, "it has no variants")
    _require_few("variants", len(kernel.variants))
    checker = _Checker(find_arch(kernel.arch))
    known = checker.check_signature(kernel.signature)
    for variant in kernel.variants:
        checker.check_variant(variant, known)


def check_signature(signature: tuple[Operand, ...]) -> None:
    """The verifier asks the same of a signature in IR."""
    _SignatureChecker().check_signature(signature)


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise ArgumentError(complaint)


def _require_few(what: str, count: int) -> None:
    _require(count <= _LIMITS[what], f"it has more {what} than the limit of {_LIMITS[what]}")


def _require_distinct(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        _require(count == 1, f"the name {name.partition('.')[0]} is used twice")


def _array_names(name: str, rank: int) -> list[str]:
    _require(name.isidentifier(), f"{name!r} is no name for an array")
    return [f"{name}.address", f"{name}.span", *(f"{name}.stride{axis}" for axis in range(rank))]


class _SignatureChecker:
    def __init__(self) -> None:
        self._characters = 0

    def check_signature(self, signature: tuple[Operand, ...]) -> set[str]:
        """Gives the names that the signature defines for formulas."""
        _require_few("operands", len(signature))
        sizes = {size for operand in signature for size in operand.shape if size.isidentifier()}
        known = [*sizes, "multiprocessors"]
        for operand in signature:
            as_dtype(operand.dtype)
            name, rank, axis = operand.name, len(operand.shape), operand.contiguous_axis
            _require(name.isidentifier(), f"{name!r} is no name for an operand")
            _require_few("axes in an operand", rank)
            _require(operand.role != "scalar" or not rank, f"the scalar {name} has a shape")
            _require(0 <= operand.batch_axes <= rank, f"{name} has {rank} axes but {operand.batch_axes} batch axes")
            _require(axis is None or 0 <= axis < rank, f"{name} has no axis {axis} to be contiguous")
            self._check_formulas(operand.shape, sizes)
            known += [name] if operand.role == "scalar" else _array_names(name, rank)
        _require_distinct(operand.name for operand in signature)
        _require_distinct(known)
        return set(known)

    def _check_formulas(self, formulas: Iterable[Formula], known: set[str]) -> None:
        for formula in formulas:
            unknown = sorted(name for name in names_in(formula) if name not in known)
            _require(not unknown, f"the formula {formula!r} uses the unknown name {' '.join(unknown)}")
            self._characters += len(formula)
            _require_few("characters of formulas", self._characters)


class _Checker(_SignatureChecker):
    def __init__(self, arch: Arch) -> None:
        super().__init__()
        self._arch = arch

    def check_variant(self, variant: SavedVariant, known: set[str]) -> None:
        stages, description = {saved.stage for saved in variant.stages}, variant.description
        _require("target" in stages and stages <= set(STAGES), f"variant {variant.name!r} has the stages {stages}")
        _require(variant.binary or self._arch.vendor == "nvidia", f"variant {variant.name!r} has no binary")
        _require(description.launches, f"variant {variant.name!r} has no launches")
        _require_few("launches in a variant", len(description.launches))
        self._check_formulas([*variant.guards, *(workspace.bytes for workspace in description.workspaces)], known)
        added = [name for workspace in description.workspaces for name in _array_names(workspace.name, 1)]
        _require_distinct([*added, *known.intersection(added)])
        known = known.union(added)
        for launch in description.launches:
            self._check_launch(launch, known)

    def _check_launch(self, launch: Launch, known: set[str]) -> None:
        arch, (x, y, z) = self._arch, launch.block
        _require(re.fullmatch(r"[\w.$]+", launch.entry, re.ASCII), f"{launch.entry!r} is no name for an entry point")
        _require(min(x, y, z) > 0 and x * y * z <= arch.max_threads, f"{arch} has no block of {launch.block} threads")
        _require(1 <= launch.cluster <= arch.max_cluster, f"{arch} has no cluster of {launch.cluster} blocks")
        _require(0 <= launch.shared_bytes <= arch.shared_bytes, f"{arch} has no {launch.shared_bytes} shared bytes")
        self._check_formulas(launch.grid, known)
        for argument in launch.arguments:
            if isinstance(argument, Integer):
                self._check_formulas([argument.value], known)
                continue
            _require(
                f"{argument.array}.address" in known, f"an argument points to the unknown array {argument.array!r}"
            )
            self._check_formulas([argument.offset], known)
            if isinstance(argument, TensorMap):
                self._check_tensor_map(argument, known)

    def _check_tensor_map(self, recipe: TensorMap, known: set[str]) -> None:
        as_dtype(recipe.dtype)
        self._check_formulas(recipe.sizes + recipe.strides, known)
        _require(
            self._arch.has_tma
            and len(recipe.box) == len(recipe.strides) + 1 == len(recipe.sizes) <= 5
            and all(1 <= length <= 256 for length in recipe.box),
            f"{self._arch} has no tensor map with sizes {recipe.sizes}, strides {recipe.strides}, box {recipe.box}",
        )
        axes = len(recipe.traversals)
        _require(
            axes in (0, len(recipe.sizes) - 2) and all(Traversal(*x).fits(axes) for x in recipe.traversals),
            f"no tensor map of rank {len(recipe.sizes)} has the traversals {recipe.traversals}",
        )
