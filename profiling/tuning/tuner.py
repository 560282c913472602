"""The entry points: `tune` reports the fixes, their gains and their patch, and `optimize` returns the faster data."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from tqdm.auto import tqdm

from dsource.elements import is_tf_dataset
from dsource.errors import DsourceError
from dsource.inputs import Inputs, open_inputs
from dsource.inputs.opening import frontend_for
from dsource.modes import Mode
from dsource.nest import Element
from dsource.pipeline.construction import real_name
from dsource.pipeline.lengths import finite_length
from dsource.pipeline.python.batches import ArrayBatches, Batches, RegeneratedBatches
from dsource.pipeline.randomness import splits_cached_python
from dsource.pipeline.sites import CallSite
from dsource.profiling.measure import profiler
from dsource.profiling.results import Profile, Tuning
from dsource.profiling.tuning import proof
from dsource.profiling.tuning.changes import Results
from dsource.profiling.tuning.conclusions import with_patch, with_profile
from dsource.profiling.tuning.loaders.search import KNOBS, LoaderSearch, knobs_for
from dsource.profiling.tuning.patcher import Patcher, Script
from dsource.profiling.tuning.reader import Reader
from dsource.profiling.tuning.request import Request, batched_for_model, training, waiting_trainer
from dsource.profiling.tuning.results import results_of
from dsource.profiling.tuning.safety import generators
from dsource.profiling.tuning.safety.reach import Reach
from dsource.profiling.tuning.safety.surroundings import Surroundings
from dsource.profiling.tuning.safety.watch import Watch, users_frames
from dsource.profiling.tuning.search import Search
from dsource.profiling.tuning.settings import Settings, budget_in_bytes
from dsource.profiling.tuning.source.draft import Sources
from dsource.profiling.tuning.source.patch import Patch
from dsource.profiling.tuning.source.uses import Project
from dsource.profiling.tuning.speeds import Speed, Trainer
from dsource.reading import OutOfTimeError
from dsource.units import format_ms, to_seconds
from dsource.usercode import Line, is_users_file

_log = logging.getLogger("dsource")
# The rest of the time allowed is kept for building the result, and for a read that ends late.
_READING_SHARE = 0.96
# The parts of the duration for the search, and for timing its wins afresh. The rest is for the profile and the proof.
_SEARCH_SHARE, _FRESH_SHARE = 0.55, 0.1
_LONGEST_FRESH = 12.0
_PROFILE_SECONDS = 3.0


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
    Random stages stay random, and nothing in the result is cached yet. A PyDataset, a PyTorch DataLoader or
    Grain data comes back as a copy with better settings, and other Python data as it is.

    A cache is tried if `epochs` is above 1 and it fits `memory_budget` (bytes, or text such as "4GB"; by default a
    quarter of the free memory). With `step_time`, a final prefetch is timed beside a step of that length. Python code
    is run on more threads or processes only where that is shown to be safe, and never if `parallel_python` is False.
    `reorder` allows fixes that change the order, or the draws of a seeded run. `cache_python` states that the Python
    code gives the same result in every epoch.

    The search ends within `duration`. It fails if no batch arrives for `timeout`.
    """
    settings = Settings(
        epochs=epochs,
        memory_budget=budget_in_bytes(memory_budget),
        parallel_python=parallel_python,
        reorder=reorder,
        cache_python=cache_python,
    )
    trainer = None if step_time is None else waiting_trainer(to_seconds(step_time))
    deadline = time.monotonic() + _READING_SHARE * to_seconds(duration)
    opened = open_inputs(data, mode, batch_size, batched=True, timeout=to_seconds(timeout))
    with opened as inputs, inputs.explaining_errors():
        original = inputs.loader.original
        as_given = original.original if isinstance(original, Batches) else original
        reach = Reach(roots_of(as_given))
        for held in reach.iterators():
            _log.warning("The data was not tuned, since reading it would use up elements of `%s`.", held.path)
            return original if isinstance(original, RegeneratedBatches) else as_given
        if is_tf_dataset(original) and splits_cached_python(inputs.root):
            _log.warning("The data was not tuned, since a new cache could change its split. Tune it before the split.")
            return original
        with _left_as_it_is(reach):
            return _optimized(Reader(inputs, deadline), settings, trainer)


@contextlib.contextmanager
def _left_as_it_is(reach: Reach) -> Iterator[None]:
    """Undo what reading does to the user's objects and generators, since training is yet to come."""
    sources = [*generators.global_generators().values(), *reach.own_generators()]
    states = [generators.state_of(source) for source in sources]
    try:
        yield
    finally:
        reach.restore()
        for source, state in zip(sources, states, strict=True):
            generators.set_state(source, state)


