"""Rules for the attributes of a module and of its kernels."""

from __future__ import annotations

import math
import re
from typing import Any

from mlir import ir

from rockwise.abi.build import STAGES
from rockwise.abi.description import Integer, LaunchDescription, Operand, TensorMap
from rockwise.abi.formulas import names_in
from rockwise.abi.saved_kernel import check_signature
from rockwise.base import records
from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import ArgumentError
from rockwise.ir.attributes import get_attribute
from rockwise.ir.description import FORMAT_VERSION, describe, signature_of
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.structure import fail, users, walk
from rockwise.ir.types import GLOBAL, scalar_type, space_of
from rockwise.targets.archs import Arch, find_arch

_IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_MODULE_ATTRIBUTES = {
    "rock.version": int,
    "rock.arch": str,
    "rock.max_shared_bytes": int,
    "rock.stage": str,
    "rock.index_bits": int,
    "rock.name": str,
    "rock.signature": tuple,
    "rock.guards": tuple,
    "rock.workspaces": tuple,
}
_KERNEL_ATTRIBUTES = {
    "rock.grid": tuple,
    "rock.threads": int,
    "rock.cluster": int,
    "rock.occupancy": int,
    "rock.overlaps": bool,
    "rock.alternates": bool,
    "rock.pins_waits": bool,
    "rock.scalar_selects": bool,
    "rock.shared_bytes": int,
}
_LOWERED_DIALECTS = {
    *("affine", "arith", "builtin", "cf", "complex", "func", "gpu", "index", "math", "memref", "rock", "scf"),
    *("ub", "vector", "amdgpu", "llvm", "nvvm", "rocdl"),
}
_NOT_LOWERED = {"gpu.launch": "run --gpu-kernel-outlining first"}
_MEANINGS = {
    **{"array": str, "alignment": int, "max_bytes": int, "offset": str, "role": str, "coarse_grained": bool},
    **{"value": str, "min": int, "max": int, "divisor": int, "tensor_map": dict},
}


def check_module(module: ir.Operation) -> None:
    _check_attributes(module, _MODULE_ATTRIBUTES)
    if not 1 <= (version := get_attribute(module, "rock.version", FORMAT_VERSION)) <= FORMAT_VERSION:
        fail(module, f"has format version {version}, but this Rockwise reads up to {FORMAT_VERSION}; upgrade it")
    if get_attribute(module, "rock.index_bits", 64) not in (32, 64):
        fail(module, "needs 'rock.index_bits' of 32 or 64")
    if get_attribute(module, "rock.stage", STAGES[0]) not in STAGES:
        fail(module, f"needs a 'rock.stage' among {' '.join(STAGES)}")
    if get_attribute(module, "rock.max_shared_bytes", 0) < 0:
        fail(module, "needs a 'rock.max_shared_bytes' of 0 or more")
    if "rock.arch" in module.attributes:
        find_arch(get_attribute(module, "rock.arch"))
    try:
        for operand in signature_of(module):
            records.decode(Operand, records.encode(operand), "operand")
    except (TypeError, ArgumentError) as error:
        fail(module, f"has a malformed signature: {error}")


def check_kernel(kernel: KernelFunction) -> None:
    op = kernel.op
    _check_attributes(op, _KERNEL_ATTRIBUTES)
    for position, meaning in enumerate(kernel.meanings()):
        is_valid = isinstance(meaning, dict) and all(type(x) is _MEANINGS.get(name) for name, x in meaning.items())
        if not is_valid or min(meaning.get("alignment", 1), meaning.get("divisor", 1)) < 1:
            fail(op, f"has a malformed 'rock.argument' on argument {position}; its keys are {' '.join(_MEANINGS)}")
        if meaning.get("min", -math.inf) > meaning.get("max", math.inf):
            fail(op, f"has a 'min' above the 'max' of argument {position}")
        if "tensor_map" in meaning and not (
            str(kernel.parameters[position].type) == "!llvm.ptr" and kernel.arch.has_tma
        ):
            fail(op, f"can take a tensor map as argument {position} only as an !llvm.ptr, on an arch with TMA")
    if min(get_attribute(op, "known_grid_size", (1,))) < 1:
        fail(op, "needs a positive 'known_grid_size'")
    if "rock.arch" not in kernel.module.attributes or "known_block_size" not in op.attributes:
        return
    arch, launched = kernel.arch, math.prod(kernel.block)
    if min(kernel.block) < 1 or not 1 <= kernel.threads <= launched <= arch.max_threads:
        fail(
            op, f"has {launched} threads, {kernel.threads} of them computing, but {arch} takes 1 to {arch.max_threads}"
        )
    if not 1 <= kernel.cluster <= arch.max_cluster or kernel.occupancy < 1:
        fail(op, f"needs a positive occupancy, and a cluster of 1 to {arch.max_cluster} blocks on {arch}")
    if not 0 <= (used := get_attribute(op, "rock.shared_bytes", 0)) <= arch.shared_bytes:
        fail(op, f"needs {used} bytes of LDS, but {arch} has {arch.shared_bytes}")


