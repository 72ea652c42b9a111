"""The config and the kernel that serve a matmul with no epilogue."""

from __future__ import annotations

import dataclasses

from rockwise.abi.configs import GemmConfig
from rockwise.base.dtypes import as_dtype
from rockwise.base.interning import Interned
from rockwise.kernels.gemm import variants
from rockwise.kernels.gemm.body import Gemm
from rockwise.kernels.gemm.choice import choose_config
from rockwise.kernels.gemm.key import GemmKey
from rockwise.kernels.gemm.long_sums import has_long_sums
from rockwise.kernels.gemm.multiply_adds import uses_multiply_adds
from rockwise.kernels.gemm.streaming import small_misaligned_config, streaming_configs
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.runtime.kernel import Kernel
from rockwise.targets.archs import Arch

ANY_SIZES = {name: name for name in ("batch", "m", "n", "k")}
_FEW_LINES, _LEAST_STREAMED = 16, 1 << 21
_COARSE_ROWS = (16, 32, 64, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)


def default_config(problem: GemmKey, arch: Arch, multiprocessors: int) -> GemmConfig:
    dtype = as_dtype(problem.dtype)
    has_copies = uses_multiply_adds(arch, dtype, problem.precision)  # They take any alignment, but TMA does not.
    is_misaligned, is_thin = (
        not (has_copies or _is_aligned(problem)),
        min(problem.m, problem.n) < variants.MISALIGNED_SIDE,
    )
    has_whole_rows = problem.a_layout == "mk" or problem.m * dtype.bytes % CHUNK_BYTES == 0
    if is_misaligned and (streamed := _streamed(problem)) is not None:
        config = next(streaming_configs(problem, streamed, arch, multiprocessors, _FEW_LINES))
        return dataclasses.replace(config, loads="registers")
    if is_misaligned and arch.has_wgmma and dtype.bits == 16 and _is_small(problem) and not _is_tiny(problem):
        return small_misaligned_config(problem, multiprocessors)
    return choose_config(
        arch,
        dtype,
        _rows_to_choose_for(problem) if is_misaligned else problem.m,
        problem.n,
        problem.k,
        batch=problem.batch,
        multiprocessors=multiprocessors,
        a_layout=problem.a_layout,
        b_layout=problem.b_layout,
        precision=problem.precision,
        is_aligned=not (has_copies and is_thin) or (_is_aligned(problem) and has_whole_rows),
    )


def _streamed(problem: GemmKey) -> str | None:
    """A large operand that is read only once costs less to load an element at a time than to repack."""
    sizes = (("b", problem.n, problem.m), ("a", problem.m, problem.n))
    large = (name for name, own, other in sizes if other <= _FEW_LINES and own * problem.k >= _LEAST_STREAMED)
    return next(large, None)


def _is_small(problem: GemmKey) -> bool:
    return problem.batch * problem.m * problem.n * problem.k < variants.REPACKING_WORK


def _is_tiny(problem: GemmKey) -> bool:
    """These have few configs anyway, and some only for a small m."""
    return max(problem.n, problem.k) <= 64


def _is_aligned(problem: GemmKey) -> bool:
    """If its operands are dense. That of `a` is left out when it depends on m."""
    b_line = problem.k if problem.b_layout == "nk" else problem.n
    lines = (b_line, problem.k) if problem.a_layout == "mk" else (b_line,)
    return all(length * as_dtype(problem.dtype).bytes % CHUNK_BYTES == 0 for length in lines)


def _rows_to_choose_for(problem: GemmKey) -> int:
    """Misaligned operands are repacked only in large products, so one config may cost two compiles.

    To keep every m within 12 kernels, the small products share one config, and the large ones at most 11.
    """
    if _is_tiny(problem):
        return problem.m
    if _is_small(problem):
        return 64
    return next((rows for rows in _COARSE_ROWS if rows >= problem.m), problem.m)


def kernel_for(problem: GemmKey, arch: Arch, config: GemmConfig) -> Kernel:
    """It takes any sizes, so problems with the same config share it."""
    layouts, is_long = (problem.a_layout, problem.b_layout), has_long_sums(problem.dtype, problem.precision, problem.k)
    return _plain_kernel(arch, problem.dtype, problem.out_dtype, layouts, problem.precision, config, is_long)


@Interned
def _plain_kernel(
    arch: Arch,
    dtype: str,
    out_dtype: str,
    layouts: tuple[str, str],
    precision: str | None,
    config: GemmConfig,
    is_long: bool,
) -> Kernel:
    body = Gemm(config, as_dtype(dtype), precision, blocks_sums=is_long)
    return variants.plain_kernel(body, arch, ANY_SIZES, layouts, as_dtype(out_dtype), keeps_config=True)
