"""Makes one of our functions an op of PyTorch's, with a gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from rockwise.base.errors import UnsupportedError
from rockwise.runtime.torch_guards import is_being_recorded
from rockwise.torch.dtensors import is_dtensor, needs_gradient

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_transformed() -> bool:
    """Under `torch.func` or forward-mode derivatives. The ops have rules for neither, and would drop a tangent."""
    return torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


class Op:
    """`torch.ops.rockwise.<name>`. `run` takes arrays, DTensors or traced tensors; `fake` gives empty results."""

    def __init__(self, name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
        self.name, self.run = name, run
        self._definition = torch.library.custom_op(f"rockwise::{name}", run, mutates_args=(), schema=schema)
        self._definition.register_fake(fake)
        self.overload = getattr(torch.ops.rockwise, name).default
        self._function: Any = None

    def __call__(self, *arguments: Any) -> Any:
        """Only tensors that PyTorch traces need its dispatcher, which takes longer than most kernels."""
        tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
        if is_being_recorded(torch) or not all(type(x) in _PLAIN or is_dtensor(x) for x in tensors):
            return self.overload(*arguments)
        if not needs_gradient(tensors):
            return self.run(*arguments)
        if self._function is None:
            raise UnsupportedError(f"{self.name} has no gradient of its own, so create_graph=True cannot pass it")
        return self._function.apply(*arguments)

    def set_gradient(
        self, saved: Callable[[Sequence[Any], Any], Sequence[Any]], gradients: Callable[..., Sequence[Any]]
    ) -> None:
        """`saved` picks from the arguments and the result. `gradients` takes those of the results, which arguments
        want one, and what was saved. It gives one for each of the leading arguments."""

        def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            kept = saved(inputs, output)
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in kept))
            ctx.others = [None if isinstance(x, torch.Tensor) else x for x in kept]

        def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
            kept = [y if x is None else x for x, y in zip(ctx.saved_tensors, ctx.others, strict=True)]
            wanted = [flag is True for flag in ctx.needs_input_grad]
            found = gradients(grads, wanted, *kept) if any(x is not None for x in grads) else ()
            return (*found, *[None] * (len(wanted) - len(found)))

        self._definition.register_autograd(backward, setup_context=setup_context)
        members = {
            "forward": staticmethod(self.run),
            "setup_context": staticmethod(setup_context),
            "backward": staticmethod(backward),
        }
        self._function = type(f"rockwise_{self.name}", (torch.autograd.Function,), members)
