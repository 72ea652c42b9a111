"""Looks into the programs that calls run."""

import contextlib
from unittest import mock

from rockwise.base.symbolic import assuming
from rockwise.runtime.program import Program


def first_kernel_of(program):
    with assuming({}):
        return program.steps[0].choice.current().kernel


@contextlib.contextmanager
def recording_programs():
    """Gives a list, which gets each program as it runs."""
    programs, run = [], Program.run
    with mock.patch.object(Program, "run", lambda program, *rest: programs.append(program) or run(program, *rest)):
        yield programs
