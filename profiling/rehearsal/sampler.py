"""Sampling the stack of the thread that runs the script.

The clock says how long each round took, and samples say only how that time divides. A sampler gets Python's lock where
the script gives it up, and so would miss short stretches of pure Python. Fine sampling therefore makes the lock change
hands quickly. That slows the script, so quick rounds are sampled finely only half of the time.
"""

import contextlib
import sys
import threading
import time
from collections.abc import Callable

from dsource.interpreter import QUICK_SWITCH, collector_paused, switch_interval
from dsource.profiling.rehearsal.queued_work import QueuedWork
from dsource.profiling.rehearsal.record import Sample
from dsource.profiling.rehearsal.timeline import Timeline

_FINE_INTERVAL, _COARSE_INTERVAL = 0.001, 0.015
# A stretch of this many samples is known well enough to be sampled less often.
_PLENTY = 500


class Sampler:
    def __init__(self, timeline: Timeline, thread: int, queued: QueuedWork, on_sample: Callable[[], None]) -> None:
        self.thread = thread
        self.is_fine = False
        self._timeline, self._queued, self._on_sample = timeline, queued, on_sample
        self._quick_switching = contextlib.ExitStack()
        self._is_stopped = False

    def start(self) -> None:
        threading.Thread(target=self._run, name="dsource-sampler", daemon=True).start()

    def stop(self) -> None:
        self._is_stopped = True
        self.set_fine(False)

    def set_fine(self, is_fine: bool) -> None:
        if is_fine == self.is_fine:
            return
        self.is_fine = is_fine
        if is_fine:
            self._quick_switching.enter_context(switch_interval(QUICK_SWITCH))
        else:
            self._quick_switching.close()

    def _run(self) -> None:
        before = time.perf_counter()
        while not self._is_stopped:
            was_fine = self.is_fine
            thinning = 1 + len(self._timeline.current.samples) // _PLENTY
            time.sleep(thinning * (_FINE_INTERVAL if was_fine else _COARSE_INTERVAL))
            now = time.perf_counter()
            self._take(now - before, is_fine=was_fine and self.is_fine)
            before = now
            self._on_sample()

    def _take(self, seconds: float, *, is_fine: bool) -> None:
        codes, offsets = [], []
        with collector_paused():
            current, frame = self._timeline.current, sys._current_frames().get(self.thread)
            while frame:
                codes.append(frame.f_code)
                offsets.append(frame.f_lasti)
                frame = frame.f_back
        if codes and not self._is_stopped:
            is_busy = self._queued.is_running()
            current.samples.append(Sample(tuple(reversed(codes)), tuple(reversed(offsets)), seconds, is_fine, is_busy))
