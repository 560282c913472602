"""`profile`: survey the data, time it against the step, then look inside it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from dsource.errors import DsourceError
from dsource.explain import summary
from dsource.inputs import Inputs, open_inputs
from dsource.inputs.indexed import Indexed
from dsource.modes import Mode
from dsource.pipeline.construction import watch_constructors
from dsource.pipeline.python.batches import Batches
from dsource.profiling.consumers import Consumer, WaitingConsumer, model_consumer
from dsource.profiling.consumers.base import StepTaker
from dsource.profiling.consumers.devices import choose_device
from dsource.profiling.measure.assemble import input_profile, timing_notes, with_steps
from dsource.profiling.measure.feed import Feed, Survey, survey
from dsource.profiling.measure.progress import Progress, showing_progress
from dsource.profiling.measure.storing import with_store_advice
from dsource.profiling.measure.timing import ROUNDS, Timer, Timings
from dsource.profiling.measure.waste import LISTED_FROM, Epoch, Training, input_remedy, waste_at
from dsource.profiling.probes import Probe, probe_for
from dsource.profiling.probes.base import InputTime, Remedy, require_tracer
from dsource.profiling.probes.cpu import Crowding
from dsource.profiling.reports.profile import Choke, Waste
from dsource.profiling.results import Profile
from dsource.reading import DEFAULT_TIMEOUT
from dsource.units import to_seconds

if TYPE_CHECKING:
    import keras

DEFAULT_DURATION = 7.0
# The parts of the duration. The steps are timed, or else the input alone.
_CACHE, _SURVEY, _STEPS, _INPUT, _STAGES = 0.2, 0.08, 0.72, 0.3, 0.15
_FIRST_EPOCH = 1.45  # the longest wait for a cache that has no stand-in


class TimedLoop(Protocol):
    """A script's loop whose steps have been timed already."""

    taker: StepTaker

    def with_input(self, probe: Probe, alone: Timings) -> Timings:
        """Return its times, joined to those of the input alone."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of `profile` that `open_inputs` does not take, with times in seconds."""

    name: str = "data"
    target: tuple[str, ...] = ()  # the words that name the data on a command line, for advice that is a command
    step_time: float | None = None
    duration: float = DEFAULT_DURATION
    device: str | None = None
    devices: int = 1
    trace: str | None = None
    progress: bool = False
    loop: TimedLoop | None = None
    training: Training = dataclasses.field(default_factory=Training)


def profile(
    data: object,
    model: keras.Model | None = None,
    *,
    step_time: float | str | None = None,
    batch_size: int | None = None,
    mode: Mode | str = "train",
    duration: float | str = DEFAULT_DURATION,
    timeout: float | str = DEFAULT_TIMEOUT,
    device: str | None = None,
    devices: int = 1,
    trace: str | os.PathLike[str] | None = None,
    progress: bool = False,
) -> Profile:
    """Measure whether a step waits for `data`, and which stage is to blame.

    `data` is a source, a data set, or a function that builds one; only a source or a function lets stages be traced
    to their lines. The step is that of the compiled Keras `model`, which is left as it was, or a wait of `step_time`.
    With neither, the input is measured alone. Times are seconds, or text such as "12ms".

    `duration` is about how long it measures, and `timeout` how long it waits for any one batch. `devices` is how many
    such steps run at once, for the estimate of the cores and workers that they need. `trace` is a file for Perfetto.
    """
    settings = Settings(
        name=name_of(data),
        step_time=None if step_time is None else to_seconds(step_time),
        duration=to_seconds(duration),
        device=device,
        devices=devices,
        trace=None if trace is None else os.fspath(trace),
        progress=progress,
    )
    with open_inputs(data, mode, batch_size, batched=True, timeout=to_seconds(timeout)) as inputs:
        return run_profile(inputs, None if model is None else lambda _: model, settings)


def name_of(data: object) -> str:
    """Return what a report calls data that was given in Python."""
    if isinstance(data, Indexed):
        return data._called
    if isinstance(data, Batches) and data.called:
        return data.called
    return getattr(data, "__name__", type(data).__name__.lstrip("_"))


