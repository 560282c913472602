"""The entry points: `tune` reports the fixes and their gains, and `optimize` returns the faster data."""

import contextlib
import logging
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tqdm.auto import tqdm

from dsource.elements import is_tf_dataset
from dsource.errors import DsourceError
from dsource.explain import summary
from dsource.inputs import DEFAULT_BATCH_SIZE, Inputs, open_inputs
from dsource.inputs.arrays import FitArrays
from dsource.modes import Mode
from dsource.nest import Element
from dsource.pipeline.lengths import finite_length
from dsource.pipeline.python.batches import ArrayBatches, Batches, PyDatasetBatches, RegeneratedBatches
from dsource.profiling.consumers import Consumer, WaitingConsumer, model_consumer
from dsource.profiling.measure import profiler
from dsource.profiling.results import Profile, Tuning
from dsource.profiling.tuning import workers
from dsource.profiling.tuning.changes import Results
from dsource.profiling.tuning.reader import Reader
from dsource.profiling.tuning.settings import Settings, budget_in_bytes
from dsource.profiling.tuning.speeds import Speed, Trainer
from dsource.reading import OutOfTimeError, working
from dsource.units import format_ms, to_seconds
from dsource.usercode import library_of

if TYPE_CHECKING:
    import keras

_log = logging.getLogger("dsource")
# The rest of the time allowed is kept for building the result, and for a read that ends late.
_READING_SHARE = 0.96
# The rest is for measuring the gains afresh.
_SEARCH_SHARE = 0.7
_PROFILE_SECONDS = 3.0
_STEP_SECONDS = 0.3


def optimize(
    data: object,
    *,
    epochs: int = 1,
    batch_size: int | None = None,
    mode: Mode | str = "train",
    step_time: float | str | None = None,
    memory_budget: float | str | None = None,
    parallel_python: bool = True,
    reorder: bool = False,
    cache_python: bool = False,
    duration: float | str = 60.0,
    timeout: float | str = 30.0,
) -> Element:
    """Return a faster `tf.data.Dataset` with the same elements in the same order, or the original if nothing wins.

    `data` is a source, a data set, or a function that builds one. Each rewrite is timed, and checked on a sample.
    Random stages stay random, and nothing in the result is cached yet. A Keras PyDataset comes back as a copy with
    more workers, and other Python data as it is.

    A cache is tried if `epochs` is above 1 and it fits `memory_budget` (bytes, or text such as "4GB"; by default a
    quarter of the free memory). With `step_time`, a final prefetch is timed beside a step of that length. Python code
    may be run on several threads, so it must be thread-safe unless `parallel_python` is False. `reorder` allows fixes
    that change the order, and `cache_python` states that the Python code gives the same result in every epoch.

    The search ends within `duration`. It fails if no batch arrives for `timeout`.
    """
    settings = Settings(
        epochs=epochs,
        memory_budget=budget_in_bytes(memory_budget),
        parallel_python=parallel_python,
        reorder=reorder,
        cache_python=cache_python,
    )
    trainer = None if step_time is None else _waiting_trainer(to_seconds(step_time))
    deadline = time.monotonic() + _READING_SHARE * to_seconds(duration)
    opened = open_inputs(data, mode, batch_size, batched=True, timeout=to_seconds(timeout))
    with opened as inputs, inputs.explaining_errors():
        original, reader = inputs.loader.original, Reader(inputs, deadline)
        if not isinstance(original, Batches):
            return _optimize_dataset(reader, settings, trainer)
        if isinstance(original, PyDatasetBatches) and parallel_python:
            best, _ = workers.best_workers(original.original, reader)
            if best.arguments:
                _log.warning(workers.CAVEAT)
                return best.build()
        return original if isinstance(original, RegeneratedBatches) else original.original


def _optimize_dataset(reader: Reader, settings: Settings, trainer: Trainer | None) -> Element:
    from dsource.profiling.tuning.tfdata.search import Search

    search = Search(reader, settings, trainer)
    search.run()
    for win in search.wins:
        _log.info("%s: %.1f times as fast", win.proposal.title, win.gain)
        if win.proposal.caveat and not win.proposal.needs:
            _log.warning(win.proposal.caveat)
    return search.tuned_dataset()


@dataclass(frozen=True, kw_only=True)
class Request:
    name: str
    settings: Settings
    mode: Mode
    batch_size: int | None
    step_time: float | None
    duration: float
    timeout: float
    make_model: Callable[[Inputs], "keras.Model"] | None = None
    with_profile: bool = False
    progress: bool = False


def tune(data: object, request: Request) -> Tuning:
    """Search for fixes, then time all that was found afresh, and return the report."""
    if request.make_model and request.step_time:
        raise DsourceError("Give a model or a step time, not both: the step time stands in for a model.")
    opened = open_inputs(data, request.mode, request.batch_size, batched=True, timeout=request.timeout)
    bar = tqdm(bar_format="{elapsed} {desc}", leave=False, disable=None if request.progress else True)
    with bar, opened as inputs, inputs.explaining_errors():
        return _tune(inputs, request, bar.set_description_str)


