"""The back end of `torch.compile`. PyTorch derives the forward and the backward graph, in ATen ops."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.torch import reports
from rockwise.torch.aliases import checking_windows, watch_for_windows
from rockwise.torch.boundary import boxed, detach_false_views, save_copies_of, updated_inputs, watch_for_views
from rockwise.torch.causal_masks import recognise_causal_masks
from rockwise.torch.decompositions import decompositions
from rockwise.torch.draws import partition_around_draws
from rockwise.torch.log_softmax import recompute_wide_log_softmax
from rockwise.torch.regions import REPEATED, find_regions
from rockwise.torch.rewriting import with_regions_fused
from rockwise.torch.sdpa import replace_attention
from rockwise.torch.support import WHOLE_KERNELS, Support
from rockwise.torch.tracing import tracing_as_eager


def compile_module(
    module: Any, inputs: Sequence[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """With the option `strict`, an op that would stay with PyTorch is an error."""
    if mode not in (None, "default"):
        raise ArgumentError(f"the rockwise back end has no mode {mode!r}; to cut host time, capture a CUDA graph")
    if unknown := [name for name in options or () if name != "strict"]:
        raise ArgumentError(f"the rockwise back end has no option {unknown[0]!r}, only 'strict'")
    replace_attention(module)
    is_strict, views = bool((options or {}).get("strict")), watch_for_views(module)
    compiler = functools.partial(_compile, is_strict=is_strict, views=views)
    windows = watch_for_windows(module)
    with tracing_as_eager(inputs):
        compiled = aot_autograd(fw_compiler=compiler, decompositions=decompositions(), partition_fn=_partition)(
            module, inputs
        )
    return checking_windows(compiled, windows)


def _partition(joint: Any, inputs: Any, **options: Any) -> Any:
    """It saves for the backward graph the fewest bytes from which pointwise work can restore the rest."""
    recognise_causal_masks(joint)
    recompute_wide_log_softmax(joint)
    updated = updated_inputs(joint)
    forward, backward = partition_around_draws(min_cut_rematerialization_partition, joint, inputs, **options)
    save_copies_of(updated, forward, options["num_fwd_outputs"])
    return forward, backward


def _compile(module: Any, inputs: Sequence[Any], is_strict: bool, views: set[int]) -> Callable[..., Any]:
    recognise_causal_masks(module)
    detach_false_views(module, views)
    support = Support(module.graph)
    refusals = [(str(node.target), support.refusals[node]) for node in module.graph.nodes if node in support.refusals]
    if refusals and is_strict:
        lines = [f"{op}: {reason}" for op, reason in dict.fromkeys(refusals)]
        raise UnsupportedError("\n  ".join(["the option 'strict' is set, and these would stay with PyTorch:", *lines]))
    fused = [x for x, kind in support.kinds.items() if kind not in REPEATED and x.target is not operator.getitem]
    reports.record(len(fused) + sum(node.target in WHOLE_KERNELS for node in module.graph.nodes), refusals)
    return boxed(with_regions_fused(module, support.kinds, find_regions(module.graph, support.kinds)))
