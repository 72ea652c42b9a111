"""`@rw.kernel`: a `Kernel` from a function of blockwise ops."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from rockwise.base.errors import ArgumentError
from rockwise.lang.definition import Definition
from rockwise.lang.parameters import Parameters
from rockwise.lang.portable import PortableKernel
from rockwise.targets.archs import find_arch


def kernel(
    function: Callable[..., None] | None = None,
    /,
    *,
    threads: int = 256,
    arch: str | None = None,
    cluster: int = 1,
    occupancy: int = 1,
    requires: str | None = None,
) -> Any:
    """Makes a kernel of a function whose parameters are annotated with `Input`, `Output`, `InOut`, `Constant`, `int`
    or `float`.

    Without an `arch`, each call compiles for the place where it runs. `cluster` is the most blocks to group, and
    counts as 1 where the arch has no clusters. `occupancy` is how many blocks must fit on one multiprocessor.
    A call is refused unless its sizes meet the formula in `requires`, such as "n <= 1024".
    """
    if function is None:
        return functools.partial(
            kernel, threads=threads, arch=arch, cluster=cluster, occupancy=occupancy, requires=requires
        )
    if not inspect.isfunction(function):
        hint = "its options are keyword-only" if not callable(function) else "@rw.autotune goes above @rw.kernel"
        raise ArgumentError(f"rw.kernel decorates a function, not {function!r}; {hint}")
    options = {"threads": threads, "cluster": cluster, "occupancy": occupancy}
    definition = Definition(function, Parameters(function), options, requires)
    return PortableKernel(definition, None if arch is None else find_arch(arch), {})
