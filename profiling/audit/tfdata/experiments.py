"""Reading parts and variants of a tf.data pipeline: to find a stage, to try a map, or to see examples without it."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from dsource import nest
from dsource.errors import DsourceError
from dsource.inputs import Inputs
from dsource.pipeline.lengths import Length, batching, store_after
from dsource.pipeline.randomness import holds_a_draw, reshuffles, shuffles
from dsource.pipeline.stage import Stage
from dsource.pipeline.tfdata.loader import TfLoader
from dsource.pipeline.tfdata.rebuild import OpaqueStageError
from dsource.pipeline.tfdata.sizes import Sizes
from dsource.pipeline.tfdata.stage import TfStage, read_pipeline, yields_datasets
from dsource.profiling.audit.epoch import Epoch, EpochReader, Keeping
from dsource.profiling.audit.pipeline import (
    Budget,
    Forecast,
    ReadEpochs,
    UnreadableError,
    Variant,
    Variation,
    maps,
    splits,
)
from dsource.profiling.audit.tfdata.buffers import FittedCopy, forecast
from dsource.profiling.audit.tfdata.graph import TfGraph, as_tf

_TRIED_EXAMPLES, _TRIED_BATCHES = 256, 48
_COUNTING_SHARE = 0.2  # of the time that reading an epoch may take
_SHORT_TEXT = 32
_unconverted = tf.autograph.experimental.do_not_convert


class TfExperiments(TfGraph):
    """Make one for every mode before any of them reads, and then call `fit_copy`."""

    def __init__(self, inputs: Inputs, reader: EpochReader, budget: Budget) -> None:
        assert isinstance(inputs.loader, TfLoader)
        super().__init__(inputs.root)
        if yields_datasets(self.root.dataset):
            raise DsourceError(f"The {inputs.mode} data yields data sets, not arrays. Add a flat_map after window.")
        self._inputs, self._loader, self._reader, self._budget = inputs, inputs.loader, reader, budget
        self._copier = inputs.loader.copier
        self._sizes = Sizes(self._copier, _COUNTING_SHARE * reader.duration, inputs.run)
        self._copy: FittedCopy | None = None
        # Now, as a prefetching thread could use the generators, and an experiment would count as another reader.
        inputs.run(lambda: (self.baked, self.shared_stores))

    def fit_copy(self) -> None:
        self._copy = self._fitted(self.root)
        self._inputs.batches, self.distortion = self._copy.dataset, self._copy.distortion
        if self._copy.is_cut:
            self._loader.running = read_pipeline(self._copy.dataset)

    def forecast(self, stage: Stage, *, may_read: bool = False) -> Forecast | None:
        return forecast(as_tf(stage), self._sizes if may_read else Sizes())

    def length(self, stage: Stage) -> Length:
        return self._sizes.length(as_tf(stage))

    def was_held_whole(self, stage: Stage) -> bool:
        return self._copy is not None and not self._copy.plan_of(as_tf(stage)).is_cut

    def read_at(
        self, stage: Stage, most: int | None = None, *, unshuffled: bool = False, keeping: Keeping = "nothing"
    ) -> Epoch | None:
        with _allowed_to_fail():
            if unshuffled:
                dataset = self._copier.unbuffered(as_tf(stage))
            else:
                dataset = self._copy and self._copy.up_to(as_tf(stage))
            if dataset is not None:
                return self._read(dataset, batched=batching(stage) is not None, most=most, keeping=keeping)
        return None

    @functools.cached_property
    def varying(self) -> dict[Stage, Variation | None]:
        found: dict[Stage, Variation | None] = {}
        outer = set(self.root.walk())
        for stage in maps(self.root):
            variation = None
            if stage in outer and (self.augments(stage) or stage.effects.runs_python):
                with _allowed_to_fail():
                    variation = self._try_twice(as_tf(stage))
            if variation is None and self.augments(stage):
                found[stage] = None
            elif variation and variation.changed:
                found[stage] = variation
        return found

    def without_augmentation(self, read: ReadEpochs) -> Variant | None:
        random = {*self.varying, *self.baked}
        found = [stage for stage in self.root.data_stages("map") if stage in random or self.augments_from_seed(stage)]
        return self._variant(found, read)

    def without_preprocessing(self, read: ReadEpochs) -> Variant | None:
        return self._variant(self._removable_maps(self.root), read)

    def _fitted(self, root: TfStage) -> FittedCopy:
        return FittedCopy(root, self._copier, self._sizes, self._budget, self._inputs.timeout)

    def _read(
        self, dataset: tf.data.Dataset, *, batched: bool, most: int | None = None, keeping: Keeping = "nothing"
    ) -> Epoch:
        return self._inputs.run(lambda: self._reader.read(dataset, batched=batched, most=most, keeping=keeping))

    def _try_twice(self, stage: TfStage) -> Variation | None:
        if self._copy is None:
            return None
        feeder = stage.inputs[0]
        count = _TRIED_BATCHES if batching(feeder) else _TRIED_EXAMPLES
        sample = (self._copier.unbuffered(feeder) or self._copy.up_to(feeder)).take(count)
        twice = _unconverted(lambda element: tf.data.Dataset.from_tensors(element).repeat(2))
        doubled = tf.data.Dataset.zip((sample,)).flat_map(twice)
        seen = self._read(self._copier.copy_stage(stage, [doubled]), batched=False)
        pairs = seen.count // 2
        if not pairs:
            return None

        def changed(values: np.ndarray) -> int:
            return int(np.sum(values[0 : 2 * pairs : 2] != values[1 : 2 * pairs : 2]))

        # Python that returns another label for the same input chooses or makes up examples; it does not augment them.
        if stage.effects.runs_python and any(changed(label["low"]) for label in seen.of_role("labels")):
            return Variation(0, pairs)
        return Variation(changed(seen.keys), pairs)

    def _variant(self, unwanted: list[TfStage], read: ReadEpochs) -> Variant | None:
        pinned: set[Stage] = set()
        for stage in _stages_not_to_copy_again(self.root):
            pinned.update(stage.walk())
        left_out = [stage for stage in unwanted if stage not in pinned]
        if not left_out:
            return None
        with _allowed_to_fail():
            # It is fitted anew because its elements may be far larger, as before a crop.
            copy = self._fitted(read_pipeline(_example_part(self._without_maps(set(left_out)))))
            if self.distortion or not copy.distortion:
                return Variant(copy.dataset, read(copy.dataset), left_out[0], self._has_content(left_out[0].inputs[0]))
        return None

    def _without_maps(self, left_out: set[TfStage]) -> tf.data.Dataset:
        """Return a copy without these maps, and without later ones whose input then has another spec."""

        def edit(stage: TfStage, inputs: list[tf.data.Dataset]) -> tf.data.Dataset | None:
            is_reshaped = [new.element_spec for new in inputs] != [old.dataset.element_spec for old in stage.inputs]
            if stage.kind == "map" and (stage in left_out or is_reshaped):
                return inputs[0]
            if is_reshaped and stage.traits.reads_values:
                raise OpaqueStageError(stage)
            if is_reshaped and stage.traits.batches:
                batch = inputs[0].ragged_batch
                if all(spec.shape.is_fully_defined() for spec in nest.flatten(inputs[0].element_spec)):
                    batch = inputs[0].batch
                return batch(stage.arguments["batch_size"], stage.arguments.get("drop_remainder", False))
            return None

        untouched = {stage.dataset for stage in self.root.walk() if left_out.isdisjoint(stage.walk())}
        copies = {dataset: copy for dataset, copy in self._budget.copies.items() if dataset in untouched}
        return self._copier.copy(self.root, edit, copies)

    def _removable_maps(self, stage: TfStage) -> list[TfStage]:
        """Return the maps that come after the examples have their content, and after every stage that looks at them."""
        if (stage.traits.reads_values and stage.kind != "map") or stage.effects.permutes:
            return []
        found = []
        for feeder in stage.data_inputs:
            found += self._removable_maps(feeder)
        if stage.kind == "map" and (found or self._has_content(stage.inputs[0])):
            found.append(stage)
        return found

    def _has_content(self, stage: TfStage) -> bool:
        """Return whether equal elements here are the same example. Each split has its own indices and bare names."""
        specs = [spec for spec in nest.flatten(stage.dataset.element_spec) if hasattr(spec, "dtype")]
        batch_axes = int(batching(stage) is not None)
        if len(specs) >= 4 or any(spec.dtype != tf.string and (spec.shape.rank or 0) > batch_axes for spec in specs):
            return True
        if any(spec.dtype == tf.string for spec in specs):
            with _allowed_to_fail():
                return self._inputs.run(lambda: any(map(_is_content, _first_texts(self._copier.unbuffered(stage)))))
        return False


@contextlib.contextmanager
def _allowed_to_fail() -> Iterator[None]:
    """An experiment builds a pipeline that the user never wrote, so its failure is no fault of theirs."""
    try:
        yield
    except DsourceError:  # The reader has stopped it.
        raise
    except (UnreadableError, OpaqueStageError, tf.errors.OpError, TypeError, ValueError, AttributeError):
        pass


def _stages_not_to_copy_again(root: Stage) -> Iterator[Stage]:
    """Yield the stages that answer from their files, or fix a split in a way that another copy would not repeat."""
    yield from (stage for stage in root.walk() if stage.is_finished)
    for split in splits(root):
        yield from (stage for stage in split.walk() if holds_a_draw(stage) and shuffles(stage))
        yield from filter(None, (store_after(root, shuffle) for shuffle in shuffles(split) if reshuffles(shuffle)))


def _example_part(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Return the example alone, where it is paired with a seed or an index as in `((x, y), seed)`."""
    spec = dataset.element_spec
    if not isinstance(spec, tuple):
        return dataset
    is_nested = [isinstance(part, tuple) for part in spec]
    if sorted(is_nested) != [False, True] or not nest.flatten(spec[is_nested.index(False)])[0].dtype.is_integer:
        return dataset
    return dataset.map(_unconverted(lambda *parts: parts[is_nested.index(True)]))


def _first_texts(dataset: tf.data.Dataset | None) -> Iterator[bytes]:
    for element in itertools.islice(dataset or (), 4):
        for leaf in tf.nest.flatten(element, expand_composites=True):
            if leaf.dtype == tf.string:
                yield from tf.reshape(leaf, [-1]).numpy()[:4]


def _is_content(text: bytes) -> bool:
    return len(text) > _SHORT_TEXT or b" " in text or b"\0" in text or os.path.exists(text)  # noqa: PTH110
