"""NaN or infinity, with the example and the first stage that has it."""

import numpy as np

from dsource.pipeline.lengths import examples_per_pass
from dsource.pipeline.randomness import shuffles
from dsource.pipeline.stage import Stage
from dsource.profiling.audit.epoch import Column, Epoch
from dsource.profiling.audit.evidence import Evidence, ModeData
from dsource.profiling.audit.pipeline import Pipeline, named
from dsource.profiling.audit.registry import APPLIED, CannotTell, Fault, Outcomes, check, out_of


@check("non-finite")
def non_finite(evidence: Evidence) -> Outcomes:
    is_reported = False
    for data in evidence.modes.values():
        if data.unread:
            yield CannotTell(data.unread)
        if data.mode == "infer" and is_reported:  # It usually reads another mode's examples again.
            continue
        for epoch in data.epochs:
            if any(column.dtype.kind in "fcV" for column in epoch.columns.values()):
                yield APPLIED
            if column := _bad_column(epoch):
                is_reported = True
                yield _fault(data, epoch, column)
                break


def _fault(data: ModeData, epoch: Epoch, column: Column) -> Fault:
    bad = column.non_finite()
    extremes = np.array([column["low"][bad[0]], column["high"][bad[0]]])
    value = str(extremes[~np.isfinite(extremes)][0]).replace("nan", "NaN")
    message = f"{column.name} is not finite in {out_of(len(bad), epoch.count)} {data.mode} examples, first as {value}"
    stage, index = _origin(data.pipeline, data.root)
    if index is None:
        message += f" in example {bad[0]:,} of the epoch."
    else:
        message += f". The first stage that has it is {named(stage)}, at {_example(data, stage, index)}."
    fix = "Repair, fill in or drop those examples where the data is loaded."
    if stage.kind == "map":
        fix = "Guard the operation: add a small constant inside log, sqrt or a divisor, or use tf.math.divide_no_nan."
    return Fault(message, fix, stage, data.mode)


def _origin(pipeline: Pipeline, stage: Stage, index: int | None = None) -> tuple[Stage, int | None]:
    """Return the first stage with bad values, and the example. Only stages with a function can change values."""
    for feeder in stage.data_inputs:
        while len(feeder.inputs) == 1 and not feeder.function:
            feeder = feeder.inputs[0]
        earlier_index = _bad_example(pipeline.read_at(feeder))
        if earlier_index is not None:
            return _origin(pipeline, feeder, earlier_index)
    # A rare draw may not come again, and then the last stage that computes anything is the best guess.
    computing = [earlier for earlier in stage.trunk() if earlier.function]
    if computing and not stage.function:
        return computing[-1], None
    if index is None:
        index = _bad_example(pipeline.read_at(stage))
    return stage, index


def _bad_column(epoch: Epoch) -> Column | None:
    return next((column for column in epoch.columns.values() if column.non_finite().size), None)


def _bad_example(epoch: Epoch | None) -> int | None:
    if epoch and (column := _bad_column(epoch)):
        return int(column.non_finite()[0])
    return None


def _example(data: ModeData, stage: Stage, index: int) -> str:
    """Return the example's place before any shuffle, and its name if the source has one."""
    if shuffles(stage):
        unshuffled = _bad_example(data.pipeline.read_at(stage, unshuffled=True))
        if unshuffled is None:
            return f"example {index:,} of a shuffled epoch"
        index = unshuffled
    ids = data.inputs.example_ids()
    if ids is not None and examples_per_pass(stage) == len(ids) > index:
        return f"example {index:,} ({ids[index]})"
    return f"example {index:,}"
