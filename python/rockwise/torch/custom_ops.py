"""Makes one of our functions an op of PyTorch's, with a gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from rockwise.api.fuse import call_fused
from rockwise.api.traces import Traces
from rockwise.torch.autograd import refuse_second_derivatives, restored, save


def is_transformed() -> bool:
    """Under `torch.func` or forward-mode derivatives. The ops have rules for neither, and would drop a tangent."""
    return torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


class Op:
    """`torch.ops.rockwise.<name>`. `run` takes arrays or traced tensors; `fake` gives empty results."""

    def __init__(self, name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
        self.name, self.run = name, run
        self.definition = torch.library.custom_op(f"rockwise::{name}", run, mutates_args=(), schema=schema)
        self.definition.register_fake(fake)
        self.overload = getattr(torch.ops.rockwise, name).default

    def set_gradient(
        self, saved: Callable[[Sequence[Any], Any], Sequence[Any]], gradients: Callable[..., Sequence[Any]]
    ) -> None:
        """`saved` picks from the arguments and the result. `gradients` takes those of the results, which arguments
        want one, and what was saved. It gives the wanted ones."""

        def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            ctx.set_materialize_grads(False)
            save(ctx, saved(inputs, output))

        def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
            wanted = [flag is True for flag in ctx.needs_input_grad]
            if all(x is None for x in grads):
                return (None,) * len(wanted)
            refuse_second_derivatives()
            found = iter(gradients(grads, wanted, *restored(ctx)))
            return tuple(next(found) if is_wanted else None for is_wanted in wanted)

        self.definition.register_autograd(backward, setup_context=setup_context)


def backward_op(name: str, parameters: str, backward: Callable[..., Sequence[Any]]) -> Op:
    """For a function of traced tensors. After its `bool[] wanted` come the arguments that those flags are for.

    Inductor's cache on disk holds calls of these ops, so a new schema needs a new name.
    """

    def fake(*arguments: Any) -> list[Any]:
        wanted, *others = arguments[parameters.split(", ").index("bool[] wanted") :]
        return [x.new_empty(x.shape) for x, is_wanted in zip(others, wanted, strict=True) if is_wanted]

    traces = Traces(backward, reads_state=False)
    return Op(name, f"({parameters}) -> Tensor[]", lambda *arguments: call_fused(traces, arguments, {}), fake)
