"""Runs an ATen graph: finds its program for a call's sizes and alignment, and hands it the inputs' addresses."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

from rockwise.base import dtypes
from rockwise.base.errors import UnsupportedError
from rockwise.base.garbage import postponing_full_collections
from rockwise.base.symbolic import Guards, Values, assuming
from rockwise.fusion.compiled_graph import CompiledGraph
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.python_state import Root, Snapshot
from rockwise.runtime.arrays import adapter_of, read_arrays, torch_device, torch_dtype
from rockwise.runtime.memory import HOST, Layout
from rockwise.runtime.program import IMPOSSIBLE_SIZES, InputArray, Program
from rockwise.runtime.simulation import Target, target_at
from rockwise.torch import profiles
from rockwise.torch.conformance import conformed
from rockwise.torch.examples import value_of
from rockwise.torch.importer import AtenGraph
from rockwise.torch.kernel_ops import KERNEL_OPS
from rockwise.tuning import store
from rockwise.tuning.tuner import tune_missing

_LARGEST_SAMPLE_BYTES = 1 << 30  # Kernels are compiled ahead only for sizes at which no array is larger.
# How the names of such inputs start. Autograd holds the gradients of the results until the backward graph returns.
_HELD_BY_OTHERS = ("primals", "tangents", "arg", "_")


class _Found(NamedTuple):
    program: Program
    updated: tuple[int, ...]
    compiled: CompiledGraph


class Runner:
    """It takes its inputs out of a list, so that each, like any other value, is freed after its last use."""

    def __init__(self, aten: AtenGraph, *, tunes: bool = False, **settings: Any) -> None:
        self._aten, self._sizes, self._settings = aten, aten.sizes, settings
        self._torch_device = aten.support.device or torch.device("cpu")
        self._device, self._adapter = torch_device(self._torch_device), adapter_of(torch.Tensor)
        self._has_to_tune = tunes and self._device != HOST
        constants = [node for node in aten.inputs if node.op == "get_attr"]
        self._constants = [operator.attrgetter(node.target)(aten.module) for node in constants]
        given = {node: x for x, node in enumerate([*aten.module.graph.find_nodes(op="placeholder"), *constants])}
        self._order, self._count = [given[node] for node in aten.inputs], aten.array_count
        types = map(aten.array_type, aten.inputs[: self._count])
        self._layouts = [Layout(shape, strides or (), dtype, self._device) for shape, dtype, strides in types]
        # An update may run before PyTorch reads these, so they too must not overlap what it writes.
        others = enumerate(aten.inputs[self._count :] if aten.support.updates else (), self._count)
        self._host_layouts = {slot: x for slot, node in others if (x := self._layout_of_bytes(node))}
        self._compiled: list[tuple[Any, Guards, CompiledGraph]] = []
        self._find = functools.lru_cache(maxsize=1024)(self._find)  # type: ignore[method-assign]
        self._strides = functools.lru_cache(maxsize=1024)(self._strides)  # type: ignore[method-assign]
        self._kernels = list({KERNEL_OPS[x.target].kernel for x in aten.computed if x.target in KERNEL_OPS})
        self._state: Snapshot | None = None

    def __call__(self, inputs: list[Any]) -> Any:
        if self._kernels and not (self._state and self._state.holds(self._kernels)):  # Dynamo guards none of it.
            self._state, self._compiled = Snapshot([Root(x, "a kernel") for x in self._kernels]), []
            self._find.cache_clear()  # type: ignore[attr-defined]
        sizes = self._sizes.read(inputs)
        inputs += self._constants
        objects = [*map(inputs.__getitem__, self._order), *sizes]
        inputs.clear()
        if forward_ad._current_level >= 0 or torch._C._len_torch_dispatch_stack():
            self._refuse_what_kernels_would_drop(objects)
        addresses = list(map(torch.Tensor.data_ptr, objects[: self._count]))
        misaligned, originals = functools.reduce(operator.or_, addresses, 0) % CHUNK_BYTES, {}
        with torch._C._DisableAutocast():  # The graph holds its casts already.
            if (
                misaligned
                or 0 in addresses
                or list(map(torch.Tensor.stride, objects[: self._count])) != self._strides(sizes)
            ):
                originals = self._conform(objects, sizes)
                addresses = list(map(torch.Tensor.data_ptr, objects[: self._count]))
            aligned = tuple([x % CHUNK_BYTES == 0 for x in addresses]) if misaligned else None
            if self._has_to_tune:
                self._tune(sizes, aligned)
            program, updated, compiled = self._find(sizes, aligned, target_at(self._device), store.generation())
            copies = [(originals[x], objects[x]) for x in updated if x in originals] if originals else ()
            numbers = [*addresses, *[0] * (len(self._order) - self._count), *sizes]
            for slot in self._host_layouts:
                numbers[slot] = torch.Tensor.data_ptr(objects[slot])
            for calls in profiles.recordings:
                calls.append(profiles.Call(compiled, self._at(sizes), tuple(numbers)))
            outputs, *_ = program.run(
                objects, numbers, self._adapter.current_stream(self._like), self._adapter, self._like
            )
            for original, copy in copies:
                original.copy_(copy)
        return outputs

    @functools.cached_property
    def _like(self) -> Any:
        return torch.empty(0, device=self._torch_device)

    def _layout_of_bytes(self, node: Any) -> Layout | None:
        """For a tensor of any dtype that PyTorch reads on the kernels' device."""
        value = value_of(node)
        is_read = node in self._aten.read_by_host and isinstance(value, torch.Tensor)
        if not (is_read and value.device == self._torch_device and value.layout == torch.strided):
            return None
        try:
            shape, strides = self._sizes.all_of(value.shape), self._sizes.all_of(value.stride())
        except UnsupportedError:
            return None
        return Layout((*shape, value.itemsize), (*(x * value.itemsize for x in strides), 1), dtypes.u8, self._device)

    def _refuse_what_kernels_would_drop(self, objects: list[Any]) -> None:
        """Such as a tangent, or the recording of a graph. Dynamo has no guards for those."""
        with torch.no_grad():
            for node, tensor in zip(self._aten.inputs, objects[: self._count], strict=False):
                read_arrays([tensor], [f"the input {node.name}"])

    def _at(self, sizes: Sequence[int]) -> dict[str, int]:
        return dict(zip(self._sizes.names, sizes, strict=True))

    def _strides(self, sizes: tuple[int, ...]) -> list[tuple[int, ...]]:
        values = self._at(sizes)
        return [layout.at(values).strides for layout in self._layouts]

    def _conform(self, objects: list[Any], sizes: tuple[int, ...]) -> dict[int, Any]:
        """A checkpoint that is mapped from its file leaves weights at any address, and hooks may change the strides of
        saved activations. Gives the inputs that it has replaced."""
        values, replaced = self._at(sizes), {}
        for slot, layout in enumerate(x.at(values) for x in self._layouts):
            tensor = conformed(
                objects[slot], layout.shape, layout.strides, torch_dtype(layout.dtype), layout.dtype.bytes
            )
            if tensor is not objects[slot]:
                replaced[slot], objects[slot] = objects[slot], tensor
        return replaced

    def _find(
        self, sizes: tuple[int, ...], aligned: tuple[bool, ...] | None, target: Target, generation: int
    ) -> _Found:
        values, kind = self._at(sizes), (aligned, target, generation)
        found = next((x for other, guards, x in self._compiled if other == kind and guards.hold(values)), None)
        if found is None:
            with assuming(values) as guards, postponing_full_collections():
                found = self._compile(aligned, target, guards)
            self._compiled = [*(x for x in self._compiled if x[0][2] == generation), (kind, guards, found)]
        return _Found(found.program, found.updated, found)

    def _tune(self, sizes: tuple[int, ...], aligned: tuple[bool, ...] | None) -> None:
        """A program chooses its configs when it first runs, so the plan that gives the problems also serves after."""
        if torch.cuda.is_current_stream_capturing():
            return
        values, target = self._at(sizes), target_at(self._device)
        with assuming(values) as guards:
            compiled = self._compile(aligned, target, guards)
        with _disable_current_modes():  # Such as that of selective checkpointing, which counts the ops.
            tune_missing(compiled.kernels, values, self._device)
        self._compiled, self._has_to_tune = [((aligned, target, store.generation()), guards, compiled)], False

    def _compile(self, aligned: tuple[bool, ...] | None, target: Target, guards: Guards) -> CompiledGraph:
        aten, others = self._aten, len(self._order) - self._count
        arrays = {
            slot: InputArray(f"the input {aten.inputs[slot].name}", x.view(x.shape, x.strides))
            for slot, x in (*enumerate(self._layouts), *self._host_layouts.items())
        }

        def other_sizes(values: Values) -> list[Values]:
            if not self._sizes.names or self._device == HOST:  # The simulator is too slow to be kept waiting.
                return []
            layouts = [x for x in compiled.program.allocated.values() if x.is_symbolic]
            samples = {tuple(x.values()): x for x in self._sizes.others(values)}.values()
            return [x for x in samples if _is_worth_compiling(x, guards, layouts)]

        compiled = CompiledGraph(
            aten.imported(),
            list(map(arrays.get, range(len(aten.inputs)))),
            [*(aligned or [True] * self._count), *[True] * others],
            self._device,
            target,
            sizes=self._sizes.names,
            donated={x for x, node in enumerate(aten.inputs) if not node.name.startswith(_HELD_BY_OTHERS)},
            other_sizes=other_sizes,
            **self._settings,
        )
        return compiled


def _is_worth_compiling(sizes: Values, guards: Guards, layouts: Sequence[Layout]) -> bool:
    try:
        return guards.hold(sizes) and all(x.at(sizes).byte_range[1] <= _LARGEST_SAMPLE_BYTES for x in layouts)
    except IMPOSSIBLE_SIZES:
        return False
