"""A bounded look at a source: what a network needs to know that the specs leave open."""

import dataclasses
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from dsource import DataSource, Mode, Spec, elements, nest
from dsource.infer import spec_of_value

_MAX_EXAMPLES = 100_000
_MAX_LABEL_BYTES = 64 * 2**20
# A generator that cannot start again has to keep what is read from it.
_MAX_HELD_BATCHES = 64


@dataclasses.dataclass(frozen=True)
class DataSample:
    feature_specs: Any
    """A nest of `Spec` for one example, with None for the sizes that varied."""
    sizes_may_vary: bool
    """Whether the source leaves a size open, even if it was the same in all that was read."""
    label_specs: Any
    first_batch: tuple[Any, Any]
    labels: list[np.ndarray]
    """All labels that were read: for each leaf of `label_specs`, rows that hold its last axis."""
    is_whole_epoch: bool
    is_batched: bool


def read_sample(source: DataSource, mode: Mode | str, batch_size: int | None, *, seconds: float) -> DataSample:
    """Read one batch, then more for up to `seconds` unless the labels' classes are declared."""
    mode = Mode(mode)
    data = source.get_inputs(mode, batch_size)
    is_batched = source._is_batched(mode, batch_size, data)
    declared = elements.unpack(source._declared_spec(mode, batch_size))
    if declared[1] is not None and all(map(declared_classes, nest.flatten(declared[1]))):
        seconds = 0

    first, shapes, labels, examples, size, is_whole_epoch = None, set(), [], 0, 0, not hasattr(data, "look_ahead")
    for batch in _batches(data, is_batched):
        x, y, _ = elements.unpack(batch)
        if first is None:
            first, deadline = (x, y), time.monotonic() + seconds
        shapes.add(tuple(elements.shape_of(leaf)[1:] for leaf in nest.flatten(x)))
        labels.append([_rows(leaf) for leaf in nest.flatten(y)])
        examples += elements.batch_length(x) or 1
        size += sum(rows.nbytes for rows in labels[-1])
        if y is None or examples >= _MAX_EXAMPLES or size > _MAX_LABEL_BYTES or time.monotonic() >= deadline:
            is_whole_epoch = False
            break
    if first is None:
        raise elements.empty_error()

    stated = declared[0] or elements.unpack(getattr(data, "element_spec", None))[0]
    features = zip(nest.flatten(first[0]), _specs(first[0], declared[0]), zip(*shapes, strict=True), strict=True)
    return DataSample(
        feature_specs=nest.pack_as(first[0], (_feature_spec(*feature) for feature in features)),
        sizes_may_vary=any(_leaves_a_size_open(spec, is_batched) for spec in nest.flatten(stated)),
        label_specs=nest.pack_as(first[1], _specs(first[1], declared[1])),
        first_batch=first,
        labels=[_joined(column) for column in zip(*labels, strict=True)],
        is_whole_epoch=is_whole_epoch,
        is_batched=is_batched,
    )


def declared_classes(spec: Spec) -> int | None:
    if spec.class_names:
        return len(spec.class_names)
    return int(spec.value_range[1]) + 1 if spec.value_range and spec.dtype.kind in "iu" else None


def _batches(data: Any, is_batched: bool) -> Iterator[Any]:
    for element in map(elements.to_numpy, _looking_ahead(data) if hasattr(data, "look_ahead") else data):
        yield element if is_batched else nest.map_structure(lambda leaf: leaf[None], element)


def _looking_ahead(data: Any) -> Iterator[Any]:
    for count in range(_MAX_HELD_BATCHES):
        yield from data.look_ahead(count + 1)[count:]


def _specs(batch: Any, declared: Any) -> list[Spec]:
    """One example's specs: shapes and dtypes from the batch, ranges and class names as declared."""

    def spec(leaf: Any, stated: Spec) -> Spec:
        found = spec_of_value(leaf)
        return dataclasses.replace(stated, shape=found.shape[1:], dtype=found.dtype, layout=found.layout)

    return nest.flatten(nest.map_structure(spec, batch, declared or nest.map_structure(spec_of_value, batch)))


def _leaves_a_size_open(spec: Any, is_batched: bool) -> bool:
    return getattr(spec.shape, "rank", 0) is None or None in tuple(spec.shape)[is_batched:]


def _feature_spec(batch: Any, spec: Spec, shapes: tuple[tuple[int | None, ...], ...]) -> Spec:
    shape = tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=False))
    # Decoding and resizing leave pixels as floats from 0 to 255.
    is_numeric = spec.layout == "dense" and spec.dtype.kind in "if" and batch.size > 0
    is_like_pixels = is_numeric and batch.min() >= 0 and 10 < batch.max() < 256
    value_range = spec.value_range or ((0, 255) if is_like_pixels else None)
    return dataclasses.replace(spec, shape=shape, value_range=value_range)


def _rows(labels: Any) -> np.ndarray:
    array = np.asarray(labels.flat_values if elements.is_ragged(labels) else labels)
    return array.reshape(-1, array.shape[-1] if array.ndim > 1 else 1)


def _joined(batches: tuple[np.ndarray, ...]) -> np.ndarray:
    if len({rows.shape[1] for rows in batches}) > 1:
        return np.concatenate([rows.reshape(-1, 1) for rows in batches])
    return np.concatenate(batches)
