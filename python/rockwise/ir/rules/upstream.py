"""Rules for the upstream ops in a kernel, where they would hide something from our passes or overwhelm them."""

from __future__ import annotations

import math
import re

from mlir import ir

from rockwise.ir.attributes import get_attribute
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.structure import fail, walk
from rockwise.ir.types import element_type

MAX_VECTOR = 1 << 16
MAX_INTEGER_BITS = 1024
_KEEPING_BITS = ("arith.bitcast", "arith.constant", "arith.select")
_INTRINSICS = {"amd": "llvm.amdgcn.", "nvidia": "llvm.nvvm."}
_PTX_CONSTRAINT = re.compile(r"(=&?)?[bhrlfdn]|\d+|~\{\w+\}")


def check_upstream_ops(kernel: KernelFunction) -> None:
    """MLIR's verifier passes all of these, and then the bindings or LLVM abort the process."""
    for op in walk(kernel.op):
        for type_ in (result.type for result in op.results):
            if isinstance(type_, ir.VectorType) and (type_.scalable or math.prod(type_.shape) > MAX_VECTOR):
                fail(op, f"gives {type_}, but a vector has a fixed length of at most {MAX_VECTOR}")
            if op.name == "arith.constant" and getattr(element_type(type_), "width", 64) > 64:
                fail(op, "is wider than 64 bits")
            is_computed = op.name.startswith(("arith.", "math.")) and op.name not in _KEEPING_BITS
            if is_computed and isinstance(element_type(type_), ir.Float8E8M0FNUType):  # Folding aborts on a sign.
                fail(op, "cannot round to f8E8M0FNU, which can only be moved and widened")
            if getattr(element_type(type_), "width", 64) > MAX_INTEGER_BITS:
                fail(op, f"gives {type_}, but an integer has at most {MAX_INTEGER_BITS} bits")
        if op.name == "llvm.inline_asm":
            _check_inline_asm(op)
        elif op.name == "llvm.call_intrinsic" and "rock.arch" in kernel.module.attributes:
            name = get_attribute(op, "intrin")
            if any(name.startswith(prefix) for vendor, prefix in _INTRINSICS.items() if vendor != kernel.arch.vendor):
                fail(op, f"calls {name}, which does not exist on {kernel.arch}")


def _check_inline_asm(op: ir.Operation) -> None:
    constraints = [each for each in get_attribute(op, "constraints").split(",") if each]
    bound = [each for each in constraints if not each.startswith("~")]
    outputs = sum(each.startswith("=") for each in bound)
    fits = len(bound) - outputs == len(op.operands) and bool(outputs) == bool(len(op.results))
    if not fits or not all(map(_PTX_CONSTRAINT.fullmatch, constraints)):
        fail(op, "needs a PTX constraint for its result and for each operand")
    if any(int(number) >= len(bound) for number in re.findall(r"\$(\d{1,9})", get_attribute(op, "asm_string"))):
        fail(op, f"refers to more than its {len(bound)} operands and results")
