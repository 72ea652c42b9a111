"""Runs a function on tensors as upstream MLIR does: bufferized, lowered to loops, and compiled for the CPU."""

import ctypes

import ml_dtypes
import numpy as np
from mlir import ir
from mlir.dialects.transform import interpreter
from mlir.execution_engine import ExecutionEngine
from mlir.passmanager import PassManager

NUMPY_TYPES = {
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "index": np.dtype(np.int64),
}
_BUFFERIZE = """
module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op) {
    %ops = transform.structured.match ops{["linalg.softmax"]} in %root : (!transform.any_op) -> !transform.any_op
    %new = transform.structured.decompose_interface %ops : (!transform.any_op) -> !transform.any_op
    %all = transform.apply_registered_pass "convert-elementwise-to-linalg" to %root
      : (!transform.any_op) -> !transform.any_op
    %empty = transform.structured.match ops{["tensor.empty"]} in %all
      : (!transform.any_op) -> !transform.op<"tensor.empty">
    %allocated = transform.bufferization.empty_tensor_to_alloc_tensor %empty
      : (!transform.op<"tensor.empty">) -> !transform.op<"bufferization.alloc_tensor">
    // The wheels lack the library that a strided memref.copy calls.
    %done = transform.bufferization.one_shot_bufferize layout{IdentityLayoutMap} %all
      {bufferize_function_boundaries = true, memcpy_op = "linalg.copy"} : (!transform.any_op) -> !transform.any_op
    transform.yield
  }
}"""
_PIPELINE = """builtin.module(
    convert-bufferization-to-memref,
    func.func(convert-linalg-to-loops),
    arith-emulate-unsupported-floats{source-types=bf16 target-type=f32},
    math-extend-to-supported-types,
    arith-expand{include-bf16},
    convert-math-to-funcs,
    expand-strided-metadata,
    lower-affine,
    arith-expand,
    convert-scf-to-cf,
    convert-math-to-llvm{approximate-log1p=false},
    convert-math-to-libm,
    finalize-memref-to-llvm,
    convert-arith-to-llvm,
    convert-func-to-llvm,
    convert-cf-to-llvm,
    convert-ub-to-llvm,
    reconcile-unrealized-casts)"""


@ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)
def _to_bf16(number):
    """LLVM calls this helper of compiler-rt, and takes the result from the low bits of a float register."""
    return np.float32(number).astype(ml_dtypes.bfloat16).view(np.uint16).astype(np.uint32).view(np.float32).item()


def _descriptor_type(rank):
    fields = [("allocated", ctypes.c_void_p), ("aligned", ctypes.c_void_p), ("offset", ctypes.c_int64)]
    fields += [(name, ctypes.c_int64 * rank) for name in ("shape", "strides")]
    return type("Descriptor", (ctypes.Structure,), {"_fields_": fields})


def _argument(value, type_):
    if not isinstance(type_, ir.RankedTensorType):
        return ctypes.c_void_p(value.ctypes.data)
    strides = tuple(stride // value.itemsize for stride in value.strides)
    descriptor = _descriptor_type(value.ndim)(value.ctypes.data, value.ctypes.data, 0, value.shape, strides)
    return ctypes.pointer(ctypes.pointer(descriptor))


def _array(descriptor, dtype):
    shape, strides = tuple(descriptor.shape), [stride * dtype.itemsize for stride in descriptor.strides]
    if 0 in shape:
        return np.empty(shape, dtype)
    span = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) + dtype.itemsize
    memory = ctypes.string_at(descriptor.aligned + descriptor.offset * dtype.itemsize, span)
    return np.ndarray(shape, dtype, memory, 0, strides).copy()


def run_upstream(text, *arguments):
    """The results of the module's one function, as a list. They must be tensors, and no tensor may be of i1."""
    with ir.Context(), ir.Location.unknown():
        module = ir.Module.parse(text)
        (function,) = module.body.operations
        function.attributes["llvm.emit_c_interface"] = ir.UnitAttr.get()
        name, inputs, results = function.name.value, function.type.inputs, function.type.results
        script = ir.Module.parse(_BUFFERIZE)
        interpreter.apply_named_sequence(module, script.body.operations[0], script)
        PassManager.parse(" ".join(_PIPELINE.split())).run(module.operation)
        engine = ExecutionEngine(module, opt_level=0)
        engine.raw_register_runtime("__truncsfbf2", ctypes.cast(_to_bf16, ctypes.c_void_p))

        fields = [(f"result{number}", _descriptor_type(x.rank)) for number, x in enumerate(results)]
        returned = type("Results", (ctypes.Structure,), {"_fields_": fields})()
        dtypes = [NUMPY_TYPES[str(getattr(x, "element_type", x))] for x in inputs]
        copies = [np.array(x, dtype, order="C") for x, dtype in zip(arguments, dtypes, strict=True)]
        engine.invoke(name, ctypes.pointer(ctypes.pointer(returned)), *map(_argument, copies, inputs))
        return [
            _array(getattr(returned, field), NUMPY_TYPES[str(x.element_type)])
            for (field, _), x in zip(fields, results, strict=True)
        ]
