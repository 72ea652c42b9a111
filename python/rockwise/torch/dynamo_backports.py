"""What the Dynamo of PyTorch 2.13 can do and that of 2.11 cannot. Other code is traced as before."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo import trace_rules
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables import TupleVariable, UserDefinedObjectVariable, functions

_IS_OLDER = torch.__version__ < (2, 13)


def pass_objects_to_constant_functions() -> None:
    """Lets our functions under `assume_constant_result` take objects, such as kernels and dtypes."""
    original = functions.invoke_and_store_as_constant

    @functools.wraps(original)
    def invoke(translator: Any, function: Callable[..., Any], name: str, positional: Any, named: Any) -> Any:
        if not str(getattr(function, "__module__", "")).startswith("rockwise."):
            return original(translator, function, name, positional, named)
        call = functools.partial(function, *map(_guarded, positional), **{x: _guarded(y) for x, y in named.items()})
        return original(translator, call, name, [], {})

    if _IS_OLDER:
        functions.invoke_and_store_as_constant = invoke


def _guarded(variable: Any) -> Any:
    """Its value. Dynamo's own guard of a function is on the code, and takes two closures of it for the same."""
    if isinstance(variable, TupleVariable) and variable.python_type() is tuple:
        return tuple(map(_guarded, variable.items))
    is_object = isinstance(variable, UserDefinedObjectVariable)
    value = variable.guard_as_python_constant() if is_object else variable.as_python_constant()
    if callable(value) and variable.source is not None:
        install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
    return value


@contextlib.contextmanager
def scaled_mm_in_graph() -> Iterator[None]:
    """The op behind `F.scaled_mm` is missing from the list of those that Dynamo puts in a graph."""
    allowed, function = trace_rules._allowed_callable_ids, id(torch._scaled_mm_v2)
    with contextlib.ExitStack() as stack:
        if _IS_OLDER and function not in allowed:
            allowed.add(function)
            stack.callback(allowed.remove, function)
        yield
