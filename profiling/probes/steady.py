"""A stand-in for a pipeline that runs as the real one does from its second epoch on.

Waiting for a real cache to fill could take hours and all the memory, and would write to the user's cache files.
"""

import itertools
import time
from dataclasses import dataclass, field
from pathlib import Path

import tensorflow as tf

from dsource import nest
from dsource.pipeline.tfdata.hooks import set_site
from dsource.pipeline.tfdata.rebuild import OpaqueStageError, rebuild, transform
from dsource.pipeline.tfdata.stage import Stage
from dsource.profiling.watchdog import Pulse

_MAX_CACHED_BYTES = 256 * 2**20
_FILL_PIECES = 64
_SCAFFOLD = "dsource_scaffold"
_KEEP_EPOCHS = {"map", "prefetch", "with_options"}


@dataclass
class StandIn:
    dataset: tf.data.Dataset
    fill_ms_per_element: list[float] = field(default_factory=list)  # for each cache that was filled, in flow order
    partly_filled: bool = False
    may_be_filling: bool = False  # a cache could not be replaced, so the pipeline must run a whole epoch first


def is_scaffold(stage: Stage) -> bool:
    """Whether the stage is dsource's own, and so no part of the user's pipeline."""
    return stage.arguments.get("name") == _SCAFFOLD


def steady_stand_in(root: Stage, seconds: float, folder: Path, pulse: Pulse) -> StandIn:
    """Each cache is filled for about `seconds`. File caches are written to `folder`."""
    result = StandIn(root.dataset, may_be_filling=any(stage.kind == "snapshot" for stage in root.walk()))
    caches = [stage for stage in root.walk() if stage.kind == "cache" and not _is_on_disk(stage)]

    def edit(stage: Stage, inputs: list[tf.data.Dataset]) -> tf.data.Dataset | None:
        if stage in caches and _never_fills(root, stage):
            return inputs[0]
        if stage in caches:
            file = str(folder / f"cache{caches.index(stage)}") if stage.arguments.get("filename") else ""
            return _filled(stage, inputs[0], file, seconds / len(caches), pulse, result)
        return inputs[0] if _hides_refills(root, stage) else None

    try:
        result.dataset = transform(root, edit)
    except OpaqueStageError:
        return StandIn(root.dataset, may_be_filling=bool(caches))
    return result


def _filled(
    stage: Stage, source: tf.data.Dataset, file: str, seconds: float, pulse: Pulse, result: StandIn
) -> tf.data.Dataset:
    count = _affordable_elements(source, seconds, pulse)

    def as_part_of_the_cache(dataset: tf.data.Dataset) -> tf.data.Dataset:
        set_site(dataset, stage.site)
        return dataset

    cached = rebuild(stage, [as_part_of_the_cache(source.take(count, name=_SCAFFOLD))], filename=file)
    # In pieces, since a `next()` from Python costs more than many elements do, and a stall must still be noticed.
    pieces = cached.map(tf.autograph.experimental.do_not_convert(lambda *_: 0))
    reading = iter(pieces.batch(max(1, count // _FILL_PIECES)))
    start, found = time.perf_counter(), 0
    for piece in reading:
        pulse()
        found += len(piece)
    result.fill_ms_per_element.append((time.perf_counter() - start) * 1000 / max(found, 1))
    if found < count or found == stage.length:
        return cached
    result.partly_filled = True
    repeated = as_part_of_the_cache(cached.repeat(name=_SCAFFOLD))
    return as_part_of_the_cache(repeated.take(stage.length, name=_SCAFFOLD)) if stage.length > 0 else repeated


def _affordable_elements(source: tf.data.Dataset, seconds: float, pulse: Pulse) -> int:
    start = count = size = 0.0
    for count, element in enumerate(source, 1):
        pulse()
        if count == 1:
            start = time.perf_counter()
        if count <= 8:
            size = max(size, sum(map(_size, nest.flatten(element))))
        if (elapsed := time.perf_counter() - start) > seconds / 5 and count > 1:
            return max(2, int(min(count * 0.8 * seconds / elapsed, _MAX_CACHED_BYTES / max(size, 1))))
    return max(2, int(min(count + 1, _MAX_CACHED_BYTES / max(size, 1))))


def _size(leaf: object) -> int:
    tensors = [part for part in tf.nest.flatten(leaf, expand_composites=True) if tf.is_tensor(part)]
    return sum(
        int(tf.reduce_sum(tf.strings.length(part))) if part.dtype == tf.string else int(tf.size(part)) * part.dtype.size
        for part in tensors
    )


def _is_on_disk(cache: Stage) -> bool:
    filename = cache.arguments.get("filename")
    return bool(filename) and tf.io.gfile.exists(f"{filename}.index")


def _never_fills(root: Stage, cache: Stage) -> bool:
    """TensorFlow throws away a cache that is not read to its end, so every epoch is a first one."""
    if cache.length == tf.data.INFINITE_CARDINALITY:
        return True
    downstream = itertools.takewhile(lambda stage: stage.kind != "repeat", reversed(root.path_to(cache)[:-1]))
    for stage in downstream:
        if stage.kind == "shuffle" and stage.arguments["buffer_size"] > stage.inputs[0].length > 0:
            return False
        if stage.kind == "take" and 0 <= stage.arguments.get("count", -1) < stage.inputs[0].length:
            return True
    return False


def _hides_refills(root: Stage, stage: Stage) -> bool:
    """A final `repeat()` hides the epoch starts at which a shuffle buffer is filled again."""
    if stage.kind != "repeat" or stage.arguments.get("count") != -1 or stage.inputs[0].kind == "shuffle":
        return False
    is_final = all(each.kind in _KEEP_EPOCHS for each in root.path_to(stage)[:-1])
    return is_final and stage.inputs[0].length > 8 and any(each.kind == "shuffle" for each in stage.walk())
