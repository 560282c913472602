"""Data that Python yields: a PyDataset, a DataLoader, a generator or any iterable. It needs no TensorFlow."""

import dataclasses
import inspect
import threading
from collections.abc import Iterable, Iterator
from typing import Any, Self

from dsource import DataSource, elements
from dsource.errors import DsourceError
from dsource.explain import explain, quote_line, source_line
from dsource.modes import Mode
from dsource.pipeline.python.batches import Batches, OneShotBatches, PyDatasetBatches, RegeneratedBatches
from dsource.profiling.measure.advice import advise_python
from dsource.profiling.measure.pipeline import Blame, Pipeline
from dsource.profiling.measure.survey import bytes_of
from dsource.profiling.probes.cpu import CpuMeter
from dsource.profiling.probes.python_probe import WAITS_BELOW, hot_lines, lock_share, other_frames, user_line
from dsource.profiling.reader import BackgroundReader
from dsource.profiling.reports.profile import Cause, Choke, Part, StageReport
from dsource.profiling.watchdog import Pulse
from dsource.usercode import library_of


@dataclasses.dataclass
class PythonPipeline(Pipeline):
    # Threads that ran before any data was read, such as a notebook's own, have no part in it.
    bystanders: set[int] = dataclasses.field(default_factory=lambda: {threading.get_ident(), *other_frames()})

    @classmethod
    def of(cls, source: DataSource, mode: Mode, batch_size: int | None, batches: Any) -> Self:
        if elements.is_py_dataset(batches):
            batches = PyDatasetBatches(batches, shuffle=mode is Mode.TRAIN)
        elif isinstance(batches, Iterator):  # `get_inputs` is itself a generator.
            batches = RegeneratedBatches(lambda: source.get_inputs(mode, batch_size), first=batches)
        elif not isinstance(batches, Iterable):
            raise DsourceError(
                f"get_inputs returned {type(batches).__name__}. Return a tf.data.Dataset or an iterable of batches."
            )
        batches = batches if isinstance(batches, Batches) else Batches(batches)
        return cls(source, mode, batch_size, batches, is_one_shot=isinstance(batches, OneShotBatches))

    @property
    def _original(self) -> Any:
        return self.batches.original if isinstance(self.batches, Batches) else self.batches

    def batches_per_epoch(self) -> int | None:
        return getattr(self.batches, "num_batches", None)

    def count_examples(self, observed: int | None) -> int | None:
        if self.is_one_shot:
            return None
        if observed is None and elements.is_a(self._original, "torch", "DataLoader") and self.batches_per_epoch():
            loader = self._original
            return len(loader) * loader.batch_size if loader.drop_last else len(loader.sampler)
        return observed

    def blame(self, seconds: float, pulse: Pulse, *, input_ms: float, is_steady: bool, cores_busy: float) -> Blame:
        original = self._original
        kind = _kind(original)
        workers = max(1, getattr(original, "workers", 0) or getattr(original, "num_workers", 0))
        parts, cause, size = self._watch(seconds, pulse, cores_busy / workers if cores_busy < 0.75 else 1.0)
        file, line = (parts[0].file, parts[0].line) if parts else _definition(original)
        where: dict[str, Any] = {"stage": kind, "function": _name(original), "file": file, "line": line}
        where["source"] = source_line(file, line)
        stage = StageReport(
            id=0, feeds=None, own_ms=input_ms, load_ms=input_ms, parallelism=workers, elements=1, bytes=size, **where
        )
        advice = advise_python(kind, cause, workers, in_processes=getattr(original, "use_multiprocessing", False))
        return Blame((stage,), Choke(cause=cause, stage_id=0, parts=parts, advice=advice, **where))

    def diagnose_stall(self) -> str:
        frames = other_frames()
        line = next(filter(None, (user_line(frames.get(thread)) for thread in self._threads())), None)
        stuck = f"The {_kind(self._original)} is stuck"
        return f"{stuck} at\n{quote_line(*line[:2])}" if line else f"{stuck}."

    def explain(self, error: Exception) -> DsourceError:
        return DsourceError(f"The pipeline failed. {explain(error)}")

    def _watch(self, seconds: float, pulse: Pulse, cpu_share: float) -> tuple[tuple[Part, ...], Cause, int | None]:
        reader = BackgroundReader(self.batches, pulse)
        with reader.running():
            reader.wait(0, batches=1)
            size = bytes_of(reader.latest) if reader.count else None
            meter = CpuMeter()
            parts = hot_lines(lambda: _in_user_code(self._threads()), seconds / 2)
            if cpu_share < WAITS_BELOW:
                return parts, "io", size
            if meter.in_workers() > meter.seconds() / 2:
                return parts, "cpu", size
            share = lock_share(self._threads, seconds / 3)
        return parts, "cpu" if share is not None and share < 0.5 else "gil", size

    def _threads(self) -> list[int]:
        return [*other_frames().keys() - self.bystanders]


def _in_user_code(threads: list[int]) -> list[int]:
    frames = other_frames()
    return [thread for thread in threads if user_line(frames.get(thread))]


def _kind(original: Any) -> str:
    if elements.is_py_dataset(original):
        return "PyDataset"
    if elements.is_a(original, "torch", "DataLoader"):
        return "DataLoader"
    return "generator" if isinstance(original, Iterator) or callable(original) else "iterable"


def _worker(original: Any) -> Any:
    """The object whose code makes the batches."""
    if elements.is_a(original, "torch", "DataLoader"):
        return original.dataset
    return getattr(original, "func", original)


def _name(original: Any) -> str:
    worker = _worker(original)
    return getattr(worker, "__name__", type(worker).__name__)


def _definition(original: Any) -> tuple[str | None, int | None]:
    """Where the user's code starts, for when it runs in other processes and cannot be sampled."""
    worker = _worker(original)
    methods = (getattr(worker, name, None) for name in ("__getitem__", "__iter__"))
    codes = [getattr(worker, "gi_code", None), *(getattr(each, "__code__", None) for each in (worker, *methods))]
    code = next((code for code in codes if inspect.iscode(code) and library_of(code.co_filename) is None), None)
    return (code.co_filename, code.co_firstlineno) if code else (None, None)
