"""Lets Dynamo see eager mode's layouts while it traces for our back end.

Dynamo turns `stride()` and `is_contiguous()` into constants, and checks each `view`, before any back end is called.
It has no hook for that time, so its `run` is wrapped. Tracing for other back ends goes on as before.
"""

from __future__ import annotations

import functools
from typing import Any

from torch._dynamo.symbolic_convert import InstructionTranslator


def trace_with_eager_layouts_for(backend: Any) -> None:
    original = InstructionTranslator.run

    @functools.wraps(original)
    def run(translator: Any) -> Any:
        if not _wraps(translator.output.compiler_fn, backend):
            return original(translator)
        from rockwise.torch.tracing import eager_layouts

        with eager_layouts(translator.output.fake_mode):
            return original(translator)

    InstructionTranslator.run = run


def _wraps(compiler: Any, backend: Any) -> bool:
    inner = [getattr(compiler, "__dict__", {}).get(name) for name in ("_torchdynamo_orig_backend", "compiler_fn")]
    return compiler is backend or any(_wraps(x, backend) for x in inner if x is not None and x is not compiler)
