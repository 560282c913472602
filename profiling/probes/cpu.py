"""The CPU time that this process has used, and that others have taken from it."""

import contextlib
import time
from pathlib import Path

import psutil


class Crowding:
    """Whether other programs, or a virtual machine's host, have kept the cores busy since it was made."""

    def __init__(self) -> None:
        self._start, self._times, self._own = time.perf_counter(), psutil.cpu_times(), CpuMeter()

    def cores_taken(self) -> float:
        """Return how many cores they used on average, or 0 if that left cores to spare."""
        seconds, cores = time.perf_counter() - self._start, psutil.cpu_count()
        idle = (psutil.cpu_times().idle - self._times.idle) / seconds
        others = cores - idle - self._own.seconds() / seconds
        if idle < 0.25 and others > 0.25 * cores:
            return others
        return 0.0

    def cores_stolen(self) -> float:
        """Return how many cores the host gave to other machines, or 0 if too few to matter. Only Linux tells."""
        seconds = time.perf_counter() - self._start
        stolen = getattr(psutil.cpu_times(), "steal", 0.0) - getattr(self._times, "steal", 0.0)
        # The counter moves in ticks of 10 ms, and one or two of them say nothing.
        if stolen > max(0.05 * psutil.cpu_count() * seconds, 0.05):
            return stolen / seconds
        return 0.0


def queued_seconds() -> float:
    """Return how long this thread has waited for a core, where the system tells."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_bytes().split()[1]) / 1e9
    except (OSError, ValueError, IndexError):
        return 0.0


class CpuMeter:
    """CPU seconds since it was made, of this process and of the worker processes that it had then."""

    def __init__(self) -> None:
        self._workers = dict.fromkeys(psutil.Process().children(recursive=True), 0.0)
        self._in_workers_at_start = self._in_workers()
        self._here_at_start = time.process_time()

    def in_workers(self) -> float:
        return self._in_workers() - self._in_workers_at_start

    def seconds(self) -> float:
        return time.process_time() - self._here_at_start + self.in_workers()

    def _in_workers(self) -> float:
        for worker in self._workers:
            with contextlib.suppress(psutil.Error):
                self._workers[worker] = sum(worker.cpu_times()[:2])
        return sum(self._workers.values())
