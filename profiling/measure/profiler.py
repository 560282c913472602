"""`profile`: survey the data, time it against the step, then look inside it."""

import contextlib
import importlib.util
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from tqdm.auto import tqdm

from dsource.errors import DsourceError
from dsource.inputs import checked_batch_size
from dsource.modes import Mode
from dsource.profiling.consumers.base import Consumer
from dsource.profiling.consumers.waiting import WaitingConsumer
from dsource.profiling.measure import analysis
from dsource.profiling.measure.assemble import assemble
from dsource.profiling.measure.devices import choose_device, keep_tensorflow_off_gpus, on_device
from dsource.profiling.measure.feed import Feed
from dsource.profiling.measure.pipeline import Pipeline, open_pipeline
from dsource.profiling.measure.survey import Survey, survey
from dsource.profiling.measure.timing import ROUNDS, time_input, time_steps
from dsource.profiling.probes.cpu import Crowding
from dsource.profiling.results import Profile
from dsource.profiling.watchdog import Pulse, supervised
from dsource.units import to_seconds

T = TypeVar("T")
DEFAULT_DURATION = 7.0
DEFAULT_TIMEOUT = 60.0
# Making a model reads some data, so it too has a timeout, longer by this much.
_MODEL_SECONDS = 120.0
_SHARES = {"cache": 0.2, "survey": 0.08, "steps": 0.72, "input": 0.3, "stages": 0.15}


@dataclass(frozen=True, kw_only=True)
class Settings:
    name: str
    step_time: float | None
    batch_size: int | None
    mode: Mode
    duration: float
    timeout: float
    device: str | None
    devices: int
    trace: str | None
    progress: bool


def profile(
    data: Any,
    model: Any = None,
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
        name=getattr(data, "__name__", type(data).__name__.lstrip("_")),
        step_time=None if step_time is None else to_seconds(step_time),
        batch_size=checked_batch_size(batch_size),
        mode=Mode(mode),
        duration=to_seconds(duration),
        timeout=to_seconds(timeout),
        device=device,
        devices=devices,
        trace=None if trace is None else os.fspath(trace),
        progress=progress,
    )
    keep_tensorflow_off_gpus()
    return run_profile(data, None if model is None else lambda _: model, settings)


def run_profile(data: Any, make_model: Callable[[Pipeline], Any] | None, settings: Settings) -> Profile:
    """`make_model` is called once the data is known to flow, since it may read some."""
    _check(settings, has_model=make_model is not None)
    device = choose_device(settings.device) if make_model or settings.device else None
    pipeline = data
    if not isinstance(data, Pipeline):
        pipeline = open_pipeline(data, settings.mode, settings.batch_size, needs_batches=make_model is not None)
    seconds = {name: share * settings.duration for name, share in _SHARES.items()}
    has_step = bool(make_model or settings.step_time)
    bar = tqdm(
        total=2 + (ROUNDS if has_step else 1),
        bar_format="{desc:<26}{bar:24} {elapsed}",
        leave=False,
        disable=None if settings.progress else True,
    )

    def phase(description: str, work: Callable[[Pulse], T]) -> T:
        bar.set_description_str(description)
        try:
            return supervised(work, timeout=settings.timeout, diagnose=pipeline.diagnose_stall)
        except DsourceError:
            raise
        except Exception as error:
            raise pipeline.explain(error) from error

    def advance() -> None:
        bar.update(bar.n < bar.total - 1)

    with bar, contextlib.ExitStack() as cleanup:
        feed, first = phase("Reading the first batches", lambda pulse: _start(pipeline, seconds, pulse, cleanup))
        advance()
        consumer: Consumer | None = WaitingConsumer(settings.step_time) if settings.step_time else None
        if make_model and device:
            bar.set_description_str("Building the model")
            consumer = _model_consumer(make_model, pipeline, settings, device)

        def time_it(pulse: Pulse) -> Any:
            feed.pulse, crowding = pulse, Crowding()
            try:
                if consumer is None:
                    return time_input(pipeline, feed, first, seconds["input"], settings.trace)
                return time_steps(pipeline, feed, first, consumer, seconds["steps"], settings.trace, advance)
            finally:
                feed.close()
                if taken := crowding.cores_taken():
                    pipeline.notes.append(f"Other programs used {taken:.1f} cores meanwhile, which slows these times.")
                if stolen := crowding.cores_stolen():
                    pipeline.notes.append(
                        f"This virtual machine's host withheld {stolen:.1f} cores meanwhile, so these times and the "
                        "verdict may be off. Run it again."
                    )

        with consumer.borrowing() if consumer else contextlib.nullcontext():
            timings = phase("Timing steps" if consumer else "Timing the input", time_it)
        samples = timings.samples
        blame = phase(
            "Timing the stages",
            lambda pulse: pipeline.blame(
                seconds["stages"],
                pulse,
                input_ms=analysis.input_time(samples) * 1000,
                is_steady=not samples.starts_count,
                cores_busy=analysis.cores_busy(samples.lanes["input"]),
            ),
        )
    length = pipeline.epoch_length(first.examples_per_epoch)
    return assemble(
        settings.name,
        settings.mode.value,
        pipeline,
        first,
        consumer,
        timings,
        blame,
        epoch_length=length,
        devices=settings.devices,
    )


def _check(settings: Settings, *, has_model: bool) -> None:
    if has_model and settings.step_time:
        raise DsourceError("Give a model or a step time, not both: the step time stands in for a model.")
    if settings.devices < 1:
        raise DsourceError(f"devices must be 1 or more, not {settings.devices}.")
    if settings.trace and not importlib.util.find_spec("tensorflow"):
        raise DsourceError("A trace is made by TensorFlow's profiler. Install tensorflow, or leave out --trace.")


def _start(
    pipeline: Pipeline, seconds: dict[str, float], pulse: Pulse, cleanup: contextlib.ExitStack
) -> tuple[Feed, Survey]:
    pipeline.steady_state(seconds["cache"], pulse, cleanup)
    feed = Feed(pipeline.batches, pulse, time.perf_counter)
    if pipeline.may_be_filling:
        survey(feed, sum(seconds.values()))
        pipeline.may_be_filling = feed.batches_per_epoch is None
        feed.close()
    return feed, survey(feed, seconds["survey"], max_batches=2 if pipeline.is_one_shot else math.inf)


def _model_consumer(
    make_model: Callable[[Pipeline], Any], pipeline: Pipeline, settings: Settings, device: str
) -> Consumer:
    from dsource.profiling.consumers.keras_model import consumer_for, settings_of_this_thread

    adopt_settings = settings_of_this_thread()

    def make(_: Pulse) -> Any:
        adopt_settings()
        with on_device(device):
            model = make_model(pipeline)
        return consumer_for(model, settings.mode, device)

    consumer = supervised(make, timeout=settings.timeout + _MODEL_SECONDS, diagnose=pipeline.diagnose_stall)
    if getattr(consumer.model, "steps_per_execution", 1) != 1:
        pipeline.notes.append("Steps were timed one at a time, as with steps_per_execution=1.")
    return consumer
