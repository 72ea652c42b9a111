"""Checks and times any number of contenders on one problem.

A GPU's speed drifts by a tenth within minutes, so the contenders take turns, in short rounds whose order alternates.
Each turn replays a graph, which keeps the host's time out, over buffers that together are too large for the cache.
"""

from __future__ import annotations

import collections
import functools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from rockwise.base.errors import ArgumentError, DeviceError, UnsupportedError
from rockwise.tuning.accuracy import Comparison, Expected, combined, compare
from rockwise.tuning.gpu import Gpu

DEFAULT_SECONDS = 1.5
_ROUNDS = 12  # After one more that warms up.
_CACHES_TO_FILL = 3
_FEWEST_SETS, _MOST_SETS = 2, 1024
_FEWEST_CALLS_IN_GRAPH = 8  # The gap between two replays is longer than that between two calls.


@dataclass(frozen=True)
class Buffers:
    inputs: tuple[Any, ...]
    outputs: tuple[Any, ...]  # None at all if the contenders allocate their results, and return them.


class Piece(NamedTuple):
    """An index into each array, such that these parts of the outputs depend only on these parts of the inputs."""

    inputs: Sequence[Any]
    outputs: Sequence[Any]


@dataclass(frozen=True)
class Workload:
    make_buffers: Callable[[], Buffers]  # With new random inputs each time.
    expect: Callable[..., Sequence[Expected]]  # From the inputs in float64, to one record for each output.
    pieces: Sequence[Piece] = ()  # For arrays that are too large to check whole.


@dataclass(frozen=True)
class Contender:
    name: str
    run: Callable[..., object]  # Takes the inputs, then the outputs. Raises `UnsupportedError` to stand down.


@dataclass
class Measurement:
    name: str
    status: Literal["ok", "unsupported", "wrong", "failed"] = "ok"
    reason: str = ""
    relative_error: float | None = None
    fits_in_cache: bool = False  # The problem is so small that even the most sets of buffers do.
    samples: list[float] = field(default_factory=list)  # Seconds per call, one for each round.

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """The range of the middle half of the samples, as a share of their median."""
        low, _, high = statistics.quantiles(self.samples)
        return (high - low) / self.seconds


def measure(
    gpu: Gpu, workload: Workload, contenders: Sequence[Contender], seconds: float = DEFAULT_SECONDS
) -> list[Measurement]:
    """One measurement for each contender. Those whose results are right share about `seconds` of timing."""
    sets = [workload.make_buffers()]
    set_bytes = max(sum(array.nbytes for array in sets[0].inputs + sets[0].outputs), 1)
    count = count_of_sets(gpu, set_bytes)
    sets += [workload.make_buffers() for _ in range(count - 1)]
    calls = calls_in_graph(sets)
    whole = Piece([...] * len(sets[0].inputs), [...] * len(sets[0].outputs))
    reference = Reference(gpu, workload.expect, calls[-1].inputs, workload.pieces or [whole])

    measurements, racers = [], []
    for contender in contenders:
        measurement = Measurement(contender.name, fits_in_cache=count * set_bytes <= gpu.cache_bytes)
        measurements.append(measurement)
        if warm_up(gpu, contender, sets, measurement):
            replay, outputs = _capture(gpu, contender, calls, count)
            if _is_right(gpu, replay, outputs, reference, measurement):
                racers.append((measurement, replay))
    if racers:
        race(gpu, racers, len(calls), seconds)
    return measurements


def count_of_sets(gpu: Gpu, set_bytes: int) -> int:
    return min(max(math.ceil(_CACHES_TO_FILL * gpu.cache_bytes / set_bytes), _FEWEST_SETS), _MOST_SETS)


def calls_in_graph(sets: list[Any]) -> list[Any]:
    """The set of buffers for each call."""
    return sets * math.ceil(_FEWEST_CALLS_IN_GRAPH / len(sets))


def as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, tuple | list) else (results,)


class Reference:
    """What should become of one set of inputs. Only one piece is held in float64 at a time."""

    def __init__(
        self, gpu: Gpu, expect: Callable[..., Sequence[Expected]], inputs: Sequence[Any], pieces: Sequence[Piece]
    ) -> None:
        @functools.lru_cache(maxsize=1)
        def expected(number: int) -> Sequence[Expected]:
            return expect(*(gpu.widen(x[index]) for x, index in zip(inputs, pieces[number].inputs, strict=True)))

        self._gpu, self._pieces, self._expected = gpu, pieces, expected

    def compare(self, outputs: Sequence[Any]) -> Comparison:
        return combined(
            [
                compare(self._gpu.widen(output[index]), wanted)
                for number, piece in enumerate(self._pieces)
                for output, index, wanted in zip(outputs, piece.outputs, self._expected(number), strict=True)
            ]
        )


def _capture(
    gpu: Gpu, contender: Contender, calls: Sequence[Buffers], sets: int
) -> tuple[Callable[[], None], tuple[Any, ...]]:
    """A graph of all the calls, and the outputs of the last. Results that the calls allocate belong to the graph."""
    recent = collections.deque[Any](maxlen=sets)  # While they live, new results get other memory, as inputs do.
    replay = gpu.capture(lambda: recent.extend(contender.run(*x.inputs, *x.outputs) for x in calls))
    return replay, calls[-1].outputs or as_tuple(recent[-1])


def warm_up(gpu: Gpu, contender: Contender, sets: Sequence[Buffers], measurement: Measurement) -> bool:
    """Lets the contender compile and load, which it must not do during a capture."""
    try:
        for buffers in sets:
            contender.run(*buffers.inputs, *buffers.outputs)
    except (ArgumentError, UnsupportedError) as error:
        measurement.status, measurement.reason = "unsupported", str(error)
    except Exception as error:  # One broken compile should not cost the rest of a long run.
        measurement.status, measurement.reason = "failed", f"{type(error).__name__}: {error}"
    try:
        gpu.synchronize()
    except RuntimeError as error:  # After a fault, nothing else can run in this process.
        raise DeviceError(f"the contender '{contender.name}' caused a fault on the GPU: {error}") from None
    return measurement.status == "ok"


def _is_right(
    gpu: Gpu, replay: Callable[[], None], outputs: Sequence[Any], reference: Reference, measurement: Measurement
) -> bool:
    """Checks the very graph that will be timed, so a launch that escaped the capture cannot pass as a fast one."""
    for output in outputs:
        gpu.poison(output)
    replay()
    comparison = reference.compare(outputs)
    if comparison.passed:
        measurement.relative_error = comparison.relative_error
    else:
        measurement.status, measurement.reason = "wrong", str(comparison)
    return comparison.passed


def race(gpu: Gpu, racers: Sequence[tuple[Measurement, Callable[[], None]]], calls: int, seconds: float) -> None:
    turn_seconds = seconds / (len(racers) * (1 + _ROUNDS))
    turns = [(x, replay, max(round(turn_seconds / gpu.timed(replay, 1)()), 1)) for x, replay in racers]
    # Nothing waits until every round is enqueued, so the GPU never idles between two turns.
    pending = [
        (measurement, gpu.timed(replay, count), count * calls)
        for index in range(1 + _ROUNDS)
        for measurement, replay, count in (turns[::-1] if index % 2 else turns)
    ]
    for measurement, wait, call_count in pending[len(turns) :]:
        measurement.samples.append(wait() / call_count)
