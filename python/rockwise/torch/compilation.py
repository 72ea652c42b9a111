"""The back end of `torch.compile`. PyTorch derives the forward and the backward graph, in ATen ops."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.compiler.pool import start_workers
from rockwise.torch import reports
from rockwise.torch.aliases import checking_windows, watch_for_windows
from rockwise.torch.attention_masks import recognise_causal_masks, recompute_masks
from rockwise.torch.boundary import detach_false_views, save_copies_of, updated_inputs, watch_for_views
from rockwise.torch.decompositions import decompositions
from rockwise.torch.draws import partition_around_draws
from rockwise.torch.embedding_bags import replace_embedding_bags
from rockwise.torch.importer import AtenGraph
from rockwise.torch.kernel_updates import update_inputs_in_place
from rockwise.torch.log_softmax import recompute_wide_log_softmax
from rockwise.torch.lowerings import Kind
from rockwise.torch.one_hot_sums import skip_one_hot_sums
from rockwise.torch.runner import Runner
from rockwise.torch.saved_values import skip_detaches_of_saved_values
from rockwise.torch.sdpa import replace_attention
from rockwise.torch.sizes import Sizes
from rockwise.torch.support import Support, direct_call, lowering_kind
from rockwise.torch.tracing import tracing_as_eager

_MODES: dict[str | None, dict[str, Any]] = {
    None: {},
    "default": {},
    "reduce-overhead": {"uses_graphs": True},
    "max-autotune": {"uses_graphs": True, "tunes": True},
    "max-autotune-no-cudagraphs": {"uses_graphs": False, "tunes": True},
}


def compile_module(
    module: Any, inputs: Sequence[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """With the option `strict`, an op that would stay with PyTorch is an error."""
    if mode not in _MODES:
        raise ArgumentError(
            f"the rockwise back end has no mode {mode!r}; its modes are {', '.join(filter(None, _MODES))}"
        )
    if unknown := [name for name in options or () if name != "strict"]:
        raise ArgumentError(f"the rockwise back end has no option {unknown[0]!r}, only 'strict'")
    if any(isinstance(x, torch.Tensor) and x.is_cuda for x in inputs):
        start_workers()  # They load while PyTorch traces.
    replace_attention(module)
    replace_embedding_bags(module)
    is_strict, views = bool((options or {}).get("strict")), watch_for_views(module)
    compiler = functools.partial(_compile, is_strict=is_strict, views=views, settings=_MODES[mode])
    windows = watch_for_windows(module)
    backend = aot_autograd(
        fw_compiler=compiler,
        decompositions=decompositions(),
        partition_fn=_partition,
        keep_inference_input_mutations=_records_no_gradient(module, inputs),
    )
    with tracing_as_eager(inputs):
        return checking_windows(backend(module, inputs), windows)


def _records_no_gradient(module: Any, inputs: Sequence[Any]) -> bool:
    """Then no backward pass can need the old values of an input, and kernels may update it in place."""
    may_record = torch.is_grad_enabled() or any(
        x.target is torch._C._set_grad_enabled and x.args[0] for x in module.graph.nodes
    )
    return not (may_record and any(isinstance(x, torch.Tensor) and x.requires_grad for x in inputs))


def _partition(joint: Any, inputs: Any, **options: Any) -> Any:
    """It saves for the backward graph the fewest bytes from which pointwise work can restore the rest."""
    recognise_causal_masks(joint)
    recompute_masks(joint)
    recompute_wide_log_softmax(joint)
    skip_detaches_of_saved_values(joint)
    updated = updated_inputs(joint)
    forward, backward = partition_around_draws(min_cut_rematerialization_partition, joint, inputs, **options)
    save_copies_of(updated, forward, options["num_fwd_outputs"])
    return forward, backward


def _compile(
    module: Any, inputs: Sequence[Any], is_strict: bool, views: set[int], settings: dict[str, Any]
) -> Callable[..., Any]:
    recognise_causal_masks(module)
    skip_one_hot_sums(module)
    detach_false_views(module, views)
    update_inputs_in_place(module)
    sizes = Sizes(module.graph.find_nodes(op="placeholder"))
    with torch._C._DisableAutocast():  # The graph holds its casts already.
        support = Support(module.graph, sizes)
    refusals = [(str(node.target), support.refusals[node]) for node in module.graph.nodes if node in support.refusals]
    if refusals and is_strict:
        lines = [f"{op}: {reason}" for op, reason in dict.fromkeys(refusals)]
        raise UnsupportedError("\n  ".join(["the option 'strict' is set, and these would stay with PyTorch:", *lines]))
    aten = AtenGraph(module, sizes, support)
    ours = [
        x for x in aten.computed if x.target is not operator.getitem and lowering_kind(x.target) is not Kind.CREATION
    ]
    reports.record(len(ours) + sum(direct_call(node.target) is not None for node in aten.on_host), refusals)
    runner = Runner(aten, **settings)

    def run(inputs: list[Any]) -> Any:
        return runner(inputs)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
