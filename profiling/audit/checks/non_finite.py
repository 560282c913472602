"""NaN or infinity, with the example and the first stage that has it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from dsource.profiling.audit import ordering, tree
from dsource.profiling.audit.registry import CannotTell, Fault, Outcomes, check, named, out_of

if TYPE_CHECKING:
    from dsource.pipeline.tfdata.stage import Stage
    from dsource.profiling.audit.epoch import Column, Epoch
    from dsource.profiling.audit.evidence import Evidence
    from dsource.profiling.audit.mode_data import ModeData
    from dsource.profiling.audit.pipeline import Pipeline


@check("non-finite")
def non_finite(evidence: Evidence) -> Outcomes:
    for data in evidence.modes.values():
        if data.unread:
            yield CannotTell(data.unread)
        found = next(((epoch, column) for epoch in data.epochs if (column := _first_bad(epoch))), None)
        # Infer usually reads another mode's examples again.
        if found and (data.mode != "infer" or not any(has_non_finite(other) for other in evidence.read[:-1])):
            yield _fault(data, *found)


def has_non_finite(data: ModeData) -> bool:
    return any(map(_first_bad, data.epochs))


def _fault(data: ModeData, epoch: Epoch, column: Column) -> Fault:
    bad = column.non_finite()
    extremes = np.array([column["low"][bad[0]], column["high"][bad[0]]])
    value = str(extremes[~np.isfinite(extremes)][0]).replace("nan", "NaN")
    message = f"{column.name} is not finite in {out_of(len(bad), epoch.count)} {data.mode} examples, first as {value}"
    stage, index = _origin(data.pipeline, data.pipeline.root) if data.pipeline else (None, None)
    if stage is None or index is None:
        message += f" in example {bad[0]:,} of the epoch."
    else:
        message += f". The first stage that has it is {named(stage)}, at {_example(data, stage, index)}."
    computed = stage is not None and stage.kind == "map"
    return Fault(
        message,
        "Guard the operation: add a small constant inside log, sqrt or a divisor, or use tf.math.divide_no_nan."
        if computed
        else "Repair, fill in or drop those examples where the data is loaded.",
        stage or data.root,
        data.mode,
    )


def _origin(pipeline: Pipeline, stage: Stage, index: int | None = None) -> tuple[Stage, int | None]:
    """Walk towards the sources for as long as the values are bad. Only stages with a function can change them."""
    for feeder in tree.data_inputs(stage):
        while len(feeder.inputs) == 1 and not feeder.function:
            feeder = feeder.inputs[0]
        epoch = pipeline.read_at(feeder)
        if epoch and (column := _first_bad(epoch)):
            return _origin(pipeline, feeder, int(column.non_finite()[0]))
    if index is None and (epoch := pipeline.read_at(stage)) and (column := _first_bad(epoch)):
        index = int(column.non_finite()[0])
    # A rare draw may not come again, and then the last stage that computes anything is the best guess.
    computing = [other for other in tree.trunk(stage) if other.function]
    return (stage, index) if stage.function or not stage.inputs or not computing else (computing[-1], None)


def _first_bad(epoch: Epoch) -> Column | None:
    return next((column for column in epoch.columns.values() if column.non_finite().size), None)


def _example(data: ModeData, stage: Stage, index: int) -> str:
    """The example's place before any shuffle, and its name if the source has one."""
    assert data.pipeline
    if ordering.shuffles(stage):
        column = (epoch := data.pipeline.read_unshuffled(stage)) and _first_bad(epoch)
        if not column:
            return f"example {index:,} of a shuffled epoch"
        index = int(column.non_finite()[0])
    ids = data.source.get_example_ids(data.source_mode)
    named_in_order = ids is not None and tree.pass_length(stage) == len(ids) > index
    return f"example {index:,}" + (f" ({ids[index]})" if named_in_order and ids is not None else "")
