"""Where the batches, rows and columns of a convolution's GEMM lie in its result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rockwise.base.symbolic import Size
from rockwise.kernels.convolution.loads import length_names
from rockwise.kernels.convolution.windows import phase_counts
from rockwise.kernels.scheduling import sizes_of
from rockwise.layout.strided import StridedMap, SubAxis
from rockwise.ops.convolution.products import Geometry
from rockwise.runtime.memory import row_major_strides


class Result(NamedTuple):
    shape: tuple[Size, ...]  # (batch, channels, pixels...)
    geometry: Geometry
    groups: Size

    @property
    def lengths(self) -> Sequence[Size]:
        """Of one phase, along each axis of the images' pixels."""
        return sizes_of(StridedMap(tuple(self._pixels())))

    @property
    def sizes(self) -> dict[str, Size]:
        return dict(zip(length_names(self.geometry), self.lengths, strict=True))

    def arrangement(self, line: int | None, has_pixels_last: bool) -> StridedMap:
        """With a line, the other axes of pixels are batches."""
        pixels, (_, plane, *strides) = self._pixels(), row_major_strides(self.shape)
        along = [x for number, axis in enumerate(pixels) if line in (None, number) for x in axis]
        others = [x for number, axis in enumerate(pixels) if line not in (None, number) for x in axis]
        phases = list(map(SubAxis, phase_counts(self.geometry)[1:], strides))
        channels = SubAxis(self.shape[1] // self.groups, plane)
        batches = [*others, SubAxis(self.groups, channels.size * plane), *phases]
        return StridedMap.of([batches, *[along, [channels]][:: -1 if has_pixels_last else 1]])

    def _pixels(self) -> list[tuple[SubAxis, ...]]:
        images, _, *others = map(SubAxis, self.shape, row_major_strides(self.shape))
        if not self.geometry.axes:
            return [(images, *others)]
        pairs = zip([images, *others], phase_counts(self.geometry), strict=True)
        return [(SubAxis(axis.size // phases, axis.stride * phases),) for axis, phases in pairs]
