"""Random Python programs of products, attention, views, updates in place, random draws and gradients.

Each runs through `@rw.fuse` against NumPy and against autograd, and through `torch.compile` against eager mode.
For a long run:

    PYTHONPATH=test python -m support.random_programs fuse|gradients|compile FIRST_SEED END_SEED [cuda]
"""

import collections
import contextlib
import math
import random
import sys
import traceback
import types

import numpy as np

import rockwise as rw
from support import philox
from support.random_graphs import poisoned_outputs

_TOLERANCE = {"rtol": 2e-3, "atol": 2e-3}
_LARGEST, _MOST_ELEMENTS = 50, 400


def _softmax(x, axis):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def _weights(q, k, causal):
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    return _softmax(np.where(np.tri(*scores.shape[-2:], dtype=bool) | (not causal), scores, -np.inf), -1)


def _gradient_of_q(q, k, v, causal):
    weights, of_weights = _weights(q, k, causal), q @ v.mT
    return weights * (of_weights - (weights * of_weights).sum(-1, keepdims=True)) @ k / math.sqrt(q.shape[-1])


def _our_gradient_of_q(q, k, v, causal):
    return rw.attention_backward(q, q, k, v, *rw.attention(q, k, v, causal=causal, return_lse=True), causal=causal)[0]


NUMPY = types.SimpleNamespace(
    tanh=np.tanh,
    maximum=np.maximum,
    concat=np.concatenate,
    flip=np.flip,
    permute=np.transpose,
    expand=np.broadcast_to,
    take=np.take,
    softmax=_softmax,
    attention=lambda q, k, v, causal: _weights(q, k, causal) @ v,
    attention_gradient=_gradient_of_q,
    noise=lambda x, seed: philox.uniform(x.shape, seed, 0).astype(np.float32),
    dropout=lambda x, seed: np.where(philox.uniform(x.shape, seed, 0) >= 0.5, 2 * x, 0),
)
ROCKWISE = types.SimpleNamespace(
    **{name: getattr(rw, name) for name in ("tanh", "maximum", "concat", "flip", "take", "softmax")},
    permute=rw.permute_dims,
    expand=rw.broadcast_to,
    attention=lambda q, k, v, causal: rw.attention(q, k, v, causal=causal),
    attention_gradient=_our_gradient_of_q,
    noise=lambda x, seed: rw.uniform(x.shape, seed=seed),
    dropout=lambda x, seed: rw.dropout(x, 0.5, seed=seed),
)


def _pytorch():
    """Its draws come from its own generator, and its gradients from autograd."""
    import torch
    from torch.nn import functional

    def attention(q, k, v, causal):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=causal)

    return types.SimpleNamespace(
        **{name: getattr(torch, name) for name in ("tanh", "maximum", "concat", "permute", "softmax")},
        flip=lambda x, axis: x.flip(axis),
        expand=torch.broadcast_to,
        take=lambda x, index, axis: x.index_select(axis, index),
        attention=attention,
        attention_gradient=attention,
        noise=lambda x, seed: (torch.rand_like, torch.randn_like)[seed % 2](x),
        dropout=lambda x, seed: functional.dropout(x, 0.5, training=seed % 4 > 0),
    )


