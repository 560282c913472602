"""The timed part of a profile: the rounds, and what else needs the running pipeline or step."""

import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from dsource.errors import DsourceError
from dsource.nest import Element
from dsource.pipeline.randomness import shuffles
from dsource.profiling.consumers.base import Consumer, misfit
from dsource.profiling.consumers.devices import gpu_counters
from dsource.profiling.measure.analysis import Block, Samples, estimate, mean_step
from dsource.profiling.measure.feed import Feed, RanOutError, Survey
from dsource.profiling.measure.rounds import Rounds, time_block
from dsource.profiling.probes.base import Probe, traced_to
from dsource.profiling.probes.cpu import CpuMeter
from dsource.profiling.reports.profile import StepParts
from dsource.reading import working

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


@dataclass
class Timer:
    """Times a feed that has been surveyed. `trace` is a file to which some further steps are traced."""

    probe: Probe
    feed: Feed
    first: Survey
    trace: str | None

    def time_input(self, seconds: float) -> Timings:
        feed, blocks = self.feed, list[Block]()
        with contextlib.suppress(RanOutError):
            start = feed.clock()
            while feed.clock() - start < seconds:
                blocks.append(time_block(feed, seconds / 4, meter=CpuMeter, max_steps=self._most_steps(len(blocks))))
            if self.trace:
                with traced_to(self.trace):
                    time_block(feed, 1, max_steps=_TRACED_STEPS)
        return Timings(self._samples({"input": blocks}))

    def time_steps(self, consumer: Consumer, seconds: float, after_round: Callable[[], object]) -> Timings:
        feed, notes = self.feed, self.probe.notes
        batches = consumer.feed(feed.batches)
        if batches is not feed.batches:
            feed.close()
        feed.batches, feed.fetch, feed.clock = batches, consumer.fetch, consumer.step_clock(feed.clock)
        start = feed.clock()
        try:
            rounds = Rounds(feed, consumer, self.first.batches, consumer.instant_feed(self.probe.instant_batches()))
            rounds.warm_up(seconds / 30)
        except DsourceError:
            raise
        except Exception as error:
            raise misfit(error) from error
        compile_seconds = feed.clock() - start
        timings = self._run_rounds(rounds, seconds, after_round)
        with contextlib.suppress(RanOutError):
            _read_gpu(consumer, rounds, timings)
            if self.trace:
                with traced_to(self.trace):
                    rounds.real_steps(1, max_steps=_TRACED_STEPS)
        if rounds.compilations > 2:
            notes.append(
                f"The step compiled again {rounds.compilations} times for new shapes, which is not in these times. "
                "Pad batches to a few fixed shapes."
            )
        feed.close()
        with working():
            if consumer.has_own_memory:
                timings.copy_seconds = _time_copy(consumer, rounds.host_dummies[0])
            if compile_seconds < _SPLIT_IF_COMPILED_WITHIN:
                step_ms = estimate(timings.samples).dummy * 1000
                try:
                    timings.step_parts = consumer.split_step(rounds.device_dummies[0], step_ms)
                except Exception as error:  # The verdict stands without it.
                    reason = type(error).__name__
                    notes.append(f"The step could not be split into forward, backward and update: {reason}.")
        return timings

    def _run_rounds(self, rounds: Rounds, seconds: float, after_round: Callable[[], object]) -> Timings:
        start, samples = self.feed.clock(), None
        with contextlib.suppress(RanOutError):
            for done in itertools.count(1):
                rounds.run(seconds / ROUNDS, max_steps=self._most_steps(done), patience=seconds / 2)
                after_round()
                samples = self._samples(dict(rounds.lanes), rounds.unseen_pause)
                least_rounds, least_seconds = 2, 0.92 * seconds
                if estimate(samples).verdict == "inconclusive":
                    least_rounds, least_seconds = 3, _EXTENSION * seconds
                if done >= least_rounds and self.feed.clock() - start >= least_seconds:
                    break
        if samples is None:
            raise DsourceError("The generator ran out after a few batches. Give a function that returns a new one.")
        return Timings(samples)

    def _most_steps(self, blocks_done: int) -> float:
        """A generator that cannot start again is spent slowly, so that even a short one lasts a few rounds."""
        if self.probe.inputs.loader.is_one_shot:
            return 2**blocks_done
        return math.inf

    def _samples(self, lanes: dict[str, list[Block]], unseen_pause: tuple[float, int] | None = None) -> Samples:
        feed, inputs = self.feed, self.probe.inputs
        length = feed.batches_per_epoch or self.probe.batches_per_epoch()
        # The very first start also pays for things that happen once.
        starts = feed.epoch_starts[1:] or feed.epoch_starts
        lanes["input"] = lanes.get("input") or [self.first.block]
        samples = Samples(lanes, starts, length, unseen_pause=unseen_pause)
        if length and not inputs.loader.is_one_shot:
            # What fills a shuffle buffer is an epoch's own work, done early: the batches at its end come for free.
            is_slow_start = statistics.median(starts) > (mean_step(lanes["input"]) or 0.0) * length
            is_front_loaded = bool(shuffles(inputs.root) and (feed.batches_per_epoch or is_slow_start))
            samples.starts_count = length <= _SHORT_EPOCH or is_front_loaded
        return samples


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


def _time_copy(consumer: Consumer, batch: Element) -> float:
    times = []
    for _ in range(9):
        uncopied = consumer.uncopied(batch)
        consumer.synchronize()
        start = time.perf_counter()
        consumer.wait_for(consumer.place(uncopied))
        times.append(time.perf_counter() - start)
    return statistics.median(times)
