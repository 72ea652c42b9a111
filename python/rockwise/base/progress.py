"""Progress bars, on standard error."""

from __future__ import annotations

import importlib.util
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

PATIENCE_SECONDS = 2.0


def progress_bar(is_wanted: bool = True) -> Progress:
    """It shows only on a terminal or in a notebook that has ipywidgets, and leaves nothing behind."""
    # Most programs never show one, and rich is slow to load.
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    is_shown = is_wanted and (importlib.util.find_spec("ipywidgets") if console.is_jupyter else console.is_interactive)
    options = {"transient": True, "redirect_stdout": False, "redirect_stderr": False, "disable": not is_shown}
    return Progress(*columns, console=console, **options)  # type: ignore[arg-type]


class LateProgress:
    """A bar that appears only once the work has turned out to be long."""

    def __init__(self, title: str, total: int) -> None:
        self._title, self._total, self._done, self._start = title, total, 0, time.monotonic()
        self._bar: Progress | None = None

    def advance(self, count: int = 1) -> None:
        self._done += count
        if self._bar is None and self._done < self._total and time.monotonic() - self._start >= PATIENCE_SECONDS:
            self._bar = progress_bar()
            self._bar.add_task(self._title, total=self._total, completed=self._done)
            self._bar.tasks[0].start_time = self._start
            self._bar.start()
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=self._done)

    def close(self) -> None:
        if self._bar is not None and not self._bar.disable:  # Some versions of rich would print an empty line.
            self._bar.stop()
