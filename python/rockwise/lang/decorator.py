"""`@rw.kernel`: a `Kernel` from a function of blockwise ops."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, ClassVar, Literal

from rockwise.abi.description import Operand
from rockwise.abi.formulas import names_in
from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import ArgumentError
from rockwise.ir.effects import accesses
from rockwise.ir.kernel_function import KernelFunction
from rockwise.lang.assumptions import usual_assumptions
from rockwise.lang.locations import kernel_frame
from rockwise.lang.module_builder import ModuleBuilder, variant
from rockwise.lang.portable import KernelsByState, PortableKernel
from rockwise.lang.views import View, checked_axis
from rockwise.python_state import Snapshot
from rockwise.runtime.kernel import Kernel
from rockwise.targets.archs import Arch, find_arch


class _Array:
    """Declares a kernel's parameter. A size is a number, a name, or a formula in names, such as "2 * n".

    The fast variant is for arrays that are contiguous along their last axis, or along `contiguous_axis`.
    """

    _role: ClassVar[Literal["input", "output", "inout"]]

    def __init__(self, dtype: Any, *shape: int | str, contiguous_axis: int | None = None) -> None:
        if not all(isinstance(size, str) or (type(size) is int and size >= 0) for size in shape):
            raise ArgumentError(f"each size is a number, a name or a formula, unlike in {shape}")
        self._dtype, self._shape = as_dtype(dtype), tuple(str(size).strip() for size in shape)
        self._size_names = {name for size in self._shape for name in names_in(size)}
        self._contiguous_axis = None if contiguous_axis is None else checked_axis(contiguous_axis, len(shape))

    def _operand(self, name: str) -> Operand:
        return Operand(name, self._dtype.name, self._shape, self._role, self._contiguous_axis)


class Input(_Array):
    """An array that the kernel only reads."""

    _role = "input"


class Output(_Array):
    """An array that the kernel writes. A call allocates it, unless it is passed."""

    _role = "output"


class InOut(_Array):
    """An array that the kernel updates in place."""

    _role = "inout"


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
    """Makes a kernel of a function whose parameters are annotated with `Input`, `Output`, `InOut`, `int` or `float`.

    Without an `arch`, each call compiles for the place where it runs. `cluster` is the most blocks to group, and
    counts as 1 where the arch has no clusters. `occupancy` is how many blocks must fit on one multiprocessor.
    A call is refused unless its sizes meet the formula in `requires`, such as "n <= 1024".
    """
    if function is None:
        return functools.partial(
            kernel, threads=threads, arch=arch, cluster=cluster, occupancy=occupancy, requires=requires
        )
    for option, value in {"threads": threads, "cluster": cluster, "occupancy": occupancy}.items():
        if type(value) is not int or not 1 <= value <= 1024:
            raise ArgumentError(f"{option} must be an integer from 1 to 1024, not {value!r}")
    signature, name = _signature_of(function), _identifier(getattr(function, "__name__", "kernel"))
    place = _place_of(function)
    requirements = () if requires is None else (requires,)
    known = {size for x in signature for size in x.shape} | {x.name for x in signature if x.role == "scalar"}
    if unknown := sorted(names_in(requires or "1") - known):
        raise ArgumentError(f"{place}: requires reads '{unknown[0]}', which is no size or scalar of {name}")

    def body(state: Snapshot, builder: ModuleBuilder) -> None:
        blocks = min(cluster, builder.arch.max_cluster)
        entry = f"{name}_" if name in builder.arch.reserved_names else name
        with builder.launch(entry, threads=threads, cluster=blocks, occupancy=occupancy):
            arguments = [builder.scalar(x.name) if x.role == "scalar" else builder.operand(x.name) for x in signature]
            with state.watching([function]):
                result = function(*arguments)
            if result is not None:
                raise ArgumentError(f"{place}: {name} returns a value, but a kernel stores its results to its outputs")
            written = {access.buffer for access in accesses(KernelFunction.current().op) if access.is_write}
        for operand, view in zip(signature, arguments, strict=True):
            if operand.role == "output" and isinstance(view, View) and view._resolved.buffer not in written:
                raise ArgumentError(f"{place}: {name} never stores to its output '{operand.name}'")

    def for_arch(target: Arch, state: Snapshot) -> Kernel:
        traced = functools.partial(body, state)
        cases = [dataclasses.replace(case, requirements=requirements) for case in usual_assumptions(signature)]
        return Kernel(
            name, target, signature, [variant(name, target, case, None, traced, is_the_users=True) for case in cases]
        )

    return PortableKernel(function, KernelsByState(function, for_arch), None if arch is None else find_arch(arch))


def _identifier(name: str) -> str:
    """A name that is safe in PTX, in C and in a path."""
    safe = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
    return safe if safe.strip("_") else "kernel"  # PTX has no name "_".


def _place_of(function: Callable[..., None]) -> str:
    return f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"


def _signature_of(function: Callable[..., None]) -> tuple[Operand, ...]:
    if not inspect.isfunction(function):
        raise ArgumentError(f"rw.kernel decorates a function, not {function!r}; its options are keyword-only")
    place = _place_of(function)
    # Postponed annotations may name variables of the function around the kernel, which its body does not use.
    scope = dict(kernel_frame().f_locals)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is not bound yet.
            scope[name] = cell.cell_contents
    try:
        annotations = inspect.get_annotations(function, eval_str=True, locals=scope)
    except (NameError, ArgumentError) as error:
        raise ArgumentError(f"{place}: cannot evaluate the parameters' annotations: {error}") from None
    operands = []
    for name, parameter in inspect.signature(function).parameters.items():
        declared = annotations.get(name)
        if parameter.kind not in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD) or not name.isascii():
            raise ArgumentError(f"{place}: '{name}' must be a plain positional parameter with an ASCII name")
        if parameter.default is not parameter.empty:
            raise ArgumentError(f"{place}: '{name}' cannot have a default, because a call passes every input")
        if isinstance(declared, _Array):
            operands.append(declared._operand(name))
        elif declared in (int, float):
            operands.append(Operand(name, "i64" if declared is int else "f32", (), "scalar"))
        else:
            raise ArgumentError(f"{place}: annotate '{name}', for example as rl.Input('f16', 'm', 'k'), or as float")
    sizes = {size for operand in operands for size in operand.shape}
    for name in sorted(name for x in annotations.values() if isinstance(x, _Array) for name in x._size_names):
        if name not in sizes or name in annotations or name == "multiprocessors":
            raise ArgumentError(f"{place}: the size '{name}' must stand alone in some shape, and name nothing else")
    return tuple(operands)
