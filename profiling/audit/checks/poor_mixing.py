"""Batches that are far less mixed than the labels allow."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dsource.profiling.audit import ordering, tree
from dsource.profiling.audit.labels import NO_CLASSES, Classes, classes_in
from dsource.profiling.audit.registry import CannotTell, Fault, Outcomes, check, named

if TYPE_CHECKING:
    from dsource.profiling.audit.evidence import Evidence
    from dsource.profiling.audit.mode_data import ModeData

# Of the label entropy that a fully shuffled batch has. Ten sorted classes pass with a buffer of about a quarter.
_POOR = 0.7
_TRIALS, _DEVIATIONS = 12, 6
_WINDOW = 32


@dataclass(frozen=True)
class Mixing:
    classes: Classes
    distinct: float  # classes in a batch
    distinct_if_shuffled: float
    ratio: float  # of the entropies


@check("poor-mixing")
def poor_mixing(evidence: Evidence) -> Outcomes:
    train = evidence.train
    cut_buffer = train.pipeline and train.epochs and train.pipeline.copy.distortion
    if train.unread or cut_buffer:
        yield CannotTell(train.unread or str(cut_buffer))
        return
    labels = classes_in(train.first, train.declared).values()
    if not labels:
        yield CannotTell(NO_CLASSES)
    elif not train.seen_all and all(len(np.unique(classes.values)) == 1 for classes in labels):
        yield CannotTell(f"the {train.first.count:,} examples that were read all have one class; they may be sorted")
    for mixing in _poor(train):
        shuffles = ordering.shuffles(train.root) if train.root else []
        shuffle = max(shuffles, key=lambda stage: stage.arguments.get("buffer_size", 0), default=None)
        batch = tree.batching(train.root) if train.root else None
        cause = ""
        if shuffle and (size := shuffle.arguments.get("buffer_size")) and size < shuffle.length:
            cause = f" {named(shuffle)} holds {size:,} of {shuffle.length:,} elements."
        yield Fault(
            f"A batch holds {mixing.distinct:.1f} classes of {mixing.classes.column.name} on average, where shuffling "
            f"would give {mixing.distinct_if_shuffled:.1f}: {mixing.ratio:.0%} of the possible entropy.{cause}",
            "Shuffle all examples before batching. If they do not fit in a buffer, shuffle their indices or file "
            "names before loading, or interleave many shuffled shards.",
            shuffle or batch or train.root,
        )


def is_poorly_mixed(train: ModeData) -> bool:
    return any(_poor(train))


def _poor(train: ModeData) -> Iterator[Mixing]:
    epoch = train.first
    batches = epoch.batch_numbers if max(epoch.batch_sizes) > 1 else np.arange(epoch.count) // _WINDOW
    rng = np.random.default_rng(0)
    for classes in classes_in(epoch, train.declared).values():
        codes = np.unique(classes.values, return_inverse=True)[1]
        entropy, distinct = _diversity(codes, batches)
        entropies, distincts = np.transpose([_diversity(rng.permutation(codes), batches) for _ in range(_TRIALS)])
        # With a handful of examples outside the main class, two in one batch would already move the ratio.
        enough = len(codes) - np.bincount(codes).max() >= 10
        if enough and entropy < min(_POOR * entropies.mean(), entropies.mean() - _DEVIATIONS * entropies.std()):
            yield Mixing(classes, distinct, distincts.mean(), entropy / entropies.mean())


def _diversity(codes: np.ndarray, batches: np.ndarray) -> tuple[float, float]:
    """The label entropy and the number of classes of an average batch."""
    width = codes.max() + 1
    cells, counts = np.unique(batches * width + codes, return_counts=True)
    sizes = np.bincount(batches)
    return float(np.sum(counts * np.log(sizes[cells // width] / counts)) / len(codes)), len(cells) / len(sizes)
