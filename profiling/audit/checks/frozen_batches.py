"""The same training examples share a batch every epoch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from dsource import nest
from dsource.profiling.audit import ordering, tree
from dsource.profiling.audit.checks.frozen_order import hidden_shuffle
from dsource.profiling.audit.checks.poor_mixing import is_poorly_mixed
from dsource.profiling.audit.ordering import Order
from dsource.profiling.audit.registry import CannotTell, Fault, Outcomes, check, located, named, tree_check
from dsource.profiling.audit.two_epochs import Pass, kept_together, same_order, two_passes

if TYPE_CHECKING:
    from dsource.pipeline.tfdata.stage import Stage
    from dsource.profiling.audit.evidence import Evidence
    from dsource.profiling.audit.mode_data import ModeData

_FROZEN = 0.9
_MORE_EPOCHS = 6


@tree_check("frozen-batches")
def in_tree(root: Stage, mode: str, evidence: str = "") -> Iterator[Fault]:
    batch = tree.batching(root)
    if mode != "train" or not batch or batch.arguments.get("batch_size") == 1 or batch.length in (0, 1, 2):
        return
    if _cuts_windows(batch) or tree.is_endless(batch):
        return
    later = tree.downstream(root, batch)
    cache = next((stage for stage in reversed(later) if stage.kind == "cache" and tree.fills(root, stage)), None)
    shuffle = next((stage for stage in reversed(later) if ordering.reshuffles(stage)), None)
    if not shuffle or ordering.order_of(root, root) is not Order.FRESH:
        return
    if cache:
        yield Fault(
            f"{named(cache)} stores whole batches from {located(batch)}, so {located(shuffle)} only reorders them."
            + evidence,
            "Cache and shuffle single examples, and batch last: `ds.cache().shuffle(n).batch(b)`. "
            "If the data comes batched, call `unbatch()` first.",
            cache,
        )
    elif ordering.order_of(root, batch) is Order.FIXED:
        yield Fault(
            f"{named(shuffle)} comes after {located(batch)}, so it only reorders whole batches.{evidence}",
            "Shuffle before batching: `ds.shuffle(n).batch(b)`.",
            shuffle,
        )


@check("frozen-batches")
def frozen_batches(evidence: Evidence) -> Outcomes:
    train = evidence.train
    if train.epochs and not train.batched:
        yield CannotTell("the data is not batched")
        return
    passes = two_passes(train)
    kept = None if isinstance(passes, str) else kept_together(*passes)
    numbers = (
        "" if kept is None else f" {kept:.0%} of the pairs that shared a batch in epoch 1 did so again in epoch 2."
    )
    shown = list(in_tree(train.root, "train", numbers)) if train.root else []
    if shown and (kept is None or kept >= _FROZEN):
        yield from shown
    elif isinstance(passes, str) or kept is None:
        batch = train.root and tree.batching(train.root)
        if not (train.root and batch and ordering.order_of(train.root, batch) is Order.FRESH):
            yield CannotTell(passes if isinstance(passes, str) else "too few batches could be recognized in epoch 2")
    elif kept >= _FROZEN and not is_poorly_mixed(train) and not _by_chance(train, passes[0]):
        has_shuffle = bool((train.root and ordering.shuffles(train.root)) or hidden_shuffle(train))
        # Where a shuffle gives the same order, frozen-order names the cause.
        if not same_order(train, *passes) or (evidence.for_training and not has_shuffle):
            yield Fault(
                numbers.strip(),
                "Shuffle single examples anew in each epoch, before they are batched. "
                + ("Use a buffer of many batches." if train.root else "In a PyDataset, do it in `on_epoch_end`."),
                train.root and tree.batching(train.root),
            )


def _by_chance(train: ModeData, first: Pass) -> bool:
    """A shuffle of a few files may give the same batches twice, but hardly in every one of several more epochs."""
    batch = train.root and tree.batching(train.root)
    if not (train.root and batch and ordering.order_of(train.root, batch) is Order.FRESH):
        return False
    later = (train.one_more_epoch() for _ in range(_MORE_EPOCHS))
    return any((kept_together(first, Pass(one.whole_keys, one.batch_numbers)) or 0) < _FROZEN for one in later)


def _cuts_windows(batch: Stage) -> bool:
    """Batching one stream of tokens or readings makes sequences, which are examples and must stay whole."""
    specs = nest.flatten(batch.inputs[0].dataset.element_spec)
    return len(specs) == 1 and getattr(specs[0], "shape", None) is not None and (specs[0].shape.rank or 0) <= 1
