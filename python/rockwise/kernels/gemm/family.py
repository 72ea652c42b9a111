"""A matmul and its epilogue. One that only stores its result gets the plain GEMM, which takes any strides."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from rockwise.abi.configs import GemmConfig
from rockwise.base.dtypes import as_dtype
from rockwise.base.interning import Interned
from rockwise.base.matmul_rules import layouts_of
from rockwise.graph.groups import Group
from rockwise.graph.primitives import CAST
from rockwise.kernels.dataflow import Dataflow, dataflow_of
from rockwise.kernels.family import Arguments, Buffer, Family, Trial
from rockwise.kernels.gemm.calls import ANY_SIZES, default_config, kernel_for, vector_config
from rockwise.kernels.gemm.candidates import candidates_for, microseconds_of
from rockwise.kernels.gemm.choice import has_model
from rockwise.kernels.gemm.config import arch_for, names_tcgen05
from rockwise.kernels.gemm.epilogue import (
    FusedEpilogue,
    abstracted,
    by_batch_row_and_column,
    epilogue_trial,
    with_room_for,
    with_slots_for,
)
from rockwise.kernels.gemm.epilogue_reductions import reduced_axis
from rockwise.kernels.gemm.key import GemmKey
from rockwise.kernels.gemm.long_sums import has_long_sums, with_room_for_totals
from rockwise.kernels.gemm.matrices import Gemm
from rockwise.kernels.gemm.variants import operands, variants
from rockwise.kernels.spec import ACCUMULATOR, KernelSpec
from rockwise.layout.strided import StridedMap, SubAxis, compose
from rockwise.ops.matmul import MATMUL
from rockwise.runtime.kernel import Kernel
from rockwise.runtime.kernel_call import KernelCall
from rockwise.runtime.simulation import Target
from rockwise.targets.archs import Arch


class GemmProblem(NamedTuple):
    a: Buffer
    b: Buffer
    precision: str | None
    c: Buffer | None  # If the result is only stored.
    epilogue: Dataflow | None  # If it is not.

    def key(self) -> GemmKey:
        (batch, m, k), n = self.a.shape, self.b.shape[2]
        written = self.c or self.epilogue.writes[0].access.buffer  # type: ignore[union-attr]
        layouts = layouts_of(self.a.layout.strides, self.b.layout.strides)
        return GemmKey.of((batch, m, n, k), self.a.dtype, written.dtype, *layouts, self.precision)  # type: ignore[union-attr]


class GemmFamily(Family):
    name = "matmul"

    def accepts(self, group: Group) -> bool:
        is_alone = not (group.sibling or group.prologue or group.side_by_side)
        is_alone &= group.sizes is None or group.reduced_axis is not None
        return group.anchor is not None and group.anchor.op is MATMUL and is_alone

    def problem(self, group: Group, arguments: Arguments) -> GemmProblem:
        assert group.anchor is not None
        dataflow, precision = dataflow_of(group, arguments), group.anchor.attrs
        a, b = dataflow.operands
        if (c := _plain_result(dataflow)) is None:
            return GemmProblem(a, b, precision, None, dataflow)
        if c.strides[1] == 1 and c.strides[2] != 1:  # The fast store writes rows, and these are those of b.T @ a.T.
            a, b, c = map(_transposed, (b, a, c))
        return GemmProblem(a, b, precision, c, None)

    def default_config(self, problem: GemmProblem, target: Target) -> GemmConfig:
        key, epilogue = problem.key().with_size_classes(), problem.epilogue
        if config := vector_config(key, target.arch, target.multiprocessors):
            return config
        config = default_config(key, target.arch, target.multiprocessors)
        if epilogue is None:
            return config
        config = with_room_for(epilogue, config, target.arch)
        return with_slots_for(epilogue, _arrangement(epilogue), config, key, target.arch)

    def configs(self, problem: GemmProblem, target: Target) -> Iterator[GemmConfig]:
        default = self.default_config(problem, target)
        modelled = candidates_for(problem.key(), target.arch, target.multiprocessors)
        usual = itertools.chain([default], (config for config in modelled if config != default))
        if target.specific is None:
            return usual
        others = filter(names_tcgen05, candidates_for(problem.key(), target.specific, target.multiprocessors))
        return (config for pair in itertools.zip_longest(usual, others) for config in pair if config is not None)

    def cost(self, problem: GemmProblem, config: GemmConfig, target: Target) -> float | None:
        """Without the epilogue."""
        if not has_model(target.arch, problem.a.dtype, problem.precision):
            return None
        arch = arch_for(config, target.arch, target.specific)
        return microseconds_of([config], problem.key(), arch, target.multiprocessors)[0] / 1e6

    def operations(self, problem: GemmProblem) -> int:
        return problem.key().operations

    def trial(self, problem: GemmProblem) -> Trial | None:
        return Trial(problem, {}) if problem.epilogue is None else epilogue_trial(problem, problem.a.shape[2])

    def call(self, problem: GemmProblem, config: GemmConfig, target: Target) -> KernelCall:
        key, arch = problem.key(), arch_for(config, target.arch, target.specific)
        is_long = has_long_sums(key.dtype, key.precision, key.k, config.split_k)
        config = with_room_for_totals(config, arch) if is_long else config
        if (dataflow := problem.epilogue) is None:
            assert problem.c is not None
            return KernelCall(kernel_for(key, arch, config), [x.view for x in (problem.a, problem.b, problem.c)])
        leading = list(operands(ANY_SIZES, problem.a.dtype, key.a_layout, key.b_layout))
        spec, views, scalars = abstracted(dataflow, _arrangement(dataflow), config, leading)
        return KernelCall(_with_epilogue(spec, problem.precision, arch, is_long), views, scalars)


def _arrangement(dataflow: Dataflow) -> StridedMap:
    (batch, m, _), n = dataflow.operands[0].shape, dataflow.operands[1].shape[2]
    if reduced_axis(dataflow.steps) == 1:  # A group iterates along the lines of its reductions.
        return StridedMap.of([[SubAxis(batch, m * n)], [SubAxis(m, 1)], [SubAxis(n, m)]])
    return by_batch_row_and_column(batch, m, n)


def _plain_result(dataflow: Dataflow) -> Buffer | None:
    """The strided matrices that the accumulator is rounded to, if that is all that happens to it."""
    (number, access, _), *others = dataflow.writes
    step = dataflow.steps[number]
    if others or access.buffer is None or access.lookup:
        return None
    source = dataflow.steps[step.inputs[0]] if step.op is CAST and step.dtype is access.buffer.dtype else step
    offsets, *rest = compose((_arrangement(dataflow),), *access.indexing)
    if source.op is not ACCUMULATOR or rest or any(len(axis) > 1 for axis in offsets.axes):
        return None
    shape = (*dataflow.operands[0].shape[:2], dataflow.operands[1].shape[2])
    strides = tuple(axis[0].stride if axis else 0 for axis in offsets.axes)
    return access.buffer._replace(shape=shape, strides=strides, offset=offsets.offset)


def _transposed(buffer: Buffer) -> Buffer:
    (batch, rows, columns), (batch_stride, row_stride, column_stride) = buffer.shape, buffer.strides
    return buffer._replace(shape=(batch, columns, rows), strides=(batch_stride, column_stride, row_stride))


@functools.partial(Interned, most=4096)
def _with_epilogue(spec: KernelSpec, precision: str | None, arch: Arch, is_long: bool) -> Kernel:
    dtype, name = as_dtype(spec.signature[0].dtype), spec.named("gemm")
    body = Gemm(spec.config, dtype, precision, FusedEpilogue(spec), name=name, blocks_sums=is_long)
    return Kernel("gemm", arch, spec.signature, variants(body, arch, spec.signature, least_bits=spec.index_bits))
