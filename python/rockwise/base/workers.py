"""Runs jobs in worker processes. A job is a function of no arguments that pickles, and a crash fails only that job.

The pools of `multiprocessing` would import the caller's script again, and are lost when one worker aborts. These
workers are forked from the process of `worker_server.py`. All end with the caller, or after a while without work.

With its jobs, a caller names the modules to import before the fork. Unless "rockwise" is among them, the package's own
`__init__` is not run, since it takes longer than all that a job on IR text needs.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any, TypeVar

from rockwise.base import pickling
from rockwise.base.errors import ArgumentError, UnsupportedError, first_line
from rockwise.base.forks import ForkSafeLock, delaying_forks

IDLE_SECONDS = 60
_MOST_WORKERS = 16
_TICK_SECONDS = 0.2
_ENDING_SECONDS = 0.5
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_PACKAGE = __name__.partition(".")[0]
_WITHOUT_INIT = f"""
import importlib.util, sys
sys.modules[{_PACKAGE!r}] = importlib.util.module_from_spec(importlib.util.find_spec({_PACKAGE!r}))
"""
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Failure:
    """A job raised an exception that `said` this, or else its worker printed this and ended with `status`."""

    said: str
    status: int = 1  # Negative for a signal.
    raised: str | None = None  # The type of the exception.

    def __str__(self) -> str:
        words = first_line(self.said)
        if self.raised is not None:
            return f"{self.raised}: {words}"
        return f"the compiler's process ended with status {self.status}" + (f": {words}" if words else "")


class NoWorkerError(UnsupportedError):
    """No process can be started. The message is the end of a sentence that says why one is needed."""


@contextlib.contextmanager
def needed_because(reason: str) -> Iterator[None]:
    """For jobs that this process must not run itself."""
    try:
        yield
    except NoWorkerError as error:
        raise UnsupportedError(f"{reason} in another process, but {error}") from None


def worker_count() -> int:
    """The cores that this process may use, shared among the ranks that torchrun has put on this machine."""
    if chosen := os.environ.get("ROCKWISE_COMPILE_WORKERS", "").strip():
        if not chosen.isdecimal():
            raise ArgumentError(f"ROCKWISE_COMPILE_WORKERS is {chosen!r}, but must be a number of processes")
        return max(int(chosen), 1)
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    share = (len(_cores()) or os.cpu_count() or 1) // max(int(ranks) if ranks.isdecimal() else 1, 1)
    return min(max(share, 1), _MOST_WORKERS)


def start(modules: Sequence[str]) -> None:
    """Starts the server, which imports these modules, and does not wait for it."""
    _server.start(modules)


def are_ready() -> bool:
    """Whether a job that needs the whole package would start at once."""
    return any(x.is_whole and not x.has_ended() for x in _idle.copy()) or (_server.is_ready() and _server.is_whole)


def run_one(job: Callable[[], _Result], modules: Sequence[str], limits: Mapping[int, int]) -> _Result | Failure:
    """It does not wait for other threads' jobs. `limits` are those of the module `resource`, for this job alone."""
    results: dict[int, _Result | Failure] = {}
    with delaying_forks:
        _run([job], modules, limits, results.__setitem__, lambda: None)
    return results[0]


def run_all(
    jobs: Sequence[Callable[[], _Result]],
    modules: Sequence[str],
    on_result: Callable[[int, _Result | Failure], None],
    on_tick: Callable[[], None] = lambda: None,
) -> None:
    """Side by side. `on_result` gets each job's number as it ends, and `on_tick` is called several times a second."""
    with _taking_turns:
        _run(jobs, modules, {}, on_result, on_tick)


def _run(
    jobs: Sequence[Callable[[], _Result]],
    modules: Sequence[str],
    limits: Mapping[int, int],
    on_result: Callable[[int, _Result | Failure], None],
    on_tick: Callable[[], None],
) -> None:
    waiting, count = collections.deque(range(len(jobs))), worker_count()
    busy: dict[Any, tuple[_Worker, int]] = {}

    def give(worker: _Worker, number: int) -> None:
        busy[worker.jobs.socket] = worker, number
        worker.give(jobs[number], limits)

    try:
        while waiting or busy:
            while waiting and len(busy) < count:
                give(_idle_worker(modules) or _server.fork(modules), waiting.popleft())
            for ready in wait(list(busy), _TICK_SECONDS):
                worker, number = busy[ready]
                result = worker.result()
                del busy[ready]
                if not isinstance(result, Failure) or result.raised is not None:
                    _idle.append(worker)
                else:
                    worker.close()
                    if worker.jobs_given > 1 and result.status != -signal.SIGXCPU:
                        give(_server.fork(modules), number)  # An earlier job may be to blame, or the time since.
                        continue
                on_result(number, result)
            on_tick()
    finally:
        for worker, _ in busy.values():  # After a Ctrl-C, nobody is left to read their results.
            worker.close()


def stop() -> None:
    """Ends all the processes. The next job starts new ones."""
    for worker in list(_workers):
        worker.close()
    _idle.clear()
    _server.stop()
    _server.wait_for_ends()


