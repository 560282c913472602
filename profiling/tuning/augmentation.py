"""Moving Keras' augmentation layers out of the pipeline and into the model. Only the user can make this change."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from dsource.pipeline.tfdata.components import as_callable
from dsource.profiling.reports.tuning import Edit
from dsource.profiling.tfdata.randomness import draws_values, runs_python
from dsource.profiling.tuning import facts
from dsource.profiling.tuning.edits import edit_at, named
from dsource.profiling.tuning.plan import Step
from dsource.profiling.tuning.proposal import Situation
from dsource.profiling.tuning.trainer import Consume

_MAY_FOLLOW = ("batch", "repeat", *facts.TRANSPARENT)


@dataclass(frozen=True)
class Move:
    plan: Step  # without the augmentation
    title: str
    edit: Edit
    augment: Callable[[Any], Any]  # on batches

    def into(self, consume: Consume) -> Consume:
        """The training step, with the layers run first on its own thread and device."""
        return functools.partial(consume, prepare=self.augment)


def find_move(plan: Step, situation: Situation) -> Move | None:
    """Only where the augmentation is the choke point."""
    shares = {step: situation.shares.get(step.key, 0.0) for step in plan.steps()}
    step = max(shares, key=shares.__getitem__)
    if step.kind != "map" or not (draws_values(step) and step.traced.calls_layers) or runs_python(step):
        return None
    if not facts.can_edit(plan, step) or any(later.kind not in _MAY_FOLLOW for later in plan.after(step)):
        return None
    try:
        without = plan.replacing(step, step.inputs[0])
        augment = tf.function(as_callable(step.on(without).traced), autograph=False)
    except Exception:  # The function insists on one example.
        return None
    scopes = sorted(step.traced.layer_scopes)
    layers = ", ".join(dict.fromkeys(re.sub(r"(_\d+)+$", "", scope.rpartition("/")[2]) for scope in scopes))
    which = f"the same layers: {layers}" if layers else "the same layers"
    edit = edit_at(step, f"Remove this map, and do its work at the start of the model, with {which}.")
    return Move(without, f"Move the augmentation in {named(step)} into the model", edit, augment)
