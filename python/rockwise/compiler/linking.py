"""Joins the modules of several kernels into one, whose launches run in their order.

Only the attributes that speak to the host change: which array each argument is, and the formulas.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from rockwise.abi.build import STAGES, Build
from rockwise.abi.description import Formula, Operand, Workspace
from rockwise.abi.formulas import substituted
from rockwise.base.errors import ArgumentError
from rockwise.base.signals import holding_signals
from rockwise.compiler.compilation import Compilation
from rockwise.ir.attributes import get_attribute, set_attributes, to_attribute
from rockwise.ir.context import new_context
from rockwise.ir.description import record_fields, signature_of, workspaces_of
from rockwise.ir.kernel_function import MEANING, KernelFunction
from rockwise.ir.source import parse_module, print_module
from rockwise.ir.structure import body_of, children, rename_symbol, walk

if TYPE_CHECKING:  # rockwise.ir has to be the first to load MLIR.
    from mlir import ir


class Place(NamedTuple):
    array: str  # An operand of the whole, or a temporary.
    offset: Formula = "0"  # In bytes.


@dataclass(frozen=True)
class Part:
    """One kernel, in terms of the whole."""

    code: Build | Callable[[], str]  # A function that traces it lets a worker do the linking, and the cache keep it.
    places: Mapping[str, Place]  # Of each of its arrays.
    formulas: Mapping[str, Formula]  # For its sizes, strides, spans and scalars.
    is_trusted: bool = True  # IR from a file is parsed in a worker first.


def link(
    name: str,
    signature: Sequence[Operand],
    guards: Sequence[Formula],
    temporaries: Mapping[str, Formula],
    parts: Sequence[Part],
) -> str:
    """The text of the module. `temporaries` has the bytes of the arrays that only the parts see."""
    texts = _texts_of_one_stage(parts)
    with holding_signals(), new_context() as context:
        modules = [
            parse_module(text, name, context, isolated=not part.is_trusted)
            for text, part in zip(texts, parts, strict=True)
        ]
        whole, scratch = modules[0].operation, _Scratch(signature)
        (target,) = walk(whole, "gpu.module")
        last_uses = {place.array: number for number, part in enumerate(parts) for place in part.places.values()}
        held: dict[str, str] = {}
        for number, (module, part) in enumerate(zip(modules, parts, strict=True)):
            for array, _ in part.places.values():
                if array in temporaries and array not in held:
                    held[array] = scratch.take(temporaries[array])
            places = {inner: x._replace(array=held.get(x.array, x.array)) for inner, x in part.places.items()}
            own = {
                x.name: scratch.take(substituted(x.bytes, part.formulas), x.zeroed)
                for x in workspaces_of(module.operation)
            }
            _rewrite(module.operation, places, own, part.formulas)
            scratch.give_back([*own.values(), *(x for array, x in held.items() if last_uses[array] == number)])
            (source,) = walk(module.operation, "gpu.module")
            for op in children(body_of(source)):
                if (symbol := get_attribute(op, "sym_name")) is not None:
                    rename_symbol(op, f"{name}_{number}_{symbol}", source)
            for op in children(body_of(source)) if number else ():
                body_of(target).append(op)
        bits = max(get_attribute(module.operation, "rock.index_bits", 64) for module in modules)
        set_attributes(
            whole,
            {
                "rock.name": name,
                "rock.index_bits": bits,
                "rock.signature": list(map(record_fields, signature)),
                "rock.guards": guards,
                "rock.workspaces": list(map(record_fields, scratch.workspaces())),
            },
        )
        return print_module(whole, locations=True)


def _texts_of_one_stage(parts: Sequence[Part]) -> list[str]:
    """The earliest that all have. A kernel that was written by hand may start at a later one."""
    codes = [part.code for part in parts]
    builds = {code: _Traced(code()) if callable(code) else code for code in dict.fromkeys(codes)}
    for stage in STAGES[: STAGES.index("target")]:
        with contextlib.suppress(ArgumentError):
            return [builds[code].ir(stage, locations=True) for code in codes]
    return [builds[code].ir("target", locations=True) for code in codes]


class _Traced(NamedTuple):
    text: str

    def ir(self, stage: str, *, locations: bool) -> str:
        return self.text if stage == STAGES[0] else Compilation(self.text).ir(stage, locations=locations)


class _Scratch:
    """Workspaces. Arrays that are never alive together share one, which is as large as the largest."""

    def __init__(self, signature: Sequence[Operand]) -> None:
        names = [text for operand in signature for text in (operand.name, *operand.shape)]
        self._prefix = "workspace"
        while any(name.startswith(self._prefix) for name in names):
            self._prefix += "_"
        self._sizes: dict[str, dict[Formula, None]] = {}
        self._free, self._zeroed = list[str](), set[str]()

    def take(self, size: Formula, is_zeroed: bool = False) -> str:
        if self._free and not is_zeroed:  # That happens before the first launch.
            self._free.remove(name := next((x for x in self._free if size in self._sizes[x]), self._free[0]))
        else:
            name = f"{self._prefix}{len(self._sizes)}"
        self._sizes.setdefault(name, {})[size] = None
        self._zeroed |= {name} if is_zeroed else set()
        return name

    def give_back(self, names: Sequence[str]) -> None:
        self._free += names

    def workspaces(self) -> list[Workspace]:
        largest = {name: functools.reduce("max({}, {})".format, sizes) for name, sizes in self._sizes.items()}
        return [Workspace(name, substituted(size, {}), name in self._zeroed) for name, size in largest.items()]


def _rewrite(
    module: ir.Operation, places: Mapping[str, Place], workspaces: Mapping[str, str], formulas: Mapping[str, Formula]
) -> None:
    roles = {operand.name: operand.role for operand in signature_of(module)}
    places = {**places, **{inner: Place(outer) for inner, outer in workspaces.items()}}
    formulas = {**formulas, **{f"{inner}.address": f"{x.array}.address + ({x.offset})" for inner, x in places.items()}}
    formulas |= {f"{x}.{field}": f"{y}.{field}" for x, y in workspaces.items() for field in ("span", "stride0")}
    formula = functools.partial(substituted, formulas=formulas)

    def moved(fields: dict[str, Any]) -> dict[str, Any]:
        array, start = places[fields["array"]]
        offset = substituted(f"({start}) + ({formula(fields.get('offset', '0'))})", {})
        return fields | {"array": array, "offset": None if offset == "0" else offset}

    def translated(meaning: dict[str, Any]) -> dict[str, Any]:
        if "array" in meaning:  # The role that it had tells LLVM which arrays this launch only reads.
            unknown = {"coarse_grained": None}  # A caller in C may bring any memory as the workspace.
            return {"role": roles.get(meaning["array"])} | moved(meaning) | unknown
        if recipe := meaning.get("tensor_map"):
            lengths = {key: list(map(formula, recipe[key])) for key in ("sizes", "strides")}
            return {"tensor_map": moved(recipe) | lengths}
        return meaning | {"value": formula(meaning["value"])}

    for kernel in KernelFunction.all_in(module):
        kernel.set_argument_attributes([to_attribute({MEANING: translated(x)}) for x in kernel.meanings()])
        set_attributes(kernel.op, {"rock.grid": list(map(formula, get_attribute(kernel.op, "rock.grid")))})
