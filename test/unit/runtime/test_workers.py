"""The worker processes: how many there are, what they see, and how they end."""

import functools
import os
import resource
import signal
import subprocess
import sys
import time

import pytest

import rockwise as rw
from rockwise.base import workers
from support.processes import PATIENCE, at_once, environment, in_fork

WITH_A_LONG_JOB = """
import functools, os, signal, time
from rockwise.base import workers
print(workers.run_one(os.getpid, [], {}), flush=True)
workers.run_all([functools.partial(time.sleep, 999)], [], print, lambda: os.kill(os.getpid(), signal.SIGKILL))
"""


@pytest.fixture(autouse=True)
def _two_workers(monkeypatch):
    monkeypatch.setenv("ROCKWISE_COMPILE_WORKERS", "2")


def results_of(*jobs):
    results = {}
    workers.run_all(jobs, [], results.__setitem__)
    return [results[number] for number in range(len(jobs))]


def check_squares(start=0):
    numbers = range(start, start + 5)
    assert results_of(*(functools.partial(pow, x, 2) for x in numbers)) == [x * x for x in numbers]


def wait_for_end(process):
    deadline = time.monotonic() + PATIENCE
    with pytest.raises(ProcessLookupError):
        while time.monotonic() < deadline:
            os.kill(process, 0)
            time.sleep(0.01)


@pytest.mark.parametrize(
    ("cores", "ranks", "count"), [(8, "", 8), (8, "4", 2), (2, "8", 1), (200, "2", 16), (3, "0", 3)]
)
def test_the_ranks_share_the_usable_cores(cores, ranks, count, monkeypatch):
    monkeypatch.delenv("ROCKWISE_COMPILE_WORKERS")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)), raising=False)
    assert workers.worker_count() == count


def test_a_bad_number_of_workers(monkeypatch):
    monkeypatch.setenv("ROCKWISE_COMPILE_WORKERS", "many")
    with pytest.raises(rw.ArgumentError, match="ROCKWISE_COMPILE_WORKERS is 'many'"):
        workers.worker_count()


def test_a_crash_or_an_exception_fails_one_job():
    first, crash, error, last = results_of(int, os.abort, functools.partial(divmod, 1, 0), str)
    assert (first, crash.status, error.raised, last) == (0, -signal.SIGABRT, "ZeroDivisionError", "")


def test_workers_are_kept_and_follow_the_callers_settings(monkeypatch, tmp_path):
    before = set(results_of(os.getpid, os.getpid))
    monkeypatch.setenv("ROCKWISE_CACHE_DIR", "elsewhere")
    monkeypatch.chdir(tmp_path)
    assert results_of(functools.partial(os.getenv, "ROCKWISE_CACHE_DIR"), os.getcwd) == ["elsewhere", os.getcwd()]
    assert set(results_of(os.getpid, os.getpid)) == before and len(before) == 2


def test_a_limit_holds_for_one_job():
    seconds = functools.partial(resource.getrlimit, resource.RLIMIT_CPU)
    assert 1000 <= workers.run_one(seconds, [], {resource.RLIMIT_CPU: 1000})[0] < 2000
    assert workers.run_one(seconds, [], {}) == seconds()


def test_threads_and_forks_get_their_own_results():
    at_once(*(functools.partial(check_squares, start) for start in range(4)))
    before = set(results_of(os.getpid, os.getpid))
    in_fork(check_squares)
    assert set(results_of(os.getpid, os.getpid)) == before


def test_an_interrupt_ends_the_jobs_and_leaves_no_result_behind():
    def interrupt():
        raise KeyboardInterrupt

    (worker,) = results_of(os.getpid)
    with pytest.raises(KeyboardInterrupt):
        workers.run_all([functools.partial(time.sleep, 999)], [], print, interrupt)
    wait_for_end(worker)
    check_squares()


def test_idle_processes_end_and_are_replaced(monkeypatch):
    workers.stop()
    with monkeypatch.context() as patch:
        patch.setattr(workers, "IDLE_SECONDS", 0.5)
        (worker,) = results_of(os.getpid)
    assert workers._server._running[0].wait(PATIENCE) == 0
    wait_for_end(worker)
    check_squares()


def test_a_busy_worker_ends_with_a_caller_that_is_killed():
    command = [sys.executable, "-c", WITH_A_LONG_JOB]
    done = subprocess.run(command, env=environment(), stdout=subprocess.PIPE, timeout=PATIENCE)
    assert done.returncode == -signal.SIGKILL
    wait_for_end(int(done.stdout))
