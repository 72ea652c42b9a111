"""The config and the kernel that serve a matmul with no epilogue."""

from __future__ import annotations

import dataclasses

from rockwise.abi.configs import GemmConfig
from rockwise.base.dtypes import as_dtype
from rockwise.base.interning import Interned
from rockwise.kernels.gemm import variants
from rockwise.kernels.gemm.choice import choose_config
from rockwise.kernels.gemm.dot_products import dot_config
from rockwise.kernels.gemm.key import GemmKey
from rockwise.kernels.gemm.long_sums import has_long_sums
from rockwise.kernels.gemm.matrices import Gemm
from rockwise.kernels.gemm.multiply_adds import uses_multiply_adds
from rockwise.kernels.gemm.streaming import (
    shallow_misaligned_config,
    small_misaligned_config,
    streamed_misaligned_config,
    streaming_configs,
)
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.runtime.kernel import Kernel
from rockwise.targets.archs import Arch

ANY_SIZES = {name: name for name in ("batch", "m", "n", "k")}
_FEW_LINES, _LEAST_STREAMED = 16, 1 << 21
_SHALLOW = 64
_COARSE_ROWS = (16, 32, 64, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)


def default_config(problem: GemmKey, arch: Arch, multiprocessors: int) -> GemmConfig:
    dtype, rows, is_aligned = as_dtype(problem.dtype), problem.m, True
    if uses_multiply_adds(arch, dtype, problem.precision):
        is_aligned = _is_aligned(problem) and (problem.a_layout == "mk" or _is_whole(rows, problem))
    elif not _is_aligned(problem):
        if config := _read_in_place(problem, arch, multiprocessors):
            return config
        rows = _rows_to_choose_for(problem)
    return choose_config(
        arch,
        dtype,
        rows,
        problem.n,
        problem.k,
        batch=problem.batch,
        multiprocessors=multiprocessors,
        a_layout=problem.a_layout,
        b_layout=problem.b_layout,
        precision=problem.precision,
        is_aligned=is_aligned,
    )


def vector_config(problem: GemmKey, arch: Arch, multiprocessors: int) -> GemmConfig | None:
    """For a matrix times a vector that matrix cores cannot take as it is."""
    dtype = as_dtype(problem.dtype)
    is_misaligned = not _is_whole(_line_lengths(problem)[problem.m == 1], problem)
    lacks_cores = uses_multiply_adds(arch, dtype, problem.precision) or (dtype.bits == 16 and is_misaligned)
    suits = 1 in (problem.m, problem.n) and arch.vendor == "nvidia" and lacks_cores and problem.k > _SHALLOW
    return dot_config(problem, multiprocessors) if suits else None


def _read_in_place(problem: GemmKey, arch: Arch, multiprocessors: int) -> GemmConfig | None:
    """The config for misaligned operands that are not worth repacking."""
    if not arch.has_wgmma or as_dtype(problem.dtype).bits != 16:
        if (streamed := _streamed(problem, _FEW_LINES, _LEAST_STREAMED)) is None:
            return None
        config = next(streaming_configs(problem, streamed, arch, multiprocessors, _FEW_LINES))
        return dataclasses.replace(config, loads="registers")
    if _is_tiny(problem):
        return None
    in_words = all(length % 2 == 0 for length in _line_lengths(problem))
    # Where only n misaligns the operands, b alone is repacked, and TMA loads a.
    keeps_a = problem.b_layout == "kn" and _is_whole(_line_lengths(problem)[0], problem) and problem.m > problem.n
    limits = (_FEW_LINES, _LEAST_STREAMED) if keeps_a else (128 if in_words else 64, _LEAST_STREAMED // 4)
    if problem.k > _SHALLOW and (streamed := _streamed(problem, *limits)):
        return streamed_misaligned_config(problem, streamed, multiprocessors, in_words)
    if problem.k <= _SHALLOW and (_is_small(problem) or not _is_whole(problem.n, problem)):
        return shallow_misaligned_config(problem)
    return small_misaligned_config(problem, multiprocessors) if _is_small(problem) else None


def _streamed(problem: GemmKey, most_lines: int, least_elements: int) -> str | None:
    """A large operand that is read only once costs less to load an element at a time than to repack."""
    sizes = (("b", problem.n, problem.m), ("a", problem.m, problem.n))
    large = (name for name, own, other in sizes if other <= min(own, most_lines) and own * problem.k >= least_elements)
    return next(large, None)


def _is_small(problem: GemmKey) -> bool:
    return problem.batch * problem.m * problem.n * problem.k < variants.REPACKING_WORK


def _is_tiny(problem: GemmKey) -> bool:
    """These have few configs anyway, and some only for a small m."""
    return max(problem.n, problem.k) <= 64


def _line_lengths(problem: GemmKey) -> tuple[int, int]:
    """Of a and of b, if they are dense."""
    return problem.k if problem.a_layout == "mk" else problem.m, problem.k if problem.b_layout == "nk" else problem.n


def _is_aligned(problem: GemmKey) -> bool:
    """If its operands are dense. That of `a` is left out when it depends on m."""
    return all(_is_whole(length, problem) for length in _line_lengths(problem)[problem.a_layout == "km" :])


def _is_whole(length: int, problem: GemmKey) -> bool:
    """Whether a line of so many elements is made of whole vectors."""
    return length * as_dtype(problem.dtype).bytes % CHUNK_BYTES == 0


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
    layouts = problem.a_layout, problem.b_layout
    is_long = has_long_sums(problem.dtype, problem.precision, problem.k, config.split_k)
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
