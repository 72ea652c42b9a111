"""The default run takes a sample of the slowest tests' cases. ROCKWISE_TEST_SWEEP=1 runs them all."""

import os

import pytest

SWEEP = bool(os.environ.get("ROCKWISE_TEST_SWEEP"))


def sampled(cases, *always):
    """Parameters, of which only those that start with one of `always` are in the default run."""
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [pytest.param(*row, marks=() if row[0] in always else pytest.mark.long) for row in rows]
