"""Sampling a loader's stacks while it is read flat out."""

import contextlib
import math
import os
import random
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from dsource.interpreter import switch_interval
from dsource.nest import Element
from dsource.pipeline.python.loader import PythonLoader
from dsource.pipeline.python.stacks import Stack
from dsource.profiling.probes.sampling import SAMPLE_EVERY, ready_for_sampling
from dsource.reading import BackgroundPass

# Samples are this far apart, as a share of the time so far, so that a long wait takes little memory.
# That time counts anew from the first batch, or a slow start would leave few samples of what follows.
_THINNING = 0.002


@dataclass
class Recording:
    """Times are by `time.monotonic`."""

    stacks: list[Stack] = field(default_factory=list)
    seconds: float = 0.0  # without the gap
    pauses: list[tuple[float, float]] = field(default_factory=list)  # before an epoch's first batch, or after its last
    gap: tuple[float, float] = (0.0, 0.0)  # in which nothing was sampled
    reader: tuple[int, int] = (0, 0)  # the process and thread that asked for the batches
    scheduled: dict[int, tuple[int, int]] = field(default_factory=dict)  # by thread: time on a core, and queueing

    def crowding(self, threads: Iterable[int]) -> float:
        """Return the time that these threads wanted a core, over the time that they had one."""
        times = [self.scheduled[thread] for thread in set(threads) if thread in self.scheduled]
        return 1 + sum(queued for _, queued in times) / (sum(ran for ran, _ in times) or 1)

    @property
    def paused_seconds(self) -> float:
        """The time of the pauses, outside the gap."""
        gap_start, gap_end = self.gap
        return sum(end - start - max(0.0, min(end, gap_end) - max(start, gap_start)) for start, end in self.pauses)

    def is_paused_at(self, moment: float) -> bool:
        return any(start <= moment <= end for start, end in self.pauses)


class Recorder:
    """Read it with a BackgroundPass, and call `sample` meanwhile. It notes when epochs begin and end."""

    def __init__(self, loader: PythonLoader, batches: Iterable[Element], seconds: float) -> None:
        self._loader, self._batches, self._seconds = loader, batches, seconds
        self._starting_since: float | None = None
        self._recording = Recording()
        self._chooser = random.Random(0)
        self._is_sampling = True

    def __iter__(self) -> Iterator[Element]:
        self._recording.reader = (os.getpid(), threading.get_native_id())
        if self._recording.paused_seconds > self._seconds / 2:
            return  # Another epoch would show little but its start.
        asked = self._starting_since = time.monotonic()
        for batch in self._batches:
            self._end_start()
            yield batch
            asked = time.monotonic()
        self._note_pause(asked)

    def sample(self, reading: BackgroundPass, *, batches: int, settle: float = 0.0) -> Recording:
        """Sample until the first batch, and then for this recorder's seconds and until there are that many batches.

        In between it leaves the pipeline alone for `settle` seconds, in which its buffers fill.
        """
        recording, start, deadline = self._recording, time.monotonic(), math.inf
        usual_interval, thinning_since = sys.getswitchinterval(), start
        with ready_for_sampling():
            while reading.is_running and not self._loader.is_closed:
                self._add(self._loader.stacks())
                now = time.monotonic()
                if reading.count and deadline == math.inf:
                    if settle:
                        with switch_interval(usual_interval):
                            reading.wait(settle)
                        recording.gap = (now, time.monotonic())
                    thinning_since = time.monotonic()
                    deadline = thinning_since + self._seconds
                if now >= deadline and reading.count >= batches:
                    break
                time.sleep(max(SAMPLE_EVERY, _THINNING * (now - thinning_since)))
        self._end_start()
        self._is_sampling = False
        recording.seconds = time.monotonic() - start - (recording.gap[1] - recording.gap[0])
        return recording

    def _end_start(self) -> None:
        since, self._starting_since = self._starting_since, None
        if since is not None:
            self._note_pause(since)

    def _note_pause(self, start: float) -> None:
        if self._is_sampling:
            self._recording.pauses.append((start, time.monotonic()))

    def _add(self, stacks: list[Stack]) -> None:
        self._recording.stacks += stacks
        if not stacks:
            return
        # Only Linux tells. One thread at a time, since each look lets the others take Python's lock.
        thread = self._chooser.choice(stacks).thread
        with contextlib.suppress(OSError, ValueError):
            ran, queued, _ = Path(f"/proc/{thread}/task/{thread}/schedstat").read_bytes().split()
            self._recording.scheduled[thread] = (int(ran), int(queued))