class Program:
    """Each statement runs in NumPy as it is drawn, which gives the shapes and shows what shares memory."""

    def __init__(self, seed):
        self._random, self._numbers = random.Random(seed), np.random.default_rng(seed)
        self.inputs, self._values, self._lines = {}, {}, []
        self.scale = self._random.choice([0.5, -1.25, 2.0])
        self._input([self._random.choice([2, 3, 4, 6]) for _ in range(self._random.randint(2, 3))])
        kinds = [self._view, self._update, self._pointwise, self._product, self._attention, self._draw, self._other]
        for _ in range(self._random.randint(3, 9)):
            self._random.choices(kinds, [5, 5, 3, 2, 0.7, 2, 2])[0](self._pick())
        results = dict.fromkeys([self._names()[-1], self._pick(), self._pick()])
        lines = [f"def program(F, scale, {', '.join(self.inputs)}):", *self._lines, f"return {', '.join(results)},"]
        self.source = "\n    ".join(lines)

    def function(self, library):
        exec(self.source, names := {"__name__": __name__})
        return lambda *inputs: names["program"](library, self.scale, *inputs)

    def _names(self):
        return [name for name, value in self._values.items() if value.dtype == np.float32]

    def _pick(self):
        names = self._names()
        return self._random.choices(names, range(1, len(names) + 1))[0]

    def _input(self, shape, values=None):
        order = self._random.sample(range(len(shape)), len(shape)) if self._random.random() < 0.3 else range(len(shape))
        if values is None:
            values = self._numbers.normal(size=[shape[axis] for axis in order]).astype(np.float32)
        name = f"x{len(self.inputs)}"
        self.inputs[name] = values.transpose(np.argsort(order))
        self._values[name] = self.inputs[name].copy("K")
        return name

    def _like(self, shape):
        fitting = [name for name in self._names() if self._values[name].shape == tuple(shape)]
        return self._random.choice(fitting) if fitting and self._random.random() < 0.7 else self._input(shape)

    def _run(self, line):
        exec(line, {"F": NUMPY, "scale": self.scale}, self._values)
        self._lines.append(line)

    def _bind(self, expression):
        value = eval(expression, {"F": NUMPY, "scale": self.scale}, self._values)
        if value.ndim and 0 < value.size <= _MOST_ELEMENTS and np.abs(value).max() < _LARGEST:
            self._run(f"t{len(self._lines)} = {expression}")

    def _axis(self, x):
        return self._random.randrange(self._values[x].ndim)

    def _subscript(self, x):
        def item(size, may_drop):
            start = self._random.randrange(size)
            choices = [":", f"{start}:", f":{start + 1}", f"{start % 2}::2" if size > 1 else ":"]
            return self._random.choice(choices + [str(start - size * (start % 2))] * may_drop)

        return f"{x}[{', '.join(item(size, axis > 0) for axis, size in enumerate(self._values[x].shape))}]"

    def _view(self, x):
        shape, axis = self._values[x].shape, self._axis(x)
        choices = [
            self._subscript(x),
            self._subscript(x),
            f"F.permute({x}, {self._random.sample(range(len(shape)), len(shape))})",
            f"{x}.reshape({math.prod(shape[:axis])}, -1)",
            f"{x}.reshape({shape[::-1]})",
            f"F.flip({x}, {axis})",
            f"F.expand({x}, {(2, *shape)})" if len(shape) < 4 else x,
            f"{x}[None]" if len(shape) < 4 else x,
        ]
        self._bind(self._random.choice(choices))

    def _update(self, x):
        target = self._random.choice([x, self._subscript(x)])
        part = eval(target, {}, self._values)
        if part.flags.writeable and np.abs(part).max() < _LARGEST / 4:
            # The value is a new array, since eager mode leaves an update from overlapping memory undefined.
            value = self._random.choice(["scale", f"F.tanh({self._like(part.shape)})"])
            operator = self._random.choice(["+=", "*=", "-=", "="])
            self._run(f"{target}{'[...]' * (operator == '=')} {operator} {value}")

    def _pointwise(self, x):
        shape = self._values[x].shape
        other = self._like(self._random.choice([shape, shape[-1:]]))
        forms = ["{} + {}", "{} * {}", "{} - scale * {}", "F.tanh({}) * {}", "F.maximum({}, {} + 0.125)"]
        self._bind(self._random.choice(forms).format(x, other))

    def _product(self, x):
        *batch, k = self._values[x].shape
        shape = [*self._random.choice([[], batch[:-1]]), k, self._random.choice([2, 3, 5])]
        self._bind(f"{x} @ {self._like(shape)}")

    def _attention(self, x):
        if self._values[x].ndim == 1:
            return
        # Few head sizes, since each is a kernel of its own.
        *leading, length, size = self._values[x].shape
        self._run(f"q{(n := len(self._lines))} = F.tanh({x} @ {self._like([size, 8])}).reshape(1, -1, {length}, 8)")
        k, v = (self._like([1, math.prod(leading), 5, 8]) for _ in range(2))
        function = self._random.choice(["attention", "attention", "attention_gradient"])
        self._bind(f"F.{function}(q{n}, {k}, {v}, {self._random.random() < 0.5})")

    def _draw(self, x):
        seed = self._random.randrange(100)
        forms = ["F.dropout({0}, {1})", "{0} * F.noise({0}, {1})", "{0} * (F.noise({0}, {1}) - F.noise({0}, {1} + 2))"]
        self._bind(self._random.choice(forms).format(x, seed))

    def _other(self, x):
        axis, shape = self._axis(x), self._values[x].shape
        if self._random.random() < 0.25:
            return self._bind(f"F.take({x}, {self._input([3], self._numbers.integers(shape[axis], size=3))}, {axis})")
        forms = ["{0}.sum({1})", "{0}.mean({1})", "F.softmax({0}, {1})", "F.concat([{0}, F.tanh({0})], {1})"]
        self._bind(self._random.choice(forms).format(x, axis))


@contextlib.contextmanager
def _showing(program, seed):
    try:
        with poisoned_outputs():
            yield
    except Exception as error:
        shapes = {name: (x.shape, x.strides) for name, x in program.inputs.items()}
        error.add_note(f"seed {seed}, on {shapes}:\n{program.source}")
        raise


