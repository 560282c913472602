"""A shuffle that gives the same training order every epoch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from dsource.fit_data import FitArrays
from dsource.profiling.audit import ordering, tree
from dsource.profiling.audit.checks.poor_mixing import is_poorly_mixed
from dsource.profiling.audit.ordering import Order
from dsource.profiling.audit.registry import CannotTell, Fault, Outcomes, Remark, check, located, named, tree_check
from dsource.profiling.audit.two_epochs import same_order, two_passes
from dsource.profiling.tfdata import randomness

if TYPE_CHECKING:
    from dsource.pipeline.tfdata.stage import Stage
    from dsource.profiling.audit.evidence import Evidence
    from dsource.profiling.audit.mode_data import ModeData


@tree_check("frozen-order")
def in_tree(root: Stage, mode: str, evidence: str = "") -> Iterator[Fault]:
    shuffles = ordering.shuffles(root)
    if mode != "train" or not shuffles or ordering.order_of(root, root) is not Order.FIXED:
        return
    shuffle = shuffles[-1]
    freezer = ordering.freezer(root, shuffle)
    if freezer is shuffle:
        yield Fault(
            f"{named(shuffle)} has reshuffle_each_iteration=False, and nothing shuffles after it.{evidence}",
            "Remove reshuffle_each_iteration=False. If it fixes a split, add a second shuffle to the training part.",
            shuffle,
        )
    elif freezer:
        yield Fault(
            f"{named(freezer)} replays the first order that {located(shuffle)} gave.{evidence}",
            "Shuffle after the cache and before batching: `ds.cache().shuffle(n).batch(b)`.",
            freezer,
        )


@check("frozen-order")
def frozen_order(evidence: Evidence) -> Outcomes:
    train = evidence.train
    passes = two_passes(train)
    same = None if isinstance(passes, str) else same_order(train, *passes)
    numbers = "" if isinstance(passes, str) else f" All {len(passes[0].keys):,} examples came in one order in 2 epochs."
    shown = list(in_tree(train.root, "train", numbers if same else "")) if train.root else []
    if shown and same is not False:
        yield from shown
    elif train.root and ordering.order_of(train.root, train.root) is Order.FRESH:
        return  # A shuffle of a few files may repeat an order by chance.
    elif same is None:
        yield CannotTell(passes if isinstance(passes, str) else "the examples cannot be recognized in a second epoch")
    elif same and not is_poorly_mixed(train):
        yield _unexplained(evidence, numbers.strip())


def _unexplained(evidence: Evidence, numbers: str) -> Fault | Remark:
    train = evidence.train
    if isinstance(train.source, FitArrays) and hidden_shuffle(train):
        return Fault(
            f"{numbers} This version of Keras shuffles arrays only once on the TensorFlow backend.",
            "Give fit a Dataset: `tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x)).batch(b)`.",
        )
    if hidden := hidden_shuffle(train):
        return Fault(
            f"{numbers} The random choices in {named(hidden)} start from the same seed in every epoch.",
            "Add a `shuffle` after it, outside any function, or pass rerandomize_each_iteration=True if it has that.",
            hidden,
        )
    if not evidence.for_training:
        return Remark(f"{numbers} That is sound for evaluation; for training, shuffle them.")
    return Fault(
        f"{numbers} They are never shuffled, shuffled only once, or shuffled from the same seed each time.",
        "Shuffle anew in each epoch, before batching: with `ds.shuffle(n)`, or a generator that is seeded only once.",
        train.root,
    )


def hidden_shuffle(data: ModeData) -> Stage | None:
    """A stage other than a shuffle that is meant to give a random order."""
    for stage in reversed(list(tree.stages(data.root)) if data.root else []):
        is_sampler = stage.kind == "sample_from_datasets" and any(tree.stages(stage.inputs[0], "random"))
        if is_sampler or randomness.shuffles_inside(stage) or any("Shuffle" in op for op in _ops(stage)):
            return stage
    return None


def _ops(stage: Stage) -> frozenset[str]:
    return stage.function.op_types if stage.function else frozenset()
