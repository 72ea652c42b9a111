"""Lets Dynamo see eager mode's layouts while it traces for our back end.

Dynamo turns `stride()` and `is_contiguous()` into constants, and checks each `view`, before any back end is called.
It has no hook for that time, so its `run` is wrapped. Tracing for other back ends goes on as before.
"""

from __future__ import annotations

import functools
from typing import Any

from torch._dynamo import symbolic_convert
from torch._dynamo.exc import TensorifyScalarRestartAnalysis

from rockwise.base.garbage import postponing_full_collections
from rockwise.torch.dynamo_backports import scaled_mm_in_graph

_LINKS = ("_torchdynamo_orig_backend", "compiler_fn", "backend_compile_fn", "func", "__wrapped__", "__self__")
_MARK = "is_for_rockwise"  # On a frame's speculation log, which is what outlives a restart.


def trace_with_eager_layouts_for(backend: Any) -> None:
    original = symbolic_convert.InstructionTranslator.run

    @functools.wraps(original)
    def run(translator: Any) -> Any:
        if not (hasattr(translator.speculation_log, _MARK) or _wraps(translator.output.compiler_fn, backend)):
            return original(translator)
        from rockwise.torch.tracing import eager_layouts

        setattr(translator.speculation_log, _MARK, True)
        with eager_layouts(translator.output.fake_mode), scaled_mm_in_graph(), postponing_full_collections():
            return original(translator)

    symbolic_convert.InstructionTranslator.run = run


def restart_unless_traced_for_us() -> None:
    """A wrapper such as a lambda does not show which back end it calls until it does, so the frame is traced again."""
    translator = getattr(symbolic_convert.tls, "current_tx", None)
    if translator is not None and not hasattr(translator.speculation_log, _MARK):
        setattr(translator.speculation_log, _MARK, True)
        translator.speculation_log.clear()  # Other strides may lead down other branches.
        # Dynamo takes any other kind of restart for a failure of the back end.
        raise TensorifyScalarRestartAnalysis(restart_reason="Rockwise traces with eager mode's strides")


def _wraps(compiler: Any, backend: Any, depth: int = 8) -> bool:
    inner = (getattr(compiler, name, None) for name in _LINKS if depth)
    return compiler is backend or any(_wraps(x, backend, depth - 1) for x in inner if x is not None)
