"""The archs for tests that are too slow to run on all."""

import dataclasses

import rockwise as rw
from rockwise.targets import cards, matrix
from rockwise.targets.archs import ARCHS
from support.sweeps import SWEEP

# Each of these has the features and the matrix instructions of the arch that it names.
RELATIVES = {**dict.fromkeys(["gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151"], "gfx1100"), "gfx1200": "gfx1201"}
# These have tests of their own, and with ROCKWISE_TEST_SWEEP=1 they join the others.
TESTED_APART = [] if SWEEP else ["sm_75", "sm_100a", "sm_103a", "sm_121"]
MAIN_ARCHS = [arch for arch in rw.archs() if arch not in RELATIVES and arch not in TESTED_APART]


def sm_120_for_hopper(monkeypatch):
    """Adds an arch with all the features of sm_120 whose code a Hopper card runs, and gives its name."""
    monkeypatch.setenv("ROCKWISE_COMPILE_WORKERS", "1")  # A worker would not know it.
    monkeypatch.setitem(ARCHS, "sm_90", dataclasses.replace(ARCHS["sm_120"], name="sm_90"))
    for table in (matrix._FAMILIES, cards._CARDS):
        monkeypatch.setitem(table, "sm_90", table["sm_120"])
    return "sm_90"
