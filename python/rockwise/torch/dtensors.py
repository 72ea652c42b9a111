"""Fused functions on DTensors. Rockwise decides what the devices exchange, and DTensor does it."""

from __future__ import annotations

import functools
import math
import sys
import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch

from rockwise.api.arguments import Arguments
from rockwise.api.traces import Recording, Trace, Traces
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.fusion.compiled_graph import CompiledGraph
from rockwise.fusion.rewrites import with_updates_as_values
from rockwise.graph.graph import Graph
from rockwise.graph.sharding import Exchange, ShardedGraph, Spread
from rockwise.graph.shards import Mesh, Partial, Placement, Placements, Split
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.runtime.arrays import read_arrays
from rockwise.runtime.memory import row_major_strides
from rockwise.runtime.program import InputArray
from rockwise.runtime.simulation import target_at

_REDUCE_OPS = {"sum": "sum", "prod": "product", "max": "max", "min": "min"}
_OUTPUTS = weakref.WeakKeyDictionary[CompiledGraph, list[Spread]]()  # How the results of each are sharded.
_device_mesh = ContextVar[Any]("rockwise.device_mesh")  # A program that held it would keep its process groups alive.
_REDUCERS = {name: reducer for reducer, name in _REDUCE_OPS.items()}


def _dtensor_module() -> Any:
    """It takes a second to import, and whoever has a DTensor has done so."""
    return sys.modules.get("torch.distributed.tensor")


def is_dtensor(value: Any) -> bool:
    return isinstance(value, getattr(_dtensor_module(), "DTensor", ()))


def needs_gradient(values: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in values)


def can_run_on_shards(values: Sequence[Any]) -> bool:
    return any(map(is_dtensor, values)) and not needs_gradient(values)


def outputs_on_shards(
    traces: Traces, arguments: Arguments, recording: Recording | None = None
) -> tuple[Trace, list[Any], Sequence[Any]]:
    """The trace, the outputs of its graph, and the values of its arithmetic."""
    device_mesh = _common_mesh(arguments.arrays)
    mesh = Mesh(tuple(device_mesh.shape), tuple(device_mesh.get_coordinate()))
    tensors, placements = zip(*(_evenly_spread(tensor, mesh) for tensor in arguments.arrays), strict=True)
    shards = [_local(tensor) for tensor in tensors]
    labels = [f"the shard of array argument {x}" for x in range(len(shards))]
    adapter, leader, stream, addresses, layouts = read_arrays(shards, labels)
    target, aligned = target_at(layouts[0].device), tuple(x % CHUNK_BYTES == 0 for x in addresses)
    redistributed = tuple(x for x, tensor in enumerate(tensors) if tensor is not arguments.arrays[x])

    def compile_graph(whole: Graph) -> CompiledGraph:
        if recording and any(target is value for target, value in whole.updates.items()):
            raise UnsupportedError("an update of a DTensor in place cannot carry a gradient; return the new value")
        if lost := [node.attrs.position for node in whole.updates if node.attrs.position in redistributed]:
            raise UnsupportedError(
                f"array argument {lost[0]} cannot be updated in place: only even shards and copies can, "
                f"and it has the shape {tuple(tensors[lost[0]].shape)} and {arguments.arrays[lost[0]].placements}"
            )
        exchange, spread = functools.partial(_exchange, mesh), list(zip(layouts, placements, strict=True))
        sharded = ShardedGraph(with_updates_as_values(whole), mesh, spread, exchange)
        inputs = list(map(InputArray, labels, layouts))
        compiled = CompiledGraph(sharded.graph, inputs, aligned, layouts[0].device, target)
        _OUTPUTS[compiled] = sharded.outputs
        return compiled

    kind = layouts, aligned, target, adapter.context(leader), mesh, placements, redistributed, recording
    if (found := traces.find(arguments, kind)) is None:
        shapes = [tuple(tensor.shape) for tensor in tensors]
        wholes = [x.view(shape, row_major_strides(shape)) for x, shape in zip(layouts, shapes, strict=True)]
        found = traces.add(arguments, kind, wholes, torch.Tensor, compile_graph, recording)
    trace, values = found
    compiled = trace.compiled
    numbers, token = [*addresses, *compiled.scalar_arguments(values)], _device_mesh.set(device_mesh)
    try:
        outputs = compiled.program.run(list(shards), numbers, stream, adapter, leader)
    finally:
        _device_mesh.reset(token)
    outputs = [_as_dtensor(x, y, device_mesh, mesh) for x, y in zip(outputs, _OUTPUTS[compiled], strict=True)]
    adapter.launched([array for index in compiled.updated for array in (arguments.arrays[index], shards[index])])
    return trace, outputs, values


