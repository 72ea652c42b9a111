"""A kernel that writes its scalar arguments to an array. It needs no copy from the host, so a graph can capture it."""

from __future__ import annotations

from typing import Any

from rockwise import lang as rl
from rockwise.abi.description import Operand
from rockwise.base import dtypes
from rockwise.base.interning import Interned
from rockwise.kernels.family import OpaqueFamily, OpaqueProblem
from rockwise.lang.assumptions import Assumptions
from rockwise.lang.module_builder import ModuleBuilder, host_scalar, variant
from rockwise.ops.creation import LITERALS, LITERALS_PER_CALL
from rockwise.runtime.kernel import Kernel
from rockwise.runtime.kernel_call import KernelCall
from rockwise.runtime.simulation import Target
from rockwise.targets.archs import Arch

_NAMES = [f"word{place}" for place in range(LITERALS_PER_CALL)]
_SIGNATURE = (
    Operand("out", "i64", (str(LITERALS_PER_CALL),), "output"),
    *(Operand(x, "i64", (), "scalar") for x in _NAMES),
)


def _body(program: ModuleBuilder) -> None:
    with program.launch("literals", threads=LITERALS_PER_CALL, overlaps=True):
        tile = rl.full((LITERALS_PER_CALL,), 0, dtypes.i64)
        places = rl.coordinates(tile, 0, "i32")
        for place, name in enumerate(_NAMES):
            tile = rl.where(places == place, host_scalar(name, dtypes.i64), tile)
        rl.store(tile, program.operand("out"))


@Interned
def literals_kernel(arch: Arch) -> Kernel:
    anything = Assumptions(_SIGNATURE, frozenset(), 64)
    return Kernel("literals", arch, _SIGNATURE, [variant("literals", arch, anything, None, _body)])


class LiteralsFamily(OpaqueFamily):
    name, ops = "asarray", (LITERALS,)

    def call(self, problem: OpaqueProblem, config: Any, target: Target) -> KernelCall:
        return KernelCall(literals_kernel(target.arch), [problem.buffers[0].view], problem.scalars)