def _optimized(reader: Reader, settings: Settings, trainer: Trainer | None) -> Element:
    original, frames = reader.inputs.loader.original, users_frames()
    files = [real_name(frame.f_code.co_filename) for frame in frames]
    line = Line(files[0], frames[0].f_lineno) if frames else None
    surroundings = Surroundings(Project(Sources({}), files), Watch(), line, frames)
    if not isinstance(original, Batches):
        from dsource.profiling.tuning.tfdata.search import DatasetSearch

        search = DatasetSearch(reader, settings, trainer, surroundings)
        _run_and_log(search)
        return search.tuned_dataset()
    knobs = knobs_for(reader, settings, surroundings)
    if knobs and settings.parallel_python:
        loader_search = LoaderSearch(knobs, trainer)
        _run_and_log(loader_search)
        if loader_search.wins:
            return knobs.build(loader_search.plan)
    return original if isinstance(original, RegeneratedBatches) else original.original


def _run_and_log(search: Search[Any, Any]) -> None:
    search.run()
    for win in search.wins:
        _log.info("%s: %.1f times as fast", win.fix.title, win.gain)
        if win.fix.caveat and not win.fix.needs:
            _log.warning(win.fix.caveat)
    for reason in search.hazards_met():
        _log.info("A fix was left out. %s", reason)


def see_loader(watch: Watch, data: object) -> None:
    """Show the watch what a script is about to read, if that is a loader which can be tuned."""
    if is_tf_dataset(data) or frontend_for(data) in KNOBS:
        with contextlib.suppress(
            Exception
        ):  # It would end the script. The search meets the same error, and reports it.
            watch.see_loader(roots_of(data))


def roots_of(data: object) -> tuple[object, ...]:
    """Return the Python code that makes a loader's examples, if its kind can be tuned."""
    if is_tf_dataset(data):
        from dsource.pipeline.tfdata.stage import read_pipeline
        from dsource.profiling.tuning.tfdata import callbacks

        return callbacks.roots_of(read_pipeline(data).walk())
    knobs = KNOBS.get(frontend_for(data))
    return knobs.roots_of(data) if knobs else ()


def tune(data: object, request: Request, script: Script | None = None) -> tuple[Tuning, Patch | None]:
    """Search for fixes and time them afresh. Return the report and, with the `script`, the patch if it was proved."""
    if request.make_model and request.step_time:
        raise DsourceError("Give a model or a step time, not both: the step time stands in for a model.")
    opened = open_inputs(data, request.mode, request.batch_size, batched=True, timeout=request.timeout)
    bar = tqdm(bar_format="{elapsed} {desc}", leave=False, disable=None if request.progress else True)
    with bar, opened as inputs, inputs.explaining_errors():
        if not any(_is_at_hand(stage.site) for stage in inputs.root.walk()):
            script = None
        for mode in {Mode.TRAIN, Mode.EVAL} - {request.mode} if script else ():
            _open_mode(data, mode, request)  # Its lines may be those that are edited.
        return _tune(inputs, request, script, bar.set_description_str)


def _is_at_hand(site: CallSite | None) -> bool:
    """Return whether the call gives the user's code a loader. One that makes a ready-made source does not."""
    return site is not None and is_users_file(site.file) and (site.library != "dsource" or site.end is not None)


def _open_mode(data: object, mode: Mode, request: Request) -> Inputs | None:
    """Return the mode with its loader built, unless the data lacks it. The outer block keeps its copies alive."""
    try:
        with open_inputs(data, mode, request.batch_size, batched=True) as inputs:
            return inputs if inputs.loader else None
    except Exception:  # A function may refuse a mode in any way.
        return None


def _tune(
    inputs: Inputs, request: Request, script: Script | None, announce: Callable[[str], object]
) -> tuple[Tuning, Patch | None]:
    batched, notes = batched_for_model(inputs, request)
    if batched is not inputs:
        script = None
    announce("Building the model")
    with training(batched, request) as trainer:
        start = time.monotonic()
        reader = Reader(batched, start + _READING_SHARE * request.duration)
        patcher = Patcher(script, request.training_line) if script else None
        results = _search(reader, request, trainer, patcher, announce)
    if results is None:
        raise DsourceError(
            f"The data could not be timed within {format_ms(request.duration * 1000)}, since its batches come too "
            "slowly. Raise --duration, or find the slow stage with `dsource profile`."
        )
    gain, whole = results.after.gains_over(results.before)
    tuning = Tuning(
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
        search_seconds=0.0,
    )
    profile = None
    # A profile may read a hundred batches, and cannot be cut short.
    profile_seconds = 3 * _PROFILE_SECONDS + 50 * (results.before.end_to_end_ms or results.before.input_ms) / 1000
    if not inputs.loader.is_one_shot and profile_seconds < reader.seconds_left:
        announce("Profiling the original")
        profile = _profile(inputs, trainer, request)
    patch = None
    if results.changes and patcher:
        announce("Running the patch in a fresh process")
        tuning, patch = with_patch(tuning, results, patcher, request, trainer)
    elif results.changes:
        reason = "These stages are not built by calls in your own code. dsource.profiling.optimize applies the changes."
        if batched is not inputs:
            reason = "The changes were found with a batch added. Batch the data set, and run tune again."
        tuning = dataclasses.replace(tuning, why_no_diff=reason)
    if profile:
        tuning = with_profile(tuning, profile)
    return dataclasses.replace(tuning, search_seconds=time.monotonic() - start), patch


