"""Random PyTorch programs that take any sizes. Each is compiled with dynamic shapes, and called at several.

For a long run:

    PYTHONPATH=test python -m support.dynamic_programs FIRST_SEED END_SEED [cuda]
"""

import collections
import contextlib
import random
import sys
import traceback

import torch
from torch.nn import functional

import rockwise.torch  # noqa: F401
from support.pytorch import poisoned_outputs

_SHAPES = {"x": "abc", "y": "abc", "u": "bc", "v": "c", "w": "c8", "z": "ab8"}
_TRIAL_SIZES = [(5, 7, 11), (6, 13, 4)]  # A statement has to suit both, so that no sizes match by chance.
_SIZES = [2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 16, 17, 33]
_MOST_ELEMENTS = 3000
_SLICES = ["1:", ":-1", "::2", "1::2", "::3", ":3", "-2:", "2:5", "1:-1", "{n} // 2:", ":{n} // 2", ":{m}", "-{m}:"]
# {x} and {y} are tensors, {d} and {e} are axes of {x}, {s} is a slice of it, and {n} and {m} are sizes.
_VIEWS = [
    *["{s}"] * 5,
    "{x}.select({d}, -1)",
    "{x}.select({d}, {n} // 2)",
    "{x}.transpose({d}, {e})",
    "{x}.transpose({d}, {e})",
    "{x}.flatten({d})",
    "{x}.flatten(0, {d})",
    "{x}.reshape({x}.shape[::-1])",
    "{x}.reshape(-1, {n})",
    "{x}.reshape({m}, -1)",
    "{x}.unflatten({d}, (-1, 2))",
    "{x}.unsqueeze({d})",
    "{x}.expand({m}, *{x}.shape)",
    "{x}.chunk(2, {d})[-1]",
    "{x}.diagonal(0, {d}, {e})",
    "{x}.unfold({d}, 2, 1)",
]
_MOVES = [
    "{x}.flip({d})",
    "{x}.roll(1, {d})",
    "{x}.roll({m}, {d})",
    "{x}.contiguous()",
    "{x}.repeat_interleave(2, {d})",
    "{x}.tile(2)",
    "torch.cat([{x}, {y}], {d})",
    "torch.cat([{s}, {x}.tanh()], {d})",
    "torch.stack([{x}, {y}], {d})",
    "F.pad({x}, (1, 2), value=0.5)",
    "F.pad({x}, (0, -{x}.shape[-1] % 4))",
    "F.pad({x}, ({m}, -1))",
    "F.pad({x}, (0, {m} - {x}.shape[-1]))",
    "{x}.tril(1)",
    "{x}.triu({m} - {n})",
    "{x}.index_select({d}, torch.arange({m}, device=x.device) * 3 % {n})",
]
_ARITHMETIC = [
    *["{x} + {y}", "{x}.tanh() * {y}"] * 3,
    "{x} * {m} / {n}",
    "{x} / {n} ** 0.5",
    "{x} + torch.arange({x}.shape[-1], device=x.device) / {m}",
    "torch.where({y} > 0, {x}, {m} % 3)",
    "{x}.sum({d})",
    "{x}.mean(({d}, {e}))",
    "{x} - {x}.mean({d}, keepdim=True)",
    "{x} * {y}.mean()",
    "{x}.var({d})",
    "{x}.amax({d})",
    "{x}.softmax({d})",
    "F.layer_norm({x}, {x}.shape[-1:], eps=0.1)",
    *["{x} @ {y}", "{x} @ {y}.mT", "{x}.mT @ {y}"] * 2,
    "F.scaled_dot_product_attention({x}[None], {y}[None], {y}[None], is_causal={d} == 0)",
    "{x}.cumsum({d})",
    "F.dropout({x}, 0.5)",
]
_UPDATES = [
    "{s}.mul_(0.5)",
    "{s}.fill_({m} / 8)",
    "{s}.copy_({s}.flip({e}).tanh())",
    "{s}.copy_({s}.cumsum({e}).tanh())",
    "{x}.add_({y}.tanh())",
    "{x}.copy_({y}.tanh())",
    "{x}.sub_({x}.mean({d}, keepdim=True))",
    "{x}.select({d}, -1).copy_({x}.sum({d}).tanh())",
    "{x}.index_copy_({d}, torch.arange(1, device=x.device) + {m} % {n}, {x}.mean({d}, keepdim=True))",
]


