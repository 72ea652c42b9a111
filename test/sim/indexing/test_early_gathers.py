"""The pass that moves gathers earlier, on the printed graph and on bits."""

import re
from unittest import mock

import numpy as np
import pytest

import rockwise as rw
from rockwise.fusion import rewrites
from support.indexing_cases import BF16, log_softmax, wide

along = rw.take_along_axis


def gathers_of(graph):
    """For each gather: the operation that it reads, that one's type, its axis and its index's shape."""
    lines = re.findall(r"(%\d+) = (\w+)\((.*)\) : (.*)", graph)
    nodes = {name: (operation, operands.split(", "), type_) for name, operation, operands, type_ in lines}
    found = [operands for operation, operands, _ in nodes.values() if operation == "gather"]
    return [f"{nodes[x][0]} {nodes[x][2]} on {axis} by {nodes[i][2]}" for x, i, axis in found]


def shared_producer(x, i):
    y = rw.exp(x.astype("f32"))
    return along(y, i, 1) + 1, along(y, i[:1], 0)


CHECK_OF_ALL_INDICES = "view i64[16, 6] on 1 by i64[16, 1]"  # For a gather of which only a part is read.
CASES = {
    "cast": ((4, 6), (4, 2), lambda x, i: along(x.astype("f32"), i, 1) * 2, ["input bf16[4, 6] on 1 by i64[4, 2]"]),
    "chain, as an output": (
        (4, 1, 6),
        (4, 2),
        lambda x, i: along(-rw.tanh(x.astype("f32").squeeze(1)).astype("f16"), i, 1),
        ["input bf16[4, 1, 6] on 2 by i64[4, 1, 2]"],
    ),
    "squeeze on both sides": (
        (1, 4, 1, 6, 1),
        (4, 2),
        lambda x, i: along(rw.squeeze(x.astype("f32")), i, 1),
        ["input bf16[1, 4, 1, 6, 1] on 3 by i64[1, 4, 1, 2, 1]"],
    ),
    "shared producer": (
        (4, 6),
        (4, 6),
        shared_producer,
        ["input bf16[4, 6] on 1 by i64[4, 6]", "input bf16[4, 6] on 0 by i64[1, 6]"],
    ),
    "feeding the data": (
        (4, 6),
        (4, 4),
        lambda x, i: along(rw.abs(along(x.astype("f32"), i, 1)), i[:, :2], 1),
        ["input bf16[4, 6] on 1 by i64[4, 4]", "gather bf16[4, 4] on 1 by i64[4, 2]", CHECK_OF_ALL_INDICES],
    ),
    "feeding the index": (
        (4, 6),
        (4, 4),
        lambda x, i: along(rw.sin(x), along(i.astype("i32"), i[:, :2], 1), 1),
        ["input i64[4, 4] on 1 by i64[4, 2]", "input bf16[4, 6] on 1 by i32[4, 2]"],
    ),
    "slice and number": ((5, 6), (4, 2), lambda x, i: along((x * 3)[1:], i, 1), ["view bf16[4, 6] on 1 by i64[4, 2]"]),
    "larger index": ((4, 6), (4, 7), lambda x, i: along(x.astype("f32"), i, 1), ["cast f32[4, 6] on 1 by i64[4, 7]"]),
    "two operands": ((4, 6), (4, 2), lambda x, i: along(x + x[::-1], i, 1), ["add bf16[4, 6] on 1 by i64[4, 2]"]),
}


@pytest.mark.parametrize("name", CASES)
def test_the_graph_changes_and_the_bits_do_not(random, name):
    shape, index_shape, function, expected = CASES[name]
    x, index = random(*shape, dtype=BF16), np.random.default_rng(0).integers(-4, 4, index_shape)

    def run():
        fused = rw.fuse(function)
        results = fused(x, index)
        return fused.explain(x, index).graph, [
            (x.dtype, x.shape, x.tobytes()) for x in (results if isinstance(results, tuple) else [results])
        ]

    graph, bits = run()
    with mock.patch.object(rewrites, "moved_earlier", lambda gather: gather):
        unmoved, unmoved_bits = run()
    assert gathers_of(graph) == expected
    assert not any(gather.startswith("input") for gather in gathers_of(unmoved))
    assert bits == unmoved_bits


@rw.fuse
def written_out(logits, labels):
    scores = logits.astype("f32").squeeze(0)
    return (rw.logsumexp(scores, -1) - along(scores, labels[:, None], -1).squeeze(-1)).mean()


def test_a_written_out_cross_entropy_is_right(random):
    logits, labels = random(1, 20, 9000, dtype=BF16), np.random.default_rng(0).integers(0, 9000, 20)
    assert written_out(logits, labels) == pytest.approx(-log_softmax(wide(logits[0]))[range(20), labels].mean(), 1e-6)


@pytest.mark.parametrize("arch", ["sm_90a", "gfx942"])
def test_it_reads_large_logits_once(arch):
    logits = np.empty((1, 8192, 128256), BF16)  # It is never touched, so it takes no memory.
    with rw.simulate(arch, multiprocessors=132):
        plan = written_out.explain(logits, np.zeros(8192, np.int64))
    assert gathers_of(plan.graph) == ["input bf16[1, 8192, 128256] on 2 by i64[1, 8192, 1]"]
    assert plan.workspace_bytes < 1 << 20
    texts = [kernel.ir("blockwise") for kernel in plan.kernels]
    # One loop takes the whole tiles of a row, and a load of its own the rest.
    assert [len(re.findall(r"blockwise_load_tile.*bf16", text)) for text in texts] == [2, 0]
    assert texts[0].count("scf.for") == 1
    assert plan.kernels[0].config.scheduler == "reduction" and plan.kernels[0].config.vector == (1, 8)


def test_a_gather_stays_behind_the_rounding_of_a_product():
    """Ahead of it, the accumulator would be stored, in twice the bytes."""
    x, many, few = np.empty((64, 64), np.float16), np.zeros(64, np.int32), np.zeros(2, np.int32)
    function = rw.fuse(lambda x, i: rw.take(rw.tanh((x @ x).astype("f16")).astype("f16"), i, 0))
    plans = [function.explain(x, indices) for indices in (many, few)]
    assert [plan.workspace_bytes for plan in plans] == [x.nbytes] * 2
    assert [plan.graph.index("gather") > plan.graph.index("tanh") for plan in plans] == [True, False]