def _search(
    reader: Reader,
    request: Request,
    trainer: Trainer | None,
    patcher: Patcher | None,
    announce: Callable[[str], object],
) -> Results | None:
    inputs, settings = reader.inputs, request.settings
    end, fresh_seconds = reader.deadline, min(_LONGEST_FRESH, _FRESH_SHARE * request.duration)
    surroundings = patcher.surroundings if patcher else None
    knobs = knobs_for(reader, settings, surroundings, patcher.made if patcher else ())
    if not (_is_own_dataset(inputs) or (knobs and settings.parallel_python)):
        return _without_rewrites(reader, trainer, has_workers=knobs is not None)
    if knobs:
        # Its reads are not cut short, since their workers would be left half started.
        loader_search = LoaderSearch(knobs, trainer, patcher, announce)
        loader_search.run(_SEARCH_SHARE * request.duration, offers=True)
        announce("Timing the fixes afresh")
        return results_of(loader_search, fresh_seconds)
    from dsource.profiling.tuning.tfdata.augmentation import with_move
    from dsource.profiling.tuning.tfdata.search import DatasetSearch

    reader.deadline = time.monotonic() + _SEARCH_SHARE * request.duration
    search = DatasetSearch(reader, settings, trainer, surroundings, patcher, announce)
    search.run(offers=True)
    announce("Timing the fixes afresh")
    reader.deadline = end
    searched = search.latest.get(search.original)
    results = results_of(search, fresh_seconds, searched.ms if searched else None)
    return results and with_move(results, search, fresh_seconds / 2)


def _is_own_dataset(inputs: Inputs) -> bool:
    return is_tf_dataset(inputs.loader.original) and not inputs.is_batched_by_fit


def _without_rewrites(reader: Reader, trainer: Trainer | None, *, has_workers: bool) -> Results | None:
    inputs = reader.inputs
    batches = inputs.batches
    if has_workers:
        why = "this loader can only be given more threads or processes, which --no-parallel-python forbids."
    elif inputs.is_batched_by_fit or isinstance(batches, ArrayBatches):
        why = "the data is arrays in memory, which Keras batches itself."
    else:
        why = "the batches come straight from Python code, with no loader whose workers or buffers could be set."
    length = finite_length(inputs.root)
    try:
        speed = Speed.estimated(reader.timed(batches, 1.0, length).ms_per_batch(length), trainer)
    except OutOfTimeError:
        return None
    return Results(before=speed, after=speed, notes=(f"There is nothing to rewrite: {why}",))


def _profile(inputs: Inputs, trainer: Trainer | None, request: Request) -> Profile:
    model = getattr(trainer and trainer.consumer, "model", None)
    settings = profiler.Settings(
        name=request.name, step_time=request.step_time, duration=_PROFILE_SECONDS, training=request.training
    )
    return profiler.run_profile(inputs, None if model is None else lambda _: model, settings)


def answer_for_proof(data: object, request: Request, connection: Connection, reseed: Callable[[], None]) -> None:
    """Serve the process that proves a patch. `reseed` is called once the pipelines are built, before each sample."""
    with contextlib.ExitStack() as stack:
        inputs = stack.enter_context(
            open_inputs(data, request.mode, request.batch_size, batched=True, timeout=request.timeout)
        )
        stack.enter_context(inputs.explaining_errors())
        modes = {mode: _open_mode(data, mode, request) for mode in (Mode.TRAIN, Mode.EVAL) if mode is not request.mode}
        modes[request.mode] = inputs

        def subject_of(mode: Mode) -> proof.Subject | None:
            opened = modes[mode]
            if opened is None:
                return None
            if not _is_own_dataset(opened):
                return knobs_for(Reader(opened), request.settings)
            from dsource.profiling.tuning.tfdata.subject import DatasetSubject

            return DatasetSubject(Reader(opened), request.settings)

        proof.serve(connection, subject_of, lambda: stack.enter_context(training(inputs, request)), reseed)