class Channel:
    """Pickles over a socket, of which one at a time is under way in each direction."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # Whatever default timeout the program has set.
        self.socket = end

    def send(self, value: object) -> None:
        self.socket.sendall(pickle.dumps(value), _NO_SIGPIPE)

    def receive(self) -> Any:
        with self.socket.makefile("rb") as file:
            try:
                return pickle.load(file)
            except (pickle.UnpicklingError, ConnectionError):  # The other side ended as it wrote, or before it read.
                raise EOFError from None

    def close(self) -> None:
        self.socket.close()


class _Worker:
    """Closing the lifeline ends it. If it ends by itself, the lifeline says how."""

    def __init__(self, jobs: Channel, lifeline: Channel, is_whole: bool) -> None:
        self.jobs, self._lifeline, self.is_whole, self.jobs_given = jobs, lifeline, is_whole, 0
        _workers.add(self)

    def give(self, job: Callable[[], object], limits: Mapping[int, int]) -> None:
        self.jobs_given += 1
        folder = os.sep
        with contextlib.suppress(FileNotFoundError):
            folder = os.getcwd()
        with contextlib.suppress(ConnectionError):  # `result` finds out why.
            self.jobs.send((pickling.dumps(job), (dict(os.environ), folder, _cores()), limits))

    def result(self) -> Any:
        for channel in (self.jobs, self._lifeline):
            with contextlib.suppress(EOFError):
                return channel.receive()
        return Failure("", -signal.SIGKILL)  # Its supervisor is gone too.

    def has_ended(self) -> bool:
        """Of an idle worker, which has nothing else to say."""
        try:
            return self.jobs.socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT) == b""
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    def close(self) -> None:
        self.jobs.close()
        self._lifeline.close()


class _Server:
    def __init__(self) -> None:
        self._lock = ForkSafeLock()
        self._running: tuple[subprocess.Popen[bytes], Channel] | None = None
        self._has_loaded = self._has_forked = self.is_whole = False
        self._ending: list[subprocess.Popen[bytes]] = []

    def start(self, modules: Sequence[str]) -> Channel:
        with self._lock:
            self.is_ready()  # It forgets a server that has ended.
            if _PACKAGE in modules and not self.is_whole:
                self.stop()
            if self._running is None:
                self._running, self.is_whole = _spawn(modules), _PACKAGE in modules
            return self._running[1]

    def is_ready(self, timeout: float | None = 0) -> bool:
        with self._lock:
            # Unasked, it sends one message, when it has loaded. After that only its end makes the socket readable.
            if self._running is not None and wait([self._running[1].socket], 0 if self._has_loaded else timeout):
                channel, self._has_loaded = self._running[1], False
                try:
                    with contextlib.suppress(EOFError):
                        self._has_loaded = channel.receive() is None
                finally:
                    if not self._has_loaded:
                        self.stop()
            return self._has_loaded

    def fork(self, modules: Sequence[str]) -> _Worker:
        with self._lock:
            for _ in range(2):  # It may end just as it is asked.
                channel = self.start(modules)
                if self.is_ready(timeout=None) and (worker := self._ask(channel, modules)):
                    return worker
        raise NoWorkerError(f"{sys.executable} gave no answer")

    def _ask(self, channel: Channel, modules: Sequence[str]) -> _Worker | None:
        try:
            (jobs, their_jobs), (lifeline, their_lifeline) = socket.socketpair(), socket.socketpair()
        except OSError as error:
            raise NoWorkerError(f"none starts: {error}") from None
        worker, has_answered = _Worker(Channel(jobs), Channel(lifeline), self.is_whole), False
        self._has_forked = True
        try:
            with their_jobs, their_lifeline, contextlib.suppress(EOFError, ConnectionError):
                rights = b"".join(x.fileno().to_bytes(4, sys.byteorder) for x in (their_jobs, their_lifeline))
                channel.socket.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)], _NO_SIGPIPE)
                channel.send(modules)
                has_answered = channel.receive() is None
        finally:
            if not has_answered:  # After an interrupt too, or the next request would get this one's answer.
                worker.close()
                self.stop()
        return worker if has_answered else None

    def stop(self) -> None:
        running, self._running, self._has_loaded = self._running, None, False
        if running is not None:
            process, channel = running
            channel.close()
            if not self._has_forked:  # Otherwise it stays to reap its workers.
                process.kill()  # In a fork, the server is no child of ours, so this finds it ended and sends nothing.
            self._ending = [x for x in (*self._ending, process) if x.poll() is None]
        self._has_forked = False

    def wait_for_ends(self) -> None:
        """Of the servers that were stopped, which is a moment after their workers have been closed."""
        while self._ending:
            process = self._ending.pop()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_ENDING_SECONDS)
            process.kill()
            process.wait()


def _spawn(modules: Sequence[str]) -> tuple[subprocess.Popen[bytes], Channel]:
    serve = f"from {__package__}.worker_server import serve; serve({IDLE_SECONDS}, {list(modules)})"
    command = [sys.executable, "-P", "-c", serve if _PACKAGE in modules else _WITHOUT_INIT + serve]
    settings = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    settings["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    try:
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | settings,
                start_new_session=True,  # This keeps the terminal's Ctrl-C from it.
            )
            on_failure.pop_all()
    except OSError as error:
        raise NoWorkerError(f"none starts: {error}") from None
    return process, Channel(ours)


def _idle_worker(modules: Sequence[str]) -> _Worker | None:
    with contextlib.suppress(IndexError):
        while (worker := _idle.pop()).has_ended() or (_PACKAGE in modules and not worker.is_whole):
            worker.close()
        return worker
    return None


def _cores() -> set[int]:
    """Empty where the system has no affinity."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()


_server, _workers, _idle = _Server(), weakref.WeakSet[_Worker](), list[_Worker]()
_taking_turns = ForkSafeLock()  # One thread's jobs already fill every core.
atexit.register(stop)
os.register_at_fork(after_in_child=stop)
