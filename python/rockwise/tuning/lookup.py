"""From a problem to the config that the store has for it."""

from __future__ import annotations

import warnings
from typing import Any

from rockwise.base.symbolic import is_symbolic
from rockwise.kernels.family import Family
from rockwise.kernels.gemm.family import GemmProblem
from rockwise.runtime.simulation import Target
from rockwise.tuning import store
from rockwise.tuning.keys import KernelKey, is_plain_gemm, key_of


def tuned_config(family: Family, problem: Any, target: Target) -> Any:
    """None if there is none. A GEMM with an epilogue and no entry of its own takes that of the plain GEMM."""
    config = own_config(family, problem, target)
    is_fused_gemm = isinstance(problem, GemmProblem) and problem.epilogue is not None
    return _of_plain_gemm(problem, target) if config is None and is_fused_gemm else config


def own_config(family: Family, problem: Any, target: Target) -> Any:
    """An entry only picks one of the configs that the family offers for this very problem, so it cannot be wrong."""
    if is_plain_gemm(problem):
        return _of_plain_gemm(problem, target)
    if target.device is None or not (entries := store.kernel_entries(family.name, target.arch, target.device)):
        return None
    if not isinstance(key := key_of(family, problem), KernelKey) or (entry := entries.get(key)) is None:
        return None
    if entry.config is None:
        return family.default_config(problem, target)
    config = next((x for x in family.configs(problem, target) if family.fields(x) == entry.config), None)
    if config is None:
        reason = "this Rockwise has no such config for the problem; tune it again"
        warnings.warn(f"{store.location()} has a config for {key} that is ignored: {reason}", stacklevel=2)
    return config


def _of_plain_gemm(problem: GemmProblem, target: Target) -> Any:
    if target.device is None or is_symbolic(problem.a.shape + problem.b.shape):
        return None
    return store.tuned_config(problem.key(), target.arch, target.device, target.specific)
