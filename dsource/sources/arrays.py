"""Arrays in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dsource import elements, nest
from dsource.errors import DsourceError
from dsource.sources.indexed import IndexedSource
from dsource.sources.prepare import Preparation, checked_image_size, class_spec
from dsource.spec import Spec


class ArraySource(IndexedSource):
    """NumPy arrays, or nests of them, with one row per example.

    Args:
        validation_data: The eval mode: `x`, `(x, y)` or `(x, y, weight)`.
        class_names: By default the class numbers. Labels that are text are numbered in sorted order.
        rescale: Turn uint8 images into float32 in [0, 1] with a channel axis. Other features stay as they are.
        image_size: Resize images to this height and width.
        seed: Makes the sequence of training orders repeatable.
    """

    _missing_hint = "Pass validation_data for an eval mode."

    def __init__(
        self,
        features: Any,
        labels: Any = None,
        *,
        sample_weight: Any = None,
        validation_data: Any = None,
        class_names: Sequence[str] | None = None,
        image_size: int | tuple[int, int] | None = None,
        rescale: bool = True,
        flatten: bool = False,
        one_hot: bool = False,
        shuffle: bool = True,
        seed: int | None = None,
    ) -> None:
        splits = {"train": (features, labels, sample_weight)}
        if validation_data is not None:
            splits["val"] = elements.unpack(validation_data)
        preparation = Preparation(checked_image_size(image_size), rescale, flatten, one_hot)
        self._hold(splits, class_names, preparation, shuffle=shuffle, seed=seed)

    def _hold(
        self,
        splits: Mapping[str, tuple[Any, Any, Any]],
        class_names: Sequence[str] | None,
        preparation: Preparation,
        *,
        shuffle: bool,
        seed: int | None,
    ) -> None:
        self._arrays = {name: _as_arrays(parts) for name, parts in splits.items()}
        lengths = {name: _length(name, parts) for name, parts in self._arrays.items()}
        super().__init__(lengths, shuffle=shuffle, seed=seed)
        class_names = self._number_text_labels(class_names)
        self._preparation = preparation
        self._tensors: dict[str, Any] = {}

        (first_name, first), *others = self._arrays.items()
        features, labels, weights = _row_specs(first)
        for name, other in others:
            if _row_specs(other)[0] != features or (other[1] is not None and _row_specs(other)[1] != labels):
                raise DsourceError(
                    f"The {first_name} examples are {elements.pack(features, labels)}, but the {name} examples are "
                    f"{elements.pack(*_row_specs(other)[:2])}. Give all splits the same shapes and dtypes."
                )
        if labels is not None:
            all_labels = [parts[1] for parts in self._arrays.values() if parts[1] is not None]
            names = None if nest.is_nested(labels) else class_names
            labels = nest.map_structure(lambda spec, *arrays: class_spec(spec, arrays, names), labels, *all_labels)
        self._stored = features, labels
        self._specs = (
            nest.map_structure(preparation.feature_spec, features),
            nest.map_structure(preparation.label_spec, labels),
        )
        self.example_spec = elements.pack(*self._specs, weights)

    def feature_vis(self, features: Any) -> Any:
        stored = self._stored[0]
        if self._preparation.flatten and isinstance(stored, Spec) and np.shape(features) == self._specs[0].shape:
            features = np.reshape(features, replace(self._preparation, flatten=False).feature_spec(stored).shape)
        return super().feature_vis(features)

    def _spec_of(self, split: str) -> Any:
        _, labels, weights = _row_specs(self._arrays[split])
        return elements.pack(self._specs[0], None if labels is None else self._specs[1], weights)

    def _read(self, split: str, rows: np.ndarray) -> Any:
        return self._prepare(*nest.map_structure(lambda array: array[rows], self._arrays[split]))

    def _pipeline(self, split: str, rows: Any, batch_size: int | None) -> Any:
        import tensorflow as tf

        if split not in self._tensors:
            with tf.device("CPU"):
                self._tensors[split] = nest.map_structure(tf.convert_to_tensor, self._arrays[split])
        tensors = self._tensors[split]

        @tf.autograph.experimental.do_not_convert
        def gather_examples(indices: Any) -> Any:
            return self._prepare(*nest.map_structure(lambda tensor: tf.gather(tensor, indices), tensors))

        # Indices are batched, not examples, so that each step is one op on a whole batch.
        return (rows.batch(batch_size) if batch_size else rows).map(gather_examples)

    def _prepare(self, features: Any, labels: Any, weights: Any) -> Any:
        features = nest.map_structure(self._preparation.feature, features, self._stored[0])
        labels = nest.map_structure(self._preparation.label, labels, self._stored[1])
        return elements.pack(features, labels, weights)

    def _number_text_labels(self, class_names: Sequence[str] | None) -> Sequence[str] | None:
        texts = {
            name: [_text(label) for label in labels]
            for name, (_, labels, _) in self._arrays.items()
            if isinstance(labels, np.ndarray) and labels.dtype.kind == "O" and labels.ndim == 1
        }
        if not texts:
            return class_names
        found = set().union(*texts.values())
        class_names = sorted(found) if class_names is None else class_names
        if unnamed := found - set(class_names):
            raise DsourceError(f"The label {min(unnamed)!r} is not in class_names. Add it, or leave class_names out.")
        numbers = {name: number for number, name in enumerate(class_names)}
        for name, labels in texts.items():
            features, _, weights = self._arrays[name]
            self._arrays[name] = features, np.array([numbers[label] for label in labels], np.int64), weights
        return class_names


def _text(label: Any) -> str:
    return label.decode(errors="replace") if isinstance(label, bytes) else str(label)


def _as_arrays(parts: Any) -> Any:
    """A list of arrays is several inputs, as in Keras. Any other list is rows."""
    if isinstance(parts, Mapping):
        return {key: _as_arrays(part) for key, part in parts.items()}
    if isinstance(parts, tuple) or (
        isinstance(parts, list) and parts and all(np.ndim(p) and hasattr(p, "shape") for p in parts)
    ):
        return tuple(map(_as_arrays, parts))
    if parts is None:
        return None
    try:
        array = np.asarray(elements.to_array(parts))
    except ValueError:
        array = None
    if array is None or (array.dtype.kind == "O" and not all(isinstance(v, str | bytes) for v in array.flat)):
        raise DsourceError("An array holds objects or rows of different lengths. Give numbers or text of one shape.")
    if array.dtype.kind in "mMV" and array.dtype.name != "bfloat16":
        raise DsourceError(f"An array has the dtype {array.dtype}, which no model can read. Convert it to numbers.")
    if array.dtype.kind in "SUT":
        return array.astype(object)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _length(split: str, parts: tuple[Any, Any, Any]) -> int:
    shapes = [array.shape for array in nest.flatten(parts)]
    length = elements.batch_length(parts)
    if length is None:
        raise DsourceError(f"The {split} arrays have the shapes {shapes}. Each needs one row per example.")
    if length == 0:
        raise DsourceError(f"The {split} data is empty: its arrays have no rows.")
    return length


def _row_specs(parts: Any) -> Any:
    return nest.map_structure(lambda array: Spec(array.shape[1:], array.dtype), parts)
