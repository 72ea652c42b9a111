"""Random draws are effects: each runs once, in program order, and in the pass whose code asked for it.

PyTorch's partitioner takes them for pure functions, which it may merge, repeat, move or drop. So it never sees one.
While it works, a draw's results are inputs of the graph, and an output holds its operands and its place.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.utils.checkpoint import CheckpointPolicy

from rockwise.torch.examples import tensors_in, value_of
from rockwise.torch.replay import make_replayable, restore_replayed
from rockwise.torch.saved_values import is_backward

_aten = torch.ops.aten
_TAGGED_NAMESPACES = ("aten", "prims", "rockwise", "_dtensor", "profiler", "flex_lib")
_RECOMPUTED = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def is_draw(node: Any) -> bool:
    return _runs(node, lambda op: torch.Tag.nondeterministic_seeded in op.tags)


def has_effect(node: Any) -> bool:
    return node.is_impure() or is_draw(node) or _may_draw(node)


def _may_draw(node: Any) -> bool:
    """Few custom ops that draw have the tag that says so."""
    return _runs(node, lambda op: op.namespace not in _TAGGED_NAMESPACES and "c10d" not in op.namespace)


def _runs(node: Any, matches: Callable[[Any], bool]) -> bool:
    """Also if it is a higher-order op, and the op that it is given matches, or one in the graph that it is given."""
    if node.op != "call_function":
        return False
    if any(isinstance(x, torch._ops.OpOverload) and matches(x) for x in (node.target, *node.args[:1])):
        return True
    module = node.graph.owning_module
    given = [operator.attrgetter(x.target)(module) for x in node.all_input_nodes if x.op == "get_attr"]
    return any(_runs(inner, matches) for x in given if isinstance(x, torch.fx.GraphModule) for inner in x.graph.nodes)


def partition_around_draws(
    partition: Callable[..., Any], joint: Any, inputs: Any, *, num_fwd_outputs: int, **options: Any
) -> tuple[Any, Any]:
    draws = []
    for node in list(joint.graph.nodes):
        if is_draw(node):
            draws.append(node)
        elif _may_draw(node):
            is_recomputed = node.meta.get("recompute") in _RECOMPUTED and not is_backward(node)
            draws += make_replayable(node) if is_recomputed else [node]
    originals = [(node.target, node.meta) for node in draws]
    forward = [node for node in draws if not is_backward(node)]
    backward = [node for node in draws if is_backward(node)]
    for number, node in enumerate(draws):
        _save_only_the_mask(node)
        _hide(node, number)
    output = joint.graph.output_node()

    def extended(old: Any, first: list[Any], second: list[Any]) -> list[Any]:
        return [*old[:num_fwd_outputs], *first, *old[num_fwd_outputs:], *second]

    output.args = (extended(output.args[0], forward, backward),)
    if "desc" in output.meta:
        output.meta["desc"] = extended(output.meta["desc"], [None] * len(forward), [None] * len(backward))
    modules = partition(joint, inputs, num_fwd_outputs=num_fwd_outputs + len(forward), **options)
    for module in modules if draws else ():
        _restore(module, originals)
        restore_replayed(module, is_backward=module is modules[1])
        module.graph.lint()
        module.recompile()
    return modules


def _stand_in(number: int, arguments: Any, keywords: Any, results: Any) -> NoReturn:
    raise AssertionError("a draw was not restored after partitioning")


def _save_only_the_mask(node: Any) -> None:
    """Where the user trades time for memory, dropout's result becomes a product that can be computed again."""
    is_recomputed = node.meta.get("recompute") in _RECOMPUTED or torch._functorch.config.activation_memory_budget < 1
    if node.target is not _aten.native_dropout.default or not is_recomputed or node.args[2] is False:
        return
    items = {user.args[1]: user for user in node.users}
    if len(items) == len(node.users) == 2 and (p := node.args[1]) < 1:
        with node.graph.inserting_after(max(items.values())):
            kept = node.graph.call_function(_aten.mul.Tensor, (node.args[0], items[1]))
        with node.graph.inserting_after(kept):
            scaled = node.graph.call_function(_aten.mul.Tensor, (kept, 1 / (1 - p)))
        kept.meta, scaled.meta = dict(items[0].meta), dict(items[0].meta)
        items[0].replace_all_uses_with(scaled)


def _hide(node: Any, number: int) -> None:
    graph = node.graph

    def new_input(value: Any) -> Any:
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):  # The partitioner goes by these names.
            name = f"{'tangents' if is_backward(node) else 'primals'}_draw_{number}_{len(results)}"
            placeholder = graph.placeholder(name)
        placeholder.meta["val"] = value
        return placeholder

    results: list[tuple[Any, int | None]] = []
    is_tuple = isinstance(value_of(node), tuple | list)
    for item in list(node.users) if is_tuple else ():
        if item.users:
            results.append((new_input(value_of(item)), item.args[1]))
            item.replace_all_uses_with(results[-1][0])
        graph.erase_node(item)
    value = next(iter(tensors_in(value_of(node))), None)
    if not results:  # Even an unused draw gets an input, which ties it to its pass.
        results.append((new_input(value), None))
        node.replace_all_uses_with(results[0][0])
    node.meta = {"val": value, "partitioner_tag": node.meta.get("partitioner_tag")}
    node.target, node.args, node.kwargs = _stand_in, (number, node.args, node.kwargs, results), {}


def _restore(module: Any, originals: list[tuple[Any, dict[str, Any]]]) -> None:
    graph = module.graph
    output = graph.output_node()
    is_kept = [getattr(x, "target", None) is not _stand_in for x in output.args[0]]
    output.args = (tuple(x for x, keep in zip(output.args[0], is_kept, strict=True) if keep),)
    for key in output.meta.keys() & {"desc", "output_stack_traces"}:
        output.meta[key] = [x for x, keep in zip(output.meta[key], is_kept, strict=False) if keep]
    for node in graph.find_nodes(op="call_function", target=_stand_in):
        number, arguments, keywords, results = node.args
        with graph.inserting_before(node):
            draw = graph.call_function(originals[number][0], arguments, keywords)
            draw.meta = originals[number][1]
            for placeholder, position in results:
                result = draw
                if position is not None:
                    result = graph.call_function(operator.getitem, (draw, position))
                    result.meta["val"] = value_of(placeholder)
                placeholder.replace_all_uses_with(result)
        graph.erase_node(node)
        for placeholder, _ in results:
            graph.erase_node(placeholder)