def _inputs(sizes, device="cpu"):
    generator, known = torch.Generator().manual_seed(sum(sizes)), dict(zip("abc8", (*sizes, 8), strict=True))
    return [torch.randn([known[x] for x in shape], generator=generator).to(device) for shape in _SHAPES.values()]


def draw_program(seed):
    """Its source."""
    chance, names, lines = random.Random(seed), list(_SHAPES), []
    trials = [dict(zip(names, _inputs(x), strict=True), torch=torch, F=functional) for x in _TRIAL_SIZES]
    for _ in range(chance.randint(3, 8)):
        forms = chance.choices([_VIEWS, _MOVES, _ARITHMETIC, _UPDATES], [4, 3, 4, 2])[0]
        form = chance.choice(forms)
        for _ in range(20):
            x, y = chance.choices(names, [4 if name[0] == "t" else 1 for name in names], k=2)
            x = names[-1] if lines and chance.random() < 0.4 else x
            d, e = (chance.randrange(trials[0][x].ndim) for _ in range(2))
            fields = {"x": x, "y": y, "d": d, "e": e, "n": f"{x}.shape[{d}]", "m": f"x.shape[{chance.randrange(3)}]"}
            expression = form.format(s=f"{x}[{':, ' * d}{chance.choice(_SLICES).format(**fields)}]", **fields)
            with contextlib.suppress(RuntimeError, IndexError, ValueError, ZeroDivisionError):
                values = [eval(expression, trial) for trial in trials]
                if all(0 < x.ndim < 5 and 0 < x.numel() < _MOST_ELEMENTS and x.abs().max() < 99 for x in values):
                    names.append(f"t{len(lines)}")
                    lines.append(f"{names[-1]} = {expression}")
                    for trial, value in zip(trials, values, strict=True):
                        trial[names[-1]] = value
                    break
    results = dict.fromkeys([f"{names[-1]} * 2", *chance.sample(names[len(_SHAPES) :], min(2, len(lines)))])
    return "\n    ".join([f"def program({', '.join(_SHAPES)}):", *lines, f"return {', '.join(results)},"])


def _run(function, sizes, device, has_gradients):
    leaves = [x.requires_grad_(has_gradients) for x in _inputs(sizes, device)]
    inputs = [x.clone() for x in leaves]  # A leaf cannot be updated in place.
    torch.manual_seed(0)
    results = function(*inputs)
    losses = [x.sin().sum() for x in (*results, *inputs) if x.requires_grad]
    return results, inputs, torch.autograd.grad(sum(losses), leaves, materialize_grads=True) if losses else ()


def check_dynamic(seed, device="cpu", calls=6, backend="rockwise"):
    """Gives the number of calls that it compared. The first has sizes that PyTorch cannot take for equal."""
    chance, source = random.Random(seed), draw_program(seed)
    exec(source, names := {"__name__": __name__, "torch": torch, "F": functional})
    torch.compiler.reset()
    compiled, count = torch.compile(names["program"], backend=backend, dynamic=True, fullgraph=True), 0
    everything = [chance.sample([2, 3, 4, 5, 6, 7, 9, 12, 16], 3)]
    everything += [[chance.choice(_SIZES) for _ in range(3)] for _ in range(calls - 1)]
    everything[-1][chance.randrange(3)] = chance.choice([0, 1, 2, 2, 2])
    for sizes in (x for x in everything if x[0] * x[1] * x[2] < _MOST_ELEMENTS):
        try:
            expected = _run(names["program"], sizes, device, seed % 3 == 0)
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
            continue
        try:
            with poisoned_outputs():
                found = _run(compiled, sizes, device, seed % 3 == 0)
            torch.testing.assert_close(found, expected, rtol=2e-3, atol=2e-3, equal_nan=True)
        except Exception as error:
            error.add_note(f"seed {seed}, at {sizes} of {everything}:\n{source}")
            raise
        count += 1
    return count


if __name__ == "__main__":
    outcomes = collections.Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            outcomes["calls"] += check_dynamic(seed, *sys.argv[3:])
        except Exception:
            outcomes["FAILED"] += 1
            traceback.print_exc(limit=-4)
    print(dict(outcomes))
    sys.exit(outcomes["FAILED"] > 0)
