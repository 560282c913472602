"""Moving Keras' augmentation layers out of the pipeline and into the model. Only the user can make this change."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from dsource.nest import Element
from dsource.pipeline.tfdata.components import as_callable
from dsource.profiling.reports.tuning import Edit
from dsource.profiling.tuning.tfdata import edits
from dsource.profiling.tuning.tfdata.plan import PlanStage
from dsource.profiling.tuning.tfdata.proposal import Situation


@dataclass(frozen=True)
class Move:
    plan: PlanStage  # without the augmentation
    title: str
    edit: Edit
    augment: Callable[[Element], Element]  # on batches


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