def _tune(inputs: Inputs, request: Request, announce: Callable[[str], object]) -> Tuning:
    batched, notes = _batched_for_model(inputs, request)
    announce("Building the model")
    with _training(batched, request) as trainer:
        start = time.monotonic()
        reader = Reader(batched, start + _READING_SHARE * request.duration)
        if is_tf_dataset(inputs.loader.original) and not isinstance(inputs.source, FitArrays):
            results = _tune_dataset(reader, request, trainer, announce)
        else:
            results = _tune_python(reader, request.settings, trainer)
    if results is None:
        raise DsourceError(
            f"The data could not be timed within {format_ms(request.duration * 1000)}, since its batches come too "
            "slowly. Raise --duration, or find the slow stage with `dsource profile`."
        )
    profile = None
    # A profile may read a hundred batches, and cannot be cut short.
    profile_seconds = 3 * _PROFILE_SECONDS + 100 * (results.before.end_to_end_ms or results.before.input_ms) / 1000
    if request.with_profile and not inputs.loader.is_one_shot and profile_seconds < reader.seconds_left:
        announce("Profiling the original")
        profile = _profile(inputs, trainer, request)
    files = {edit.file for change in (*results.changes, *results.offers) for edit in change.edits if edit.file}
    if any(library_of(file) == "dsource" for file in files):
        notes.append(
            "These lines belong to a ready-made source. dsource.profiling.optimize(source) applies the changes."
        )
    gain, whole = results.after.gains_over(results.before)
    return Tuning(
        target=request.name,
        mode=request.mode.value,
        epochs=request.settings.epochs,
        consumer=trainer.consumer.name if trainer else None,
        step_ms=trainer.step_ms if trainer else None,
        before_ms=results.before.input_ms,
        after_ms=results.after.input_ms,
        gain=gain,
        end_to_end_gain=whole,
        changes=results.changes,
        offers=results.offers,
        rejected=results.rejected,
        verification=results.verification,
        notes=(*results.notes, *notes),
        search_seconds=time.monotonic() - start,
        profile=profile,
    )


def _batched_for_model(inputs: Inputs, request: Request) -> tuple[Inputs, list[str]]:
    """Return the data, with a batch added if it has none and a model needs one, and the notes that say so."""
    if not is_tf_dataset(inputs.loader.original) or inputs.is_batched:
        return inputs, []
    if request.make_model is None:
        return inputs, ["The data set is not batched, so these times are for single elements."]
    size = inputs.batch_size or DEFAULT_BATCH_SIZE
    with open_inputs(inputs.root.dataset.batch(size)) as batched:  # The outer block keeps its copies alive.
        return batched, [f"The data set is not batched, so it was profiled with .batch({size}) added."]


def _tune_dataset(
    reader: Reader, request: Request, trainer: Trainer | None, announce: Callable[[str], object]
) -> Results | None:
    from dsource.profiling.tuning.tfdata.results import results_of
    from dsource.profiling.tuning.tfdata.search import Search

    end = reader.deadline
    reader.deadline = time.monotonic() + _SEARCH_SHARE * request.duration
    search = Search(reader, request.settings, trainer, announce)
    search.run(offers=True)
    announce("Timing the fixes afresh")
    reader.deadline = end
    return results_of(search)


def _tune_python(reader: Reader, settings: Settings, trainer: Trainer | None) -> Results | None:
    inputs = reader.inputs
    batches = inputs.batches
    if isinstance(batches, PyDatasetBatches):
        if settings.parallel_python:
            return workers.tune_workers(batches.original, reader, trainer)
        why = "a PyDataset can only be given more workers, which --no-parallel-python forbids."
    elif isinstance(inputs.source, FitArrays) or isinstance(batches, ArrayBatches):
        why = "the data is arrays in memory, which Keras batches itself."
    else:
        why = "the batches come from Python code, which has no stages. `dsource profile` names its slowest lines."
    length = finite_length(inputs.root)
    try:
        speed = Speed.estimated(reader.timed(batches, 1.0, length).ms_per_batch(length), trainer)
    except OutOfTimeError:
        return None
    return Results(before=speed, after=speed, notes=(f"There is nothing to rewrite: {why}",))


def _waiting_trainer(seconds: float) -> Trainer:
    return Trainer(WaitingConsumer(seconds), seconds * 1000)


@contextlib.contextmanager
def _training(inputs: Inputs, request: Request) -> Iterator[Trainer | None]:
    """Yield what takes the steps, if anything does. After the block, a model is as it was."""
    if request.make_model is None:
        yield _waiting_trainer(request.step_time) if request.step_time else None
        return
    consumer = model_consumer(request.make_model, inputs, mode=request.mode)
    with consumer.borrowing():
        (batch,) = inputs.peek()
        yield Trainer(consumer, inputs.run(lambda: _step_ms(consumer, batch)))


def _step_ms(consumer: Consumer, batch: Element) -> float:
    """Return the usual time of a step, after a first one that compiles it."""
    batch = consumer.on_host(batch)
    times: list[float] = []
    with working():
        while len(times) < 3 or sum(times[1:]) < _STEP_SECONDS:
            start = time.perf_counter()
            try:
                consumer.step(batch)
            except Exception as error:
                raise DsourceError(f"The model cannot take a step on this data. {summary(error)}") from error
            consumer.synchronize()
            times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) * 1000


def _profile(inputs: Inputs, trainer: Trainer | None, request: Request) -> Profile:
    model = getattr(trainer and trainer.consumer, "model", None)
    settings = profiler.Settings(name=request.name, step_time=request.step_time, duration=_PROFILE_SECONDS)
    return profiler.run_profile(inputs, None if model is None else lambda _: model, settings)
