"""One record per GPU architecture. Passes ask these for features, and never test a name."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, replace
from typing import Literal

from rockwise.base.errors import ArgumentError

KIB = 1024
MBARRIER_BYTES = 8
STAGING_BYTES = 64  # For each thread, so that its wave can store through LDS.
MOST_PIECES = 8  # Of a tile that TMA loads. The producer holds the coordinates of each, and has few registers.
CACHE_LINE_BYTES = 128
SECTOR_BYTES = 32  # The part of a cache line that memory moves at once.
BUFFER_BYTES = 2**31  # The range of our buffer descriptors on AMD. A masked access takes this offset, which is outside.
WARPGROUP = 128  # The threads that issue a wgmma together.
PAIR = 2  # The blocks of a cluster that may share one tcgen05 instruction.
_FIRST_CUDA_BY_PTX = {81: (12, 1), 84: (12, 4), 87: (12, 8), 88: (12, 9)}
# Words of PTX, and symbols that ptxas declares itself.
_RESERVED_BY_PTXAS = (
    *("_", "WARP_SZ", "function_name", "inlined_at"),
    *("A7", "__cuda_dummy_entry__", "__nv_reservedSMEM_offset_0_alias"),
)


@dataclass(frozen=True)
class Arch:
    name: str
    vendor: Literal["amd", "nvidia"]
    wave_size: int
    shared_bytes: int  # The most that one block may have.
    banks: int = 32  # Of 4 bytes each.
    max_threads: int = 1024
    registers_per_thread: int = 255  # The most that one thread can address.
    registers_per_block: int = 64 * KIB
    async_copy_bytes: tuple[int, ...] = ()  # Widths of cp.async.
    direct_to_lds_bytes: tuple[int, ...] = ()  # Widths of AMD's loads from global memory into LDS.
    buffer_flags: int = 0  # The last word of a raw buffer's descriptor. 0 if the arch has no buffer accesses.
    has_accumulator_registers: bool = False  # Half of its registers serve only the matrix cores.
    has_wave_priorities: bool = False  # s_setprio, among waves that share a matrix core.
    barrier_waits_for_loads: bool = False  # Then there is no barrier for LDS alone.
    has_transposing_read: bool = False  # ds_read_b64_tr_b16
    has_maximum3: bool = False  # v_maximum3_f32, which propagates NaN and needs no operand quieted first.
    has_dpp: bool = False  # An operand may come from another lane of its row of 16.
    has_row_broadcast: bool = False  # DPP's row_bcast
    has_permlane_swap: bool = False  # v_permlane16_swap and v_permlane32_swap
    has_permlanex16: bool = False  # v_permlanex16
    has_matrix_load: bool = False  # ldmatrix
    has_matrix_store: bool = False  # stmatrix
    has_paired_rounding: bool = False  # One cvt rounds two f32 to 16 bits.
    has_paired_arithmetic: bool = False  # One instruction adds, multiplies or compares two f16, or two bf16.
    has_tma: bool = False  # Bulk copies of tensors, and the proxy fences that order them.
    has_mbarriers: bool = False  # Barriers in shared memory that count arrivals and bytes.
    has_elect: bool = False  # elect.sync
    has_wgmma: bool = False  # Asynchronous matrix instructions that a warpgroup issues.
    tensor_memory_columns: int = 0  # Of the memory in which tcgen05 instructions keep their accumulators.
    stand_in: str = ""  # The arch that a card of this one gets unless this one is named.
    has_register_budgets: bool = False  # setmaxnreg
    has_dependent_launch: bool = False  # A launch may start before the one ahead of it has ended.
    has_narrow_fp8_accumulator: bool = False  # Its fp8 instructions keep fewer bits of a sum than f32 has.
    dies: int = 1  # Blocks are dealt out to so many dies in turn, and each has an L2 cache of its own.
    max_cluster: int = 1
    ptx_version: int = 0

    @property
    def capability(self) -> tuple[int, int]:
        """NVIDIA's major and minor compute capability."""
        return divmod(int(self.name.removeprefix("sm_").removesuffix("a")), 10)

    @property
    def has_clusters(self) -> bool:
        return self.max_cluster > 1

    @property
    def has_async_gemms(self) -> bool:
        """Matrix instructions that read LDS by descriptors."""
        return self.has_wgmma or self.tensor_memory_columns > 0

    @property
    def producer_threads(self) -> int:
        """Those that a block gains to load by TMA. One works, but only a whole warpgroup can give up its registers."""
        return WARPGROUP if self.has_register_budgets else self.wave_size

    @property
    def oldest_cuda(self) -> tuple[int, int]:
        """The first release of CUDA whose ptxas and driver read this arch's PTX."""
        return _FIRST_CUDA_BY_PTX[self.ptx_version]

    @property
    def runs_on_later_gpus(self) -> bool:
        """On NVIDIA, the suffix "a" marks instructions that later GPUs lack."""
        return self.vendor == "nvidia" and not self.name.endswith("a")

    @property
    def reserved_names(self) -> tuple[str, ...]:
        """Identifiers that the assembler refuses as the name of a function or a global."""
        return _RESERVED_BY_PTXAS if self.vendor == "nvidia" else ()

    def shared_bytes_at(self, occupancy: int) -> int:
        """The most for each of this many blocks on one multiprocessor. NVIDIA keeps 1 KiB of each block's share."""
        reserved = KIB if self.vendor == "nvidia" else 0
        return (self.shared_bytes + reserved) // occupancy - reserved

    def with_shared_bytes(self, most: int) -> Arch:
        """For a card that runs this arch's code, and may have less shared memory."""
        return self if most >= self.shared_bytes else replace(self, shared_bytes=most)

    def __str__(self) -> str:
        return self.name


