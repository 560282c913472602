"""Workers or shards that each yield the whole stream."""

import itertools

import numpy as np

from dsource.profiling.audit.epoch import Epoch
from dsource.profiling.audit.evidence import Evidence, ModeData
from dsource.profiling.audit.labels import classes_in
from dsource.profiling.audit.lines import line_like
from dsource.profiling.audit.near_copies import likely_share
from dsource.profiling.audit.registry import APPLIED, CannotTell, Fault, Outcomes, Suspicion, check
from dsource.profiling.audit.workers import stream_workers

_FIX = (
    "Give each worker or shard its own part: in an IterableDataset, keep every `num_workers`-th example from "
    "`torch.utils.data.get_worker_info().id` on, and in tf.data use `shard`."
)
_LEAST_DISTINCT = 24


@check("repeated-examples")
def repeated_examples(evidence: Evidence) -> Outcomes:
    for data in evidence.labelled:
        # Where the graph has a counted `repeat`, it is meant.
        if any(stage.kind == "repeat" and stage.arguments.get("count") != -1 for stage in data.root.walk(inner=True)):
            continue
        workers = stream_workers(data)
        times = _times_each(data.first)
        if not any(data.root.data_stages("concatenate")):  # That may add an augmented copy on purpose.
            times = max(times, _times_each(data.identities[0]))
        message = None
        if times > 1 and not data.endless:
            message = f"An epoch has {data.first.count:,} {data.mode} examples, but each of them comes {times} times."
        elif _batches_come_again(data):
            message = f"Each {data.mode} batch is followed by another with the same examples, or the same labels."
        elif workers > 1 and _workers_share_pictures(data, workers):
            message = f"Most {data.mode} pictures of one worker are near copies of those of another."
        elif not data.seen_all:
            yield CannotTell("no repeats were found, but only part of the data was read")
        elif len(np.unique(data.first.whole_keys)) >= _LEAST_DISTINCT and not data.endless:
            yield APPLIED
        if message is None:
            continue
        kind: type[Fault] = Suspicion
        if workers > 1 and not line_like(data, "get_worker_info"):
            message += f" The loader has {workers} workers, and each runs the whole of `__iter__`."
            if times == workers:
                kind = Fault
        yield kind(message, _FIX, data.root.trunk()[0], data.mode, line_like(data, r"\.interleave\("))


def _times_each(epoch: Epoch) -> int:
    """Return how often every example comes. Oversampling and sampling with replacement repeat them unevenly."""
    counts = np.unique(epoch.whole_keys, return_counts=True)[1]
    if not epoch.complete or len(counts) < _LEAST_DISTINCT:
        return 1
    times = int(np.bincount(counts).argmax())
    # Each worker may drop its own last batch, and the data may have a few duplicates of its own.
    if np.mean(counts == times) > 0.9:
        return times
    return 1


def _batches_come_again(data: ModeData) -> bool:
    """Return whether batches come in runs of equal ones. The labels show it where augmentation hides the examples."""
    epoch = data.first
    if not data.batched or len(epoch.batch_sizes) < 8 or max(epoch.batch_sizes) < 8:
        return False
    for values in [epoch.whole_keys, *(classes.values for classes in classes_in(epoch, data.declared).values())]:
        batches = [tuple(batch.tolist()) for batch in np.split(values, np.cumsum(epoch.batch_sizes)[:-1])[:200]]
        is_repeat = np.array([one == other for one, other in itertools.pairwise(batches)])
        is_mixed = np.mean(values[1:] != values[:-1]) > 0.25
        # Classes that take turns make only a few different batches.
        is_varied = len(set(batches)) >= max(4, 0.9 * np.sum(~is_repeat))
        if is_mixed and is_varied and is_repeat.mean() >= 0.45:
            return True
    return False


def _workers_share_pictures(data: ModeData, workers: int) -> bool:
    """Compare what two workers gave, for a stream that is both shuffled and augmented. They take turns by batch."""
    for path in data.sample.input_pictures:
        thumbnails = data.first.sketches.thumbnails(path)
        if thumbnails is not None and data.first.complete:
            worker = data.first.batch_numbers[: len(thumbnails)] % workers
            if np.sum(worker == 1) >= 64:
                return likely_share(thumbnails[worker == 0], thumbnails[worker == 1]) > 0.6
    return False
