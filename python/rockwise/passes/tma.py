"""Recognises the copies that TMA can make, and derives their tensor maps and boxes from the views."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from mlir import ir

from rockwise.abi.description import Formula, Operand
from rockwise.base.dtypes import as_dtype
from rockwise.ir.attributes import get_attribute
from rockwise.ir.description import host_formula, signature_of
from rockwise.ir.dialect import RockOp
from rockwise.ir.facts import Agreement, agreement_on, convergence_at
from rockwise.ir.indices import as_number
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number
from rockwise.ir.rules.instructions import MAX_TMA_RANK
from rockwise.ir.structure import defining_op
from rockwise.ir.views import View, alignment_of
from rockwise.layout import expr
from rockwise.layout.analysis import coordinates_of, enumerate_index
from rockwise.layout.expr import Index
from rockwise.layout.im2col import Im2col, find_im2col
from rockwise.layout.maps import Less, locate
from rockwise.layout.tiles import ATOM_LINES, CHUNK_BYTES, SWIZZLE_WIDTHS, swizzle_address
from rockwise.layout.transforms import Embed, Unmerge, row_major_strides
from rockwise.passes.tile_copies import pads_with_zero_bits
from rockwise.targets.archs import MOST_PIECES

MAX_BOX = 256
MAX_SIZE = 2**30  # Coordinates are signed 32-bit numbers, and a box may hang over the end.
MAX_STRIDE_BYTES = 2**40  # Exclusive.
LDS_ALIGNMENT = 128
_PIECES = ("row of pieces", "column of pieces")


@dataclass(frozen=True)
class Window:
    """A 2-D tile of a strided array. Dimensions are in TMA's order: the contiguous one, the tile's other, the rest.

    The tile may be made of equal pieces that lie apart, such as lines of an image. `origin` then depends on the piece.
    """

    view: View
    inner_axis: int  # The axis of the tile that is contiguous.
    sizes: list[Index]
    strides: list[Index]
    origin: list[Index]
    piece: tuple[int, ...]  # Its shape.
    im2col: Im2col | None = None  # If the tile's lines are pixels of one tap. That replaces `origin`.

    def tensor_map(self, kernel: KernelFunction, width: int, lines: int, swizzle_bytes: int) -> ir.Value:
        """The kernel argument for boxes of this size."""
        meaning = kernel.meaning(ir.BlockArgument(self.view.buffer).arg_number)
        fields = {
            "array": meaning["array"],
            "offset": meaning.get("offset"),
            "dtype": self.view.dtype.name,
            "sizes": [host_formula(size) for size in self.sizes],
            "strides": [host_formula(stride) for stride in self.strides[1:]],
            "box": [width, lines] + [1] * (len(self.sizes) - 2),
            "swizzle_bytes": swizzle_bytes,
            "traversals": self.im2col and [list(x) for x in self.im2col.traversals],
        }
        return kernel.argument(ir.Type.parse("!llvm.ptr"), tensor_map=fields)

    def coordinates(self, kernel: KernelFunction, position: Sequence[Index]) -> list[Number]:
        """Of the box that starts at this position in the tile, and then any offsets of its tap."""
        indices = self.im2col.coordinates(position) + self.im2col.offsets if self.im2col else self._corner(position)
        moved = list(map(as_number, indices))
        if kernel.index_bits == 32:
            return moved
        return [x.minimum(MAX_SIZE).maximum(-MAX_SIZE) for x in moved]  # What is out of range must stay so in 32 bits.

    def _corner(self, position: Sequence[Index]) -> list[Index]:
        numbers, shifts = {}, list(position)
        for axis, (length, whole) in enumerate(zip(self.piece, self.view.shape, strict=True)):
            if length < whole:
                numbers[_PIECES[axis]], shifts[axis] = position[axis] // length, position[axis] % length
        pairs = itertools.zip_longest(self.origin, shifts[:: -1 if self.inner_axis else 1], fillvalue=0)
        return [expr.bind(start, numbers) + shift for start, shift in pairs]


def span_guard(operand: Operand) -> Formula:
    """Where this holds, no view of the operand has a stride that a tensor map cannot."""
    return f"{operand.name}.span <= {MAX_STRIDE_BYTES // as_dtype(operand.dtype).bytes}"


def _strides_fit(array: str, kernel: KernelFunction) -> bool:
    """A 32-bit kernel's do, and so do those of a workspace, which is dense."""
    operand = next((x for x in signature_of(kernel.module) if x.name == array), None)
    guards = get_attribute(kernel.module, "rock.guards", ())
    return kernel.index_bits == 32 or operand is None or span_guard(operand) in guards


