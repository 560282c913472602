"""Putting the measurements together as a Profile."""

import dataclasses
import math
import statistics

from dsource import elements, nest
from dsource.machine import usable_cores
from dsource.nest import Batch
from dsource.profiling.audit.structural import structural_findings
from dsource.profiling.consumers.base import StepTaker
from dsource.profiling.measure.analysis import Block, Samples, estimate
from dsource.profiling.measure.feed import Survey
from dsource.profiling.measure.timing import Timings
from dsource.profiling.probes.base import Blame, Probe, dense_bytes
from dsource.profiling.reports.profile import Choke, Copy, Machine, Scaling, StepTimes
from dsource.profiling.results import Profile
from dsource.units import format_ms

_SAVED_SAMPLES = 300
_SEND_BYTES = "Send images as uint8 and cast them in the model (keras.layers.Rescaling): a quarter of the bytes."


def input_profile(target: str, mode: str, probe: Probe, first: Survey, samples: Samples, blame: Blame) -> Profile:
    """Return what is known without a step."""
    batch_size = elements.batch_length(elements.to_numpy(first.batches[0]))
    cpu_ms = samples.cpu_per_batch() * 1000
    return Profile(
        target=target,
        mode=mode,
        verdict="input-only",
        stall_fraction=None,
        step_ms=StepTimes(input=samples.input_time() * 1000),
        first_batch_ms=first.first_batch_seconds * 1000,
        filling_ms=blame.filling_ms,
        batch_size=batch_size if probe.is_batched else None,
        stages=blame.stages,
        choke=blame.choke,
        findings=structural_findings(probe.inputs.root, mode),
        machine=Machine(cores=usable_cores(), cores_busy=samples.cores_busy("input"), input_cpu_ms=cpu_ms),
        samples_ms={name: _thinned(blocks) for name, blocks in samples.lanes.items()},
    )


def with_steps(
    profile: Profile, probe: Probe, batch: Batch, consumer: StepTaker, timings: Timings, devices: int
) -> Profile:
    """Return the profile with the step's times, the verdict, and what holds the step up."""
    profile, found = with_verdict(profile, consumer, timings, devices), estimate(timings.samples)
    if timings.copy_seconds:
        added = timings.copy_seconds if found.host is None else max(0.0, found.host - found.dummy)
        size = dense_bytes(batch)
        copy = Copy(ms=added * 1000, bytes=size, gigabytes_per_second=size / timings.copy_seconds / 1e9)
        profile = dataclasses.replace(profile, copy=copy)
    if probe.may_be_filling and profile.verdict == "input-bound":
        profile = dataclasses.replace(profile, verdict="inconclusive")
    if found.is_contradictory:
        probe.notes.append(
            "Steps on real batches were much quicker than on dummy ones, also when timed again. Their time may depend "
            "on the values, so there is no verdict on the input."
        )
    return dataclasses.replace(profile, choke=_choke(profile, probe, consumer, batch))


def with_verdict(profile: Profile, consumer: StepTaker, timings: Timings, devices: int) -> Profile:
    found = estimate(timings.samples)
    dummy_ms, input_ms = found.dummy * 1000, profile.step_ms.input
    host_ms = found.host and found.host * 1000
    steps_per_ms = devices / dummy_ms
    return dataclasses.replace(
        profile,
        consumer=consumer.name,
        verdict=found.verdict,
        stall_fraction=found.stall,
        stall_interval=found.interval,
        max_speedup=max(1.0, found.real / found.dummy),
        step_ms=StepTimes(real=found.real * 1000, dummy=dummy_ms, input=input_ms, host=host_ms),
        waiting_ms=found.waiting * 1000,
        contention_ms=found.contention * 1000,
        step_parts=timings.step_parts,
        machine=dataclasses.replace(
            profile.machine,
            backend=consumer.backend,
            device=consumer.device,
            device_name=timings.device_name,
            device_peak_bytes=consumer.peak_bytes(),
            device_utilization=timings.utilization,
            cores_busy=timings.samples.cores_busy("real"),
        ),
        scaling=Scaling(
            step_ms=dummy_ms,
            devices=devices,
            cores=(profile.machine.input_cpu_ms or 0.0) * steps_per_ms,
            workers=max(1, math.ceil(input_ms * steps_per_ms)),
        ),
        samples_ms={name: _thinned(blocks) for name, blocks in timings.samples.lanes.items()},
    )


def _choke(profile: Profile, probe: Probe, consumer: StepTaker, batch: Batch) -> Choke | None:
    """Return what holds the step up, which need not be the slowest stage."""
    if profile.verdict == "compute-bound":
        return None
    choke, times = profile.choke, profile.step_ms
    waiting, contention = profile.waiting_ms or 0.0, profile.contention_ms or 0.0
    # A pipeline that is slower than the copy and the step together hides the copy, so a faster copy would gain nothing.
    if profile.copy and profile.copy.ms > waiting + contention and times.input <= (times.host or 0.0):
        advice = [consumer.prefetch_advice]
        if any(leaf.dtype == "float32" and leaf.ndim >= 3 for leaf in nest.flatten(elements.to_numpy(batch))):
            advice.insert(0, _SEND_BYTES)
        return Choke(stage="copy to device", function=None, file=None, line=None, cause="io", advice=tuple(advice))
    competes = contention > waiting
    if choke is None or (competes and choke.cause == "gil"):
        return choke
    if competes or times.input < (times.dummy or 0.0) * 0.9:
        return dataclasses.replace(choke, advice=probe.advise_overlap(choke.advice, competes=competes))
    return choke


def timing_notes(times: StepTimes, probe: Probe, samples: Samples) -> list[str]:
    """Return what the times leave out."""
    notes = []
    if probe.may_be_filling:
        notes.append("A cache was still filling, so these are first-epoch times. Raise --duration past one epoch.")
    if samples.unseen_pause:
        pause, batches = samples.unseen_pause
        notes.append(
            f"The pipeline pauses for {format_ms(pause * 1000)} about every {batches} batches, and the timed steps "
            "did not get that far. Raise --duration."
        )
    start_ms, length = statistics.median(samples.epoch_starts) * 1000, samples.batches_per_epoch
    if length and start_ms > (times.real or times.input) * max(2, length * 0.1):
        counted = "is spread over its batches in these times" if samples.starts_count else "is not in these times"
        notes.append(f"An epoch of {length:,} batches waits {format_ms(start_ms)} for its first, which {counted}.")
    return notes


def _thinned(blocks: list[Block]) -> tuple[float, ...]:
    steps = [step for block in blocks for step in block.steps]
    count = min(len(steps), _SAVED_SAMPLES)
    return tuple(round(steps[index * len(steps) // count] * 1000, 4) for index in range(count))
