"""Derives a descriptor for wgmma or tcgen05 from the view of an operand in LDS."""

from __future__ import annotations

import numpy as np

from rockwise.base.errors import UnsupportedError
from rockwise.ir.dialect import rock
from rockwise.ir.number import Number
from rockwise.ir.tilings import lies_in_pieces
from rockwise.ir.types import integer_type
from rockwise.ir.views import View, alignment_of
from rockwise.layout.analysis import coordinates_of, enumerate_index
from rockwise.layout.tiles import ATOM_LINES, CHUNK_BYTES, SWIZZLE_WIDTHS, swizzle_address


def build_descriptor(view: View) -> tuple[Number, bool]:
    """For a view of (m or n, k). Also gives whether m or n, and not k, is the contiguous axis.

    An operand is a grid of atoms, each 8 lines of one swizzle width. This reads the steps between atoms off the
    view, and then checks every address against what the hardware would compute from them.
    """
    tile, element_bytes = coordinates_of(view.stack), view.dtype.bytes
    (offset,), conditions = view.locate(tile)
    table = None if conditions else enumerate_index(offset, tile)
    for is_mn_major in [] if table is None else (False, True)[: 1 + (element_bytes == 2)]:
        assert table is not None
        addresses = (table.transpose(0, 2, 1) if is_mn_major else table) * element_bytes
        for width in (*SWIZZLE_WIDTHS, CHUNK_BYTES):
            if alignment_of(view.buffer) % _repeat(width) == 0 and (steps := _steps(addresses, width, element_bytes)):
                # Without a swizzle, "leading" always steps along k. With one, it steps along the lines.
                leading, stride = steps[::-1] if is_mn_major and width == CHUNK_BYTES else steps
                chunks = view.locate([0, 0]).coordinates[0] // (CHUNK_BYTES // element_bytes)
                fields = {"swizzle": width if width > CHUNK_BYTES else 0, "leading": leading, "stride": stride}
                descriptor = rock.matrix_descriptor(view.buffer, chunks, result=integer_type(64), **fields)
                return Number(descriptor.result), is_mn_major
    raise UnsupportedError(
        "wgmma cannot describe this LDS tile: it must be laid out by `swizzled`, and unless its elements have "
        "16 bits, contiguous along k"
    )


def scale_descriptor(piece: View) -> Number:
    """A piece of scales is copied as 32 lines of one chunk, with no swizzle."""
    if not lies_in_pieces(piece):
        raise UnsupportedError("tcgen05 cannot copy these scales: they must be laid out by `in_pieces`")
    chunks, stride = piece.locate([0, 0]).coordinates[0] // CHUNK_BYTES, ATOM_LINES * CHUNK_BYTES
    fields = {"swizzle": 0, "leading": 0, "stride": stride}
    return Number(rock.matrix_descriptor(piece.buffer, chunks, result=integer_type(64), **fields).result)


def _repeat(width: int) -> int:
    return ATOM_LINES * width if width > CHUNK_BYTES else CHUNK_BYTES


def _steps(addresses: np.ndarray, width: int, element_bytes: int) -> tuple[int, int] | None:
    """The bytes to the next atom along a line, and to the next across the lines."""
    _, lines, length = addresses.shape
    per_atom, start = width // element_bytes, addresses[:, :1, :1]
    along = int(addresses[0, 0, per_atom] - start[0, 0, 0]) if length > per_atom else CHUNK_BYTES
    across = int(addresses[0, ATOM_LINES, 0] - start[0, 0, 0]) if lines > ATOM_LINES else ATOM_LINES * width
    line, position = np.indices((lines, length), sparse=True)
    plain = start + line // ATOM_LINES * across + line % ATOM_LINES * width
    plain = plain + position // per_atom * along + position % per_atom * element_bytes
    starts_an_atom = not (start % CHUNK_BYTES).any() and (start % _repeat(width) < width).all()
    steps_fit = all(step >= 0 and step % CHUNK_BYTES == 0 for step in (along, across))
    return (
        (along, across) if starts_an_atom and steps_fit and (swizzle_address(plain, width) == addresses).all() else None
    )
