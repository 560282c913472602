"""The profile of one loop whose steps the rehearsal has timed: its verdict, and what holds its batches up."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence

from dsource.explain import source_line
from dsource.machine import usable_cores
from dsource.pipeline.kinds import Holds
from dsource.pipeline.python.stage import PythonStage
from dsource.profiling.consumers.base import StepTaker
from dsource.profiling.consumers.frameworks import TORCH
from dsource.profiling.measure.analysis import Block, Samples
from dsource.profiling.measure.assemble import with_verdict
from dsource.profiling.measure.profiler import Settings
from dsource.profiling.measure.savings import lengths_to_compile, padding_remedy
from dsource.profiling.measure.timing import Timings
from dsource.profiling.measure.waste import LEAST_PAUSE, Saving, Training
from dsource.profiling.probes import Probe
from dsource.profiling.probes.python.advice import Slowness, known_cure, less_work
from dsource.profiling.probes.sampling import WAITS_BELOW, line_parts
from dsource.profiling.rehearsal.fits import Fit
from dsource.profiling.rehearsal.loop_device import LoopDevice
from dsource.profiling.rehearsal.outcome import Outcome
from dsource.profiling.rehearsal.parts import Place
from dsource.profiling.rehearsal.record import Loop, Round, loops_in
from dsource.profiling.reports.profile import Cause, Choke, Machine, StepTimes
from dsource.profiling.results import Profile
from dsource.usercode import Line

_BLOCKS = 6
_SHORTEST = 1e-7
_LEAST_SEEN, _LEAST_SEEN_SECONDS = 0.05, 0.1
_MOST_OF_OWN_WAIT = 2
_IN_A_LOADER = (
    "The step waits while the loop makes each batch. Move that work into a loader that runs ahead of the step, such "
    "as a DataLoader with num_workers, or a Dataset with prefetch."
)


class RehearsedLoop:
    """The `TimedLoop` of a fit. Its rounds count only as far as they are input and step."""

    def __init__(self, outcome: Outcome, fit: Fit) -> None:
        self.has_cold_cache = False
        self.wait_for_ranks = 0.0  # in each fetch
        self._outcome, self._fit = outcome, fit
        self._loop = outcome.steady.steadiest(fit.passes)
        self._rounds = outcome.steady.of(self._loop) or self._loop.rounds
        self._found = outcome.rehearsal.trials.findings(self._loop)
        self._device = self._found.device or LoopDevice()
        self._device.name_after(fit.line)
        self.taker: StepTaker = self._device
        self._costs = outcome.forecaster.costs_of(self._loop, self._rounds)
        self._waiting = statistics.fmean(round.fetch.seconds for round in self._rounds)

    @property
    def training(self) -> Training:
        steps = None if self._loop in self._outcome.forecast.unknown else self._outcome.forecaster.length_of(self._loop)
        epochs = max(1, round(self._outcome.epochs_of(self._fit) or 1))
        return Training(epochs, round(steps) if steps else None, self._fit.line)

    @property
    def makes_batches_itself(self) -> bool:
        """Whether the loop's own statements take longer over a batch than its loader does."""
        return _seconds(self._costs, "input") > 2 * self._waiting

    @property
    def has_unseen_step(self) -> bool:
        """Whether other work takes so much of each round that the samples cannot divide the little that is left."""
        rest = _seconds(self._costs, "input") + _seconds(self._costs, "step")
        return rest < _LEAST_SEEN * sum(self._costs.values()) and rest * len(self._rounds) < _LEAST_SEEN_SECONDS

    def with_input(self, probe: Probe, alone: Timings) -> Timings:
        # An epoch that is cut never fills a cache, so the loop has waited as it would only in its first.
        has_cache = any(stage.traits.holds is Holds.STORE for stage in probe.inputs.root.walk())
        self.has_cold_cache = has_cache and self._loop.is_cut and self.training.epochs > 1
        lanes = self._lanes(alone.samples.input_time() if self.has_cold_cache else None)
        # TensorFlow's distributed iterators, for one, wait until every rank has its batch.
        is_long_wait = self._waiting > _MOST_OF_OWN_WAIT * alone.samples.input_time()
        if self._outcome.rehearsal.plan.has_ranks and is_long_wait and not self.makes_batches_itself:
            self.wait_for_ranks = self._waiting - alone.samples.input_time()
            lanes = self._lanes(alone.samples.input_time())
        length = self.training.steps_per_epoch or alone.samples.batches_per_epoch
        samples = dataclasses.replace(alone.samples, lanes=alone.samples.lanes | lanes, batches_per_epoch=length)
        batches = [tap.kept[0] for tap in self._loop.taps if tap.is_data and tap.kept]
        timings = self._device.timings(samples, batches[-1:])
        timings.pause, timings.compiling = self._pause(samples.input_time()), self._found.compiling
        if timings.copy_seconds and self._device.framework is TORCH:
            # It copies in turn with its steps, where the others copy while the step before is running.
            samples.lanes["host"] = lanes["dummy"]
            samples.lanes["dummy"] = [_less(block, timings.copy_seconds) for block in lanes["dummy"]]
        if self._found.padded and self._found.padding:
            is_traced = self._outcome.rehearsal.facts[self._step_loop.key].is_traced
            remedy = padding_remedy(probe, lengths_to_compile(self._found.padded) if is_traced else [])
            timings.savings = [Saving("padding", min(0.99, self._found.padding / self._step), remedy)]
        return timings

    def profile_without_loader(self, settings: Settings) -> Profile:
        lanes, making = self._lanes(None), max(_SHORTEST, _seconds(self._costs, "input"))
        lanes["input"] = [_block(real.waits, real.waits) for real in lanes["real"]]
        profile = Profile(
            target=settings.name,
            mode="train",
            verdict="input-only",
            stall_fraction=None,
            step_ms=StepTimes(input=making * 1000),
            first_batch_ms=making * 1000,
            stages=(),
            choke=None,
            machine=Machine(cores=usable_cores()),
        )
        profile = with_verdict(profile, self.taker, self._device.timings(Samples(lanes, [making])), settings.devices)
        return self.with_own_choke(dataclasses.replace(profile, scaling=None))

    def with_own_choke(self, profile: Profile) -> Profile:
        """Return the profile with the hottest line that the rehearsal saw making batches as its choke point."""
        making = {place: seconds for place, seconds in self._costs.items() if place.part == "input" and place.line}
        if not making or profile.verdict == "compute-bound":
            return dataclasses.replace(profile, choke=None)
        by_line: dict[Line | None, float] = {}
        for place, seconds in making.items():
            by_line[place.line] = by_line.get(place.line, 0.0) + seconds
        line = max(by_line, key=by_line.__getitem__)
        assert line
        place = max((place for place in making if place.line == line), key=making.__getitem__)
        source = source_line(*line)
        cause: Cause = "cpu" if self._is_computing else "io"
        slow = Slowness(PythonStage(kind="generator", name="loop", dataset=None), cause, source or "", place.name)
        cure = [*known_cure(slow), *less_work(slow)][0]
        choke = Choke(
            stage="loop",
            function=None,
            file=line.file,
            line=line.number,
            cause=cause,
            source=source,
            parts=line_parts(by_line),
            advice=(cure, _IN_A_LOADER),
        )
        times = dataclasses.replace(profile.step_ms, input=max(profile.step_ms.input, sum(making.values()) * 1000))
        return dataclasses.replace(profile, choke=choke, step_ms=times)

    @property
    def _is_computing(self) -> bool:
        """Whether the process was on a core for too long to have been waiting while it made the batches."""
        idle = 1 - min(1.0, self._loop.cores_busy + self._loop.queued_share)
        return idle < (1 - WAITS_BELOW) * _seconds(self._costs, "input") / sum(self._costs.values())

    @property
    def _step_loop(self) -> Loop:
        return next(loop for loop in (self._loop, *self._fit.loops) if loop.steps)

    @property
    def _step(self) -> float:
        return max(_SHORTEST, self._found.compiled_round or self._outcome.step_seconds(self._fit))

    def _lanes(self, longest_wait: float | None) -> dict[str, list[Block]]:
        """Return the real steps, and those with a batch at hand, in a few blocks whose spread gives the interval."""
        count, forecaster = min(_BLOCKS, len(self._rounds)), self._outcome.forecaster
        usual_step = _seconds(self._costs, "step")
        real, dummy = [], []
        for index in range(count):
            rounds = self._rounds[index * len(self._rounds) // count : (index + 1) * len(self._rounds) // count]
            costs = forecaster.costs_of(self._loop, rounds)
            wait = _seconds(costs, "input")
            step = self._step * (_seconds(costs, "step") / usual_step if usual_step else 1.0)
            contention = min(self._found.contention, 0.9 * step)
            if longest_wait is not None:
                wait, step, contention = min(wait, longest_wait), step - contention + self.wait_for_ranks, 0.0
            spread = _relative([_whole_seconds(round) for round in rounds])
            steps, waits = ([seconds * each for each in spread] for seconds in (wait + step, wait))
            real.append(_block(steps, waits, self._loop.cores_busy))
            spread = _relative([_whole_seconds(round) - round.fetch.seconds for round in rounds])
            dummy.append(_block([max(_SHORTEST, step - contention) * each for each in spread], [0.0] * len(rounds)))
        return {"real": real, "dummy": dummy}

    def _pause(self, usual_wait: float) -> float:
        """Return the wait between two epochs. The very first also pays for things that happen once."""
        later = [loop for loop in self._fit.passes[1:] if loop.rounds]
        pauses = [loop.rounds[0].fetch.seconds + loop.ending.fetch.seconds - usual_wait for loop in later]
        pause = statistics.median_low(pauses or [0.0])
        return pause if pause >= LEAST_PAUSE else 0.0


def _seconds(costs: Mapping[Place, float], part: str) -> float:
    return sum(seconds for place, seconds in costs.items() if place.part == part)


def _whole_seconds(round: Round) -> float:
    inner = (each for loop in loops_in(round) if loop.trains for each in loop.rounds)
    return round.own_seconds + sum(map(_whole_seconds, inner))


def _relative(values: Sequence[float]) -> list[float]:
    mean = statistics.fmean(values)
    return [value / mean if mean else 1.0 for value in values]


def _less(block: Block, copy_seconds: float) -> Block:
    """Return the steps without the copy of their batches, during which the device counted as busy."""
    return _block([max(0.1 * step, step - copy_seconds) for step in block.steps], block.waits)


def _block(steps: list[float], waits: list[float], cores: float = 0.0) -> Block:
    seconds = max(_SHORTEST, sum(steps))
    return Block(steps, waits, seconds, seconds * cores, len(steps))
