"""A row of a convolution suite. Its columns have cuDNN's letters."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

from rockwise.api.conv_geometry import DIRECTIONS, DTYPES, LAYOUTS, ConvGeometry, conv_geometry
from rockwise.tuning.suite_files import Column, SuiteFormat, dtype_among, one_of, positive_integer, whole_number


@dataclass(frozen=True)
class ConvRow:
    name: str
    group: str
    dtype: str  # A dtype's name, or tf32.
    n: int
    c: int
    h: int
    w: int
    k: int
    r: int
    s: int
    stride: tuple[int, ...]
    pad: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    layout: str
    direction: str

    def __post_init__(self) -> None:
        self.geometry()  # Cells that do not fit together fail while the file is read.

    def geometry(self) -> ConvGeometry:
        options = self.stride, self.pad, self.dilation, self.groups, self.layout, self.direction
        return conv_geometry(self.n, (self.h, self.w), self.c, self.k, (self.r, self.s), self.dtype, *options)


def _for_each_axis(read: Callable[[str], int]) -> Callable[[str], tuple[int, ...]]:
    return lambda text: tuple(map(read, re.split(" ?[xX\u00d7] ?", text)))


CONV_FORMAT = SuiteFormat(
    name="conv",
    columns={
        "dtype": Column(dtype_among(*DTYPES)),
        **dict.fromkeys("nchwkrs", Column(positive_integer)),
        "stride": Column(_for_each_axis(positive_integer), default="1"),
        "pad": Column(_for_each_axis(whole_number), default="0"),
        "dilation": Column(_for_each_axis(positive_integer), default="1"),
        "groups": Column(positive_integer, default="1"),
        "layout": Column(one_of(*LAYOUTS), default="nhwc"),
        "direction": Column(one_of(*DIRECTIONS), default="forward"),
    },
    problem=ConvRow,
)
