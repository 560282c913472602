"""The same training examples share a batch every epoch."""

from collections.abc import Iterator

from dsource.pipeline.lengths import batching, finite_length, is_endless, replays
from dsource.pipeline.randomness import Order, order_of, reshuffles
from dsource.profiling.audit.checks.poor_mixing import is_poorly_mixed
from dsource.profiling.audit.evidence import Evidence, ModeData
from dsource.profiling.audit.pipeline import Pipeline, located, named
from dsource.profiling.audit.registry import APPLIED, CannotTell, Fault, Outcomes, check, effect_of, graph_check
from dsource.profiling.audit.two_epochs import Pass, kept_together, same_order, two_passes

_FROZEN = 0.9
_MORE_EPOCHS = 6


@graph_check("frozen-batches")
def in_graph(pipeline: Pipeline, mode: str) -> Iterator[Fault]:
    root = pipeline.root
    batch = batching(root)
    if mode != "train" or not batch or batch.arguments.get("batch_size") == 1 or finite_length(batch) in (0, 1, 2):
        return
    if pipeline.cuts_windows(batch) or is_endless(batch):
        return
    last_first = root.downstream(batch)[::-1]
    store = next((stage for stage in last_first if replays(root, stage)), None)
    shuffle = next(filter(reshuffles, last_first), None)
    if not shuffle or order_of(root, root) is not Order.FRESH:
        return
    if store:
        yield Fault(
            f"{named(store)} stores whole batches from {located(batch)}, so {located(shuffle)} only reorders them.",
            "Cache and shuffle single examples, and batch last: `ds.cache().shuffle(n).batch(b)`. "
            "If the data comes batched, call `unbatch()` first.",
            store,
        )
    elif order_of(root, batch) is Order.FIXED:
        yield Fault(
            f"{named(shuffle)} comes after {located(batch)}, so it only reorders whole batches.",
            "Shuffle before batching: `ds.shuffle(n).batch(b)`.",
            shuffle,
        )


@check("frozen-batches")
def frozen_batches(evidence: Evidence) -> Outcomes:
    train = evidence.train
    if train.epochs and not train.batched:
        return
    yield APPLIED
    shown = list(in_graph(train.pipeline, "train"))
    passes = two_passes(train)
    if isinstance(passes, str):
        yield from shown or _unless_mixed_anew(train, passes)
        return
    kept = kept_together(*passes)
    if kept is None:
        yield from shown or _unless_mixed_anew(train, "too few batches could be recognized in epoch 2")
        return
    if kept < _FROZEN:
        return
    numbers = f"{kept:.0%} of the pairs that shared a batch in epoch 1 did so again in epoch 2."
    yield from (fault.adding(numbers) for fault in shown)
    if shown or _by_chance(train, passes[0]):
        return
    if is_poorly_mixed(train):
        yield effect_of("poor-mixing")
    elif evidence.loop_stirs_the_data:
        yield CannotTell(evidence.loop_stirs_the_data)
    elif same_order(train, *passes):
        yield effect_of("frozen-order")
    else:
        how = "In a PyDataset, do it in `on_epoch_end`."
        if train.pipeline.shows_stages:
            how = "Use a buffer of many batches."
        yield Fault(
            numbers, f"Shuffle single examples anew in each epoch, before they are batched. {how}", batching(train.root)
        )


def _is_mixed_anew(train: ModeData) -> bool:
    """Return whether the graph shows a fresh order ahead of the batching."""
    batch = batching(train.root)
    return batch is not None and order_of(train.root, batch) is Order.FRESH


def _unless_mixed_anew(train: ModeData, reason: str) -> Outcomes:
    if not _is_mixed_anew(train):
        yield CannotTell(reason)


def _by_chance(train: ModeData, first: Pass) -> bool:
    """A shuffle of a few files may give the same batches twice, but hardly in every one of several more epochs."""
    if not _is_mixed_anew(train):
        return False
    later = (train.one_more_epoch() for _ in range(_MORE_EPOCHS))
    return any((kept_together(first, Pass(epoch.whole_keys, epoch.batch_numbers)) or 0) < _FROZEN for epoch in later)
