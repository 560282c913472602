"""The timed part of a profile: the rounds, and what else needs the running pipeline or step."""

import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from dsource import elements
from dsource.errors import DsourceError
from dsource.modes import Mode
from dsource.pipeline.tfdata.trace import record
from dsource.profiling.consumers.base import Consumer, misfit
from dsource.profiling.measure import analysis
from dsource.profiling.measure.devices import gpu_counters
from dsource.profiling.measure.dummies import Dummies
from dsource.profiling.measure.feed import Feed, RanOutError
from dsource.profiling.measure.pipeline import Pipeline
from dsource.profiling.measure.rounds import Rounds, time_block
from dsource.profiling.measure.samples import Block, Samples
from dsource.profiling.measure.survey import Survey
from dsource.profiling.probes.cpu import CpuMeter
from dsource.profiling.reports.profile import StepParts

ROUNDS = 8
# Undecided runs go on for this much longer.
_EXTENSION = 1.6
# An epoch this short has no steady state apart from its start.
_SHORT_EPOCH = 8
_TRACED_STEPS = 20
# NVML averages utilization over up to a second, so it needs a longer run of real steps than a round has.
_UTILIZATION_SECONDS = 1.0
_SPLIT_IF_COMPILED_WITHIN = 3.0


@dataclass
class Timings:
    samples: Samples
    copy_seconds: float | None = None
    step_parts: StepParts | None = None
    device_name: str | None = None
    utilization: float | None = None


def time_input(pipeline: Pipeline, feed: Feed, first: Survey, seconds: float, trace: str | None) -> Timings:
    blocks: list[Block] = []
    with contextlib.suppress(RanOutError):
        start = feed.clock()
        while feed.clock() - start < seconds:
            limit = 2 ** len(blocks) if pipeline.is_one_shot else math.inf
            blocks.append(time_block(feed, seconds / 4, max_steps=limit, meter=CpuMeter))
        if trace:
            _write_trace(trace, lambda: time_block(feed, 1, max_steps=_TRACED_STEPS))
    return Timings(_samples(pipeline, feed, first, {"input": blocks}))


def time_steps(
    pipeline: Pipeline,
    feed: Feed,
    first: Survey,
    consumer: Consumer,
    seconds: float,
    trace: str | None,
    advance: Callable[[], None],
) -> Timings:
    batches = consumer.feed(pipeline.batches)
    if batches is not feed.batches:
        feed.close()
    feed.batches, feed.fetch = batches, consumer.fetch
    start = feed.clock()
    try:
        dummies = Dummies(consumer, first.batches)
        rounds = Rounds(feed, consumer, dummies, _perfect_pipeline(batches))
        rounds.warm_up(seconds / 30)
    except DsourceError:
        raise
    except Exception as error:
        raise misfit(error) from error
    compile_seconds = feed.clock() - start

    def samples() -> Samples:
        return _samples(pipeline, feed, first, dict(rounds.lanes), rounds.unseen_pause)

    start = feed.clock()
    timings = None
    with contextlib.suppress(RanOutError):
        for done in itertools.count(1):
            # A generator that cannot start again is spent slowly, so that even a short one lasts a few rounds.
            rounds.run(seconds / ROUNDS, max_steps=2**done if pipeline.is_one_shot else math.inf, patience=seconds / 2)
            advance()
            timings, elapsed = Timings(samples()), feed.clock() - start
            undecided = analysis.estimate(timings.samples).verdict == "inconclusive"
            if done >= 2 + undecided and elapsed >= seconds * (_EXTENSION if undecided else 0.92):
                break
        assert timings
        _read_gpu(consumer, rounds, timings)
        if trace:
            _write_trace(trace, lambda: rounds.real_steps(1, max_steps=_TRACED_STEPS))
    if timings is None:
        raise DsourceError("The generator ran out after a few batches. Give a function that returns a new one.")
    if rounds.compilations > 2:
        pipeline.notes.append(
            f"The step compiled again {rounds.compilations} times for new shapes, which is not in these times. "
            "Pad batches to a few fixed shapes."
        )
    feed.close()
    with feed.pulse.working():
        if consumer.has_own_memory:
            timings.copy_seconds = _time_copy(consumer, dummies.on_host[0])
        is_tensorflow_training = consumer.backend == "tensorflow" and getattr(consumer, "mode", None) is Mode.TRAIN
        if is_tensorflow_training and compile_seconds < _SPLIT_IF_COMPILED_WITHIN:
            timings.step_parts = _split(consumer, dummies.on_device[0], timings.samples, pipeline.notes)
    return timings


def _samples(
    pipeline: Pipeline, feed: Feed, first: Survey, lanes: dict[str, list[Block]], pause: tuple[float, int] | None = None
) -> Samples:
    length = feed.batches_per_epoch or pipeline.batches_per_epoch()
    # The very first start also pays for things that happen once.
    starts = feed.epoch_starts[1:] or feed.epoch_starts
    if not lanes.get("input"):
        lanes["input"] = [first.block]
    steady = analysis.lane_mean(lanes["input"]) or 0.0
    # What fills a shuffle buffer is an epoch's own work, done early: the batches at its end come for free.
    is_front_loaded = length and (feed.batches_per_epoch or statistics.median(starts) > steady * length)
    counts = bool(length and (length <= _SHORT_EPOCH or (pipeline.shuffles and is_front_loaded)))
    return Samples(lanes, starts, length, counts and not pipeline.is_one_shot, pause)


def _perfect_pipeline(like: Iterable[Any]) -> Iterable[Any]:
    if not elements.is_tf_dataset(like):
        return itertools.repeat(None)
    import tensorflow as tf

    return tf.data.Dataset.from_tensors((0.0, 0.0)).repeat().prefetch(2)


def _write_trace(path: str, work: Callable[[], object]) -> None:
    with record(devices=True) as trace:
        work()
    trace.write_chrome(path)


def _read_gpu(consumer: Consumer, rounds: Rounds, timings: Timings) -> None:
    with gpu_counters(consumer.device or "") as counters:
        if counters:
            timings.device_name, utilization = counters
            rounds.real_steps(_UTILIZATION_SECONDS)
            readings = []
            for _ in range(4):
                rounds.real_steps(_UTILIZATION_SECONDS / 4)
                readings.append(utilization())
            timings.utilization = statistics.fmean(readings)


def _time_copy(consumer: Consumer, batch: Any) -> float:
    times = []
    for _ in range(9):
        uncopied = consumer.uncopied(batch)
        consumer.synchronize()
        start = time.perf_counter()
        consumer.wait_for(consumer.place(uncopied))
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _split(consumer: Any, batch: Any, samples: Samples, notes: list[str]) -> StepParts | None:
    from dsource.profiling.measure.step_split import split_step

    try:
        return split_step(consumer, batch, analysis.estimate(samples).dummy * 1000)
    except Exception as error:  # The verdict stands without it.
        notes.append(f"The step could not be split into forward, backward and update: {type(error).__name__}.")
        return None