def _sizes_and_strides(view: View, kernel: KernelFunction) -> tuple[list[Index], list[Index]] | None:
    """Of the strided array under a tile, if it has one."""
    bottom = view.stack[-1]
    base = bottom.transforms[0]
    is_array = defining_op(view.buffer) is None and "array" in kernel.meaning(ir.BlockArgument(view.buffer).arg_number)
    is_strided = len(bottom.transforms) == 1 and isinstance(base, Embed | Unmerge) and len(base.upper) <= MAX_TMA_RANK
    if not (is_array and is_strided and len(view.shape) == 2 and alignment_of(view.buffer) % CHUNK_BYTES == 0):
        return None
    if not _strides_fit(kernel.meaning(ir.BlockArgument(view.buffer).arg_number)["array"], kernel):
        return None
    weights = base.parameters if isinstance(base, Embed) else row_major_strides(base.parameters)
    return [dim.size or 0 for dim in bottom.upper], [weights[base.upper.index(dim.name)] for dim in bottom.upper]


def find_window(view: View, kernel: KernelFunction, piece: Sequence[int] = ()) -> Window | None:
    """With no `piece`, the tile must be in one."""
    if (array := _sizes_and_strides(view, kernel)) is None:
        return None
    (sizes, strides), piece = array, tuple(piece or view.shape)
    tile = [expr.variable(f"axis {axis}", below=length) for axis, length in enumerate(piece)]
    numbers = [expr.variable(name, below=x // y) for name, x, y in zip(_PIECES, view.shape, piece, strict=True)]
    position = [number * length + inside for number, length, inside in zip(numbers, piece, tile, strict=True)]
    places = locate(view.stack[:-1], position).coordinates
    origin = [expr.bind(place, {unknown.name: 0 for unknown in expr.variables(*tile)}) for place in places]
    moves = [place - start for place, start in zip(places, origin, strict=True)]
    # The tile's axes must be two of the array's, and the array's own edges must be the only ones.
    edges = [Less(-1, place) for place in places] + list(map(Less, places, sizes))
    if sum(move != 0 for move in moves) != max(sum(axis != 0 for axis in tile), 1):
        return None
    if not all(axis in moves for axis in tile):  # A single line takes any dimension that stands still.
        return None
    if not all(condition in edges for condition in view.locate(position).conditions):
        return None
    dims = [moves.index(axis) for axis in tile]
    inner_axis = next((axis for axis in (1, 0) if strides[dims[axis]] == 1 and tile[axis] != 0), None)
    if inner_axis is None:
        return None
    order = [dims[inner_axis], dims[1 - inner_axis], *(dim for dim in range(len(sizes)) if dim not in dims)]
    sizes, strides, origin = ([values[dim] for dim in order] for values in (sizes, strides, origin))
    return _if_describable(Window(view, inner_axis, sizes, strides, origin, piece))


def _im2col_window(view: View, kernel: KernelFunction) -> Window | None:
    array = _sizes_and_strides(view, kernel) if len(view.stack) > 1 else None
    if array is None or (found := find_im2col(view.stack[:-1])) is None:
        return None
    sizes, strides = ([values[dim] for dim in found.dims] for values in array)
    window = Window(view, 1 - found.pixel_axis, sizes, strides, [found.channel], view.shape, found)
    return _if_describable(window) if strides[0] == 1 else None


def _if_describable(window: Window) -> Window | None:
    sizes, strides, element_bytes = window.sizes, window.strides, window.view.dtype.bytes
    sizes_fit = all(expr.bounds(size)[0] >= 1 and expr.bounds(size)[1] <= MAX_SIZE for size in sizes)
    starts = [window.origin[0], *strides[1:]]
    are_aligned = all(expr.divisor(x) * element_bytes % CHUNK_BYTES == 0 for x in starts)
    are_known = all(host_formula(x) is not None for x in sizes + strides)
    are_forward = all(expr.bounds(stride)[0] >= 0 for stride in strides)
    return window if sizes_fit and are_aligned and are_known and are_forward else None


def window_to_load(view: View, kernel: KernelFunction) -> Window | None:
    """In as few pieces as can be, along either axis."""
    if (window := find_window(view, kernel) or _im2col_window(view, kernel)) is not None or len(view.shape) != 2:
        return window
    for count, axis in itertools.product(range(2, MOST_PIECES + 1), range(2)):
        piece = [size // count if each == axis else size for each, size in enumerate(view.shape)]
        if view.shape[axis] % (count * ATOM_LINES) == 0 and (window := find_window(view, kernel, piece)):
            return window
    return None


@dataclass(frozen=True)
class TileLoad:
    """A tile as boxes of `lines` x `width`.

    When all blocks of the cluster want the same tile, each of these `senders` multicasts its share to all.
    """

    window: Window
    width: int
    lines: int
    swizzle_bytes: int
    senders: int

    def box_position(self, box: Index) -> list[Index]:
        per_slab = self.window.view.shape[1 - self.window.inner_axis] // self.lines
        position = [box % per_slab * self.lines, box // per_slab * self.width]
        return position if self.window.inner_axis == 1 else position[::-1]

    @property
    def boxes(self) -> int:
        rows, columns = self.window.view.shape
        return rows * columns // (self.lines * self.width)


def plan_tile_load(load: RockOp, kernel: KernelFunction) -> TileLoad | None:
    window, dest = window_to_load(View.of(load.source), kernel), View.of(load.dest)
    if window is None or not pads_with_zero_bits(load):
        return None
    tile = coordinates_of(dest.stack)
    (offset,), conditions = dest.locate(tile)
    offsets = enumerate_index(offset, tile if window.inner_axis == 1 else tile[::-1])
    if conditions or offsets is None:
        return None
    addresses, element_bytes = offsets * dest.dtype.bytes, dest.dtype.bytes
    _, lines, length = addresses.shape
    piece_length, piece_lines = window.piece[window.inner_axis], window.piece[1 - window.inner_axis]
    is_common = min(agreement_on(load.source), convergence_at(load.operation)) == Agreement.CLUSTER
    for swizzle_bytes in (*SWIZZLE_WIDTHS, 0):
        width = swizzle_bytes // element_bytes or length
        alignment = ATOM_LINES * swizzle_bytes or LDS_ALIGNMENT
        if piece_length % width or width > MAX_BOX or width * element_bytes % CHUNK_BYTES:
            continue
        starts = np.repeat(addresses[:, :1, ::width], width, axis=2)
        plain = starts + (np.arange(lines)[:, None] * width + np.arange(length) % width) * element_bytes
        if (starts % alignment).any() or alignment_of(dest.buffer) % alignment:
            continue
        if np.array_equal(swizzle_address(plain, swizzle_bytes or CHUNK_BYTES), addresses):
            heights = [
                x for x in range(MAX_BOX, 0, -1) if piece_lines % x == 0 and x * width * element_bytes % alignment == 0
            ]
            for senders in (kernel.cluster if is_common else 1, 1):
                for height in heights:
                    if (lines // height) * (length // width) % senders == 0:
                        return TileLoad(window, width, height, swizzle_bytes, senders)
    return None