def check_fused(seed, device="cpu"):
    """Says what became of the program. On a GPU its arrays are CuPy's, whose views are NumPy's."""
    program = Program(seed)
    ours, theirs = ([x.copy("K") for x in program.inputs.values()] for _ in range(2))
    with _showing(program, seed):
        expected = program.function(NUMPY)(*theirs)
        if device != "cpu":
            import cupy

            ours = [cupy.asarray(x.transpose(o := np.argsort(x.strides)[::-1])).transpose(np.argsort(o)) for x in ours]
        try:
            results = rw.fuse(program.function(ROCKWISE))(*ours)
        except rw.UnsupportedError as error:
            if "whether they share memory" not in str(error):
                raise
            return "refused as ambiguous"
        for result, wanted in zip((*results, *ours), (*expected, *theirs), strict=True):
            np.testing.assert_allclose(result if device == "cpu" else result.get(), wanted, **_TOLERANCE)
    return "equal"


def check_gradients(seed, device="cpu"):
    """Against autograd in float64, which here saves a copy of whatever is updated later."""
    import torch

    def draws(x, seed):
        return torch.from_numpy(philox.uniform(x.shape, seed, 0)).to(x)

    theirs, ours = _pytorch(), types.SimpleNamespace(**{**vars(ROCKWISE), "attention_gradient": ROCKWISE.attention})
    theirs.noise, theirs.dropout = draws, lambda x, seed: torch.where(draws(x, seed) >= 0.5, 2 * x, 0)
    program = Program(seed)

    def run(function, dtype):
        leaves = [torch.from_numpy(x.copy("K")).to(device) for x in program.inputs.values()]
        leaves = [x.to(dtype) if x.is_floating_point() else x for x in leaves]
        constant = 1 + seed % 4  # The place of an input that needs no gradient.
        floats = [x.requires_grad_() for n, x in enumerate(leaves) if x.is_floating_point() and n != constant]
        inputs = [x.clone() for x in leaves]
        values = [*function(*inputs), *inputs]
        losses = [x.sin().sum() for x in values if x.requires_grad]
        loss = sum(losses[1:] if seed % 3 == 0 and len(losses) > 1 else losses)  # A result may go unused.
        return [x.double() for x in (*values, *torch.autograd.grad(loss, floats, materialize_grads=True))]

    try:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
            expected = run(program.function(theirs), torch.float64)
    except RuntimeError:
        return "refused by eager mode"
    with _showing(program, seed):
        try:
            found = run(rw.fuse(program.function(ours)), torch.float32)
        except rw.UnsupportedError as error:
            if "whether they share memory" not in str(error):
                raise
            return "refused as ambiguous"
        torch.testing.assert_close(found, expected, **_TOLERANCE)
    return "equal"


def _run_in_pytorch(function, program, seed, device, has_gradients):
    """The results, the inputs afterwards, the gradients, and the generator's next number."""
    import torch

    leaves = [torch.from_numpy(x.copy("K")).to(device) for x in program.inputs.values()]
    floats = [x.requires_grad_(has_gradients) for x in leaves if x.is_floating_point()]
    inputs = [x.clone() for x in leaves]  # A leaf cannot be updated in place.
    torch.manual_seed(seed)
    results = function(*inputs)
    losses = [x.sin().sum() for x in (*results, *inputs) if x.requires_grad]
    gradients = torch.autograd.grad(sum(losses), floats, materialize_grads=True) if losses else ()
    strides = [[stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1] for x in results]
    return results, inputs, gradients, torch.rand((), device=device), strides


def check_compiled(seed, device="cpu"):
    import torch

    import rockwise.torch  # noqa: F401

    program = Program(seed)
    function, outcome = program.function(_pytorch()), "refused by eager mode"
    # Eager mode refuses a gradient that needs a value which was updated, and an update of an expanded view.
    for has_gradients in (True, False)[seed % 4 == 0 :]:
        with contextlib.suppress(RuntimeError):
            expected = _run_in_pytorch(function, program, seed, device, has_gradients)
            outcome = "equal, with gradients" if has_gradients else "equal"
            break
    else:
        return outcome
    torch.compiler.reset()
    budget = torch._functorch.config.patch(activation_memory_budget=(1.0, 1.0, 0.5, 0.0, 1.0)[seed % 5])
    with _showing(program, seed), budget:
        compiled = torch.compile(function, backend="rockwise", fullgraph=True)
        found = _run_in_pytorch(compiled, program, seed, device, has_gradients)
        torch.testing.assert_close(found, expected, **_TOLERANCE)
    return outcome


if __name__ == "__main__":
    check = {"fuse": check_fused, "gradients": check_gradients, "compile": check_compiled}[sys.argv[1]]
    outcomes = collections.Counter()
    for seed in range(int(sys.argv[2]), int(sys.argv[3])):
        try:
            outcomes[check(seed, *sys.argv[4:])] += 1
        except Exception:
            outcomes["FAILED"] += 1
            traceback.print_exc(limit=-4)
    print(dict(outcomes))
    sys.exit(outcomes["FAILED"] > 0)
