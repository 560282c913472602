"""Moving Keras' augmentation layers out of the pipeline and into the model. Only the user can make this change."""

import dataclasses
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from dsource.nest import Element
from dsource.pipeline.tfdata.components import as_callable
from dsource.profiling.reports.tuning import Change, Edit
from dsource.profiling.tuning.changes import NO_GAIN, Results, rejection_of
from dsource.profiling.tuning.speeds import Timing, Trainer, measure_speeds
from dsource.profiling.tuning.tfdata import edits
from dsource.profiling.tuning.tfdata.plan import PlanStage
from dsource.profiling.tuning.tfdata.proposal import Situation
from dsource.profiling.tuning.tfdata.search import DatasetSearch

_REWRITE = "augment-in-model"
_COST_MOVES = "The layers' cost moves into the training step, and is not counted here. Pass --model to measure it."


@dataclass(frozen=True)
class Move:
    plan: PlanStage  # without the augmentation
    title: str
    edit: Edit
    augment: Callable[[Element], Element]  # on batches


def with_move(results: Results, search: DatasetSearch, seconds: float) -> Results:
    """Return the results with the move as an offer, or as dropped. With a model, its step pays for the layers."""
    move, trainer = find_move(search.plan, search.situation), search.trainer
    if move is None:
        return results
    backend = trainer and trainer.consumer.backend

    def time_moved(seconds: float, trainer: Trainer | None) -> Timing:
        if trainer and backend:
            trainer = dataclasses.replace(trainer, prepare=move.augment)
        return search.time(move.plan, seconds, trainer)

    speeds = measure_speeds([functools.partial(search.time, search.plan), time_moved], seconds, trainer)
    if not speeds:
        return results
    before, after = speeds
    gain, whole = after.gains_over(before)
    if not after.beats(before, only_end_to_end=bool(backend)):
        rejection = rejection_of(_REWRITE, move.title, NO_GAIN.format(whole or gain), move.edit)
        return dataclasses.replace(results, rejected=(*results.rejected, rejection))
    caveat = "The layers then run on the model's device, and only in training." if backend else _COST_MOVES
    if backend not in (None, "tensorflow"):
        caveat += f" They were timed as TensorFlow ops, and may cost more or less on {backend}."
    offer = Change(
        rewrite=_REWRITE, title=move.title, edits=(move.edit,), gain=gain, end_to_end_gain=whole, caveat=caveat
    )
    return dataclasses.replace(results, offers=(*results.offers, offer))


def find_move(plan: PlanStage, situation: Situation) -> Move | None:
    """Return the move, if the augmentation is the choke point and only batching follows it."""
    stage = max(plan.stages(), key=lambda stage: situation.time_shares.get(stage.key, 0.0))
    if stage.kind != "map" or not plan.can_edit(stage):
        return None
    if not stage.effects.draws or not stage.traced.calls_layers or stage.effects.runs_python:
        return None
    if not all(later.traits.is_transparent or later.kind in ("batch", "repeat") for later in plan.after(stage)):
        return None
    try:
        without = plan.replacing(stage, stage.inputs[0])
        augment = tf.function(as_callable(stage.on(without).traced), autograph=False)
    except Exception:  # The function insists on one example.
        return None
    layers = [re.sub(r"(_\d+)+$", "", scope.rpartition("/")[2]) for scope in sorted(stage.traced.layer_scopes)]
    instruction = "Remove this map, and do its work at the start of the model, with the same layers"
    if layers:
        instruction += f": {', '.join(dict.fromkeys(layers))}"
    title = f"Move the augmentation in {stage.label} into the model"
    return Move(without, title, edits.at(stage, f"{instruction}."), augment)
