"""A `Kernel` as an op of PyTorch's, with the shapes and dtypes of its signature."""

from __future__ import annotations

import hashlib
import inspect
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from rockwise.abi.description import Operand
from rockwise.api.autotune import AutotunedKernel
from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.base.forks import ForkSafeLock
from rockwise.base.symbolic import is_symbolic
from rockwise.graph import nodes
from rockwise.graph.operands import strides_and_offset
from rockwise.graph.tensor import Tensor
from rockwise.lang.definition import is_plain
from rockwise.lang.portable import PortableKernel
from rockwise.ops.kernel_calls import call_kernel
from rockwise.python_state import global_named_like
from rockwise.runtime.arrays import torch_device, torch_dtype
from rockwise.runtime.binding import missing_outputs
from rockwise.runtime.kernel import Kernel
from rockwise.runtime.memory import HOST, Layout, row_major_strides
from rockwise.runtime.simulation import target_at
from rockwise.runtime.tracing import KernelTracer, tracing_kernels
from rockwise.torch.autograd import refuse_second_derivatives, restored, save
from rockwise.torch.examples import is_dense, memory_order, value_of

KERNEL_OPS: dict[Any, KernelOp] = {}  # By overload. PyTorch keeps an op for ever, and so the op keeps its kernel.
_WITHOUT_GRADIENT: dict[tuple[Kernel, bool], KernelOp] = {}
_lock = ForkSafeLock()


def custom_op(kernel: Kernel, *, backward: Callable[..., Any] | None = None) -> Any:
    """A PyTorch op that takes the kernel's inputs, and its constants by keyword, and returns its outputs.

    `backward` takes a gradient for each output and then the inputs, and returns one for each input array, or None.
    It gets those constants that it has a parameter for, and the op's result if it has the keyword-only one `result`.
    """
    if not isinstance(kernel, Kernel):
        raise ArgumentError(f"custom_op takes a Kernel, such as @rw.kernel gives, not {kernel!r:.80}")
    if not any(x.role in ("input", "inout") for x in operands_of(kernel)):
        raise ArgumentError(f"{_name_of(kernel)} has no input array to say where it runs, so it cannot be an op")
    if backward is None:
        return op_of(kernel, takes_outputs=False).definition
    if not callable(backward):
        raise ArgumentError(f"backward must be a function or a Kernel, not {backward!r:.80}")
    if updated := [x.name for x in operands_of(kernel) if x.role == "inout"]:
        raise UnsupportedError(f"PyTorch allows no backward for an op that updates an array, such as {updated[0]}")
    # PyTorch's cache on disk keeps a traced backward under the name of the op, and would not see an edit of it.
    op = KernelOp(kernel, takes_outputs=False, identity=None)
    op.set_backward(backward)
    return op.definition


def op_of(kernel: Kernel, *, takes_outputs: bool) -> KernelOp:
    with _lock:
        if (key := (kernel, takes_outputs)) not in _WITHOUT_GRADIENT:
            _WITHOUT_GRADIENT[key] = KernelOp(kernel, takes_outputs, _identity_of(kernel))
        return _WITHOUT_GRADIENT[key]


def operands_of(kernel: Kernel) -> list[Operand]:
    """In the order in which a call passes them."""
    if isinstance(kernel, PortableKernel):
        return kernel._definition.parameters.passed
    return sorted(kernel._signature, key=lambda operand: operand.role == "output")


