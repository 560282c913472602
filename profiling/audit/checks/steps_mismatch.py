"""`steps_per_epoch` or `validation_steps` that disagrees with the data."""

import math

from dsource.pipeline.lengths import finite_length
from dsource.profiling.audit.evidence import STEPS_ARGUMENTS, Evidence, ModeData, Training
from dsource.profiling.audit.registry import APPLIED, CannotTell, Fault, Outcomes, Suspicion, check, out_of

_LEAVE_OUT = "Leave {} out, so that Keras reads the data to its end."


@check("steps-mismatch")
def steps_mismatch(evidence: Evidence) -> Outcomes:
    training = evidence.training
    for data in evidence.labelled:
        steps = training.steps(data.mode)
        if steps is None:
            continue
        yield APPLIED
        batches = finite_length(data.root)
        if data.first.complete and data.batched:
            batches = len(data.first.batch_sizes)
        if data.endless:
            yield from _of_endless(data, training, steps)
        elif batches is None:
            yield CannotTell(f"the {data.mode} data is too long to count its batches")
        else:
            yield from _of_finite(data, training, steps, batches)


def _of_finite(data: ModeData, training: Training, steps: int, batches: int) -> Outcomes:
    name = STEPS_ARGUMENTS[data.mode]
    given = f"{name} is {steps:,}, but the {data.mode} data has {batches:,} batches"
    fix, line = _LEAVE_OUT.format(name), training.call
    if steps > batches:
        yield Fault(f"{given}, so it runs dry in every epoch.", fix, mode=data.mode, line=line)
    elif data.mode == "eval":
        if steps < batches:
            message = f"{given}. Each validation starts anew, so {batches - steps:,} of them are never scored."
            yield Suspicion(message, fix, mode="eval", line=line)
    elif steps * training.epochs > batches:
        # Keras goes on where the last epoch stopped. It starts over in time only at an end that it knows of.
        if batches % steps or not data.has_length:
            yield Fault(
                f"{given}. Each epoch goes on where the last one stopped, so epoch {batches // steps + 1} runs dry "
                f"after {batches % steps:,} of its steps.",
                f"{fix} Or make the data endless with `repeat()`.",
                line=line,
            )
    elif steps * training.epochs < batches - training.epochs and not any(data.root.data_stages("repeat")):
        yield Suspicion(f"{given}, and all epochs together read only {steps * training.epochs:,}.", fix, line=line)


def _of_endless(data: ModeData, training: Training, steps: int) -> Outcomes:
    name, length = STEPS_ARGUMENTS[data.mode], data.pass_length
    if length is None and data.seen_all:
        length = len(set(data.identities[0].whole_keys.tolist()))
    if length is None or not data.batched:
        yield CannotTell(f"the length of one pass over the endless {data.mode} data is unknown")
        return
    size = max(data.first.batch_sizes)
    fix = f"Set {name} to the number of examples over the batch size, rounded up: {math.ceil(length / size):,}."
    read = steps * size
    if data.mode == "train":
        read *= training.epochs
    if read + size <= length:  # Rounding down, which leaves less than a batch, is usual.
        message = f"{name} is {steps:,}, in batches of {size:,}, so only {out_of(read, length)} examples are ever read."
        yield Suspicion(message, fix, mode=data.mode, line=training.call)
    elif steps == length and size > 1:
        message = f"{name} is {steps:,}, the number of examples and not of batches, so it makes {size:,} passes."
        yield Suspicion(message, fix, mode=data.mode, line=training.call)
