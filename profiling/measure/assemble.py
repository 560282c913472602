"""Putting the measurements together as a Profile."""

import dataclasses
import math
import statistics
from typing import Any

from dsource import elements, nest
from dsource.machine import usable_cores
from dsource.profiling.consumers.base import Consumer
from dsource.profiling.measure import analysis
from dsource.profiling.measure.advice import advise_copy, advise_overlap
from dsource.profiling.measure.pipeline import Blame, Pipeline
from dsource.profiling.measure.samples import Block, Samples
from dsource.profiling.measure.survey import Survey, bytes_of
from dsource.profiling.measure.timing import Timings
from dsource.profiling.reports.profile import Choke, Copy, Machine, Scaling, StepTimes
from dsource.profiling.results import Profile
from dsource.units import format_ms

_SAVED_SAMPLES = 300


def assemble(
    target: str,
    mode: str,
    pipeline: Pipeline,
    first: Survey,
    consumer: Consumer | None,
    timings: Timings,
    blame: Blame,
    *,
    epoch_length: int | None,
    devices: int,
) -> Profile:
    samples = timings.samples
    input_ms, cpu_ms = analysis.input_time(samples) * 1000, analysis.cpu_per_batch(samples) * 1000
    profile = Profile(
        target=target,
        mode=mode,
        verdict="input-only",
        stall_fraction=None,
        step_ms=StepTimes(input=input_ms),
        first_batch_ms=first.first_batch_seconds * 1000,
        filling_ms=blame.filling_ms,
        batch_size=elements.batch_length(elements.to_numpy(first.batches[0])) if pipeline.is_batched else None,
        epoch_length=epoch_length,
        stages=blame.stages,
        choke=blame.choke,
        findings=pipeline.findings(),
        machine=Machine(
            cores=usable_cores(),
            cores_busy=analysis.cores_busy(samples.lanes["real" if consumer else "input"]),
            input_cpu_ms=cpu_ms,
        ),
        samples_ms={name: _thinned(blocks) for name, blocks in samples.lanes.items()},
    )
    if consumer:
        profile = _with_steps(profile, pipeline, first, consumer, timings, devices)
    if pipeline.may_be_filling and profile.verdict == "input-bound":
        profile = dataclasses.replace(profile, verdict="inconclusive")
    return dataclasses.replace(profile, notes=(*pipeline.notes, *_notes(profile, pipeline, samples)))


def _with_steps(
    profile: Profile, pipeline: Pipeline, first: Survey, consumer: Consumer, timings: Timings, devices: int
) -> Profile:
    found = analysis.estimate(timings.samples)
    dummy_ms, input_ms = found.dummy * 1000, profile.step_ms.input
    copy = None
    if found.host is not None and timings.copy_seconds:
        size = bytes_of(first.batches[0])
        added = max(0.0, found.host - found.dummy) * 1000
        copy = Copy(ms=added, bytes=size, gigabytes_per_second=size / timings.copy_seconds / 1e9)
    return dataclasses.replace(
        profile,
        consumer=consumer.name,
        verdict=found.verdict,
        stall_fraction=found.stall,
        stall_interval=found.interval,
        max_speedup=max(1.0, found.real / found.dummy),
        step_ms=StepTimes(
            real=found.real * 1000, dummy=dummy_ms, input=input_ms, host=found.host and found.host * 1000
        ),
        waiting_ms=found.waiting * 1000,
        contention_ms=found.contention * 1000,
        copy=copy,
        step_parts=timings.step_parts,
        choke=_choke(profile, found, pipeline, consumer, copy, first.batches[0]),
        machine=dataclasses.replace(
            profile.machine,
            backend=consumer.backend,
            device=consumer.device,
            device_name=timings.device_name,
            device_peak_bytes=consumer.peak_bytes(),
            device_utilization=timings.utilization,
        ),
        scaling=Scaling(
            step_ms=dummy_ms,
            devices=devices,
            cores=(profile.machine.input_cpu_ms or 0.0) * devices / dummy_ms,
            workers=max(1, math.ceil(input_ms * devices / dummy_ms)),
        ),
    )


def _choke(
    profile: Profile, found: analysis.Estimate, pipeline: Pipeline, consumer: Consumer, copy: Copy | None, batch: Any
) -> Choke | None:
    choke = profile.choke
    if found.verdict == "compute-bound":
        return None
    # A pipeline that is slower than the copy and the step together hides the copy, so a faster copy would gain nothing.
    hides_copy = profile.step_ms.input > (found.host or 0.0) * 1000
    if copy and copy.ms / 1000 > found.waiting + found.contention and not hides_copy:
        has_floats = any(leaf.dtype == "float32" and leaf.ndim >= 3 for leaf in nest.flatten(elements.to_numpy(batch)))
        advice = advise_copy(has_floats=has_floats, backend=consumer.backend)
        return Choke(stage="copy to device", function=None, file=None, line=None, cause="io", advice=advice)
    competes = found.contention > found.waiting
    if choke and (competes or profile.step_ms.input < found.dummy * 1000 * 0.9):
        if competes and choke.cause == "gil":
            return choke
        overlap = advise_overlap(competes=competes, is_tf_data=elements.is_tf_dataset(pipeline.batches))
        still_useful = [idea for idea in choke.advice if not (competes and "num_parallel_calls=tf" in idea)]
        return dataclasses.replace(choke, advice=(*overlap, *still_useful[:2]))
    return choke


def _notes(profile: Profile, pipeline: Pipeline, samples: Samples) -> list[str]:
    notes = []
    if pipeline.may_be_filling:
        notes.append("A cache was still filling, so these are first-epoch times. Raise --duration past one epoch.")
    if samples.unseen_pause:
        pause, batches = samples.unseen_pause
        notes.append(
            f"The pipeline pauses for {format_ms(pause * 1000)} about every {batches} batches, and the timed steps "
            "did not get that far. Raise --duration."
        )
    start_ms, length = statistics.median(samples.epoch_starts) * 1000, samples.batches_per_epoch
    batch_ms = profile.step_ms.real or profile.step_ms.input
    if length and start_ms > max(batch_ms * 2, batch_ms * length * 0.1):
        counted = "is spread over its batches in these times" if samples.starts_count else "is not in these times"
        notes.append(f"An epoch of {length:,} batches waits {format_ms(start_ms)} for its first, which {counted}.")
    return notes


def _thinned(blocks: list[Block]) -> tuple[float, ...]:
    steps = [step for block in blocks for step in block.steps]
    count = min(len(steps), _SAVED_SAMPLES)
    return tuple(round(steps[index * len(steps) // count] * 1000, 4) for index in range(count))
