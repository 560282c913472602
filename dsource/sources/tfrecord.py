"""TFRecord shards of `tf.train.Example`s."""

import collections
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from dsource import elements, nest
from dsource.errors import DsourceError
from dsource.explain import summary
from dsource.modes import Mode
from dsource.nest import Element
from dsource.sources.indexed import IndexedSource
from dsource.sources.lazy_tf import tf
from dsource.sources.listing import (
    LABELED,
    Claim,
    Format,
    Listing,
    Paths,
    files_by_split,
    list_files,
    set_folders,
    suffix_of,
)
from dsource.sources.names import choose_keys, listed
from dsource.sources.prepare import Preparation, checked_image_size, class_spec, is_image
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
    """

    _missing_hint = "The modes read files or folders with train, val or test in their names."

    def __init__(
        self,
        path: Paths,
        *,
        features: Mapping[str, object] | None = None,
        feature_key: str | Sequence[str] | None = None,
        label_key: str | None = None,
        class_names: Sequence[str] | None = None,
        image_size: int | tuple[int, int] | None = None,
        rescale: bool = True,
        one_hot: bool = False,
        shuffle: bool = True,
        seed: int | None = None,
    ) -> None:
        size = checked_image_size(image_size)
        self._summary, listing = Summary("TFRecord files"), list_files(path)
        indexed = {split: RecordFiles(files) for split, files in _find_splits(listing, self._summary).items()}
        self._records = {split: records for split, records in indexed.items() if len(records)}
        if not self._records:
            raise DsourceError(f"The data set is empty: {path} holds no records. Was the writer closed?")

        samples = {split: _sample(records) for split, records in self._records.items()}
        sample = list(itertools.chain(*samples.values()))
        stored = sorted(set().union(*sample))
        for key in features or ():
            if key not in stored:
                raise DsourceError(f"The records in {path} have no {key!r}. They have: {', '.join(stored[:30])}.")
        if features is None:
            fields = {key: infer_field(key, sample, size) for key in stored}
        else:
            fields = {key: declared_field(key, declared, sample, size) for key, declared in features.items()}
        images = [key for key, field in fields.items() if is_image(field.spec)]
        self._keys = keys = choose_keys(
            list(fields), feature_key, label_key, str(path), images, strict=listing.is_strict
        )
        unread = [key for key in stored if key not in nest.flatten((keys.features, keys.label))]
        if unread:
            self._summary.leave_out(f"the feature {listed(unread, 5)}", warn=False)
        self._summary.label = keys.label or ""
        tested = samples.get("test")
        if keys.label and tested and len(samples) > 1 and not any(keys.label in example for example in tested):
            self._records["unlabeled"] = self._records.pop("test")
            if features is None:
                labeled = [example for example in sample if keys.label in example]
                fields[keys.label] = infer_field(keys.label, labeled, size)
        super().__init__({split: len(records) for split, records in self._records.items()}, shuffle=shuffle, seed=seed)

        self._fields = {key: fields[key] for key in nest.flatten((keys.features, keys.label))}
        self._stored = keys.select_features({key: field.spec for key, field in fields.items()})
        # Image files are resized as they are decoded, and raw ones afterwards.
        raw = any(field.content != "image" for key, field in self._fields.items() if key in images)
        self._preparation = Preparation(size if raw else None, rescale, one_hot=one_hot)
        self._class_numbers: dict[bytes, int] = {}  # for labels that are text
        self._label = None
        if keys.label:
            self._label = self._label_spec(keys.label, class_names)
        self.example_spec = self._preparation.example_spec(self._stored, self._label)

    def get_example_ids(self, mode: Mode | str) -> Sequence[str]:
        records = self._records[self._split(mode)]
        return [records.name(row) for row in range(len(records))]

    def _spec_of(self, split: str) -> Element:
        if split == "unlabeled":
            return elements.unpack(self.example_spec)[0]
        return self.example_spec

    def _read(self, split: str, rows: np.ndarray) -> Element:
        records, keys = self._records[split], self._keys
        fields = {key: field for key, field in self._fields.items() if split != "unlabeled" or key != keys.label}
        values = _decode(records, rows, fields)
        features = nest.map_structure(self._preparation.feature, keys.select_features(values), self._stored)
        if self._label is None or keys.label not in values:
            return features
        labels = values[keys.label]
        if self._class_numbers:
            labels = np.array([self._class_numbers.get(text, -1) for text in labels], np.int64)
            if -1 in labels:
                raise DsourceError(f"{records.name(rows[labels.argmin()])} has a label that is not in class_names.")
        return features, self._preparation.label(labels, self._label)

    def _label_spec(self, key: str, class_names: Sequence[str] | None) -> Spec:
        """Return the label's spec with its classes, and number them if they are text."""
        spec = self._fields[key].spec
        is_text = spec.dtype.kind == "O" and not spec.shape
        class_names = class_names or spec.class_names
        labeled = [records for split, records in self._records.items() if split != "unlabeled"]
        could_be_class = not spec.shape and spec.dtype.kind != "f" and spec.value_range is None
        is_small = sum(records.total_bytes for records in labeled) <= _MAX_BYTES_FOR_CLASSES
        if class_names is None and could_be_class and is_small:
            labels = _distinct_values(labeled, key, self._fields[key])
            if not is_text:
                return class_spec(spec, [labels], None)
            self._class_numbers = {text: number for number, text in enumerate(labels)}
            class_names = [text.decode(errors="replace") for text in labels]
        elif class_names is not None and is_text:
            self._class_numbers = {str(name).encode(): number for number, name in enumerate(class_names)}
        dtype = "int64" if self._class_numbers else spec.dtype
        return Spec(spec.shape, dtype, value_range=spec.value_range, class_names=class_names, layout=spec.layout)


def _record_files(listing: Listing) -> list[str]:
    """Return the files that are named as records are, and those of a kind whose first files begin like records."""
    kinds = collections.defaultdict(list)
    for file in listing.files:
        kinds[suffix_of(file).strip("0123456789")].append(file)
    found = []
    for files in kinds.values():
        named = {file for file in files if _NAME.fullmatch(file)}
        if any(_begins_like_records(listing.root / file) for file in files[:_LOOKED_AT]):
            found += [file for file in files if file in named or _begins_like_records(listing.root / file)]
        else:
            found += named
    return sorted(found)


def _begins_like_records(path: Path) -> bool:
    # TensorBoard's logs are records too.
    return path.is_file() and "tfevents" not in path.name and starts_like_records(path)


def _find_splits(listing: Listing, summary: Summary) -> dict[str, list[Path]]:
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
    return {split: [listing.root / file for file in found] for split, found in splits.items()}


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
                f"{records.name(rows[0])} cannot be read: {summary(error)}\nIf the record is sound, declare `features`."
            ) from None
        for row in rows[:, None]:  # one by one, to name the record
            _decode(records, row, fields)
        raise


FORMAT = Format("tfrecord", lambda listing: Claim(_record_files(listing), LABELED), TFRecordSource)
