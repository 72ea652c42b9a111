"""Tries text that Rockwise did not write in another process, since no list holds all that MLIR aborts on."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

from rockwise.base.errors import CompileError, Diagnostic, UnsupportedError, first_line
from rockwise.base.forks import ForkSafeLock

MAX_PARSER_SECONDS = 120  # Of processor time.
MAX_PARSER_BYTES = 8 << 30


def try_parsing(text: str, filename: str, *, knows_rock: bool = True, pipeline: str = "") -> None:
    """Raises if MLIR would end or hang this process as it parses, verifies or prints the text.

    It says nothing of faults that MLIR reports. Without `knows_rock`, ops of any unknown dialect are allowed.
    """
    status, said = _server.ask(json.dumps([text, pipeline, knows_rock]).encode() + b"\n")
    if status == -signal.SIGXCPU:
        fault = f"MLIR takes over the limit of {MAX_PARSER_SECONDS} seconds to read this IR"
        raise CompileError(Diagnostic(fault, filename))
    if status:
        ending = signal.strsignal(-status) if status < 0 else f"status {status}"
        words = first_line(said).rpartition(": Assertion ")[2]  # What is before that is a place in MLIR's source.
        reason = f": {words}" if words else ""
        raise CompileError(Diagnostic(f"MLIR crashes as it reads this IR ({ending}){reason}", filename))


class _Server:
    """The process of trial_server.py. It starts at the first request, and lasts as long as this one."""

    def __init__(self) -> None:
        self._lock = ForkSafeLock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def ask(self, request: bytes) -> tuple[int, str]:
        with self._lock:
            for _ in range(2):  # Something may have ended it since the last request.
                answer = b""
                try:
                    answer = self._exchange(request)
                finally:
                    if not answer:  # After an interrupt too, or the next request would get this one's answer.
                        self.stop()
                if answer:
                    status, said = json.loads(answer)
                    return status, said
        raise UnsupportedError(f"MLIR has to read this IR in another process, but {sys.executable} gave no answer")

    def _exchange(self, request: bytes) -> bytes:
        _, connection = self._running = self._running or _start()
        with contextlib.suppress(ConnectionError), connection.makefile("rb") as answers:
            connection.sendall(request, getattr(socket, "MSG_NOSIGNAL", 0))
            return answers.readline()
        return b""

    def stop(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            process, connection = running
            connection.close()
            if process.poll() is None:  # In a fork, the server is no child of ours, so this finds it ended.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def _start() -> tuple[subprocess.Popen[bytes], socket.socket]:
    program = str(Path(__file__).with_name("trial_server.py"))
    command = [sys.executable, "-P", program, str(MAX_PARSER_SECONDS), str(MAX_PARSER_BYTES)]
    settings = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    ours, theirs = socket.socketpair()
    with theirs:
        for end in (ours, theirs):
            end.setblocking(True)  # Whatever default timeout the program has set.
        try:
            # A session of its own keeps the terminal's Ctrl-C from it.
            process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | settings,
                start_new_session=True,
            )
        except OSError as error:
            ours.close()
            raise UnsupportedError(f"MLIR has to read this IR in another process, but none starts: {error}") from None
    return process, ours


_server = _Server()
atexit.register(_server.stop)
os.register_at_fork(after_in_child=_server.stop)
