"""`gemm_kernel`: a GEMM for a given arch, to save or to write as C."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

from rockwise.abi.configs import GemmConfig
from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import ArgumentError
from rockwise.base.matmul_rules import dtype_and_precision, result_dtype
from rockwise.kernels.gemm.choice import choose_config, config_to_change
from rockwise.kernels.gemm.config import with_fields
from rockwise.kernels.gemm.key import GemmKey
from rockwise.kernels.gemm.long_sums import has_long_sums, has_room_for_totals, with_room_for_totals
from rockwise.kernels.gemm.matrices import Gemm
from rockwise.kernels.gemm.variants import plain_kernel
from rockwise.runtime.kernel import Kernel
from rockwise.targets.archs import Arch, find_arch
from rockwise.tuning.store import tuned_config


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
    sizes = {name: str(size_or_name(name, size)) for name, size in {"batch": batch, "m": m, "n": n, "k": k}.items()}
    options: dict[str, Any] = {"batch": batch, "a_layout": a_layout, "b_layout": b_layout, "precision": precision}
    if config is None:
        default = choose_config(target, dtype, m, n, k, **options)
    else:
        default = config_to_change(target, dtype, **options)
    result = result_dtype(dtype) if out_dtype is None else as_dtype(out_dtype)
    if config is None and batch and m and n and k:
        problem = GemmKey.of((batch, m, n, k), dtype, result, a_layout, b_layout, precision)
        default = tuned_config(problem, target, None) or default
    is_long = has_long_sums(dtype.name, precision, k)
    chosen = with_fields(with_room_for_totals(default, target) if is_long else default, config)
    gemm = Gemm(chosen, dtype, precision, blocks_sums=is_long and has_room_for_totals(chosen))
    return plain_kernel(gemm, target, sizes, (a_layout, b_layout), result, keeps_config=config is not None)


def size_or_name(name: str, size: Any) -> int | str:
    if size is None:
        return name
    if not isinstance(size, numbers.Integral) or isinstance(size, bool) or not 0 <= int(size) < 2**62:
        raise ArgumentError(f"{name} is {size!r}, but must be a size, or None for one that is taken at run time")
    return int(size)
