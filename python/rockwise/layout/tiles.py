"""The stacks that kernels use again and again: windows, permutations and the layouts of shared tiles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from rockwise.layout.builders import BottomUpBuilder, TopDownBuilder
from rockwise.layout.expr import Index, ceil_div
from rockwise.layout.maps import Stack
from rockwise.layout.transforms import LayoutError, product

SWIZZLE_WIDTHS = (128, 64, 32)
ATOM_LINES = 8  # A swizzle repeats after this many lines.
CHUNK_BYTES = 16  # What a swizzle moves as one.
SWIZZLE_ALIGNMENT = 1024  # The pattern of the widest swizzle repeats after this many bytes.
PIECE_LINES, PIECE_SCALES = 128, 4  # The block scales that one copy moves to tensor memory.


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


def broadcast(shape: Sequence[Index], to: Sequence[Index]) -> Stack:
    """A view that repeats `shape` along each axis until it has the shape `to`."""
    builder = BottomUpBuilder(**named(shape))
    for (name, size), wanted in zip(named(shape).items(), to, strict=True):
        if size != wanted:
            builder.broadcast(name, wanted)
    return builder.build(*named(shape))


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


def swizzled(
    shape: Sequence[int],
    contiguous_axis: int,
    element_bytes: int,
    swizzle_bytes: int,
    bank_bytes: int = 128,
    *,
    flips: int = 0,
) -> Stack:
    """A 2-D tile as TMA and wgmma know it, which also spares other readers their bank conflicts.

    The contiguous axis is cut into slabs of `swizzle_bytes`, which lie one after another. Within a slab, each
    line's 16-byte chunks are permuted by the line's position in its group. Lines that lie side by side in one pass
    over the banks, which is `bank_bytes` long, share a permutation.

    Every other group of `flips` lines also swaps the halves of each slab. TMA and wgmma do not know that.
    """
    along, across = ("column", "row") if contiguous_axis == 1 else ("row", "column")
    slabs, rest = divmod(shape[contiguous_axis] * element_bytes, swizzle_bytes)
    if rest:
        raise LayoutError(f"a line of {shape[contiguous_axis]} elements is no multiple of {swizzle_bytes} bytes")
    chunks = swizzle_bytes // CHUNK_BYTES
    builder = TopDownBuilder(**named(shape))
    builder.merge(along, slab=slabs, chunk=chunks, element=CHUNK_BYTES // element_bytes).below()
    if chunks > 1:
        builder.xor("chunk", by=across, step=bank_bytes // swizzle_bytes, period=chunks).below()
    if flips and chunks > 2:
        builder.merge("chunk", half=2, rest=chunks // 2).below().xor("half", by=across, step=flips, period=2).below()
        builder.unmerge("chunk", "half", "rest").below()
    return builder.unmerge("offset", "slab", across, "chunk", "element").build()


def for_transposing_reads(shape: Sequence[int], contiguous_axis: int) -> Stack:
    """A 2-D tile of 16-bit elements, whose lines have a multiple of 16, without conflicts under AMD's transposing read.

    Half a wave reads 32 bytes from each of eight lines: 0 to 7, or 0 to 3 and 8 to 11. For a 32 x 32 instruction
    it reads 64 bytes from each of four. Those must fall in different parts of the 256 bytes of the banks.
    Lines of 128 bytes or more also suit plain reads of 16 bytes from each.
    """
    along, across = ("column", "row") if contiguous_axis == 1 else ("row", "column")
    parts, builder = math.gcd(shape[contiguous_axis] // 16, 4), TopDownBuilder(**named(shape))
    high, low = max(parts // 2, 1), min(parts, 2)
    builder.merge(along, slab=shape[contiguous_axis] // (16 * parts), high=high, low=low, chunk=2, element=8).below()
    if parts == 1 and shape[1 - contiguous_axis] % 16 == 0:
        builder.merge(across, eight=shape[1 - contiguous_axis] // 8, four=2, line=4).below()
        builder.xor("four", by="eight", step=1, period=2).below().unmerge(across, "eight", "four", "line").below()
    for name, step in [("low", 4), ("low", 8)] * (low > 1) + [("high", 2), ("chunk", 8)] * (high > 1):
        builder.xor(name, by=across, step=step, period=2).below()
    return builder.unmerge("offset", "slab", across, "high", "low", "chunk", "element").build()


def for_transposing_writes(shape: Sequence[int], contiguous_axis: int, element_bytes: int, read_bytes: int) -> Stack:
    """A 2-D tile that threads transpose on its way in, so that neighbours write lines that lie a vector apart.

    Where several lines fit in the banks, those lines take different places. Reads of `read_bytes` meet no conflict.
    """
    along, across = ("column", "row") if contiguous_axis == 1 else ("row", "column")
    slab_bytes = widest_swizzle(line_bytes := shape[contiguous_axis] * element_bytes)
    side_by_side, vector, lines = 128 // slab_bytes, CHUNK_BYTES // element_bytes, shape[1 - contiguous_axis]
    builder, chunks = TopDownBuilder(**named(shape)), slab_bytes // read_bytes
    builder.merge(along, slab=line_bytes // slab_bytes, chunk=chunks, element=read_bytes // element_bytes).below()
    builder.xor("chunk", by=across, step=side_by_side, period=chunks).below()
    if 1 < side_by_side <= vector and lines % vector == 0:
        builder.merge(across, vector=lines // vector, line=vector).below()
        builder.xor("line", by="vector", step=1, period=side_by_side).below().unmerge(across, "vector", "line").below()
    return builder.unmerge("offset", "slab", across, "chunk", "element").build()


def in_pieces(shape: Sequence[int]) -> Stack:
    """Block scales of (lines, blocks of k) as tcgen05 copies them: in pieces, which follow each other along the lines.

    Within a piece, lines that lie 32 apart share a chunk.
    """
    lines, scales = shape
    if lines % PIECE_LINES or scales % PIECE_SCALES:
        raise LayoutError(f"{lines} x {scales} scales are no whole pieces of {PIECE_LINES} x {PIECE_SCALES}")
    builder = TopDownBuilder(**named(shape)).merge("row", piece=lines // PIECE_LINES, quarter=4, line=32)
    builder.merge("column", group=scales // PIECE_SCALES, scale=PIECE_SCALES).below()
    return builder.unmerge("offset", "group", "piece", "line", "quarter", "scale").build()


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
    if stride := stride % lines:
        # The pack number is needed twice, but a dimension is read once: Embed keeps a copy of it in the high digit.
        reach = lines * -(-(lines + stride * packs) // lines)
        builder.embed("both", packs * reach, **{"pack": reach + stride, across: 1}).below()
        builder.merge("both", pack=packs, **{across: reach}).below().broadcast(across, lines).below()
    return builder.unmerge("offset", "pack", across, "element").build()


def spread(shape: Sequence[int], threads: int, vector: int, contiguous_axis: int) -> Stack:
    """From (thread, register) to a tile: neighbouring threads take neighbouring vectors, round after round.

    In the last round, the threads that are left over hold nothing.
    """
    sizes = named(shape)
    along = list(sizes)[contiguous_axis]
    if sizes[along] % vector:
        raise LayoutError(f"a line of {sizes[along]} elements does not split into vectors of {vector}")
    digits = {name: size for name, size in sizes.items() if name != along} | {"chunk": sizes[along] // vector}
    vectors = product(list(digits.values()))
    rounds = ceil_div(vectors, threads)
    builder = TopDownBuilder(thread=threads, register=rounds * vector)
    builder.merge("register", round=rounds, element=vector).below().unmerge("vector", "round", "thread").below()
    if rounds * threads > vectors:
        builder.pad("vector", 0, rounds * threads - vectors).below()
    return builder.merge("vector", **digits).below().unmerge(along, "chunk", "element").build(*sizes)


def blocked(
    shape: Sequence[int],
    threads: int,
    threads_along: Sequence[int],
    vector: Sequence[int],
    thread_order: Sequence[int] | None = None,
    register_order: Sequence[int] | None = None,
) -> Stack:
    """From (thread, register) to a tile: a grid of threads, each with a `vector` block, repeats to cover it.

    The orders list the axes from slowest to fastest. What overhangs the tile, and any spare thread, holds nothing.
    """
    names, axes = axis_names(len(shape)), range(len(shape))
    repeats = [ceil_div(shape[axis], threads_along[axis] * vector[axis]) for axis in axes]
    if (spare := threads - product(threads_along)) < 0:
        raise LayoutError(f"a grid of {list(threads_along)} threads does not fit a block of {threads}")
    builder = TopDownBuilder(thread=threads, register=product(repeats) * product(vector))
    if spare:
        builder.pad("thread", 0, spare).below()
    builder.merge("thread", **{f"{names[axis]}_thread": threads_along[axis] for axis in thread_order or axes})
    builder.merge(
        "register",
        **{f"{names[axis]}_repeat": repeats[axis] for axis in register_order or axes},
        **{f"{names[axis]}_element": vector[axis] for axis in register_order or axes},
    ).below()
    for name in names:
        builder.unmerge(name, f"{name}_repeat", f"{name}_thread", f"{name}_element")
    overhangs = {names[axis]: repeats[axis] * threads_along[axis] * vector[axis] - shape[axis] for axis in axes}
    if any(overhangs.values()):
        builder.below()
        for name in filter(overhangs.get, names):
            builder.pad(name, 0, overhangs[name])
    return builder.build(*names)


def along_lines(shape: Sequence[int], threads: int, axis: int, vector: int) -> Stack:
    """`blocked`, with as many threads as can work side by side on one line along `axis`, and the rest on others.

    It shortens the vectors of a small tile, so that all threads get a share.
    """
    vector = math.gcd(vector, shape[axis], 1 << max(product(shape) // threads, 1).bit_length() - 1)
    vectors = [vector if each == axis else 1 for each in range(len(shape))]
    order = sorted(range(len(shape)), key=axis.__eq__)
    along, left = [1] * len(shape), threads
    for each in reversed(order):
        needed = shape[each] // vectors[each]
        fitting = [count for count in range(1, left + 1) if left % count == 0]
        # An exact share beats a wide one, as long as it keeps accesses coalesced.
        exact = math.gcd(needed, left)
        wide = next((count for count in fitting if count >= needed), left)
        along[each] = (
            exact if each != order[0] and exact >= 8 and left // exact <= product(shape) // shape[each] else wide
        )
        left //= along[each]
    return blocked(shape, threads, along, vectors, order, order)


def reshaped(shape: Sequence[Index], to: Sequence[Index]) -> Stack:
    """A view of `shape` with the same elements in row-major order."""
    return row_major(to) + BottomUpBuilder(**named(shape)).merge("offset", *named(shape)).build()
