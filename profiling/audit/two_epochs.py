"""Two epochs of training examples side by side, to compare their order and their batches."""

from dataclasses import dataclass

import numpy as np

from dsource.profiling.audit.evidence import ModeData
from dsource.profiling.audit.labels import classes_in

# Fewer examples than this can come in the same order by chance, or be one batch.
_ENOUGH = 12


@dataclass(frozen=True)
class Pass:
    keys: np.ndarray
    batches: np.ndarray


def two_passes(data: ModeData) -> tuple[Pass, Pass] | str:
    """Return the passes, or why there are none that can be compared."""
    if data.distortion:
        return data.distortion
    if data.used_up and not data.endless:
        return "the data can be read only once"
    passes = [Pass(epoch.whole_keys, epoch.batch_numbers) for epoch in data.identities]
    if data.endless:
        if not data.seen_all:
            return "the endless data did not start over within what was read"
        passes = _split_stream(passes[0])
    elif not data.first.complete and data.pass_length is None and not data.has_length:
        return "the data was read only in part, and may be endless"
    first, second = passes
    if len(np.unique(first.keys)) < _ENOUGH:
        return "there are too few distinct examples"
    return first, second


def same_places(data: ModeData) -> bool:
    """Return whether each example had the same place in both epochs that were read."""
    return len(data.epochs) > 1 and np.array_equal(data.first.keys, data.epochs[1].keys)


def same_order(data: ModeData, first: Pass, second: Pass) -> bool | None:
    """Return whether both have one order, or None if the examples cannot be recognized from one to the next."""
    count = min(len(first.keys), len(second.keys))
    if np.mean(first.keys[:count] == second.keys[:count]) > 0.99:
        return True
    recognized = np.isin(second.keys, first.keys)
    if not data.endless and recognized.mean() <= 0.99:
        # Augmentation in Python code hides the examples, but not their labels.
        before, after = (classes_in(epoch, data.declared) for epoch in data.epochs[:2])
        for path in before.keys() & after.keys():
            one, other = before[path].values[:count], after[path].values[:count]
            if not np.array_equal(one, other):
                return False
            if _looks_shuffled(one):
                return True
    if recognized.any():
        return False
    return None


def kept_together(first: Pass, second: Pass) -> float | None:
    """Return the share of the pairs of examples in one batch of the first pass that meet again in the second."""
    (keys, batches), (other_keys, other_batches) = _without_twins(first), _without_twins(second)
    _, here, there = np.intersect1d(keys, other_keys, assume_unique=True, return_indices=True)
    before, after = batches[here], other_batches[there]
    if len(np.unique(before)) < 3 or len(here) < 0.05 * len(first.keys) or _pairs(before) < 2 * _ENOUGH:
        return None
    return _pairs(before * (after.max() + 1) + after) / _pairs(before)


def _pairs(groups: np.ndarray) -> int:
    sizes = np.unique(groups, return_counts=True)[1]
    return int(np.sum(sizes * (sizes - 1) // 2))


def _without_twins(one: Pass) -> tuple[np.ndarray, np.ndarray]:
    keys, where, counts = np.unique(one.keys, return_index=True, return_counts=True)
    return keys[counts == 1], one.batches[where[counts == 1]]


def _split_stream(stream: Pass) -> list[Pass]:
    """Cut where the stream's opening comes again, or else after as many examples as there are distinct ones."""
    keys = stream.keys
    starts = np.flatnonzero(keys[: len(keys) // 2 + 1] == keys[0])[1:]
    repeats = (int(start) for start in starts if np.array_equal(keys[start : start + _ENOUGH], keys[:_ENOUGH]))
    length = min(next(repeats, len(keys)), len(keys) // 2)
    if not np.array_equal(keys[:length], keys[length : 2 * length]):
        length = min(len(np.unique(keys)), len(keys) // 2)
    return [Pass(keys[part], stream.batches[part]) for part in (slice(length), slice(length, 2 * length))]


def _looks_shuffled(labels: np.ndarray) -> bool:
    """A sampler that takes the classes in turn repeats its labels, yet draws new examples."""
    if len(labels) < 100:
        return False
    periods = range(1, min(len(labels) // 4, 1024))
    return all(np.mean(labels[period:] == labels[:-period]) < 0.9 for period in periods)
