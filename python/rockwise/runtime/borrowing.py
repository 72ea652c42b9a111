"""Keeps a call in order with the arrays of libraries other than the one on whose stream it runs."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from rockwise.runtime.device import open_device
from rockwise.runtime.memory import HOST, Device

_releaser = ThreadPoolExecutor(1, "rockwise-dlpack")  # Its thread starts with its first job.
_held_for_graphs: list[object] = []  # A captured graph may be replayed at any time.


class Borrowed:
    """The other libraries' streams, and the DLPack capsules, which may own their memory."""

    def __init__(self, device: Device, stream: int, other_streams: set[int], capsules: list[object]) -> None:
        """The call's stream waits for what the others hold now."""
        self._stream, self._capsules = stream, capsules
        self._context = None if device == HOST else open_device(device)
        # A capture cannot depend on work outside it, and what it records does not run now.
        self._is_capturing = bool(self._context and stream and self._context.is_capturing(stream))
        self._other_streams = [] if self._is_capturing else sorted(other_streams - {stream})
        for other in self._other_streams if self._context else ():
            self._context.order_streams(other, stream)  # type: ignore[union-attr]

    def give_back(self, *, wrote_to_a_capsule: bool) -> None:
        """The other streams wait for the call, and the capsules live until it has ended."""
        if self._context is None:
            return
        for other in self._other_streams:
            self._context.order_streams(self._stream, other)
        if self._is_capturing:
            _held_for_graphs.extend(self._capsules)
        elif wrote_to_a_capsule:  # DLPack has no way to make the producer's stream wait, so the host does.
            self._context.mark(self._stream)()
        elif self._capsules:
            _releaser.submit(_release, self._context.mark(self._stream), self._capsules)


def _release(wait: Callable[[], None], capsules: list[object]) -> None:
    wait()
    capsules.clear()
