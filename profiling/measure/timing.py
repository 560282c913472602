"""The timed part of a profile: the rounds, and what else needs the running pipeline or step."""

import contextlib
import itertools
import math
import statistics
import time
from dataclasses import dataclass, field

from dsource.errors import DsourceError
from dsource.nest import Batch
from dsource.pipeline.lengths import is_endless
from dsource.pipeline.randomness import shuffles
from dsource.profiling.consumers.base import Consumer, WaitingConsumer, misfit
from dsource.profiling.consumers.devices import UTILIZATION_SECONDS, gpu_counters
from dsource.profiling.measure.analysis import Block, Samples, estimate, mean_step
from dsource.profiling.measure.compiling import TRACED_APART, Compiling, has_many_shapes, seconds_per_compile
from dsource.profiling.measure.feed import Feed, RanOutError, Survey
from dsource.profiling.measure.progress import Progress
from dsource.profiling.measure.rounds import Rounds, time_block
from dsource.profiling.measure.savings import step_savings
from dsource.profiling.measure.waste import LEAST_PAUSE, LISTED_FROM, Saving
from dsource.profiling.probes.base import Probe, traced_to
from dsource.profiling.probes.cpu import CpuMeter
from dsource.profiling.reports.profile import StepParts
from dsource.reading import working
from dsource.units import format_ms

ROUNDS = 8
# Undecided runs go on for this much longer.
_EXTENSION = 1.6
# An epoch this short has no steady state apart from its start.
_SHORT_EPOCH = 8
_TRACED_STEPS = 20
_SPLIT_IF_COMPILED_WITHIN = 3.0
# Enough to tell hundreds of possible shapes from dozens.
_SHAPE_SAMPLE = 1000


