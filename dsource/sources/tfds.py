"""Data sets of tensorflow-datasets."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from dsource import elements, nest
from dsource.errors import DsourceError
from dsource.modes import Mode
from dsource.sources.images import DEFAULT_SIZE
from dsource.sources.indexed import IndexedSource, split_named
from dsource.sources.keys import choose_keys, select
from dsource.sources.prepare import Preparation, checked_image_size, is_image
from dsource.sources.tfds_files import SplitRecords, prepared_builder
from dsource.spec import Spec


class TfdsSource(IndexedSource):
    """A tensorflow-datasets data set, by `NAME[/CONFIG][:VERSION]` or by the folder that it is prepared in.

    Args:
        feature_key, label_key: By default the data set's supervised keys. `a/b` reaches into a nested feature, and
            a list of feature keys gives a dict.
        train_split, eval_split: Names or slices, such as `train[:90%]`. By default `train`, and the first of
            `validation` and `test` that exists.
        image_size: By default the images' own size, or 256×256 if it varies.
        download: Whether to download and prepare a data set that is not yet in `data_dir`.
    """

    _missing_hint = "Choose the splits, as in --set 'train_split=train[:90%]' --set 'eval_split=train[90%:]'."

    def __init__(
        self,
        name: str | os.PathLike[str],
        *,
        data_dir: str | os.PathLike[str] | None = None,
        feature_key: str | Sequence[str] | None = None,
        label_key: str | None = None,
        train_split: str | None = None,
        eval_split: str | None = None,
        image_size: int | tuple[int, int] | None = None,
        rescale: bool = True,
        one_hot: bool = False,
        download: bool = True,
        shuffle: bool = True,
        seed: int | None = None,
    ) -> None:
        size = checked_image_size(image_size)
        builder = prepared_builder(name, data_dir, download)
        self._features = builder.info.features
        splits = _choose_splits(list(builder.info.splits), train_split, eval_split)
        self._records = {split: SplitRecords(builder, slices) for split, slices in splits.items()}
        super().__init__({split: len(records) for split, records in self._records.items()}, shuffle=shuffle, seed=seed)

        specs = _specs_by_key(self._features)
        self._keys = _choose_keys(specs, builder.info, feature_key, label_key)
        self._stored = tuple(nest.map_structure(specs.__getitem__, keys) for keys in self._keys)
        varies = any(is_image(spec) and None in spec.shape for spec in nest.flatten(self._stored[0]))
        self._preparation = Preparation(size or (DEFAULT_SIZE if varies else None), rescale, one_hot=one_hot)
        self.example_spec = elements.pack(
            nest.map_structure(self._preparation.feature_spec, self._stored[0]),
            nest.map_structure(self._preparation.label_spec, self._stored[1]),
        )

    def _pipeline(self, split: str, rows: Any, batch_size: int | None) -> Any:
        import tensorflow as tf

        records = self._records[split]
        records.open()

        @tf.autograph.experimental.do_not_convert
        def read_records(indices: Any) -> Any:
            read = lambda rows: np.array(records.read(rows), object)  # noqa: E731
            return tf.ensure_shape(tf.numpy_function(read, [indices], tf.string, stateful=False), [None])

        serialized = rows.batch(batch_size or 32).map(read_records).prefetch(1).unbatch()
        serialized = serialized.apply(tf.data.experimental.assert_cardinality(len(records)))
        return self._decoded(serialized, self._decode, batch_size)

    def _streamed_inputs(self, mode: Mode | str, batch_size: int | None = None) -> Any:
        """The same examples with no Python in the graph, for remote workers. Training is shuffled through a buffer."""
        shuffle = self._shuffle and Mode(mode) is Mode.TRAIN
        serialized = self._records[self._split(mode)].streamed(shuffle, self._seeds.next())
        decode = (lambda r: elements.pack(elements.unpack(self._decode(r))[0])) if mode == "infer" else self._decode
        return self._decoded(serialized, decode, batch_size)

    def _decoded(self, serialized: Any, decode: Any, batch_size: int | None) -> Any:
        import tensorflow as tf

        examples = serialized.map(decode, num_parallel_calls=tf.data.AUTOTUNE)
        if not batch_size:
            return examples
        varies = any(None in spec.shape for spec in nest.flatten(self.example_spec))
        return examples.padded_batch(batch_size) if varies else examples.batch(batch_size)

    def _read(self, split: str, rows: np.ndarray) -> Any:
        examples = [elements.to_numpy(self._decode(record)) for record in self._records[split].read(rows)]
        return nest.map_structure(_padded_batch, self.example_spec, *examples)

    @functools.cached_property
    def _decode(self) -> Any:
        import tensorflow as tf

        @tf.function(input_signature=[tf.TensorSpec((), tf.string)])
        def decode_example(record: Any) -> Any:
            example = self._features.deserialize_example(record)
            return tf.autograph.experimental.do_not_convert(self._prepare)(example)

        return decode_example

    def _prepare(self, example: Any) -> Any:
        values = {"/".join(path): value for path, value in nest.flatten_with_paths(example)}

        def dense(key: str) -> Any:
            return values[key].to_tensor() if elements.is_ragged(values[key]) else values[key]

        features, labels = (nest.map_structure(dense, keys) for keys in self._keys)
        return elements.pack(
            nest.map_structure(self._preparation.feature, features, self._stored[0]),
            nest.map_structure(self._preparation.label, labels, self._stored[1]),
        )


def _choose_splits(names: list[str], train: str | None, held_out: str | None) -> dict[str, str]:
    splits = {split: name for name in reversed(names) if (split := split_named(name))}
    if not splits and len(names) == 1:
        splits["train"] = names[0]
    splits |= {split: name for split, name in (("train", train), ("val", held_out)) if name}
    if not splits:
        raise DsourceError(f"Choose the split to train on with --set train_split=NAME, among: {', '.join(names)}.")
    return splits


def _specs_by_key(features: Any) -> dict[str, Spec]:
    specs = {}
    for path, info in nest.flatten_with_paths(features.get_tensor_info()):
        feature = functools.reduce(lambda parent, key: parent[key], path, features)
        # A data set inside an example cannot be batched.
        if not info.dataset_lvl:
            specs["/".join(path)] = Spec(info.shape, info.np_dtype, class_names=getattr(feature, "names", None) or None)
    return specs


def _choose_keys(specs: dict[str, Spec], info: Any, feature_key: Any, label_key: str | None) -> tuple[Any, Any]:
    def leaves(key: str) -> Any:
        inner = {name.removeprefix(f"{key}/"): name for name in specs if name.startswith(f"{key}/")}
        return inner or key

    groups = sorted({key[:end] for key in specs for end, letter in enumerate(f"{key}/") if letter == "/"})
    images = [key for key, spec in specs.items() if is_image(spec)]
    # Naming a group is allowed, but only single features are chosen by default.
    named = [key for key in nest.flatten((feature_key, label_key)) if key in groups and key not in specs]
    available = [key for key in specs if not any(key.startswith(f"{group}/") for group in named)] + named
    keys = choose_keys(available, feature_key, label_key, info.name, images)
    features, labels = select({key: key for key in available}, keys.features), keys.label
    if info.supervised_keys:
        features = features if feature_key is not None else info.supervised_keys[0]
        labels = labels if label_key is not None else info.supervised_keys[1]
    return nest.map_structure(leaves, features), nest.map_structure(leaves, labels or None)


def _padded_batch(spec: Spec, *examples: np.ndarray) -> np.ndarray:
    shape = np.max([example.shape for example in examples], axis=0) if examples else [s or 0 for s in spec.shape]
    batch = np.full((len(examples), *map(int, shape)), b"" if spec.dtype.kind == "O" else 0, spec.dtype)
    for place, example in enumerate(examples):
        filled: Any = (place, *map(slice, example.shape))
        batch[filled] = example[()]
    return batch
