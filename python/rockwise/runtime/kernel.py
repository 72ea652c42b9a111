"""The callable that the compiler returns, and its way to and from a file."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from rockwise.abi.build import STAGES
from rockwise.abi.description import WORKSPACE_ALIGNMENT, Operand, Resources
from rockwise.abi.saved_kernel import SavedKernel
from rockwise.base.dtypes import DType
from rockwise.base.errors import ArgumentError
from rockwise.base.symbolic import Size, assuming, symbol
from rockwise.runtime import kernel_file
from rockwise.runtime.arrays import read_array, read_arrays
from rockwise.runtime.binding import bind, missing_outputs, scalar_word
from rockwise.runtime.interception import known_to_pytorch
from rockwise.runtime.kernel_call import ArrayView, KernelCall, KernelChoice, KernelCode, KernelStep
from rockwise.runtime.memory import HOST, Layout, layout_of, row_major_strides
from rockwise.runtime.program import InputArray, Program
from rockwise.runtime.saved_variants import from_saved, to_saved
from rockwise.runtime.simulation import target_at
from rockwise.runtime.tracing import current_tracer
from rockwise.runtime.variant import Variant
from rockwise.targets.archs import Arch, find_arch


class ReadCall(NamedTuple):
    """The arguments of a call, each kind in the order of the signature."""

    layouts: tuple[Layout, ...]
    addresses: tuple[int | None, ...]  # None for an output that the call would allocate.
    scalars: tuple[int, ...]
    stream: int


class Kernel(KernelCode):
    """A compiled kernel: guarded variants, of which a call runs the first that fits its arrays.

    A variant compiles when it is first needed. `ir`, `asm`, `binary`, `config` and `resources` describe the first
    that can run.
    """

    def __init__(self, name: str, arch: Arch, signature: tuple[Operand, ...], variants: Sequence[Variant]) -> None:
        super().__init__(name, arch, signature, variants)
        self._arrays = tuple(x for x in signature if x.role != "scalar")
        self._inputs = [x.name for x in signature if x.role != "output"]
        self._scalars = {self._inputs.index(x.name): x for x in signature if x.role == "scalar"}
        self._outputs = [x.name for x in signature if x.role == "output"]
        self._passed = self._inputs + self._outputs
        self._array_names = [name for position, name in enumerate(self._passed) if position not in self._scalars]
        self._signature_order = [self._array_names.index(x.name) for x in self._arrays]
        self._written = [self._array_names.index(x.name) for x in self._arrays if x.role != "input"]
        self._program = functools.lru_cache(maxsize=1024)(self._make_program)
        self._output_types = functools.lru_cache(maxsize=1024)(self._find_output_types)

    @known_to_pytorch
    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        """Runs where the arrays are, and returns the outputs: None, one array or a tuple.

        Outputs are allocated, unless they are given as `out=` or after the inputs.
        """
        if out is not None:
            arrays = self._with_outputs(arrays, out)
        count = len(self._inputs)
        if not arrays or len(arrays) not in (count, len(self._passed)):
            self._check_count(arrays)
            return self._program(()).launch((), 0, None, None)
        if (tracer := current_tracer.get()) is not None:
            return tracer.call(self, arrays)
        results, scalars = arrays[count:], tuple[int, ...]()
        if self._scalars:
            scalars = tuple(scalar_word(operand, arrays[position]) for position, operand in self._scalars.items())
            arrays = tuple(array for position, array in enumerate(arrays) if position not in self._scalars)
        if not arrays:
            raise ArgumentError(f"{self._name} has no input array to say where it runs, so pass its outputs")
        adapter, leader, stream, addresses, layouts = read_arrays(arrays, self._array_names)
        if len(results) == len(self._outputs):
            self._program(layouts).launch(addresses + scalars, stream, adapter, leader)
        else:
            made = [adapter.empty(leader, shape, dtype) for shape, dtype in self._output_types(layouts)]
            made_addresses, made_layouts = zip(*(read_array(array, stream) for array in made), strict=True)
            self._program(layouts + made_layouts).launch(addresses + made_addresses + scalars, stream, adapter, leader)
            results = tuple(adapter.finish(leader, array) for array in made)
        adapter.launched([arrays[position] for position in self._written if position < len(arrays)])
        return results[0] if len(results) == 1 else results or None

    def variant_for(self, *arguments: Any, out: Any = None) -> Kernel:
        """The variant that this call would run, as a kernel of its own. Nothing is run."""
        return Kernel(self._name, self._arch, self._signature, [self._variant_for(self._read_call(arguments, out))])

    def _variant_for(self, call: ReadCall) -> Variant:
        with assuming({}):
            return self._choose_variant(self._values_of(call), call.layouts[0].device if call.layouts else HOST)

    def _values_of(self, call: ReadCall) -> dict[str, Size]:
        with assuming({}):
            binding, addresses = bind(self._signature, call.layouts), [x or WORKSPACE_ALIGNMENT for x in call.addresses]
            return binding.values_at([*addresses, *call.scalars], target_at(binding.device).multiprocessors)

    def _read_call(self, arguments: tuple[Any, ...], out: Any) -> ReadCall:
        self._check_count(arguments := arguments if out is None else self._with_outputs(arguments, out))
        scalars = tuple(scalar_word(operand, arguments[position]) for position, operand in self._scalars.items())
        if not (arrays := [x for position, x in enumerate(arguments) if position not in self._scalars]):
            if self._arrays:
                raise ArgumentError(f"{self._name} has no input array to say where it runs, so pass its outputs")
            return ReadCall((), (), scalars, 0)
        adapter, _, stream, addresses, layouts = read_arrays(arrays, self._array_names)
        adapter.launched(())
        missing = self._output_types(layouts) if len(layouts) < len(self._arrays) else []
        layouts += tuple(layout_of(x, row_major_strides(x), dtype, layouts[0].device) for x, dtype in missing)
        starts = self._in_signature_order(addresses + (None,) * len(missing))
        return ReadCall(self._in_signature_order(layouts), starts, scalars, stream)

    def _check_count(self, arguments: tuple[Any, ...]) -> None:
        if len(arguments) not in (len(self._inputs), len(self._passed)) or (self._passed and not arguments):
            outputs = f", then the outputs ({', '.join(self._outputs)}) or none of them" if self._outputs else ""
            raise ArgumentError(f"{self._name} takes ({', '.join(self._inputs)}){outputs}; got {len(arguments)} arrays")

    def _with_outputs(self, inputs: tuple[Any, ...], out: Any) -> tuple[Any, ...]:
        outputs = out if isinstance(out, tuple) else (out,)
        if len(inputs) != len(self._inputs) or len(outputs) != len(self._outputs):
            raise ArgumentError(
                f"{self._name} takes ({', '.join(self._inputs)}) and out=({', '.join(self._outputs)}); "
                f"got {len(inputs)} arrays and {len(outputs)} in out="
            )
        return inputs + outputs

    def _in_signature_order(self, passed: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(passed[index] for index in self._signature_order)

    def _find_output_types(self, inputs: tuple[Layout, ...]) -> list[tuple[tuple[int, ...], DType]]:
        return missing_outputs(self._arrays, self._in_signature_order(inputs + (None,) * len(self._outputs)))

    def _make_program(self, layouts: tuple[Layout, ...]) -> Program:
        """Its slots are the arrays as they are passed, and then the scalars."""
        order, symbols = self._signature_order, [f"scalar{number}" for number in range(len(self._scalars))]
        call = KernelCall(self, [ArrayView(x, layouts[x]) for x in order], list(map(symbol, symbols)))
        step = KernelStep(KernelChoice(lambda: call), tuple(range(len(layouts))), tuple(symbols))
        inputs = {
            x: InputArray(operand.name, layouts[x], operand.role)
            for x, operand in zip(order, self._arrays, strict=True)
        }
        return Program(
            call.binding.device,
            [] if call.binding.writes_nothing else [step],
            len(layouts) + len(symbols),
            inputs,
            symbols={name: len(layouts) + number for number, name in enumerate(symbols)},
            uses_graphs=False,
        )

    @functools.cached_property
    def _shown(self) -> Variant:
        """The first that any call can run. One whose indices the host cannot bound in 32 bits has the guard 0."""
        return next((x for x in self._variants[:-1] if "0" not in x.guards), self._variants[-1])

    def ir(self, stage: str = "blockwise") -> str:
        """The IR as text, at "blockwise", "threadwise", "loops", "target" or "llvm"."""
        if stage not in STAGES:
            raise ArgumentError(f"unknown stage {stage!r}; the stages are {' '.join(STAGES)}")
        return self._shown.ir(stage)

    @property
    def asm(self) -> str:
        """PTX or AMDGCN."""
        return self._shown.asm

    @property
    def binary(self) -> bytes:
        """A cubin or an hsaco."""
        return self._shown.binary

    @property
    def config(self) -> Any:
        """The tile sizes and other choices, as a frozen dataclass; None for a kernel that has none."""
        return self._variants[0].config

    @property
    def arch(self) -> str:
        return self._arch.name

    @property
    def resources(self) -> Resources:
        return self._shown.resources

    @functools.cached_property
    def variants(self) -> tuple[Kernel, ...]:
        """Each variant as a kernel of its own, which takes only the arrays that its guards allow."""
        return tuple(Kernel(self._name, self._arch, self._signature, [variant]) for variant in self._variants)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Compiles every variant, and writes a file that `load` reads."""
        kernel_file.write(path, saved_form(self))

    def __reduce__(self) -> Any:
        return _restored, (saved_form(self), "that was pickled")

    def __deepcopy__(self, memo: Any) -> Kernel:
        return self  # It never changes.

    def __repr__(self) -> str:
        operands = ", ".join(f"{x.name}: {x.dtype}[{', '.join(x.shape)}]" for x in self._signature)
        return f"<Kernel {self._name}({operands}) for {self._arch}: {', '.join(x.name for x in self._variants)}>"


def load(path: str | os.PathLike[str]) -> Kernel:
    """Reads a file that `Kernel.save` wrote. Running it on a GPU needs neither MLIR nor LLVM."""
    return _restored(kernel_file.read(path), str(path))


def _restored(saved: SavedKernel, path: str) -> Kernel:
    try:
        variants = [from_saved(variant, path) for variant in saved.variants]
    except ArgumentError as error:
        raise ArgumentError(f"the kernel file {path} is invalid: {error}") from None
    return Kernel(saved.name, find_arch(saved.arch), saved.signature, variants)


def saved_form(kernel: Kernel) -> SavedKernel:
    """The kernel as plain data, with every variant compiled."""
    variants = to_saved(kernel._variants, kernel._arch)
    return SavedKernel(kernel._name, kernel._arch.name, kernel._signature, variants)
