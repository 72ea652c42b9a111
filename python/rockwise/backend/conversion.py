"""Converts the target stage to the LLVM dialect, and finishes what upstream's conversion leaves open."""

from __future__ import annotations

import math
from collections.abc import Mapping

from mlir import ir
from mlir.dialects import llvm
from mlir.passmanager import PassManager

from rockwise.backend.alias_scopes import separate_reads_from_copies
from rockwise.backend.assertions import lower_index_checks
from rockwise.backend.late_descriptors import finish_descriptors_late
from rockwise.backend.lds_base import LDS_SYMBOL, take_lds_base_once
from rockwise.backend.masked_loads import hide_masked_loads
from rockwise.backend.paired_rounding import round_in_pairs
from rockwise.backend.paired_selects import select_in_pairs
from rockwise.backend.paired_widening import widen_in_pairs
from rockwise.backend.scalar_registers import spare_scalar_registers
from rockwise.backend.scalarization import scalarize
from rockwise.ir.attributes import get_attribute, set_attributes
from rockwise.ir.description import describe_plain_kernel, signature_of
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number, constant
from rockwise.ir.rules.module import check_symbol_names
from rockwise.ir.source import raising_diagnostics
from rockwise.ir.structure import at_start, before, defining_op, fail, walk
from rockwise.ir.types import integer_type, vector_type
from rockwise.layout.tiles import SWIZZLE_ALIGNMENT
from rockwise.targets.archs import Arch

_PLACEHOLDER_LENGTH = 2**31 - 1  # A bare pointer must stand for a static memref. No access reads the length.
_SIMDS = 4  # Of the compute unit or the workgroup processor that runs a block.
_GRID_WORD = 3  # Where grid_size_x, _y and _z start in HSA's dispatch packet.
_TENSOR_MAP = "{llvm.align = 64 : i64, llvm.byval = !llvm.array<128 x i8>, nvvm.grid_constant}"
# The features that upstream's ops need but do not check for. LLVM would abort the process.
_FEATURES_BY_PREFIX = {
    "wgmma": "has_wgmma",
    "tcgen05": "tensor_memory_columns",
    "mbarrier": "has_mbarriers",
    "cp.async": "async_copy_bytes",
    "cp.async.bulk": "has_tma",
    "fence.": "has_tma",
    "prefetch": "has_tma",
    "cluster": "has_clusters",
    "mapa": "has_clusters",
    "setmaxregister": "has_register_budgets",
    "elect": "has_elect",
    "griddep": "has_dependent_launch",
    "stmatrix": "has_matrix_store",
}


def convert_to_llvm(module: ir.Operation) -> None:
    kernels = KernelFunction.all_in(module)
    if len(walk(module, "gpu.module")) != 1 or not kernels:
        fail(module, "must hold one gpu.module, with a kernel in it")
    check_symbol_names(module, kernels[0].arch)
    describe_plain_kernel(module)
    arch, bits = kernels[0].arch, kernels[0].index_bits
    roles = {operand.name: operand.role for operand in signature_of(module)}
    attributes = {kernel.name: _launch_attributes(kernel, roles) for kernel in kernels}
    for kernel in kernels:
        _check_features(kernel)
        lower_index_checks(kernel)
        _assume_least_values(kernel)
        _make_arguments_static(kernel)
        if arch.has_paired_arithmetic:
            select_in_pairs(kernel.op)
        if arch.has_wgmma:
            finish_descriptors_late(kernel.op)
        if arch.vendor == "nvidia":
            hide_masked_loads(kernel.op)
        scalarize(kernel.op)
        if arch.vendor == "amd":
            _read_launch_shape(kernel)
            spare_scalar_registers(kernel.op)
        elif arch.has_paired_rounding:
            round_in_pairs(kernel.op)
            widen_in_pairs(kernel.op)
    options = f"use-bare-ptr-memref-call-conv=1 index-bitwidth={bits}"
    if arch.vendor == "nvidia":
        conversion = f"convert-gpu-to-nvvm{{{options}}},convert-nvvm-to-llvm,convert-arith-to-llvm"
    else:
        conversion = f"convert-gpu-to-rocdl{{{options} chipset={arch.name} runtime=HIP}}"
    _run(module, f"lower-affine,convert-scf-to-cf,{conversion},reconcile-unrealized-casts")
    for cast in walk(module, "builtin.unrealized_conversion_cast"):
        _resolve_base_address(cast)
    _run(module, "canonicalize,cse")
    for function in walk(module, "llvm.func"):
        if "rock.version" in module.attributes:  # Plain IR may rely on LLVM's own waits.
            separate_reads_from_copies(function)
        if arch.has_clusters:
            take_lds_base_once(function)
        set_attributes(function, attributes.get(get_attribute(function, "sym_name"), {}))
    for variable in walk(module, "llvm.mlir.global"):
        if get_attribute(variable, "sym_name").startswith(LDS_SYMBOL):
            set_attributes(variable, {"alignment": SWIZZLE_ALIGNMENT})
            variable.attributes["linkage"] = ir.Attribute.parse("#llvm.linkage<external>")


def _run(module: ir.Operation, pipeline: str) -> None:
    with raising_diagnostics(module.context):
        PassManager.parse(f"gpu.module({pipeline})").run(walk(module, "gpu.module")[0])


