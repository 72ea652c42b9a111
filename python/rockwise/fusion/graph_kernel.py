"""Makes one `Kernel` of a graph, for a given arch and with no GPU.

Each variant is a plan of the graph, whose kernels are linked into one module. The first are fast for arrays like the
examples. The last take any strides and alignment.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from rockwise.abi.configs import SAVED_CONFIGS
from rockwise.abi.description import Operand
from rockwise.abi.formulas import evaluate, names_in
from rockwise.abi.saved_kernel import check_signature
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.compiler.linking import link
from rockwise.compiler.source import Source
from rockwise.fusion.graph_plan import Case, Coverage, Plan
from rockwise.fusion.parameters import ArrayParameter, ScalarParameter
from rockwise.fusion.requirements import Requirement, nearest_sizes
from rockwise.fusion.traced_function import Function
from rockwise.graph.tensor import Tensor
from rockwise.runtime.kernel import Kernel
from rockwise.runtime.simulation import Target
from rockwise.runtime.variant import Variant
from rockwise.targets.archs import Arch

_MULTIPROCESSORS = 132  # What configs are chosen for. They are right on any GPU.
_DEFAULT_SIZES, _LARGE = (4096, 1024, 256, 64, 16, 8, 4), 1 << 24
_MOST_COMBINED = 4  # Of so many sizes, every combination is tried with 1.


def graph_kernel(
    name: str,
    parameters: Sequence[ArrayParameter | ScalarParameter],
    build: Callable[..., Sequence[Tensor]],
    arch: Arch,
    *,
    examples: Mapping[str, int] | None = None,
    is_tuned_to_examples: bool = True,
    result_names: Sequence[str] | None = None,
    results_have_any_pitch: bool = False,
    array_type: type | None = None,
    requirements: Sequence[Requirement] = (),
    result_sizes: Sequence[str] = (),
) -> Kernel:
    """`build` takes a tensor or a number for each parameter, and gives the results. It is traced for each variant.

    `examples` has typical values of the run-time sizes, which usually get a variant with configs of their own.
    Traced tensors follow the habits of `array_type`. `build` may take the `requirements` for granted, since each call
    checks them. `result_sizes` are run-time sizes that only a result has. Each needs an example, and `build`
    takes them last.
    """
    sizes = _with_defaults(examples or {}, [x for x in parameters if isinstance(x, ArrayParameter)])
    sizes |= {name: (examples or {})[name] for name in result_sizes}
    target = Target(arch, _MULTIPROCESSORS, None)
    function = Function(
        parameters, build, target, sizes, result_names, results_have_any_pitch, array_type, requirements, result_sizes
    )
    plans = _Plans(function)
    if not plans.copying.parts:
        raise ArgumentError(f"{name} returns no array and updates none, so there is nothing to make a kernel of")
    # A call that writes nothing looks at no guards.
    if plans.copying.depends_on_examples and all("0" in x.shape for x in _written(plans.copying)):
        raise ArgumentError(
            f"{name} gives only empty arrays for these examples, and may not for others; give larger ones"
        )
    plans.add_usual(bool(examples) and is_tuned_to_examples)
    plans.add_corners()
    return Kernel(name, arch, plans.copying.signature, [_variant(name, plan) for plan in plans.needed()])


def _with_defaults(examples: Mapping[str, int], arrays: Sequence[ArrayParameter]) -> dict[str, int]:
    """A size with no example counts as large, but not so large that an array would need indices of 64 bits."""
    for default in _DEFAULT_SIZES:
        sizes = {x: examples.get(x, default) for array in arrays for x in array.shape if isinstance(x, str)}
        if all(math.prod(array.example_shape(sizes)) <= _LARGE for array in arrays):
            break
    return sizes


class _Plans:
    def __init__(self, function: Function) -> None:
        self._function, self._plans = function, list[Plan]()
        sizes = {name: max(size, 2) for name, size in function.examples.items()}
        self._sizes = nearest_sizes(function.requirements, sizes) or sizes
        self.copying = Plan(function, Case("any strides, 64-bit", self._sizes, Coverage.ANY, takes_any_strides=True))
        check_signature(self.copying.signature)
        # A GEMM's variant for any strides is far slower than a copy. Other kernels read their arrays only once.
        self._direct = frozenset(x.name for x in self.copying.signature) - self.copying.wanted_aligned

    def add_usual(self, has_examples: bool) -> None:
        sizes, multiples = self._sizes, _multiples(self._function)
        if has_examples or not sizes:
            exact = {name: max(size, 1) for name, size in self._function.examples.items()}
            met = {name: multiple for name, multiple in multiples.items() if sizes[name] % multiple == 0}
            self._add(Case("like the example", exact, Coverage.CLASS, met))
        if sizes:
            self._add(Case("aligned sizes", sizes, Coverage.USUAL, multiples))
            odd = nearest_sizes(self._function.requirements, {name: size | 1 for name, size in sizes.items()})
            self._add(Case("any sizes", odd or sizes, Coverage.USUAL))
            self._add(Case("aligned sizes, 64-bit", sizes, Coverage.ANY, multiples))
        multiples = multiples if self.copying.wanted_aligned else {}
        self._add(Case("any strides", sizes, Coverage.USUAL, multiples, takes_any_strides=True, direct=self._direct))
        self._add_general(self.copying.case)

    def add_corners(self) -> None:
        for corner in _corners(self._sizes, self._function.requirements):
            if not _is_served(corner, [x for x in self._plans if x.case.takes_any_strides]):
                label = ", ".join(f"{name} = {size}" for name, size in corner.items() if size != self._sizes[name])
                general = Case(f"any strides, like {label}", corner, Coverage.ANY, takes_any_strides=True)
                if 0 not in corner.values():
                    self._add(Case(f"like {label}", corner, Coverage.USUAL))
                self._add_general(general._replace(may_be_zero=self._unimportant(general)))

    def _unimportant(self, case: Case) -> frozenset[str]:
        """Beside a size of 0, those that the plan does not ask about."""
        if 0 in case.examples.values():
            with contextlib.suppress(ArgumentError, UnsupportedError):
                plan = Plan(self._function, case._replace(may_be_zero=frozenset(self._sizes)), self.copying.signature)
                return frozenset(self._sizes).difference(*map(names_in, plan.guards))
        return frozenset()

    def needed(self) -> list[Plan]:
        plans = sorted(self._plans, key=lambda plan: plan.case.takes_any_strides)
        return [x for place, x in enumerate(plans) if not any(_takes_over(later, x) for later in plans[place + 1 :])]

    def _add(self, case: Case) -> Plan | None:
        """The function may refuse these sizes. Then the kernel does too, unless another variant takes them."""
        with contextlib.suppress(ArgumentError, UnsupportedError):
            if (plan := Plan(self._function, case, self.copying.signature)).parts:
                self._plans.append(plan)
                return plan
        return None

    def _add_general(self, case: Case) -> None:
        plan = self._add(case._replace(direct=self._direct))
        if plan is None or any(".stride" in guard for guard in plan.guards):
            self._add(case)


def _multiples(function: Function) -> dict[str, int]:
    """What makes each contiguous axis a whole number of vectors."""
    multiples: dict[str, int] = {}
    for array in (x for x in function.arrays if x.shape and not x.has_any_strides):
        if isinstance(size := array.shape[array.fastest_first(function.examples)[0]], str):
            multiples[size] = max(multiples.get(size, 1), array.per_chunk)
    return multiples


def _corners(sizes: Mapping[str, int], requirements: Sequence[Requirement]) -> Iterator[dict[str, int]]:
    """Sizes for which a function often takes another way: a slice is cut short, or an axis is 1 or empty."""
    for value in (2, _LARGE, 1, 0):
        is_combined = value <= 1 and len(sizes) <= _MOST_COMBINED
        for count in range(1, len(sizes) + 1) if is_combined else dict.fromkeys((1, len(sizes))):
            for names in itertools.combinations(sizes, count):
                if corner := nearest_sizes(requirements, {**sizes, **dict.fromkeys(names, value)}, names):
                    yield corner


def _is_served(sizes: Mapping[str, int], plans: Sequence[Plan]) -> bool:
    try:
        if all(any(evaluate(size, sizes) == 0 for size in operand.shape) for operand in _written(plans[0])):
            return True
        return any(all(evaluate(x, sizes) for x in plan.guards if names_in(x) <= sizes.keys()) for plan in plans)
    except ArgumentError:  # A formula divides by zero.
        return False


def _written(plan: Plan) -> list[Operand]:
    return [x for x in plan.signature if x.role in ("output", "inout")]


def _takes_over(later: Plan, plan: Plan) -> bool:
    """Whether it runs the same code for all the same calls."""
    return later.parts == plan.parts and set(later.guards) <= set(plan.guards)


def _variant(name: str, plan: Plan) -> Variant:
    linked = functools.partial(link, name, plan.signature, plan.guards, plan.temporaries, plan.parts)
    source, config = Source(linked, is_the_users=False), plan.variants[0].config if len(plan.variants) == 1 else None
    config = config if type(config) in SAVED_CONFIGS.values() else None
    return Variant(plan.case.name, plan.guards, config, source.build, source=source)
