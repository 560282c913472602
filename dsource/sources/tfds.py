"""Data sets of tensorflow-datasets."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import functools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dsource import elements, nest
from dsource.errors import DsourceError
from dsource.explain import summary as error_summary
from dsource.modes import Mode
from dsource.nest import Element, Specs
from dsource.sources.images import DEFAULT_SIZE
from dsource.sources.indexed import IndexedSource
from dsource.sources.labels import choose_label
from dsource.sources.layout import Label, Layout, feature_kinds
from dsource.sources.lazy_tf import tf
from dsource.sources.listing import LABELED, Claim, Listing, folder_of
from dsource.sources.names import choose_features, listed, split_named
from dsource.sources.preparation import Preparation, checked_image_size, is_image
from dsource.sources.records import RecordFiles
from dsource.sources.summary import Summary
from dsource.spec import Spec

if TYPE_CHECKING:
    import tensorflow_datasets as tfds

_NAME = re.compile(r"(?P<name>[A-Za-z]\w*)(/[\w.+-]+)?(:(\d+|\*)(\.(\d+|\*)){2})?")
_OPEN_FILES, _STREAM_BUFFER = 16, 10_000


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

    _prefers_dataset = True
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
        summary, listing = Summary(), None
        if isinstance(name, Listing):
            listing, name = name, _only_prepared_folder(name, summary)
        builder = _prepared_builder(name, data_dir, download)
        self._features = builder.info.features
        splits = _choose_splits(list(builder.info.splits), train_split, eval_split)
        unread = [split for split in builder.info.splits if not any(split in chosen for chosen in splits.values())]
        if unread:
            summary.leave_out(f"the split {listed(unread)}", warn=False)
        self._records = {split: _SplitRecords(builder, slices) for split, slices in splits.items()}

        specs = _specs_by_key(self._features)
        self._keys = _choose_keys(specs, builder.info, feature_key, label_key)
        self._stored = nest.map_structure(specs.__getitem__, self._keys)
        if size is None and any(is_image(spec) and None in spec.shape for spec in nest.flatten(self._stored[0])):
            size = DEFAULT_SIZE
        self._preparation = Preparation(size, rescale)
        features, label = nest.map_structure(self._preparation.feature_spec, self._stored[0]), None
        if self._stored[1] is not None:
            task = "classes" if getattr(self._stored[1], "class_names", None) else None
            label = Label("", task, self._stored[1], tuple(nest.flatten(self._keys[1])))
        lengths = {split: len(records) for split, records in self._records.items()}
        layout = Layout("a tensorflow-datasets data set", lengths, feature_kinds(features), label)
        files = {split: records.files for split, records in self._records.items()}
        layout = dataclasses.replace(
            layout.completed(summary, listing), root=Path(builder.data_dir), files=files, other_files=()
        )
        super().__init__(layout, features, one_hot=one_hot, shuffle=shuffle, seed=seed)

    def _spec_of(self, split: str) -> Specs:
        return self.example_spec

    def _pipeline(self, split: str, rows: tf.data.Dataset, batch_size: int | None) -> tf.data.Dataset:
        records = self._records[split]
        reader = records.reader  # Index the files now, so that a fault in them is not buried in TensorFlow's errors.

        def read(indices: np.ndarray) -> np.ndarray:
            return np.array(reader(indices), object)

        @tf.autograph.experimental.do_not_convert
        def read_records(indices: tf.Tensor) -> tf.Tensor:
            return tf.ensure_shape(tf.numpy_function(read, [indices], tf.string, stateful=False), [None])

        serialized = rows.batch(batch_size or 32).map(read_records).prefetch(1).unbatch()
        serialized = serialized.apply(tf.data.experimental.assert_cardinality(len(records)))
        return self._decoded(serialized, self._decode, batch_size)

    def _streamed_inputs(self, mode: Mode | str, batch_size: int | None = None) -> tf.data.Dataset:
        """Return the same examples with no Python in the graph, for remote workers. A buffer does the shuffling."""
        shuffle = self._shuffle and Mode(mode) is Mode.TRAIN
        serialized = self._records[self._split(mode)].streamed(shuffle, self._next_seed())
        if mode == "infer":
            return self._decoded(serialized, self._decode_features, batch_size)
        return self._decoded(serialized, self._decode, batch_size)

    def _decode_features(self, record: tf.Tensor) -> Element:
        return elements.pack(elements.unpack(self._decode(record))[0])

    def _decoded(
        self, serialized: tf.data.Dataset, decode: Callable[[tf.Tensor], Element], batch_size: int | None
    ) -> tf.data.Dataset:
        examples = serialized.map(decode, num_parallel_calls=tf.data.AUTOTUNE)
        if not batch_size:
            return examples
        if any(None in spec.shape for spec in nest.flatten(self.example_spec)):
            return examples.padded_batch(batch_size)
        return examples.batch(batch_size)

    def _read(self, split: str, rows: np.ndarray) -> Element:
        examples = [elements.to_numpy(self._decode(record)) for record in self._records[split].reader(rows)]
        return nest.map_structure(_padded_batch, self.example_spec, *examples)

    @functools.cached_property
    def _decode(self) -> Callable[[tf.Tensor], Element]:
        @tf.function(input_signature=[tf.TensorSpec((), tf.string)])
        def decode_example(record: tf.Tensor) -> Element:
            example = self._features.deserialize_example(record)
            return tf.autograph.experimental.do_not_convert(self._prepare)(example)

        return decode_example

    def _prepare(self, example: Element) -> Element:
        values = {"/".join(map(str, path)): value for path, value in nest.flatten_with_paths(example)}

        def dense(key: str) -> tf.Tensor:
            if elements.is_ragged(values[key]):
                return values[key].to_tensor()
            return values[key]

        features, labels = nest.map_structure(dense, self._keys)
        return elements.pack(
            nest.map_structure(self._preparation.feature, features, self._stored[0]),
            self._prepared_labels(labels),
        )


def is_prepared_folder(path: Path) -> bool:
    return (path / "dataset_info.json").is_file() and (path / "features.json").is_file()


def _prepared_folders(listing: Listing) -> list[str]:
    infos = [file for file in listing.ending_in(["json"]) if file.endswith("dataset_info.json")]
    return [folder_of(file) for file in infos if is_prepared_folder(listing.root / folder_of(file))]


def _only_prepared_folder(listing: Listing, summary: Summary) -> Path:
    folders = _prepared_folders(listing)
    if len(folders) != 1:
        raise DsourceError(f"{listing} holds {len(folders)} prepared data sets ({listed(folders, 5)}). Give one.")
    summary.files.update(file for file in listing.files if folder_of(file) == folders[0])
    return listing.root / folders[0]


def claim(listing: Listing) -> Claim:
    folders = set(_prepared_folders(listing))
    return Claim([file for file in listing.files if folders and folder_of(file) in folders], LABELED)


def _prepared_builder(
    name: str | os.PathLike[str], data_dir: str | os.PathLike[str] | None, download: bool
) -> tfds.core.DatasetBuilder:
    """Open a prepared data set from its files, with no use of the network, or else download it."""
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.read_only_builder import builder_from_files

    if is_prepared_folder(Path(name)):
        return tfds.builder_from_directory(os.fspath(Path(name).absolute()))
    name = os.fspath(name)
    match = _NAME.fullmatch(name)
    if not match:
        raise DsourceError(
            f"{name!r} is not the name of a data set. Write NAME[/CONFIG][:VERSION], such as mnist:3.0.1."
        )
    folder = os.fspath(data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")
    if "://" in folder:
        raise DsourceError(f"data_dir must be a local folder. For {folder}, give a function that calls tfds.load.")
    folder = os.fspath(Path(folder).expanduser().absolute())
    with contextlib.suppress(tfds.core.DatasetNotFoundError):
        return builder_from_files(name, data_dir=folder)
    known = tfds.list_builders(with_community_datasets=False)
    if match["name"] not in known:
        prepared = [file.parent.relative_to(folder) for file in Path(folder, match["name"]).rglob("dataset_info.json")]
        close = [f"{path.parent}:{path.name}" for path in prepared] or difflib.get_close_matches(name, known, 1)
        hint = f"Did you mean {' or '.join(close[:5])}?" if close else "Check the name, or pass --set data_dir=FOLDER."
        raise DsourceError(f"tensorflow-datasets has no data set {name!r}, and none is prepared in {folder}. {hint}")
    if not download:
        raise DsourceError(f"{name} is not prepared in {folder}. Allow the download, or pass --set data_dir=FOLDER.")
    try:
        builder = tfds.builder(name, data_dir=folder)
        builder.download_and_prepare()
    # Each data set brings its own downloads and parsers.
    except Exception as error:
        raise DsourceError(f"Could not download and prepare {name} in {folder}. {error_summary(error)}") from error
    return builder


class _SplitRecords:
    """The serialized examples of a split or a slice. Its files are indexed when they are first needed."""

    def __init__(self, builder: tfds.core.DatasetBuilder, split: str) -> None:
        try:
            self._parts = builder.info.splits[split].file_instructions
        except (KeyError, ValueError, AssertionError):
            raise DsourceError(
                f"{builder.name} has no split {split!r}. It has: {', '.join(builder.info.splits)}. A slice is written "
                "like train[:90%]."
            ) from None
        if not len(self):
            raise DsourceError(f"The split {split!r} of {builder.name} is empty. Choose a larger one.")
        self._builder, self._split = builder, split
        self.files = [Path(part.filename).name for part in self._parts]

    def __len__(self) -> int:
        return sum(part.take for part in self._parts)

    @functools.cached_property
    def reader(self) -> Callable[[np.ndarray], list[bytes]]:
        """A function that reads the records at some indices."""
        import tensorflow_datasets as tfds

        if self._builder.info.file_format in (None, tfds.core.FileFormat.TFRECORD):
            return self._index_tfrecords()
        source = self._builder.as_data_source(self._split, deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES)
        return lambda rows: [source[row] for row in rows.tolist()]

    def streamed(self, shuffle: bool, seed: int | None) -> tf.data.Dataset:
        """Return the records as TensorFlow alone reads them, and so from one end of each file to the other."""
        if self._builder.info.file_format.value != "tfrecord":
            raise DsourceError(f"Workers can read only TFRecord files. Prepare {self._builder.name} in that format.")

        @tf.autograph.experimental.do_not_convert
        def read_part(file: tf.Tensor, bounds: tf.Tensor) -> tf.data.Dataset:
            return tf.data.TFRecordDataset(file).skip(bounds[0]).take(bounds[1])

        bounds = np.array([(part.skip, part.take) for part in self._parts], np.int64)
        parts = tf.data.Dataset.from_tensor_slices(([part.filename for part in self._parts], bounds))
        if shuffle and len(bounds) > _OPEN_FILES:
            parts = parts.shuffle(len(bounds), seed=seed)
        records = parts.interleave(read_part, cycle_length=_OPEN_FILES if shuffle else 1)
        records = records.apply(tf.data.experimental.assert_cardinality(len(self)))
        if shuffle:
            records = records.shuffle(_STREAM_BUFFER, seed=seed)
        return records

    def _index_tfrecords(self) -> Callable[[np.ndarray], list[bytes]]:
        advice = "Delete its folder, and prepare the data set again."
        paths = [Path(part.filename) for part in self._parts]
        for path in paths:
            if not path.is_file():
                raise DsourceError(f"{path} is missing. {advice}")
        files, ranges = RecordFiles(paths), []
        for part, start, count in zip(self._parts, files.starts, np.diff(files.starts), strict=False):
            if count != part.examples_in_shard:
                raise DsourceError(
                    f"{part.filename} holds {count} examples where {part.examples_in_shard} were written. {advice}"
                )
            ranges.append(start + part.skip + np.arange(part.take))
        chosen = np.concatenate(ranges)
        return lambda rows: files.read(chosen[rows])


def _choose_splits(names: list[str], train: str | None, held_out: str | None) -> dict[str, str]:
    """Return the data set's own name or slice for each of train, val and test."""
    splits: dict[str, str] = {}
    for name in names:
        split = split_named(name)
        if split:
            splits.setdefault(split, name)
    if not splits and len(names) == 1:
        splits["train"] = names[0]
    splits |= {split: name for split, name in (("train", train), ("val", held_out)) if name}
    if not splits:
        raise DsourceError(f"Choose the split to train on with --set train_split=NAME, among: {', '.join(names)}.")
    return splits


