"""Sets of threads."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from rockwise.simulator.values import Array

WARPGROUP = 128
_MAX_REMEMBERED = 4096


class Diverged(Exception):
    """The clusters of a cohort differ where they must agree. Those with equal rows of `behaviour` still do."""

    def __init__(self, behaviour: Array) -> None:
        self.behaviour = behaviour


def _differs(rows: Array) -> bool:
    return len(rows) > 1 and (data := rows.tobytes()) != data[: len(data) // len(rows)] * len(rows)


class Geometry:
    """Numbers the threads of a cluster, block after block. Each block is padded to whole waves."""

    def __init__(self, block: tuple[int, int, int], blocks: int, wave_size: int) -> None:
        self.block_shape, self.blocks, self.wave_size = block, blocks, wave_size
        self.block_threads = block[0] * block[1] * block[2]
        self.block_stride = -(-self.block_threads // wave_size) * wave_size
        self.threads = self.block_stride * blocks
        self.block_of, self.in_block = np.divmod(np.arange(self.threads), self.block_stride)
        self.wave_of, self.lane_of = np.divmod(np.arange(self.threads), wave_size)
        self.warpgroups = blocks * -(-self.block_stride // WARPGROUP)
        self.warpgroup_of = self.block_of * (self.warpgroups // blocks) + self.in_block // WARPGROUP
        self.exists = self.in_block < self.block_threads
        self._known: dict[bytes, Lanes] = {}
        self.everyone = self.lanes(self.exists[None])

    def lanes(self, mask: Array) -> Lanes:
        """The set with this mask, of shape (clusters or 1, threads). Equal sets are mostly one object."""
        if _differs(mask):
            return Lanes(self, mask)
        key = mask[0].tobytes()
        if (known := self._known.get(key)) is None:
            if len(self._known) > _MAX_REMEMBERED:
                self._known = {self.everyone.mask.tobytes(): self.everyone}
            known = self._known[key] = Lanes(self, mask[:1].copy())
        return known


class Lanes:
    """Some threads of each cluster in a cohort. All but `mask` need them to be the same in every cluster."""

    def __init__(self, geometry: Geometry, mask: Array) -> None:
        self.geometry, self.mask = geometry, mask
        self.count = int(np.count_nonzero(mask))
        self.is_all = self.count == mask.size

    def where(self, condition: Array) -> Lanes:
        return self.geometry.lanes(self.mask & condition)

    @cached_property
    def row(self) -> Array:
        if len(self.mask) > 1:
            raise Diverged(self.mask)
        return self.mask[0]

    @cached_property
    def threads(self) -> Array:
        return np.flatnonzero(self.row)

    @cached_property
    def waves(self) -> Array | slice:
        """An index of the waves that have a lane here."""
        waves = np.unique(self.geometry.wave_of[self.threads])
        return slice(waves[0], waves[-1] + 1) if len(waves) and waves[-1] - waves[0] < len(waves) else waves

    @cached_property
    def widened(self) -> Lanes:
        """With all the other lanes of the same waves."""
        size = self.geometry.wave_size
        touched = self.mask.reshape(len(self.mask), -1, size).any(axis=2)
        return self.geometry.everyone.where(touched.repeat(size, axis=1))

    @cached_property
    def has_whole_waves(self) -> bool:
        return self.widened.count * len(self.mask) == self.count * len(self.widened.mask)

    @cached_property
    def by_wave(self) -> list[Lanes]:
        return [part for _, part in self._by(self.geometry.wave_of)]

    @cached_property
    def by_warpgroup(self) -> list[tuple[int, Lanes]]:
        return self._by(self.geometry.warpgroup_of)

    @cached_property
    def by_block(self) -> list[tuple[int, Lanes]]:
        return self._by(self.geometry.block_of)

    @cached_property
    def has_whole_warpgroups(self) -> bool:
        return all(part.count == WARPGROUP for _, part in self.by_warpgroup)

    def _by(self, label: Array) -> list[tuple[int, Lanes]]:
        return [(x, self.where(label == x)) for x in np.unique(label[self.threads]).tolist()]

    def common(self, value: Array) -> Array:
        """The value without its cluster axis, for something that all clusters of a cohort must agree on."""
        if _differs(value):
            seen = np.where(self.row, value, 0)
            if _differs(seen):
                raise Diverged(seen)
        return value[0]

    def pick(self, value: Array) -> Array:
        """A common value, for each of `threads`."""
        row = self.common(value)
        return row[self.threads] if len(row) > 1 else row.repeat(len(self.threads))

    def group_by(self, *values: Array) -> list[tuple[tuple[int, ...], Lanes]]:
        """Splits the set into parts that lie in one block and agree on the values, with the values of each."""
        rows = [self.common(value) for value in values]
        if all(len(row) == 1 for row in rows):
            key = tuple(int(row[0]) for row in rows)
            return [((block, *key), part) for block, part in self.by_block]
        table = np.array([self.geometry.block_of[self.threads], *(self.pick(row[None]) for row in rows)])
        parts, rest = [], np.ones(len(self.threads), bool)
        while rest[first := rest.argmax()]:
            same = (table == table[:, first, None]).all(axis=0)
            rest &= ~same
            mask = np.zeros_like(self.mask)
            mask[0, self.threads[same]] = True
            parts.append((tuple(table[:, first].tolist()), self.geometry.lanes(mask)))
        return parts
