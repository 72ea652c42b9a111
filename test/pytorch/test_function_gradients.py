"""The gradient of every tensor function, against PyTorch's autograd in float64."""

import math

import pytest
import torch
from torch.nn import functional as F

import rockwise as rw
from rockwise.graph import nodes
from rockwise.graph.derivatives import gradients_of_call
from rockwise.graph.tensor import FUNCTIONS, Tensor
from support.pytorch import poisoned_outputs

SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, 0.5, -2.5, math.inf, -math.inf, math.nan]


def same_names(names):
    return {name: (getattr(rw, name), getattr(torch, name, None) or getattr(F, name)) for name in names.split()}


UNARY = same_names(
    "abs ceil cos erf exp exp2 expm1 floor gelu log log1p log2 negative relu round rsqrt sigmoid silu sin sqrt "
    "tanh trunc"
) | {
    "gelu by tanh": (lambda x: rw.gelu(x, approximate=True), lambda x: F.gelu(x, approximate="tanh")),
    "clip": (lambda x: rw.clip(x, -1, 2), lambda x: x.clamp(-1, 2)),
    "cube": (lambda x: x**3,) * 2,
    "pow of a number": (lambda x: 2.0**x,) * 2,
    "pow to 0": (lambda x: x**0,) * 2,
    "astype": (lambda x: rw.astype(x, "f32"), lambda x: x.float()),
}
BINARY = same_names("add divide maximum minimum multiply pow remainder subtract") | {
    "floor_divide": (rw.floor_divide, lambda a, b: a.div(b, rounding_mode="floor")),
    "clip from below": (lambda a, b: rw.clip(a, b), lambda a, b: a.clamp(b)),
    "clip from above": (lambda a, b: rw.clip(a, None, b), lambda a, b: a.clamp(None, b)),
    "where": (lambda a, b: rw.where(a > b, a, b), lambda a, b: torch.where(a > b, a, b)),
}
REDUCTIONS = {
    "sum": (lambda x: rw.sum(x, 1), lambda x: x.sum(1)),
    "mean": (lambda x: rw.mean(x, 1), lambda x: x.mean(1)),
    "max": (lambda x: rw.max(x, 1), lambda x: x.amax(1)),
    "min": (lambda x: rw.min(x, 1), lambda x: x.amin(1)),
    "var": (lambda x: rw.var(x, 1, correction=1), lambda x: x.var(1)),
    "var_mean": (lambda x: sum(rw.var_mean(x, 1)), lambda x: sum(torch.var_mean(x, 1, correction=0))),
    "logsumexp": (lambda x: rw.logsumexp(x, 1), lambda x: x.logsumexp(1)),
    "softmax": (rw.softmax, lambda x: x.softmax(1)),
    "log_softmax": (rw.log_softmax, lambda x: x.log_softmax(1)),
}
PROD = {"prod": (lambda x: rw.prod(x, 1), lambda x: x.prod(1))}
SCANS = {
    "cumsum": (lambda x: rw.cumsum(x, 1), lambda x: x.cumsum(1)),
    "cumprod": (lambda x: rw.cumprod(x, 1), lambda x: x.cumprod(1)),
    "cummax": (lambda x: rw.cummax(x, 1)[0], lambda x: x.cummax(1).values),
    "cummin": (lambda x: rw.cummin(x, 0)[0], lambda x: x.cummin(0).values),
    "logcumsumexp": (lambda x: rw.logcumsumexp(x, 1), lambda x: x.logcumsumexp(1)),
    "sort": (rw.sort, lambda x: x.sort(stable=True).values),
    "topk": (lambda x: rw.topk(x, 2)[0], lambda x: x.sort(descending=True, stable=True).values[:, :2]),
}
SHAPES = {
    "reshape": (lambda x: rw.reshape(x, (7, 12))[1:, 1::5], lambda x: x.reshape(7, 12)[1:, 1::5]),
    "permute_dims": (lambda x: rw.permute_dims(x, (2, 0, 1)), lambda x: x.permute(2, 0, 1)),
    "squeeze": (lambda x: rw.squeeze(x[:, 1:2], 1), lambda x: x[:, 1]),
    "expand_dims": (lambda x: rw.expand_dims(x, 1), lambda x: x[:, None]),
    "broadcast_to": (lambda x: rw.broadcast_to(x[:, :1], (2, 3, 5, 7)), lambda x: x[:, :1].expand(2, 3, 5, 7)),
    "repeat": (lambda x: rw.repeat(x, 2, 1), lambda x: x.repeat_interleave(2, 1)),
    "tile": (lambda x: rw.tile(x, (2, 1, 2)), lambda x: x.tile(2, 1, 2)),
    "flip": (lambda x: rw.flip(x, (0, 2)), lambda x: x.flip(0, 2)),
    "steps": (lambda x: x[1:, ::-3, ::2], lambda x: x.flip(1)[1:, ::3, ::2]),
    "one element": (lambda x: x[2, 1, 5],) * 2,
    "windows that overlap": (
        lambda x: Tensor(nodes.strided(x.node, (5, 4), (2, 1), 3)),
        lambda x: x.flatten()[3:15].unfold(0, 4, 2),
    ),
    "pad": (lambda x: rw.pad(x, [(0, 0), (2, -1), (-3, 1)]), lambda x: F.pad(x, (-3, 1, 2, -1))),
    "pad with a tensor": (
        lambda x: rw.pad(x[0], 1, value=x[1, 0, 0]),
        lambda x: F.pad(x[0] - x[1, 0, 0], [1] * 4) + x[1, 0, 0],
    ),
    "concat": (lambda x: rw.concat([x, x[:, :0], x[:, 1:] * 2], 1), lambda x: torch.cat([x, x[:, 1:] * 2], 1)),
    "stack": (lambda x: rw.stack([x[0], x[2]], -1), lambda x: torch.stack([x[0], x[2]], -1)),
    "asarray": (lambda x: rw.asarray([x[0], x[0]]), lambda x: x[[0, 0]]),
    "ascontiguousarray": (lambda x: rw.ascontiguousarray(x.mT), lambda x: x.mT),
    "full": (lambda x: rw.full((2, 3), x[0, 0, 0]), lambda x: x[0, 0, 0].expand(2, 3)),
}
# On a matrix of 5 x 4, and the indices [3, 0, 3, 1].
INDEXING = {
    "take": (lambda x, i: rw.take(x, i - 2, 0), lambda x, i: x[i - 2]),
    "take, filling": (lambda x, i: rw.take(x, i * 2, 0, mode="fill"), lambda x, i: F.pad(x, (0, 0, 0, 2))[i * 2]),
    "take_along_axis": (
        lambda x, i: rw.take_along_axis(x, i[None] - 2, 0),
        lambda x, i: x.gather(0, (i[None] - 2) % 5),
    ),
    "gather": (lambda x, i: rw.gather(x, 1, i.reshape(2, 2)), lambda x, i: x.gather(1, i.reshape(2, 2))),
    "scatter": (
        lambda x, i: rw.scatter(x, 1, i[None, 1:], x * x),
        lambda x, i: x.scatter(1, i[None, 1:], (x * x)[:1, :3]),
    ),
    "scatter_add": (
        lambda x, i: rw.scatter_add(x, 1, i[None], x * x),
        lambda x, i: x.scatter_add(1, i[None], (x * x)[:1]),
    ),
    "index_copy": (lambda x, i: rw.index_copy(x, 0, i, x[1:] * 2), lambda x, i: x.index_copy(0, i[1:], x[2:] * 2)),
    "embedding": (lambda x, i: rw.embedding(i, x, padding_idx=-4), lambda x, i: F.embedding(i, x, -4)),
    "embedding with max_norm": (
        lambda x, i: rw.embedding(i, x, max_norm=1.0),
        lambda x, i: F.embedding(i, x.clone(), max_norm=1.0),
    ),
    "cross_entropy": (
        lambda x, i: rw.cross_entropy(x.T, i, ignore_index=0),
        lambda x, i: F.cross_entropy(x.T, i, ignore_index=0),
    ),
}
WITHOUT_GRADIENTS = (
    "all any arange argmax argmin argsort attention_backward bitcast equal eye greater greater_equal isinf isnan "
    "less less_equal normal not_equal scaled_matmul uniform varlen_attention_backward"
)
IN_OTHER_FILES = "attention dropout layer_norm linear matmul rms_norm varlen_attention"
IN_OTHER_FILES += "".join(f" conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))
IN_OTHER_FILES += " grouped_matmul"
IN_OTHER_FILES += " bincount index_add index_put interpolate scatter_reduce"
IN_OTHER_FILES += "".join(f" {kind}_pool{rank}d" for kind in ("max", "avg", "adaptive_avg") for rank in (1, 2, 3))


def check(table, *inputs, runs_forward=True):
    """Each function has copies of its own. They are one fused function, since kernels are slow to compile.

    Without `runs_forward` only the backward graph is compiled, which halves the time.
    """
    count = len(inputs)

    def every(side):
        return lambda *x: tuple(pair[side](*x[n * count : (n + 1) * count]) for n, pair in enumerate(table.values()))

    copies = [x.clone().requires_grad_(x.is_floating_point()) for _ in table for x in inputs]
    wanted = [x.requires_grad for x in copies]
    results, leaves = every(1)(*copies), [x for x in copies if x.requires_grad]
    grads = [torch.randint_like(x, -8, 9) / 8 for x in results]
    expected = torch.autograd.grad(results, leaves, grads)
    with poisoned_outputs(), torch.set_grad_enabled(runs_forward):
        if runs_forward:
            found = torch.autograd.grad(rw.fuse(every(0))(*copies), leaves, grads)
        else:
            found = rw.fuse(lambda copies, grads: gradients_of_call(every(0), copies, wanted, grads))(copies, grads)
    names = [f"{name}, input {n}" for name in table for n, x in enumerate(inputs) if x.is_floating_point()]
    wrong = {
        name: (ours, theirs)
        for name, ours, theirs in zip(names, found, expected, strict=True)
        if not torch.allclose(ours, theirs, rtol=1e-9, atol=1e-12, equal_nan=True)
    }
    assert not wrong, wrong


def floats(values, device):
    return torch.tensor(values, dtype=torch.float64, device=device)


def normal(shape, device):
    return torch.randn(shape, dtype=torch.float64, device=device)


def test_no_function_is_left_out():
    covered = {
        *UNARY,
        *BINARY,
        *REDUCTIONS,
        *PROD,
        *SCANS,
        *SHAPES,
        *INDEXING,
        *f"{WITHOUT_GRADIENTS} {IN_OTHER_FILES}".split(),
    }
    public = {name for name in FUNCTIONS if name in rw.__all__ and not name.startswith(("bitwise_", "logical_"))}
    assert not public - covered


def test_unary_functions(device):
    check(UNARY, torch.cat([floats(SPECIAL, device), normal(20, device)]), runs_forward=False)


def test_binary_functions(device):
    pairs = torch.cartesian_prod(*[floats(SPECIAL, device)] * 2)
    check(BINARY, *torch.cat([pairs, normal((20, 2), device)]).T.contiguous(), runs_forward=False)


def test_reductions(device):
    rows = [[1, 1, 0, -2], [0, 0, 3, 3], [2, 2, 2, 2], [-math.inf, 1, 2, 3], [math.nan, 1, 2, 3], [-math.inf] * 4]
    x = torch.cat([normal((3, 4), device), floats([*rows, [math.inf, 1, 2, 3]], device)])
    check(REDUCTIONS, x)
    check(PROD, x[:6])


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("shape", [(3, 0), (0, 3), (3, 1)])
def test_reductions_of_short_axes(shape, device):
    check(
        {x: pair for x, pair in (REDUCTIONS | PROD).items() if shape[1] or x not in ("max", "min")},
        normal(shape, device),
    )


def test_a_scan_and_a_sort(device):
    check({name: SCANS[name] for name in ("cummax", "topk")}, floats([[1, 1, 0, 2]], device), runs_forward=False)


@pytest.mark.parametrize("length", [1, 4, 600])
@pytest.mark.long
def test_scans_and_sorts(length, device):
    x = 1 + normal((4, length + 1), device) / 8
    x[1, length // 2 :: 3], x[2], x[3, 0] = 0, x[2].round(decimals=1), 0
    check(SCANS, x)


def test_views_pads_and_joins(device):
    check(SHAPES, normal((3, 4, 7), device), runs_forward=False)


def test_gathers_and_scatters(device):
    check(INDEXING, normal((5, 4), device), torch.tensor([3, 0, 3, 1], device=device), runs_forward=False)
