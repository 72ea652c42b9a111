"""Runs parts of tests in other threads and processes."""

import os
import signal
import subprocess
import sys
import threading
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

PATIENCE = 240  # Seconds. Only a hang takes so long.


def environment(**more):
    """For a process that is to import what this one does."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))} | more


def in_new_process(function):
    """Runs a function of a test file where nothing is imported or compiled yet."""
    program = f"import runpy; runpy.run_path({function.__code__.co_filename!r})[{function.__name__!r}]()"
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment(), capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 0, done.stdout + done.stderr


def at_once(*jobs):
    """Gives their results. Each has a new thread, and the threads take turns as often as Python allows."""
    start, interval = threading.Barrier(len(jobs)), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(jobs)) as threads:
            return list(threads.map(lambda job: (start.wait(), job())[1], jobs))
    finally:
        sys.setswitchinterval(interval)


def in_fork(job):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Of forking beside other threads.
        child = os.fork()
    if child == 0:
        signal.alarm(PATIENCE // 4)
        try:
            job()
        except BaseException:
            os.write(2, traceback.format_exc().encode())
            os._exit(1)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status == 0, "the child hangs" if status == -signal.SIGALRM else f"the child ended with status {status}"


def abort_a_worker_on_24_columns(build):
    """What to ask of a build, here because a worker cannot import the file of a test."""
    if '"24"' in build.ir("blockwise"):
        assert "pytest" not in sys.modules, "this is no worker"
        os.abort()
    _ = build.asm
