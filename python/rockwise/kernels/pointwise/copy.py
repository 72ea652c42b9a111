"""A kernel that copies an array of any size, strides and alignment to another."""

from __future__ import annotations

from rockwise.abi.description import Operand
from rockwise.base.dtypes import DType
from rockwise.kernels.fused import fused_kernel
from rockwise.kernels.pointwise.body import pointwise
from rockwise.kernels.pointwise.choice import pointwise_config
from rockwise.kernels.spec import LOAD, Access, KernelSpec, Step, SymbolicSize, Write
from rockwise.layout.strided import StridedMap, SubAxis
from rockwise.runtime.kernel import Kernel
from rockwise.targets.archs import Arch


def copy_kernel(rank: int, dtype: DType, arch: Arch) -> Kernel:
    """It takes the source, and then the target."""
    sizes = tuple(f"size{axis}" for axis in range(rank))

    def access(name: str) -> Access:
        strides = (SymbolicSize(f"{name}.stride{axis}", least=None) for axis in range(rank))
        columns = tuple(map(SubAxis, map(SymbolicSize, sizes), strides))
        return Access(name, (StridedMap(((), columns or (SubAxis(1, 0),))),))

    signature = Operand("source", dtype.name, sizes), Operand("target", dtype.name, sizes, "output")
    steps, writes = (Step(LOAD, dtype, (), access("source")),), (Write(0, access("target")),)
    lengths = 1, SymbolicSize(" * ".join(sizes)) if sizes else 1
    return fused_kernel(pointwise, KernelSpec(signature, steps, writes, lengths, pointwise_config(1, 1, 2), 64), arch)
