"""The GEMM, in one source for all targets."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
from collections.abc import Mapping
from typing import Any

from rockwise import lang as rl
from rockwise.dtypes import DType, as_dtype
from rockwise.errors import ArgumentError
from rockwise.kernel import Kernel, Variant
from rockwise.kernels.gemm_config import GemmConfig, choose_config, result_dtype, tiling_of, with_fields
from rockwise.lang.assumptions import Assumptions, usual_assumptions
from rockwise.lang.gemm import operand_layout
from rockwise.lang.program import Program, variant
from rockwise.layout.maps import Stack
from rockwise.layout.tiles import CHUNK_BYTES, rotated
from rockwise.runtime.description import Operand
from rockwise.targets.archs import Arch, find_arch
from rockwise.targets.tiling import AccelTiling

_MOST_PREFETCHED = 48  # Elements that a thread can hold beside its sums, when each takes a register of its own.
_MOST_THREADS = 256  # With more, each has fewer registers.


def _gemm(program: Program, config: GemmConfig, tiling: AccelTiling | None, precision: str | None) -> None:
    block_m, block_n, block_k = config.block_m, config.block_n, config.block_k
    with program.launch("gemm", threads=config.threads, cluster=config.cluster, occupancy=config.occupancy):
        a, b, c = map(program.operand, "abc")
        for batch, row, column in rl.tiles(
            c.shape, (block_m, block_n), persistent=config.persistent, group=config.group
        ):
            sums = _accumulator(config, tiling, a.dtype, precision)
            for step in rl.pipelined(rl.ceil_div(a.shape[2], block_k)):
                a_tile = a.tile((batch, row, step * block_k), (block_m, block_k))
                b_tile = b.tile((batch, step * block_k, column), (block_k, block_n))
                layouts = _layout(config, sums, a_tile, "a"), _layout(config, sums, b_tile, "b")
                a_tile, b_tile = rl.prefetch(
                    a_tile, b_tile, depth=config.stages, layouts=layouts, mechanism=config.loads
                )
                rl.gemm(a_tile, b_tile, sums)
            rl.store(sums, c.tile((batch, row, column), (block_m, block_n)))


def _accumulator(config: GemmConfig, tiling: AccelTiling | None, dtype: DType, precision: str | None) -> rl.Accumulator:
    return rl.accumulator(
        (config.block_m, config.block_n),
        dtype,
        precision=precision,
        waves=tiling and (tiling.waves[::-1] if config.swap_operands else tiling.waves),
        instruction=tiling.instruction.name if tiling else "fma",
        swap_operands=config.swap_operands,
        k_pack=config.k_pack or None,
    )


def _layout(config: GemmConfig, sums: rl.Accumulator, tile: rl.View, side: str) -> Stack:
    k_axis = 1 if side == "a" else 0
    if config.lds_layout == "swizzled":
        return operand_layout(sums, tile, k_axis, config.transposing_reads in (side, "both"))
    pack = config.k_pack or math.gcd(CHUNK_BYTES // tile.dtype.bytes, config.block_k)
    return rotated(tile.shape, k_axis, pack, stride=int(config.lds_layout == "rotated"))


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
    if isinstance(dtype, str) and dtype.lower() == "tf32":
        dtype, precision = "f32", precision or "tf32"
    dtype = as_dtype(dtype)
    for name, layout, choices in (("a_layout", a_layout, ("mk", "km")), ("b_layout", b_layout, ("kn", "nk"))):
        if layout not in choices:
            raise ArgumentError(f"{name} is {layout!r}, but must be '{choices[0]}' or '{choices[1]}'")
    sizes = {name: _formula(name, size) for name, size in {"batch": batch, "m": m, "n": n, "k": k}.items()}
    default = choose_config(
        target, dtype, m, n, k, batch=batch, a_layout=a_layout, b_layout=b_layout, precision=precision
    )
    chosen = with_fields(default, config)
    tiling_of(chosen, target, dtype, precision)

    def operand(name: str, dtype: DType, axes: str, layout: str | None) -> Operand:
        shape, role = (sizes["batch"], *(sizes[axis] for axis in axes)), "input" if layout else "output"
        return Operand(name, dtype.name, shape, role, layout and 1 + axes.index(layout[1]), batch_axes=1)  # type: ignore[arg-type]

    result = result_dtype(dtype) if out_dtype is None else as_dtype(out_dtype)
    signature = (
        operand("a", dtype, "mk", a_layout),
        operand("b", dtype, "kn", b_layout),
        operand("c", result, "mn", None),
    )
    variants: list[Variant] = []
    for assumptions in usual_assumptions(signature):
        fitted = _fitted(chosen, assumptions, target, dtype, precision) if variants or config is None else chosen
        tiling = tiling_of(fitted, target, dtype, precision)
        body = functools.partial(_gemm, config=fitted, tiling=tiling, precision=precision)
        variants.append(variant("gemm", target, assumptions, fitted, body))
    return Kernel("gemm", target, signature, variants)


def _formula(name: str, size: Any) -> str:
    if size is None:
        return name
    if not isinstance(size, numbers.Integral) or isinstance(size, bool) or not 0 <= int(size) < 2**62:
        raise ArgumentError(f"{name} is {size!r}, but must be a size, or None for one that is taken at run time")
    return str(size)


def _fitted(
    config: GemmConfig, assumptions: Assumptions, arch: Arch, dtype: DType, precision: str | None
) -> GemmConfig:
    """Misaligned operands are loaded one element to a register, so they need shallower steps, or else more threads."""
    most = _MOST_PREFETCHED * 32 // assumptions.index_bits  # Their addresses take registers too.
    if assumptions.aligned >= {"a", "b"} or (config.block_m + config.block_n) * config.block_k <= most * config.threads:
        return config
    changes: list[dict[str, Any]] = [{"block_k": config.block_k // 2}]
    changes += [{"threads": 2 * config.threads}] if 2 * config.threads <= _MOST_THREADS else []
    for change in changes:
        try:
            tiling_of(lighter := dataclasses.replace(config, **change), arch, dtype, precision)
        except ArgumentError:
            continue
        return _fitted(lighter, assumptions, arch, dtype, precision)
    return config
