"""What `@rw.kernel` gives: it finds the kernel for each call's arch, constants, dtypes and Python state."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Self

from rockwise.abi.description import Operand
from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.base.symbolic import is_symbolic
from rockwise.lang.definition import Definition, is_plain, kept, key_of
from rockwise.lang.parameters import Origin
from rockwise.python_state import importable_name
from rockwise.runtime.arrays import read_arrays
from rockwise.runtime.interception import known_to_pytorch
from rockwise.runtime.kernel import Kernel
from rockwise.runtime.memory import HOST, Layout
from rockwise.runtime.simulation import target_at
from rockwise.runtime.tracing import current_tracer
from rockwise.targets.archs import Arch, find_arch


class PortableKernel(Kernel):
    """Without an arch of its own, each call compiles for its arrays' GPU, or for the arch of `rw.simulate`.

    So do `ir`, `asm` and the rest. `values` are the constants and dtypes that it has fixed, and with a `position` it
    is only that one of the variants.
    """

    def __init__(
        self, definition: Definition, arch: Arch | None, values: Mapping[str, Any], position: int | None = None
    ) -> None:
        functools.update_wrapper(self, function := definition.function, updated=())
        if stateful := {name: value for name, value in values.items() if not is_plain(value)}:
            # A fused function that calls this follows the Python state behind it.
            self.__wrapped__ = functools.partial(function, **stateful)
        self._definition, self._own_arch, self._values, self._position = definition, arch, values, position
        self._origins, self._derived = definition.parameters.origins(values), dict[Hashable, Self]()

    def for_arch(self, arch: str) -> Self:
        found = find_arch(arch)
        return self._derived.get(found) or self._derive(found, found, {}, self._position)

    def specialize(self, /, **values: Any) -> Self:
        """The kernel with these constants, dtypes and launch options fixed."""
        if (tracer := current_tracer.get()) is not None:
            values = {name: _pinned(value, tracer.pin) for name, value in values.items()}
        try:
            return self._derived[key := (*values, *map(key_of, values.values()))]
        except (KeyError, TypeError):
            values = self._definition.checked(values)
        for name in values.keys() & self._values.keys():
            if key_of(values[name]) != key_of(self._values[name]):
                raise ArgumentError(
                    f"{name} is fixed at {self._values[name]!r} already, so it cannot be {values[name]!r}"
                )
        return self._derive(key, self._own_arch, values, self._position)

    def _derive(self, key: Hashable, arch: Arch | None, values: Mapping[str, Any], position: int | None) -> Self:
        return kept(self._derived, key, type(self)(self._definition, arch, {**self._values, **values}, position))

    @known_to_pytorch
    def __call__(self, /, *arguments: Any, out: Any = None, **constants: Any) -> Any:
        if self._own_arch is None or constants or self._origins:
            return self._kernel_for(arguments, out, constants)(*arguments, out=out)
        return self._make(self._own_arch)(*arguments, out=out)

    def variant_for(self, /, *arguments: Any, out: Any = None, **constants: Any) -> Kernel:
        found = self._kernel_for(arguments, out, constants).variant_for(*arguments, out=out)
        found.ir()  # It is traced now, in the Python state that it was chosen for.
        return found

    def _kernel_for(self, arguments: tuple[Any, ...], out: Any, constants: Mapping[str, Any]) -> Kernel:
        kernel = self.specialize(**constants) if constants else self
        if out is not None:
            arguments += out if isinstance(out, tuple) else (out,)
        if not kernel._origins:
            return kernel._make(self._own_arch or _arch_for(arguments))
        positions, names = kernel._deciding(len(arguments))
        if (arrays := [arguments[x] for x in positions]) and current_tracer.get() is None:
            layouts = read_arrays(arrays, names)[-1]
            return kernel._for_layouts(len(arguments), layouts)._make(
                self._own_arch or target_at(layouts[0].device).arch
            )
        return kernel._for_types(len(arguments), arrays)._make(self._own_arch or _arch_for(arguments))

    @functools.cached_property
    def _for_layouts(self) -> Callable[[int, tuple[Layout, ...]], Self]:
        return functools.lru_cache(maxsize=1024)(self._for_types)

    @functools.cached_property
    def _deciding(self) -> Callable[[int], tuple[list[int], list[str]]]:
        """For a count of arguments, the positions and the names of the arrays that have something to tell."""

        def deciding(count: int) -> tuple[list[int], list[str]]:
            passed = self._definition.parameters.passed
            if count not in (len(passed), sum(x.role != "output" for x in passed)):
                names = ", ".join(x.name for x in passed)
                raise ArgumentError(
                    f"{self._definition.name} takes ({names}), with all its outputs or none; got {count} arguments"
                )
            found = {x.position: x.operand.name for x in self._origins if x.position < count}
            return list(found), list(found.values())

        return functools.cache(deciding)

    def _for_types(self, count: int, arrays: Sequence[Any]) -> Self:
        """`arrays` have the shapes and the dtypes of the deciding ones among so many arguments."""
        by_position = dict(zip(self._deciding(count)[0], arrays, strict=True))
        told = tuple([_told(x, by_position[x.position]) for x in self._origins if x.position < count])
        if (known := self._derived.get(key := (count, told))) is not None:
            return known
        values, sources = dict[str, Any](), dict[str, str]()
        for (name, operand, *_), value in zip(self._origins, told, strict=False):
            if values.setdefault(name, value) != value:
                raise ArgumentError(f"{name} is {values[name]} in {sources[name]}, but {value} in {operand.name}")
            sources.setdefault(name, operand.name)
        return self._derive(key, self._own_arch, values, self._position)

    def _signature_for(self, arguments: Sequence[Any]) -> tuple[Operand, ...]:
        """Of a call whose arrays need have only a shape and a dtype."""
        kernel = self._for_types(len(arguments), [arguments[x] for x in self._deciding(len(arguments))[0]])
        return self._definition.parameters.signature(self._definition.completed(kernel._complete_values()))

    def _complete_values(self) -> Mapping[str, Any]:
        if lacking := self._definition.lacking(self._values):
            keywords = ", ".join(f"{name}=..." for name in lacking)
            raise ArgumentError(
                f"{self._definition.name} needs a value for {' and '.join(lacking)}; pass {keywords} in the call, "
                f"or use {self._definition.name}.specialize({keywords})"
            )
        return self._values

    @functools.cached_property
    def _make(self) -> Callable[[Arch], Kernel]:
        make, position = self._definition.kernels(self._complete_values()), self._position
        return make if position is None else lambda arch: make(arch).variants[position]

    def _current(self) -> Kernel:
        return self._make(self._own_arch or target_at(HOST).arch)

    @property
    def arch(self) -> str:
        return (self._own_arch or target_at(HOST).arch).name

    @property
    def variants(self) -> tuple[Kernel, ...]:
        positions = range(len(self._current().variants)) if self._position is None else [self._position]
        return tuple(type(self)(self._definition, self._current()._arch, self._values, x) for x in positions)

    def __getattr__(self, name: str) -> Any:
        """The state that the methods of `Kernel` read."""
        if name not in ("_name", "_arch", "_signature", "_variants"):
            raise AttributeError(f"'Kernel' object has no attribute '{name}'")
        return getattr(self._current(), name)

    def __reduce__(self) -> Any:
        if (name := importable_name(self)) is None and self._own_arch is None:
            raise UnsupportedError(f"{self.__wrapped__} is no global of its module, so pickle kernel.for_arch(...)")
        return name or super().__reduce__()

    def __repr__(self) -> str:
        return self._declaration() if self._definition.lacking(self._values) else super().__repr__()

    def _declaration(self) -> str:
        operands = [f"{x.name}: {x.dtype}[{', '.join(x.shape)}]" for x in self._definition.parameters.operands]
        values = [f"{name}={value!r}" for name, value in self._values.items()]
        return f"<Kernel {self._definition.name}({', '.join(operands + values)})>"


def _pinned(value: Any, pin: Callable[[Any], Any]) -> Any:
    return tuple(_pinned(x, pin) for x in value) if type(value) is tuple else pin(value)


def _told(origin: Origin, array: Any) -> Any:
    name, operand, _, axis = origin
    if not hasattr(array, "shape"):
        raise ArgumentError(f"{name} is taken from {operand.name}, so that must be an array, unlike {array!r:.80}")
    if axis is None:
        return as_dtype(array.dtype)
    if len(array.shape) != len(operand.shape):
        raise ArgumentError(f"{operand.name} has shape {tuple(array.shape)}, but takes {len(operand.shape)} axes")
    if is_symbolic([size := array.shape[axis]]):
        raise UnsupportedError(f"the constant {name} is taken from a symbolic size of {operand.name}")
    return int(size)


def _arch_for(arguments: tuple[Any, ...]) -> Arch:
    if (tracer := current_tracer.get()) is not None:
        return tracer.arch
    for argument in arguments:
        if argument is not None and not isinstance(argument, numbers.Number):
            return target_at(read_arrays([argument], ["the first array"])[-1][0].device).arch
    return target_at(HOST).arch
