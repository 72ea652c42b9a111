"""Fused functions on DTensors, in two gloo processes on the loopback address."""

import pytest

from support.sharded_cases import CASES, run_in_processes
from support.sweeps import SWEEP


def check(failures):
    if failed := {name: tracebacks[0] for name, tracebacks in failures.items() if tracebacks}:
        pytest.fail("\n".join(f"{name}: {text}" for name, text in failed.items()), pytrace=False)


@pytest.mark.long
def test_cases_and_random_graphs():
    names = [*CASES, *range(8)] if SWEEP else [*list(CASES)[::3], 0]
    failures = run_in_processes((2,), names)
    assert len(failures) == len(names)
    check(failures)
