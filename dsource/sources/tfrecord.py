"""TFRecord shards of `tf.train.Example`s."""

import collections
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from dsource import nest
from dsource.errors import DsourceError
from dsource.explain import summary as error_summary
from dsource.modes import Mode
from dsource.nest import Element
from dsource.sources.images import Decoding
from dsource.sources.indexed import IndexedSource
from dsource.sources.labels import Labeling, choose_label, stored_label
from dsource.sources.layout import Label, Layout, feature_kinds
from dsource.sources.lazy_tf import tf
from dsource.sources.listing import (
    LABELED,
    Claim,
    Listing,
    Paths,
    files_by_split,
    list_files,
    set_folders,
)
from dsource.sources.names import asked_keys, choose_features, listed
from dsource.sources.preparation import Preparation, checked_image_size, is_image
from dsource.sources.record_fields import Example, Field, declared_field, infer_field
from dsource.sources.records import RecordFiles, starts_like_records
from dsource.sources.summary import Summary
from dsource.spec import Spec

_NAME = re.compile(r".*(\.(tf_?records?|tfrec|records?)(-\d+-of-\d+)?|-\d{4,}-of-\d{4,})(\.(gz|gzip|zlib|z+))?", re.I)
_SAMPLE, _SAMPLE_BYTES = 512, 2**26
# Classes are found by reading every label, which past this size would take too long.
_MAX_BYTES_FOR_CLASSES = 2**31

# Enough to tell what a folder holds without opening all of its files.
_LOOKED_AT = 50


class TFRecordSource(IndexedSource):
    """TFRecord files of Examples: plain, gzip or zlib. Names that hold train, val or test choose the split.

    Args:
        path: A file, a folder, a pattern or a list of files.
        features: The keys to read, each with a Spec, a `(shape, dtype)` pair or one of `tf.io`'s feature classes.
            By default they are inferred from a sample.
        feature_key: One key, or a list for a dict of features.
        image_size: By default the images' own size, or 256×256 if it varies.
        task, channels, bit_depth: As in ArraySource and ImageFolderSource.
    """

    _prefers_dataset = True
    _missing_hint = "The modes read files or folders with train, val or test in their names."

    def __init__(
        self,
        path: Paths,
        *,
        features: Mapping[str, object] | None = None,
        feature_key: str | Sequence[str] | None = None,
        label_key: str | None = None,
        class_names: Sequence[str] | None = None,
        task: str | None = None,
        image_size: int | tuple[int, int] | None = None,
        channels: int | None = None,
        bit_depth: int | None = None,
        rescale: bool = True,
        one_hot: bool = False,
        exclude: str | Sequence[str] = (),
        shuffle: bool = True,
        seed: int | None = None,
    ) -> None:
        listing, summary = list_files(path, exclude), Summary()
        decoding = Decoding(checked_image_size(image_size), channels, bit_depth)
        files = _find_splits(listing, summary)
        indexed = {split: RecordFiles([listing.root / file for file in files[split]]) for split in files}
        self._records = {split: records for split, records in indexed.items() if len(records)}
        if not self._records:
            raise DsourceError(f"The data set is empty: {path} holds no records. Was the writer closed?")

        samples = {split: _sample(records) for split, records in self._records.items()}
        sample = list(itertools.chain(*samples.values()))
        stored = sorted(set().union(*sample))
        keys = asked_keys(list(features), stored, f"A record in {path}") if features else stored
        others = [key for key in keys if key not in nest.flatten(feature_key)]
        self._label_key = next(iter(choose_label(others, label_key, str(path))), None)
        tested = samples.get("test")
        if self._label_key and tested and len(samples) > 1 and not any(self._label_key in one for one in tested):
            self._records["unlabeled"], files["unlabeled"] = self._records.pop("test"), files.pop("test")
            sample = [example for example in sample if self._label_key in example]
        summary.chose_unless_given(features=features)
        if features:
            fields = {key: declared_field(key, features[key], sample, decoding, summary) for key in features}
        else:
            fields = {key: infer_field(key, sample, decoding, summary) for key in stored}

        images = [key for key, field in fields.items() if is_image(field.spec)]
        others = [key for key in fields if key != self._label_key]
        self._feature_keys = choose_features(others, feature_key, str(path), images)
        self._fields = {key: fields[key] for key in nest.flatten((self._feature_keys, self._label_key))}
        unread = [key for key in stored if key not in self._fields]
        if unread:
            summary.leave_out(f"the feature {listed(unread, 5)}", warn=False)
        self._stored = nest.map_structure(lambda key: fields[key].spec, self._feature_keys)
        # Image files are resized as they are decoded, and raw ones afterwards.
        raw = any(field.content != "image" for key, field in self._fields.items() if key in images)
        self._preparation = Preparation(decoding.size if raw else None, rescale)
        self._class_numbers: dict[bytes, int] = {}  # for labels that are text
        label = self._label(self._label_key, Labeling(None, task, class_names), summary) if self._label_key else None
        specs = nest.map_structure(self._preparation.feature_spec, self._stored)
        lengths = {split: len(records) for split, records in self._records.items()}
        layout = Layout("TFRecord files", lengths, feature_kinds(specs), label, files=files)
        super().__init__(layout.completed(summary, listing), specs, one_hot=one_hot, shuffle=shuffle, seed=seed)

    def get_example_ids(self, mode: Mode | str) -> Sequence[str]:
        records = self._records[self._split(mode)]
        return [records.name(row) for row in range(len(records))]

    def _read(self, split: str, rows: np.ndarray) -> Element:
        records, key = self._records[split], self._label_key
        fields = {name: field for name, field in self._fields.items() if split != "unlabeled" or name != key}
        values = _decode(records, rows, fields)
        features = nest.map_structure(values.__getitem__, self._feature_keys)
        features = nest.map_structure(self._preparation.feature, features, self._stored)
        if key is None or key not in values:
            return features
        labels = values[key]
        if self._class_numbers:
            labels = np.array([self._class_numbers.get(text, -1) for text in labels], np.int64)
            if -1 in labels:
                raise DsourceError(f"{records.name(rows[labels.argmin()])} has a label that is not in class_names.")
        return features, self._prepared_labels(labels.astype(self._stored_label.dtype, copy=False))

    def _label(self, key: str, labeling: Labeling, summary: Summary) -> Label:
        """Return the label with its classes, and number them if they are text."""
        spec = self._fields[key].spec
        class_names, found = labeling.class_names or spec.class_names, []
        labeled = [records for split, records in self._records.items() if split != "unlabeled"]
        could_be_class = not spec.shape and spec.dtype.kind != "f" and spec.value_range is None
        is_small = sum(records.total_bytes for records in labeled) <= _MAX_BYTES_FOR_CLASSES
        if class_names is None and is_small and could_be_class:
            found = [_distinct_values(labeled, key, self._fields[key])]
        if spec.dtype.kind == "O" and not spec.shape and (class_names or found):
            summary.chose_unless_given(class_names=class_names)
            texts = [str(name).encode() for name in class_names] if class_names else list(found.pop())
            self._class_numbers = {text: number for number, text in enumerate(texts)}
            spec, class_names = Spec((), "int64"), [text.decode(errors="replace") for text in texts]
        labeling = Labeling(None, labeling.task, class_names)
        return stored_label(spec, found, key, labeling, summary, rows=sum(map(len, labeled)))