def _common_mesh(arrays: Sequence[Any]) -> Any:
    device_mesh = next(array.device_mesh for array in arrays if is_dtensor(array))
    for index, array in enumerate(arrays):
        if not is_dtensor(array):
            raise ArgumentError(
                f"array argument {index} is a {type(array).__name__} among DTensors; "
                "if each device has the same values, wrap it with DTensor.from_local"
            )
        if array.device_mesh != device_mesh:
            raise ArgumentError(f"array argument {index} is on {array.device_mesh}, and another on {device_mesh}")
    if device_mesh.get_coordinate() is None:
        raise ArgumentError(f"this process is not part of {device_mesh}")
    return device_mesh


def _evenly_spread(tensor: Any, mesh: Mesh) -> tuple[Any, Placements]:
    """With a copy on each device in place of any placement that the graph cannot carry."""
    module, unsplit = _dtensor_module(), list(tensor.shape)
    theirs, ours = list(tensor.placements), list[Placement]()
    # Beside a strided shard, a plain one of the same axis is not a run of that axis.
    is_plain = all(type(x) is module.Shard or not hasattr(x, "dim") for x in theirs) and tensor.numel()
    for mesh_axis, (placement, count) in enumerate(zip(tensor.placements, mesh.sizes, strict=True)):
        ours.append(None)
        if count == 1:
            continue
        if type(placement) is module.Shard and is_plain and _is_even(tensor, placement.dim, mesh):
            unsplit[placement.dim] //= count
            ours[-1] = Split(unsplit[placement.dim] * math.prod(tensor.shape[placement.dim + 1 :]))
        elif type(placement) is module.Partial and placement.reduce_op in _REDUCERS and tensor.dtype != torch.bool:
            ours[-1] = Partial(_REDUCERS[placement.reduce_op])
        else:
            theirs[mesh_axis] = module.Replicate()
    return tensor if theirs == list(tensor.placements) else tensor.redistribute(placements=theirs), tuple(ours)


def _is_even(tensor: Any, axis: int, mesh: Mesh) -> bool:
    counts = [count for x, count in zip(tensor.placements, mesh.sizes, strict=True) if x.is_shard(axis)]
    return tensor.shape[axis] % math.prod(counts) == 0


def _local(tensor: Any) -> Any:
    local = tensor.to_local()
    return local.wait() if hasattr(local, "wait") else local


def _placements(spread: Spread, shape: Sequence[int], mesh: Mesh) -> list[Any]:
    module = _dtensor_module()

    def converted(placement: Placement, count: int) -> Any:
        if isinstance(placement, Split):
            return module.Shard(mesh.axis_of(shape, placement.weight, count))
        return module.Replicate() if placement is None else module.Partial(_REDUCE_OPS[placement.reducer])

    return list(map(converted, spread.placements, mesh.sizes))


def _as_dtensor(local: Any, spread: Spread, device_mesh: Any, mesh: Mesh) -> Any:
    placements, strides = _placements(spread, spread.shape, mesh), row_major_strides(spread.shape)
    return _dtensor_module().DTensor.from_local(
        local, device_mesh, placements, shape=torch.Size(spread.shape), stride=strides
    )


def _exchange(mesh: Mesh, exchange: Exchange, local: Any) -> Any:
    """DTensor knows only shards of an axis, so it sees a shape in which each split is an axis of its own."""
    device_mesh = _device_mesh.get()
    shape, rest = list[int](), math.prod(exchange.before.shape)
    for weight, count, _ in mesh.splits(exchange.before.placements):
        shape, rest = [*shape, rest // (weight * count), count], weight
    before = exchange.before._replace(shape=(*shape, rest))
    sent = _as_dtensor(local.view(mesh.local_shape(before.shape, before.placements)), before, device_mesh, mesh)
    received = _local(sent.redistribute(placements=_placements(exchange.after, before.shape, mesh)))
    return received.contiguous().view(mesh.local_shape(exchange.after.shape, exchange.after.placements))
