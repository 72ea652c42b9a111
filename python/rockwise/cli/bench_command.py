"""`rockwise bench`: times a suite of problems against the vendor's library, or against PyTorch."""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Sequence
from typing import Any

from rockwise.base.errors import ArgumentError
from rockwise.benchmark.attention import ATTENTION_SUITE
from rockwise.benchmark.conv import CONV_SUITE
from rockwise.benchmark.fusions import FUSION_SUITE
from rockwise.benchmark.gemm import GEMM_SUITE
from rockwise.benchmark.grouped import GROUPED_SUITE
from rockwise.benchmark.memory import MEMORY_SUITE, copy_speed
from rockwise.benchmark.model_report import ModelReport
from rockwise.benchmark.model_timing import AUTOTUNED, INDUCTOR, ROCKWISE, time_models
from rockwise.benchmark.models import MODEL_SUITE, ModelProblem
from rockwise.benchmark.report import Report
from rockwise.benchmark.suite import SuiteKind
from rockwise.cli.failures import FAILURE, SUCCESS
from rockwise.cli.fields import parse_fields
from rockwise.cli.files import write_output
from rockwise.tuning.gpu import open_gpu
from rockwise.tuning.suite_files import listed_patterns, read_suite, select
from rockwise.tuning.timing import DEFAULT_SECONDS, measure

_SUITE_KINDS = (GEMM_SUITE, MEMORY_SUITE, FUSION_SUITE, ATTENTION_SUITE, CONV_SUITE, GROUPED_SUITE, MODEL_SUITE)
_DEFAULT_CONFIG = "default"


def add_parser(subparsers: Any) -> None:
    summary = "time kernels or whole models against the vendor's library or PyTorch, after checking their results"
    parser = subparsers.add_parser("bench", help=summary, description=f"{summary} (needs a GPU and PyTorch)")
    parser.set_defaults(run=run)
    suites = f"{', '.join(kind.name for kind in _SUITE_KINDS)}, or a CSV file (default: %(default)s)"
    parser.add_argument("suite", nargs="?", default=GEMM_SUITE.name, help=suites)
    parser.add_argument(
        "--only", nargs="+", action="extend", metavar="NAME", help="rows or classes to run; * is a wildcard"
    )
    parser.add_argument(
        "--config",
        action="append",
        metavar="KEY=VALUE,...",
        help=f"fields that replace the default choice; repeat it to compare, also with '{_DEFAULT_CONFIG}'",
    )
    parser.add_argument(
        "--seconds", type=float, default=DEFAULT_SECONDS, help="time spent timing each row (default: %(default)s)"
    )
    parser.add_argument("--json", metavar="FILE", help="also write every measurement here")
    models = parser.add_argument_group("for whole models")
    models.add_argument("--max-autotune", action="store_true", help="also time that mode of Inductor")
    models.add_argument("--at-once", type=int, default=1, metavar="N", help="models that compile together (default: 1)")


def run(options: argparse.Namespace) -> int:
    if not 0 < options.seconds < math.inf:
        raise ArgumentError(f"--seconds must be above 0, not {options.seconds}")
    kind, problems = read_suite(options.suite, _SUITE_KINDS)
    if options.only:
        problems = select(problems, listed_patterns(options.only))
    if isinstance(kind, SuiteKind):
        report: Report | ModelReport = _time_kernels(options, kind, problems)
    else:
        report = _time_models(options, problems)
    print(report.summary())
    return FAILURE if report.has_failures else SUCCESS


def _time_kernels(options: argparse.Namespace, kind: SuiteKind, problems: Sequence[Any]) -> Report:
    if options.max_autotune or options.at_once != 1:
        raise ArgumentError(f"--max-autotune and --at-once apply to whole models, and not to a {kind.name} suite")
    configs = {text: _config_fields(kind, text) for text in options.config or [_DEFAULT_CONFIG]}
    with open_gpu() as gpu:
        if options.suite == kind.name:
            problems = [kind.adapt(gpu, problem) for problem in problems]
        peers, ceiling = kind.peers(gpu), copy_speed(gpu) if kind.unit == MEMORY_SUITE.unit else None
        report = Report(gpu, kind.unit, problems, peers, list(configs), ceiling)
        _save(options, report)
        kind.prepare(gpu, problems)
        print(report.heading(), flush=True)
        for problem in problems:
            results = measure(gpu, problem.workload(gpu), problem.contenders(gpu, peers, configs), options.seconds)
            print(report.add(problem, results[: len(peers)], results[len(peers) :]), flush=True)
            _save(options, report)
    return report


def _time_models(options: argparse.Namespace, problems: Sequence[ModelProblem]) -> ModelReport:
    if options.config or options.seconds != DEFAULT_SECONDS:
        raise ArgumentError("--config and --seconds do not apply to whole models")
    if options.at_once < 1:
        raise ArgumentError(f"--at-once must be 1 or more, not {options.at_once}")
    for problem in problems:  # A misspelt row fails now, and not after minutes.
        problem.model_class()
    with open_gpu() as gpu:
        report = ModelReport(gpu.name, gpu.software, problems)
    _save(options, report)
    print(report.heading(), flush=True)
    contenders = [ROCKWISE, INDUCTOR, *[AUTOTUNED] * options.max_autotune]
    for start in range(0, len(problems), options.at_once):
        together = problems[start : start + options.at_once]
        for problem, row in zip(together, time_models(together, contenders), strict=True):
            print(report.add(problem, row), flush=True)
            _save(options, report)
    return report


def _save(options: argparse.Namespace, report: Report | ModelReport) -> None:
    """Also before and between rows: a bad path fails at once, and a hang loses one row."""
    if options.json:
        write_output(options.json, json.dumps(report.as_data(), indent=1) + "\n")


def _config_fields(kind: SuiteKind, text: str) -> dict[str, Any]:
    if text == _DEFAULT_CONFIG:
        return {}
    if kind.config_type is None:
        raise ArgumentError(f"--config does not apply to a {kind.name} suite, whose kernels choose their own")
    return parse_fields(kind.config_type, text, "--config")
