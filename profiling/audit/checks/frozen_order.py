"""A shuffle that gives the same training order every epoch."""

import sys
from collections.abc import Iterator

from dsource.elements import is_a
from dsource.pipeline.kinds import Yields
from dsource.pipeline.randomness import Order, freezer_of, order_of, shuffles
from dsource.pipeline.stage import Stage
from dsource.profiling.audit.checks.poor_mixing import is_poorly_mixed
from dsource.profiling.audit.evidence import Evidence, ModeData
from dsource.profiling.audit.pipeline import Pipeline, located, named
from dsource.profiling.audit.registry import (
    APPLIED,
    CannotTell,
    Fault,
    Outcomes,
    Remark,
    Suspicion,
    check,
    effect_of,
    graph_check,
)
from dsource.profiling.audit.two_epochs import same_order, two_passes


@graph_check("frozen-order")
def in_graph(pipeline: Pipeline, mode: str) -> Iterator[Fault]:
    root = pipeline.root
    if mode != "train" or not shuffles(root) or order_of(root, root) is not Order.FIXED:
        return
    shuffle = shuffles(root)[-1]
    freezer = freezer_of(root, shuffle)
    if freezer is shuffle:
        yield Fault(
            f"{named(shuffle)} has reshuffle_each_iteration=False, and nothing shuffles after it.",
            "Remove reshuffle_each_iteration=False. If it fixes a split, add a second shuffle to the training part.",
            shuffle,
        )
    elif freezer:
        yield Fault(
            f"{named(freezer)} replays the first order that {located(shuffle)} gave.",
            "Shuffle after the cache and before batching: `ds.cache().shuffle(n).batch(b)`.",
            freezer,
        )


@check("frozen-order")
def frozen_order(evidence: Evidence) -> Outcomes:
    train = evidence.train
    passes = two_passes(train)
    same, doubt = None, "the examples cannot be recognized in a second epoch"
    if isinstance(passes, str):
        doubt = passes
    else:
        same = same_order(train, *passes)
    shown = list(in_graph(train.pipeline, "train"))
    # By the graph alone a fresh order is sound, since a shuffle of a few files may repeat one by chance.
    if same is False or order_of(train.root, train.root) is Order.FRESH:
        yield APPLIED
        return
    if same is None or isinstance(passes, str):
        yield from shown
        if not shown:
            yield CannotTell(doubt)
        return
    numbers = f"All {len(passes[0].keys):,} examples came in one order in 2 epochs."
    yield from (fault.adding(numbers) for fault in shown)
    if shown:
        return
    if is_poorly_mixed(train):
        yield effect_of("poor-mixing")
    elif evidence.loop_stirs_the_data:
        yield CannotTell(evidence.loop_stirs_the_data)
    else:
        yield _unexplained(evidence, numbers)


def _unexplained(evidence: Evidence, numbers: str) -> Fault | Remark:
    train = evidence.train
    if train.inputs.is_batched_by_fit and hidden_shuffle(train):
        return Suspicion(
            f"{numbers} That is a bug of Keras, and not of your code: on the TensorFlow backend, Keras "
            f"{sys.modules['keras'].__version__} shuffles arrays only once. Keras 3.15 shuffles them in each epoch.",
            "Use Keras 3.15, or give fit a Dataset: "
            "`tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x)).batch(b)`.",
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
        f"Shuffle anew in each epoch, before batching: {_how_to_shuffle(train.root.dataset)}.",
        train.root,
    )


def _how_to_shuffle(loader: object) -> str:
    if is_a(loader, "torch", "DataLoader"):
        return "give the DataLoader shuffle=True, or call `sampler.set_epoch(epoch)` if it has a DistributedSampler"
    if is_a(loader, "grain", "MapDataset", "IterDataset"):
        return "put `.shuffle(seed).repeat(epochs)` after the source, and read all epochs in one pass"
    if is_a(loader, "grain", "DataLoader"):
        return "give the IndexSampler shuffle=True and num_epochs, and read all epochs in one pass"
    return "with `ds.shuffle(n)`, or a generator that is seeded only once"


def hidden_shuffle(data: ModeData) -> Stage | None:
    """Return the last stage other than a shuffle that is meant to give a random order."""
    for stage in reversed(list(data.root.data_stages())):
        is_sampler = stage.traits.yields is Yields.MIXTURE and any(stage.inputs[0].data_stages("random"))
        if is_sampler or data.pipeline.shuffles_in_function(stage):
            return stage
    return None
