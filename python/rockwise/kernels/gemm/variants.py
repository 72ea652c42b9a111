"""The variants of a GEMM, which together take any operands."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rockwise.abi.configs import GemmConfig
from rockwise.abi.description import Operand
from rockwise.abi.formulas import evaluate, names_in
from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.kernels.gemm.config import names_tcgen05, tiling_of
from rockwise.kernels.gemm.matrices import Gemm
from rockwise.kernels.gemm.multiply_adds import REPACKING_WORK, least_side_to_repack, uses_multiply_adds
from rockwise.lang.assumptions import MAX_32_BIT_INDEX, Assumptions, usual_assumptions
from rockwise.lang.module_builder import variant
from rockwise.runtime.kernel import Kernel
from rockwise.runtime.variant import Variant
from rockwise.targets.archs import WARPGROUP, Arch

_MOST_PREFETCHED = 48  # Elements that a thread can hold beside its sums, when each takes a register of its own.
_MOST_THREADS = 256  # With more, each has fewer registers.
_MOST_WITHOUT_ISSUER = 64  # Registers of a tcgen05 accumulator.
_CROWDED_TILE = 256 * 256

_DEEPEST_SLOW_LOOP = 192  # On Hopper, repacking also pays if a block has more of k, since each step would wait.
_WORD_BYTES = 4  # The narrowest asynchronous copy.


def plain_kernel(
    gemm: Gemm, arch: Arch, sizes: Mapping[str, str], layouts: tuple[str, str], result: DType, keeps_config: bool
) -> Kernel:
    """With no epilogue. `sizes` has a formula for each of batch, m, n and k."""
    if result in (dtypes.e2m1, dtypes.e8m0):
        raise UnsupportedError(f"a product cannot be rounded to {result}")
    c = Operand("c", result.name, (sizes["batch"], sizes["m"], sizes["n"]), "output", batch_axes=1)
    signature = (*operands(sizes, gemm.dtype, *layouts), c)
    return Kernel("gemm", arch, signature, variants(gemm, arch, signature, keeps_config=keeps_config))


def operands(sizes: Mapping[str, str], dtype: DType, a_layout: str, b_layout: str) -> Iterator[Operand]:
    for name, axes, layout in (("a", "mk", a_layout), ("b", "kn", b_layout)):
        shape = sizes["batch"], sizes[axes[0]], sizes[axes[1]]
        yield Operand(name, dtype.name, shape, "input", 1 + axes.index(layout[1]), batch_axes=1)


def variants(
    gemm: Gemm, arch: Arch, signature: tuple[Operand, ...], *, keeps_config: bool = False, least_bits: int = 32
) -> list[Variant]:
    """From the fastest to one that takes anything. With `keeps_config`, the first has the config as it was given."""
    tiling_of(gemm.config, arch, gemm.dtype, gemm.precision)
    found: list[Variant] = []
    lacks_issuer = names_tcgen05(gemm.config) and gemm.dtype.bits != 16 and bool(_across_k(signature))
    for assumptions, repacked in _cases(gemm, arch, signature):
        if assumptions.index_bits >= least_bits:
            is_direct = bool(repacked) or (assumptions.aligned >= {"a", "b"} and not lacks_issuer)
            is_first, fitting = keeps_config and not found, gemm
            if found and not (repacked and "c" in assumptions.aligned):
                fitting = dataclasses.replace(gemm, config=with_spare_registers(gemm.config, arch))
            config = fitting.config
            if not (is_direct or is_first):
                config = lighter(config, arch, gemm.dtype, gemm.precision, assumptions.index_bits)
            body = dataclasses.replace(gemm, config=config, repacked=repacked)
            label = f"repacked {' '.join(repacked)}, {assumptions.name}" if repacked else ""
            shape = *signature[0].shape[:2], signature[1].shape[2]
            found.append(variant("gemm", arch, with_room_for_parts(assumptions, config, shape), config, body, label))
    return found


def _across_k(signature: tuple[Operand, ...]) -> tuple[str, ...]:
    """Those of a and b that are contiguous along m or n."""
    return tuple(x.name for x, k_axis in zip(signature, (2, 1), strict=False) if x.contiguous_axis != k_axis)


def _cases(gemm: Gemm, arch: Arch, signature: tuple[Operand, ...]) -> list[tuple[Assumptions, tuple[str, ...]]]:
    """Each with the operands that it repacks."""
    usual = usual_assumptions(signature, among=("a", "b", "c"))
    aligned = [case for case in usual if case.aligned >= {"a", "b"}]
    small, first, repacking = [case for case in usual if case.index_bits == 32], [], []
    slow = _in_a_slow_layout(gemm, arch, signature)
    if slow and small and small[0] in aligned and (needs := _needs_of_copies(gemm, arch, signature, are_aligned=True)):
        first.append((dataclasses.replace(small[0], requirements=needs), slow))
    if small and (needs := _needs_of_copies(gemm, arch, signature, are_aligned=False)):
        # An odd m or n misaligns only an operand that is contiguous along it, and an odd n also the result.
        single = {"a": frozenset("bc"), "b": frozenset("a")}
        kept: list[tuple[frozenset[str], tuple[str, ...]]]
        kept = [(single[x], (x,)) for x in _across_k(signature) if not slow and single[x] <= small[0].aligned]
        kept += [(names, ("a", "b")) for names in dict.fromkeys(case.aligned - {"a", "b"} for case in small)]
        repacking = [(Assumptions(signature, names, 32, needs, has_no_empty=True), copied) for names, copied in kept]
    in_words = []
    if small and arch.has_wgmma and gemm.dtype.bits == 16 and gemm.config.loads == "async":
        in_words.append(
            Assumptions(signature, frozenset("ab"), 32, narrow_chunks=(("a", _WORD_BYTES), ("b", _WORD_BYTES)))
        )
    return [
        *first,
        *((x, ()) for x in (*aligned, *in_words)),
        *repacking,
        *((x, ()) for x in usual if x not in aligned),
    ]


def _in_a_slow_layout(gemm: Gemm, arch: Arch, signature: tuple[Operand, ...]) -> tuple[str, ...]:
    """Those of a and b that are worth transposing in memory, even when they are aligned."""
    across = _across_k(signature)
    if uses_multiply_adds(arch, gemm.dtype, gemm.precision):  # Along k, their operands meet in the register banks.
        return tuple(name for name in "ab" if name not in across)
    # Descriptors serve only 16-bit operands along m or n. Others would go through registers.
    # On AMD, transposing bytes there takes several times the other instructions of a step.
    tiling = tiling_of(gemm.config, arch, gemm.dtype, gemm.precision)
    reads_lds = arch.has_wgmma or (tiling is not None and tiling.instruction.reads_lds)
    return across if gemm.dtype.bits in ((8, 32, 64) if reads_lds else (8,) if arch.vendor == "amd" else ()) else ()


def _needs_of_copies(gemm: Gemm, arch: Arch, signature: tuple[Operand, ...], *, are_aligned: bool) -> tuple[str, ...]:
    """The guards of a variant that repacks, or none if no call can meet them."""
    (batch, m, k), n, config = signature[0].shape, signature[1].shape[2], gemm.config
    pays = f"{batch} * {m} * {n} * {k} >= {REPACKING_WORK}"
    if uses_multiply_adds(arch, gemm.dtype, gemm.precision):
        if arch.has_wgmma and config.loads == "async":
            return ()
        pays = f"min({m}, {n}) >= {least_side_to_repack(arch, are_aligned)} and {pays}"
    elif arch.has_wgmma and gemm.dtype.bits == 16:
        pays = f"{pays} or {k} > {_DEEPEST_SLOW_LOOP * config.split_k}"
    needs = [pays, f"{batch} * (max({m}, {n}) + 128) * ({k} + 128) <= {MAX_32_BIT_INDEX}"]
    needs += [f"{batch} == 1 or {name}.stride0 != 0" for name in "ab"]  # It would be copied once for each batch.
    is_possible = config.loads != "registers" and all(names_in(formula) or evaluate(formula, {}) for formula in needs)
    return tuple(needs) if is_possible else ()


def with_room_for_parts(assumptions: Assumptions, config: GemmConfig, shape: Sequence[str]) -> Assumptions:
    """`shape` has formulas for the result's batch, m and n."""
    if config.split_k == 1 or assumptions.index_bits == 64:
        return assumptions
    batch, m, n = shape
    fits = f"{batch} * {config.split_k} * {m} * ({n} + 32) <= {MAX_32_BIT_INDEX}"
    return dataclasses.replace(assumptions, requirements=(*assumptions.requirements, fits))


