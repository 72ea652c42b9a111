"""`gemm_kernel`, and the variants that together take any operands."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

from rockwise.abi.configs import GemmConfig
from rockwise.abi.description import Operand
from rockwise.abi.formulas import evaluate, names_in
from rockwise.base import dtypes
from rockwise.base.dtypes import DType, as_dtype
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.base.matmul_rules import dtype_and_precision, result_dtype
from rockwise.kernels.gemm.body import Gemm
from rockwise.kernels.gemm.choice import choose_config
from rockwise.kernels.gemm.config import tiling_of, with_fields
from rockwise.kernels.gemm.key import GemmKey
from rockwise.lang.assumptions import MAX_32_BIT_INDEX, Assumptions, usual_assumptions
from rockwise.lang.module_builder import variant
from rockwise.runtime.kernel import Kernel
from rockwise.runtime.variant import Variant
from rockwise.targets.archs import Arch, find_arch
from rockwise.tuning.store import tuned_config

_MOST_PREFETCHED = 48  # Elements that a thread can hold beside its sums, when each takes a register of its own.
_MOST_THREADS = 256  # With more, each has fewer registers.
REPACKING_WORK = 1 << 25  # From this many products on, two more launches cost less than slow loads.


def gemm_kernel(
    m: int | None = None,
    n: int | None = None,
    k: int | None = None,
    dtype: Any = "f16",
    arch: str | Arch = "sm_90a",
    *,
    batch: int | None = 1,
    a_layout: str = "mk",
    b_layout: str = "kn",
    out_dtype: Any = None,
    precision: str | None = None,
    config: GemmConfig | Mapping[str, Any] | None = None,
) -> Kernel:
    """A kernel for `c[batch, m, n] = a[batch, m, k] @ b[batch, k, n]`. A size of None is taken at run time.

    A layout names an operand's axes as they lie in memory, the contiguous one last. Calls pass the logical shapes,
    so `b_layout="nk"` takes `w.T`. `config` is a `GemmConfig`, or a dict of the fields to change in the default one.
    """
    target = find_arch(arch)
    dtype, precision = dtype_and_precision(dtype, precision)
    for name, layout, choices in (("a_layout", a_layout, ("mk", "km")), ("b_layout", b_layout, ("kn", "nk"))):
        if layout not in choices:
            raise ArgumentError(f"{name} is {layout!r}, but must be '{choices[0]}' or '{choices[1]}'")
    sizes = {name: _formula(name, size) for name, size in {"batch": batch, "m": m, "n": n, "k": k}.items()}
    # Fields change the config for large sizes, so that a dict means the same whatever sizes are fixed.
    known = (m, n, k) if config is None else (None, None, None)
    default = choose_config(
        target, dtype, *known, batch=batch, a_layout=a_layout, b_layout=b_layout, precision=precision
    )
    result = result_dtype(dtype) if out_dtype is None else as_dtype(out_dtype)
    if config is None and batch and m and n and k:
        problem = GemmKey.of((batch, m, n, k), dtype, result, a_layout, b_layout, precision)
        default = tuned_config(problem, target, None) or default
    if result in (dtypes.e2m1, dtypes.e8m0):
        raise UnsupportedError(f"a product cannot be rounded to {result}")
    c = Operand("c", result.name, (sizes["batch"], sizes["m"], sizes["n"]), "output", batch_axes=1)
    signature = (*operands(sizes, dtype, a_layout, b_layout), c)
    gemm = Gemm(with_fields(default, config), dtype, precision)
    return Kernel("gemm", target, signature, variants(gemm, target, signature, keeps_config=config is not None))


def operands(sizes: Mapping[str, str], dtype: DType, a_layout: str, b_layout: str) -> Iterator[Operand]:
    for name, axes, layout in (("a", "mk", a_layout), ("b", "kn", b_layout)):
        shape = sizes["batch"], sizes[axes[0]], sizes[axes[1]]
        yield Operand(name, dtype.name, shape, "input", 1 + axes.index(layout[1]), batch_axes=1)


def _formula(name: str, size: Any) -> str:
    if size is None:
        return name
    if not isinstance(size, numbers.Integral) or isinstance(size, bool) or not 0 <= int(size) < 2**62:
        raise ArgumentError(f"{name} is {size!r}, but must be a size, or None for one that is taken at run time")
    return str(size)


def variants(
    gemm: Gemm, arch: Arch, signature: tuple[Operand, ...], *, keeps_config: bool = False, least_bits: int = 32
) -> list[Variant]:
    """From the fastest to one that takes anything. With `keeps_config`, the first has the config as it was given."""
    tiling_of(gemm.config, arch, gemm.dtype, gemm.precision)
    found: list[Variant] = []
    for assumptions, repacked in _cases(gemm, arch, signature):
        if assumptions.index_bits >= least_bits:
            is_direct = bool(repacked) or assumptions.aligned >= {"a", "b"}
            config = gemm.config if is_direct or (keeps_config and not found) else _lighter(gemm, assumptions, arch)
            body = dataclasses.replace(gemm, config=config, repacked=repacked)
            label = f"repacked {' '.join(repacked)}, {assumptions.name}" if repacked else ""
            found.append(variant("gemm", arch, _with_room_for_parts(assumptions, config), config, body, label))
    return found


def _cases(gemm: Gemm, arch: Arch, signature: tuple[Operand, ...]) -> list[tuple[Assumptions, tuple[str, ...]]]:
    """Each with the operands that it repacks."""
    a, b = signature[:2]
    usual = usual_assumptions(signature, among=("a", "b", "c"))
    aligned = [case for case in usual if case.aligned >= {"a", "b"}]
    (batch, m, k), n = a.shape, b.shape[2]
    # A broadcast operand would be copied once for each batch.
    needs = [
        f"{batch} * {m} * {n} * {k} >= {REPACKING_WORK}",
        f"{batch} * (max({m}, {n}) + 128) * ({k} + 128) <= {MAX_32_BIT_INDEX}",
    ]
    needs += [f"{batch} == 1 or {name}.stride0 != 0" for name in "ab"]
    is_possible = all(names_in(formula) or evaluate(formula, {}) for formula in needs)
    small = [case for case in usual if case.index_bits == 32] if is_possible else []
    classes = dict.fromkeys([case.aligned - {"a", "b"} for case in small])
    repacking = [(Assumptions(signature, names, 32, tuple(needs), has_no_empty=True), ("a", "b")) for names in classes]
    # wgmma reads only 16-bit operands along m or n. Others would go through registers, even when they are aligned.
    across = tuple(x.name for x, k_axis in ((a, 2), (b, 1)) if x.contiguous_axis != k_axis)
    if across and small and small[0] in aligned and arch.has_wgmma and gemm.dtype.bits in (8, 32):
        first = [(dataclasses.replace(small[0], requirements=tuple(needs)), across)]
    else:
        first = []
    return [*first, *((x, ()) for x in aligned), *repacking, *((x, ()) for x in usual if x not in aligned)]


def _with_room_for_parts(assumptions: Assumptions, config: GemmConfig) -> Assumptions:
    if config.split_k == 1 or assumptions.index_bits == 64:
        return assumptions
    (batch, m, _), n = assumptions.signature[0].shape, assumptions.signature[1].shape[2]
    fits = f"{batch} * {config.split_k} * {m} * ({n} + 32) <= {MAX_32_BIT_INDEX}"
    return dataclasses.replace(assumptions, requirements=(*assumptions.requirements, fits))


def _lighter(gemm: Gemm, assumptions: Assumptions, arch: Arch) -> GemmConfig:
    """Misaligned operands are loaded one element to a register, so they need shallower steps, or else more threads."""
    config, most = gemm.config, _MOST_PREFETCHED * 32 // assumptions.index_bits  # Their addresses take registers too.
    if (config.block_m + config.block_n) * config.block_k <= most * config.threads:
        return config
    changes: list[dict[str, Any]] = [{"block_k": config.block_k // 2}]
    changes += [{"threads": 2 * config.threads}] if 2 * config.threads <= _MOST_THREADS else []
    for change in changes:
        try:
            tiling_of(lighter := dataclasses.replace(config, **change), arch, gemm.dtype, gemm.precision)
        except ArgumentError:
            continue
        return _lighter(dataclasses.replace(gemm, config=lighter), assumptions, arch)
    return config
