"""The few instructions that have no NVVM op. A vector operand stands for a list of registers."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from rockwise.simulator.ops.matrix import PTX_TYPES, mma_sync
from rockwise.simulator.ops.table import effect
from rockwise.simulator.ops.wgmma import Wgmma
from rockwise.simulator.source import ParsedOp

_TYPE = f"({'|'.join(PTX_TYPES)})"


class _Instruction(NamedTuple):
    pattern: str
    converges: str
    takes_in_flight: bool
    build: Callable[..., Any]  # From the groups of the pattern.


_INSTRUCTIONS = [
    _Instruction("", "", True, lambda: lambda strand, value: value),
    _Instruction(
        rf"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k\d+\.\w+\.{_TYPE}\.{_TYPE} "
        r"\$0, \$2, \$3, ([01])(?:, 1, 1(?:, ([01]))?)?;",
        "warpgroup",
        True,
        lambda n, a, b, scale, transposed: Wgmma(int(n), a, b, adds=scale == "1", b_is_k_major=transposed != "1"),
    ),
    _Instruction(
        r"mma\.sync\.aligned\.m16n8k32\.row\.col\.f32\.(e4m3|e5m2)\.(e4m3|e5m2)\.f32 \$0, \$1, \$2, \$3;",
        "wave",
        False,
        lambda a, b: mma_sync(16, 32, a, b),
    ),
    _Instruction(
        r"mma\.sync\.aligned\.m16n8k(4|8)\.row\.col\.f64\.f64\.f64\.f64 \$0, \$1, \$2, \$3;",
        "wave",
        False,
        lambda k: mma_sync(16, int(k), "f64", "f64"),
    ),
]


def _find(op: ParsedOp) -> tuple[_Instruction, tuple[str, ...]]:
    text = op.attribute("asm_string").strip()
    for instruction in _INSTRUCTIONS:
        if match := re.fullmatch(instruction.pattern, text):
            return instruction, match.groups()
    raise op.unsupported(f"it does not know the instruction {text!r}")


@effect(
    "llvm.inline_asm",
    converges=lambda op: _find(op)[0].converges,
    takes_in_flight=lambda op: _find(op)[0].takes_in_flight,
    work=60,
    lane_work=5,
)
def _inline(op: ParsedOp) -> Any:
    instruction, groups = _find(op)
    return instruction.build(*groups)
