"""What a C caller sees of a kernel: a struct of arguments, five functions and the statuses."""

from __future__ import annotations

import itertools
import math

from rockwise.abi.description import Formula, Operand
from rockwise.abi.saved_kernel import SavedKernel
from rockwise.base.dtypes import as_dtype
from rockwise.c_export.spelling import Members, braced, comment
from rockwise.targets.archs import find_arch

# Their values count down from 0. Headers of different versions meet in one program, so this table never changes.
STATUSES = {
    "ROCKWISE_OK": "no error",
    "ROCKWISE_BAD_SIZE": "a size is negative, or the kernel would divide by zero",
    "ROCKWISE_BAD_POINTER": "a pointer is null, or is no multiple of its element's size",
    "ROCKWISE_BAD_STRIDES": "an array is contiguous along the wrong axis, or elements of a written one share memory",
    "ROCKWISE_OVERLAP": "an array that is written overlaps another",
    "ROCKWISE_NO_VARIANT": "no variant of the kernel takes these arguments",
    "ROCKWISE_TOO_LARGE": "an array, a grid or a number that the kernel takes is out of range",
    "ROCKWISE_BAD_WORKSPACE": "the workspace is too small, or is not aligned to 256 bytes",
    "ROCKWISE_WRONG_DEVICE": "this GPU cannot run the kernel",
}
_TYPES = {"f64": "double", "f32": "float", "i8": "int8_t", "i16": "int16_t", "i32": "int32_t", "i64": "int64_t"}
_STREAMS = {"nvidia": "struct CUstream_st", "amd": "struct ihipStream_t"}


def hidden_axes(operand: Operand) -> int:
    """A batch of one is left out, so that a plain matrix has two strides."""
    return len(list(itertools.takewhile("1".__eq__, operand.shape[: operand.batch_axes])))


def _type_of(operand: Operand) -> str:
    """A type that C lacks is held as its bits."""
    dtype = as_dtype(operand.dtype)
    return _TYPES.get(dtype.name, f"uint{8 * dtype.bytes}_t")


def _meaning_of_strides(operand: Operand) -> str:
    """Null strides are those of `rw_set_dense_strides`. Axes are counted as the header shows them."""
    sizes, hidden = operand.shape[hidden_axes(operand) :], hidden_axes(operand)
    fastest = len(sizes) - 1 if operand.contiguous_axis is None else operand.contiguous_axis - hidden
    order = sorted(range(len(sizes)), key=fastest.__eq__)  # From the slowest axis.
    strides = [_product([sizes[later] for later in order[order.index(axis) + 1 :]]) for axis in range(len(sizes))]
    return f"{len(sizes)}, in elements; null means {{{', '.join(strides)}}}: contiguous along axis {order[-1]}"


def _product(sizes: list[Formula]) -> str:
    number = math.prod(int(size) for size in sizes if size.isdecimal())
    factors = [size if size.isidentifier() else f"({size})" for size in sizes if not size.isdecimal()]
    return " * ".join([*factors, str(number)] if number != 1 or not factors else factors)


class Header:
    def __init__(self, kernel: SavedKernel, name: str) -> None:
        self.name, self.arch, self._kernel = name, find_arch(kernel.arch), kernel
        self.arrays = [x for x in kernel.signature if x.role != "scalar"]
        self.scalars = [x for x in kernel.signature if x.role == "scalar"]
        # The members of the struct, by the name of a size or an operand.
        members = Members(["workspace", "workspace_bytes", f"{name}_arguments"])
        sizes = dict.fromkeys(size for x in self.arrays for size in x.shape if size.isidentifier())
        self.sizes = {size: members.add(size) for size in sizes}
        self.operands = {x.name: members.add(x.name) for x in kernel.signature}
        self.strides = {x.name: members.add(f"{x.name}_strides") for x in self.arrays if x.shape[hidden_axes(x) :]}
        arguments = f"const {name}_arguments *arguments"
        self.functions = {
            "launch": f"int {name}_launch({arguments}, {_STREAMS[self.arch.vendor]} *stream)",
            "workspace_bytes": f"int {name}_workspace_bytes({arguments}, size_t *bytes)",
            "load": f"int {name}_load(void)",
            "unload": f"int {name}_unload(void)",
            "error_string": f"const char *{name}_error_string(int status)",
        }

    def _members(self) -> list[str]:
        lines = [f"int64_t {member};" for member in self.sizes.values()]
        for operand in self._kernel.signature:
            member, shape = self.operands[operand.name], ", ".join(operand.shape[hidden_axes(operand) :])
            if operand.role == "scalar":
                lines.append(f"{_type_of(operand)} {member}; {comment(operand.dtype)}")
            else:
                declaration = f"{'const ' * (operand.role == 'input')}{_type_of(operand)} *{member};"
                lines.append(f"{declaration} {comment(f'{operand.role}, {operand.dtype}[{shape}]')}")
        for operand in (x for x in self.arrays if x.name in self.strides):
            lines.append(f"const int64_t *{self.strides[operand.name]}; {comment(_meaning_of_strides(operand))}")
        return [*lines, "void *workspace; /* Or null, to allocate on the stream. */", "size_t workspace_bytes;"]

    def text(self) -> str:
        place = "context" if self.arch.vendor == "nvidia" else "device"
        statuses = [f"{x} = {-index}, {comment(meaning)}" for index, (x, meaning) in enumerate(STATUSES.items())]
        return f"""\
{comment(f"The kernel {self._kernel.name} for {self.arch}. Written by `rockwise gen`; do not edit.")}

#ifndef ROCKWISE_KERNEL_{self.name}_H
#define ROCKWISE_KERNEL_{self.name}_H

#include <stddef.h>
#include <stdint.h>

/* What the functions return. A positive status is an error of the GPU's driver. */
#ifndef ROCKWISE_STATUSES
#define ROCKWISE_STATUSES
{braced("enum", statuses, ";")}
#endif

#ifdef __cplusplus
extern "C" {{
#endif

{_STREAMS[self.arch.vendor]};

/* Zero it, and set what you need. Strides are in the host's memory, and other pointers in the GPU's.
   Shapes are logical: an array's strides say how it lies in memory. */
{braced(f"typedef struct {self.name}_arguments", self._members(), f" {self.name}_arguments;")}

/* Checks the arguments, and enqueues the kernel in the current {place}. It does not wait. */
{self.functions["launch"]};

/* The workspace that a launch with these arguments needs. An array that is still null counts as aligned. */
{self.functions["workspace_bytes"]};

/* Loads all the code into the current {place}. Without this, a launch loads what it needs. */
{self.functions["load"]};

/* Waits for the current {place}, and unloads the code from it. No thread or graph may still use the kernel there. */
{self.functions["unload"]};

/* The meaning of a status, as a static string. */
{self.functions["error_string"]};

#ifdef __cplusplus
}}
#endif

#endif
"""
