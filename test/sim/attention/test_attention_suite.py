"""The attention benchmark, as far as it goes without a GPU."""

from types import SimpleNamespace

import pytest

from rockwise.benchmark.attention import ATTENTION_SUITE, AttentionProblem
from rockwise.tuning.accuracy import compare
from rockwise.tuning.suite_files import read_suite
from rockwise.tuning.timing import as_tuple


def test_work_counts_the_visible_scores():
    problems = {problem.name: problem for problem in read_suite("attention", [ATTENTION_SUITE])[1]}
    assert problems["d128"].work == 4 * 4 * 16 * 4096**2 * 128 / 1e12
    assert problems["d128-causal-backward"].work == pytest.approx(1.25 * problems["d128"].work)


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.long
def test_bounds_take_right_results_and_refuse_those_a_tenth_off(direction):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    problem = AttentionProblem("small", "", 1, 2, 1, 70, 70, 32, "bf16", True, direction)
    host = SimpleNamespace(torch=torch, device="cpu")
    workload = problem.workload(host)
    inputs, (piece,) = workload.make_buffers().inputs, workload.pieces
    expected = workload.expect(*(x[index].double() for x, index in zip(inputs, piece.inputs, strict=True)))
    for contender in problem.contenders(host, ["flash"], {"default": {}}):
        for result, index, wanted in zip(as_tuple(contender.run(*inputs)), piece.outputs, expected, strict=True):
            assert compare(result[index].double(), wanted).passed
            assert not compare(1.1 * result[index].double(), wanted).passed
