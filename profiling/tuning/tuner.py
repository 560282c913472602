"""`dsource tune`: the search, then fresh timings of all that it found, as a report."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tqdm.auto import tqdm

from dsource import DataSource, elements
from dsource.adapt import BareSource
from dsource.errors import DsourceError
from dsource.fit_data import FitArrays
from dsource.modes import Mode
from dsource.pipeline.python.batches import AdapterBatches, PyDatasetBatches
from dsource.profiling.measure import profiler
from dsource.profiling.measure.devices import choose_device, on_device
from dsource.profiling.measure.pipeline import Pipeline, open_pipeline
from dsource.profiling.results import Profile, Tuning
from dsource.profiling.tuning.gains import capped, gains
from dsource.profiling.tuning.optimizer import MARGIN, waiting_trainer
from dsource.profiling.tuning.reader import OUT_OF_TIME, OutOfTimeError, Reader
from dsource.profiling.tuning.results import Results
from dsource.profiling.tuning.settings import Settings
from dsource.profiling.tuning.trainer import Trainer, model_trainer
from dsource.profiling.tuning.workers import Workers, workers_results
from dsource.profiling.watchdog import supervised
from dsource.units import format_ms
from dsource.usercode import library_of

# The rest of the time is for measuring the gains afresh.
_SEARCH_SHARE = 0.7
_PROFILE_SECONDS = 3.0
_MODEL_SECONDS = 120.0


@dataclass(frozen=True, kw_only=True)
class Request:
    name: str
    settings: Settings
    mode: Mode
    batch_size: int | None
    step_time: float | None
    duration: float
    timeout: float
    make_model: Callable[[DataSource, Mode, int | None], Any] | None = None
    with_profile: bool = False
    progress: bool = False


def tune(data: Any, request: Request) -> Tuning:
    if request.make_model and request.step_time:
        raise DsourceError("Give a model or a step time, not both: the step time stands in for a model.")
    pipeline = open_pipeline(data, request.mode, request.batch_size, needs_batches=request.make_model is not None)
    bar = tqdm(bar_format="{elapsed} {desc}", leave=False, disable=None if request.progress else True)
    try:
        with bar:
            return _tune(pipeline, request, bar.set_description_str)
    except DsourceError:
        raise
    except Exception as error:
        raise pipeline.explain(error) from error


def _tune(pipeline: Pipeline, request: Request, announce: Callable[[str], object]) -> Tuning:
    reader = Reader(deadline=time.monotonic(), timeout=request.timeout, diagnose=pipeline.diagnose_stall)
    with contextlib.ExitStack() as cleanup:
        session = None
        if elements.is_tf_dataset(pipeline.batches) and not isinstance(pipeline.source, FitArrays):
            from dsource.profiling.tuning.pipeline_results import pipeline_results
            from dsource.profiling.tuning.session import opened

            session = cleanup.enter_context(opened(pipeline.batches, request.settings, reader))

        def spare() -> Any:
            """The data, for reading outside the search."""
            return session.copy(session.original) if session else pipeline.batches

        can_read = session is None or session.can_read
        announce("Building the model")
        model = _model(pipeline, spare, request) if can_read else None
        with _training(model, spare, request) as trainer:
            start = time.monotonic()
            end = start + (1 - MARGIN) * request.duration
            reader.deadline = start + _SEARCH_SHARE * request.duration if session else end
            if session:
                session.run(trainer.consume if trainer else None, announce, offers=True)
                announce("Timing the fixes afresh")
                reader.deadline = end
                results = pipeline_results(session, trainer)
            else:
                results = _python_results(pipeline, request.settings, reader, trainer)
        if can_read and results.before is None:
            raise DsourceError(
                f"The data could not be timed within {format_ms(request.duration * 1000)}, since its batches come too "
                "slowly. Raise --duration, or find the slow stage with `dsource profile`."
            )
        profile = None
        if request.with_profile and not pipeline.is_one_shot and _has_time_to_profile(results, reader):
            announce("Profiling the original")
            profile = _profile(spare(), model, request)
    return _report(request, results, trainer, profile, [*pipeline.notes], time.monotonic() - start)


def _model(pipeline: Pipeline, spare: Callable[[], Any], request: Request) -> Any:
    if (make_model := request.make_model) is None:
        return None

    from dsource.profiling.consumers.keras_model import settings_of_this_thread

    is_bare = type(pipeline.source) is BareSource
    source, mode = (BareSource(spare()), Mode.TRAIN) if is_bare else (pipeline.source, pipeline.mode)
    adopt_settings = settings_of_this_thread()

    def make(_: object) -> Any:
        adopt_settings()
        with on_device(choose_device(None)):
            return make_model(source, mode, pipeline.batch_size)

    return supervised(make, timeout=request.timeout + _MODEL_SECONDS, diagnose=pipeline.diagnose_stall)


@contextlib.contextmanager
def _training(model: Any, spare: Callable[[], Any], request: Request) -> Iterator[Trainer | None]:
    if model is None:
        yield waiting_trainer(request.step_time) if request.step_time else None
        return
    with model_trainer(model, spare(), request.mode, choose_device(None), request.timeout) as trainer:
        yield trainer


def _python_results(pipeline: Pipeline, settings: Settings, reader: Reader, trainer: Trainer | None) -> Results:
    batches = pipeline.batches
    if isinstance(batches, PyDatasetBatches) and settings.parallel_python:
        start = Workers(batches.original, batches.original.workers, reader)
        return workers_results(start, trainer.consume if trainer else None)
    if isinstance(batches, PyDatasetBatches):
        why = "a PyDataset can only be given more workers, which --no-parallel-python forbids."
    elif isinstance(pipeline.source, FitArrays) or isinstance(batches, AdapterBatches):
        why = "the data is arrays in memory, which Keras batches itself."
    else:
        why = "the batches come from Python code, which has no stages. `dsource profile` names its slowest lines."
    try:
        length = pipeline.batches_per_epoch()
        speed = capped(reader.timed(batches, 1.0, length).ms_per_batch(length), trainer.step_ms if trainer else None)
    except OutOfTimeError:
        return Results(notes=(f"There is nothing to rewrite: {why}", OUT_OF_TIME))
    return Results(before=speed, after=speed, notes=(f"There is nothing to rewrite: {why}",))


def _has_time_to_profile(results: Results, reader: Reader) -> bool:
    """A profile may read a hundred batches, and cannot be cut short."""
    if results.before is None:
        return False
    batch_seconds = (results.before.end_to_end_ms or results.before.input_ms) / 1000
    return 3 * _PROFILE_SECONDS + 100 * batch_seconds < reader.seconds_left


def _profile(batches: Any, model: Any, request: Request) -> Profile:
    settings = profiler.Settings(
        name=request.name,
        step_time=request.step_time,
        batch_size=None,
        mode=request.mode,
        duration=_PROFILE_SECONDS,
        timeout=request.timeout,
        device=None,
        devices=1,
        trace=None,
        progress=False,
    )
    profile = profiler.run_profile(lambda mode: batches, None if model is None else lambda _: model, settings)
    return dataclasses.replace(profile, mode=request.mode.value)


def _report(
    request: Request,
    results: Results,
    trainer: Trainer | None,
    profile: Profile | None,
    notes: list[str],
    seconds: float,
) -> Tuning:
    gain, whole = gains(results.before, results.after) if results.before and results.after else (1.0, None)
    files = {edit.file for change in (*results.changes, *results.offers) for edit in change.edits if edit.file}
    if any(library_of(file) == "dsource" for file in files):
        notes.append(
            "These lines belong to a ready-made source. dsource.profiling.optimize(source) applies the changes."
        )
    return Tuning(
        target=request.name,
        mode=request.mode.value,
        epochs=request.settings.epochs,
        consumer=trainer.consumer.name if trainer else None,
        step_ms=trainer.step_ms if trainer else None,
        before_ms=results.before.input_ms if results.before else None,
        after_ms=results.after.input_ms if results.after else None,
        gain=gain,
        end_to_end_gain=whole,
        changes=results.changes,
        offers=results.offers,
        rejected=results.rejected,
        verification=results.verification,
        notes=(*results.notes, *notes),
        search_seconds=seconds,
        profile=profile,
    )