def run_profile(
    inputs: Inputs, make_model: Callable[[Inputs], keras.Model] | None, settings: Settings, probe: Probe | None = None
) -> Profile:
    """Profile data that is open. `make_model` is called once the data is known to flow, since it may read some."""
    _check(settings, has_model=make_model is not None)
    probe = probe or probe_for(inputs)
    updates = 2 + (ROUNDS if make_model or settings.step_time else 1)
    training = settings.training
    if training.steps_per_epoch:
        # A cache that fills only in the second half of the training is mostly cold.
        probe.steps_to_warm_up = training.steps_per_epoch * max(1, training.epochs // 2)
    with showing_progress(updates, is_shown=settings.progress) as progress:
        progress.start("Reading the first batches")
        feed = Feed(probe.run(lambda: probe.prepare(_CACHE * settings.duration, needs_batches=bool(make_model))))
        feed.closes_in_background = probe.has_independent_passes
        first = probe.run(lambda: _survey(probe, feed, settings.duration))
        progress.advance()
        progress.know(input=first.block.seconds / first.block.count)
        consumer: Consumer | None = None
        if make_model:
            progress.start("Building the model")
            with watch_constructors():
                consumer = model_consumer(make_model, probe.inputs, mode=inputs.mode, device=settings.device)
            probe.notes += consumer.notes
        elif settings.step_time:
            consumer = WaitingConsumer(settings.step_time)
        timings = _time(Timer(probe, feed, first, settings.trace), consumer, settings.duration, progress)
        progress.start("Timing the stages")
        taker: StepTaker | None = consumer
        if settings.loop:
            taker, timings = settings.loop.taker, settings.loop.with_input(probe, timings)
        report = report_on(inputs, probe, first, timings, taker, settings)
        probe.run(feed.wait_until_closed)
        return with_store_advice(report, probe.inputs, settings.target, settings.training)


def report_on(
    inputs: Inputs, probe: Probe, first: Survey, timings: Timings, consumer: StepTaker | None, settings: Settings
) -> Profile:
    """Time the stages, and return the profile that they and the timed steps make."""
    waste: tuple[Waste, ...] = ()
    samples = timings.samples
    alone = InputTime(
        samples.input_time() * 1000, samples.cores_busy("input"), samples.starts_count, samples.is_input_even()
    )
    blame = probe.run(lambda: probe.blame(_STAGES * settings.duration, alone))
    result = input_profile(settings.name, inputs.mode.value, probe, first, samples, blame)
    if consumer:
        result = with_steps(result, probe, first.batches[0], consumer, timings, settings.devices)
        waste = _waste(probe, timings, result.choke or blame.choke, settings.training)
    length = _epoch_length(inputs, probe, first)
    notes = (*probe.notes, *timing_notes(result.step_ms, probe, samples))
    return dataclasses.replace(result, waste=waste, epoch_length=length, notes=notes)


def _check(settings: Settings, *, has_model: bool) -> None:
    if has_model and settings.step_time:
        raise DsourceError("Give a model or a step time, not both: the step time stands in for a model.")
    if settings.devices < 1:
        raise DsourceError(f"devices must be 1 or more, not {settings.devices}.")
    if settings.trace:
        require_tracer()
    if has_model or settings.device:
        choose_device(settings.device)


def _survey(probe: Probe, feed: Feed, duration: float) -> Survey:
    if probe.may_be_filling:
        survey(feed, _FIRST_EPOCH * duration)
        probe.may_be_filling = feed.batches_per_epoch is None
        feed.close()
    if probe.inputs.loader.is_one_shot:
        return survey(feed, _SURVEY * duration, max_batches=2)
    return survey(feed, _SURVEY * duration, length=probe.batches_per_epoch())


def _time(timer: Timer, consumer: Consumer | None, duration: float, progress: Progress) -> Timings:
    probe, crowding = timer.probe, Crowding()

    def read() -> Timings:
        with contextlib.closing(timer.feed):  # Under the reader, since closing a stuck pipeline blocks too.
            if consumer is None:
                return timer.time_input(_INPUT * duration)
            return timer.time_steps(consumer, _STEPS * duration, progress)

    progress.start("Timing steps" if consumer else "Timing the input")
    with consumer.borrowing() if consumer else contextlib.nullcontext():
        timings = probe.run(read)
        taken, stolen = crowding.cores_taken(), crowding.cores_stolen()
    if taken:
        probe.notes.append(f"Other programs used {taken:.1f} cores meanwhile, which slows these times.")
    if stolen:
        probe.notes.append(
            f"This virtual machine's host withheld {stolen:.1f} cores meanwhile, so these times and the verdict may "
            "be off. Run it again."
        )
    return timings


def _waste(probe: Probe, timings: Timings, choke: Choke | None, training: Training) -> tuple[Waste, ...]:
    """Return the large shares of an epoch, largest first, each with its line and its fix."""
    samples, compiling = timings.samples, timings.compiling
    remedies = {"input": input_remedy(choke)} | {saving.kind: saving.remedy for saving in timings.savings}
    epoch = Epoch(samples, samples.batches_per_epoch, timings.pause, compiling=compiling, training=training)
    if epoch.shares()["epoch-start"] >= LISTED_FROM:
        pause = probe.run(lambda: probe.blame_epoch_start(timings.pause))
        if pause:
            remedies["epoch-start"] = pause
            epoch = dataclasses.replace(epoch, is_early_work=pause.is_early_work)
    if compiling:
        lengths = compiling.lengths()
        remedies["recompile"] = probe.blame_shapes(lengths or [1])
        if not lengths:
            remedies["recompile"] = Remedy(remedies["recompile"].line, "Give every batch the same number of rows.")
        steps, shapes = epoch.total_steps, compiling.expected_shapes(epoch.total_steps)
        known = "The training's" if training.line else "The first epoch's"
        if not (training.steps_per_epoch or epoch.batches):
            known = "An assumed"
        probe.notes.append(f"{known} {steps:,} steps will compile about {shapes:,.0f} times.")
    wastes = []
    for kind, share in epoch.shares(timings.savings).items():
        # While a cache fills, the input's times are not those of later epochs.
        if share < LISTED_FROM or kind not in remedies or (probe.may_be_filling and kind in ("input", "epoch-start")):
            continue
        fallback = training.line
        if kind not in ("preprocessing", "slow-mode"):
            fallback = probe.inputs.defined_at or fallback
        wastes.append(waste_at(kind, share, remedies[kind], fallback))
    return tuple(sorted(wastes, key=lambda waste: -waste.share))


def _epoch_length(inputs: Inputs, probe: Probe, first: Survey) -> int | None:
    try:
        declared = inputs.declared_length()
        if declared is not None:
            return declared
    except Exception as error:  # The times stand without it.
        probe.notes.append(f"get_epoch_length failed, so the length is counted if it can be. {summary(error)}")
    return probe.count_examples(first.examples_per_epoch)
