"""Examples that are in both train and eval: exactly, as altered pictures, or as overlapping windows."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dsource.pipeline.lengths import store_after
from dsource.pipeline.randomness import Order, order_of, reshuffles
from dsource.pipeline.stage import Stage
from dsource.profiling.audit.copies import LEAST_SEARCHED, Listing, distinct_places, exact_pairs, near_pairs
from dsource.profiling.audit.epoch import path_name
from dsource.profiling.audit.evidence import Evidence, ModeData
from dsource.profiling.audit.lines import line_like
from dsource.profiling.audit.pipeline import located, named, splits
from dsource.profiling.audit.registry import (
    APPLIED,
    CannotTell,
    Copies,
    Fault,
    Outcomes,
    Remark,
    Suspicion,
    check,
    out_of,
)
from dsource.profiling.audit.watch import holder_of
from dsource.profiling.audit.windows import overlapping_windows

# Public data sets have a few exact duplicates across their splits. More than this is a fault of the splitting.
_NATURAL_SHARE, _NATURAL_COUNT = 0.025, 3
# Examples with this many values are not equal by chance.
_RICH = 48
# Every copy is listed. They are a suspicion too once they are enough to move a score.
_LEAST_SUSPECTED, _LEAST_SHARE = 3, 0.015
_SPLITS = (r"train_test_split|random_split|validation_split", r"permutation\(|randperm\(|choice\(|integers\(")


@dataclass(frozen=True)
class Overlap:
    shared: int
    distinct: int  # in eval
    by_chance: float  # the count that the duplicates within each split lead one to expect
    where: str

    @property
    def beyond_chance(self) -> float:
        return self.shared - 1.25 * self.by_chance - 4 * math.sqrt(self.by_chance)

    @property
    def excess(self) -> float:
        """How far the count passes what chance and a few natural duplicates explain."""
        return self.beyond_chance - min(max(_NATURAL_SHARE * self.distinct, _NATURAL_COUNT), self.distinct / 2)

    def __str__(self) -> str:
        return f"{out_of(self.shared, self.distinct)} distinct eval examples also came in training{self.where}."


@check("split-leak")
def split_leak(evidence: Evidence) -> Outcomes:
    train, held_out = evidence.train, evidence.eval
    moving = moving_split(evidence)
    distortions = (data.distortion for data in (train, held_out) if data and splits(data.root))
    obstacle = evidence.incomparable or next(filter(None, distortions), None)
    if obstacle or not held_out:
        yield moving or CannotTell(str(obstacle))
        return
    is_rich = held_out.first.feature_values >= _RICH * held_out.first.count
    pairs = itertools.product(_keys(train), _keys(held_out))
    overlaps = [_overlap(one, other, where or there, is_rich=is_rich) for (one, where), (other, there) in pairs]
    worst = max(overlaps, key=lambda overlap: overlap.excess)
    most = max(overlaps, key=lambda overlap: overlap.shared - overlap.by_chance)
    seen_all = train.seen_all and held_out.seen_all
    yield APPLIED
    if moving and (most.shared or not seen_all):
        yield moving.adding(str(most)) if most.shared else moving
        return
    # Equal rows of a narrow table are often different cases, so they are named only if there are too many.
    are_exact_named = worst.excess > 0 or (is_rich and most.beyond_chance > 0)
    found = _Found(train, held_out, with_exact=are_exact_named)
    yield from found.listed()
    if worst.excess > 0 and _may_be_training_score(evidence, held_out, worst):
        yield Suspicion(
            f"The loop evaluates on the data set that it trains on. {worst}",
            "If that is only to report a training score, it is sound. To validate, give that loader other examples.",
            _where_split(held_out),
            "eval",
        )
    elif worst.excess > 0:
        yield Fault(
            str(worst),
            "Split once, into parts that do not overlap, before any shuffle without a seed; remove duplicates first.",
            _where_split(held_out),
            "eval",
            picture=found.picture,
        )
    elif suspicion := found.suspicion() or _overlapping_windows(train, held_out):
        yield suspicion
    elif all(overlap.by_chance > overlap.distinct / 2 for overlap in overlaps):
        yield CannotTell("equal examples are so common within each split that a leak would not stand out")
    elif not seen_all:
        yield CannotTell("no leak was found, but only part of the data was read")
    elif any(_hides_examples(data) for data in (train, held_out)):
        yield CannotTell("no leak was found, but the examples could not be seen before their augmentation")
    elif train.sample.input_pictures and train.first.count < LEAST_SEARCHED:
        yield CannotTell("no exact copies were found, but there are too few pictures to tell near ones")
    if worst.excess <= 0 and not found.is_suspicious:
        if found.pairs:
            yield Remark(f"{found} That is few enough to be natural duplicates.", found.picture)
        elif most.shared > most.by_chance:
            yield Remark(f"{most} That is few enough to be natural duplicates.")


def _may_be_training_score(evidence: Evidence, held_out: ModeData, overlap: Overlap) -> bool:
    """Return whether a script's own loop reads its training set a second time, which nothing there calls validation."""
    is_own_loop = evidence.training.call is not None and evidence.training.model is None
    is_same_data = holder_of(held_out.users_object) is holder_of(evidence.train.users_object)
    is_all_of_it = overlap.shared == overlap.distinct or not evidence.train.seen_all
    return is_own_loop and is_same_data and is_all_of_it