@dataclass
class Timings:
    samples: Samples
    copy_seconds: float | None = None
    step_parts: StepParts | None = None
    device_name: str | None = None
    utilization: float | None = None
    pause: float = 0.0  # from one epoch's last batch to the next one's first, beyond the usual wait
    compiling: Compiling | None = None
    savings: list[Saving] = field(default_factory=list)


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

    def time_steps(self, consumer: Consumer, seconds: float, progress: Progress) -> Timings:
        feed, notes = self.feed, self.probe.notes
        batches = consumer.feed(feed.batches)
        if batches is not feed.batches:
            feed.close()
        feed.batches, feed.fetch = batches, consumer.fetch
        start = feed.clock()
        try:
            rounds = Rounds(feed, consumer, self.first.batches, consumer.instant_feed(self.probe.instant_batches()))
            rounds.warm_up(seconds / 30)
        except DsourceError:
            raise
        except Exception as error:
            raise misfit(error) from error
        compile_seconds = feed.clock() - start
        progress.know(step=rounds.usual_step)
        timings = self._run_rounds(rounds, seconds, progress)
        with contextlib.suppress(RanOutError):
            if not rounds.is_slow:
                _read_gpu(consumer, rounds, timings)
            if self.trace:
                with traced_to(self.trace):
                    rounds.real_steps(1, max_steps=_TRACED_STEPS)
        progress.start("Looking for other waste")
        if not isinstance(consumer, WaitingConsumer):
            timings.compiling = self._compiling(consumer, rounds, seconds / 8)
        if not self.probe.inputs.loader.is_one_shot:
            with contextlib.suppress(RanOutError):
                timings.pause = self._time_pause(timings.samples, seconds)
        feed.close()
        with working():
            if rounds.copies_batches:
                timings.copy_seconds = _time_copy(consumer, rounds.host_dummies[0])
            if compile_seconds < _SPLIT_IF_COMPILED_WITHIN and not rounds.is_slow:
                step_ms = estimate(timings.samples).dummy * 1000
                try:
                    timings.step_parts = consumer.split_step(rounds.device_dummies[0], step_ms)
                except Exception as error:  # The verdict stands without it.
                    reason = type(error).__name__
                    notes.append(f"The step could not be split into forward, backward and update: {reason}.")
            if not isinstance(consumer, WaitingConsumer):
                timings.savings = step_savings(consumer, self.probe, self.first.batches, seconds / 5)
        return timings

    def _compiling(self, consumer: Consumer, rounds: Rounds, seconds: float) -> Compiling | None:
        """Return the cost and the variety of shapes, if the step compiles again for each of many."""
        feed, extras = self.feed, rounds.first_step_extras
        if feed.shapes is None:
            return None
        is_jit = bool(getattr(getattr(consumer, "model", None), "jit_compile", False))
        deadline = feed.clock() + max(seconds, rounds.usual_step / 2)
        with contextlib.suppress(RanOutError):
            while feed.clock() < deadline and len(feed.shapes) < min(_SHAPE_SAMPLE, self._most_steps(5)):
                batch = feed.next()
                if len(extras) < 2 * TRACED_APART and not (is_jit or rounds.is_slow):
                    with working():
                        rounds.compile_for(batch)
        cost = seconds_per_compile(extras, rounds.usual_step, is_jit=is_jit)
        if cost is None:
            return None
        count = len(set(feed.shapes))
        if count > 2:
            self.probe.notes.append(
                f"The step compiles for {format_ms(cost * 1000)} at each new shape, which is not in its times. "
                f"{len(feed.shapes):,} batches had {count:,} shapes."
            )
        if not has_many_shapes(feed.shapes):
            return None
        return Compiling(cost, tuple(feed.shapes))

    def _time_pause(self, samples: Samples, seconds: float) -> float:
        """Return the pause between epochs, or 0 if it is too short to matter. It may find `batches_per_epoch`."""
        feed, found = self.feed, estimate(samples)
        alone = mean_step(samples.lanes["input"]) or samples.input_time()
        length = samples.batches_per_epoch
        if not length and is_endless(self.probe.inputs.root):
            return 0.0
        if not feed.batches_per_epoch:
            if length and (length - feed.position) * alone < seconds / 10:
                feed.finish_epoch(seconds / 5)
            elif not length and min(feed.restarts) - alone > LEAST_PAUSE:
                # In a longer epoch than this, the pause would not be listed.
                feed.finish_epoch(seconds, min(feed.restarts) / LISTED_FROM / found.dummy)
            length = samples.batches_per_epoch = feed.batches_per_epoch or length
        if not length:
            return 0.0
        least = max(LEAST_PAUSE, LISTED_FROM * length * found.dummy)
        if len(feed.endings) == 1 and feed.endings[0] > least and length * alone < seconds:
            feed.finish_epoch(2 * seconds)  # One slow ending may be a fluke.
        ending = min(feed.endings) if feed.endings else self.probe.time_epoch_end()
        # The very first start also pays for things that happen once, and one more start may be a fluke.
        while ending + min(feed.restarts) - alone > least and len(feed.restarts) < 2 + (min(feed.restarts) < 1):
            feed.close()
            feed.next()
        restart = min(feed.restarts)  # A pause in every epoch shows in the quickest start too.
        if ending + restart - alone >= LEAST_PAUSE and len(feed.restarts) > 3:
            restart = statistics.median_low(feed.restarts[1:])
        pause = ending + restart - alone
        if pause < LEAST_PAUSE or (len(feed.restarts) < 2 and not ending):
            return 0.0
        return pause

    def _run_rounds(self, rounds: Rounds, seconds: float, progress: Progress) -> Timings:
        start, samples = self.feed.clock(), None
        with contextlib.suppress(RanOutError):
            for done in itertools.count(1):
                rounds.run(seconds / ROUNDS, max_steps=self._most_steps(done), patience=seconds / 2)
                samples = self._samples(dict(rounds.lanes), rounds.unseen_pause)
                found = estimate(samples)
                progress.advance()
                progress.know(input=samples.input_time(), step=found.dummy, stall=found.stall)
                if found.is_sure(done):
                    break
                least_rounds, least_seconds = 2, 0.92 * seconds
                if found.verdict == "inconclusive":
                    least_rounds, least_seconds = 3 - rounds.is_slow, _EXTENSION * seconds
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
        samples = Samples(lanes, starts, length, unseen_pause=unseen_pause, reached_end=bool(feed.batches_per_epoch))
        if length and not inputs.loader.is_one_shot:
            # What fills a shuffle buffer is an epoch's own work, done early: the batches at its end come for free.
            is_slow_start = statistics.median(starts) > (mean_step(lanes["input"]) or 0.0) * length
            is_front_loaded = bool(shuffles(inputs.root) and (feed.batches_per_epoch or is_slow_start))
            samples.starts_count = length <= _SHORT_EPOCH or is_front_loaded
        return samples


def _read_gpu(consumer: Consumer, rounds: Rounds, timings: Timings) -> None:
    with gpu_counters(consumer.backend, consumer.device) as counters:
        if counters:
            timings.device_name, utilization = counters
            rounds.real_steps(UTILIZATION_SECONDS)
            readings = []
            for _ in range(4):
                rounds.real_steps(UTILIZATION_SECONDS / 4)
                readings.append(utilization())
            timings.utilization = statistics.fmean(readings)


def _time_copy(consumer: Consumer, batch: Batch) -> float:
    times = []
    for _ in range(9):
        uncopied = consumer.uncopied(batch)
        consumer.synchronize()
        start = time.perf_counter()
        consumer.wait_for(consumer.place(uncopied))
        times.append(time.perf_counter() - start)
    return statistics.median(times)
