"""The maps that put random numbers into the features, as far as the tree shows."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dsource.profiling.audit import tree
from dsource.profiling.tfdata import randomness

if TYPE_CHECKING:
    from dsource.pipeline.tfdata.retrace import BakedDraws
    from dsource.pipeline.tfdata.stage import Stage


def maps(root: Stage) -> list[Stage]:
    """Those inside an interleave or flat_map included."""
    found = []
    for stage in tree.stages(root):
        found += maps(stage.inner) if stage.inner else [stage] if stage.kind == "map" and stage.function else []
    return found


def augments(stage: Stage) -> bool:
    """Whether TensorFlow ops draw numbers that alter real features. Data that is made up on the spot does not count."""
    return randomness.draws_values(stage) and _draws_alter_data(stage)


def augments_from_seed(stage: Stage) -> bool:
    """The same for stateless ops whose seed is a constant or comes with the element."""
    return randomness.draws_from_seed(stage) and not randomness.uses_state(stage) and _draws_alter_data(stage)


def draws_when_traced(root: Stage) -> dict[Stage, BakedDraws]:
    """The stages whose function called NumPy's or Python's generators while it was traced."""
    from dsource.pipeline.tfdata.retrace import baked_draws

    stages = {stage.function: stage for stage in tree.stages(root, "map", "flat_map", "interleave") if stage.function}
    found = {stages[function]: draws for function, draws in baked_draws(stages).items()}
    # With no change in the graph, the draws may only have seeded TensorFlow's own ops.
    return {stage: draws for stage, draws in found.items() if draws.differ or not randomness.is_random(stage)}


def _draws_alter_data(stage: Stage) -> bool:
    from dsource.pipeline.tfdata.dataflow import features_use_data, features_use_draws

    return features_use_draws(stage) and features_use_data(stage)
