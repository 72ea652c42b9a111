"""The process from which workers are forked. Its standard input is a socket, and `workers.py` holds the other end.

Forking is safe here, unlike in a user's process: there is one thread, and no driver. Each worker has a supervisor,
which reports how it ended, and ends it as soon as the caller lets go of it.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import pickle
import resource
import signal
import socket
import time
from collections.abc import Callable, Iterable
from multiprocessing.connection import wait
from typing import NoReturn

from rockwise.base.workers import Channel, Failure

_MOST_SAID = 1000  # Bytes of what a worker prints, which are kept to explain its crash.


def serve(idle_seconds: float, modules: Iterable[str]) -> NoReturn:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So the system reaps the supervisors.
    signal.signal(signal.SIGXCPU, signal.SIG_DFL)  # The caller may have left it ignored.
    _limit(resource.RLIMIT_CORE, 0)
    caller = Channel(socket.socket(fileno=os.dup(0)))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with contextlib.closing(caller), contextlib.suppress(EOFError, ConnectionError):
        _load(modules)
        caller.send(None)
        while wait([caller.socket], idle_seconds):
            descriptors = socket.recv_fds(caller.socket, 1, 2)[1]
            _load(caller.receive())
            jobs, lifeline = (Channel(socket.socket(fileno=x)) for x in descriptors)
            if os.fork() == 0:
                caller.close()
                _end_with(_supervise, jobs, lifeline, idle_seconds)
            jobs.close()
            lifeline.close()
            caller.send(None)
    with contextlib.suppress(ChildProcessError):
        os.wait()  # For all of them, since a container may have nothing that reaps orphans.
    os._exit(0)  # The caller may be waiting, and Python takes long to shut down.


def _load(modules: Iterable[str]) -> None:
    """What is imported before the fork costs the workers neither time nor memory."""
    for name in modules:
        with contextlib.suppress(ImportError):  # The job that needs it will say so.
            importlib.import_module(name)
    gc.freeze()  # A collection would write to every object, and so copy its page.


def _end_with(function: Callable[..., None], *arguments: object) -> NoReturn:
    """A forked child must never return into the code of its parent."""
    try:
        function(*arguments)
        os._exit(0)
    finally:
        os._exit(1)


def _supervise(jobs: Channel, lifeline: Channel, idle_seconds: float) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    reader, writer = os.pipe()
    if (worker := os.fork()) == 0:
        lifeline.close()
        os.dup2(writer, 1)
        os.dup2(writer, 2)
        _end_with(_work, jobs, idle_seconds)
    with contextlib.suppress(OSError):
        os.setpgid(worker, worker)  # So that its assembler can be ended with it.
    os.close(writer)
    jobs.close()
    said = b""
    while lifeline.socket not in wait([reader, lifeline.socket]):
        if not (more := os.read(reader, 1 << 16)):
            break
        said = (said + more)[:_MOST_SAID]
    else:
        os.killpg(worker, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    lifeline.send(Failure(said.decode(errors="replace"), status))


def _work(jobs: Channel, idle_seconds: float) -> None:
    while wait([jobs.socket], idle_seconds):
        job, (environment, folder, cores), limits = jobs.receive()
        os.environ.clear()
        os.environ.update(environment)
        with contextlib.suppress(OSError):
            os.chdir(folder)
        if cores:
            os.sched_setaffinity(0, cores)
        usual = {kind: resource.getrlimit(kind) for kind in limits}
        for kind, most in limits.items():
            _limit(kind, most + round(time.process_time()) if kind == resource.RLIMIT_CPU else most)
        try:
            result = pickle.loads(job)()
        except Exception as error:
            result = Failure(str(error), raised=type(error).__name__)
        for kind, pair in usual.items():
            resource.setrlimit(kind, pair)
        jobs.send(result)


def _limit(kind: int, wanted: int) -> None:
    most = resource.getrlimit(kind)[1]
    with contextlib.suppress(ValueError, OSError):  # Not every system can limit memory.
        resource.setrlimit(kind, (wanted if most == resource.RLIM_INFINITY else min(wanted, most), most))
