"""A weight of 4-bit or 8-bit codes, in the layout that the GEMM unpacks. Users save it, so the layout is fixed.

`words[step, n // 8]` holds 128 columns of 8 rows, as i32[bits // 4, 8, 4, 4] over (part, row, lane, word). A word holds
pairs of neighbouring codes: the first ones in its low half, and the second ones in its high half, lowest bits first.
Within a step, the column is the number with the digits (part, word, pair, lane, half). So 16 bytes are what one thread
gives NVIDIA's matrix instructions, and one shift and one mask turn a word into two 16-bit floats.
"""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from rockwise.base.errors import ArgumentError
from rockwise.runtime.device_array import DeviceArray
from rockwise.runtime.libraries import as_host_array, gpu_number
from rockwise.runtime.transfers import to_device

STEP = 128  # Columns are padded to a multiple of this.
LINE_ROWS = 8
LANES = 4
LANE_WORDS = 4
ROW_MULTIPLE = 16  # Rows are padded to a multiple of this, so that a line of zero points is made of whole vectors.


class PackedWeight(NamedTuple):
    """What `pack_weight` gives, and `linear` takes. It stands for an n x k matrix."""

    words: Any
    scales: Any  # (groups, padded rows)
    zeros: Any  # Alike, in u8 or f32. None stands for 2^(bits - 1).
    order: Any  # The matrix's column that each packed column is. None if they are in order.
    n: int
    k: int
    group_size: int
    bits: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.n, self.k

    def to(self, device: Any) -> PackedWeight:
        """On another device: "cpu", "cuda", "cuda:1" or the number of a GPU. PyTorch's tensors stay tensors."""
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(self.words, torch.Tensor):
            return self._with_each_array(lambda x: x.to(torch.device(device)))
        if (number := gpu_number(device)) is None:
            return self._with_each_array(as_host_array)
        return self._with_each_array(lambda x: to_device(as_host_array(x), device=number))

    def _with_each_array(self, change: Any) -> PackedWeight:
        return self._replace(**{x: change(y) for x, y in zip(self._fields[:4], self, strict=False) if y is not None})

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self.words, DeviceArray):  # It cannot be pickled, so it goes by way of the host.
            return PackedWeight.to, (self.to("cpu"), self.words.__dlpack_device__()[1])
        return PackedWeight, tuple(self)

    def __repr__(self) -> str:
        return f"PackedWeight(shape={self.shape}, bits={self.bits}, group_size={self.group_size})"


PackedWeight.__module__ = PackedWeight.to.__module__ = "rockwise"  # Pickles hold this name.


def line_words(bits: int) -> int:
    return LINE_ROWS * STEP * bits // 32


def padded_rows(n: int) -> int:
    return -(-n // ROW_MULTIPLE) * ROW_MULTIPLE


def checked_bits(bits: Any) -> int:
    if bits not in (4, 8):
        raise ArgumentError(f"bits must be 4 or 8, not {bits!r}")
    return int(bits)