def _record_files(listing: Listing) -> list[str]:
    """Return the files that are named as records are, and those of a kind whose first files begin like records."""
    kinds: dict[str, list[str]] = collections.defaultdict(list)
    for suffix, files in listing.by_suffix.items():
        kinds[suffix.strip("0123456789")] += files
    found = []
    for files in kinds.values():
        named = {file for file in files if ("rec" in file.lower() or "-of-" in file.lower()) and _NAME.fullmatch(file)}
        if any(_begins_like_records(listing.root / file) for file in files[:_LOOKED_AT]):
            found += [file for file in files if file in named or _begins_like_records(listing.root / file)]
        else:
            found += named
    return sorted(found)


def _begins_like_records(path: Path) -> bool:
    # TensorBoard's logs are records too.
    return path.is_file() and "tfevents" not in path.name and starts_like_records(path)


def _find_splits(listing: Listing, summary: Summary) -> dict[str, list[str]]:
    files = _record_files(listing)
    if listing.is_chosen:
        files = files or listing.files
    elif any(not set_folders(file) for file in files):
        summary.leave_out_files([file for file in files if set_folders(file)], "in a folder of their own")
        files = [file for file in files if not set_folders(file)]
    if not files:
        raise DsourceError(f"Found no TFRecord files in {listing}. Check the path.")
    sets = sorted({"/".join(set_folders(file)) for file in files})
    if len(sets) > 1 and not listing.is_chosen:
        raise DsourceError(
            f"{listing} has records in several folders: {listed(sets, 5)}. They could be separate data sets, or parts "
            f"of one. For one of them, give it as the path. For all as one, give the pattern '{listing.root / '*'}'."
        )
    splits = files_by_split(listing, files, summary)
    summary.files.update(files)
    return splits


def _distinct_values(splits: Sequence[RecordFiles], key: str, field: Field) -> np.ndarray:
    found = []
    for records in splits:
        chunks = max(1, len(records) // 4096, records.total_bytes // _SAMPLE_BYTES)
        for rows in np.array_split(np.arange(len(records)), min(chunks, len(records))):
            found.append(np.unique(_decode(records, rows, {key: field})[key]))
    return np.unique(np.concatenate(found))


def _sample(records: RecordFiles) -> list[Example]:
    count = max(2, min(_SAMPLE, _SAMPLE_BYTES * len(records) // (records.total_bytes + 1)))
    # At random, since evenly spaced records could all fall on one phase of a pattern.
    rows = np.sort(np.random.default_rng(0).choice(len(records), min(count, len(records)), replace=False))
    sample = []
    for row, record in zip(rows, records.read(rows), strict=True):
        try:
            sample.append(tf.train.Example.FromString(record).features.feature)
        except DecodeError:
            raise DsourceError(f"{records.name(row)} is not a tf.train.Example. Only those can be read.") from None
    return sample


def _decode(records: RecordFiles, rows: np.ndarray, fields: Mapping[str, Field]) -> dict[str, np.ndarray]:
    serialized = records.read(rows)
    parsers = {key: field.parser for key, field in fields.items()}
    try:
        parsed = tf.io.parse_example(tf.constant(serialized, tf.string), parsers)
        return {key: field.decode(parsed[key].numpy(), key) for key, field in fields.items()}
    except (tf.errors.InvalidArgumentError, DsourceError) as error:
        if len(rows) == 1:
            raise DsourceError(
                f"{records.name(rows[0])} cannot be read: {error_summary(error)}\n"
                "If the record is sound, declare `features`."
            ) from None
        for row in rows[:, None]:  # one by one, to name the record
            _decode(records, row, fields)
        raise


def claim(listing: Listing) -> Claim:
    return Claim(_record_files(listing), LABELED)
