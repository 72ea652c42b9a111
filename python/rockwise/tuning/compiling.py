"""Compiles the candidates for a problem side by side, before any is timed."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rockwise.abi.configs import GemmConfig
from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import Error, first_line
from rockwise.kernels.gemm.calls import kernel_for
from rockwise.kernels.gemm.key import GemmKey
from rockwise.runtime.binding import bind
from rockwise.runtime.variant import Variant, choose_variant, compile_apart
from rockwise.targets.archs import Arch
from rockwise.tuning.gemm_rows import dense_layouts


def compile_candidates(
    problem: GemmKey, arch: Arch, configs: Sequence[GemmConfig], on_done: Callable[[], object]
) -> dict[GemmConfig, str]:
    """Gives the reason for each that failed. One broken compile should not cost the rest of a long run."""
    variants, errors = dict[GemmConfig, Variant](), dict[GemmConfig, str]()

    def finish(config: GemmConfig, failure: object) -> None:
        if failure is not None:
            errors[config] = first_line(failure)
        on_done()

    for config in configs:
        try:
            variants[config] = _dense_variant(problem, arch, config)
        except Error as error:
            finish(config, f"{type(error).__name__}: {error}")
    fitting = list(variants)
    compile_apart(list(variants.values()), lambda number, failure: finish(fitting[number], failure))
    return errors


def _dense_variant(problem: GemmKey, arch: Arch, config: GemmConfig) -> Variant:
    """The one that freshly allocated, dense arrays will run."""
    kernel, sizes = kernel_for(problem, arch, config), (problem.batch, problem.m, problem.n, problem.k)
    orders = problem.a_layout, problem.b_layout, "mn"
    layouts = dense_layouts(sizes, as_dtype(problem.dtype), as_dtype(problem.out_dtype), orders)
    return choose_variant(kernel._variants, bind(kernel._signature, layouts).values_at((256, 256, 256), 1))
