"""Traces Python functions into a module of blockwise IR."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

from mlir import ir

from rockwise.abi.description import Formula, Workspace
from rockwise.base.dtypes import DType, as_dtype
from rockwise.base.errors import CompileError, Diagnostic, UnsupportedError
from rockwise.base.signals import holding_signals
from rockwise.compiler.compilation import Compilation
from rockwise.compiler.source import Source
from rockwise.ir.attributes import get_attribute, set_attributes
from rockwise.ir.context import new_context
from rockwise.ir.description import FORMAT_VERSION, host_formula, record_fields
from rockwise.ir.indices import as_index, as_value
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number
from rockwise.ir.op_count import counting_ops
from rockwise.ir.source import compile_error
from rockwise.ir.structure import body_of
from rockwise.ir.types import GLOBAL, index_type, integer_type, memref_type, scalar_type
from rockwise.lang.assumptions import MAX_32_BIT_INDEX, Assumptions, fast_axis
from rockwise.lang.index_guards import index_guards
from rockwise.lang.index_tiles import watching_widths
from rockwise.lang.locations import here, is_user_code, naming_no_ops, naming_the_line
from rockwise.lang.loops import closing_loops
from rockwise.lang.rematerialization import noting_replaced_tiles, remove_unread
from rockwise.lang.scalars import checking_scalars
from rockwise.lang.views import View
from rockwise.layout.builders import TopDownBuilder
from rockwise.layout.tiles import CHUNK_BYTES, axis_names
from rockwise.passes.pipeline import run_passes
from rockwise.passes.remove_dead_ops import RemoveDeadOps
from rockwise.runtime.variant import Variant
from rockwise.targets.archs import BUFFER_BYTES, Arch, find_arch


class ModuleBuilder:
    """One variant while it is traced: a module of launches, which run in order."""

    def __init__(self, name: str, arch: Arch, assumptions: Assumptions) -> None:
        self.arch, self.assumptions, self._workspaces = arch, assumptions, list[Workspace]()
        self.module = ir.Module.create()
        with ir.InsertionPoint(self.module.body):
            self._kernels = ir.Operation.create(
                "gpu.module", attributes={"sym_name": ir.StringAttr.get("kernels")}, regions=1
            )
        self._kernels.regions[0].blocks.append()
        attributes = {
            "rock.version": FORMAT_VERSION,
            "rock.name": name,
            "rock.arch": arch.name,
            "rock.index_bits": assumptions.index_bits,
            "rock.signature": [record_fields(operand) for operand in assumptions.signature],
            "rock.guards": assumptions.guards(),
        }
        if arch.shared_bytes < find_arch(arch.name).shared_bytes:  # The passes know only what the IR says.
            attributes["rock.max_shared_bytes"] = arch.shared_bytes
        set_attributes(self.module.operation, attributes)

    @contextlib.contextmanager
    def launch(
        self,
        name: str,
        *,
        threads: int,
        cluster: int = 1,
        occupancy: int = 1,
        overlaps: bool = False,
        alternates: bool = False,
        pins_waits: bool = False,
        scalar_selects: bool = False,
    ) -> Iterator[None]:
        """Traces one kernel function. It has a single block until its code asks for a grid."""
        with ir.InsertionPoint(body_of(self._kernels)), here():
            function = ir.Operation.create("gpu.func", regions=1)
        attributes: dict[str, Any] = {
            "sym_name": name,
            "function_type": ir.TypeAttr.get(ir.FunctionType.get([], [])),
            "gpu.kernel": True,
            "known_block_size": ir.DenseI32ArrayAttr.get([threads, 1, 1]),
        }
        options = {"rock.cluster": cluster, "rock.occupancy": occupancy}
        attributes |= {"rock.overlaps": True} if overlaps and self.arch.has_dependent_launch else {}
        attributes |= {"rock.alternates": True} if alternates else {}
        attributes |= {"rock.pins_waits": True} if pins_waits else {}
        attributes |= {"rock.scalar_selects": True} if scalar_selects else {}
        set_attributes(function, attributes | {key: value for key, value in options.items() if value != 1})
        with ir.InsertionPoint(function.regions[0].blocks.append()), function.location:
            with closing_loops():
                yield
            ir.Operation.create("gpu.return")
        set_attributes(function, {"rock.grid": get_attribute(function, "rock.grid", (str(cluster), "1", "1"))})

    def size(self, formula: Formula) -> int | Number:
        if formula.isdigit() and formula != "0":
            return int(formula)
        return host_value(formula, **self.assumptions.size_facts(formula))

    def operand(self, name: str, line_length: int | None = None) -> View:
        """With a `line_length`, the array ends there along its fast axis, for TMA too."""
        operand = next(operand for operand in self.assumptions.signature if operand.name == name)
        is_aligned, fast = name in self.assumptions.aligned, fast_axis(operand)

        def stride(axis: int) -> int | Number:
            if operand.shape[axis] == "1" or (is_aligned and axis == fast):
                return int(operand.shape[axis] != "1")
            return host_value(f"{name}.stride{axis}", **self.assumptions.stride_facts(operand))

        sizes, strides = [self.size(size) for size in operand.shape], list(map(stride, range(len(operand.shape))))
        if line_length:
            sizes[fast] = line_length
        view = strided_view(
            name, as_dtype(operand.dtype), sizes, strides, fast, is_aligned, self.assumptions.chunk_bytes(name)
        )
        return view.read_only() if operand.role == "input" else view

    def scalar(self, name: str) -> Number:
        """An integer is an index."""
        dtype = next(as_dtype(operand.dtype) for operand in self.assumptions.signature if operand.name == name)
        return host_scalar(name, dtype) if dtype.is_float else host_value(name)

    def workspace(self, name: str, size: Formula) -> None:
        """Declares `size` bytes of scratch memory, which `strided_view` can then view. Each launch may declare it."""
        if all(workspace.name != name for workspace in self._workspaces):
            self._workspaces.append(Workspace(name, size))
        set_attributes(self.module.operation, {"rock.workspaces": list(map(record_fields, self._workspaces))})


def host_value(formula: Formula, **facts: int) -> Number:
    """An index that the host computes. The facts are its `min`, `max` and `divisor`."""
    facts = {name: value for name, value in facts.items() if (name, value) != ("divisor", 1)}
    return Number(KernelFunction.current().argument(index_type(), value=formula, **facts))


def formula_of(size: int | Number) -> Formula | None:
    """How the host computes an index, if it can."""
    return host_formula(as_value(size))


def host_scalar(name: str, dtype: DType) -> Number:
    """A scalar operand of 32 or 64 bits."""
    return Number(KernelFunction.current().argument(integer_type(dtype.bits), value=name)).bitcast(scalar_type(dtype))


def flat_array(
    array: str,
    dtype: DType,
    is_aligned: bool,
    max_bytes: int | None = None,
    *,
    is_ours: bool = False,
    chunk_bytes: int = CHUNK_BYTES,
) -> View:
    """An operand or a workspace, by offsets from its first element.

    With `max_bytes`, all elements lie from there up to that. With `is_ours`, the program allocates it.
    """
    kernel, type_ = KernelFunction.current(), memref_type([None], scalar_type(dtype.storage), GLOBAL)
    facts = {"coarse_grained": True} if is_ours and kernel.arch.vendor == "amd" else {}
    alignment = chunk_bytes if is_aligned else None
    return View(kernel.argument(type_, array=array, alignment=alignment, max_bytes=max_bytes, **facts), dtype)


def strided_view(
    array: str,
    dtype: DType,
    sizes: Sequence[Any],
    strides: Sequence[Any],
    fast: int,
    is_aligned: bool,
    chunk_bytes: int = CHUNK_BYTES,
) -> View:
    names = axis_names(len(sizes))
    weights = {names[axis]: as_index(strides[axis]) for axis in sorted(range(len(sizes)), key=fast.__eq__)}
    builder = TopDownBuilder(**dict(zip(names, map(as_index, sizes), strict=True)))
    max_bytes = descriptor_bytes(array, dtype) if is_aligned else None
    flat = flat_array(array, dtype, is_aligned, max_bytes, chunk_bytes=chunk_bytes)
    return flat.under(builder.embed("offset", None, **weights).build())


def descriptor_bytes(array: str, dtype: DType) -> int | None:
    """The `max_bytes` of an array that no negative offset reaches, if AMD's buffer accesses can serve it."""
    kernel = KernelFunction.current()
    if not kernel.arch.buffer_flags or kernel.index_bits != 32:
        return None
    is_implied = dtype.bytes * MAX_32_BIT_INDEX <= BUFFER_BYTES
    fits = is_implied or _descriptor_guard(array, dtype) in get_attribute(kernel.module, "rock.guards")
    return BUFFER_BYTES if fits else None


