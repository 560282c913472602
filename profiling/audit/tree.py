"""What follows from the shape of a stage tree: lengths, batches, splits, and which caches ever fill."""

from __future__ import annotations

import gc
import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dsource.elements import is_tf_dataset

if TYPE_CHECKING:
    from dsource.pipeline.tfdata.stage import Stage

BATCHES = ("batch", "padded_batch")
SPLITS = ("take", "skip", "shard")
ONE_FOR_ONE = ("map", "shuffle", "cache", "prefetch", "with_options", "assert_cardinality")
_INFINITE = -1


def data_inputs(stage: Stage) -> tuple[Stage, ...]:
    """The inputs without the selector of `sample_from_datasets`."""
    return stage.inputs[1:] if stage.kind == "sample_from_datasets" else stage.inputs


def stages(root: Stage, *kinds: str) -> Iterator[Stage]:
    """The stages that carry data, of these kinds if any are given, in the order that it flows."""
    for feeder in data_inputs(root):
        yield from stages(feeder, *kinds)
    if not kinds or root.kind in kinds:
        yield root


def trunk(root: Stage) -> list[Stage]:
    """One chain from a source to `root`. Where branches meet, it follows the first that holds more than counters."""
    feeders = data_inputs(root)
    counters = ("range", "random")
    main = next((feeder for feeder in feeders if next(stages(feeder)).kind not in counters), None)
    return [*trunk(main or feeders[0]), root] if feeders else [root]


def downstream(root: Stage, stage: Stage) -> list[Stage]:
    """The stages that read `stage`, nearest first."""
    return root.path_to(stage)[-2::-1]


def is_endless(stage: Stage) -> bool:
    if stage.length != -2:
        return stage.length == _INFINITE
    if stage.kind in ("take", "take_while"):
        return False
    if stage.kind == "repeat" and stage.arguments.get("count") == -1:
        return True
    if stage.kind == "sample_from_datasets" and not is_endless(stage.inputs[0]):
        return False
    endless = [is_endless(feeder) for feeder in data_inputs(stage)]
    if stage.kind == "zip" or stage.arguments.get("stop_on_empty_dataset"):
        return all(endless)
    return any(endless) or (stage.inner is not None and is_endless(stage.inner))


def batching(root: Stage) -> Stage | None:
    """The stage that makes the batches which `root` yields."""
    for stage in reversed(trunk(root)):
        if stage.kind in BATCHES:
            return stage
        if stage.kind not in (*ONE_FOR_ONE, *SPLITS, "repeat", "zip", "filter"):
            break
    return None


def pass_length(root: Stage) -> int | None:
    """The examples in one pass over the data that an endless pipeline repeats, if its tree says."""
    for stage in reversed(trunk(root)):
        if stage.length >= 0:
            batch = batching(stage)
            return batch.inputs[0].length if batch and batch.inputs[0].length >= 0 else stage.length
        if stage.kind not in (*ONE_FOR_ONE, *BATCHES, "repeat", "zip"):
            break
    return None


def demand(root: Stage, stage: Stage) -> tuple[float, Stage | None]:
    """The most elements that one epoch of `root` asks of `stage`, and the stage that sets this limit."""
    count, limiter = math.inf, None
    path = root.path_to(stage)
    for reader, feeder in itertools.pairwise(path):
        arguments = reader.arguments
        if reader.kind == "take" and 0 <= arguments.get("count", -1) < count:
            count, limiter = arguments["count"], reader
        elif reader.kind in BATCHES:
            count *= arguments.get("batch_size", math.inf)
        elif reader.kind == "skip":
            count += arguments["count"] if arguments.get("count", -1) >= 0 else math.inf
        elif reader.kind == "shuffle":
            count += arguments["buffer_size"] - 1 if arguments.get("buffer_size", -1) > 0 else math.inf
        elif reader.kind == "prefetch":
            count += max(arguments.get("buffer_size", 0), 2)
        elif reader.kind == "zip":
            shortest = min((other.length for other in reader.inputs if other.length >= 0), default=math.inf)
            if shortest + 1 < min(count, feeder.length):
                count, limiter = shortest + 1, reader
        elif reader.kind not in (*ONE_FOR_ONE, "take", "repeat"):
            count = math.inf
    return count, limiter if count < math.inf else None


def fills(root: Stage, cache: Stage) -> bool:
    """Whether an epoch completes this cache. One of unknown length is trusted to, unless it is read only in part."""
    wanted = demand(root, cache)[0]
    return not is_endless(cache) and (wanted == math.inf or 0 <= cache.length <= wanted)


def cache_after(root: Stage, stage: Stage) -> Stage | None:
    """The first cache that replays what `stage` gave in the first epoch. One inside a function lasts for one call."""
    outer = list(root.walk())
    later = (other for other in downstream(root, stage) if other.kind == "cache" and other in outer)
    return next((cache for cache in later if fills(root, cache)), None)


def has_other_readers(root: Stage, cache: Stage) -> bool:
    """For a cache that is read only in part: whether another Dataset reads it too, as a split's other half does."""
    limiter = demand(root, cache)[1]
    if limiter is None:
        return False
    own = {id(member.dataset) for member in root.walk()}
    shared = {id(member.dataset) for member in limiter.path_to(cache)[1:]}
    alive = gc.get_objects()
    kinds = {kind for kind, one in {type(found): found for found in alive}.items() if is_tf_dataset(one)}
    others = [found for found in alive if type(found) in kinds and id(found) not in own]
    return any(id(value) in shared for other in others for value in vars(other).values())