def _specs_by_key(features: tfds.features.FeatureConnector) -> dict[str, Spec]:
    specs = {}
    for path, info in nest.flatten_with_paths(features.get_tensor_info()):
        feature = functools.reduce(lambda parent, key: parent[key], path, features)
        # A data set inside an example cannot be batched.
        if not info.dataset_lvl:
            names = getattr(feature, "names", None) or None
            specs["/".join(map(str, path))] = Spec(info.shape, info.np_dtype, class_names=names)
    return specs


def _choose_keys(
    specs: dict[str, Spec], info: tfds.core.DatasetInfo, feature_key: Element, label_key: str | None
) -> Element:
    """Return the features and the label as nests of keys of `specs`. A group of features becomes a dict."""

    def members(group: str) -> dict[str, str]:
        return {key.removeprefix(f"{group}/"): key for key in specs if key.startswith(f"{group}/")}

    # Naming a group is allowed, but only single features are chosen by default.
    groups = [key for key in nest.flatten((feature_key, label_key)) if members(key)]
    available = [key for key in specs if not any(key.startswith(f"{group}/") for group in groups)] + groups
    images = [key for key, spec in specs.items() if is_image(spec)]
    features, label = (info.supervised_keys or (None, None))[:2]
    if label is None or label_key is not None:
        others = [key for key in available if key not in nest.flatten(feature_key)]
        label = next(iter(choose_label(others, label_key, info.name)), None)
    if features is None or feature_key is not None:
        features = choose_features([key for key in available if key != label], feature_key, info.name, images)
    return nest.map_structure(lambda key: members(key) or key, (features, label or None))


def _padded_batch(spec: Spec, *examples: np.ndarray) -> np.ndarray:
    if not examples:
        return np.zeros([0, *(size or 0 for size in spec.shape)], spec.dtype)
    shape = np.max([example.shape for example in examples], axis=0)
    batch = np.full((len(examples), *map(int, shape)), b"" if spec.dtype.kind == "O" else 0, spec.dtype)
    for place, example in enumerate(examples):
        filled: Element = (place, *map(slice, example.shape))
        batch[filled] = example[()]
    return batch
