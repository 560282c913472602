"""What profiling needs to know of its data, be it a tf.data.Dataset or Python's own iterable."""

import abc
import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from dsource import DataSource, elements
from dsource.adapt import DEFAULT_BATCH_SIZE, BareSource, Delegate, as_source
from dsource.errors import DsourceError
from dsource.explain import summary
from dsource.modes import Mode
from dsource.pipeline.tfdata.hooks import watch_call_sites
from dsource.profiling.reports.profile import Choke, StageReport
from dsource.profiling.reports.record import Finding
from dsource.profiling.watchdog import Pulse


@dataclass(frozen=True)
class Blame:
    stages: tuple[StageReport, ...]
    choke: Choke | None
    filling_ms: float | None = None


@dataclass
class Pipeline(abc.ABC):
    source: DataSource
    mode: Mode
    batch_size: int | None  # what the source was asked for
    batches: Iterable[Any]  # what is timed
    notes: list[str] = field(default_factory=list)
    is_batched: bool = True
    shuffles: bool = False
    is_one_shot: bool = False
    may_be_filling: bool = False  # until a whole epoch has been read

    @abc.abstractmethod
    def batches_per_epoch(self) -> int | None:
        """If it is known without reading."""

    @abc.abstractmethod
    def count_examples(self, observed: int | None) -> int | None:
        """An epoch's examples. `observed` is how many were read from `batches`, if their end was reached."""

    @abc.abstractmethod
    def blame(self, seconds: float, pulse: Pulse, *, input_ms: float, is_steady: bool, cores_busy: float) -> Blame:
        """Look inside the pipeline, which took `input_ms` a batch with `cores_busy` when it ran alone."""

    @abc.abstractmethod
    def diagnose_stall(self) -> str: ...

    @abc.abstractmethod
    def explain(self, error: Exception) -> DsourceError: ...

    def findings(self) -> tuple[Finding, ...]:
        return ()

    def steady_state(self, seconds: float, pulse: Pulse, cleanup: contextlib.ExitStack) -> None:  # noqa: B027
        """Make `batches` run as they will from the second epoch on."""

    def epoch_length(self, observed: int | None) -> int | None:
        # The default method would build the pipeline again, unbatched, and learn no more than counting does.
        if type(self.source).get_epoch_length not in (DataSource.get_epoch_length, BareSource.get_epoch_length):
            try:
                return self.source.get_epoch_length(self.mode)
            except Exception as error:  # The times stand without it.
                self.notes.append(f"get_epoch_length failed, so the length is counted if it can be. {summary(error)}")
        return self.count_examples(observed)


def open_pipeline(data: Any, mode: Mode, batch_size: int | None, *, needs_batches: bool) -> Pipeline:
    with watch_call_sites():
        source = as_source(data)
        while isinstance(source, Delegate):
            source, mode = source.resolve(mode, batch_size, anew=True)
        if not isinstance(source, BareSource):
            batch_size = batch_size or DEFAULT_BATCH_SIZE
        batches = source.get_inputs(mode, batch_size)
    if elements.is_tf_dataset(batches):
        from dsource.profiling.measure.tf_pipeline import TfPipeline

        return TfPipeline.of(source, mode, batch_size, batches, needs_batches=needs_batches)
    from dsource.profiling.measure.python_pipeline import PythonPipeline

    return PythonPipeline.of(source, mode, batch_size, batches)
