import contextlib
import ctypes
import itertools

import pytest

import rockwise as rw
from rockwise.runtime.simulation import target_at
from rockwise.tuning import tuner
from rockwise.tuning.gpu import Gpu


@pytest.fixture(autouse=True)
def store_file(tmp_path):
    rw.use_tuning_store(path := tmp_path / "store" / "tuning.json")
    yield path
    rw.use_tuning_store(None)


class PaperGpu(Gpu):
    """It runs on the CPU. Its clock moves only when a stand-in for a kernel moves it."""

    def __init__(self, torch):
        self.torch, self.device, self.cache_bytes, self.free = torch, torch.device("cpu"), 1024, 1 << 40
        self.clock, self.graph, self.noise = 0, None, itertools.repeat(1)

    def synchronize(self):
        pass

    def free_bytes(self):
        return self.free

    def bytes_at(self, address, size):
        return self.torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=self.torch.uint8)

    def new_pool(self):
        return None

    def capture(self, work, pool):
        graph = self.graph = []
        work()
        self.graph = None
        return lambda: [launch() for launch in graph]

    def timed(self, replay, count):
        start = self.clock
        replay()
        seconds = (self.clock - start) * count * next(self.noise) / 1e6
        return lambda: seconds


@pytest.fixture
def paper_gpu(monkeypatch):
    """Host arrays count as being on it, and kernels are compiled only when they are simulated."""
    torch = pytest.importorskip("torch")
    gpu = PaperGpu(torch)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: None)
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: None)
    monkeypatch.setattr(tuner, "open_gpu", lambda ordinal: contextlib.nullcontext(gpu))
    monkeypatch.setattr(tuner, "compile_apart", lambda variants, on_result: None)
    monkeypatch.setattr("rockwise.api.tune.HOST", None)
    for module in ("tuning.tuner", "api.fuse"):
        monkeypatch.setattr(f"rockwise.{module}.target_at", lambda place: target_at(place)._replace(device="Paper GPU"))
    return gpu
