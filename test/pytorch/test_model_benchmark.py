"""`rockwise bench models`: its jobs in eager mode, its report on given times, and a whole run on a GPU."""

import json

import pytest
import torch

from rockwise.benchmark.model_report import ModelReport
from rockwise.benchmark.model_timing import INDUCTOR, ROCKWISE, ModelTimes
from rockwise.benchmark.models import MODEL_SUITE, ModelJob
from rockwise.cli.main import main
from rockwise.tuning.suite_files import read_suite

pytest.importorskip("transformers")
GPT2 = "n_layer=1 n_embd=32 n_head=2 vocab_size=99"


def suite(folder, *rows):
    (path := folder / "models.csv").write_text("\n".join(["model,job,batch,length,settings", *rows]))
    return str(path)


@pytest.mark.parametrize(
    ("row", "shape"),
    [
        (f"GPT2LMHeadModel,train,2,12,{GPT2}", (99, 32)),
        (f"GPT2LMHeadModel,prefill,2,12,{GPT2}", (2, 1, 99)),
        (f"GPT2LMHeadModel,decode,2,12,{GPT2}", (2, 1, 99)),
        (f"GPT2Model,padded,2,12,{GPT2}", (2, 12, 32)),
        ("ResNetForImageClassification,forward,3,32,depths=[1] hidden_sizes=[8]", (3, 2)),
    ],
)
def test_each_process_gets_the_same_job(tmp_path, row, shape):
    (problem,) = read_suite(suite(tmp_path, row), [MODEL_SUITE])[1]
    first, second = (job.step_of(job.model)() for job in (ModelJob(problem, torch, "cpu") for _ in range(2)))
    assert first.shape == shape and first.any() and torch.equal(first, second)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("GPT2,train,2,8,default", "transformers has no model named GPT2"),
        ("GPT2Model,forward,2,8,n_layers=2", "has no setting 'n_layers'"),
        ("GPT2Model,forward,2,8,n_layer:2", "2: settings is 'n_layer:2', which is neither"),
        ("ResNetModel,decode,2,8,default", "takes images, so its job is forward or train"),
    ],
)
def test_a_bad_row_is_refused_before_anything_runs(tmp_path, capsys, row, message):
    assert main(["bench", suite(tmp_path, row)]) != 0
    assert message in capsys.readouterr().err


def test_a_ratio_takes_the_best_of_each_side_and_a_wrong_result_gets_none():
    problems = read_suite("models", [MODEL_SUITE])[1]
    report, peer = ModelReport("card", "", problems), ModelTimes(None, 1, 0.01, 8, 6, eager_seconds=7)
    for problem, error in zip(problems, (0.025, 0.035, float("nan")), strict=False):
        report.add(problem, {ROCKWISE: ModelTimes(None, 1, error, 4, 3), INDUCTOR: peer})
    ratios = [row["sides"][INDUCTOR]["ratios"] for row in report.as_data()["rows"]]
    assert ratios == [{"best": 2, "called": 1.75}, None, None]
    assert report.has_failures and "Inductor: 2.000, as called 1.750" in report.summary()


@pytest.mark.gpu
def test_a_whole_run(tmp_path):
    rows, results = suite(tmp_path, f"GPT2Model,padded,2,64,{GPT2}"), tmp_path / "results.json"
    assert main(["bench", rows, "--json", str(results)]) == 0
    ours = json.loads(results.read_text())["rows"][0]["sides"][ROCKWISE]
    assert ours["error"] < 2e-2 and ours["called_seconds"] and ours["replayed_seconds"]
