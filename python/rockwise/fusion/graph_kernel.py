"""Makes one `Kernel` of a graph, for a given arch and with no GPU.

Each variant is a plan of the graph, whose kernels are linked into one module. The first are fast for arrays like the
examples. The last copy their operands to workspaces, and so take any strides and alignment.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

from rockwise.abi.configs import SAVED_CONFIGS
from rockwise.abi.formulas import evaluate, names_in
from rockwise.abi.saved_kernel import check_signature
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.compiler.linking import link
from rockwise.compiler.source import Source
from rockwise.fusion.graph_plan import Case, Coverage, Function, Plan
from rockwise.fusion.parameters import ArrayParameter, ScalarParameter
from rockwise.fusion.requirements import Requirement, nearest_sizes
from rockwise.graph.tensor import Tensor
from rockwise.runtime.kernel import Kernel
from rockwise.runtime.simulation import Target
from rockwise.runtime.variant import Variant
from rockwise.targets.archs import Arch

_MULTIPROCESSORS = 132  # What configs are chosen for. They are right on any GPU.
_LARGE = 4096  # What a size with no example counts as.
_MOST_COMBINED = 4  # Of so many sizes, every combination is tried with 1.


def graph_kernel(
    name: str,
    parameters: Sequence[ArrayParameter | ScalarParameter],
    build: Callable[..., Sequence[Tensor]],
    arch: Arch,
    *,
    examples: Mapping[str, int] | None = None,
    result_names: Sequence[str] | None = None,
    array_type: type | None = None,
    requirements: Sequence[Requirement] = (),
) -> Kernel:
    """`build` takes a tensor or a number for each parameter, and gives the results. It is traced for each variant.

    `examples` has typical values of the run-time sizes. Traced tensors follow the habits of `array_type`.
    `build` may take the `requirements` for granted, since each call checks them.
    """
    arrays = [x for x in parameters if isinstance(x, ArrayParameter)]
    sizes = {x: (examples or {}).get(x, _LARGE) for array in arrays for x in array.shape if isinstance(x, str)}
    target = Target(arch, _MULTIPROCESSORS, None)
    function = Function(parameters, build, target, sizes, result_names, array_type, requirements)
    sizes = {name: max(size, 2) for name, size in sizes.items()}
    sizes = nearest_sizes(requirements, sizes) or sizes
    general = Plan(function, Case("any strides", sizes, Coverage.ANY, is_repacked=True))
    check_signature(general.signature)
    if not general.parts:
        raise ArgumentError(f"{name} returns no array and updates none, so there is nothing to make a kernel of")
    plans: list[Plan] = []

    def add(case: Case) -> None:
        # The function may refuse these sizes. Then the kernel does too, unless another variant takes them.
        with contextlib.suppress(ArgumentError, UnsupportedError):
            if (plan := Plan(function, case, general.signature)).parts:
                plans.append(plan)

    for case in _fast_cases(arrays, function, sizes, has_examples=bool(examples)):
        add(case)
    if sizes and general.had_choices:  # The variant of a GEMM that takes any size is far slower than a copy.
        add(Case("any strides, usual sizes", sizes, Coverage.USUAL, True, _multiples(arrays, function)))
    plans.append(general)
    for corner in _corners(sizes, requirements):
        if not _is_served(corner, [x for x in plans if x.case.is_repacked]):
            label = ", ".join(f"{name} = {size}" for name, size in corner.items() if size != sizes[name])
            if 0 not in corner.values():
                add(Case(f"like {label}", corner, Coverage.USUAL, is_repacked=False))
            add(Case(f"any strides, like {label}", corner, Coverage.ANY, is_repacked=True))
    plans.sort(key=lambda plan: plan.case.is_repacked)
    needed = [x for place, x in enumerate(plans) if not any(_takes_over(later, x) for later in plans[place + 1 :])]
    return Kernel(name, arch, general.signature, [_variant(name, plan) for plan in needed])


def _multiples(arrays: Sequence[ArrayParameter], function: Function) -> dict[str, int]:
    """What makes each contiguous axis a whole number of vectors."""
    multiples: dict[str, int] = {}
    for array in arrays:
        if array.shape and isinstance(size := array.shape[array.fastest_first(function.examples)[0]], str):
            multiples[size] = max(multiples.get(size, 1), array.per_chunk)
    return multiples


def _fast_cases(
    arrays: Sequence[ArrayParameter], function: Function, sizes: Mapping[str, int], has_examples: bool
) -> Iterator[Case]:
    multiples = _multiples(arrays, function)
    if has_examples or not sizes:
        exact = {name: max(size, 1) for name, size in function.examples.items()}
        met = {name: multiple for name, multiple in multiples.items() if sizes[name] % multiple == 0}
        yield Case("like the example", exact, Coverage.CLASS, False, met)
    if sizes:
        yield Case("aligned sizes", sizes, Coverage.USUAL, False, multiples)
        odd = nearest_sizes(function.requirements, {name: size | 1 for name, size in sizes.items()})
        yield Case("any sizes", odd or sizes, Coverage.USUAL, False)


def _corners(sizes: Mapping[str, int], requirements: Sequence[Requirement]) -> Iterator[dict[str, int]]:
    """Sizes for which a function often takes another way: a slice is cut short, or an axis is 1 or empty."""
    for value in (2, _LARGE**2, 1, 0):
        is_combined = value <= 1 and len(sizes) <= _MOST_COMBINED
        for count in range(1, len(sizes) + 1) if is_combined else dict.fromkeys((1, len(sizes))):
            for names in itertools.combinations(sizes, count):
                if corner := nearest_sizes(requirements, {**sizes, **dict.fromkeys(names, value)}, names):
                    yield corner


def _is_served(sizes: Mapping[str, int], plans: Sequence[Plan]) -> bool:
    written = [x for x in plans[0].signature if x.role in ("output", "inout")]
    try:
        if all(any(evaluate(size, sizes) == 0 for size in operand.shape) for operand in written):
            return True
        return any(all(evaluate(x, sizes) for x in plan.guards if names_in(x) <= sizes.keys()) for plan in plans)
    except ArgumentError:  # A formula divides by zero.
        return False


def _takes_over(later: Plan, plan: Plan) -> bool:
    """Whether it runs the same code for all the same calls."""
    return later.parts == plan.parts and set(later.guards) <= set(plan.guards)


def _variant(name: str, plan: Plan) -> Variant:
    linked = functools.partial(link, name, plan.signature, plan.guards, plan.temporaries, plan.parts)
    source, config = Source(linked, is_the_users=True), plan.variants[0].config if len(plan.variants) == 1 else None
    config = config if type(config) in SAVED_CONFIGS.values() else None
    return Variant(plan.case.name, plan.guards, config, source.build, source=source)
