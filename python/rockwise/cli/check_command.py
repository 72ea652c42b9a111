"""`rockwise check`: runs every family of kernels on this machine's GPU, and reports how each compares with float64."""

from __future__ import annotations

import argparse
import contextlib
import fnmatch
import math
from typing import Any

from rockwise.base.errors import ArgumentError, DeviceError
from rockwise.cli.check.cases import Case, cases_for
from rockwise.cli.check.report import anonymous, heading
from rockwise.cli.check.runner import compile_ahead, outcomes
from rockwise.cli.failures import FAILURE, SUCCESS
from rockwise.runtime.device import first_gpu, open_device
from rockwise.runtime.memory import HOST
from rockwise.runtime.simulation import DEFAULT_ARCH, Target, target_at
from rockwise.targets.archs import find_arch

_LONGEST_WAIT = 86400  # The system refuses much longer ones.


def add_parser(subparsers: Any) -> None:
    summary = "run every family of kernels on the GPU against float64, and print a report"
    parser = subparsers.add_parser("check", help=summary, description=summary)
    parser.set_defaults(run=run)
    parser.add_argument("--simulate", action="store_true", help="run small cases in the simulator instead")
    parser.add_argument("--arch", help=f"the arch to simulate (default: {DEFAULT_ARCH})")
    parser.add_argument(
        "--only", nargs="+", action="extend", metavar="NAME", help="the cases that start so; * is a wildcard"
    )
    parser.add_argument(
        "--timeout", type=float, default=120, metavar="SECONDS", help="for each case (default: %(default)s)"
    )


def run(options: argparse.Namespace) -> int:
    if not 0 < options.timeout < math.inf:
        raise ArgumentError(f"--timeout must be above 0, not {options.timeout}")
    if options.simulate:
        gpu, target = None, target_at(HOST)._replace(arch=find_arch(options.arch or DEFAULT_ARCH))
    elif options.arch is not None:
        raise ArgumentError("--arch needs --simulate, since a GPU is checked with its own arch")
    else:
        try:
            place = first_gpu()
        except DeviceError as error:
            advice = "Nothing was checked. `rockwise check --simulate --arch ARCH` runs small cases without a GPU."
            raise DeviceError(f"{anonymous(str(error))}\n{advice}") from None
        gpu, target = open_device(place), target_at(place)
    cases = _selected(cases_for(target.arch, small=options.simulate), options.only or ["*"])
    print(heading(target.arch, gpu), flush=True)
    passed, count = _check(cases, target, options.timeout), len(cases)
    if target.specific is not None:
        print(f"\nAs {target.specific}, which this card gets only where it is named or tuned:", flush=True)
        passed += _check(cases, target._replace(arch=target.specific, specific=None), options.timeout)
        count += len(cases)
    print(f"\n{'PASS' if passed == count else 'FAIL'}: {passed} of {count} cases are right")
    return SUCCESS if passed == count else FAILURE


def _check(cases: list[Case], target: Target, seconds: float) -> int:
    """Prints a line for each, and gives how many are right."""
    compile_ahead(cases, target)
    width, passed = max(len(str(case)) for case in cases), 0
    with contextlib.closing(outcomes(cases, target, min(seconds, _LONGEST_WAIT))) as results:
        for case, (status, detail) in zip(cases, results, strict=True):
            print(f"{status:9}{case!s:{width}}  {anonymous(detail)}", flush=True)
            passed += status == "ok"
    return passed


def _selected(cases: list[Case], patterns: list[str]) -> list[Case]:
    matches = {x: [case for case in cases if fnmatch.fnmatchcase(str(case).lower(), f"{x.lower()}*")] for x in patterns}
    if unmatched := [pattern for pattern, found in matches.items() if not found]:
        kinds = " ".join(dict.fromkeys(case.title.split()[0] for case in cases))
        raise ArgumentError(f"no case starts with '{unmatched[0]}'; the cases start with {kinds}")
    return [case for case in cases if any(case in found for found in matches.values())]
