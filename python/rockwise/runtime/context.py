"""What launches need from a GPU. `cuda` and `hip` each provide it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

from rockwise.abi.build import Build
from rockwise.abi.description import Launch
from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.base.symbolic import Size
from rockwise.targets.archs import Arch

TENSOR_MAP_BYTES = 128
_FLOAT_MAP_TYPES = {dtypes.f16: "FLOAT16", dtypes.bf16: "BFLOAT16", dtypes.f32: "FLOAT32", dtypes.f64: "FLOAT64"}


class TensorMapShape(NamedTuple):
    """A `TensorMap` recipe with its formulas evaluated: all that a TMA descriptor holds but the address."""

    dtype: DType
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle_bytes: int
    traversals: tuple[tuple[int, int, int], ...] = ()


def tensor_map_enumerators(dtype: DType, swizzle_bytes: int) -> tuple[str, str]:
    """What `cuda.h` calls this data type and this swizzle."""
    kind = _FLOAT_MAP_TYPES.get(dtype, f"UINT{8 * dtype.bytes}")
    swizzle = f"{swizzle_bytes}B" if swizzle_bytes else "NONE"
    return f"CU_TENSOR_MAP_DATA_TYPE_{kind}", f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"


class Field(enum.Enum):
    """The value of an integer field is its size in bytes."""

    INT32 = 4
    INT64 = 8
    STREAM = "the stream of the call"
    POINTER = "an address, given in bytes from the start of the record"


class ArgumentBlock(NamedTuple):
    """Where the arguments of a launch lie, in bytes from the start of its record."""

    start: int
    size: int
    offsets: Sequence[int]


class PackedLaunch(NamedTuple):
    """Its arguments and then its record lie at these offsets in a buffer."""

    launch: Launch
    function: Any
    start: int
    record: int


class Packed(NamedTuple):
    """All that the driver reads for the launches of one call. It never changes, so threads can share it."""

    buffer: Any
    address: int
    launches: Sequence[PackedLaunch]


class LaunchGraph(Protocol):
    """A chain of launches that the driver replays at once."""

    def launch(self, stream: int) -> None: ...

    def update(self, packed: Packed, launches: Sequence[int]) -> None:
        """These launches take their grids and arguments from `packed`. Replays that are under way keep theirs."""


class DeviceContext(Hashable, Protocol):
    """One GPU. Any thread may call any method, whichever device is current there. Streams are raw handles."""

    name: str
    multiprocessors: int

    @property
    def arch(self) -> Arch:
        """The arch that suits this GPU best. Raises if it can run none."""

    @property
    def driver(self) -> str:
        """Its release, for a report."""

    def can_run(self, arch: Arch) -> bool: ...

    def load(self, build: Build, arch: Arch) -> dict[str, Any]:
        """A handle for each entry point. They stay loaded, since a captured graph may use them at any time."""

    def tensor_map_encoder(self, shape: TensorMapShape) -> Callable[[int], bytes]:
        """A function that gives the descriptor for an address."""

    def check_grid(self, launch: Launch, grid: Sequence[int]) -> None:
        """Raises if the vendor has a limit of its own that the grid exceeds."""

    def launch_record(
        self, launch: Launch, function: Any, grid: Sequence[Size], arguments: ArgumentBlock
    ) -> Sequence[tuple[Field, Size]]:
        """The fields of the structures that the driver takes for a launch. Each lies at its natural alignment."""

    def launcher(self, packed: Packed, stream: int) -> Callable[[Any], None]:
        """A function that makes the launches one by one, as often as wanted. It ignores its argument."""

    def build_graph(self, packed: Packed) -> LaunchGraph: ...

    def allocate_on_stream(self, size: int, stream: int) -> int:
        """Memory that lives in the stream's order, so neither this nor its release waits or upsets a capture."""

    def zero_on_stream(self, address: int, size: int, stream: int) -> None: ...

    def free_on_stream(self, address: int, stream: int) -> None: ...

    def allocate(self, size: int) -> int: ...

    def free(self, address: int) -> None:
        """Waits for the work that may use the memory."""

    def copy_to_device(self, address: int, host_address: int, size: int) -> None:
        """Returns once the data has arrived."""

    def copy_to_host(self, host_address: int, address: int, size: int) -> None:
        """Copies once all work on the device has ended."""

    def order_streams(self, first: int, second: int) -> None:
        """Makes later work on the second stream follow what the first holds now."""

    def mark(self, stream: int) -> Callable[[], None]:
        """A function that waits for what the stream holds now. It must be called once."""

    def is_capturing(self, stream: int) -> bool: ...

    def may_be_capturing(self, stream: int) -> bool:
        """The same, but quick, and true also where the driver refuses to say."""
