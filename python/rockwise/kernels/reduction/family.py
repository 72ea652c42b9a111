"""Groups that reduce along their columns."""

from __future__ import annotations

from rockwise.base.symbolic import Symbolic, size_class
from rockwise.graph.groups import Group
from rockwise.graph.op import Kind
from rockwise.graph.primitives import Reduction
from rockwise.kernels.dataflow import Dataflow, MemoryAccess
from rockwise.kernels.fused import FusedFamily
from rockwise.kernels.peeling import peeling
from rockwise.kernels.reduction.body import reduction
from rockwise.kernels.reduction.choice import (
    RowScheduler,
    general_config,
    other_configs,
    peeled_config,
    row_config,
    splits_for,
)
from rockwise.kernels.scheduling import (
    Schedule,
    bytes_touched,
    common_vector,
    is_small,
    least_stride,
    natural_order,
    nearest_first,
    sorted_by_strides,
)
from rockwise.layout.strided import compose
from rockwise.runtime.simulation import Target

_GENERAL_COLUMNS, _HELD_COLUMNS, _LEAST_PEELED_BYTES = 128, 16384, 4608
# The classes of symbolic sizes. No block holds a row of the last length, so its config takes any.
_ROWS, _COLUMNS = (64, 1 << 16), (128, 512, 2048, 8192, 1 << 20)


class ReductionFamily(FusedFamily):
    name, body = "reduction", staticmethod(reduction)

    def accepts(self, group: Group) -> bool:
        return group.anchor is None and group.sizes is not None and group.scan is None

    def default_config(self, problem: Dataflow, target: Target) -> Schedule:
        assert problem.sizes is not None
        rows, columns = problem.sizes
        natural = natural_order(rows, columns)
        scheduler: RowScheduler = "normalization" if _has_use_on_elements(problem) else "reduction"
        if is_small(problem.length) and is_small(columns, _GENERAL_COLUMNS):
            return Schedule(natural, general_config(scheduler), is_general=True)
        main = max(problem.accesses[::-1], key=bytes_touched)
        arrangement = sorted_by_strides(natural, main)
        strides = [least_stride(axis) for axis in compose((arrangement,), *main.indexing)[0].axes]
        fast_axis = int(strides[1] <= strides[0])
        vector = common_vector(arrangement, [main], fast_axis)
        phase = None
        is_odd = fast_axis == 1 and vector < 4
        if is_odd and (peeled := peeling(problem, arrangement)) and _gains_by_peeling(problem, scheduler, main):
            vector, phase = peeled
        held_bytes = sum(x.element_bytes for x in problem.reads if 2 * bytes_touched(x) >= bytes_touched(main))
        sizes = size_class(rows, _ROWS), size_class(columns // vector * vector if phase else columns, _COLUMNS)
        config, splits = row_config(
            scheduler, sizes, fast_axis, vector, held_bytes, _most_members(problem), target.arch, target.multiprocessors
        )
        if config.is_split and type(columns) is Symbolic and sizes[1] == _COLUMNS[-1]:  # That class has no end.
            splits = splits_for(config, (sizes[0], columns), target.multiprocessors)
        return Schedule(arrangement, peeled_config(config) if phase else config, splits, phase=phase)

    def configs(self, problem: Dataflow, target: Target) -> list[Schedule]:
        assert problem.sizes is not None
        if (default := self.default_config(problem, target)).is_general:
            return [default]
        others = other_configs(default.config, problem.sizes, target.arch, target.multiprocessors)
        return nearest_first(
            default, (x for x in others if not default.phase or (x[0].is_looped and x[0].tile[0] == 1))
        )


def _gains_by_peeling(problem: Dataflow, scheduler: RowScheduler, main: MemoryAccess) -> bool:
    """A peeled row takes a block of its own, and a second tile for its ends.

    So a plain reduction needs a long row. A layer norm would also read its weights out of phase.
    """
    assert problem.sizes is not None
    columns, members = problem.sizes[1], _most_members(problem)
    if scheduler == "reduction":
        return members > 1 or columns * main.element_bytes >= _LEAST_PEELED_BYTES
    arrays = (x for x in problem.reads if x.buffer)
    has_weights = any(bytes_touched(x) == columns * x.element_bytes < bytes_touched(main) for x in arrays)
    return members < 3 or not has_weights or columns > _HELD_COLUMNS


def _most_members(problem: Dataflow) -> int:
    reductions = [(x.op.reducer, x.inputs) for x in problem.steps if isinstance(x.op, Reduction)]
    return max((len(x.identities([problem.steps[each].dtype for each in y])) for x, y in reductions), default=1)


def _has_use_on_elements(problem: Dataflow) -> bool:
    """Whether a row is needed again after a reduction of it."""
    after: set[int] = set()
    for number, step in enumerate(problem.steps):
        if step.op.kind is Kind.REDUCTION and after.intersection(step.inputs):
            return True
        if step.op.kind is Kind.REDUCTION or after.intersection(step.inputs):
            after.add(number)
    is_one_column = problem.sizes is not None and problem.sizes[1] == 1
    return any(written.step in after and (is_one_column or not written.is_per_row) for written in problem.writes)
