"""Recognises PyTorch tensors whose layouts have been read before.

Reading a tensor's attributes from Python takes a third of a warm call. The guards of `torch.compile` compare them all
in C++: class, dispatch keys, dtype, device, `requires_grad`, sizes and strides. The addresses only say which guards
to try. Where PyTorch has no such guards, nothing is recognised.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from rockwise.runtime.memory import Layout

_MOST_ENTRIES = 8192


def is_being_recorded(torch: Any) -> bool:
    """By `make_fx`, `torch.export` or `torch.jit.trace`, which see PyTorch's ops but no launch."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None or torch._C._is_tracing()


# The guard, whether a tensor requires a gradient, and the layouts. A named tuple is slower to unpack.
_Seen: TypeAlias = tuple[Callable[..., bool], bool, tuple[Layout, ...]]


class SeenTensors:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._by_addresses: dict[tuple[int, ...], _Seen] = {}
        self._by_layouts: dict[tuple[Layout, ...], _Seen] = {}  # Guards are slow to make, and serve any addresses.

    def layouts_of(self, tensors: Sequence[Any], addresses: tuple[int, ...]) -> tuple[Layout, ...] | None:
        """None unless they match those last remembered at these addresses, and need no gradient now."""
        if (seen := self._by_addresses.get(addresses)) is None:
            return None
        matches, requires_grad, layouts = seen
        return layouts if matches(*tensors) and not (requires_grad and self._torch.is_grad_enabled()) else None

    def remember(self, tensors: Sequence[Any], addresses: tuple[int, ...], layouts: tuple[Layout, ...]) -> None:
        if len(set(addresses)) < len(addresses):  # Guards never match a tensor that is passed twice.
            return
        if len(self._by_addresses) >= _MOST_ENTRIES or len(self._by_layouts) >= _MOST_ENTRIES:
            self._by_addresses.clear()
            self._by_layouts.clear()
        seen = self._by_layouts.get(layouts)
        if seen is None or not seen[0](*tensors):
            try:
                guards = self._torch._C._dynamo.guards.TensorGuards(
                    *tensors,
                    dynamic_dims_sizes=[list(x.shape) for x in tensors],
                    dynamic_dims_strides=[list(x.stride()) for x in tensors],
                )
            except (AttributeError, TypeError):
                return
            seen = self._by_layouts[layouts] = guards.check, any(x.requires_grad for x in tensors), layouts
        self._by_addresses[addresses] = seen
