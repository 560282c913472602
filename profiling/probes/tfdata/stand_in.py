"""A stand-in for a pipeline, which runs as the real one does from its second epoch on.

Waiting for a real cache to fill could take hours and all the memory. So a part of it is filled, and read in a loop.
"""

import functools
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import tensorflow as tf

from dsource.pipeline.lengths import Filling, filling_of, finite_length
from dsource.pipeline.tfdata.copies import Copier
from dsource.pipeline.tfdata.hooks import set_site, site_of
from dsource.pipeline.tfdata.rebuild import OpaqueStageError
from dsource.pipeline.tfdata.sizes import Sizes, bytes_in, markers
from dsource.pipeline.tfdata.stage import TfStage, read_pipeline, unwrap
from dsource.reading import LimitedPass, pulsing

_MOST_STORED_BYTES = 256 * 2**20
_FILL_PIECES = 64
_SCAFFOLD = "dsource_scaffold"


@dataclass(frozen=True)
class StoredPart:
    dataset: tf.data.Dataset  # as long as the whole
    store: tf.data.Dataset  # the filled cache or snapshot inside it
    fill_ms_per_element: float

    @property
    def is_looped(self) -> bool:
        return self.dataset is not self.store


def stored_part(
    source: tf.data.Dataset,
    length: int | None,
    seconds: float,
    store: Callable[[tf.data.Dataset], tf.data.Dataset] = lambda part: part.cache(),
) -> StoredPart:
    """Store as much of a harmless `source` as takes about `seconds`, and loop it to `length`, or for ever if None."""
    count = _affordable_elements(source, seconds)
    part = source.take(count, name=_SCAFFOLD)
    stored = store(part)
    set_site(part, site_of(stored))
    # In pieces, since a `next()` from Python costs more than many elements do, and a stall must still be noticed.
    pieces = iter(markers(stored).batch(max(1, count // _FILL_PIECES)))
    start = time.perf_counter()
    found = sum(map(len, pulsing(pieces)))
    fill_ms = (time.perf_counter() - start) * 1000 / max(found, 1)
    looped = stored
    if found == count and found != length:
        looped = stored.repeat(name=_SCAFFOLD)
        set_site(looped, site_of(stored))
        if length:
            looped = looped.take(length, name=_SCAFFOLD)
            set_site(looped, site_of(stored))
    return StoredPart(looped, stored, fill_ms)


def _affordable_elements(source: tf.data.Dataset, seconds: float) -> int:
    """Return how many elements fit the time and the memory. It is one more than all, if all do."""
    pilot = LimitedPass(source, seconds=seconds / 5)
    count, size = 0, 1
    for count, element in enumerate(pilot, 1):
        if count <= 8:
            size = max(size, bytes_in(element))
    wanted = 4 * (count - 1) if pilot.limit else count + 1
    return max(2, min(wanted, _MOST_STORED_BYTES // size))


def is_scaffold(stage: TfStage) -> bool:
    """Return whether `stored_part` added the stage, which is then no part of the user's pipeline."""
    return stage.arguments.get("name") == _SCAFFOLD


@dataclass(frozen=True)
class StandIn:
    dataset: tf.data.Dataset
    parts: tuple[StoredPart, ...] = ()
    cold_stores: tuple[TfStage, ...] = ()  # left out, since they never fill
    may_be_filling: bool = False  # a store could not be replaced, so a whole epoch must run first

    @functools.cached_property
    def root(self) -> TfStage:
        return read_pipeline(self.dataset)

    @property
    def is_looped(self) -> bool:
        return any(part.is_looped for part in self.parts)

    def filling_ms(self, elements_per_batch: Mapping[TfStage, float]) -> float:
        """Return the time for a batch while the stores fill, given the elements of the stages that still run."""
        stages = {stage.node: stage for stage in self.root.walk()}
        total = 0.0
        for part in self.parts:
            store = stages[unwrap(part.store)]
            ms = part.fill_ms_per_element
            for stage in (store, *self.root.downstream(store)):  # A store ahead of another no longer runs.
                ms *= stage.arguments.get("batch_size", 1)
                if stage in elements_per_batch:
                    total += ms * elements_per_batch[stage]
                    break
        return total


def second_epoch(root: TfStage, copier: Copier, seconds: float, steps: int | None = None) -> StandIn:
    """Return a harmless copy whose caches and snapshots have been filled for about `seconds` in all.

    One that the first `steps` batches do not fill is left out.
    """
    stores = [stage for stage in root.walk() if stage.traits.stores and not stage.is_finished]
    sizes = Sizes(copier, seconds / 4)
    reader = root
    if steps:
        reader = TfStage(kind="take", dataset=root.dataset, inputs=(root,), arguments={"count": steps})
    filling = [stage for stage in stores if filling_of(reader, stage, sizes.measure) is not Filling.NEVER]
    parts: list[StoredPart] = []

    def edit(stage: TfStage, inputs: list[tf.data.Dataset]) -> tf.data.Dataset | None:
        if stage in filling:
            length, share = _length_through(root, stage), seconds / len(filling)
            parts.append(stored_part(inputs[0], length, share, lambda part: copier.copy_stage(stage, [part])))
            return parts[-1].dataset
        # TensorFlow throws away a store that is not read to its end, so every epoch is a first one.
        if stage in stores or _hides_refills(root, stage):
            return inputs[0]
        return None

    try:
        dataset = copier.copy(root, edit)
    except OpaqueStageError:
        return StandIn(copier.copy(root), may_be_filling=bool(filling))
    return StandIn(dataset, tuple(parts), tuple(stage for stage in stores if stage not in filling))


def instant_dataset() -> tf.data.Dataset:
    """Return an endless Dataset that always has an element ready."""
    options = tf.data.Options()
    options.autotune.enabled = False  # Deleting the iterator could wait seconds for the autotuner to wake.
    return tf.data.Dataset.from_tensors((0.0, 0.0)).repeat().prefetch(2).with_options(options)


def _length_through(root: TfStage, store: TfStage) -> int | None:
    """Return the store's length, which only a later `assert_cardinality` may state."""
    for stage in (store, *root.downstream(store)):
        if not stage.traits.is_one_for_one:
            break
        if finite_length(stage) is not None:
            return finite_length(stage)
    return None


def _hides_refills(root: TfStage, stage: TfStage) -> bool:
    """Return whether it is a final `repeat()`, which hides the epoch starts at which a shuffle buffer fills again."""
    if stage.kind != "repeat" or stage.stated_length != math.inf or stage.inputs[0].kind == "shuffle":
        return False
    for later in root.downstream(stage):
        if not (later.kind == "map" or later.traits.is_transparent) or later.kind == "assert_cardinality":
            return False
    return (finite_length(stage.inputs[0]) or 0) > 8 and any(stage.data_stages("shuffle"))