class _Found:
    """The exact and the near copies."""

    def __init__(self, train: ModeData, held_out: ModeData, *, with_exact: bool) -> None:
        self._held_out = held_out
        self._exact = exact_pairs(train, held_out) if with_exact else []
        path = next(iter(train.sample.input_pictures), None)
        self._near, tried = near_pairs(train, held_out, path) if path else ([], 0)
        self._tried = len(self._exact) + tried if tried else len(np.unique(held_out.first.keys))
        self.pairs = self._exact + self._near
        self._listing = Listing(self.pairs, train, held_out, path) if self.pairs else None
        self.picture = self._listing.picture() if self._listing else None
        self.is_suspicious = len(self.pairs) >= max(_LEAST_SUSPECTED, _LEAST_SHARE * self._tried)

    def __str__(self) -> str:
        text = f"{out_of(len(self.pairs), self._tried)} eval examples ({len(self.pairs) / self._tried:.1%}) "
        if not self._near:
            return f"{text}also came in training."
        return (
            f"{text}have a copy in train, of which {len(self._near):,} are the same picture but for "
            "colours, noise, size, a shift or a flip."
        )

    def listed(self) -> Outcomes:
        if self._listing is None:
            return
        yield Copies(self._listing.copies)
        for mode in self._listing.shuffled_modes:
            yield Remark(f"The copies' {mode} indices are only places in one epoch, since its order changes.")

    def suspicion(self) -> Suspicion | None:
        if not self.is_suspicious:
            return None
        return Suspicion(
            str(self),
            "Drop the listed examples from eval or from train. If your code makes the copies, split first, by the "
            "original, and only then augment or oversample the training part.",
            _where_split(self._held_out),
            "eval",
            line_like(self._held_out, *_SPLITS),
            self.picture,
        )


def _where_split(held_out: ModeData) -> Stage:
    """Return the last stage that splits the data, or else its source."""
    return next(reversed(splits(held_out.root)), held_out.root.trunk()[0])


def _overlapping_windows(train: ModeData, held_out: ModeData) -> Suspicion | None:
    for path in train.sample.inputs:
        searched, wanted = train.first.sketches.sequences(path), held_out.first.sketches.sequences(path)
        if searched is None or wanted is None:
            continue
        wanted = wanted[distinct_places(held_out, len(wanted))]
        copies = overlapping_windows(wanted, searched)
        # Where eval's stretch of a series ends and train's goes on, a few windows overlap soundly.
        if copies.share < 0.25 or copies.share * len(wanted) <= max(wanted.shape[1] / copies.stride, _NATURAL_COUNT):
            continue
        # A series with few values, or one that repeats itself, also matches when it is read backwards.
        if overlapping_windows(wanted[:, ::-1], searched).share < copies.share / 4:
            return Suspicion(
                f"Of {copies.tried:,} eval windows in {path_name(path)} that were looked for, {copies.found:,} "
                f"({copies.share:.0%}) share at least half their steps with a training window that starts later, "
                "and so holds what comes next.",
                "Split the series by time first, and cut each part into windows afterwards.",
                _where_split(held_out),
                "eval",
                line_like(held_out, *_SPLITS),
            )
    return None


