"""A kernel as a header and a source file. The source is the fixed code of parts/, around what is written here."""

from __future__ import annotations

from importlib import resources
from typing import NamedTuple

from rockwise.abi.description import TensorMap
from rockwise.abi.saved_kernel import SavedKernel, check_kernel
from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import ArgumentError
from rockwise.c_export.expressions import STATUS, value_of
from rockwise.c_export.header import STATUSES, Header, hidden_axes
from rockwise.c_export.spelling import braced, checked_name, comment, string
from rockwise.c_export.variants import VariantCode, array_names

_BODIES = {
    "launch": "rw_run(arguments, stream)",
    "workspace_bytes": "rw_measure(arguments, bytes)",
    "load": "rw_load_all()",
    "unload": "rw_unload_all()",
    "error_string": "rw_explain(status)",
}


class CFiles(NamedTuple):
    header: str
    source: str  # It begins with a copy of the header, so it compiles alone and under any file name.


def c_files(kernel: SavedKernel, name: str) -> CFiles:
    """Every symbol with linkage begins with `name`."""
    checked_name(name)
    try:
        check_kernel(kernel)
    except ArgumentError as error:
        raise ArgumentError(f"the kernel cannot be written as C: {error}") from None
    header = Header(kernel, name)
    names, is_nvidia = _formula_names(header), header.arch.vendor == "nvidia"
    variants = [VariantCode(x, index, names, len(header.arrays), is_nvidia) for index, x in enumerate(kernel.variants)]
    sections = [
        header.text(),
        "\n".join(f"#define RW_{key} {value}" for key, value in _constants(kernel, header).items()),
        f"typedef {name}_arguments rw_given;",
        *map(_part, ("numbers", "arrays", "launches")),
        _bind_function(header, names),  # Before the driver's header, whose macros might be the names of members.
        _error_function(kernel),
        _part("cuda" if is_nvidia else "hip"),
        *(definition for variant in variants for definition in variant.definitions()),
        *(image for variant in variants for image in variant.images()),
        braced("static const rw_variant rw_variants[] =", [variant.record() for variant in variants], ";"),
        *map(_part, ("modules", "calls")),
        *(braced(header.functions[function], [f"return {body};"]) for function, body in _BODIES.items()),
    ]
    return CFiles(header.text(), "\n\n".join(section.strip() for section in sections) + "\n")


def _part(name: str) -> str:
    return (resources.files(__package__) / "parts" / f"{name}.c").read_text()


def _formula_names(header: Header) -> dict[str, str]:
    numbers = [*header.sizes, *(scalar.name for scalar in header.scalars)]
    names = {name: f"call->numbers[{position}]" for position, name in enumerate(numbers)}
    for position, operand in enumerate(header.arrays):
        names |= array_names(operand.name, len(operand.shape), position)
    return names | {"multiprocessors": "call->multiprocessors"}


def _constants(kernel: SavedKernel, header: Header) -> dict[str, object]:
    descriptions, arch = [variant.description for variant in kernel.variants], header.arch
    arguments = [[x for launch in description.launches for x in launch.arguments] for description in descriptions]
    lengths = {
        "AXES": [len(operand.shape) for operand in header.arrays],
        "NUMBERS": [len(header.sizes) + len(header.scalars)],
        "WORKSPACES": [len(description.workspaces) for description in descriptions],
        "LAUNCHES": [len(description.launches) for description in descriptions],
        "ARGUMENTS": [len(each) for each in arguments],
        # With the most padding that each could need.
        "ARGUMENT_BYTES": [sum(192 if isinstance(x, TensorMap) else 16 for x in each) for each in arguments],
    }
    constants: dict[str, object] = {f"MOST_{key}": max([1, *values]) for key, values in lengths.items()}
    constants |= {"OPERANDS": len(header.arrays), "VARIANTS": len(descriptions)}
    if arch.vendor == "amd":
        return constants | {"ARCH": string(arch.name)}
    major, minor = arch.capability
    return constants | {"CAPABILITY": 10 * major + minor, "RUNS_ON_LATER_GPUS": int(arch.runs_on_later_gpus)}


def _bind_function(header: Header, names: dict[str, str]) -> str:
    lines = ["(void)given;"] * (not header.operands)
    lines += [f"{names[size]} = given->{member};" for size, member in header.sizes.items()]
    for scalar in header.scalars:
        value = f"given->{header.operands[scalar.name]}"
        word = f"rw_bits_of(&{value}, sizeof {value})" if as_dtype(scalar.dtype).is_float else value
        lines.append(f"{names[scalar.name]} = {word};")
    for position, x in enumerate(header.arrays):
        array, fastest = f"call->arrays[{position}]", -1 if x.contiguous_axis is None else x.contiguous_axis
        facts = f"RW_{x.role.upper()}", as_dtype(x.dtype).bytes, len(x.shape), hidden_axes(x), x.batch_axes, fastest
        strides = f"given->{header.strides[x.name]}" if x.name in header.strides else "NULL"
        steps = [f"const rw_operand operand = {{{', '.join(map(str, facts))}}};"]
        steps += [f"{array}.sizes[{axis}] = {value_of(size, names)};" for axis, size in enumerate(x.shape)]
        steps += [f"RW_TRY(rw_bind_array({STATUS}, &{array}, operand, given->{header.operands[x.name]}, {strides}));"]
        lines.append(braced(comment(f"{x.name}[{', '.join(x.shape)}]"), steps))
    return braced("static int rw_bind(rw_call *call, const rw_given *given)", [*lines, "return call->status;"])


def _error_function(kernel: SavedKernel) -> str:
    details = {
        "ROCKWISE_NO_VARIANT": f"; the last one needs {'; '.join(kernel.variants[-1].guards) or 'nothing'}",
        "ROCKWISE_WRONG_DEVICE": f", which is for {kernel.arch}",
    }
    cases = [f"if (status == {x}) return {string(meaning + details.get(x, ''))};" for x, meaning in STATUSES.items()]
    return braced("static const char *rw_own_error(int status)", [*cases, "return NULL;"])
