"""A kernel that writes its scalar arguments to an array. It needs no copy from the host, so a graph can capture it."""

from __future__ import annotations

from rockwise import lang as rl
from rockwise.abi.description import Operand
from rockwise.base import dtypes
from rockwise.base.interning import Interned
from rockwise.lang.assumptions import Assumptions
from rockwise.lang.module_builder import ModuleBuilder, host_scalar, variant
from rockwise.runtime.kernel import Kernel
from rockwise.targets.archs import Arch

WORDS = 256  # A kernel has room for about 4 KB of arguments.
_NAMES = [f"word{place}" for place in range(WORDS)]
_SIGNATURE = (Operand("out", "i64", (str(WORDS),), "output"), *(Operand(x, "i64", (), "scalar") for x in _NAMES))


def _body(program: ModuleBuilder) -> None:
    with program.launch("words", threads=WORDS):
        tile = rl.full((WORDS,), 0, dtypes.i64)
        places = rl.coordinates(tile, 0, "i32")
        for place, name in enumerate(_NAMES):
            tile = rl.where(places == place, host_scalar(name, dtypes.i64), tile)
        rl.store(tile, program.operand("out"))


@Interned
def words_kernel(arch: Arch) -> Kernel:
    anything = Assumptions(_SIGNATURE, frozenset(), 64)
    return Kernel("words", arch, _SIGNATURE, [variant("words", arch, anything, None, _body)])
