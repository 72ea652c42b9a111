"""The stacks that kernels use again and again: windows, permutations and the layouts of shared tiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rockwise.layout.builders import BottomUpBuilder, TopDownBuilder
from rockwise.layout.expr import Index
from rockwise.layout.maps import Stack
from rockwise.layout.transforms import LayoutError

SWIZZLE_WIDTHS = (128, 64, 32)
CHUNK_BYTES = 16  # What a swizzle moves as one.
SWIZZLE_ALIGNMENT = 1024  # The pattern of the widest swizzle repeats after this many bytes.


def axis_names(rank: int) -> list[str]:
    return ["row", "column"] if rank == 2 else [f"d{axis}" for axis in range(rank)]


def named(shape: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(axis_names(len(shape)), shape, strict=True))


def row_major(shape: Sequence[Index]) -> Stack:
    return TopDownBuilder(**named(shape)).unmerge("offset", *named(shape)).build()


def permuted(shape: Sequence[Index], axes: Sequence[int]) -> Stack:
    """A view of `shape` whose axis i is the lower axis `axes[i]`."""
    names = axis_names(len(shape))
    return BottomUpBuilder(**named(shape)).build(*(names[axis] for axis in axes))


def selected(shape: Sequence[Index], indices: Sequence[Index]) -> Stack:
    """A view of `shape` with its leading axes held at `indices`, which must be in range."""
    builder = BottomUpBuilder(**named(shape))
    for name, index in zip(named(shape), indices, strict=False):
        builder.const_dim(name, index)
    return builder.build()


def window(shape: Sequence[Index], origin: Sequence[Index], tile: Sequence[int]) -> Stack:
    """The `tile` of the last axes of `shape` that starts at `origin`. What lies outside `shape` is invalid."""
    leading = len(shape) - len(tile)
    sizes = [1] * leading + list(tile)
    builder = BottomUpBuilder(**named(shape))
    for name, begin, size in zip(named(shape), origin, sizes, strict=True):
        builder.slice(name, begin, begin + size)
    return (selected(sizes, [0] * leading) if leading else ()) + builder.build()


def swizzled(shape: Sequence[int], contiguous_axis: int, element_bytes: int, swizzle_bytes: int) -> Stack:
    """A 2-D tile as TMA and wgmma know it, which also spares other readers their bank conflicts.

    The contiguous axis is cut into slabs of `swizzle_bytes`, which lie one after another. Within a slab, each
    line's 16-byte chunks are permuted by the line's position in its group of 8.
    """
    along, across = ("column", "row") if contiguous_axis == 1 else ("row", "column")
    slabs, rest = divmod(shape[contiguous_axis] * element_bytes, swizzle_bytes)
    if rest:
        raise LayoutError(f"a line of {shape[contiguous_axis]} elements is no multiple of {swizzle_bytes} bytes")
    chunks = swizzle_bytes // CHUNK_BYTES
    builder = TopDownBuilder(**named(shape))
    builder.merge(along, slab=slabs, chunk=chunks, element=CHUNK_BYTES // element_bytes).below()
    if chunks > 1:
        builder.xor("chunk", by=across, step=8 // chunks, period=chunks).below()
    return builder.unmerge("offset", "slab", across, "chunk", "element").build()


def widest_swizzle(line_bytes: int) -> int:
    """The widest slab that divides a line. A slab of one chunk has no swizzle."""
    return next((width for width in SWIZZLE_WIDTHS if line_bytes % width == 0), CHUNK_BYTES)


def swizzle_address(address: Any, swizzle_bytes: int) -> Any:
    """The hardware's swizzle of a byte address. It is its own inverse."""
    return address ^ (address // 128 % (swizzle_bytes // CHUNK_BYTES) * CHUNK_BYTES)


def rotated(shape: Sequence[int], contiguous_axis: int, pack: int, stride: int) -> Stack:
    """A 2-D tile stored as [packs, lines, pack], where pack number p starts its lines `stride * p` further on.

    The contiguous axis is k in a GEMM, and `pack` is its k packing. A stride of 0 is no rotation.
    """
    along, across = ("column", "row") if contiguous_axis == 1 else ("row", "column")
    lines, (packs, rest) = shape[1 - contiguous_axis], divmod(shape[contiguous_axis], pack)
    if rest:
        raise LayoutError(f"a line of {shape[contiguous_axis]} elements does not split into packs of {pack}")
    builder = TopDownBuilder(**named(shape)).merge(along, pack=packs, element=pack).below()
    if stride:
        # The pack number is needed twice, but a dimension is read once: Embed keeps a copy of it in the high digit.
        reach = lines * -(-(lines + stride * packs) // lines)
        builder.embed("both", packs * reach, **{"pack": reach + stride, across: 1}).below()
        builder.merge("both", pack=packs, **{across: reach}).below().broadcast(across, lines).below()
    return builder.unmerge("offset", "pack", across, "element").build()