def moving_split(evidence: Evidence) -> Fault | None:
    """Return the fault of a shuffle that reshuffles before the take and skip, or the shards, that make the splits."""
    if evidence.eval is None:
        return None
    roots = evidence.train.root, evidence.eval.root
    for cuts in itertools.product(*map(splits, roots)):
        # With both halves cached, the split is cut once, and only the data shows whether it was cut alike.
        if not _complement(*cuts) or all(map(store_after, roots, cuts)):
            continue
        for root, split in zip(roots, cuts, strict=True):
            if order_of(root, split) is Order.FRESH:
                shuffle = [stage for stage in split.walk() if reshuffles(stage)][-1]
                return Fault(
                    f"{named(shuffle)} gives a new order in each epoch, "
                    f"so {located(split)} cuts a new split each time.",
                    "Split before shuffling, or give that shuffle a seed and reshuffle_each_iteration=False and "
                    "shuffle the training part again.",
                    shuffle,
                )
    return None


def _complement(one: Stage, other: Stage) -> bool:
    if one.kind == other.kind == "shard":
        cut_alike = one.arguments.get("index") != other.arguments.get("index")
    else:
        cut_alike = {one.kind, other.kind} == {"take", "skip"} and one.arguments == other.arguments
    sources = [next(split.data_stages()) for split in (one, other)]
    return cut_alike and len({(source.kind, source.stated_length) for source in sources}) == 1


def _keys(data: ModeData) -> Iterator[tuple[list[np.ndarray], str]]:
    """Yield each way to recognize the examples: hashes by epoch, and where in the pipeline they were taken."""
    if not data.epochs[-1].count:
        yield [data.first.keys], ""
        return
    yield [epoch.keys for epoch in data.epochs], ""
    yield [epoch.whole_keys for epoch in data.epochs], ""
    for variant in (data.unaugmented, data.unprocessed):
        if variant and variant.has_content:
            where = f", as seen before {located(variant.before)}"
            yield [epoch.whole_keys for epoch in variant.epochs], where
            if variant is data.unaugmented and variant.epochs[0].columns.keys() == data.first.columns.keys():
                yield [epoch.keys for epoch in variant.epochs], where


def _hides_examples(data: ModeData) -> bool:
    """Return whether the examples change from epoch to epoch in every way of recognizing them."""
    pairs = [keys for keys, _ in _keys(data) if len(keys) == 2]
    return bool(pairs) and all(np.isin(second, first).mean() < 0.25 for first, second in pairs)


def _overlap(train: list[np.ndarray], held_out: list[np.ndarray], where: str, *, is_rich: bool) -> Overlap:
    seen, tested = np.unique(np.concatenate(train)), np.unique(np.concatenate(held_out))
    # By Good and Turing, a new example has a twin in a sample as often as the sample's own examples do.
    # Oversampling makes twins too, so eval's own rate, scaled to train's size, caps the estimate.
    from_train = _twin_rate(train[0]) * len(seen) / len(np.unique(train[0]))
    eval_rate = _twin_rate(held_out[0])
    if not is_rich:
        eval_rate += 2 / len(tested)
    from_eval = eval_rate * len(seen) / len(tested)
    rate = min(from_train, from_eval, 1)
    return Overlap(int(np.isin(tested, seen).sum()), len(tested), rate * len(tested), where)


def _twin_rate(keys: np.ndarray) -> float:
    """Return the chance that an example came more often than the rarest. Repeated passes multiply all counts."""
    counts = np.unique(keys, return_counts=True)[1]
    passes = np.quantile(counts, 0.1, method="lower")
    if passes > 1 and np.mean(counts <= passes + 1) > 0.9:
        return float(np.mean(counts > passes + 1))
    return float(counts[counts > 1].sum() / counts.sum())
