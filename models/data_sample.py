"""A bounded look at the data: what a network needs to know that the specs leave open."""

import dataclasses
import sys
import time
from collections.abc import Iterator, Sequence

import numpy as np

from dsource import Spec, elements, nest
from dsource.infer import spec_of_value
from dsource.inputs import Inputs
from dsource.nest import Batch, Element, Specs

# For training and scoring. It is longer than when profiling, since a class that is missed stops the run later.
SAMPLE_SECONDS = 5
_MAX_EXAMPLES = 100_000
_MAX_LABEL_BYTES = 64 * 2**20
# A generator that cannot start again has to keep what is read from it.
_MAX_HELD_BATCHES = 64


@dataclasses.dataclass(frozen=True)
class DataSample:
    feature_specs: Specs  # a nest of Spec for one example, with None for the sizes that varied
    sizes_may_vary: bool  # whether the source leaves a size open, even if it was the same in all that was read
    label_specs: Specs
    first_batch: tuple[Element, Element]
    labels: list[np.ndarray]  # all that were read: for each leaf of `label_specs`, rows that hold its last axis
    is_whole_epoch: bool


def read_sample(inputs: Inputs, *, seconds: float) -> DataSample:
    """Read one batch, then more for up to `seconds` unless the labels' classes are declared."""
    with inputs.explaining_errors():
        return inputs.run(lambda: _read_sample(inputs, seconds))


def declared_classes(spec: Spec) -> int | None:
    if spec.class_names:
        return len(spec.class_names)
    if spec.value_range and spec.dtype.kind in "iu":
        return int(spec.value_range[1]) + 1
    return None


def _read_sample(inputs: Inputs, seconds: float) -> DataSample:
    declared_features, declared_labels, _ = elements.unpack(inputs.declared_spec)
    if declared_labels is not None and all(map(declared_classes, nest.flatten(declared_labels))):
        seconds = 0

    first = None
    shapes, labels = set(), []
    examples = label_bytes = 0
    is_whole_epoch = not inputs.loader.is_one_shot
    for batch in _batches(inputs):
        x, y, _ = elements.unpack(batch)
        if first is None:
            first, deadline = (x, y), time.monotonic() + seconds
        shapes.add(tuple(elements.shape_of(leaf)[1:] for leaf in nest.flatten(x)))
        labels.append([_label_rows(leaf) for leaf in nest.flatten(y)])
        examples += elements.batch_length(x) or 1
        label_bytes += sum(rows.nbytes for rows in labels[-1])
        if y is None or examples >= _MAX_EXAMPLES or label_bytes > _MAX_LABEL_BYTES or time.monotonic() >= deadline:
            is_whole_epoch = False
            break
    if first is None:
        raise elements.empty_error()

    x, y = first
    features = map(_feature_spec, nest.flatten(x), _example_specs(x, declared_features), zip(*shapes, strict=True))
    stated = declared_features or elements.unpack(getattr(inputs.batches, "element_spec", None))[0]
    return DataSample(
        feature_specs=nest.pack_as(x, features),
        sizes_may_vary=any(_leaves_a_size_open(spec, inputs.is_batched) for spec in nest.flatten(stated)),
        label_specs=nest.pack_as(y, _example_specs(y, declared_labels)),
        first_batch=first,
        labels=[_joined(column) for column in zip(*labels, strict=True)],
        is_whole_epoch=is_whole_epoch,
    )


def _batches(inputs: Inputs) -> Iterator[Element]:
    """Yield NumPy batches. A single example becomes a batch of one."""
    is_batched = inputs.is_batched
    count = _MAX_HELD_BATCHES if inputs.loader.is_one_shot else sys.maxsize
    for element in elements.first_elements(inputs.batches, count):
        if is_batched:
            yield element
        else:
            yield nest.map_structure(lambda leaf: leaf[None], element)


def _example_specs(batch: Batch, declared: Specs) -> list[Spec]:
    """Return one example's specs: shapes and dtypes from the batch, ranges and class names as declared."""

    def example_spec(leaf: Element, stated: Spec) -> Spec:
        found = spec_of_value(leaf)
        return dataclasses.replace(stated, shape=found.shape[1:], dtype=found.dtype, layout=found.layout)

    return nest.flatten(nest.map_structure(example_spec, batch, declared or nest.map_structure(spec_of_value, batch)))


def _leaves_a_size_open(spec: Specs, is_batched: bool) -> bool:
    return getattr(spec.shape, "rank", 0) is None or None in tuple(spec.shape)[is_batched:]


def _feature_spec(batch: Batch, spec: Spec, shapes: Sequence[tuple[int | None, ...]]) -> Spec:
    """Return the spec with None for the sizes that differ among `shapes`, and the range of pixels if it fits."""
    shape = tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=False))
    value_range = spec.value_range
    is_numeric = spec.layout == "dense" and spec.dtype.kind in "if" and batch.size > 0
    # Decoding and resizing leave pixels as floats from 0 to 255.
    if not value_range and is_numeric and batch.min() >= 0 and 10 < batch.max() < 256:
        value_range = (0, 255)
    return dataclasses.replace(spec, shape=shape, value_range=value_range)


def _label_rows(labels: Element) -> np.ndarray:
    if elements.is_ragged(labels):
        labels = labels.flat_values
    array = np.asarray(labels)
    if array.ndim > 1:
        return array.reshape(-1, array.shape[-1])
    return array.reshape(-1, 1)


def _joined(batches: Sequence[np.ndarray]) -> np.ndarray:
    if len({rows.shape[1] for rows in batches}) > 1:
        return np.concatenate([rows.reshape(-1, 1) for rows in batches])
    return np.concatenate(batches)
