"""Static stacks drawn as grids, in text and in SVG."""

from __future__ import annotations

import colorsys
import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

import numpy as np

from rockwise.layout.analysis import enumerate_stack
from rockwise.layout.distribution import tabulate
from rockwise.layout.maps import Stack, lower_shape, upper_shape
from rockwise.layout.transforms import LayoutError

BANK_BYTES = 4
MAX_ELEMENTS = 1 << 17

_MARGIN, _LINE, _LETTER = 12, 20, 7  # Pixels. A letter of an 11-pixel monospace font is a little under 7 wide.
_GOLDEN_TURN = 0.381966  # Hues this far apart keep any few neighbours distinct.


class Cell(NamedTuple):
    text: str
    group: int | None = None  # Cells of one group share a colour.


_EMPTY = Cell(".")


@dataclass(frozen=True)
class Picture:
    title: str
    notes: Sequence[str]
    corner: str  # Names the axes.
    row_labels: Sequence[str]
    column_labels: Sequence[str]
    cells: Sequence[Sequence[Cell]]

    def as_text(self) -> str:
        margin, width = self._widths()
        rows = [(self.corner, self.column_labels)]
        rows += [(label, [cell.text for cell in row]) for label, row in zip(self.row_labels, self.cells, strict=True)]
        grid = [f"{label:>{margin}} |" + "".join(f" {text:>{width}}" for text in texts) for label, texts in rows]
        rule = "-" * (margin + 1) + "+" + "-" * (width + 1) * len(self.column_labels)
        return "\n".join([self.title, *self.notes, "", grid[0], rule, *grid[1:], ""])

    def as_svg(self) -> str:
        margin, pitch = (letters * _LETTER + 6 for letters in self._widths())
        left = _MARGIN + margin
        width = max(left + pitch * len(self.column_labels), _MARGIN + _LETTER * max(len(self.title), 60)) + _MARGIN
        notes = [line for note in self.notes for line in textwrap.wrap(note, (width - 2 * _MARGIN) // _LETTER)]
        top = _MARGIN + _LINE * (len(notes) + 2)
        height = top + _LINE * len(self.cells) + _MARGIN
        lines = [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
            ' font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="11">',
            f"<title>{escape(self.title)}</title>",
            f'<rect width="{width}" height="{height}" fill="#fff"/>',
            _text(_MARGIN, _MARGIN, self.title, ' font-weight="bold"'),
            *(_text(_MARGIN, _MARGIN + _LINE * (number + 1), note) for number, note in enumerate(notes)),
            '<g fill="#555" text-anchor="end">',
            *(_text(left - 6, top + _LINE * y, label) for y, label in enumerate([self.corner, *self.row_labels], -1)),
            '</g><g fill="#555" text-anchor="middle">',
            *(_text(left + pitch * x + pitch // 2, top - _LINE, label) for x, label in enumerate(self.column_labels)),
            '</g><g text-anchor="middle">',
            *self._svg_cells(left, top, pitch),
            "</g></svg>\n",
        ]
        return "\n".join(lines)

    def _svg_cells(self, left: int, top: int, pitch: int) -> Iterator[str]:
        for row, cells in enumerate(self.cells):
            for column, cell in enumerate(cells):
                x, y = left + pitch * column, top + _LINE * row
                box = f'<rect x="{x}" y="{y}" width="{pitch - 1}" height="{_LINE - 1}" fill="{_colour(cell.group)}"/>'
                yield box + _text(x + pitch // 2, y, cell.text)

    def _widths(self) -> tuple[int, int]:
        """How many letters the row labels take, and how many each column takes."""
        texts = [*self.column_labels, *(cell.text for row in self.cells for cell in row)]
        return max(map(len, [self.corner, *self.row_labels])), max(map(len, texts))


def draw_owners(title: str, stack: Stack, axes: Sequence[str] = ("row", "column")) -> Picture:
    """A 2-D tile that shows who holds each element, from a stack such as (thread, register) -> (row, column)."""
    _check_size(stack)
    (rows, columns), shape = lower_shape(stack), upper_shape(stack)
    owner, slot = (dim.name for dim in stack[0].upper)
    (row_of, column_of), valid = tabulate(stack)

    holders: dict[tuple[int, int], list[Cell]] = {}
    for who, where in np.argwhere(valid).tolist():
        holders.setdefault((row_of[who, where], column_of[who, where]), []).append(Cell(f"{who}:{where}", who))

    notes = [f"Each cell is {owner}:{slot}."]
    if (copies := max(map(len, holders.values()), default=1)) > 1:
        notes.append(f"An element is held up to {copies} times; the lowest {owner} is shown.")
    if idle := int((~valid.any(axis=1)).sum()):
        notes.append(f"Nothing is held by {idle} of the {shape[0]} {owner}s.")
    cells = [[holders.get((row, column), [_EMPTY])[0] for column in range(columns)] for row in range(rows)]
    return Picture(title, notes, "\\".join(axes), [*map(str, range(rows))], [*map(str, range(columns))], cells)


def draw_banks(
    title: str, stack: Stack, *, contiguous_axis: int, element_bytes: int, vector: int, banks: int, colour_axis: int
) -> Picture:
    """Shared memory with its banks as columns, from a stack (row, column) -> offset.

    A cell is `vector` elements that stay together along the contiguous axis. Its colour is its place on `colour_axis`.
    """
    _check_size(stack)
    cell_bytes, line_bytes = vector * element_bytes, banks * BANK_BYTES
    if line_bytes % cell_bytes:
        raise LayoutError(f"vectors of {cell_bytes} bytes do not divide the {line_bytes} bytes of {banks} banks")
    steps = [vector if axis == contiguous_axis else 1 for axis in range(2)]
    addresses = enumerate_stack(stack)[0][:: steps[0], :: steps[1]] * element_bytes

    starts, lines = range(0, line_bytes, cell_bytes), range(0, addresses.max() + 1, line_bytes)
    cells = [[_EMPTY] * len(starts) for _ in lines]
    for at, address in np.ndenumerate(addresses):
        cell = Cell(f"{at[0] * steps[0]},{at[1] * steps[1]}", at[colour_axis])
        cells[address // line_bytes][address % line_bytes // cell_bytes] = cell

    down, along = (_conflict_ways(walks, cell_bytes, banks) for walks in (addresses.T, addresses))
    notes = [
        f"Each cell is {cell_bytes} bytes, named by its first row,column.",
        f"Lanes that take a cell each, down a column: {_describe(down)}. Along a row: {_describe(along)}.",
    ]
    labels = [_span(start // BANK_BYTES, (start + cell_bytes - 1) // BANK_BYTES) for start in starts]
    return Picture(title, notes, "byte\\bank", [*map(str, lines)], labels, cells)


def _conflict_ways(walks: np.ndarray, access_bytes: int, banks: int) -> int:
    """The most words in one bank, if consecutive lanes follow a row of `walks` and fill the banks' width at a time."""
    lanes, worst = banks * BANK_BYTES // max(access_bytes, BANK_BYTES), 1
    for walk in walks:
        for first in range(0, len(walk), lanes):
            words = np.unique((walk[first : first + lanes, None] + np.arange(access_bytes)) // BANK_BYTES)
            worst = max(worst, int(np.bincount(words % banks).max()))
    return worst


def _check_size(stack: Stack) -> None:
    if (elements := max(math.prod(upper_shape(stack)), math.prod(lower_shape(stack)))) > MAX_ELEMENTS:
        raise LayoutError(f"{elements} elements are too many to draw; the limit is {MAX_ELEMENTS}")


def _describe(ways: int) -> str:
    return "no conflicts" if ways == 1 else f"{ways}-way conflicts"


def _span(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}-{last}"


def _text(x: int, top: int, text: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{top + 14}"{attributes}>{escape(text)}</text>'


def _colour(group: int | None) -> str:
    if group is None:
        return "#f4f4f4"
    channels = colorsys.hls_to_rgb((0.58 + group * _GOLDEN_TURN) % 1, (0.72, 0.9, 0.81)[group % 3], 0.7)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)
