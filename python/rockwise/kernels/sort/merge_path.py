"""Sorts a bitonic row in LDS. Each thread finds where its share of the result starts, and merges that key by key.

The least keys that are left always lie at the two ends of what is left, so no thread needs to know where the row turns.
"""

from __future__ import annotations

from rockwise import lang as rl
from rockwise.base import dtypes
from rockwise.kernels.sort.keys import Keys, precedes
from rockwise.kernels.sort.network import runs_layout
from rockwise.kernels.threads import by_thread, chosen, log2
from rockwise.lang import Tile, View

_LINE = 16  # Lines of so many keys are swizzled against each other, since the threads read about that far apart.


def sorted_bitonic(keys: Keys) -> Keys:
    """They rise and then fall along their one row. Each thread gets a run of the result."""
    (_, width), threads = keys[0].shape, keys[0].layout.threads
    rows, held = list(map(_in_lds, keys)), width // threads

    def at(places: Tile) -> Keys:
        return tuple(rl.gather(row, places & width - 1) for row in rows)

    before = rl.coordinates(by_thread(threads, 1), 0, dtypes.i32) * held
    left = rl.full(before, 0)  # How many of the keys before this thread's lie at the left end.
    for step in (1 << x for x in reversed(range(log2(width)))):
        last = left + (step - 1)
        left = rl.where((last < before) & precedes(at(last), at(last - before)), left + step, left)
    # Places wrap around, so the right end moves down from -1.
    ends, result = [at(left), at(left - before - 1)], []
    for count in range(1, held + 1):
        is_left = precedes(*ends)
        result.append(chosen(is_left, *ends))
        if count < held:
            left = left + is_left.astype(dtypes.i32)
            following = at(rl.where(is_left, left, left - before - (count + 1)))
            ends = [chosen(is_left, following, ends[0]), chosen(is_left, ends[1], following)]
    return tuple(
        rl.concat(words, 1).reinterpret(runs_layout((1, width), threads)) for words in zip(*result, strict=True)
    )


def _in_lds(word: Tile) -> View:
    width = word.shape[1]
    lines = rl.shared((width // _LINE, _LINE), word.dtype)
    rl.store(word.reshape(*lines.shape), lines)
    return lines.reshape(width)
