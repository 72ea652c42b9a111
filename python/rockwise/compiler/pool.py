"""Compiles many variants side by side. Workers send back what they make, so nothing depends on the disk cache."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from rockwise.abi.build import Build
from rockwise.base import workers
from rockwise.compiler.compilation import Compilation
from rockwise.compiler.products import NotMadeError, Products
from rockwise.compiler.source import Source, traced

Need: TypeAlias = Callable[[Build], object]  # Asks a build for the products that are wanted. It has to pickle.

_PACKAGES_OF_A_TRACE = ("rockwise.lang", "rockwise.ops", "rockwise.kernels")


def start_workers() -> None:
    """For a caller that will soon have much to compile. It does not wait, and does nothing with a single core."""
    if workers.worker_count() > 1:
        with contextlib.suppress(workers.NoWorkerError):  # Then this process compiles.
            workers.start(_modules())


def is_compiled(source: Source, need: Need) -> bool:
    """Whether all that is needed is in memory now, having been read from the disk cache if it was there."""
    try:
        _Job(source.for_a_worker(), need, Products(source.products.by_key, may_make=False))()
    except NotMadeError:
        return False
    return True


def compile_in_workers(
    sources: Sequence[Source],
    need: Need,
    on_result: Callable[[int, workers.Failure | None], None],
    on_tick: Callable[[], None] = lambda: None,
) -> None:
    """Adds to the products of each source. `on_result` gets its number as it is done, and the failure if any."""
    numbers: dict[str, list[int]] = {}
    for number, source in enumerate(sources):
        numbers.setdefault(source.key or str(source.for_a_worker()), []).append(number)
    groups = list(numbers.values())

    def take(group: int, result: dict[str, Any] | workers.Failure) -> None:
        for number in groups[group]:
            if isinstance(result, workers.Failure):
                on_result(number, result)
            else:
                sources[number].products.by_key.update(result)
                on_result(number, None)

    firsts = [sources[group[0]] for group in groups]
    jobs = [_Job(x.for_a_worker(), need, Products(x.products.by_key.copy())) for x in firsts]
    workers.run_all(jobs, _modules(), take, on_tick)


@dataclass(frozen=True)
class _Job:
    source: str | tuple[Callable[[], str], str]
    need: Need
    products: Products

    def __call__(self) -> dict[str, Any]:
        text = self.source if isinstance(self.source, str) else traced(*self.source, self.products)
        self.need(Compilation(text, products=self.products))
        return self.products.by_key


def _modules() -> list[str]:
    """What the workers will need, as far as this process can tell from what it has needed itself."""
    traced_with = [name for name in sys.modules.copy() if name.startswith(_PACKAGES_OF_A_TRACE)]
    return ["rockwise", __name__, "rockwise.backend.emission", *traced_with]
