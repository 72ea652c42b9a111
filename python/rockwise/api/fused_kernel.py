"""`fused.kernel`: a fused function as one kernel for a given arch, to save or to write as C."""

from __future__ import annotations

import contextlib
import inspect
import keyword
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rockwise.api.arguments import ARRAY, FLOAT, INTEGER, Arguments
from rockwise.api.dynamic_sizes import Example, all_axes, named_axes, with_names
from rockwise.api.traces import Traces
from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.fusion.graph_kernel import graph_kernel
from rockwise.fusion.parameters import ArrayParameter, ScalarParameter
from rockwise.graph.graph import traced_graph
from rockwise.graph.tensor import Tensor
from rockwise.runtime.arrays import read_arrays
from rockwise.runtime.kernel import Kernel
from rockwise.targets.archs import Arch


def fused_kernel(
    traces: Traces,
    positional: tuple[Any, ...],
    named: dict[str, Any],
    static: frozenset[int | str],
    arch: Arch,
    dynamic: Any,
) -> Kernel:
    names, named = _in_order(traces.function, positional, named)
    arguments = Arguments(positional, named, static)
    if not arguments.arrays:
        raise ArgumentError("a kernel needs an array among its examples; to fill one, update it in place")
    leaves = _leaves_of(arguments, names)
    arrays = [(name, key) for name, key, kind in leaves if kind is ARRAY]
    described = [_described(array, name) for array, (name, _) in zip(arguments.arrays, arrays, strict=True)]
    examples = [
        Example(x, {x.name, key, names[key], [*names].index(key)})
        for (x, _), (_, key) in zip(described, arrays, strict=True)
    ]
    state = traces.snapshot(arguments)

    def build(*given: Any) -> Sequence[Tensor]:
        tensors, numbers = ([x for x in given if (type(x) is Tensor) == wanted] for wanted in (True, False))
        returned, results = traces.call_on(graph := traced_graph(), arguments, tensors, numbers, state)
        if results.changes:
            raise UnsupportedError(
                "this function changes a list, a dict or a record that it is passed, which a kernel cannot"
            )
        graph.outputs.clear()
        return list(_tensors_in(returned))

    def kernel(axes: dict[tuple[int, int], str]) -> Kernel:
        made, sizes = with_names(examples, axes)
        left: Any = {ARRAY: iter(made), **dict.fromkeys((INTEGER, FLOAT), iter(arguments.numbers))}
        parameters = [next(left[x]) if x is ARRAY else ScalarParameter(name, next(left[x])) for name, _, x in leaves]
        name = _identifier(getattr(traces.function, "__name__", "fused"))
        return graph_kernel(
            name, parameters, build, arch, examples=sizes, array_type=described[0][1] if state else None
        )

    if dynamic is not True:
        return kernel(named_axes(examples, dynamic))
    with contextlib.suppress(ArgumentError, UnsupportedError):
        return kernel(all_axes(examples))
    # The function needs some sizes to be fixed, such as attention's head size. Each of the others is let go in turn.
    best, axes = kernel({}), dict[tuple[int, int], str]()
    for size in dict.fromkeys(all_axes(examples).values()):
        more = axes | {axis: name for axis, name in all_axes(examples).items() if name == size}
        with contextlib.suppress(ArgumentError, UnsupportedError):
            best, axes = kernel(more), more
    return best


def _in_order(
    function: Callable[..., Any], positional: tuple[Any, ...], named: dict[str, Any]
) -> tuple[dict[int | str, str], dict[str, Any]]:
    """The name of each argument, by its position or keyword; and the named ones in the order of the parameters."""
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*positional, **named).arguments
    except TypeError as error:
        raise ArgumentError(f"the examples do not fit the function's parameters {signature}: {error}") from None
    names: list[str] = []
    for name, value in bound.items():
        is_variadic = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        names += [f"{name}_{place}" for place in range(len(value))] if is_variadic else [name]
    named = {name: named[name] for name in [*(x for x in bound if x in named), *named]}
    return {**dict(enumerate(names[: len(positional)])), **{name: name for name in named}}, named


def _leaves_of(arguments: Arguments, names: dict[int | str, str]) -> list[tuple[str, int | str, str]]:
    """For each array and run-time number: a name of its own, the key of its argument, and its kind."""
    leaves: dict[str, tuple[int | str, str]] = {}

    def add(name: str, key: int | str, structure: Any) -> None:
        if isinstance(structure, str):
            name = _identifier(name)
            while name in leaves:
                name += "_"
            leaves[name] = key, structure
        elif isinstance(structure, tuple) and len(structure) == 3:
            _, keys, items = structure
            for label, item in zip([*(x.value for x in keys), *range(len(items))], items, strict=False):
                add(f"{name}_{label}", key, item)

    for (key, name), (_, structure) in zip(names.items(), arguments.structure, strict=True):
        add(name, key, structure)
    return [(name, *rest) for name, rest in leaves.items()]


def _identifier(text: str) -> str:
    word = re.sub(r"\W+", "_", text.strip("<>"), flags=re.ASCII)
    return word if word.isidentifier() and not keyword.iskeyword(word) else f"fused_{word}"


def _described(array: Any, name: str) -> tuple[ArrayParameter, type]:
    """With the class of its library's arrays. A tensor may need gradients, or be on the meta device."""
    if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor) and array.layout == torch.strided:
        return ArrayParameter(name, as_dtype(array.dtype), tuple(array.shape), array.stride()), torch.Tensor
    adapter, leader, _, _, (layout,) = read_arrays([array], [name])
    return ArrayParameter(name, layout.dtype, layout.shape, layout.strides), adapter.context(leader)[0]


def _tensors_in(returned: Any) -> Iterator[Tensor]:
    if type(returned) is Tensor:
        yield returned
    elif isinstance(returned, tuple | list):
        for item in returned:
            yield from _tensors_in(item)
    elif returned is not None:
        raise UnsupportedError(
            f"a kernel returns arrays, alone or in a tuple, but this function returns a {returned.__class__.__name__}"
        )
