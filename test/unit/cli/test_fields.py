from dataclasses import dataclass
from typing import Literal

import pytest

from rockwise.base.errors import ArgumentError
from rockwise.cli.fields import format_fields, parse_fields


@dataclass(frozen=True)
class Options:
    tile_m: int = 128
    waves: tuple[int, int] = (2, 4)
    persistent: bool = False
    swizzle: int | None = None
    order: Literal["rows", "grouped"] = "rows"


@pytest.mark.parametrize(
    "text, fields",
    [
        ("", {}),
        ("tile_m=64,waves=1x8", {"tile_m": 64, "waves": (1, 8)}),
        ("tile-m = 64  persistent", {"tile_m": 64, "persistent": True}),
        ("persistent=False, swizzle=None, order=grouped,", {"persistent": False, "swizzle": None, "order": "grouped"}),
    ],
)
def test_settings(text, fields):
    assert parse_fields(Options, text, "--config") == fields


def test_what_is_printed_reads_back():
    for options in (Options(), Options(64, (4, 1), True, 128, "grouped")):
        assert Options(**parse_fields(Options, format_fields(options), "--config")) == options


@pytest.mark.parametrize(
    "text, message",
    [
        ("tile=1", "--config has no option 'tile'; its options are tile_m waves"),
        ("tile_m=big", "'tile_m' of --config takes an integer, not 'big'"),
        ("tile_m", "takes an integer"),
        ("swizzle=1.5", "takes an integer or none"),
        ("waves=2x2x2", "values joined by x"),
        ("persistent=maybe", "true or false"),
        ("order=hilbert", "rows or grouped"),
        ("tile_m=1,tile-m=2", "twice"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(ArgumentError, match=message):
        parse_fields(Options, text, "--config")