def _descriptor_guard(array: str, dtype: DType) -> Formula:
    return f"{array}.span <= {BUFFER_BYTES // dtype.bytes}"


def _with_descriptor_guards(assumptions: Assumptions, arch: Arch) -> Assumptions:
    """Larger arrays take a later variant, which has 64-bit addresses."""
    if not arch.buffer_flags or assumptions.index_bits != 32:
        return assumptions
    aligned = [(x.name, as_dtype(x.dtype)) for x in assumptions.signature if x.name in assumptions.aligned]
    guards = [_descriptor_guard(*x) for x in aligned if x[1].bytes * MAX_32_BIT_INDEX > BUFFER_BYTES]
    return dataclasses.replace(assumptions, requirements=(*assumptions.requirements, *guards))


def trace(
    name: str, arch: Arch, assumptions: Assumptions, body: Callable[[ModuleBuilder], None], guards_indices: bool = False
) -> str:
    """The blockwise IR, with locations. Every kernel is compiled from such text, so its printed IR is all there is."""
    with holding_signals(unless=is_user_code), new_context(), ir.Location.name(name), naming_the_line():
        program = ModuleBuilder(name, arch, assumptions)
        try:
            with counting_ops(), watching_widths(), checking_scalars() as growing, noting_replaced_tiles() as replaced:
                body(program)
        except RecursionError as error:
            message = "the kernel recurses too deeply, or an index depends on too long a chain of ops"
            raise UnsupportedError(message).with_traceback(error.__traceback__) from None
        try:
            program.module.operation.verify()
        except ir.MLIRError as error:
            raise _explained(compile_error(error)) from None
        if guards_indices:
            guards = (*assumptions.guards(), *index_guards(program.module.operation, growing))
            set_attributes(program.module.operation, {"rock.guards": guards})
        remove_unread(replaced)
        run_passes(program.module, [RemoveDeadOps(), "canonicalize,cse", RemoveDeadOps()])
        return program.module.operation.get_asm(enable_debug_info=True)


