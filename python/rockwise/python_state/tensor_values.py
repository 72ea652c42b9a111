"""Counts the changes to the PyTorch tensors that a trace has taken values from.

PyTorch's version counter misses a write through `.data`, NumPy or a foreign kernel, so only the values can tell.
Reading them waits for the GPU, so that is done only for the tensors that a trace really used.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import re
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from rockwise.base.errors import UnsupportedError

_DESCRIBING_METHODS = re.compile(r"size|dim|numel|stride|__len__|__hash__|data_ptr|element_size|is_(contig|float)\w+")
_VIEWING_PROPERTIES = frozenset(["data", "T", "mT", "H", "mH", "real", "imag", "_base", "__cuda_array_interface__"])


@dataclasses.dataclass
class _Seen:
    label: str
    digest: object
    changes: int = 0


_SEEN: dict[int, _Seen] = {}  # By the id of a tensor, while it lives.


def count_changes(tensor: Any) -> int:
    """Since a trace first used its values. So it is 0 just before that and just after."""
    if (seen := _SEEN.get(id(tensor))) is None:
        return 0
    if (digest := _digest(tensor, seen.label)) != seen.digest:
        seen.changes += 1
        seen.digest = digest
    return seen.changes


def is_tensor(value: Any) -> bool:
    return (torch := sys.modules.get("torch")) is not None and issubclass(type(value), torch.Tensor)


@contextlib.contextmanager
def noting_uses(tensors: Sequence[tuple[Any, str]]) -> Iterator[None]:
    """For the run of code that can reach these tensors. Each comes with its name."""
    if not tensors:
        yield
        return
    torch = sys.modules["torch"]
    is_off = torch._C._is_torch_function_all_disabled()
    with torch._C._EnableTorchFunction() if is_off else contextlib.nullcontext(), _noting_mode(torch)(tensors):
        yield


@functools.cache
def _noting_mode(torch: Any) -> Any:
    class Noting(torch.overrides.TorchFunctionMode):
        def __init__(self, tensors: Sequence[tuple[Any, str]]) -> None:
            self.tensors = tensors

        def __torch_function__(self, function: Any, types: Any, positional: Any = (), named: Any = None) -> Any:
            if _may_read_values(function):
                for used in filter(is_tensor, torch.utils._pytree.tree_leaves((positional, named))):
                    # Some aliases, such as `Parameter(tensor)`, are made by no function that this mode sees.
                    itself = [x for x in self.tensors if x[0] is used]
                    for tensor, label in itself[:1] or [x for x in self.tensors if _share_memory(x[0], used)]:
                        _note(tensor, label)
            return function(*positional, **(named or {}))

    return Noting


def _share_memory(first: Any, second: Any) -> bool:
    try:
        ours, theirs = first.untyped_storage(), second.untyped_storage()
        return ours.device.type != "meta" and 0 <= theirs.data_ptr() - ours.data_ptr() < ours.nbytes()
    except (RuntimeError, NotImplementedError):  # One has no plain storage.
        return False


def _may_read_values(function: Any) -> bool:
    if (name := getattr(function, "__name__", "")) == "__get__":
        descriptor = function.__self__
        return getattr(descriptor, "fget", descriptor).__name__ in _VIEWING_PROPERTIES
    return not _DESCRIBING_METHODS.fullmatch(name)


def _note(tensor: Any, label: str) -> None:
    _refuse_in_a_capture(tensor, label)
    if id(tensor) not in _SEEN:
        _SEEN.setdefault(id(tensor), _Seen(label, _digest(tensor, label)))
        weakref.finalize(tensor, _SEEN.pop, id(tensor), None)


def _refuse_in_a_capture(tensor: Any, label: str) -> None:
    if tensor.is_cuda and sys.modules["torch"].cuda.is_current_stream_capturing():
        raise UnsupportedError(
            f"Python reads the values of {label}, which a CUDA graph cannot repeat; pass that tensor as an argument"
        )


def _digest(tensor: Any, label: str) -> object:
    _refuse_in_a_capture(tensor, label)
    if tensor.is_meta:
        return None
    torch = sys.modules["torch"]
    try:
        with torch.utils._python_dispatch._disable_current_modes():
            flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
            flat.view(tensor.shape).copy_(tensor.detach().to_dense())
            return hashlib.sha256(flat.view(torch.uint8).numpy()).digest()
    except (RuntimeError, TypeError):  # It has no plain bytes, so it counts as changed each time.
        return object()
