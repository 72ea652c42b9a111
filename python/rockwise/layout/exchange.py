"""Plans for combining and moving register tiles across threads, found by enumerating their distributions."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from rockwise.layout.builders import TopDownBuilder
from rockwise.layout.distribution import Distribution
from rockwise.layout.maps import Stack
from rockwise.layout.tiles import named


@dataclass(frozen=True)
class ReductionPlan:
    """Each thread combines its `groups` of registers. Then lanes that differ in one of `lane_masks` swap and combine.

    If that leaves each line in several `parts`, the lanes with none of those bits set write them to a workspace.
    """

    axis: int
    groups: list[list[int]]
    leaders: Distribution  # The first register of each group.
    lane_masks: tuple[int, ...]
    parts: int = 0  # 0 if no workspace is needed.
    part_length: int = 1  # A partial result's part is its leader's coordinate along the axis, divided by this.
    has_gaps: bool = False  # Whether some part of some line has no writer.

    @property
    def has_parts_first(self) -> bool:
        """Whether neighbouring lanes hold different lines. With a line's parts side by side, they would share banks."""
        return self.leaders.threads > 1 and 1 not in self.lane_masks and bool(self.leaders.table.valid.all())

    @property
    def workspace_shape(self) -> tuple[int, ...]:
        return (*(size for axis, size in enumerate(self.leaders.shape) if axis != self.axis), self.parts)

    def writers(self) -> Stack:
        """From (thread, group) to the workspace."""
        sizes = named(self.leaders.shape)
        name = list(sizes)[self.axis]
        builder = TopDownBuilder(**sizes).slice(name, 0, of=self.parts * self.part_length).below()
        builder.merge(name, part=self.parts, in_part=self.part_length).below().ignore("in_part")
        return self.leaders.owners.stack + builder.build(*(other for other in sizes if other != name), "part")

    def offsets(self) -> Stack:
        """From the workspace to its buffer. Where the parts of a line come last, one vector read fetches them."""
        *lines, part = sizes = named(self.workspace_shape)
        order = (part, *lines) if self.has_parts_first else sizes
        return TopDownBuilder(**sizes).unmerge("offset", *order).build()

    def readers(self) -> Stack:
        """From (thread, register) to the workspace, where the registers hold each part in turn, for all groups."""
        names, groups = list(named(self.leaders.shape)), len(self.groups)
        builder = TopDownBuilder(thread=self.leaders.threads, register=self.parts * groups)
        builder.merge("register", part=self.parts, group=groups).through(self.leaders.stack, ["thread", "group"], names)
        return builder.ignore(names.pop(self.axis)).build(*names, "part")


@functools.lru_cache(maxsize=256)
def plan_reduction(source: Distribution, axis: int, wave_size: int) -> ReductionPlan:
    """The first plan that works, from the cheapest to one that always does."""
    lines, singles = source.lines(axis), [[register] for register in range(source.registers)]
    can_shuffle = source.threads % wave_size == 0
    for groups in (lines, singles):
        for lanes in (wave_size if can_shuffle else 1, 1):
            if plan := _try_plan(source, axis, groups, lanes):
                return plan
    raise AssertionError("single registers without shuffles always make a plan")


def _try_plan(source: Distribution, axis: int, groups: list[list[int]], lanes: int) -> ReductionPlan | None:
    leaders = source.picked([group[0] for group in groups])
    if leaders is None or len(set(map(len, groups))) > 1:
        return None
    # These arrays run over (thread, group). `line` is -1 where a thread needs no result.
    line = leaders.elements([1 if each == axis else size for each, size in enumerate(source.shape)])
    if (source.table.valid[:, groups].any(axis=2) & (line < 0)).any():
        return None
    counted = source.owners.table.valid[:, groups].sum(axis=2)
    label = np.where(counted > 0, line, -1)  # The line whose elements a partial result holds.
    threads, masks = np.arange(source.threads), []
    for mask in (1 << bit for bit in range(lanes.bit_length() - 1)):
        theirs, mine = label[threads ^ mask], np.maximum(label, line)
        meets = (theirs >= 0) & (mine >= 0)
        if meets.any() and (theirs == mine)[meets].all():
            masks.append(mask)
            label, counted = np.maximum(label, theirs), counted + counted[threads ^ mask]
    if (counted == source.shape[axis])[line >= 0].all():
        return ReductionPlan(axis, groups, leaders, tuple(masks))
    writes = (counted > 0) & (threads & sum(masks) == 0)[:, None]
    if not (leaders.owners.table.valid & (label == line))[writes].all():
        return None
    positions = leaders.table.coordinates[axis][writes]
    part_length = int(np.gcd.reduce(positions)) or 1
    parts = int(positions.max()) // part_length + 1
    has_gaps = positions.size < parts * (line.max() + 1)
    return ReductionPlan(axis, groups, leaders, tuple(masks), parts, part_length, has_gaps)


@dataclass(frozen=True)
class ShufflePlan:
    """Register r takes the source's `registers[r]` from the lane `first_lanes[r] + sum(lane bit i * weights[i])`."""

    registers: list[int]
    first_lanes: list[int]
    weights: list[int]

    @property
    def pair_mask(self) -> int:
        """If the two lanes that differ in one bit both want the same, and hold it between them, that bit; or else 0."""
        moved = [(1 << bit, weight) for bit, weight in enumerate(self.weights) if weight != 1 << bit]
        mask = moved[0][0] if len(moved) == 1 and moved[0][1] == 0 else 0
        return mask if set(self.first_lanes) <= {0, mask} else 0


def plan_shuffles(source: Distribution, dest: Distribution, wave_size: int) -> ShufflePlan | None:
    """None unless each register of `dest` takes one shuffle, in the same pattern in every wave."""
    held, needed = source.elements(), dest.elements(source.shape)
    if source.threads % wave_size or (needed < 0).any():
        return None
    lanes = np.arange(wave_size)
    first_holder = {int(element): place for place, element in reversed(list(np.ndenumerate(held[:wave_size])))}
    bits = [1 << bit for bit in range(wave_size.bit_length() - 1)]
    origins = [first_holder.get(int(element)) for element in [*needed[0], *needed[bits, 0]]]
    if None in origins:
        return None
    origin_lanes, origin_registers = np.array(origins).T
    first_lanes, registers = origin_lanes[: dest.registers], origin_registers[: dest.registers]
    weights = origin_lanes[dest.registers :] - first_lanes[0]
    from_lanes = first_lanes + (((lanes[:, None] & bits) > 0) @ weights)[:, None]
    if from_lanes.min() < 0 or from_lanes.max() >= wave_size:
        return None
    fetched = held.reshape(-1, wave_size, source.registers)[:, from_lanes, registers]
    if not np.array_equal(fetched.reshape(needed.shape), needed):
        return None
    return ShufflePlan(registers.tolist(), first_lanes.tolist(), weights.tolist())
