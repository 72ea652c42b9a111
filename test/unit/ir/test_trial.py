"""Text on which MLIR aborts gives an error, and the process that tries it comes and goes unnoticed."""

import os
import signal
import socket
import sys

import numpy as np
import pytest

import rockwise as rw
from rockwise.base import workers
from rockwise.ir import trial
from support.processes import at_once, in_fork

LEAST = "(-9223372036854775807 - 1)"
FATAL = [
    "array<index: 1>",
    'dense<["a","b"]> : tensor<2xi32>',
    'sparse<"a",[1]> : tensor<2xi32>',
    "dense<1> : tensor<9223372036854775807x4xi32>",
    f"affine_map<(d0) -> ((d0 * {LEAST}) floordiv -1)>",
]
PLAIN = """gpu.module @m { gpu.func @f(%y: memref<4xf32>) kernel
    attributes {known_block_size = array<i32: 4, 1, 1>, known_grid_size = array<i32: 1, 1, 1>} { gpu.return } }"""


def holding(attribute):
    return f"module attributes {{a.b = {attribute}}} {{}}"


def tells_fatal_from_sound():
    with pytest.raises(rw.CompileError, match="MLIR crashes"):
        trial.try_parsing(holding(FATAL[0]), "fatal.mlir")
    trial.try_parsing(holding(1), "sound.mlir")


@pytest.fixture
def new_server():
    workers.stop()
    yield
    workers.stop()


@pytest.mark.parametrize("attribute", FATAL)
def test_a_crash_of_the_parser_is_an_error(attribute):
    with pytest.raises(rw.CompileError, match=r"^odd\.mlir:.* MLIR crashes as it reads this IR"):
        rw.compile_mlir(holding(attribute), "sm_80", filename="odd.mlir")


def test_text_that_does_not_survive_printing():
    with pytest.raises(rw.CompileError, match=r"cannot read this IR back .*: constant too large"):
        rw.compile_mlir(holding(f"affine_map<() -> ({LEAST} mod -1)>"), "sm_80")


@pytest.mark.parametrize("gap", ["", " ", " // A comment.\n"])
def test_the_number_of_a_result_has_a_limit(gap):
    with pytest.raises(rw.CompileError, match="1:15: error: the number of a result is over the limit"):
        rw.compile_mlir(f'"func.return"(%0{gap}#2000000000) : (i32) -> ()', "sm_80")


def test_our_own_text_and_hits_in_the_cache_are_not_tried(monkeypatch, tmp_path):
    monkeypatch.setenv("ROCKWISE_CACHE_DIR", str(tmp_path))
    target = rw.compile_mlir(PLAIN, "sm_80").ir("target")
    monkeypatch.setattr(workers, "run_one", lambda *_: pytest.fail("the text was tried"))
    assert rw.compile_mlir(PLAIN, "sm_80").ir("target") == target
    sums = rw.reduce_kernel(shape=(2, 64), axes=(1,), op="sum", dtype="f32", arch="sm_80")
    assert sums(np.ones((2, 64), np.float32)).ravel().tolist() == [64, 64]


def test_a_server_that_has_ended_is_replaced():
    tells_fatal_from_sound()
    process, _ = workers._server._running
    os.kill(process.pid, signal.SIGKILL)
    tells_fatal_from_sound()
    assert process.wait() == -signal.SIGKILL and workers._server._running[0] is not process


def test_threads_and_forks_get_their_own_answers():
    at_once(*[tells_fatal_from_sound] * 4)
    running = workers._server._running
    in_fork(tells_fatal_from_sound)
    tells_fatal_from_sound()
    assert workers._server._running is running


def test_an_interrupt_leaves_no_answer_behind(monkeypatch):
    def send_and_interrupt(connection, request, flags):
        connection.send(request)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(socket.socket, "sendall", send_and_interrupt)
        trial.try_parsing(holding(1), "sound.mlir")
    tells_fatal_from_sound()


@pytest.mark.parametrize(("program", "message"), [("/no/such/python", "none starts"), ("false", "gave no answer")])
def test_a_server_that_cannot_run(program, message, new_server, monkeypatch):
    monkeypatch.setattr(sys, "executable", program)
    with pytest.raises(rw.UnsupportedError, match=message):
        trial.try_parsing(holding(1), "sound.mlir")


def test_text_that_takes_too_long(monkeypatch):
    monkeypatch.setattr(trial, "MAX_PARSER_SECONDS", 1)
    doubling = "".join(f"#a{level + 1} = [#a{level}, #a{level}]\n" for level in range(60))
    with pytest.raises(rw.CompileError, match="over the limit of 1 seconds"):
        trial.try_parsing(f"#a0 = []\n{doubling}{holding('#a60')}", "slow.mlir")