def _check_features(kernel: KernelFunction) -> None:
    arch = kernel.arch
    for op in walk(kernel.op):
        dialect, _, name = op.name.partition(".")
        if dialect in ("nvvm", "nvgpu", "amdgpu", "rocdl") and not _has(arch, dialect, name):
            fail(op, f"does not exist on {arch}")


def _has(arch: Arch, dialect: str, name: str) -> bool:
    if arch.vendor == "amd":
        if name == "lds_barrier":  # Where the arch has none, it becomes inline assembly, which llvmlite cannot emit.
            return not arch.barrier_waits_for_loads
        is_cdna = arch.wave_size == 64
        return dialect in ("amdgpu", "rocdl") and ("wmma" if is_cdna else "mfma") not in name
    features = [feature for prefix, feature in _FEATURES_BY_PREFIX.items() if name.startswith(prefix)]
    return dialect == "nvvm" and all(getattr(arch, x) for x in features)


def _read_launch_shape(kernel: KernelFunction) -> None:
    """ROCDL would ask AMD's device library for it. The dispatch packet has the grid's size in threads."""
    word = integer_type(32)
    for op in walk(kernel.op, "gpu.block_dim", "gpu.grid_dim"):
        axis = "xyz".index(str(op.attributes["dimension"])[-2])
        with before(op):
            size = constant(kernel.block[axis], word)
            if op.name == "gpu.grid_dim":
                packet = llvm.call_intrinsic(llvm.PointerType.get(4), "llvm.amdgcn.dispatch.ptr", [], [], [])
                words = llvm.load(vector_type(_GRID_WORD + 3, word), packet, alignment=4, invariant=True)
                size = Number(words).element(_GRID_WORD + axis).divide_unsigned(size)
            op.results[0].replace_all_uses_with(size.cast(op.results[0].type, unsigned=True).value)
        op.erase()


def _make_arguments_static(kernel: KernelFunction) -> None:
    for parameter in kernel.parameters:
        type_ = parameter.type
        if isinstance(type_, ir.MemRefType) and type_.rank == 1 and not type_.has_static_shape:
            parameter.set_type(ir.MemRefType.get([_PLACEHOLDER_LENGTH], type_.element_type, None, type_.memory_space))
    kernel.set_argument_attributes([ir.DictAttr.get({})] * len(kernel.parameters))


def _assume_least_values(kernel: KernelFunction) -> None:
    """Once loops are unrolled, LLVM can then drop the masks of the elements that are sure to exist."""
    for parameter, meaning in zip(kernel.parameters, kernel.meanings(), strict=True):
        if meaning.get("min", 0) > 1:
            with at_start(kernel.op):
                llvm.intr_assume((Number(parameter) >= meaning["min"]).value, [], [])


def _launch_attributes(kernel: KernelFunction, roles: Mapping[str, str]) -> dict[str, object]:
    """For the function that `kernel` will become."""
    arguments = []
    starts_early = kernel.starts_early
    for meaning in kernel.meanings():
        # With such promises, a load could move ahead of the wait of a kernel that starts early.
        role = None if starts_early else meaning.get("role") or roles.get(meaning.get("array", ""))
        # A call refuses an output that overlaps another array, and inputs are only read.
        promises = {"input": "{llvm.noalias, llvm.readonly}", "output": "{llvm.noalias}"}.get(role or "", "{}")
        arguments.append(ir.Attribute.parse(_TENSOR_MAP if "tensor_map" in meaning else promises))
    attributes: dict[str, object] = {"arg_attrs": ir.ArrayAttr.get(arguments)}
    if kernel.arch.vendor == "amd":
        if kernel.occupancy > 1:  # LLVM then leaves registers for the other blocks' waves.
            waves = -(-kernel.occupancy * math.prod(kernel.block) // (kernel.arch.wave_size * _SIMDS))
            attributes["rocdl.waves_per_eu"] = ir.IntegerAttr.get(integer_type(32), waves)
        return attributes | {"rocdl.flat_work_group_size": "{0},{0}".format(math.prod(kernel.block))}
    # ptxas must know the registers at entry. Unless told, it also spills to fit more blocks than tensor memory can.
    if "rock.threads" in kernel.op.attributes or kernel.occupancy > 1 or walk(kernel.op, "nvvm.tcgen05.alloc"):
        attributes["nvvm.minctasm"] = ir.IntegerAttr.get(integer_type(32), kernel.occupancy)
    if kernel.cluster > 1:
        attributes["nvvm.cluster_dim"] = ir.DenseI32ArrayAttr.get([kernel.cluster, 1, 1])
    return attributes


def _resolve_base_address(cast: ir.Operation) -> None:
    """The target stage casts a memref to a pointer to get its first element's address."""
    source = defining_op(cast.operands[0]) if len(cast.operands) == 1 else None
    if source is not None and source.name == cast.name and str(cast.results[0].type).startswith("!llvm.ptr"):
        wanted, descriptor = cast.results[0].type, source.operands[0]
        if not isinstance(source.results[0].type, ir.MemRefType) or not isinstance(descriptor.type, llvm.StructType):
            return
        with before(cast):
            pointer = llvm.extractvalue(descriptor.type.body[1], descriptor, [1])
            if pointer.type != wanted:  # A memref that names no space gives a generic pointer.
                if str(pointer.type) != "!llvm.ptr":
                    fail(cast, f"gives {wanted} for a buffer at {pointer.type}")
                pointer = llvm.addrspacecast(wanted, pointer)
            cast.results[0].replace_all_uses_with(pointer)
