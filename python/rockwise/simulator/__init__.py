"""Runs the `target` stage of a kernel on host arrays, lane by lane, and checks it for faults.

    source, functions   the IR, read once and compiled to closures; `ops/` defines each op
    launch, cohort      clusters that behave alike run together
    strand, scheduler   their threads split into strands, which take turns
    ordering, barriers  happens-before, and the things that create it
    *_memory            data, and the shadow state that finds races and uninitialised reads

docs/simulator.md describes the model.
"""

import rockwise.ir  # noqa: F401  (It loads MLIR, and has to be the first to.)
from rockwise.simulator.launch import LaunchReport, run

__all__ = ["LaunchReport", "run"]