def variant(
    name: str,
    arch: Arch,
    assumptions: Assumptions,
    config: object,
    body: Callable[[ModuleBuilder], None],
    label: str = "",
    *,
    is_the_users: bool = False,
) -> Variant:
    """The assumptions of a kernel of the library cover its arithmetic. A user's kernel gets guards for that.

    A `body` of the library is traced once for all processes, unless it is a closure or holds a user's code. So it may
    read only its own fields and arguments, and the constants of our modules.
    """
    assumptions = _with_descriptor_guards(assumptions, arch)
    guards_indices = is_the_users and assumptions.index_bits == 32
    source = Source(functools.partial(trace, name, arch, assumptions, body, guards_indices), is_the_users=is_the_users)

    def build() -> Compilation:
        with naming_no_ops():
            return source.build()

    guards: Iterable[Formula] = (known := assumptions.guards())
    if guards_indices:
        guards = _TracedGuards(known, lambda: made._ask(lambda built: cast(Compilation, built).interface.guards))
    made: Variant = Variant(label or assumptions.name, guards, config, build, source=source)
    return made


def variant_in_parts(
    name: str, arch: Arch, assumptions: Assumptions, config: object, bodies: Sequence[Callable[[ModuleBuilder], None]]
) -> Variant:
    """For launches of the library that take long to compile. The bodies run in this order, and share workspaces."""
    make = functools.partial(variant, name, arch, assumptions, config)
    return dataclasses.replace(make(functools.partial(_in_turn, tuple(bodies))), parts=list(map(make, bodies)))


def _in_turn(bodies: Sequence[Callable[[ModuleBuilder], None]], builder: ModuleBuilder) -> None:
    for body in bodies:
        body(builder)


@dataclass(frozen=True)
class _TracedGuards:
    """Guards of which only the first are known without a trace. A call that fails one of those causes none."""

    known: tuple[Formula, ...]
    find_all: Callable[[], tuple[Formula, ...]]

    def __iter__(self) -> Iterator[Formula]:
        yield from self.known
        yield from self.find_all()[len(self.known) :]


def _explained(error: CompileError) -> CompileError:
    first = error._diagnostics[0]
    if "does not dominate" not in first.message:
        return error
    message = "this uses a value from inside a loop or branch that has ended; make a tile before it, and update that"
    return CompileError(Diagnostic(message, first.file, first.line, first.column))
