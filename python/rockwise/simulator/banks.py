"""A model of bank conflicts in shared memory.

The hardware serves a wave's access in groups of lanes. A group takes as many cycles as the most distinct words that
it wants from one bank, and every cycle after its first counts as a conflict.
"""

from __future__ import annotations

import numpy as np

from rockwise.simulator.values import Array
from rockwise.targets.archs import Arch

_WORD, _LINE = 4, 128
_LANE = np.arange(64)
_GFX950_WIDE_READ = np.isin(_LANE % 32, [*range(4, 12), *range(16, 20), *range(28, 32)]) + 2 * (_LANE // 32)
# (arch, is a write, bytes per lane): the group of each lane, and the number of banks.
_MEASURED = {
    ("gfx950", False, 16): (_GFX950_WIDE_READ, 64),
    ("gfx950", False, 8): (_LANE // 32, 64),
    ("gfx950", True, 8): (_LANE // 16, 32),
}


def count_conflicts(arch: Arch, threads: Array, addresses: Array, width: int, is_write: bool) -> int:
    """`addresses` has a row for each thread, and a column for each of its accesses of `width` bytes."""
    consecutive = _LANE // (_LINE // max(width, _WORD)), _LINE // _WORD if is_write else arch.banks
    group_of, banks = _MEASURED.get((arch.name, is_write, width), consecutive)
    wave, lane = np.divmod(threads, arch.wave_size)
    pieces = addresses.shape[1]
    group = (wave * 8 + group_of[lane])[:, None] * pieces + np.arange(pieces)
    # Accesses are aligned, so two that meet in any bank also meet in their first.
    wanted = np.unique(group << 32 | addresses // _WORD)
    queues = np.bincount((wanted >> 32) * banks + wanted % banks, minlength=(group.max() + 1) * banks)
    return int(np.maximum(queues.reshape(-1, banks).max(axis=1) - 1, 0).sum())
