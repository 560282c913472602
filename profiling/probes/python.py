"""The probe for data that Python yields: a PyDataset, a DataLoader, a generator or any iterable."""

from typing import cast

from dsource.explain import source_line
from dsource.inputs import Inputs
from dsource.machine import usable_cores
from dsource.pipeline.python.loader import PythonLoader
from dsource.profiling.probes.base import Blame, InputTime, Probe, dense_bytes
from dsource.profiling.probes.cpu import CpuMeter
from dsource.profiling.probes.sampling import WAITS_BELOW, computing_cause, hot_lines
from dsource.profiling.reports.profile import Cause, Choke, StageReport
from dsource.reading import BackgroundPass
from dsource.usercode import other_frames, user_line

# Data that keeps this many cores busy is not waiting, however many workers it has.
_BUSY_CORES = 0.75


class PythonProbe(Probe):
    """The data is one stage, so the blame goes to the line on which its threads are seen most."""

    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs)
        self._loader = cast(PythonLoader, inputs.loader)
        self._data = self._loader.original.original  # the user's own object
        self._workers = getattr(self._data, "workers", 0) or getattr(self._data, "num_workers", 0) or 1

    def count_examples(self, observed: int | None) -> int | None:
        if self._loader.is_one_shot:
            return None
        if observed is not None or self.inputs.root.kind != "DataLoader" or not self.batches_per_epoch():
            return observed
        if self._data.drop_last:
            return len(self._data) * self._data.batch_size
        return len(self._data.sampler)

    def blame(self, seconds: float, alone: InputTime) -> Blame:
        with BackgroundPass(self.inputs.batches).running() as reading:
            reading.wait(0, batches=1)
            size = dense_bytes(reading.latest) if reading.count else None
            meter = CpuMeter()
            parts = hot_lines(self._threads_in_user_code, seconds / 2)
            cause = self._cause(alone.cores_busy, meter, seconds / 3)
        root = self.inputs.root
        # Code that runs in other processes cannot be sampled, so its definition stands in.
        place = parts[0] if parts else root.site
        file, line = (place.file, place.line) if place else (None, None)
        stage = StageReport(
            id=0,
            feeds=None,
            stage=root.kind,
            function=root.functions[0].name,
            file=file,
            line=line,
            source=source_line(file, line),
            own_ms=alone.ms,
            load_ms=alone.ms,
            parallelism=self._workers,
            elements=1,
            bytes=size,
        )
        return Blame((stage,), Choke.at(stage, cause, parts, self._advise(cause)))

    def _threads_in_user_code(self) -> list[int]:
        frames = other_frames()
        return [thread for thread in self._loader.threads() if user_line(frames.get(thread))]

    def _cause(self, cores_busy: float, meter: CpuMeter, seconds: float) -> Cause:
        if cores_busy < min(_BUSY_CORES, WAITS_BELOW * self._workers):
            return "io"
        if meter.in_workers() > meter.seconds() / 2:
            return "cpu"
        return computing_cause(self._loader.threads, seconds)

    def _advise(self, cause: Cause) -> tuple[str, ...]:
        kind, workers = self.inputs.root.kind, self._workers
        more = usable_cores()
        if cause == "io":
            more = max(4 * workers, 8)
        ideas = []
        if kind == "DataLoader":
            if more > workers:
                ideas.append(f"Pass num_workers={more} and persistent_workers=True to the DataLoader.")
        elif kind == "PyDataset":
            if more > workers or (cause == "gil" and not self._data.use_multiprocessing):
                processes = " and use_multiprocessing=True" if cause == "gil" else ""
                ideas.append(f"Pass workers={max(more, workers)}{processes} to PyDataset.__init__.")
        else:
            processes = ", use_multiprocessing=True" if cause == "gil" else ""
            ideas.append(
                f"One iterator makes one batch at a time. Make it a keras.utils.PyDataset(workers={more}{processes})."
            )
        if cause == "gil":
            ideas.append("Replace the Python loop on the hottest line with NumPy operations on the whole batch.")
        return (*ideas, "If the work gives the same result every epoch, do it once and save the result.")