def check_lowerable(module: ir.Operation) -> None:
    """The passes leave alone what they do not know, so such IR would come out unchanged, and marked as lowered."""
    for op in walk(module):
        dialect = op.name.partition(".")[0]
        if dialect not in _LOWERED_DIALECTS:
            fail(op, f"cannot be lowered, since Rockwise has no passes for the {dialect} dialect")
        if any(isinstance(x.type, ir.RankedTensorType | ir.UnrankedTensorType) for x in op.results):
            fail(op, "cannot be lowered, since it gives a tensor; a kernel works on memrefs and vectors")
        if op.name in _NOT_LOWERED:
            fail(op, f"cannot be lowered; {_NOT_LOWERED[op.name]}")
    if not walk(module, "gpu.func"):
        fail(module, "holds no kernel gpu.func")


def check_launchable(module: ir.Operation) -> None:
    """What the host relies on. IR that is only transformed, and never run, can do without."""
    kernels = KernelFunction.all_in(module)
    for kernel in kernels:
        if any(isinstance(x.type, ir.MemRefType) and space_of(x.type) != GLOBAL for x in kernel.parameters):
            fail(kernel.op, "can take arrays only in global memory")
        for attribution in list(kernel.body.arguments)[len(kernel.parameters) :]:
            for user in users(attribution):
                if user.name.startswith("rock."):  # It would get no barriers.
                    fail(user, "takes buffers from rock.alloc, and not the function's attributions")
        if "gpu.kernel" not in kernel.op.attributes:
            fail(kernel.op, "must be a kernel")
    check_symbol_names(module, kernels[0].arch)
    try:
        signature = signature_of(module)
        description = records.decode(LaunchDescription, records.encode(describe(module)), "launch")
        arrays = {x.name: scalar_type(as_dtype(x.dtype).storage) for x in signature}
        formulas = [*get_attribute(module, "rock.guards", ()), *(size for x in signature for size in x.shape)]
        for launch in description.launches:
            formulas += [*launch.grid, *(x.value for x in launch.arguments if isinstance(x, Integer))]
            formulas += [x.offset for x in launch.arguments if not isinstance(x, Integer)]
            formulas += [y for x in launch.arguments if isinstance(x, TensorMap) for y in x.sizes + x.strides]
        for formula in formulas:
            names_in(formula)
    except (TypeError, KeyError, AttributeError, ArgumentError) as error:
        fail(module, f"has a malformed signature, grid or argument meaning: {error}")
    workspaces = [workspace.name for workspace in description.workspaces]
    for name in (get_attribute(module, "rock.name", kernels[0].name), *arrays, *workspaces):
        if not _IDENTIFIER.fullmatch(name):
            fail(module, f"names a kernel, operand or workspace {name!r}, which is no ASCII identifier")
    try:
        check_signature(signature)
    except ArgumentError as error:
        fail(module, f"has a malformed signature: {error}")
    for kernel in kernels:
        for parameter, meaning in zip(kernel.parameters, kernel.meanings(), strict=True):
            name = meaning.get("tensor_map", meaning).get("array")
            if name is not None and name not in arrays and name not in workspaces:
                fail(kernel.op, f"takes the array '{name}', which is no operand or workspace")
            element = getattr(parameter.type, "element_type", None)
            if "array" in meaning and (element is None or element != arrays.get(name, element)):
                fail(kernel.op, f"takes the array '{name}' as {parameter.type}, which does not match the signature")


def check_symbol_names(module: ir.Operation, arch: Arch) -> None:
    """They go into the assembly, where LLVM would abort on an odd one, or print it as it is."""
    for op in walk(module, "gpu.func", "func.func", "llvm.func", "memref.global", "llvm.mlir.global"):
        if not _IDENTIFIER.fullmatch(name := get_attribute(op, "sym_name")):
            fail(op, f"needs a name that is an ASCII identifier, not {name!r}")
        if name in arch.reserved_names:
            fail(op, f"has the name {name!r}, which the assembler of {arch} reserves; choose another")


def _check_attributes(op: ir.Operation, known: dict[str, Any]) -> None:
    for name in (op.attributes[position].name for position in range(len(op.attributes))):
        if name.startswith("rock.") and name not in known:
            fail(op, f"has the unknown attribute '{name}'; it may have {' '.join(known)}")
        if name in known and type(get_attribute(op, name)) is not known[name]:
            fail(op, f"has a '{name}' of the wrong kind")