class KernelOp:
    """One that `takes_outputs` writes to them, and returns nothing."""

    def __init__(self, kernel: Kernel, takes_outputs: bool, identity: str | None) -> None:
        self.kernel, operands = kernel, operands_of(kernel)
        self._operands = [x for x in operands if takes_outputs or x.role != "output"]
        self._result_count = len(operands) - len(self._operands)
        schema, stem = self._schema(), re.sub(r"\W", "_", _name_of(kernel), flags=re.ASCII).strip("_")
        self.name = f"kernel_{stem}_{hashlib.sha256(f'{identity} {operands} {schema}'.encode()).hexdigest()[:32]}"
        # Graphs outlive the process, on disk. So a name says which kernel it is, or else is never used again.
        if identity is None or hasattr(torch.ops.rockwise, self.name):
            self.name = f"kernel_{stem}_{uuid.uuid4().hex}"

        def run(*arguments: Any, **constants: Any) -> Any:
            result = kernel(*arguments, **_given(constants))
            return result if self._result_count else None

        self.run, written = run, [f"{x.name}_" for x in self._operands if x.role in ("inout", "output")]
        self.definition = torch.library.custom_op(f"rockwise::{self.name}", run, mutates_args=written, schema=schema)
        self.definition.register_fake(self._fake)
        self.overload = getattr(torch.ops.rockwise, self.name).default
        KERNEL_OPS[self.overload] = self

    def _schema(self) -> str:
        def kind(position: int, operand: Operand) -> str:
            if operand.role == "scalar":
                return "float" if as_dtype(operand.dtype).is_float else "SymInt"
            return "Tensor" if operand.role == "input" else f"Tensor(a{position}!)"

        # PyTorch gives some names, such as `self` and `device`, a meaning of their own.
        parameters = [f"{kind(position, x)} {x.name}_" for position, x in enumerate(self._operands)]
        if isinstance(self.kernel, PortableKernel):
            definition, keywords = self.kernel._definition, []
            for name in dict.fromkeys([*definition.parameters.constants, *definition.parameters.dtypes]):
                is_text, is_dtype = isinstance(definition.defaults.get(name), str), name in definition.parameters.dtypes
                if name not in self.kernel._values:
                    keywords.append(f"{'ScalarType' if is_dtype else 'str' if is_text else 'Scalar'}? {name}=None")
            parameters += ["*", *keywords] if keywords else []
        results = ", ".join(["Tensor"] * self._result_count)
        return f"({', '.join(parameters)}) -> {results if self._result_count == 1 else f'({results})'}"

    def _fake(self, /, *arguments: Any, **constants: Any) -> Any:
        if not self._result_count:
            return None
        if isinstance(kernel := self.kernel, PortableKernel):
            signature = kernel.specialize(**_given(constants))._signature_for(arguments)
        else:
            signature = kernel._signature
        tensors = {x.name: y for x, y in zip(self._operands, arguments, strict=True) if x.role != "scalar"}
        layouts = {name: Layout(tuple(x.shape), (), as_dtype(x.dtype), HOST) for name, x in tensors.items()}
        arrays, like = tuple(x for x in signature if x.role != "scalar"), next(iter(tensors.values()))
        types = missing_outputs(arrays, [layouts.get(x.name) for x in arrays])
        results = tuple(like.new_empty(shape, dtype=torch_dtype(dtype)) for shape, dtype in types)
        return results[0] if len(results) == 1 else results

    @property
    def joins_graphs(self) -> bool:
        """Tuning needs real arrays, and an axis that must be contiguous needs eager mode's strides."""
        is_free = all(x.contiguous_axis is None and x.role in ("input", "scalar") for x in self._operands)
        return is_free and not isinstance(self.kernel, AutotunedKernel)

    def lowering(self, node: Any) -> Callable[..., Any]:
        """For the back end, in which this node of an ATen graph becomes a call of the kernel."""
        examples = [value_of(x) if isinstance(x, torch.fx.Node) else x for x in node.args]
        device = next(x.device for x in examples if isinstance(x, torch.Tensor))
        are_row_major = [isinstance(x, torch.Tensor) and memory_order(x) is None and is_dense(x) for x in examples]

        def trace(*arguments: Any, **constants: Any) -> Any:
            tracer = KernelTracer(target_at(torch_device(device)).arch, call_kernel, _fixed_number)
            given = [_row_major(x) if is_so else x for x, is_so in zip(arguments, are_row_major, strict=True)]
            with tracing_kernels(tracer):
                result = self.run(*given, **constants)
            return list(result) if isinstance(result, tuple) else result

        return trace

    def set_backward(self, backward: Callable[..., Any]) -> None:
        wanted, count = inspect.signature(backward).parameters, len(self._operands)
        takes_result = "result" in wanted and wanted["result"].kind is inspect.Parameter.KEYWORD_ONLY
        arrays, known = [position for position, x in enumerate(self._operands) if x.role != "scalar"], dict[str, Any]()
        if isinstance(self.kernel, PortableKernel):
            parameters = self.kernel._definition.parameters
            known = parameters.defaults | {x: y for x, y in self.kernel._values.items() if x in parameters.constants}

        def setup_context(ctx: Any, inputs: Sequence[Any], output: Any, keyword_only_inputs: Any = None) -> None:
            save(ctx, [*inputs, *((output if isinstance(output, tuple) else [output]) if takes_result else ())])
            ctx.constants = {x: y for x, y in (known | _given(keyword_only_inputs or {})).items() if x in wanted}

        def gradients(ctx: Any, *grads: Any) -> tuple[Any, ...]:
            refuse_second_derivatives()
            inputs, results = (saved := restored(ctx))[:count], tuple(saved[count:])
            named = {"result": results[0] if len(results) == 1 else results} if takes_result else {}
            found = backward(*grads, *inputs, **ctx.constants, **named)
            found = tuple(found) if isinstance(found, tuple | list) else (found,)
            if len(found) not in (len(arrays), count):
                names = ", ".join(self._operands[position].name for position in arrays)
                raise ArgumentError(
                    f"backward must return a gradient or None for each of {names}, but gave {len(found)}"
                )
            return found if len(found) == count else tuple(map(dict(zip(arrays, found, strict=True)).get, range(count)))

        self.definition.register_autograd(gradients, setup_context=setup_context)


