"""How a block splits C += A x B among its threads, with matrix cores and without."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from rockwise.layout.builders import TopDownBuilder
from rockwise.layout.distribution import Distribution
from rockwise.layout.maps import Stack
from rockwise.layout.transforms import LayoutError
from rockwise.targets.matrix import Fragment, MatrixInstruction

FMA_GROUPS = {64: (2, 2), 128: (4, 2), 256: (4, 4)}  # The grid of thread groups, by block size.
FMA_GROUP_SIDE = 4


@dataclass(frozen=True)
class AccelTiling:
    """The m x n tile splits into waves, then into repeats of one instruction. For wgmma, a "wave" is a warpgroup.

    A lane's elements for `packed` instructions in a row are neighbours along k, so that one read fetches them all.
    That permutes k, and both operands share the permutation.
    """

    instruction: MatrixInstruction
    m: int
    n: int
    waves: tuple[int, int]
    packed: int = 1

    def __post_init__(self) -> None:
        sides = zip("mn", (self.m, self.n), self.waves, (self.instruction.m, self.instruction.n), strict=True)
        for name, size, waves, step in sides:
            if waves < 1 or size % (waves * step):
                raise LayoutError(
                    f"{name} = {size} does not split into {waves} waves of whole {self.instruction.name} instructions"
                )

    @property
    def threads(self) -> int:
        return self.waves[0] * self.waves[1] * self.instruction.threads

    @property
    def repeats(self) -> tuple[int, int]:
        return self.m // self.waves[0] // self.instruction.m, self.n // self.waves[1] // self.instruction.n

    @property
    def k_step(self) -> int:
        return self.instruction.k * self.packed

    @functools.cached_property
    def c(self) -> Distribution:
        """Its registers run over (m repeat, n repeat, element)."""
        fragment, (m_repeats, n_repeats) = self.instruction.c, self.repeats
        builder = self._split_threads(m_repeats * n_repeats * fragment.elements)
        builder.merge("register", m_repeat=m_repeats, n_repeat=n_repeats, element=fragment.elements)
        builder.through(fragment.stack, ["lane", "element"], ["i", "j"])
        builder.unmerge("row", "m_wave", "m_repeat", "i").unmerge("column", "n_wave", "n_repeat", "j")
        return Distribution(builder.build())

    def a(self, k: int) -> Distribution:
        """The m x k tile. Its registers run over (k step, repeat, packed, element)."""
        return Distribution(self._operand("m", self.instruction.a, k, self.instruction.a_type.per_storage))

    def b(self, k: int) -> Distribution:
        """The k x n tile, with registers as for `a`."""
        assert self.instruction.b is not None
        transposed = self._operand("n", self.instruction.b, k, self.instruction.b_type.per_storage)
        return Distribution(transposed).permuted((1, 0))

    def scales(self, side: str, k: int) -> Stack:
        """From (thread, register) to (row or column, block of k), with registers over (k step, repeat)."""
        assert self.instruction.scale is not None
        return self._operand(side, self.instruction.scale, k, self.instruction.scale_block)

    def _operand(self, side: str, fragment: Fragment, k: int, k_per_element: int) -> Stack:
        if k % self.k_step:
            raise LayoutError(
                f"k = {k} is no multiple of {self.k_step}, which one step of {self.instruction.name} takes"
            )
        repeats, steps, run = self.repeats["mn".index(side)], k // self.k_step, fragment.run
        builder = self._split_threads(steps * repeats * self.packed * fragment.elements)
        builder.merge("register", step=steps, repeat=repeats, packed=self.packed, element=fragment.elements)
        builder.through(fragment.stack, ["lane", "element"], ["i", "j"])
        builder.merge("j", run=self.instruction.k // k_per_element // run, in_run=run).below()
        builder.ignore("n_wave" if side == "m" else "m_wave").unmerge(side, f"{side}_wave", "repeat", "i")
        return builder.unmerge("k", "step", "run", "packed", "in_run").build()

    def _split_threads(self, registers: int) -> TopDownBuilder:
        builder = TopDownBuilder(thread=self.threads, register=registers)
        return builder.merge("thread", m_wave=self.waves[0], n_wave=self.waves[1], lane=self.instruction.threads)


@dataclass(frozen=True)
class FmaTiling:
    """Groups of 4 x 4 threads. A thread's row is the number (repeat, group, in group, per thread); columns alike.

    A group's threads lie row by row, or `in_quads` of 2 x 2. NVIDIA's LDS serves a vector read in half the time if the
    lanes of each quad share their addresses in pairs. In quads they do that for both operands.
    """

    m: int
    n: int
    threads: int
    per_thread: tuple[int, int]
    in_quads: bool = False

    def __post_init__(self) -> None:
        if self.threads not in FMA_GROUPS:
            raise LayoutError(f"a GEMM without matrix cores needs 64, 128 or 256 threads, not {self.threads}")
        for name, size, groups, run in zip("mn", (self.m, self.n), self.groups, self.per_thread, strict=True):
            if run < 1 or size % (groups * FMA_GROUP_SIDE * run):
                raise LayoutError(f"{name} = {size} is no multiple of {groups * FMA_GROUP_SIDE} threads x {run}")

    @property
    def groups(self) -> tuple[int, int]:
        return FMA_GROUPS[self.threads]

    @property
    def thread_tile(self) -> tuple[int, int]:
        return self.m // self.groups[0] // FMA_GROUP_SIDE, self.n // self.groups[1] // FMA_GROUP_SIDE

    @functools.cached_property
    def c(self) -> Distribution:
        rows, columns = self.thread_tile
        builder = TopDownBuilder(thread=self.threads, register=rows * columns)
        builder.merge("register", m=rows, n=columns).below()
        return Distribution(self._place(builder, "mn").build("m", "n"))

    def operand(self, side: str, steps: int, k_step: int, pack: int, *, along_k: bool = False) -> Stack:
        """From (thread, step, register) to the [k, m or n, pack] tile. Registers have that order, unless `along_k`."""
        mine = self.thread_tile["mn".index(side)]
        builder = TopDownBuilder(thread=self.threads, step=steps, register=k_step * mine * pack)
        digits = {side: mine, "in_step": k_step} if along_k else {"in_step": k_step, side: mine}
        builder.merge("register", **digits, pack=pack).below()
        return self._place(builder.unmerge("k", "step", "in_step"), side).build("k", side, "pack")

    def _place(self, builder: TopDownBuilder, sides: str) -> TopDownBuilder:
        """Turns the thread's own row or column number into the tile's."""
        levels = {"quad": 2, "in": 2} if self.in_quads else {"in": FMA_GROUP_SIDE}
        digits = {f"{side}_{level}": count for level, count in levels.items() for side in "mn"}
        builder.merge("thread", m_group=self.groups[0], n_group=self.groups[1], **digits)
        for side, mine, run in zip("mn", self.thread_tile, self.per_thread, strict=True):
            if side in sides:
                builder.merge(side, **{f"{side}_repeat": mine // run, f"{side}_run": run})
        builder.below()
        for side in "mn":
            of_thread = [f"{side}_{level}" for level in ("group", *levels)]
            if side in sides:
                builder.unmerge(side, f"{side}_repeat", *of_thread, f"{side}_run")
            else:
                builder.ignore(*of_thread)
        return builder
