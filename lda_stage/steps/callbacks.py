"""The callbacks through which a caller observes a command, and the timer of its steps."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

from lda_stage.executor import ProgressCallback


@dataclass(frozen=True)
class RunCallbacks:
    progress: ProgressCallback = lambda title, total: nullcontext(lambda completed_count: None)
    # Called immediately before publishing. An interruption after it could report a published run as failed.
    before_commit: Callable[[], None] = lambda: None


NO_CALLBACKS = RunCallbacks()


class Stopwatch:
    def __init__(self) -> None:
        self.laps: dict[str, float] = {}  # seconds by step name
        self._lap_start = time.perf_counter()

    def record_lap(self, step_name: str) -> None:
        """Add the time since the previous call to `laps[step_name]`."""
        now = time.perf_counter()
        self.laps[step_name] = round(self.laps.get(step_name, 0) + now - self._lap_start, 3)
        self._lap_start = now
