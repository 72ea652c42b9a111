"""The kernels of a user's configs: which of them fit a call, what the store knows that call by, and their family."""

from __future__ import annotations

import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from rockwise.abi.description import WORKSPACE_ALIGNMENT
from rockwise.abi.formulas import evaluate
from rockwise.base.errors import ArgumentError, Error, first_line
from rockwise.base.symbolic import Size, example
from rockwise.kernels.family import Buffer, OpaqueFamily, OpaqueProblem, Trial
from rockwise.lang.assumptions import assumptions_of_call
from rockwise.lang.definition import TracedKernel
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.runtime.kernel import ReadCall
from rockwise.runtime.kernel_call import KernelCall
from rockwise.runtime.memory import HOST, Device
from rockwise.runtime.simulation import Target
from rockwise.runtime.variant import Variant, compile_together
from rockwise.tuning.keys import KernelKey

CallValues: TypeAlias = Mapping[str, Size]
_Result = TypeVar("_Result")
_log = logging.getLogger("rockwise")


class Candidates:
    """One kernel for each config, all with one signature. A config that does not fit raises its reason."""

    def __init__(self, kernels: Sequence[TracedKernel], key: Sequence[str]) -> None:
        self.kernels, self.name, self._key = kernels, kernels[0]._name, key
        self._digests: dict[Variant, str] = {}
        self._refusals: dict[Variant, Error] = {}  # A failure takes as long to repeat as a compile.

    def traced(self, kernel: TracedKernel, values: CallValues, device: Device) -> Variant:
        if all(evaluate(requirement, values) for requirement in kernel._requirements):
            self._digest(kernel._variant_under(assumptions_of_call(kernel._signature, values)[0]))
        return kernel._choose_variant(values, device)

    def compiled(self, variant: Variant, device: Device) -> Variant:
        self._attempt(variant, lambda: compile_together([variant], simulated=device == HOST))
        return variant

    def first_that_fits(self, values: CallValues, device: Device, preferred: Any = None) -> Variant:
        """A config with the `preferred` fields is tried before the others."""
        kernels = sorted(self.kernels, key=lambda kernel: fields_of(kernel) != preferred)
        return self._first(kernels, lambda kernel: self.compiled(self.traced(kernel, values, device), device))

    def for_any_call(self) -> tuple[Variant, ...]:
        """Those of the first config that fits the arch, and of later ones that `requires` lets take other calls."""

        def variants_of(kernel: TracedKernel) -> tuple[Variant, ...]:
            self.compiled(kernel._variants[0], HOST)
            return kernel._variants

        found = {}
        for kernel in self.kernels:
            if kernel._requirements not in found and not isinstance(outcome := _outcome(variants_of, kernel), Error):
                found[kernel._requirements] = outcome
        return sum(found.values(), ()) or self._first(self.kernels, variants_of)

    def key(self, values: CallValues, device: Device) -> KernelKey | None:
        """None if there is no choice. The IR covers the code, the constants, the dtypes and the alignment."""
        variants = [_outcome(self.traced, kernel, values, device) for kernel in self.kernels]
        fitting = [x for x in variants if isinstance(x, Variant)]
        is_empty = not all(evaluate(size, values) for x in self.kernels[0]._signature for size in x.shape)
        if len(fitting) < 2 or is_empty:
            return None
        sizes = [f"{name} == {example(values[name])}" for name in self._key]
        for size in sizes:
            evaluate(size, values)  # For a symbolic value, this leaves a guard.
        parts = [sizes, list(map(fields_of, self.kernels)), list(map(self._digest, fitting))]
        shown = ", ".join([self.name, *sizes]).replace(" == ", "=")
        return KernelKey(UserFamily.name, shown, hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32])

    def _digest(self, variant: Variant) -> str:
        if variant not in self._digests:
            text = self._attempt(variant, lambda: variant.ir("blockwise"))
            self._digests[variant] = hashlib.sha256(text.encode()).hexdigest()
        return self._digests[variant]

    def _attempt(self, variant: Variant, work: Callable[[], _Result]) -> _Result:
        if variant not in self._refusals:
            try:
                return work()
            except Error as error:
                self._refusals[variant] = error
            except AssertionError as error:
                self._refusals[variant] = ArgumentError(f"an assertion of the kernel fails: {error}")
                self._refusals[variant].__cause__ = error
            reason = first_line(self._refusals[variant])
            _log.warning("%s skips the config %s: %s", self.name, dict(variant.config), reason)  # type: ignore[call-overload]
        raise self._refusals[variant].with_traceback(None)

    def _first(self, kernels: Iterable[TracedKernel], attempt: Callable[[TracedKernel], _Result]) -> _Result:
        refusals = []
        for kernel in kernels:
            if not isinstance(outcome := _outcome(attempt, kernel), Error):
                return outcome
            refusals.append((kernel, outcome))
        if len({str(error) for _, error in refusals}) == 1:  # The configs are not to blame.
            raise refusals[0][1]
        reasons = [f"{dict(kernel._config)}: {first_line(error)}" for kernel, error in refusals]
        raise ArgumentError("\n  ".join([f"no config of {self.name} fits:", *reasons]))


def _outcome(function: Callable[..., _Result], *arguments: Any) -> _Result | Error:
    try:
        return function(*arguments)
    except Error as error:
        return error


def fields_of(kernel: TracedKernel) -> dict[str, Any]:
    """Its config, as the store gives it back."""
    return json.loads(json.dumps(dict(kernel._config), default=repr))


class UserFamily(OpaqueFamily):
    """The candidates for one call. A config is one of their kernels."""

    name, ops = "user", ()

    def __init__(self, candidates: Candidates, call: ReadCall, values: CallValues) -> None:
        self._candidates, self._call, self._values, self._device = candidates, call, values, call.layouts[0].device

    def own_problem(self) -> OpaqueProblem:
        buffers = [
            Buffer(array, x.shape, x.strides, x.dtype, x.device, (address or WORKSPACE_ALIGNMENT) % CHUNK_BYTES == 0)
            for array, (x, address) in enumerate(zip(self._call.layouts, self._call.addresses, strict=True))
        ]
        return OpaqueProblem(tuple(buffers), None, self._call.scalars)

    def default_config(self, problem: OpaqueProblem, target: Target) -> TracedKernel:
        config = self._candidates.first_that_fits(self._values, self._device).config
        return next(kernel for kernel in self._candidates.kernels if kernel._config is config)

    def configs(self, problem: OpaqueProblem, target: Target) -> list[TracedKernel]:
        return list(dict.fromkeys([self.default_config(problem, target), *self._candidates.kernels]))

    def fields(self, config: TracedKernel) -> dict[str, Any]:
        return fields_of(config)

    def trial(self, problem: OpaqueProblem) -> Trial:
        return Trial(problem, {}, {array: x for array, x in enumerate(self._call.addresses) if x is not None})

    def call(self, problem: OpaqueProblem, config: TracedKernel, target: Target) -> KernelCall:
        self._candidates.traced(config, self._values, self._device)
        return KernelCall(config, [buffer.view for buffer in problem.buffers], problem.scalars)
