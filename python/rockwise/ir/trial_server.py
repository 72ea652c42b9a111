"""Has MLIR read texts, each in a child process that it is free to abort.

It imports nothing of ours, so that it starts quickly as a program. Its standard input is a socket, on which each line
of JSON gets one in answer:

    trial_server.py SECONDS BYTES

Forking is safe here, unlike in a user's process: there is one thread, and no driver.
"""

from __future__ import annotations

import contextlib
import json
import os
import resource
import signal
import socket
import sys
from pathlib import Path

from mlir import ir, passmanager
from mlir.dialects import irdl


def _context(knows_rock: bool) -> ir.Context:
    context = ir.Context()
    context.enable_multithreading(False)
    context.allow_unregistered_dialects = not knows_rock
    if knows_rock:
        with context, ir.Location.unknown():
            irdl.load_dialects(ir.Module.parse(Path(__file__).with_name("rock.irdl.mlir").read_bytes()))
    return context


def _read(text: str, pipeline: str, context: ir.Context) -> None:
    """The printers abort on some of what the parser takes, and the parser on some of what they print."""
    with context, contextlib.suppress(ir.MLIRError):  # The caller will meet such an error itself, and report it.
        module = ir.Module.parse(text.encode(errors="replace"))
        if pipeline:
            passmanager.PassManager.parse(pipeline).run(module.operation)
        module.operation.get_asm(enable_debug_info=True)
        ir.Module.parse(module.operation.get_asm(enable_debug_info=True, print_generic_op_form=True))


def _read_in_child(text: str, pipeline: str, context: ir.Context, limits: dict[int, int]) -> tuple[int, str]:
    """The child's exit status, and the start of what it wrote."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.close(0)
            os.dup2(writer, 2)
            for kind, wanted in limits.items():
                most = resource.getrlimit(kind)[1]
                with contextlib.suppress(ValueError, OSError):  # Not every system can limit memory.
                    resource.setrlimit(kind, (wanted if most == resource.RLIM_INFINITY else min(wanted, most), most))
            _read(text, pipeline, context)
            os._exit(0)
        except Exception as error:
            os.write(2, f"{type(error).__name__}: {error}".encode(errors="replace"))
        finally:
            os._exit(1)
    os.close(writer)
    with open(reader, "rb") as pipe:
        said = pipe.read(1000)
        while pipe.read(1 << 16):
            pass
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), said.decode(errors="replace")


def _main(seconds: str, memory: str) -> None:
    for number in (signal.SIGCHLD, signal.SIGXCPU):  # The parent may have left them ignored.
        signal.signal(number, signal.SIG_DFL)
    limits = {resource.RLIMIT_CPU: int(seconds), resource.RLIMIT_AS: int(memory), resource.RLIMIT_CORE: 0}
    contexts = {knows_rock: _context(knows_rock) for knows_rock in (False, True)}
    with socket.socket(fileno=0) as caller, caller.makefile("rb") as requests, contextlib.suppress(ConnectionError):
        for line in requests:
            if line.endswith(b"\n"):  # Otherwise the caller ended as it wrote.
                text, pipeline, knows_rock = json.loads(line)
                answer = _read_in_child(text, pipeline, contexts[knows_rock], limits)
                caller.sendall(json.dumps(answer).encode() + b"\n")


if __name__ == "__main__":
    _main(*sys.argv[1:])
