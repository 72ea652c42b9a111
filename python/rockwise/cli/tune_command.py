"""`rockwise tune`: finds the fastest config for each GEMM in a file, and stores it for later calls."""

from __future__ import annotations

import argparse
import dataclasses
from typing import Any

from rockwise.api.problem_files import read_problems
from rockwise.api.tune import tune_gemms
from rockwise.cli.failures import FAILURE, SUCCESS
from rockwise.cli.fields import format_fields
from rockwise.tuning import store
from rockwise.tuning.search import Candidate, TuningResult
from rockwise.tuning.suite_files import listed_patterns
from rockwise.tuning.tuner import DEFAULT_CANDIDATES, DEFAULT_SECONDS


def add_parser(subparsers: Any) -> None:
    summary = "find the fastest config for each GEMM in a file, and store it for later calls"
    parser = subparsers.add_parser("tune", help=summary, description=f"{summary} (needs a GPU and PyTorch)")
    parser.set_defaults(run=run)
    parser.add_argument("problems", help="a CSV file, a file of rocmlir-gen flags, or gemm for the built-in suite")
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
    stored, is_sound = 0, True
    for result in tune_gemms(problems, None, options.candidates, options.seconds, shows_progress=True):
        print(_report(result), flush=True)
        stored += result.winner is not None
        is_wrong = any((x.rejection or "").startswith("wrong") for x in result.candidates)
        is_sound &= result.default.microseconds is not None and not is_wrong
    print(f"stored {stored} of {len(problems)} problems in {store.location()}")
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
    """Leaves out the fields that have their usual values."""
    config = candidate.config
    fields = zip(dataclasses.fields(config), format_fields(config).split(","), strict=True)
    shown = ",".join(text for field, text in fields if getattr(config, field.name) != field.default)
    time = "-" if candidate.microseconds is None else f"{candidate.microseconds:.2f} us"
    return f"{time:>13}  {shown}{' (default)' * is_default}: {candidate.rejection or 'the winner'}"
