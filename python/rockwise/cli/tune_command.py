"""`rockwise tune`: finds the fastest config for each problem in a file, and stores it for later calls."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Mapping
from typing import Any

from rockwise.api.problem_files import FORMATS, read_problems
from rockwise.api.tune import tune_problems
from rockwise.cli.failures import FAILURE, SUCCESS
from rockwise.cli.fields import spelled
from rockwise.tuning import store
from rockwise.tuning.search import Candidate, TuningResult
from rockwise.tuning.suite_files import listed_patterns
from rockwise.tuning.tuner import DEFAULT_CANDIDATES, DEFAULT_SECONDS


def add_parser(subparsers: Any) -> None:
    summary = "find the fastest config for each GEMM, convolution or attention in a file, and store it for later calls"
    parser = subparsers.add_parser("tune", help=summary, description=f"{summary} (needs a GPU and PyTorch)")
    parser.set_defaults(run=run)
    suites = ", ".join(x.name for x in FORMATS)
    parser.add_argument("problems", help=f"a CSV file, a file of rocmlir-gen flags, or a built-in suite: {suites}")
    parser.add_argument(
        "--only", nargs="+", action="extend", default=[], metavar="NAME", help="rows or classes; * is a wildcard"
    )
    parser.add_argument(
        "--candidates", type=int, default=DEFAULT_CANDIDATES, help="configs to try for each (default: %(default)s)"
    )
    parser.add_argument(
        "--seconds", type=float, default=DEFAULT_SECONDS, help="time spent timing each (default: %(default)s)"
    )
    parser.add_argument("--store", metavar="FILE", help="keep the results here (default: tuning.json in the cache)")
    parser.add_argument("--list", action="store_true", help="only print the problems as they are read; needs no GPU")


def run(options: argparse.Namespace) -> int:
    problems = read_problems(options.problems, listed_patterns(options.only))
    if options.list:
        print("\n".join(f"{problem.name}: {problem.key}" for problem in problems))
        return SUCCESS
    if options.store is not None:
        store.use_tuning_store(options.store)
    stored, tuned, is_sound = 0, 0, True
    for result in tune_problems(problems, None, options.candidates, options.seconds, shows_progress=True):
        print(_report(result), flush=True)
        stored, tuned = stored + (result.winner is not None), tuned + 1
        is_wrong = any((x.rejection or "").startswith("wrong") for x in result.candidates)
        is_sound &= result.default.microseconds is not None and not is_wrong
    print(f"stored {stored} of {tuned} problems in {store.location()}")
    return SUCCESS if is_sound else FAILURE


def _report(result: TuningResult) -> str:
    winner, default = result.winner, result.default
    if winner is None:
        verdict = "no candidate was right"
    elif winner is default:
        verdict = "the default stays"
    elif default.microseconds is None or winner.microseconds is None:
        verdict = "the default failed"
    else:
        verdict = f"{default.microseconds / winner.microseconds:.3f} times as fast as the default"
    ranked = sorted(result.candidates, key=lambda x: (x is not winner, x.microseconds is None, x.microseconds))
    return "\n".join([f"{result.name}: {result.problem}: {verdict}", *(_line(x, x is default) for x in ranked)])


def _line(candidate: Candidate, is_default: bool) -> str:
    time = "-" if candidate.microseconds is None else f"{candidate.microseconds:.2f} us"
    return f"{time:>13}  {_shown(candidate.config)}{' (default)' * is_default}: {candidate.rejection or 'the winner'}"


def _shown(config: Any) -> str:
    """Of a GEMM's config, it leaves out the fields that have their usual values."""
    if isinstance(config, Mapping):
        return ",".join(
            f"{key}={f'({_shown(x)})' if isinstance(x, Mapping) else spelled(x)}" for key, x in config.items()
        )
    fields = ((field, getattr(config, field.name)) for field in dataclasses.fields(config))
    return _shown({field.name: value for field, value in fields if value != field.default})