def _row_major(tensor: Tensor) -> Tensor:
    """The graph drops a call of `contiguous`, which would cost the kernel its fast variant."""
    strides, _ = strides_and_offset(node := tensor.node) or (None, 0)
    wanted = row_major_strides(node.shape)
    if strides is not None and all(x == y or size == 1 for size, x, y in zip(node.shape, strides, wanted, strict=True)):
        return tensor
    return Tensor(nodes.copy(node, "a kernel takes it row-major"))


def _fixed_number(number: Any) -> Any:
    if is_symbolic([number]):
        raise UnsupportedError("a constant of the kernel is symbolic")
    return number


def joins_graphs(target: Any) -> bool:
    return target in KERNEL_OPS and KERNEL_OPS[target].joins_graphs


def _given(constants: Mapping[str, Any]) -> dict[str, Any]:
    """A symbolic number takes its present value, and leaves a guard."""
    exact = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
    return {name: exact[type(x)](x) if type(x) in exact else x for name, x in constants.items() if x is not None}


def _name_of(kernel: Kernel) -> str:
    return kernel._definition.name if isinstance(kernel, PortableKernel) else kernel._name


def _identity_of(kernel: Kernel) -> str | None:
    """What tells it from every other kernel in any process, or None if nothing does."""
    if not isinstance(kernel, PortableKernel):
        parts = [x.source.key if x.source else (tuple(x.guards), x.description, x.asm) for x in kernel._variants]
        return None if None in parts else f"{kernel._arch.name} {parts}"
    definition, code = kernel._definition, kernel._definition.function.__code__
    is_global = getattr(global_named_like(kernel), "_definition", None) is definition
    if not is_global or not is_plain(values := tuple(sorted((definition.defaults | dict(kernel._values)).items()))):
        return None
    body = code.co_code, code.co_names, [x for x in code.co_consts if is_plain(x)]
    return repr((kernel.__module__, kernel.__qualname__, body, values, kernel._own_arch, kernel._position))