def with_spare_registers(config: GemmConfig, arch: Arch) -> GemmConfig:
    """On AMD, 64-bit addresses and the masks of single elements do not fit beside the largest tile's accumulator."""
    if arch.vendor != "amd" or config.block_m * config.block_n < _CROWDED_TILE or config.waves_m:
        return config
    return dataclasses.replace(config, block_m=config.block_m // 2)


def lighter(config: GemmConfig, arch: Arch, dtype: DType, precision: str | None, index_bits: int) -> GemmConfig:
    """Misaligned operands are loaded one element to a register, so they need shallower steps, or else more threads."""
    if config.instruction == "dot":
        return config
    most = _MOST_PREFETCHED * 32 // index_bits  # Their addresses take registers too.
    if names_tcgen05(config) and config.cluster > 1:
        # Without TMA the blocks share nothing, and hold two steps at most.
        config = dataclasses.replace(config, cluster=1, stages=min(config.stages, 2))
    if names_tcgen05(config) and config.block_m * config.block_n > _MOST_WITHOUT_ISSUER * config.threads:
        # The block then adds each product to its registers, so it holds some of that too.
        side: dict[str, Any] = {"block_m" if config.swap_operands else "block_n": _MOST_WITHOUT_ISSUER}
        config = dataclasses.replace(config, **side, threads=WARPGROUP, instruction="tcgen05")
    if (config.block_m + config.block_n) * config.block_k <= most * config.threads:
        return config
    changes: list[dict[str, Any]] = [{"block_k": config.block_k // 2}]
    changes += [{"block_k": config.block_k // 2, "instruction": "auto"}] * (arch.vendor == "amd")  # A shallower one.
    changes += [{"threads": 2 * config.threads}] if 2 * config.threads <= _MOST_THREADS else []
    if names_tcgen05(config):  # Its tile fixes its threads, so it takes fewer rows.
        changes.append({"block_n" if config.swap_operands else "block_m": 64})
    for change in changes:
        try:
            tiling_of(changed := dataclasses.replace(config, **change), arch, dtype, precision)
        except ArgumentError:
            continue
        if changed != config:
            return lighter(changed, arch, dtype, precision, index_bits)
    return config
