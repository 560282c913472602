"""Batches that are far less mixed than the labels allow."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dsource.pipeline.lengths import batching, finite_length
from dsource.pipeline.randomness import shuffles
from dsource.profiling.audit.evidence import Evidence, ModeData
from dsource.profiling.audit.labels import Classes, classes_in
from dsource.profiling.audit.pipeline import named
from dsource.profiling.audit.registry import APPLIED, CannotTell, Fault, Outcomes, check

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


@check("poor-mixing", follows_from=("frozen-batches",))
def poor_mixing(evidence: Evidence) -> Outcomes:
    train = evidence.train
    if obstacle := train.unread or train.pipeline.distortion:
        yield CannotTell(obstacle)
        return
    labels = classes_in(train.first, train.declared).values()
    if not labels:
        return
    yield APPLIED
    if not train.seen_all and all(len(np.unique(classes.values)) == 1 for classes in labels):
        yield CannotTell(f"the {train.first.count:,} examples that were read all have one class; they may be sorted")
    for mixing in _poor(train):
        shuffle = max(shuffles(train.root), key=lambda stage: stage.arguments.get("buffer_size", 0), default=None)
        cause = ""
        if shuffle:
            size, length = shuffle.arguments.get("buffer_size", 0), finite_length(shuffle) or 0
            if 0 < size < length:
                cause = f" {named(shuffle)} holds {size:,} of {length:,} elements."
        yield Fault(
            f"A batch holds {mixing.distinct:.1f} classes of {mixing.classes.column.name} on average, where shuffling "
            f"would give {mixing.distinct_if_shuffled:.1f}: {mixing.ratio:.0%} of the possible entropy.{cause}",
            "Shuffle all examples before batching. If they do not fit in a buffer, shuffle their indices or file "
            "names before loading, or interleave many shuffled shards.",
            shuffle or batching(train.root) or train.root,
        )


def is_poorly_mixed(train: ModeData) -> bool:
    return any(_poor(train))


def _poor(train: ModeData) -> Iterator[Mixing]:
    epoch = train.first
    batches = epoch.batch_numbers
    if max(epoch.batch_sizes) == 1:
        batches = np.arange(epoch.count) // _WINDOW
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
    """Return the label entropy and the number of classes of an average batch."""
    width = codes.max() + 1
    cells, counts = np.unique(batches * width + codes, return_counts=True)
    sizes = np.bincount(batches)
    return float(np.sum(counts * np.log(sizes[cells // width] / counts)) / len(codes)), len(cells) / len(sizes)
