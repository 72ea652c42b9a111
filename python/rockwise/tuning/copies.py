"""Scratch arrays that are copies of a caller's, for a kernel whose data may hold indices and lengths."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rockwise.kernels.family import Buffer, Trial
from rockwise.runtime.kernel_call import KernelCall
from rockwise.tuning.gpu import Gpu
from rockwise.tuning.keys import parts_of
from rockwise.tuning.scratch import Scratch


class Copies(Scratch):
    """Each has its original's strides and alignment. An array that has no original holds zeros."""

    def __init__(self, gpu: Gpu, trial: Trial) -> None:
        super().__init__(gpu, trial)
        self._originals, self._bytes = dict[int, Any](), dict[int, Any]()
        for buffer in (x for x in parts_of(trial.problem) if isinstance(x, Buffer)):
            if (address := (trial.originals or {}).get(array := buffer.array)) is not None:
                (low, high), origin = buffer.layout.byte_range, self.extents[array].origin * buffer.dtype.bytes
                self._originals[array] = gpu.bytes_at(address + low, high - low)
                self._bytes[array] = self.arrays[array].view(gpu.torch.uint8)[:, origin + low : origin + high]

    def fill(self, shaped: Callable[[Any], Any] = lambda normal: normal) -> None:
        for array, rows in self.arrays.items():
            rows.view(self.gpu.torch.uint8).zero_()
            if array in self._originals:
                self._bytes[array].copy_(self._originals[array])

    def launcher(self, call: KernelCall) -> Callable[[int], None]:
        """A length or an index that is updated in place would run away over many launches, so each restores it."""
        launch, operands = super().launcher(call), zip(call.binding.signature, call.views, strict=True)
        updated = [(view.array, view.layout.dtype) for operand, view in operands if operand.role == "inout"]
        restored = [array for array, dtype in updated if not dtype.is_float and dtype.bytes > 1]

        def restore_and_launch(number: int) -> None:
            for array in restored:
                self._bytes[array][number].copy_(self._originals[array])
            launch(number)

        return restore_and_launch
