"""What timing needs from a GPU: graphs and events. They come from PyTorch, as the baselines do."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from rockwise.base.errors import DeviceError, first_line
from rockwise.runtime.arrays import torch_device
from rockwise.runtime.memory import Device
from rockwise.targets.archs import find_arch

# Of the largest card of each arch.
_INFINITY_CACHE_MIB = {
    **{"gfx942": 256, "gfx950": 256},
    **{"gfx1100": 96, "gfx1101": 64, "gfx1102": 32, "gfx1151": 32, "gfx1200": 32, "gfx1201": 64},
}
_ROCM_LIBRARIES = {"Cublaslt": "hipBLASLt", "Ck": "CK"}  # PyTorch keeps NVIDIA's names for its back ends.


class Gpu:
    """PyTorch's current GPU. All work goes to one stream, which has to be the current one."""

    def __init__(self, torch: Any, stream: Any) -> None:
        properties = torch.cuda.get_device_properties(stream.device)
        self.torch, self.device, self._stream = torch, stream.device, stream
        self.name: str = properties.name
        self.cache_bytes: int = properties.L2_cache_size
        self.library = "cuBLAS"
        self.amd_arch = find_arch(properties.gcnArchName) if torch.version.hip else None
        if self.amd_arch:  # ROCm reports the L2 of one die, and nothing of the larger cache behind it.
            self.cache_bytes = max(self.cache_bytes, _INFINITY_CACHE_MIB.get(self.amd_arch.name, 0) << 20)
            self.library = _ROCM_LIBRARIES.get(torch.backends.cuda.preferred_blas_library().name, "rocBLAS")
        self.software = f"PyTorch {torch.__version__}"

    @property
    def place(self) -> Device:
        return torch_device(self.device)

    def free_bytes(self) -> int:
        self.release_memory()
        return self.torch.cuda.mem_get_info(self.device)[0]

    def release_memory(self) -> None:
        """PyTorch keeps what this stream has freed, and would give it to no other."""
        self.torch.cuda.empty_cache()

    def bytes_at(self, address: int, size: int) -> Any:
        """A tensor that views memory of any library's on this GPU."""
        interface = {"version": 2, "shape": (size,), "typestr": "|u1", "data": (address, False)}
        return self.torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=self.device)

    def poison(self, array: Any) -> None:
        array.fill_(math.nan if array.is_floating_point() else self.torch.iinfo(array.dtype).min)

    def widen(self, array: Any) -> Any:
        return array if array.dtype == self.torch.bool else array.to(self.torch.float64)

    def synchronize(self) -> None:
        self._stream.synchronize()

    def new_pool(self) -> Any:
        """Graphs that are captured with it share their memory, so none may keep a result there."""
        return self.torch.cuda.graph_pool_handle()

    def capture(self, work: Callable[[], None], pool: Any = None) -> Callable[[], None]:
        """Records the launches of `work` in a graph, and gives the function that replays it."""
        graph = self.torch.cuda.CUDAGraph()
        # Other threads, such as a data loader's, may go on using the GPU.
        with self.torch.cuda.graph(graph, pool=pool, stream=self._stream, capture_error_mode="thread_local"):
            work()
        return graph.replay

    def timed(self, replay: Callable[[], None], count: int) -> Callable[[], float]:
        """Enqueues replays, and gives a function that waits for them and tells the seconds that they took."""
        start, end = (self.torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record(self._stream)
        for _ in range(count):
            replay()
        end.record(self._stream)

        def seconds() -> float:
            end.synchronize()
            return start.elapsed_time(end) / 1000

        return seconds


@contextlib.contextmanager
def open_gpu(ordinal: int | None = None) -> Iterator[Gpu]:
    try:
        import torch
    except ImportError as error:
        raise DeviceError(f"timing needs PyTorch, for its graphs and for the vendor's library ({error})") from None
    if not torch.cuda.is_available():
        raise DeviceError(f"timing needs a GPU, and PyTorch {torch.__version__} finds none")
    # The default stream cannot be captured.
    stream = torch.cuda.Stream() if ordinal is None else torch.cuda.Stream(ordinal)
    try:
        # A capture in inference mode would leave the generator with tensors that no later capture can update.
        with torch.cuda.stream(stream), torch.inference_mode(False), torch.no_grad():
            yield Gpu(torch, stream)
    except RuntimeError as error:  # How PyTorch reports a fault on the GPU, or too little memory.
        raise DeviceError(first_line(error)) from error


@contextlib.contextmanager
def full_precision_sums(torch: Any, *, allow_tf32: bool) -> Iterator[None]:
    """By default PyTorch lets the library add the parts of a split in 16 bits."""
    settings = torch.backends.cuda.matmul
    wanted = {
        "allow_tf32": allow_tf32,
        "allow_fp16_reduced_precision_reduction": False,
        "allow_bf16_reduced_precision_reduction": False,
    }
    before = {name: getattr(settings, name) for name in wanted}
    try:
        for name, value in wanted.items():
            setattr(settings, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(settings, name, value)
