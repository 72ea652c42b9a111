"""The published rates of one typical card for each arch. Cost models start from these where nothing was timed."""

from __future__ import annotations

from typing import NamedTuple

from rockwise.targets.archs import Arch


class Card(NamedTuple):
    multiprocessors: int  # As the driver counts them, so on RDNA they are workgroup processors.
    megahertz: int
    flops_per_cycle: int  # Of one multiprocessor's matrix cores, on f16 with an f32 accumulator.
    memory_gigabytes_per_second: int
    lds_bytes_per_cycle: int = 128


_CARDS = {
    "gfx908": Card(120, 1500, 1024, 1230),  # MI100
    "gfx90a": Card(110, 1700, 1024, 1640),  # One die of an MI250X
    "gfx942": Card(304, 2100, 2048, 5300),  # MI300X
    "gfx950": Card(256, 2400, 4096, 8000, 256),  # MI355X
    "gfx1100": Card(48, 2500, 1024, 960, 256),  # RX 7900 XTX
    "gfx1101": Card(30, 2430, 1024, 624, 256),  # RX 7800 XT
    "gfx1102": Card(16, 2650, 1024, 288, 256),  # RX 7600
    "gfx1103": Card(6, 2700, 1024, 90, 256),  # Radeon 780M
    "gfx1150": Card(8, 2900, 1024, 120, 256),  # Radeon 890M
    "gfx1151": Card(20, 2900, 1024, 256, 256),  # Radeon 8060S
    "gfx1200": Card(16, 3130, 2048, 320, 256),  # RX 9060 XT
    "gfx1201": Card(32, 2970, 2048, 640, 256),  # RX 9070 XT
    "sm_75": Card(40, 1590, 1024, 320, 64),  # T4
    "sm_80": Card(108, 1410, 2048, 2040),  # A100
    "sm_86": Card(84, 1740, 1024, 700),  # A40
    "sm_87": Card(16, 1300, 2048, 205),  # Jetson AGX Orin
    "sm_89": Card(142, 2520, 1024, 860),  # L40S
    "sm_90a": Card(132, 1980, 4096, 3350),  # H100
    "sm_100": Card(148, 1960, 2048, 8000),  # B200, with mma.sync
    "sm_100a": Card(148, 1960, 8192, 8000),  # B200
    "sm_103a": Card(148, 1960, 8192, 8000),  # B300
    "sm_120": Card(170, 2410, 512, 1790),  # RTX 5090
    "sm_121": Card(48, 2500, 1024, 273),  # GB10
}


def card_of(arch: Arch) -> Card:
    return _CARDS[arch.name]
