"""Cases for `rockwise check` that go wrong in each way. They are here so that its child processes can import them."""

import os
import signal
import threading

import numpy as np

from rockwise.base import dtypes
from rockwise.cli.check.calls import Call
from rockwise.tuning.accuracy import expected_near


def _doubling(random, shape, function):
    x = random.standard_normal(shape, np.float32)
    return Call(function, [x], [(shape, dtypes.f32)], lambda x: [expected_near(2 * x, dtypes.f32)])


def right(random, shape):
    os.write(1, b"a driver's chatter\n")
    return _doubling(random, shape, lambda x: x + x)


def wrong(random, shape):
    return _doubling(random, shape, lambda x: x * 2.001)


def raising(random, shape):
    raise OSError(f"cannot read {__file__}\nand a second line")


def crashing(random, shape):
    os.kill(os.getpid(), signal.SIGKILL)


def hanging(random, shape):
    threading.Event().wait()