_GFX908 = Arch("gfx908", "amd", 64, 64 * KIB, registers_per_thread=512, registers_per_block=128 * KIB)
_GFX908 = replace(_GFX908, has_dpp=True, has_row_broadcast=True, buffer_flags=0x27000, has_wave_priorities=True)
# A block runs on the four SIMDs of a workgroup processor. Each has 1,536 registers a lane, or 1,024 on small chips.
_GFX1100 = Arch("gfx1100", "amd", 32, 64 * KIB, registers_per_thread=256, registers_per_block=192 * KIB)
_GFX1100 = replace(_GFX1100, has_dpp=True, has_permlanex16=True, buffer_flags=0x31027000)
_GFX1102 = replace(_GFX1100, name="gfx1102", registers_per_block=128 * KIB)
_SM_75 = Arch("sm_75", "nvidia", 32, 64 * KIB, has_matrix_load=True, ptx_version=81)
_SM_80 = replace(_SM_75, name="sm_80", shared_bytes=163 * KIB, async_copy_bytes=(4, 8, 16), has_paired_rounding=True)
_SM_100 = replace(_SM_80, name="sm_100", shared_bytes=227 * KIB, has_matrix_store=True, ptx_version=87)
_SM_120 = replace(_SM_100, name="sm_120", shared_bytes=99 * KIB, has_tma=True, has_mbarriers=True, has_elect=True)
_SM_100A = replace(
    _SM_120,
    name="sm_100a",
    shared_bytes=227 * KIB,
    tensor_memory_columns=512,
    stand_in="sm_100",
    has_register_budgets=True,
    has_dependent_launch=True,
    has_paired_arithmetic=True,
    max_cluster=8,
)

ARCHS = {
    arch.name: arch
    for arch in (
        replace(_GFX908, barrier_waits_for_loads=True, has_accumulator_registers=True),
        replace(_GFX908, name="gfx90a"),
        replace(_GFX908, name="gfx942", direct_to_lds_bytes=(4,), dies=8),
        replace(
            _GFX908,
            name="gfx950",
            shared_bytes=160 * KIB,
            banks=64,
            dies=8,
            has_maximum3=True,
            direct_to_lds_bytes=(4, 16),
            has_transposing_read=True,
            has_permlane_swap=True,
        ),
        _GFX1100,
        replace(_GFX1100, name="gfx1101"),
        _GFX1102,
        replace(_GFX1102, name="gfx1103"),
        replace(_GFX1102, name="gfx1150"),
        replace(_GFX1100, name="gfx1151"),
        replace(_GFX1100, name="gfx1200"),
        replace(_GFX1100, name="gfx1201"),
        _SM_75,
        _SM_80,
        replace(_SM_80, name="sm_86", shared_bytes=99 * KIB),
        replace(_SM_80, name="sm_87"),
        replace(_SM_80, name="sm_89", shared_bytes=99 * KIB, ptx_version=84),
        replace(
            _SM_80,
            name="sm_90a",
            shared_bytes=227 * KIB,
            has_matrix_store=True,
            has_tma=True,
            has_mbarriers=True,
            has_elect=True,
            has_wgmma=True,
            has_register_budgets=True,
            has_dependent_launch=True,
            has_paired_arithmetic=True,
            has_narrow_fp8_accumulator=True,
            max_cluster=8,
            ptx_version=84,
        ),
        _SM_100,
        _SM_100A,
        replace(_SM_100A, name="sm_103a", ptx_version=88),
        _SM_120,
        replace(_SM_120, name="sm_121", ptx_version=88),
    )
}


def find_arch(spelling: str | Arch) -> Arch:
    """The arch that a name stands for: `sm90`, `SM_90a` and `amdgcn-amd-amdhsa:gfx942:xnack-` all work."""
    if isinstance(spelling, Arch):
        return spelling
    text = str(spelling).strip().lower()
    if amd := re.fullmatch(r"(?:amdgcn-amd-amdhsa[-:]+)?(gfx\w+)(?::(?:sramecc|xnack)[+-])*", text):
        text = amd[1]
    elif nvidia := re.fullmatch(r"(?:nvptx64-nvidia-cuda[-:]+)?(?:sm|compute)[_-]?(\d+)(a?)", text):
        plain, specific = f"sm_{nvidia[1]}", ARCHS.get(f"sm_{nvidia[1]}a")
        if specific is None or (plain in ARCHS and not nvidia[2]):
            text = plain
        else:
            text = specific.stand_in if specific.stand_in and not nvidia[2] else specific.name
    if text not in ARCHS:
        raise ArgumentError(f"unknown arch {spelling!r}; the archs are {' '.join(ARCHS)}")
    return ARCHS[text]


@functools.cache
def specific_archs(name: str) -> tuple[Arch, ...]:
    """Those that the arch of this name stands in for."""
    return tuple(arch for arch in ARCHS.values() if arch.stand_in == name)


def archs() -> list[str]:
    """The names of the archs that Rockwise compiles for."""
    return list(ARCHS)
